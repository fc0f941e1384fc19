"""What format version 1 stored must always open. Never write tests/fixtures/v1 again: add a folder beside it."""

import json
import shutil

import pytest
import torch

import normlab
from normlab.cli import main
from normlab.data.shards import Prepared
from normlab.runs.folder import RunFolder
from tests.support import ROOT, column, start_ranks, wait_for


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1"))
    return tmp_path / "v1"


def run_of(stored, placement):
    return next(stored.glob(f"sweep/runs/placement={placement},*"))


@pytest.mark.parametrize(("placement", "export"), [("peri", "export-stock"), ("post", "export-own-code")])
def test_runs_and_exports_give_their_logits(stored, placement, export):
    expected = json.loads((stored / "expected.json").read_text())
    for path in (run_of(stored, placement), stored / export):
        model, tokenizer = normlab.load(path)
        ids = tokenizer.encode(expected["text"])
        assert ids == expected[placement]["ids"]
        assert model(torch.tensor([ids]))[0, -1, -8:].tolist() == pytest.approx(expected[placement]["logits"], abs=1e-4)


@pytest.mark.parametrize("placement", ["peri", "post"])
def test_a_run_goes_on_as_if_it_had_never_stopped(stored, placement):
    run = run_of(stored, placement)
    command = ["train", "--config", str(run / "config.yaml"), f"data.source={stored / 'prepared'}", "train.steps=10"]
    for folder in (run, stored / "unbroken"):
        assert wait_for(start_ranks([*command, f"out_dir={folder}"], 1)) == [0]
    assert column(RunFolder(run), "loss") == pytest.approx(column(RunFolder(stored / "unbroken"), "loss"), abs=1e-3)
    assert [start["after_step"] for start in json.loads((run / "provenance.json").read_text())["starts"]] == [0, 6]


def test_prepared_tokens_and_a_sweep(stored, capsys):
    prepared = Prepared(stored / "prepared")
    assert len(prepared.train) == 3187 and "café" in prepared.tokenizer.decode(prepared.train.read(0, 500))
    assert main(["sweep", "--config", "study.yaml", "--out", "sweep"]) == 0
    assert "2 done, 0 to go" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("prepared/meta.json", "eval export-stock --data prepared"),
        ("export-stock/normlab.json", "generate export-stock --prompt a"),
        ("export-stock/tokenizer/normlab_tokenizer.json", "generate export-stock --prompt a"),
        ("sweep/sweep.json", "compare sweep --out report"),
        ("sweep/sweep.json", "sweep --config study.yaml --out sweep"),
        ("sweep/runs/*/summary.json", "compare sweep --out report"),
        ("sweep/runs/*/checkpoints/*/checkpoint.json", "generate sweep --prompt a"),
    ],
)
def test_a_newer_version_is_refused(stored, capsys, pattern, command):
    for path in stored.glob(pattern):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert main(command.split()) == 2
    assert "Upgrade normlab" in capsys.readouterr().err
