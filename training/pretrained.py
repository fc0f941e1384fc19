"""A trained model to start from or to look at: its shape, its tokenizer and its weights by normlab's names."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from normlab.configs.errors import InputError
from normlab.configs.loading import merge, validate
from normlab.configs.schema import ModelConfig, RunConfig
from normlab.configs.storage import Json
from normlab.data.files import HUB_PREFIX
from normlab.data.tokenizer import Tokenizer
from normlab.data.tokenizer_files import given_tokenizer, load_tokenizer
from normlab.training.hub_models import CONFIG_FILE, HubFolder, download, is_hub_name
from normlab.training.run_folder import RunFolder
from normlab.training.stored_tensors import Checkpoint, find_checkpoint

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

_FREE_KEYS = {"seq_len", "dropout", "attention_dropout"}  # of the model: the weights do not depend on them


@dataclass(frozen=True)
class Pretrained:
    config: ModelConfig
    vocab_size: int  # a foreign model may have more rows than its tokenizer has entries
    tokenizer: Tokenizer
    tokenizer_path: Path
    tensor: Callable[[str], "Tensor"]
    facts: Json  # of the run that made it; empty for a foreign model
    start_id: int | None = None  # what a foreign model expects before a text
    end_ids: Sequence[int] = ()  # and what it may end one with

    def weight(self, name: str, shape: tuple[int, ...]) -> "Tensor":
        """Rows past the context that is used, or past the tokenizer's last entry, are left out."""
        tensor = self.tensor(name).float()
        if name in ("positions.weight", "embed.weight", "head.weight"):
            tensor = tensor[: shape[0]]
        if tensor.shape != shape:
            raise InputError(f"The stored {name} is {tuple(tensor.shape)}, not {shape}. Use the model's own tokenizer.")
        return tensor


def find_pretrained(name: str | Path) -> Pretrained:
    """A run, a checkpoint, an export, or a Hugging Face model by name or folder."""
    path = download(name) if isinstance(name, str) and is_hub_name(name) else Path(name).expanduser()
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give a run's out_dir, an export, or a Hugging Face model.")
    if (path / CONFIG_FILE).is_file() and not RunFolder(path).exists():
        hub, tokenizer = HubFolder(path), given_tokenizer(str(path.absolute()))
        assert tokenizer is not None
        facts, vocab_size = hub.export["run"] if hub.export else {}, hub.settings.get("vocab_size", 0)
        if tokenizer.vocab_size > vocab_size:
            raise InputError(f"The tokenizer of {name} has more entries than its model. Give it its own tokenizer.")
        return Pretrained(
            hub.config, vocab_size, tokenizer, path.absolute(), hub.tensor, facts, hub.start_id(), hub.end_ids()
        )
    folder, checkpoint = find_checkpoint(path)
    config, tokenizer = folder.config(), load_tokenizer(folder.tokenizer_path)
    facts = _facts(folder, config, checkpoint)
    return Pretrained(config.model, tokenizer.vocab_size, tokenizer, folder.tokenizer_path, checkpoint.tensor, facts)


def _facts(folder: RunFolder, config: RunConfig, checkpoint: Checkpoint) -> Json:
    """They are published with an export, so a source is named without its path."""
    summary, train = folder.summary(), config.train
    row = next((row for row in folder.metrics() if row["step"] == checkpoint.step), {})
    return {
        **{
            key: summary.get(key) for key in ("status", "verdict", "params", "precision", "unigram_loss", "data_sha256")
        },
        "placement": config.model.placement,
        "step": checkpoint.step,
        "tokens": checkpoint.step * train.batch_size * config.model.seq_len,
        "val_loss": row.get("val_loss"),
        "optimizer": config.optim.name,
        "lr": config.optim.lr,
        "schedule": config.schedule.name,
        "warmup_steps": config.schedule.warmup_steps,
        "seed": train.seed,
        "document_mask": train.document_mask,
        "data": ", ".join(name if name.startswith(HUB_PREFIX) else Path(name).name for name in config.data.sources),
        "checkpoint_sha256": checkpoint.index["sha256"],
    }


def with_pretrained_shape(config: RunConfig) -> RunConfig:
    """With `train.weights_from`, the model and the tokenizer are those of its source."""
    if not config.train.weights_from:
        return config
    own = RunFolder(Path(config.out_dir).expanduser())
    if own.checkpoint_steps():  # a run that is under way needs its source no more
        model, tokenizer_path = own.config().model, own.tokenizer_path
    else:
        source = find_pretrained(config.train.weights_from)
        model, tokenizer_path = source.config, source.tokenizer_path
    asked = config.model.model_dump(mode="json", include=config.model.model_fields_set)
    fixed = model.model_dump(mode="json", exclude={"dropout", "attention_dropout"})
    if overruled := [key for key in asked if key not in _FREE_KEYS and asked[key] != fixed[key]]:
        log.warning(f"The model is that of {config.train.weights_from}. Not used: model.{', model.'.join(overruled)}.")
    if asked.get("seq_len", 0) > model.seq_len and model.position == "learned":
        raise InputError(f"{config.train.weights_from} has learned {model.seq_len} positions. Lower model.seq_len.")
    settings = merge(config.model_dump(mode="json", exclude_unset=True), {"data": {"tokenizer": str(tokenizer_path)}})
    return validate(RunConfig, settings | {"model": fixed | {key: asked[key] for key in _FREE_KEYS & asked.keys()}})
