"""From the numbers of another trainer's step, on the device, to its line in metrics.jsonl and its alarm."""

import logging
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from normlab.common.storage import Json
from normlab.diagnostics.alarms import WINDOW, SpikeDetector
from normlab.diagnostics.gradients import LocalGradients
from normlab.diagnostics.parameter_measures import BlockParameters
from normlab.diagnostics.ranks import World

log = logging.getLogger(__name__)


class StepNumbers:
    """A step's loss, loss scale and gradient over all ranks. On a GPU they travel while the next step runs."""

    def __init__(self, loss: Tensor | float, gradients: LocalGradients, world: World) -> None:
        self._copies = gradients.copies
        self._arrival = None
        self._numbers: Tensor | np.ndarray
        if world.world_size == 1 and world.device.type == "cpu":  # numpy costs a small model less
            scale = float(gradients.loss_scale)
            squares = (gradients.norms.numpy().astype(float) / (scale if gradients.is_scaled else 1)) ** 2
            self._numbers = np.concatenate([[float(loss), scale], squares])
            return
        means = torch.stack([_on(world.device, loss), _on(world.device, gradients.loss_scale)]) / world.world_size
        numbers = world.sum(torch.cat([means, gradients.squares()]))
        self._numbers = numbers.to("cpu", non_blocking=numbers.is_cuda)
        if numbers.is_cuda:
            self._arrival = torch.cuda.current_stream(numbers.device).record_event()

    @property
    def would_wait(self) -> bool:
        return self._arrival is not None

    def read(self) -> tuple[float, float, np.ndarray]:
        if self._arrival is not None:
            self._arrival.synchronize()
        numbers = self._numbers.numpy() if isinstance(self._numbers, Tensor) else self._numbers
        return float(numbers[0]), float(numbers[1]), numbers[2:] / self._copies


def _on(device: torch.device, value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device).double()
    return torch.full((), value, dtype=torch.float64, device=device)


@dataclass
class RowMaker:
    """Every rank makes the same rows, and so raises the same alarms."""

    quiet_steps: int  # after an alarm, a further one is recorded but not announced
    announces: bool
    spikes: SpikeDetector = field(default_factory=SpikeDetector)
    last_alarm: int = 0

    def remember(self, rows: Iterable[Json]) -> None:
        """Those from before a resume."""
        for row in deque(rows, WINDOW):
            if row["loss"] is not None and row["grad_norm"] is not None:
                self.spikes.remember(row["loss"], row["grad_norm"])

    def complete(self, row: Json, numbers: StepNumbers, by_block: BlockParameters) -> Json:
        """`row` has the step's number and, if the step was monitored, the activations' measures."""
        loss, scale, squares = numbers.read()
        grad_norm = math.sqrt(squares.sum())
        row = {"step": row["step"], "loss": loss, "grad_norm": grad_norm, **row}
        if "layer_residual_rms" in row:
            row |= by_block.of_gradients(squares)
        if not math.isclose(scale, 1):
            row["loss_scale"] = scale

        if math.isfinite(loss) and math.isfinite(grad_norm):
            if self.spikes.is_spike(loss, grad_norm):
                self._raise_alarm(row, "spike", by_block.of_gradients(squares))
            self.spikes.remember(loss, grad_norm)
        elif math.isfinite(loss) and "loss_scale" in row:
            row["skipped"] = "loss_scale"  # fp16's search for its scale, which is no alarm
        else:
            self._raise_alarm(row, "non_finite", by_block.of_gradients(squares))
        return row

    def _raise_alarm(self, row: Json, kind: str, gradients: Json) -> None:
        step = row["step"]
        row["alarm"] = kind
        row["alarm_grad_norms"] = gradients["layer_grad_norm"]
        if self.announces and (not self.last_alarm or step - self.last_alarm > self.quiet_steps):
            what = "is a spike" if kind == "spike" else "is not finite"
            log.warning(f"Step {step:,} {what}: loss {row['loss']:.4g}, gradient norm {row['grad_norm']:.4g}.")
        self.last_alarm = step
