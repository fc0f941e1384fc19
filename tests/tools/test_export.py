import shutil
import sys

import pytest
import torch
import torch.nn.functional as F

import normlab
from normlab.cli import main
from normlab.data.batches import evaluation_rows
from normlab.data.corpus import open_corpus
from tests.support import ROOT, shell


@pytest.fixture(scope="module")
def export(trained, tmp_path_factory):
    """Made from a copy of the run in another place, which is then deleted."""
    folder = tmp_path_factory.mktemp("export")
    shutil.copytree(trained.path, folder / "moved")
    assert shell(sys.executable, ROOT / "tools/export.py", folder / "moved", "--out", folder / "out").returncode == 0
    shutil.rmtree(folder / "moved")
    return folder / "out"


def test_a_loaded_run_or_export_gives_the_runs_validation_loss(trained, export):
    rows = torch.from_numpy(evaluation_rows(open_corpus(trained.config().data).parts[0].val, 16, 600))
    for path in (trained.path, trained.checkpoint_path(60), export):
        model, tokenizer = normlab.load(path)
        loss = F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        assert loss.item() == pytest.approx(trained.summary()["val_loss"], abs=1e-5)
        assert tokenizer.decode(tokenizer.encode("To be")) == "To be"


def test_load_imports_no_deepspeed(trained):
    code = f"import normlab, sys; normlab.load({str(trained.path)!r}); assert 'deepspeed' not in sys.modules"
    assert shell(sys.executable, "-c", code).returncode == 0


def test_greedy_generation_follows_the_largest_logit_past_the_context(export, capsys):
    model, tokenizer = normlab.load(export)
    ids = tokenizer.encode("the cat")
    for _ in range(30):
        ids.append(int(model(torch.tensor([ids[-16:]]))[0, -1].argmax()))
    assert main(["generate", str(export), "--prompt", "the cat", "--max-new-tokens", "30", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == tokenizer.decode(ids) + "\n"


def test_wrong_folders_are_refused(trained, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["export", str(trained.path), "--out", str(tmp_path)]) == 2
    assert "not empty" in capsys.readouterr().err
    assert main(["generate", str(tmp_path), "--prompt", "a"]) == 2
    assert "not a run folder" in capsys.readouterr().err
