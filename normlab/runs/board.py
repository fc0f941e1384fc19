"""TensorBoard's mirror of metrics.jsonl. It is written anew at each start, so no damage to it can stop a run."""

import math
import textwrap
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import summary as summaries

from normlab.common.ownership import OutputFolder
from normlab.common.storage import Json
from normlab.configs.loading import flatten
from normlab.configs.schema import RunConfig
from normlab.runs.event_file import EventFile
from normlab.runs.folder import RunFolder
from normlab.runs.history import History

_TAGS = {
    "loss": "train/loss",
    "lr": "train/lr",
    "grad_norm": "train/grad_norm",
    "step_s": "train/step_s",
    "loss_scale": "train/loss_scale",
    "val_loss": "val/loss",
}


class Board:
    def __init__(self, folder: Path, config: RunConfig, last_step: int = 0, output: OutputFolder | None = None) -> None:
        """Starts empty; the caller adds the rows up to `last_step` again."""
        self.events = EventFile(output or RunFolder(folder.parent).output, folder.name)
        settings = flatten(config.model_dump(mode="json", exclude={"out_dir"}))
        plain = {key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()}
        self.events.add(hparams_pb(plain, trial_id=config.out_dir))

    def add(self, row: Json) -> None:
        scalars = {tag: row[key] for key, tag in _TAGS.items() if key in row}
        measures = {key.removeprefix("layer_"): values for key, values in row.items() if key.startswith("layer_")}
        for name, by_layer in measures.items():
            scalars |= {f"{name}/layer_{layer:02d}": value for layer, value in enumerate(by_layer)}
        if measures and row["step"] == 1:
            charts = {name: ["Multiline", [rf"^{name}/layer_\d+$"]] for name in measures}
            self.events.add(summaries.custom_scalars({"All layers": charts}))
        # One event for the step: add_scalar would cost more than the rest of the logging together.
        values = [Summary.Value(tag=tag, simple_value=math.nan if v is None else v) for tag, v in scalars.items()]
        self.events.add(Summary(value=values), row["step"])
        if "sample" in row:  # indented, so that Markdown leaves it as text
            sample = textwrap.indent(row["sample"], "    ", lambda _: True)
            self.events.add(summaries.text("sample", sample), row["step"])

    def add_heatmaps(self, history: History) -> None:
        for name in ("grad_norm", "residual_rms"):
            values = history.layers(name)
            if (values > 0).any():
                picture = _heatmap(values, history.monitored_steps)
                self.events.add(summaries.image(f"heatmap/{name}", picture, dataformats="HWC"), len(history))

    def flush(self) -> None:
        self.events.flush()

    def close(self) -> None:
        self.events.close()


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
