"""What happens to each step's gradient: clipped, unscaled, or dropped. Every rank decides alike from the same sums."""

import math
from dataclasses import dataclass, field

import numpy as np

MAX_BAD_STEPS = 5  # non-finite steps in a row that end a run
SCALE_GROWTH_STEPS = 2000
OUTLIER_WINDOW = 128
OUTLIER_SIGMAS = 6.0
ALARM_MIN_HISTORY = 16
SKIP_MIN_HISTORY = 64


@dataclass
class Guard:
    """The fields are stored in checkpoints."""

    fp16_scale: float | None = None  # None in the other precisions
    good_steps: int = 0  # since the loss scale last changed
    bad_steps: int = 0  # non-finite in a row
    updates: int = 0  # steps that reached the weights
    last_alarm: int = 0  # the last step with a non-finite or outlying loss or gradient norm
    recent_losses: list[float] = field(default_factory=list)
    recent_grad_norms: list[float] = field(default_factory=list)

    @property
    def loss_scale(self) -> float:
        return self.fp16_scale or 1.0

    @property
    def gave_up(self) -> bool:
        return self.bad_steps >= MAX_BAD_STEPS

    def reason_to_skip(self, step: int, loss: float, grad_norm: float, skip_spikes: bool) -> str | None:
        if math.isfinite(loss) and math.isfinite(grad_norm):
            known = len(self.recent_losses)
            is_outlier = known >= ALARM_MIN_HISTORY and self._is_outlier(loss, grad_norm)
            if is_outlier:
                self.last_alarm = step
            # Outliers are remembered too, or a lasting change of level would be skipped for ever.
            self.recent_losses = [*self.recent_losses, loss][-OUTLIER_WINDOW:]
            self.recent_grad_norms = [*self.recent_grad_norms, grad_norm][-OUTLIER_WINDOW:]
            return "spike" if is_outlier and skip_spikes and known >= SKIP_MIN_HISTORY else None
        if math.isfinite(loss) and self.loss_scale > 1:
            return "loss_scale"  # fp16's search for its scale, which is no alarm
        self.last_alarm = step
        return "non_finite"

    def grad_factor(self, grad_norm: float, clip: float | None) -> float:
        return (min(clip / (grad_norm + 1e-6), 1.0) if clip else 1.0) / self.loss_scale

    def count(self, skipped: str | None) -> None:
        self.bad_steps = self.bad_steps + 1 if skipped == "non_finite" else 0
        self.updates += skipped is None
        self.good_steps = 0 if skipped else self.good_steps + 1
        if skipped == "loss_scale":
            self.fp16_scale = max(self.loss_scale / 2, 1.0)
        elif self.fp16_scale and self.good_steps >= SCALE_GROWTH_STEPS:
            self.fp16_scale, self.good_steps = self.fp16_scale * 2, 0

    def _is_outlier(self, loss: float, grad_norm: float) -> bool:
        recent = np.array([self.recent_losses, self.recent_grad_norms])
        return bool(np.any([loss, grad_norm] > recent.mean(1) + OUTLIER_SIGMAS * recent.std(1)))
