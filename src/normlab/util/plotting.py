"""One look for every figure: colours that colour-blind readers tell apart, and never colour alone."""

import io
import textwrap
import zlib
from collections.abc import Iterable
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

# Okabe and Ito's palette, less its yellow, which is faint on white.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = "osD^vPX*<>ph"
DASHES = ["-", "--", "-.", ":"]

# A placement has one colour in every figure. The first seven have COLOURS; most others are Paul Tol's.
PLACEMENT_COLOURS = {
    "pre": "#0072B2",
    "post": "#D55E00",
    "peri": "#009E73",
    "sandwich": "#CC79A7",
    "output": "#E69F00",
    "deepnorm": "#56B4E9",
    "plain": "#000000",
    "normformer": "#332288",
    "mix": "#999933",
    "scaled": "#882255",
    "rezero": "#44AA99",
    "tfixup": "#8C564B",
    "keel": "#AA4499",
    "hybrid": "#117733",
    "depth_sandwich": "#CC6677",
    "parallel": "#6699CC",
    "mhc": "#997700",
    "attn_residual": "#666666",
    "gated_residual": "#663300",
    "averaged_sandwich": "#EE8866",
}
_CUSTOM_COLOURS = ["#EE3377", "#7B3FE4", "#C000C0", "#5F8F00", "#004488", "#B8860B", "#008B8B", "#663333", "#9467BD"]

matplotlib.rcParams.update(
    {
        "font.size": 9,
        "axes.titlesize": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "text.parse_math": False,  # a name with $ in it stays text
        "svg.fonttype": "none",
        "svg.hashsalt": "normlab",  # the same runs give the same bytes
    }
)


def panel(title: str, height: float = 3.2, **labels: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(4.4, height), layout="constrained")
    figure.suptitle(textwrap.fill(title, 58), fontsize=9)
    axes = figure.subplots()
    axes.set(**labels)
    return figure, axes


def style(index: int) -> dict[str, Any]:
    """For lines that are not placements."""
    return {
        "color": COLOURS[index % len(COLOURS)],
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": DASHES[index % len(DASHES)],
        "markersize": 4,
    }


def placement_style(placement: str, variant: int = 0) -> dict[str, Any]:
    """The look of a placement's line, which depends on its name alone. A `variant` changes all but the colour."""
    if placement in PLACEMENT_COLOURS:
        index = list(PLACEMENT_COLOURS).index(placement)
        colour = PLACEMENT_COLOURS[placement]
    else:
        index = zlib.crc32(placement.encode(errors="replace"))
        colour = _CUSTOM_COLOURS[index % len(_CUSTOM_COLOURS)]
    return style(index + variant) | {"color": colour}


def legend(figure: Figure, lines: list[Any], labels: Iterable[str]) -> None:
    """Below the axes, in room of its own."""
    texts = [textwrap.fill(label, 56) for label in labels]
    columns = max(1, min(len(texts), 56 // (max(map(len, texts), default=0) + 8)))
    figure.set_figheight(figure.get_figheight() + 0.19 * sum(text.count("\n") + 1 for text in texts) / columns)
    figure.legend(lines, texts, loc="outside lower center", ncols=columns, handlelength=2.6, columnspacing=1.2)


def mark_phases(axes: Any, first_steps: Iterable[int]) -> None:
    for number, step in enumerate(first_steps, 2):
        axes.axvline(step, color="grey", linewidth=0.6)
        label = {"rotation": 90, "ha": "right", "va": "top", "size": 7, "color": "#555555"}
        axes.text(step, 0.99, f"phase {number}", transform=axes.get_xaxis_transform(), **label)


def plain_log_ticks(axis: Any) -> None:
    low, high = sorted(axis.get_view_interval())
    steps: tuple[float, ...] = (1, 1.2, 1.5, 2, 3, 4, 5, 6, 8)
    if high > 300 * low:
        steps = (1,)
    elif high > 4 * low:
        steps = (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def as_svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    return file.getvalue()
