"""A trained model to start from or to look at: its shape, its tokenizer and its weights by normlab's names."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from normlab.configs.errors import InputError
from normlab.configs.loading import merge, validate
from normlab.configs.schema import ModelConfig, RunConfig
from normlab.training.run_folder import RunFolder
from normlab.training.stored_tensors import find_checkpoint

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

_FREE_KEYS = {"seq_len", "dropout", "attention_dropout"}  # of the model: the weights do not depend on them


@dataclass(frozen=True)
class Pretrained:
    config: ModelConfig
    tokenizer_path: Path
    tensor: Callable[[str], "Tensor"]

    def weight(self, name: str, shape: tuple[int, ...]) -> "Tensor":
        """Rows past the context that is used, or past the tokenizer's last entry, are left out."""
        tensor = self.tensor(name).float()
        if name in ("positions.weight", "embed.weight", "head.weight"):
            tensor = tensor[: shape[0]]
        if tensor.shape != shape:
            raise InputError(f"The stored {name} is {tuple(tensor.shape)}, not {shape}. Use the model's own tokenizer.")
        return tensor


def find_pretrained(name: str | Path) -> Pretrained:
    folder, checkpoint = find_checkpoint(Path(name).expanduser())
    return Pretrained(folder.config().model, folder.tokenizer_path, checkpoint.tensor)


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
