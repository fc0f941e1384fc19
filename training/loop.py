"""The training loop: the same code for one CPU rank and for a cluster."""

import logging
from functools import partial

import numpy as np

from normlab.configs.errors import InputError
from normlab.configs.storage import Json
from normlab.data.batches import evaluation_rows, mean_unigram_loss
from normlab.model.init import initial_tensor
from normlab.training.checkpoints import newest_whole_checkpoint, restore_optimizer, save_checkpoint
from normlab.training.engine import Engine
from normlab.training.group import Group
from normlab.training.guard import Guard
from normlab.training.preflight import Job
from normlab.training.pruning import is_hopeless
from normlab.training.recorder import Recorder
from normlab.training.step import Stepper
from normlab.training.verdict import find_troubles

log = logging.getLogger(__name__)


def train(job: Job, group: Group) -> Json:
    """Run, or resume, a job on this rank. Returns its summary."""
    config = job.config
    engine, guard, last_step = _restore(job, group)
    stepper = Stepper(job, engine, guard)
    val_rows = evaluation_rows(job.corpus.val, config.model.seq_len, config.train.eval_tokens)
    facts = _facts(job, engine, mean_unigram_loss(val_rows, stepper.unigram_losses))

    with Recorder(job, group.is_main, facts, last_step) as recorder:
        _require_shared_folder(job, group)
        stepper.restart_clock()
        for step in range(last_step + 1, config.train.steps + 1):
            row = stepper.take(step)
            facts["attention_kernel"] = stepper.kernel.name
            is_last = step == config.train.steps or (config.train.prune and is_hopeless(recorder.history, config))
            if is_last or _is_due(step, config.train.eval_every):
                row |= _evaluate(job, engine, val_rows)
                stepper.restart_clock()
            recorder.add(row)
            if not guard.gave_up and (is_last or (_is_due(step, config.checkpoint.every) and not guard.bad_steps)):
                recorder.flush()
                save_checkpoint(engine, guard, job.folder, step, find_troubles(recorder.history))
                stepper.restart_clock()
            if is_last or guard.gave_up:
                break
        summary = recorder.finish(guard.gave_up)
    group.barrier()  # a launcher ends every rank once one has failed, so none leaves before the summary is written
    return summary


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _evaluate(job: Job, engine: Engine, val_rows: np.ndarray) -> Json:
    results: Json = {"val_loss": engine.evaluate(val_rows)}
    monitor = job.config.monitor
    if monitor.every and monitor.sample_tokens:
        prompt = job.corpus.val.read(0, 4).tolist()
        results["sample"] = job.corpus.tokenizer.decode(prompt + engine.continue_tokens(prompt, monitor.sample_tokens))
    return results


def _restore(job: Job, group: Group) -> tuple[Engine, Guard, int]:
    """The engine at the newest checkpoint, or at the start, and the step that it stands after."""
    config = job.config
    checkpoint = newest_whole_checkpoint(job.folder, group)
    weights = checkpoint.weight if checkpoint else partial(initial_tensor, config.model, config.train.seed)
    engine = Engine(config, job.corpus.tokenizer.vocab_size, job.micro_batch_size, group, weights)
    guard = restore_optimizer(engine, checkpoint) if checkpoint else Guard()
    # A run may resume in another precision.
    guard.fp16_scale = (guard.fp16_scale or config.train.loss_scale) if engine.setup.precision == "fp16" else None
    if checkpoint:
        log.info(f"Resuming {job.folder.path} after step {checkpoint.step}")
    return engine, guard, checkpoint.step if checkpoint else 0


def _facts(job: Job, engine: Engine, unigram_loss: float) -> Json:
    config, setup, world_size = job.config, engine.setup, engine.group.world_size
    epochs = job.batches.epochs(config.train.steps)
    log.info(
        f"{config.model.placement}, {config.model.norm}, {config.model.init_scheme} init: "
        f"{engine.params:,} parameters, {config.train.steps:,} steps, {epochs:.3g} epochs. "
        f"{world_size} {setup.device.type} rank(s) with {setup.threads} thread(s), "
        f"ZeRO {setup.zero_stage}, {setup.precision}{', compiled' * setup.compile}"
    )
    return {
        "unigram_loss": unigram_loss,
        "params": engine.params,
        "vocab_size": job.corpus.tokenizer.vocab_size,
        "epochs": epochs,
        "attention_kernel": job.folder.summary()["attention_kernel"] if job.folder.exists() else None,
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
    group.barrier()
    if not all(group.gather(job.folder.exists())):
        raise InputError(f"Some nodes cannot see {job.folder.path}. Put out_dir on a disk that all nodes share.")
