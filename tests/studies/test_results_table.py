import csv
import shutil

import pytest

from normlab.cli import main


@pytest.mark.slow
def test_a_run_with_a_row_is_not_made_again_when_its_folder_is_gone(tiny, tmp_path, capsys):
    (tmp_path / "study.yaml").write_text(f"base: {tiny}\ngrid: {{model.embed_std: [0.5]}}")
    table, out = tmp_path / "runs.csv", tmp_path / "sweep"
    command = ["sweep", f"--config={tmp_path}/study.yaml", f"--out={out}", f"--table={table}", "train.steps=2"]
    assert main(command) == 0
    shutil.rmtree(out)
    assert main(command) == 0 and "already" in capsys.readouterr().out
    assert main([*command, "seeds=[0,1]"]) == 0
    assert "1 run(s) are only in the sweep's --table" in capsys.readouterr().out
    assert len(list(out.glob("runs/*"))) == 1 and str(tiny.parent) not in table.read_text()
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [(row["seed"], row["tokens"], row["model.embed_std"]) for row in rows] == [(s, "256", "0.5") for s in "01"]
    table.write_text("my,notes\n")
    assert main(command) == 2 and table.read_text() == "my,notes\n"
