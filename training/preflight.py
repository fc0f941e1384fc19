"""Every check that needs no torch, so that a mistake is reported before the slow imports."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from normlab.configs.errors import InputError
from normlab.configs.loading import flatten
from normlab.configs.schema import DataConfig, ModelConfig, RunConfig
from normlab.data.batches import Batches
from normlab.data.cache import open_corpus
from normlab.data.shards import Prepared
from normlab.training.run_folder import RunFolder

log = logging.getLogger(__name__)

MICRO_BATCH_TOKENS = 16_384
# What makes a run the run it is. The other keys say how it is executed, and may change on resuming.
_IDENTITY = ("model.", "optim.", "schedule.", "train.steps", "train.batch_size", "train.seed")


@dataclass(frozen=True)
class Job:
    """A run that has passed the checks."""

    config: RunConfig
    folder: RunFolder
    corpus: Prepared
    batches: Batches
    micro_batch_size: int


def preflight(config: RunConfig, world_size: int, open_data: Callable[[DataConfig], Prepared] = open_corpus) -> Job:
    micro_batch_size = choose_micro_batch_size(config, world_size)
    _report_idle_options(config.model)
    folder = RunFolder(Path(config.out_dir).expanduser())
    check_folder(folder, config)
    corpus = open_data(config.data)
    batches = Batches(corpus, config.model.seq_len, config.train.batch_size, config.train.seed)
    check_folder(folder, config, corpus)
    return Job(config, folder, corpus, batches, micro_batch_size)


def check_folder(folder: RunFolder, config: RunConfig, corpus: Prepared | None = None) -> None:
    """The folder must be free, or hold this very run."""
    if not _has_history(folder):
        return
    _check_same_settings(folder, config)
    if corpus and folder.summary()["data_sha256"] != corpus.sha256:
        raise InputError(
            f"{folder.path} holds a run on other tokens: the source, tokenizer or val_fraction has changed. "
            "Restore them to resume it, or choose another out_dir."
        )


def choose_micro_batch_size(config: RunConfig, world_size: int) -> int:
    batch_size, requested = config.train.batch_size, config.train.micro_batch_size
    if batch_size % world_size:
        raise InputError(f"train.batch_size ({batch_size}) must be a multiple of the {world_size} ranks.")
    share = batch_size // world_size
    if requested is None:
        largest = min(share, max(MICRO_BATCH_TOKENS // config.model.seq_len, 1))
        return next(size for size in range(largest, 0, -1) if share % size == 0)
    if share % requested:
        raise InputError(
            f"train.batch_size ({batch_size}) must be a multiple of train.micro_batch_size ({requested}) "
            f"× {world_size} rank(s). Change one, or leave micro_batch_size out."
        )
    return requested


def _report_idle_options(model: ModelConfig) -> None:
    if "init" in model.model_fields_set and model.init != model.init_scheme:
        log.warning(f"model.init={model.init} is not used: {model.placement} has its own, from {model.init_scheme}.")
    if model.layout.early_blocks and model.block_layouts[0] == model.layout:
        log.warning(f"None of {model.n_layer} blocks is {model.layout.early_blocks}. Raise model.mix_fraction.")


def _has_history(folder: RunFolder) -> bool:
    if folder.path.is_file():
        raise InputError(f"out_dir {folder.path} is a file. Choose another out_dir.")
    if folder.exists():
        return next(folder.metrics(), None) is not None or bool(folder.checkpoint_steps())
    for path in (folder.config_path, folder.metrics_path, folder.tokenizer_path, folder.checkpoint_path(0).parent):
        if path.exists():
            raise InputError(f"{path} exists, and a new run would overwrite it. Choose another out_dir.")
    return False


def _check_same_settings(folder: RunFolder, config: RunConfig) -> None:
    before, now = (flatten(each.model_dump(mode="json")) for each in (folder.config(), config))
    changes = [
        f"{key} was {before.get(key)}, now {now.get(key)}"
        for key in {**before, **now}
        if key.startswith(_IDENTITY) and before.get(key) != now.get(key)
    ]
    if changes:
        raise InputError(
            f"{folder.path} holds a run with other settings ({'; '.join(changes)}). "
            "Restore them to resume it, or choose another out_dir."
        )
