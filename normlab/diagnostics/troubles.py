"""Where a run that is under way began to spike or to climb, so that a checkpoint from before can be kept."""

from collections import deque

import numpy as np

from normlab.diagnostics.rises import MIN_RISE, PEAK_SIGMAS
from normlab.diagnostics.smoothing import median_error, noise, wander
from normlab.diagnostics.verdict import judge_curve
from normlab.runs.curve import Curve
from normlab.runs.history import History

SEARCHED_AGAIN = 2000  # steps, before those that are new
CONTEXT = 500  # of these, the first only show what level and noise to expect
BLOCK_STEPS = 50
LEVEL_BLOCKS = 11  # over twice the longest stretch of easy data, which sets no best level
MIN_DRIFT = 0.02  # nats
DRIFT_ERRORS = 5.0


def find_troubles(curve: Curve) -> list[int]:
    """The first step of each spike, and of a rise that has not come back."""
    verdict = judge_curve(curve)
    return verdict.spikes if verdict.rise_step is None else [*verdict.spikes, verdict.rise_step]


def _ends_high(curve: Curve) -> bool:
    """The last step may be a hard batch or the start of a rise. Only the next steps will tell."""
    losses = curve.adjusted_losses()[-BLOCK_STEPS:]
    return len(losses) == BLOCK_STEPS and losses[-1] > np.median(losses) + max(MIN_RISE, PEAK_SIGMAS * noise(losses))


class TroubleTracker:
    """A call costs as much as the steps that are new, however long the run is."""

    def __init__(self) -> None:
        self._seen = 0
        self._troubles: list[int] = []
        self._drift = SlowClimb()

    def troubles(self, history: History) -> list[int]:
        start = max(self._seen - SEARCHED_AGAIN, 0)
        recent = history.curve(start)
        settled_step = int(recent.steps[CONTEXT]) if start else 0
        found = [step for step in find_troubles(recent) if step > settled_step]
        if _ends_high(recent) and max(found, default=0) < recent.last_step - BLOCK_STEPS:
            found.append(recent.last_step)
        self._troubles = [step for step in self._troubles if step <= settled_step] + found
        self._drift.follow(recent, start)
        self._seen = len(history)
        return self._drift.merged_with(self._troubles)


class SlowClimb:
    """Follows the loss against its best level, in blocks of steps.

    A slow climb takes many checkpoints to count as a rise. So its start is reported from the first suspicion on, and
    forgotten if the loss comes back without having risen.
    """

    def __init__(self) -> None:
        self._seen = 0
        self._levels: deque[float] = deque(maxlen=LEVEL_BLOCKS)
        self._best = np.inf
        self._tolerance = MIN_DRIFT
        self._last_good_step = 0  # the first of the last block that was at the best level
        self._is_suspect = False
        self._risen_step: int | None = None  # by which the present climb had become a rise
        self._past_climbs: list[tuple[int, int, int]] = []  # each one's start, and when it had risen and was over

    def follow(self, recent: Curve, start: int) -> None:
        """`start` is the index of the curve's first point in the run."""
        losses = recent.adjusted_losses()
        finite = losses[np.isfinite(losses)][-SEARCHED_AGAIN:]
        if not self._is_suspect:  # the noise of a run that has blown up would excuse anything
            error = median_error(noise(finite), BLOCK_STEPS) * wander(finite) ** 2
            self._tolerance = max(MIN_DRIFT, DRIFT_ERRORS * error)
        first = self._seen - start
        stop = first + (len(losses) - first) // BLOCK_STEPS * BLOCK_STEPS
        levels = np.median(np.nan_to_num(losses[first:stop], nan=np.inf).reshape(-1, BLOCK_STEPS), axis=1)
        for step, level in zip(recent.steps[first:stop:BLOCK_STEPS].tolist(), levels.tolist(), strict=True):
            self._add_block(step, level)
        self._seen = start + stop

    def _add_block(self, step: int, level: float) -> None:
        self._levels.append(level)
        if len(self._levels) == LEVEL_BLOCKS:
            self._best = min(self._best, sorted(self._levels)[LEVEL_BLOCKS // 2])
        height = level - self._best
        if height <= self._tolerance / 3:
            if self._risen_step is not None:
                self._past_climbs.append((self._last_good_step, self._risen_step, step))
            self._risen_step = None
            self._is_suspect = False
            self._last_good_step = step
        elif height > self._tolerance:
            self._is_suspect = True
            if height > MIN_RISE + self._tolerance and self._risen_step is None:
                self._risen_step = step + BLOCK_STEPS

    def merged_with(self, troubles: list[int]) -> list[int]:
        """Adds the climbs, and drops what happened on top of one: a checkpoint from there is not healthy."""
        climbs: list[tuple[int, float, float]] = list(self._past_climbs)
        if self._is_suspect:
            climbs.append((self._last_good_step, self._risen_step or np.inf, np.inf))
        for began, risen, ended in climbs:
            troubles = [step for step in troubles if not risen < step < ended]
            if not any(abs(step - began) <= 2 * BLOCK_STEPS for step in troubles):
                troubles.append(began)
        return sorted(troubles)
