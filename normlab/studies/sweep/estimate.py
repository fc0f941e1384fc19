"""How long a sweep will take, from a few real steps of each of its shapes."""

import math
import statistics
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from normlab.common.errors import InputError
from normlab.configs.loading import with_changes
from normlab.configs.schema import RunConfig
from normlab.configs.study import Study
from normlab.data.corpus import open_corpus
from normlab.runs.folder import RunFolder
from normlab.studies.sweep.pool import Attempt, Pool
from normlab.studies.sweep.sweep_folder import RunQueue, last_words

PILOT_STEPS = 8


@dataclass(frozen=True)
class Cost:
    """What the pilot of one shape measured."""

    step_s: float
    start_s: float
    val_tokens: int


def describe_dry_run(study: Study, out: Path, jobs: int | None = None, table: Path | None = None) -> str:
    pool = Pool(study.ranks, jobs)
    todo = RunQueue(study, out, table).missing()
    time = timedelta(seconds=round(expected_seconds(todo, pool) if todo else 0))
    at_once = pool.at_once(todo) if todo and pool.gpus else pool.slots
    line = f"{len(study.cells)} runs, {len(todo)} to go. Expected time: {time} (h:mm:ss), {at_once} at a time."
    if study.search:
        line += " That is the whole grid; the search runs only a part of it."
    return line


def expected_seconds(configs: list[RunConfig], pool: Pool) -> float:
    examples = list({_shape(config): config for config in configs}.values())
    slots = pool.at_once(configs)
    while len(examples) % slots:  # every slot is busy, as in the sweep
        examples.append(examples[0])
    with tempfile.TemporaryDirectory() as scratch:
        pilots = [_pilot(config, Path(scratch, str(number))) for number, config in enumerate(examples)]
        costs = {_shape(attempt.config): _cost(attempt) for attempt in pool.run_all(pilots, slots)}
    seconds = [_seconds(config, costs[_shape(config)]) for config in configs]
    return max(sum(seconds) / slots, max(seconds))


def _cost(attempt: Attempt) -> Cost:
    folder = RunFolder(Path(attempt.config.out_dir))
    if not folder.is_done():
        raise InputError(f"A trial run crashed: {last_words(attempt)}")
    step_s = statistics.median(row["step_s"] for row in folder.metrics())
    val_tokens = sum(len(part.val) for part in open_corpus(attempt.config.data).parts)
    return Cost(step_s, attempt.seconds - PILOT_STEPS * step_s, val_tokens)


def _seconds(config: RunConfig, cost: Cost) -> float:
    train = config.train
    evaluations = math.ceil(train.steps / (train.eval_every or train.steps))
    tokens = min(train.eval_tokens, cost.val_tokens)
    forward_passes = evaluations * tokens / config.batch_tokens
    return cost.start_s + cost.step_s * (train.steps + forward_passes / 3)


def _shape(config: RunConfig) -> str:
    """The settings that decide what a step costs. Placements differ by little."""
    model = {"n_layer", "n_head", "d_model", "d_ff", "seq_len"}
    train = {"batch_size", "micro_batch_size", "zero_stage", "precision", "compile", "activation_checkpointing"}
    return config.model_dump_json(include={"model": model, "train": train, "data": {"tokenizer", "vocab_size"}})


def _pilot(config: RunConfig, folder: Path) -> RunConfig:
    changes = {"out_dir": str(folder), "train.steps": PILOT_STEPS, "train.eval_tokens": 1, "monitor.first_steps": 1}
    return with_changes(config, changes)
