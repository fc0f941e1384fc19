"""Every module, public function and class of a release still imports and takes its arguments."""

import inspect
import json
import sys
from functools import partial
from importlib import import_module

import pytest

from tests.support import ROOT, column, shell, start_ranks, wait_for

RELEASES = [json.loads(path.read_text()) for path in sorted(ROOT.glob("tests/fixtures/api/*.json"))]
MODULES = [(module, names) for release in RELEASES for module, names in release.items()]


def assert_takes(function, released, has_self=False):
    signature = inspect.signature(function)
    own = [None] if has_self else []
    positional = [name for name in released if name[0] != "*"]
    signature.bind(*own, *positional)
    signature.bind(*own, *(name for name in positional if name[-1] != "="))
    signature.bind(*own, **dict.fromkeys(name.strip("*=") for name in released))
    today = list(signature.parameters)[len(own) :]
    assert today[: len(positional)] == [name.strip("=") for name in positional], function


@pytest.mark.parametrize(("module", "names"), MODULES, ids=[module for module, _ in MODULES])
def test_a_released_module(module, names):
    for name, released in names.items():
        today = getattr(import_module(module), name)
        if isinstance(released, list):
            assert_takes(today, released)
        elif isinstance(released, dict):
            for member, parameters in released.items():
                if member == "__init__":
                    assert_takes(today, parameters)
                elif parameters is None:
                    assert hasattr(today, member) or member in today.__annotations__, (name, member)
                else:
                    is_plain = inspect.isfunction(inspect.getattr_static(today, member))
                    assert_takes(getattr(today, member), parameters, has_self=is_plain)
    assert import_module(module).__name__ == module


def test_importing_normlab_loads_nothing_slow_and_no_adapter():
    code = "import sys, normlab; print(*sys.modules)"
    loaded = shell(sys.executable, "-c", code).stdout.split()
    assert "normlab" in loaded
    assert not {"torch", "numpy", "pydantic", "transformers", "normlab.compat.training"} & set(loaded)


def a_released_program(config_path, out):
    """Trains with the released classes, and saves and restores halfway."""
    from normlab.configs.loading import load_config
    from normlab.model.init import initial_tensor
    from normlab.training.checkpoints import newest_whole_checkpoint, restore_optimizer, save_checkpoint
    from normlab.training.engine import Engine
    from normlab.training.group import Group
    from normlab.training.guard import Guard
    from normlab.training.launch import Launch
    from normlab.training.preflight import preflight
    from normlab.training.step import Stepper
    from normlab.training.stopping import StopRequest

    job = preflight(load_config(config_path, [f"out_dir={out}"]), 1)
    with Group.joined(Launch()) as group:
        build = partial(Engine, job.config, job.corpus.tokenizer, job.micro_batch_size, group)
        first = Stepper(job, build(partial(initial_tensor, job.config.model, 0)), Guard(), StopRequest())
        losses = [first.take(step)["loss"] for step in range(1, 6)]
        save_checkpoint(first.engine, first.guard, job.folder, 5, [])
        checkpoint = newest_whole_checkpoint(job.folder, group)
        engine = build(checkpoint.weight)
        second = Stepper(job, engine, restore_optimizer(engine, checkpoint), StopRequest())
        losses += [second.take(step)["loss"] for step in range(6, 11)]
    (out / "losses.json").write_text(json.dumps(losses))


def test_a_program_on_the_released_classes_trains_as_the_loop_does(runs):
    program = partial(a_released_program, runs.config, runs.folder / "old")
    assert wait_for(start_ranks(["--version"], 1, program)) == [0]
    assert json.loads((runs.folder / "old/losses.json").read_text()) == column(runs.train(), "loss")
