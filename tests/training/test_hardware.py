import pytest
import torch

from normlab.configs.loading import load_config
from normlab.configs.schema import RunConfig
from normlab.training import hardware
from normlab.training.footprint import Footprint
from normlab.training.launch import Launch

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("features", "width", "expected"),
    [({"avx2": True}, 1024, "fp32"), ({"amx_bf16": True}, 1024, "bf16"), ({"avx512_bf16": True}, 64, "fp32")],
)
def test_bf16_only_where_the_cpu_has_it(monkeypatch, features, width, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert hardware.choose_setup(RunConfig(model={"d_model": width}), CPU, 1000, 1, 1).precision == expected


def test_ranks_share_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(hardware, "usable_cores", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    assert [hardware.choose_setup(RunConfig(), CPU, 1000, ranks, ranks).threads for ranks in (1, 2, 16)] == [8, 4, 1]


@pytest.mark.parametrize(
    ("name", "changes", "gpus", "stage"),
    [("gpt_124m", [], 1, 0), ("gpt_124m", [], 8, 1), ("gpt_7b", [], 8, 2), ("gpt_7b", ["model.n_layer=44"], 16, 3)],
)
def test_the_stage_rises_with_the_model(name, changes, gpus, stage):
    assert Footprint(load_config(name, changes), 50304, "cuda", "bf16", gpus).lowest_stage(1, 80e9) == stage


def test_srun_gives_ranks_and_a_batch_script_does_not(monkeypatch):
    for name in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1"}.items():
        monkeypatch.setenv(name, value)
    assert Launch.from_environment() == Launch(0, 1, 0)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert Launch.from_environment() == Launch(5, 8, 1)
