"""The norms, blocks, optimizers and measures that plug-ins add, by name. Imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from normlab.configs.placements import Placement


@dataclass(frozen=True)
class BlockKind:
    build: Callable[[Any, int], Any]  # (model config, index from 0) -> a module whose forward is (x, scope) -> x
    layout: Placement  # what lies around the blocks, such as the final norm, and the init


NORMS: dict[str, Callable[[int], Any]] = {}  # (width) -> module
BLOCKS: dict[str, BlockKind] = {}
OPTIMIZERS: dict[str, type] = {}
MEASURES: dict[str, Callable[[Any, Any], Any]] = {}  # (a block's input, its output) -> a number
