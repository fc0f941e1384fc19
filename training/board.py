"""TensorBoard's mirror of metrics.jsonl."""

import math
import os
import struct
import textwrap
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter

from normlab.configs.loading import flatten
from normlab.configs.schema import RunConfig
from normlab.configs.storage import Json
from normlab.training.history import History

_TAGS = {
    "loss": "train/loss",
    "lr": "train/lr",
    "grad_norm": "train/grad_norm",
    "step_s": "train/step_s",
    "loss_scale": "train/loss_scale",
    "val_loss": "val/loss",
}


class Board:
    def __init__(self, folder: Path, config: RunConfig, last_step: int) -> None:
        """Opens the board after `last_step`, dropping what a killed run wrote beyond it."""
        old_files = list(folder.glob("events.out.tfevents.*"))
        for path in old_files:
            os.truncate(path, _bytes_up_to(path, last_step) if last_step else 0)
        # purge_step tells a TensorBoard that is already running to forget those steps too.
        self.writer: Any = SummaryWriter(str(folder), purge_step=last_step + 1 if old_files else None, flush_secs=10)
        self.events = cast(Any, self.writer.file_writer)
        if not last_step:
            settings = flatten(config.model_dump(mode="json", exclude={"out_dir"}))
            plain = {key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()}
            self.events.add_summary(hparams_pb(plain, trial_id=config.out_dir))

    def add(self, row: Json) -> None:
        scalars = {tag: row[key] for key, tag in _TAGS.items() if key in row}
        measures = {key.removeprefix("layer_"): values for key, values in row.items() if key.startswith("layer_")}
        for name, by_layer in measures.items():
            scalars |= {f"{name}/layer_{layer:02d}": value for layer, value in enumerate(by_layer)}
        if measures and row["step"] == 1:
            charts = {name: ["Multiline", [rf"^{name}/layer_\d+$"]] for name in measures}
            self.writer.add_custom_scalars({"All layers": charts})
        # One event for the step: add_scalar would cost more than the rest of the logging together.
        values = [Summary.Value(tag=tag, simple_value=math.nan if v is None else v) for tag, v in scalars.items()]
        self.events.add_summary(Summary(value=values), row["step"])
        if "sample" in row:  # indented, so that Markdown leaves it as text
            self.writer.add_text("sample", textwrap.indent(row["sample"], "    ", lambda _: True), row["step"])

    def add_heatmaps(self, history: History) -> None:
        for name in ("grad_norm", "residual_rms"):
            values = history.layers(name)
            if (values > 0).any():
                picture = _heatmap(values, history.monitored_steps)
                self.writer.add_image(f"heatmap/{name}", picture, len(history), dataformats="HWC")

    def flush(self) -> None:
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


def _heatmap(values: np.ndarray, steps: list[int]) -> np.ndarray:
    """Drawn without matplotlib, whose import would cost each short run of a sweep a second."""
    low, high = values[values > 0].min(), np.nanmax(values)
    shades = np.log(np.nan_to_num(values, nan=high).clip(low) / low) / max(math.log(high / low), 1e-9)
    grey = Image.fromarray((shades.T[::-1] * 255).astype(np.uint8)).resize((480, 240), Image.Resampling.NEAREST)
    picture = ImageOps.expand(ImageOps.colorize(grey, "#440154", "#fde725", "#21918c"), (0, 16), "white")
    draw = ImageDraw.Draw(picture)
    draw.text((2, 2), f"log scale, {low:.3g} (dark) to {high:.3g} (yellow); block 0 at the bottom", "black")
    draw.text((2, 258), f"a column per monitored step, from {steps[0]} to {steps[-1]}", "black")
    return np.asarray(picture)


def _bytes_up_to(path: Path, last_step: int) -> int:
    """Where an event file's first later or half-written record starts. A record: length, checksum, event, checksum."""
    kept = 0
    with path.open("rb") as file:
        while len(header := file.read(12)) == 12:
            (length,) = struct.unpack("<Q", header[:8])
            body = file.read(length + 4)
            if len(body) < length + 4 or Event.FromString(body[:-4]).step > last_step:
                break
            kept = file.tell()
    return kept
