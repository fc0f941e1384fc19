"""How long a sweep will take, from a few real steps of each of its shapes."""

import statistics
import tempfile
from pathlib import Path

from normlab.configs.errors import InputError
from normlab.configs.loading import with_changes
from normlab.configs.schema import RunConfig
from normlab.data.corpus import open_corpus
from normlab.tools.sweeping.pool import Pool
from normlab.tools.sweeping.sweep_folder import last_words
from normlab.training.run_folder import RunFolder

PILOT_STEPS = 8


def expected_seconds(configs: list[RunConfig], pool: Pool) -> float:
    shapes = {_shape(config): config for config in configs}
    pilots = list(shapes.values())
    slots = min(pool.slots, len(configs))
    pilots += pilots[:1] * (-len(pilots) % slots)  # every slot busy, as in the sweep
    costs = {}
    with tempfile.TemporaryDirectory() as scratch:
        for attempt in pool.run_all([_pilot(config, Path(scratch, str(i))) for i, config in enumerate(pilots)], slots):
            folder = RunFolder(Path(attempt.config.out_dir))
            if not folder.is_done():
                raise InputError(f"A trial run crashed: {last_words(attempt)}")
            step_s = statistics.median(row["step_s"] for row in folder.metrics())
            costs[_shape(attempt.config)] = step_s, attempt.seconds - PILOT_STEPS * step_s
    val_tokens = {
        shape: sum(len(part.val) for part in open_corpus(config.data).parts) for shape, config in shapes.items()
    }
    seconds = [_seconds(config, val_tokens[_shape(config)], *costs[_shape(config)]) for config in configs]
    return max(sum(seconds) / slots, max(seconds))


def _seconds(config: RunConfig, val_tokens: int, step_s: float, start_s: float) -> float:
    train = config.train
    evaluations = -(-train.steps // (train.eval_every or train.steps))
    tokens = min(train.eval_tokens, val_tokens)
    forward_passes = evaluations * tokens / (train.batch_size * config.model.seq_len)
    return start_s + step_s * (train.steps + forward_passes / 3)


def _shape(config: RunConfig) -> str:
    """The settings that decide what a step costs. Placements differ by little."""
    model = {"n_layer", "n_head", "d_model", "d_ff", "seq_len"}
    train = {"batch_size", "micro_batch_size", "zero_stage", "precision", "compile", "activation_checkpointing"}
    return config.model_dump_json(include={"model": model, "train": train, "data": {"tokenizer", "vocab_size"}})


def _pilot(config: RunConfig, folder: Path) -> RunConfig:
    changes = {"out_dir": str(folder), "train.steps": PILOT_STEPS, "train.eval_tokens": 1, "monitor.first_steps": 1}
    return with_changes(config, changes)
