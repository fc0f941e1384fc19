"""The job scripts in bash, with small stand-ins for srun and scontrol."""

import json
import os

from normlab.cli import main
from normlab.runs.folder import RunFolder
from tests.support import shell


def test_an_array_task_requeues_and_resumes_and_odd_paths_stay_text(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, body in {"srun": 'shift 2; exec "$@" $EXTRA', "scontrol": 'echo "$@" >> calls'}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "study.json").write_text(json.dumps({"base": str(tiny), "seeds": [0, 1]}))
    out = tmp_path / "it's $(touch injected) `touch injected`"
    command = ["sweep", "--config=study.json", "--out", str(out), "--slurm"]
    assert main(command) == 0 and "--array=0-1\n" in (out / "sweep.sbatch").read_text()

    env = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_ARRAY_JOB_ID": "7",
        "SLURM_ARRAY_TASK_ID": "1",
    }
    assert shell("bash", out / "sweep.sbatch", env=env | {"EXTRA": "train.max_minutes=1e-6"}).returncode == 75
    assert shell("bash", out / "sweep.sbatch", env=env).returncode == 0
    assert (tmp_path / "calls").read_text() == "requeue 7_1\n" and not (tmp_path / "injected").exists()
    assert RunFolder(next(out.glob("runs/seed=1*"))).is_done()
    assert main(command) == 0 and "--array=0-0\n" in (out / "sweep.sbatch").read_text()
