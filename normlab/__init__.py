"""Pretrain a GPT under DeepSpeed, and learn which norm placement, rate and warmup survive."""

from pathlib import Path
from typing import TYPE_CHECKING

from normlab import compat

if TYPE_CHECKING:
    from normlab.data.tokenizer import Tokenizer
    from normlab.model.decoder import Decoder

__version__ = "0.1.0"
__all__ = ["load"]

compat.install()


def load(run_or_export: str | Path) -> "tuple[Decoder, Tokenizer]":
    """The model, on the CPU and in eval mode, and its tokenizer. Imports no DeepSpeed.

    It also takes a checkpoint, a sweep for its best run, and a Hugging Face GPT-2 or Llama model by name or folder.
    """
    from normlab.hf.finding import find_model
    from normlab.hf.loading import build_model

    source = find_model(run_or_export)
    return build_model(source), source.tokenizer
