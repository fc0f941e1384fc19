"""Tables for the terminal."""

import math
from collections.abc import Sequence


def number(value: float | None, spec: str = ".3g") -> str:
    return "-" if value is None or math.isnan(value) else format(value, spec)


def as_text(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
