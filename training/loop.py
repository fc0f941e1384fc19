"""The training loop: the same code for one CPU rank and for a cluster."""

import gc
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch

from normlab.configs.errors import InputError
from normlab.configs.storage import Json
from normlab.data.batches import PADDING, mean_unigram_loss, validation_rows
from normlab.model.init import initial_tensor
from normlab.training.checkpoints import is_whole, newest_whole_checkpoint, restore_optimizer, save_checkpoint
from normlab.training.engine import Engine, WeightSource
from normlab.training.fingerprint import stored_fingerprint
from normlab.training.group import Group
from normlab.training.guard import Guard
from normlab.training.lineage import run_lineage
from normlab.training.preflight import Job
from normlab.training.pretrained import find_pretrained
from normlab.training.pruning import is_hopeless
from normlab.training.recorder import Past, Recorder
from normlab.training.step import Stepper
from normlab.training.stopping import StopRequest
from normlab.training.stored_tensors import find_checkpoint, warn_if_scrambled
from normlab.training.verdict import LEVEL_STEPS, find_troubles

log = logging.getLogger(__name__)

SHARING_DELAY_S = 65  # NFS may deny a new file or folder for a minute


def train(job: Job, group: Group, stop: StopRequest) -> Json:
    """Run, or resume, a job on this rank. Returns its summary."""
    config = job.config
    _require_shared_folder(job, group)
    engine, guard, past = _restore(job, group)
    stepper = Stepper(job, engine, guard, stop)
    val_rows = validation_rows(job.corpus, config.model.seq_len, config.train.eval_tokens)
    facts = _facts(job, engine, mean_unigram_loss(val_rows, stepper.unigram_losses))

    with stop.listening(), Recorder(job, group.is_main, facts, past) as recorder:
        gc.freeze()  # a full collection would walk every imported object, and stall a step for a quarter of a second
        stepper.restart_clock()
        is_last, troubles, searched = True, list[int](), 0
        for step in range(past.steps + 1, config.train.steps + 1):
            with _traced(job, group, step, stepper) if step in config.monitor.profile_steps else nullcontext():
                row = stepper.take(step)
            facts["attention_kernel"] = stepper.kernel.name
            is_last = step == config.train.steps or (config.train.prune and is_hopeless(recorder.history, config))
            if is_last or _is_due(step, config.train.eval_every):
                row |= _evaluate(job, engine, val_rows)
                stepper.restart_clock()
            recorder.add(row)
            ends = is_last or stepper.must_stop
            if not guard.gave_up and (ends or (_is_due(step, config.checkpoint.every) and not guard.bad_steps)):
                recorder.flush()
                troubles = [each for each in troubles if each <= searched] + find_troubles(recorder.history, searched)
                searched = max(step - 2 * LEVEL_STEPS, 0)  # what the latest steps were is not yet settled
                save_checkpoint(engine, guard, job.folder, step, troubles)
                stepper.restart_clock()
            if ends or guard.gave_up:
                break
        summary = recorder.finish(guard.gave_up) if is_last or guard.gave_up else recorder.summarise("interrupted")
        group.barrier()  # a launcher ends every rank once one has failed, so none leaves before the summary is written
    return summary


@contextmanager
def _traced(job: Job, group: Group, step: int, stepper: Stepper) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profile:
        stepper.restart_clock()
        yield
    names = [f"profile/step-{step}-rank-{rank}.json" for rank in range(group.world_size)]
    if group.is_main:
        job.folder.output.claim(*names)
    group.barrier()
    profile.export_chrome_trace(str(job.folder.path / names[group.rank]))
    stepper.restart_clock()


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _evaluate(job: Job, engine: Engine, val_rows: np.ndarray) -> Json:
    results: Json = {"val_loss": engine.evaluate(val_rows)}
    monitor = job.config.monitor
    if monitor.every and monitor.sample_tokens:
        prompt = val_rows[0, :4][val_rows[0, :4] != PADDING].tolist()
        results["sample"] = job.corpus.tokenizer.decode(prompt + engine.continue_tokens(prompt, monitor.sample_tokens))
    return results


def _restore(job: Job, group: Group) -> tuple[Engine, Guard, Past]:
    """The engine at the run's newest checkpoint, or at its start."""
    config, origin = job.config, job.folder
    checkpoint = newest_whole_checkpoint(origin, group)
    if checkpoint:
        warn_if_scrambled(origin, checkpoint)
    elif config.train.start_from:
        origin, checkpoint = find_checkpoint(Path(config.train.start_from).expanduser(), checked=None)
        if not is_whole(checkpoint.path, group):
            raise InputError(f"{checkpoint.path} is damaged. Restore it, or name another in train.start_from.")
    source = None
    weights: WeightSource = partial(initial_tensor, config.model, config.train.seed)
    if checkpoint:
        log.info(f"Resuming {origin.path} after step {checkpoint.step}")
        weights = checkpoint.weight
    elif config.train.weights_from:
        source = find_pretrained(config.train.weights_from)
        weights = source.weight
    engine = Engine(config, job.corpus.tokenizer, job.micro_batch_size, group, weights)
    if source:
        source.refuse_unused(shard.name for shard in engine.shards)
        if fingerprint := stored_fingerprint(source.checkpoint_index or {}):
            engine.check(fingerprint, config.train.weights_from)
    guard = restore_optimizer(engine, checkpoint) if checkpoint else Guard()
    # A run may resume in another precision.
    guard.fp16_scale = (guard.fp16_scale or config.train.loss_scale) if engine.setup.precision == "fp16" else None
    return engine, guard, Past(origin, checkpoint.step if checkpoint else 0)


def _facts(job: Job, engine: Engine, unigram_loss: float) -> Json:
    earlier = job.folder.summary() if job.folder.exists() else {}
    config, setup, world_size = job.config, engine.setup, engine.group.world_size
    epochs = job.batches.epochs(config.train.steps)
    log.info(
        f"{config.model.placement}, {config.model.norm}, {config.model.init_scheme} init: "
        f"{engine.params:,} parameters, {config.train.steps:,} steps, {' + '.join(f'{e:.3g}' for e in epochs)} epochs. "
        f"{world_size} {setup.device.type} rank(s) with {setup.threads} thread(s), "
        f"ZeRO {setup.zero_stage}, {setup.precision}{', compiled' * setup.compile}"
    )
    return {
        "unigram_loss": unigram_loss,
        "params": engine.params,
        "vocab_size": job.corpus.tokenizer.vocab_size,
        "epochs": max(epochs),
        "attention_kernel": earlier.get("attention_kernel"),
        "lineage": run_lineage(config),
        "device": setup.device.type,
        "world_size": world_size,
        "micro_batch_size": engine.micro_batch_size,
        "zero_stage": setup.zero_stage,
        "precision": setup.precision,
        "compiled": setup.compile,
        "threads": setup.threads,
        "data_sha256": job.corpus.sha256,
        "tokenizer_sha256": job.corpus.tokenizer.sha256,
    }


def _require_shared_folder(job: Job, group: Group) -> None:
    """By a file with a new name, since each node may have an old folder of its own at that path."""
    if group.world_size == 1:
        return
    mark = job.folder.path / f".shared-{group.gather(secrets.randbits(62))[0]}"
    if group.is_main:
        mark.touch()
    group.barrier()
    deadline = time.monotonic() + SHARING_DELAY_S
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    is_shared = all(group.gather(mark.exists()))
    if group.is_main:
        mark.unlink()
    if not is_shared:
        raise InputError(f"Some nodes cannot see {job.folder.path}. Put out_dir on a disk that all nodes share.")
