"""A resumed run equals an unbroken one."""

import os
import signal
from functools import partial

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from normlab.cli import main
from normlab.training.step import Stepper
from tests.support import assert_same_tensors, column, stored_tensors

KILLED = -signal.SIGKILL
SETTINGS = ["train.steps=16", "checkpoint.every=6", "schedule.warmup_steps=8"]


def die_at(fatal_step):
    take = Stepper.take

    def take_or_die(self, step):
        if step == fatal_step:
            self.engine.group.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        return take(self, step)

    Stepper.take = take_or_die


def kill_and_resume(runs, settings, ranks, then=(), then_ranks=None):
    runs.train(*settings, name="resumed", ranks=ranks, patch=partial(die_at, 10), status=KILLED)
    return runs.train(*settings, *then, name="resumed", ranks=then_ranks or ranks)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, ["train.zero_stage=0"]),
        (2, ["train.zero_stage=1", "optim.name=radam"]),
        (2, ["train.zero_stage=2", "train.micro_batch_size=2"]),
        (2, ["train.zero_stage=3", "train.activation_checkpointing=true"]),
        (1, ["train.precision=fp16", f"train.loss_scale={2**21}"]),
        (2, ["train.precision=bf16"]),
    ],
)
def test_bit_for_bit_with_dropout(runs, ranks, options):
    settings = [*SETTINGS, "model.dropout=0.2", *options]
    resumed, unbroken = kill_and_resume(runs, settings, ranks), runs.train(*settings, ranks=ranks)
    for key in ("step", "loss", "lr", "grad_norm", "loss_scale", "layer_grad_norm", "val_loss"):
        assert column(resumed, key) == column(unbroken, key)
    assert_same_tensors(stored_tensors(resumed), stored_tensors(unbroken))
    files = sorted(resumed.tensorboard_path.glob("events*"))
    events = [event for path in files for event in EventFileLoader(str(path)).Load()]
    assert sorted(e.step for e in events for value in e.summary.value if value.tag == "train/loss") == [*range(1, 17)]


@pytest.mark.parametrize(
    ("optimizer", "before", "after"),
    [
        (["optim.name=adamw"], (2, 2), (1, 3)),
        (["optim.name=adam"], (1, 0), (2, 1)),
        (["optim.name=radam"], (2, 3), (1, 0)),
        (["optim.name=sgd", "optim.momentum=0.9", "optim.lr=0.2"], (2, 0), (2, 3)),
        (["optim.name=sgd", "optim.lr=0.2"], (1, 1), (2, 2)),
    ],
)
def test_at_another_world_size_and_stage(runs, optimizer, before, after):
    settings = [*SETTINGS, *optimizer, f"train.zero_stage={before[1]}"]
    resumed = kill_and_resume(runs, settings, before[0], [f"train.zero_stage={after[1]}"], after[0])
    assert (resumed.summary()["world_size"], resumed.summary()["zero_stage"]) == after
    np.testing.assert_allclose(column(resumed, "loss"), column(runs.train(*settings), "loss"), atol=1e-4, rtol=0)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_finished_run_is_left_alone(runs, corpus, capsys):
    run = runs.train("checkpoint.every=2", name="run")
    assert run.checkpoint_steps() == [8, 10]
    assert {path.suffix for path in run.checkpoint_path(10).iterdir()} == {".safetensors", ".json"}
    before = snapshot(run.path)
    assert main(["train", *runs.arguments()]) == 0
    assert "finished already" in capsys.readouterr().err
    assert main(["train", *runs.arguments("optim.lr=0.5")]) == 2
    assert "optim.lr was 0.01, now 0.5" in capsys.readouterr().err
    assert main(["train", *runs.arguments("data.val_fraction=0.2")]) == 2
    assert "other tokens" in capsys.readouterr().err
    assert snapshot(run.path) == before


def test_a_users_own_files_are_not_overwritten(runs, capsys):
    (runs.folder / "run").mkdir()
    (runs.folder / "run/config.yaml").write_text("# my notes")
    assert main(["train", *runs.arguments()]) == 2
    assert "would overwrite" in capsys.readouterr().err
