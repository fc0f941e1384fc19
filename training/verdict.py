"""The rule that calls a run stable, spiky, stalled or diverged. docs/verdict.md states it in words.

Changing a number or a clause here changes what stored verdicts mean: raise RULE_VERSION with it.
"""

import math
from array import array
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from normlab.configs.storage import Json

RULE_VERSION = 1
VERDICTS = ("stable", "spiky", "stalled", "diverged")

LEARNED = 0.02  # the share of the unigram loss that a run must gain
BLOWN_UP = 1.1  # times the first loss
MIN_STALL_STEPS = 100
SPIKE_WINDOW = 32
SPIKE_SIGMAS = 7.0
SPIKE_RISE = 0.2  # share of the unigram loss


class Verdict(NamedTuple):
    name: str | None
    reason: str


class History:
    """What the rule needs of each step, in a few bytes."""

    def __init__(self) -> None:
        self.losses, self.baselines = array("d"), array("d")
        self.skipped: Counter[str] = Counter()

    def add(self, row: Json) -> None:
        self.losses.append(math.nan if row["loss"] is None else row["loss"])
        self.baselines.append(row["batch_unigram_loss"])
        if row.get("skipped"):
            self.skipped[row["skipped"]] += 1

    def relative_losses(self) -> np.ndarray:
        """Each loss over the unigram loss of its own batch, which removes much of the noise between batches."""
        return np.array(self.losses) / np.array(self.baselines)


def judge(history: History, val_loss: float | None, unigram_loss: float, warmup_steps: int) -> Verdict:
    """`val_loss` is None where it is not finite, or where the run was stopped for staying non-finite."""
    losses, relative = np.array(history.losses), history.relative_losses()
    if val_loss is None:
        return Verdict("diverged", "the loss or the gradient became non-finite and stayed so")
    ending = slice(-max(len(losses) // 10, 1), None)
    # Both must be bad, since a model that merely overfits can have any validation loss.
    if val_loss > BLOWN_UP * losses[0] and (len(losses) < 10 or not np.mean(losses[ending]) < losses[0]):
        return Verdict("diverged", f"it ended at {val_loss:.3g}, above its first loss of {losses[0]:.3g}")

    spikes = find_spikes(history)
    if val_loss < (1 - LEARNED) * unigram_loss or _level(relative[ending]) < 1 - 2 * LEARNED:
        if spikes:
            return Verdict("spiky", f"it learned, with {len(spikes)} loss spike(s), the first at step {spikes[0]}")
        if count := history.skipped["non_finite"] + history.skipped["spike"]:
            return Verdict("spiky", f"it learned, but {count} step(s) were skipped as spikes or as non-finite")
        return Verdict(
            "stable", f"it ended at {val_loss:.3f} against a unigram loss of {unigram_loss:.3f}, with no spike"
        )

    if min(map(_level, np.array_split(relative, max(len(relative) // 20, 1)))) < 1 - 5 * LEARNED:
        return Verdict("diverged", f"it had learned, then fell back to the unigram loss of {unigram_loss:.3f} or worse")
    if len(losses) < MIN_STALL_STEPS or len(losses) <= warmup_steps:
        return Verdict(None, "it has not passed the unigram loss, but is too short to be called stalled")
    sixths = [_level(part) for part in np.array_split(relative, 6)]
    if sixths[2] - sixths[5] > LEARNED and not spikes and max(sixths[1:]) <= sixths[0]:
        return Verdict(None, "it has not passed the unigram loss, but was still improving")
    return Verdict("stalled", f"it ended at {val_loss:.3f}, no better than the unigram loss of {unigram_loss:.3f}")


def find_spikes(history: History) -> list[int]:
    """The first step of each loss spike."""
    losses, relative = np.array(history.losses), history.relative_losses()
    high = losses > BLOWN_UP * losses[0]
    finite = np.flatnonzero(np.isfinite(relative))
    if len(finite) > SPIKE_WINDOW:
        values = relative[finite]
        before = sliding_window_view(values[:-1], SPIKE_WINDOW)
        # The spread of the steps between neighbours, which a trend does not inflate.
        sigma = 1.4826 * np.median(np.abs(np.diff(before)), axis=1) / math.sqrt(2)
        rise = values[SPIKE_WINDOW:] - np.median(before, axis=1)
        high[finite[SPIKE_WINDOW:]] |= rise > np.maximum(SPIKE_SIGMAS * sigma, SPIKE_RISE)
    steps = np.flatnonzero(high) + 1
    return steps[np.diff(steps, prepend=-SPIKE_WINDOW) > SPIKE_WINDOW // 4].tolist()


def _level(values: np.ndarray) -> float:
    return float(np.median(np.nan_to_num(values, nan=math.inf)))
