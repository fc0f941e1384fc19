"""Where the norms go: one row per placement.

The table lives beside the schema, and imports no torch, so that a config is checked against it at once.
"""

from dataclasses import dataclass
from typing import Literal

# The slots of a sublayer with branch F:  sum(x + output(F(input(x)))).
Site = Literal["input", "output", "sum"]


@dataclass(frozen=True)
class Placement:
    attention: tuple[Site, ...] = ()  # the slots that hold a norm
    mlp: tuple[Site, ...] = ()
    final_norm: bool = True
    embed_norm: bool = False


PLACEMENTS = {
    "post": Placement(("sum",), ("sum",), final_norm=False),
    "pre": Placement(("input",), ("input",)),
    "sandwich": Placement(("input", "output"), ("input", "output")),
    "peri": Placement(("input", "output"), ("input", "output"), embed_norm=True),
}
