"""A power law in depth and width, fitted to a ladder, with an interval for a size beyond it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from normlab.common.records import Record

CONFIDENCE = 0.9
SIZE_WEIGHT = 2  # the slopes change along a ladder, so those at its top count most
LEAST_NOISE = 0.1  # in the log: a few rungs can lie on a line by chance


class Point(NamedTuple):
    n_layer: int
    d_model: int
    value: float = math.nan
    is_lower_bound: bool = False


@dataclass(frozen=True)
class Prediction(Record):
    value: float
    low: float
    high: float
    depth_exponent: float | None  # None where the ladder cannot tell it from the other
    width_exponent: float | None
    holdout_ratio: float | None  # predicted over measured on the largest rung, from the other rungs


def predict(points: Sequence[Point], target: Point) -> Prediction | None:
    """None where the rungs do not determine the target, or leave nothing over to show their scatter."""
    points = [point for point in points if 0 < point.value < math.inf]
    exact = [point for point in points if not point.is_lower_bound]
    if not _determines(exact, _terms([target])[0]):
        return None
    freedom, at = len(exact) - int(np.linalg.matrix_rank(_terms(exact))), _terms([target])[0]
    if freedom < 1:
        return None
    law, residuals = _fit(points, SIZE_WEIGHT)[0], _fit(points, 0)[1]
    noise = max(math.sqrt(residuals @ residuals / freedom), LEAST_NOISE)
    leverage = float(np.square(at @ _solver(exact, SIZE_WEIGHT)).sum())
    margin = float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * noise * math.sqrt(1 + leverage)
    # Scatter says nothing about a law that bends, and the rung left out does.
    holdout = _holdout_ratio(points)
    margin = max(margin, abs(math.log(holdout or 1)))
    depth, width = (float(law[i]) if _determines(exact, np.eye(3)[i]) else None for i in (1, 2))
    value, low, high = np.exp(np.clip(at @ law + np.array([0, -margin, margin]), -700, 700)).tolist()
    return Prediction(value, low, high, depth, width, holdout)


def _terms(points: Sequence[Point]) -> np.ndarray:
    return np.array([[1, math.log(point.n_layer), math.log(point.d_model)] for point in points]).reshape(-1, 3)


def _determines(points: Sequence[Point], terms: np.ndarray) -> bool:
    design = _terms(points)
    return bool(points) and np.linalg.matrix_rank(np.vstack([design, terms])) == np.linalg.matrix_rank(design)


def _solver(points: Sequence[Point], size_weight: float) -> np.ndarray:
    """From the rungs' logs to the law, by least squares with weights in proportion to size ** size_weight."""
    sizes = np.array([point.n_layer * point.d_model**2 for point in points], float)
    roots = (sizes / sizes.max()) ** (size_weight / 2)
    return np.linalg.pinv(_terms(points) * roots[:, None], rtol=1e-12) * roots


def _fit(points: Sequence[Point], size_weight: float) -> tuple[np.ndarray, np.ndarray]:
    """The law and its residuals. A lower bound pulls on the law only from above it."""
    design, measured = _terms(points), np.log([point.value for point in points])
    is_bound, inverse = np.array([point.is_lower_bound for point in points]), _solver(points, size_weight)
    values = measured
    if is_bound.any():
        for _ in range(500):
            values = np.where(is_bound, np.maximum(measured, design @ inverse @ values), measured)
    return inverse @ values, values - design @ inverse @ values


def _holdout_ratio(points: Sequence[Point]) -> float | None:
    *rest, largest = sorted(points, key=lambda point: (point.n_layer * point.d_model**2, point.n_layer))
    at = _terms([largest])[0]
    if largest.is_lower_bound or not _determines([point for point in rest if not point.is_lower_bound], at):
        return None
    return math.exp(at @ _fit(rest, SIZE_WEIGHT)[0]) / largest.value
