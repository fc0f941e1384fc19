"""Pretrain a GPT under DeepSpeed, and learn which norm placement, rate and warmup survive."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from normlab.data.tokenizer import Tokenizer
    from normlab.model.decoder import Decoder

__version__ = "0.1.0"
__all__ = ["load"]


def load(run_or_export: str | Path) -> "tuple[Decoder, Tokenizer]":
    """The model, on the CPU and in eval mode, and its tokenizer. Imports no DeepSpeed."""
    from normlab.tools.exporting.loading import load_model

    return load_model(run_or_export)
