"""Which steps do not reach the weights. Every rank decides alike, from the same sums."""

import math
from dataclasses import dataclass, field

from normlab.diagnostics.alarms import SpikeDetector

MAX_BAD_STEPS = 5  # non-finite steps in a row that end a run
SKIP_MIN_HISTORY = 64


@dataclass
class StepFilter:
    spikes: SpikeDetector = field(default_factory=SpikeDetector)
    bad_steps: int = 0  # non-finite in a row
    last_alarm: int = 0  # the last step that was a spike or not finite

    @property
    def gave_up(self) -> bool:
        return self.bad_steps >= MAX_BAD_STEPS

    def reason_to_skip(self, step: int, loss: float, grad_norm: float, scale: float, skip_spikes: bool) -> str | None:
        is_finite = math.isfinite(loss) and math.isfinite(grad_norm)
        is_scale_too_large = not is_finite and math.isfinite(loss) and scale > 1
        if not (is_finite or is_scale_too_large):
            self.bad_steps += 1
            self.last_alarm = step
            return "non_finite"
        self.bad_steps = 0
        if is_scale_too_large:
            return "loss_scale"  # fp16's search for its scale, which is no alarm

        is_spike = self.spikes.is_spike(loss, grad_norm)
        may_skip = skip_spikes and self.spikes.steps_seen >= SKIP_MIN_HISTORY
        self.spikes.remember(loss, grad_norm)
        if is_spike:
            self.last_alarm = step
        return "spike" if is_spike and may_skip else None
