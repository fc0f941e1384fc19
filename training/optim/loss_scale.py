"""fp16's loss scale, which keeps small gradients from rounding to zero."""

from dataclasses import dataclass

GROWTH_STEPS = 2000


@dataclass
class LossScaler:
    """Halves the scale when a gradient overflows, and doubles it after a stretch without a skipped step."""

    fp16_scale: float | None = None  # None in the other precisions
    good_steps: int = 0  # since the scale last changed

    @property
    def scale(self) -> float:
        return self.fp16_scale or 1.0

    def update(self, skipped: str | None) -> None:
        self.good_steps = 0 if skipped else self.good_steps + 1
        if skipped == "loss_scale":
            self.fp16_scale = max(self.scale / 2, 1.0)
        elif self.fp16_scale and self.good_steps >= GROWTH_STEPS:
            self.fp16_scale *= 2
            self.good_steps = 0
