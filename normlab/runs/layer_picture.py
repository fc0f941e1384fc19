"""A measure by block and step, as a picture for TensorBoard.

It is drawn with Pillow: importing matplotlib would cost each short run of a sweep a second.
"""

import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from normlab.runs.thinning import FIRST_LOOKS, notable_rows, robust_range, step_edges

WIDTH = 400  # near the size at which TensorBoard shows it, so that its text stays legible
LEFT = 40
RIGHT = 316  # of the cells; the colour bar follows
TOP = 44
CELLS_HEIGHT = 224
START_WIDTH = 56  # of the panel that magnifies the first steps
PANEL_GAP = 16
MOST_COLUMNS = 120
VIRIDIS = np.array([(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)])
NOT_FINITE = (187, 187, 187)


def draw_layers(name: str, values: np.ndarray, steps: list[int]) -> np.ndarray | None:
    """`values` is (monitored step, block). Returns (height, width, 3), or None if no value is above 0."""
    scale = robust_range([values])
    if scale is None:
        return None
    kept = notable_rows(values, MOST_COLUMNS)
    kept_steps = [steps[row] for row in kept]
    low, high = scale
    colours = _colours(np.log(values[kept].clip(low, high) / low) / math.log(high / low))

    picture = _Picture(blocks=values.shape[1])
    picture.text(4, 12, f"{name} (log colours; grey is not finite)", "lm")
    if len(kept) > FIRST_LOOKS and steps[-1] > 10 * steps[FIRST_LOOKS - 1]:
        picture.panel(colours[:FIRST_LOOKS], kept_steps[:FIRST_LOOKS], LEFT, LEFT + START_WIDTH, "first steps")
        picture.panel(colours, kept_steps, LEFT + START_WIDTH + PANEL_GAP, RIGHT, "step")
    else:
        picture.panel(colours, kept_steps, LEFT, RIGHT, "step")
    picture.block_axis()
    picture.colour_bar(low, high)
    return np.asarray(picture.image)


def _colours(shades: np.ndarray) -> np.ndarray:
    """Shades from 0 to 1, as RGB in a new last axis."""
    stops = np.linspace(0, 1, len(VIRIDIS))
    colours = np.stack([np.interp(shades, stops, channel) for channel in VIRIDIS.T], axis=-1)
    colours[np.isnan(shades)] = NOT_FINITE
    return colours.astype(np.uint8)


def _round_steps(first: int, last: int, most: int) -> range:
    spacings = (factor * 10**power for power in range(19) for factor in (1, 2, 5))
    spacing = next(each for each in spacings if (last - first) / each <= most)
    return range(math.ceil(first / spacing) * spacing, last + 1, spacing)


class _Picture:
    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self.row_height = max(CELLS_HEIGHT // blocks, 1)
        self.bottom = TOP + blocks * self.row_height
        self.image = Image.new("RGB", (WIDTH, self.bottom + 48), "white")
        self.draw = ImageDraw.Draw(self.image)
        self.font = ImageFont.load_default(12)

    def text(self, x: float, y: float, text: str, anchor: str) -> None:
        self.draw.text((x, y), text, "black", self.font, anchor)

    def panel(self, colours: np.ndarray, steps: list[int], left: int, right: int, label: str) -> None:
        edges = step_edges(steps)
        step_of_pixel = np.linspace(edges[0], edges[-1], right - left, endpoint=False)
        columns = colours[np.searchsorted(edges, step_of_pixel, "right") - 1]  # (pixel, block, 3)
        cells = columns.transpose(1, 0, 2)[::-1].repeat(self.row_height, axis=0)
        if self.row_height >= 4:
            cells[:: self.row_height] = 255  # a white line between blocks
        self.image.paste(Image.fromarray(cells), (left, TOP))
        for step in _round_steps(steps[0], steps[-1], (right - left) // 60 + 1):
            x = left + (step - edges[0]) / (edges[-1] - edges[0]) * (right - left)
            self.draw.line([(x, self.bottom), (x, self.bottom + 4)], "black")
            self.text(x, self.bottom + 14, f"{step:,}", "mm")
        self.text((left + right) / 2, self.bottom + 34, label, "mm")

    def block_axis(self) -> None:
        self.text(LEFT - 6, TOP - 10, "block", "rm")
        for block in range(0, self.blocks, math.ceil(17 / self.row_height)):
            self.text(LEFT - 6, self.bottom - (block + 0.5) * self.row_height, str(block), "rm")

    def colour_bar(self, low: float, high: float) -> None:
        height = self.bottom - TOP
        bar = _colours(np.linspace(1, 0, height))[:, None].repeat(14, axis=1)
        self.image.paste(Image.fromarray(bar), (RIGHT + 12, TOP))
        for share in np.linspace(0, 1, 5):
            self.text(RIGHT + 30, self.bottom - share * height, f"{low * (high / low) ** share:.3g}", "lm")
