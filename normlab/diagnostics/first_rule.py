"""The rule that calls a run stable, spiky, stalled or diverged. docs/verdict.md states it in words.

Changing a number or a clause here changes what stored verdicts mean: raise RULE_VERSION with it.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from normlab.runs.history import History

RULE_VERSION = 1

LEARNED = 0.02  # the share of the unigram loss that a run must gain
BLOWN_UP = 1.1  # times the first loss
MIN_STALL_STEPS = 100
LEVEL_STEPS = 20  # the median of this many relative losses is a run's level
SPIKE_WINDOW = 32
SPIKE_SIGMAS = 7.0
SPIKE_RISE = 0.2  # share of the unigram loss


class Verdict(NamedTuple):
    name: str | None
    reason: str


def judge(history: History, val_loss: float | None, warmup_steps: int) -> Verdict:
    """`val_loss` is None where it is not finite, or where the run was stopped for staying non-finite."""
    losses, relative, unigram = history.losses, history.relative_losses, history.unigram_loss
    if val_loss is None:
        return Verdict("diverged", "the loss or the gradient became non-finite and stayed so")
    ending = slice(-max(len(losses) // 10, 1), None)
    # Both must be bad, since a model that merely overfits can have any validation loss.
    if val_loss > BLOWN_UP * losses[0] and (len(losses) < 10 or not np.mean(losses[ending]) < losses[0]):
        return Verdict("diverged", f"it ended at {val_loss:.3g}, above its first loss of {losses[0]:.3g}")

    spikes = find_spikes(history)
    if val_loss < (1 - LEARNED) * unigram or _level(relative[ending]) < 1 - 5 * LEARNED:
        if spikes:
            return Verdict("spiky", f"it learned, with {len(spikes)} spike(s), the first at step {spikes[0]}")
        return Verdict("stable", f"it ended at {val_loss:.3f} against a unigram loss of {unigram:.3f}, with no spike")

    if min(_levels(relative)) < 1 - 5 * LEARNED:
        return Verdict("diverged", f"it had learned, then fell back to the unigram loss of {unigram:.3f} or worse")
    if len(losses) < MIN_STALL_STEPS or len(losses) <= warmup_steps:
        return Verdict(None, "it has not passed the unigram loss, but is too short to be called stalled")
    sixths = [_level(part) for part in np.array_split(relative, 6)]
    # Three standard errors of a difference between two medians.
    noise = 3 * 1.253 * _sigma(relative[np.isfinite(relative)]) * math.sqrt(2 / (len(relative) / 6))
    if sixths[2] - sixths[5] > max(LEARNED, noise) and not spikes and max(sixths[1:]) <= sixths[0]:
        return Verdict(None, "it has not passed the unigram loss, but was still improving")
    return Verdict("stalled", f"it ended at {val_loss:.3f}, no better than the unigram loss of {unigram:.3f}")


def find_spikes(history: History, after: int = 0) -> list[int]:
    """The first step of each spike: a loss that jumps, or a step skipped for more than fp16's loss scale."""
    losses, relative = history.losses, history.relative_losses
    high = losses > BLOWN_UP * losses[0]
    high[[step - 1 for step, reason in history.skipped.items() if reason != "loss_scale"]] = True
    finite = np.flatnonzero(np.isfinite(relative))
    finite = finite[max(np.searchsorted(finite, after) - SPIKE_WINDOW, 0) :]
    if len(finite) > SPIKE_WINDOW:
        values = relative[finite]
        before = sliding_window_view(values[:-1], SPIKE_WINDOW)
        rise = values[SPIKE_WINDOW:] - np.median(before, axis=1)
        high[finite[SPIKE_WINDOW:]] |= rise > np.maximum(SPIKE_SIGMAS * _sigma(before), SPIKE_RISE)
    return _episodes(high, gap=SPIKE_WINDOW // 4)


def find_troubles(history: History, after: int = 0) -> list[int]:
    """The first step of each spike, and of each climb of the loss that is too slow to be one.

    With `after`, earlier steps are not searched again.
    """
    levels = _levels(history.relative_losses)
    climbed = np.repeat(levels > np.minimum.accumulate(levels) + SPIKE_RISE / 2, LEVEL_STEPS)
    marked = np.zeros(max(len(history), len(climbed)), bool)
    marked[: len(climbed)] = climbed
    for step in find_spikes(history, max(after - 2 * LEVEL_STEPS, 0)):
        marked[max(step - 1 - LEVEL_STEPS, 0) : step - 1] = False  # the spike dates a climb more exactly
        marked[step - 1] = True
    return [step for step in _episodes(marked, gap=LEVEL_STEPS) if step > after]


def _sigma(values: np.ndarray) -> np.ndarray:
    """The noise along the last axis, from the steps between neighbours, which a trend does not inflate."""
    return 1.4826 * np.median(np.abs(np.diff(values)), axis=-1) / math.sqrt(2)


def _episodes(marked: np.ndarray, gap: int) -> list[int]:
    steps = np.flatnonzero(marked) + 1
    return steps[np.diff(steps, prepend=-gap) > gap].tolist()


def _levels(relative: np.ndarray) -> np.ndarray:
    whole = relative[: len(relative) // LEVEL_STEPS * LEVEL_STEPS].reshape(-1, LEVEL_STEPS)
    return np.median(np.where(np.isnan(whole), math.inf, whole), axis=1) if len(whole) else np.array([_level(relative)])


def _level(values: np.ndarray) -> float:
    return float(np.median(np.where(np.isnan(values), math.inf, values)))
