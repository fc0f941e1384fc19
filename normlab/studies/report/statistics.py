"""The statistics of a contest, on bare numbers. docs/sweeps.md gives the reasons."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import TypeVar

import numpy as np
from scipy.special import stdtrit

BySeed = Mapping[int, float]
ByRate = Mapping[float, BySeed]
Name = TypeVar("Name", bound=Hashable)

# The chance that a given arm wrongly beats a given rival. Either of two may, which leaves a margin below 5%.
FALSE_WIN = 0.02
NUMERICAL_NOISE = 1e-4  # two layouts of the same run differ by up to this


@dataclass(frozen=True)
class Difference:
    """How far a rival's loss lies above another's, paired by seed. Without two seeds there is no interval."""

    mean: float
    low: float
    high: float
    seeds: int
    confidence: float

    @property
    def is_clear(self) -> bool:
        return self.low > NUMERICAL_NOISE


def best_rate(scores: ByRate) -> float:
    """Among the rates with the most seeds: a rate whose bad seed crashed must not win by that."""
    return min(scores, key=lambda rate: (-len(scores[rate]), fmean(scores[rate].values()), rate))


def best_loss(scores: ByRate) -> float:
    return fmean(scores[best_rate(scores)].values())


def paired_difference(rival: BySeed, leader: BySeed, tail: float = FALSE_WIN) -> Difference:
    gaps = [rival[seed] - leader[seed] for seed in rival if seed in leader]
    if len(gaps) < 2:
        return Difference(fmean(rival.values()) - fmean(leader.values()), math.nan, math.nan, len(gaps), 1 - 2 * tail)
    mean, margin = fmean(gaps), float(stdtrit(len(gaps) - 1, 1 - tail)) * stdev(gaps) / math.sqrt(len(gaps))
    return Difference(mean, mean - margin, mean + margin, len(gaps), 1 - 2 * tail)


def behind(rival: ByRate, leader: ByRate) -> Difference:
    """Each at its own best rate. A leader with more good rates had more chances to be lucky, and must lead by more."""
    luck = max(_good_rates(leader) / _good_rates(rival), 1)
    return paired_difference(rival[best_rate(rival)], leader[best_rate(leader)], FALSE_WIN / luck)


def _good_rates(scores: ByRate) -> int:
    best = scores[best_rate(scores)]
    return sum(not paired_difference(at_rate, best).is_clear for at_rate in scores.values())


def rank(arms: Mapping[Name, ByRate]) -> tuple[Name, dict[Name, Difference]]:
    """The leader, and how far each other arm is behind it. It has won if every difference is clear."""
    leader, *rivals = sorted(arms, key=lambda name: best_loss(arms[name]))
    return leader, {name: behind(arms[name], arms[leader]) for name in rivals}


def spike_score(values: np.ndarray) -> float:
    """OLMo 2's: the percentage of values at least 7σ from the mean of the 1,000 before.

    Under 4,000 steps the window is a quarter of the run, and a line replaces the mean. Under 128 there is no score.
    """
    values = values[np.isfinite(values)]
    window = min(len(values) // 4, 1000)
    if window < 32:
        return math.nan
    values = values - values.mean()
    times = np.arange(window) - (window - 1) / 2

    def over_windows(series: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.correlate(series[:-1], weights, "valid")

    mean = over_windows(values, np.ones(window)) / window
    slope = over_windows(values, times) / (times @ times) if window < 1000 else 0.0
    variance = over_windows(values**2, np.ones(window)) / window - mean**2 - slope**2 * (times @ times) / window
    distance = np.abs(values[window:] - mean - slope * (window + 1) / 2)
    return 100 * float(np.mean(distance >= 7 * np.sqrt(np.maximum(variance, 1e-18))))
