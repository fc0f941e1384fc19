"""TensorBoard's mirror of metrics.jsonl."""

import math
import os
import struct
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from normlab.configs.storage import Json

_TAGS = {
    "loss": "train/loss",
    "lr": "train/lr",
    "grad_norm": "train/grad_norm",
    "step_s": "train/step_s",
    "loss_scale": "train/loss_scale",
    "val_loss": "val/loss",
}


class Board:
    def __init__(self, folder: Path, last_step: int) -> None:
        """Opens the board after `last_step`, dropping what a killed run wrote beyond it."""
        resumed = [_drop_after(path, last_step) for path in folder.glob("events.out.tfevents.*")]
        # purge_step tells a TensorBoard that is already running to forget those steps too.
        self.writer: Any = SummaryWriter(str(folder), purge_step=last_step + 1 if resumed else None, flush_secs=10)

    def add(self, row: Json) -> None:
        scalars = {tag: row[key] for key, tag in _TAGS.items() if key in row}
        for key, values in row.items():
            if key.startswith("layer_"):
                scalars |= {f"{key.removeprefix('layer_')}/layer_{i:02d}": value for i, value in enumerate(values)}
        # One event for the step: add_scalar would cost more than the rest of the logging together.
        values = [Summary.Value(tag=tag, simple_value=math.nan if v is None else v) for tag, v in scalars.items()]
        self.writer.file_writer.add_summary(Summary(value=values), row["step"])

    def flush(self) -> None:
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


def _drop_after(path: Path, last_step: int) -> Path:
    """Cut an event file at its first later or half-written record: length, checksum, event, checksum."""
    with path.open("rb") as file:
        kept = 0
        while len(header := file.read(12)) == 12:
            (length,) = struct.unpack("<Q", header[:8])
            body = file.read(length + 4)
            if len(body) < length + 4 or Event.FromString(body[:-4]).step > last_step:
                break
            kept = file.tell()
    os.truncate(path, kept)
    return path
