"""The level and the noise of a sequence of finite losses. Medians throughout, so that a spike moves neither."""

import math

import numpy as np
from scipy.ndimage import median_filter

MAX_LEVEL_WINDOW = 51
NOISE_WINDOW = 201
LOCAL_NOISE_WINDOW = 601  # with fewer points, a long run has places where its noise seems low by chance
MAX_WANDER = 5.0
# For white noise of deviation 1, the median size of a second difference.
_MEDIAN_SECOND_DIFFERENCE = 0.6745 * math.sqrt(6)


def level_window(count: int) -> int:
    """How many of `count` points make a level: an odd number, about a fifth of a short run."""
    return min(max(2 * (count // 10) + 1, 5), MAX_LEVEL_WINDOW)


def running_median(values: np.ndarray, window: int, before: float, after: float) -> np.ndarray:
    """Centred, so it does not lag behind a falling curve. `before` and `after` stand in beyond the ends."""
    half = window // 2
    padded = np.pad(values, half, constant_values=(before, after))
    return median_filter(padded, window)[half : half + len(values)]


def levels(losses: np.ndarray) -> np.ndarray:
    window = level_window(len(losses))
    return running_median(losses, window, np.median(losses[:window]), np.median(losses[-window:]))


def noise(losses: np.ndarray) -> float:
    """The standard deviation from step to step. It comes from second differences, which a trend does not inflate."""
    if len(losses) < 3:
        return 0.0
    return float(np.median(np.abs(np.diff(losses, 2)))) / _MEDIAN_SECOND_DIFFERENCE


def local_noise(losses: np.ndarray) -> np.ndarray:
    """The noise around each point: it changes with the batch size and as the loss falls."""
    if len(losses) <= LOCAL_NOISE_WINDOW:
        return np.full(len(losses), noise(losses))
    sizes = np.pad(np.abs(np.diff(losses, 2)), 1, mode="edge")
    return median_filter(sizes, LOCAL_NOISE_WINDOW, mode="mirror") / _MEDIAN_SECOND_DIFFERENCE


def wander(losses: np.ndarray) -> float:
    """How many times further the losses stray from their trend than `noise` says.

    It is 1 for independent batches, and more for a smoothed log or for data that is not shuffled.
    """
    if len(losses) < NOISE_WINDOW or not (deviation := noise(losses)):
        return 1.0
    trend = running_median(losses, NOISE_WINDOW, losses[0], losses[-1])
    spread = float(np.median(np.abs(losses - trend))) / 0.6745
    return min(max(spread / deviation, 1.0), MAX_WANDER)


def median_error(deviation: float, count: int) -> float:
    """The standard error of a median of `count` points."""
    return 1.253 * deviation / math.sqrt(count)


def stretches(marked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each unbroken stretch of True starts, and the index after its end."""
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False))
    return edges[::2], edges[1::2]
