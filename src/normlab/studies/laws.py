"""A power law in size, tokens, batch and warmup, fitted to a ladder, with an interval for a model beyond it.

It is a ridge regression in the logs. An exponent that the ladder cannot measure stays near 0, and widens the interval
by what it might be. docs/methods/forecast.md gives the reasons.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

CONFIDENCE = 0.9
SIZE_WEIGHT = 0.5  # a rung weighs as its size to this power: slopes change along a ladder, so its top counts most
LEAST_NOISE = 0.1  # in the log: a few rungs can lie on a line by chance
WARMUP_SCALE = 50  # steps. A much shorter warmup changes nothing
# What each exponent is likely to be, as a standard deviation around 0.
EXPONENT_SPREADS = {"size": 0.5, "shape": 0.4, "tokens": 0.15, "batch": 0.2, "warmup": 0.6, "warmup by size": 0.07}
KINK_SPREAD = 0.4  # of the change in the warmup's exponent at each warmup of the ladder
BEND = 0.3  # the law's own error, in usual scatters, for each e-fold of size beyond the ladder
PRIOR_RUNGS = 4  # what is known from elsewhere about the scatter counts as this many rungs
KNOWN_EXPONENT = 0.3  # an exponent with a larger standard error is not shown
TREND_SIGMAS = 2  # half of a trend is carried on where it is this many standard errors
FLOOR_SHARE = 0.3, 0.25  # of the lowest loss: the floor's likely place and its spread, set on two public sweeps
PROXY_SPREAD = 0.05  # of the exponent in a proxy's own size. A limit's rise with it is not counted on
NEAR_TOKENS = 4.5  # a factor
SAME_SIZE = 1.2  # rungs within this factor are one size
_LEVEL = (1 + CONFIDENCE) / 2
_SIGMAS = float(ndtri(_LEVEL))


class Point(NamedTuple):
    n_layer: int
    d_model: int
    value: float = math.nan
    is_lower_bound: bool = False
    tokens: float = 1
    batch_tokens: float = 1
    warmup_steps: int = 0
    bulk: float = 1  # its parameters, over those that the target would have at this depth and width

    @property
    def size(self) -> float:
        return self.n_layer * self.d_model**2 * self.bulk


@dataclass(frozen=True)
class Prediction:
    value: float
    low: float
    high: float
    depth_exponent: float | None  # None where the ladder cannot tell it from the others
    width_exponent: float | None
    holdout_ratio: float | None  # predicted over measured at the largest size, from the other rungs
    tokens_exponent: float | None = None
    batch_exponent: float | None = None

    def chance_below(self, value: float) -> float:
        """That the true value lies below this one."""
        sigma = math.log(self.high / self.low) / (2 * _SIGMAS)
        return float(ndtr(math.log(value / self.value) / sigma))

    def times(self, factor: float) -> "Prediction":
        return replace(self, value=self.value * factor, low=self.low * factor, high=self.high * factor)


@dataclass(frozen=True)
class Quantity:
    """How much a measured quantity moves, in the log."""

    exponent_scale: float  # of EXPONENT_SPREADS
    usual_scatter: float
    least_scatter: float
    is_anchored: bool = False  # it goes on from the largest size's own value, with only as much of the trend as is sure
    size_spread: float | None = (
        None  # of the exponent of the size, where more is known of it than EXPONENT_SPREADS says
    )
    least_sizes: int = 3


RATE = Quantity(1, 0.2, LEAST_NOISE)
LIMIT = replace(RATE, is_anchored=True)
LOSS = Quantity(0.3, 0.01, 0.003)
LOSS_RATIO = Quantity(0.03, 0.008, 0.003)  # between two placements on one rung


class Scatter(NamedTuple):
    squares: float
    freedom: float


class Law:
    """It needs a point whose value is positive, and is no bound. Points without a value are left out."""

    def __init__(self, points: Sequence[Point], quantity: Quantity = RATE) -> None:
        self.points = [point for point in points if 0 < point.value < math.inf]
        self.quantity = quantity
        self._kinks = sorted({point.warmup_steps for point in self.points})[1:-1]
        self._centre = np.mean([_logs(point) for point in self.points], axis=0)
        spreads = [*EXPONENT_SPREADS.values(), *[KINK_SPREAD] * len(self._kinks)]
        self._spreads = quantity.exponent_scale * np.array(spreads)
        if quantity.size_spread is not None:
            self._spreads[:2] = quantity.size_spread, quantity.size_spread / 10  # the size, and the shape
        self._design = np.array([self._terms(point) for point in self.points])
        self._measured = np.log([point.value for point in self.points])
        self._is_bound = np.array([point.is_lower_bound for point in self.points])
        self._sizes = np.array([point.size for point in self.points])

    @cached_property
    def scatter(self) -> Scatter:
        """Of the rungs around an unweighted fit. The scatter sets how far a fit shrinks, so the two are iterated."""
        exact = ~self._is_bound
        noise = self.quantity.usual_scatter
        for _ in range(20):
            fitted = self._design[exact] @ self._solver(exact.astype(float), noise)[:, exact]
            residuals = self._measured[exact] - fitted @ self._measured[exact]
            scatter = Scatter(float(residuals @ residuals), float(exact.sum() - np.trace(fitted)))
            if scatter.freedom < 0.5:
                return Scatter(0, 0)
            noise = math.sqrt(scatter.squares / scatter.freedom)
        return scatter

    def predict(self, target: Point) -> Prediction:
        value, margin = self._log_interval(target)
        low, high = value - margin, value + margin
        longest = max(point.warmup_steps for point in self.points)
        if target.warmup_steps > longest:  # more warmup may do no more
            capped, margin = self._log_interval(target._replace(warmup_steps=longest))
            value, low, high = min(value, capped), min(low, capped - margin), max(high, capped + margin)
        value, low, high = np.exp(np.clip([value, low, high], -700, 700)).tolist()
        warmed = self._terms(target)[1 + list(EXPONENT_SPREADS).index("warmup")]
        return Prediction(
            value,
            low,
            high,
            depth_exponent=self._exponent({"size": 1, "shape": 1, "warmup by size": warmed}),
            width_exponent=self._exponent({"size": 2, "shape": -1, "warmup by size": 2 * warmed}),
            holdout_ratio=self._holdout_ratio,
            tokens_exponent=self._exponent({"tokens": 1}),
            batch_exponent=self._exponent({"batch": 1}),
        )

    def _terms(self, point: Point) -> np.ndarray:
        size, shape, tokens, batch, warmup = _logs(point) - self._centre
        kinks = [max(_log_warmup(point.warmup_steps) - _log_warmup(steps), 0) for steps in self._kinks]
        return np.array([1, size, shape, tokens, batch, warmup, warmup * size, *kinks])

    def _solver(self, weights: np.ndarray, noise: float) -> np.ndarray:
        """The matrix from the rungs' logs to the law's coefficients."""
        roots = np.sqrt(weights)
        penalties = np.diag([0, *(max(noise, 1e-6) / self._spreads)])
        stacked = np.vstack([self._design * roots[:, None], penalties])
        return np.linalg.pinv(stacked)[:, : len(weights)] * roots

    @cached_property
    def _noise(self) -> float:
        """A low scatter may be chance, so it is drawn up toward the usual one."""
        expected = PRIOR_RUNGS * self.quantity.usual_scatter**2
        variance = (expected + self.scatter.squares) / (PRIOR_RUNGS + self.scatter.freedom)
        own = self.scatter.squares / self.scatter.freedom if self.scatter.freedom else 0
        return max(math.sqrt(max(variance, own)), self.quantity.least_scatter)

    @cached_property
    def _shrinking(self) -> float:
        """The noise by which the fit shrinks its exponents. Rungs that lie on a law need no shrinking."""
        if not self.scatter.freedom:
            return self._noise
        return min(self._noise, 3 * math.sqrt(self.scatter.squares / self.scatter.freedom))

    @cached_property
    def _fit(self) -> np.ndarray:
        return self._fit_to(np.ones(len(self.points), bool), self._shrinking)

    @cached_property
    def _cautious_fit(self) -> np.ndarray:
        """For the case that the rungs lie on a law by chance."""
        return self._fit_to(np.ones(len(self.points), bool), self._noise)

    def _fit_to(self, is_used: np.ndarray, noise: float) -> np.ndarray:
        """The solver for those rungs. A lower bound counts only where the law would lie below it."""
        weights = (self._sizes / self._sizes[is_used].max()) ** SIZE_WEIGHT * is_used
        counts = ~self._is_bound
        while True:
            solver = self._solver(weights * counts, noise)
            is_above = ~counts & (self._measured > self._design @ solver @ self._measured)
            if not is_above.any():
                return solver
            counts = counts | is_above

    def _error(self, solver: np.ndarray, terms: np.ndarray, noise: float) -> float:
        """Of a fit at those terms: from the rungs' noise, and from the exponents that they leave open."""
        shares = terms @ solver
        left_open = (terms - shares @ self._design)[1:] * self._spreads
        return math.sqrt(noise**2 * (shares @ shares) + left_open @ left_open)

    def _log_interval(self, target: Point) -> tuple[float, float]:
        """Its middle and its margin."""
        freedom = PRIOR_RUNGS + self.scatter.freedom
        noise = self._noise * float(stdtrit(freedom, _LEVEL)) / _SIGMAS  # the noise is itself an estimate
        beyond = max(math.log(target.size / self._sizes.max()), 0)
        bend = 0 if self.quantity.size_spread else BEND * self.quantity.usual_scatter * beyond
        terms = self._terms(target)
        value = float(terms @ self._fit @ self._measured)
        margin = _SIGMAS * math.hypot(self._error(self._cautious_fit, terms, noise), noise, bend)
        margin += abs(value - terms @ self._cautious_fit @ self._measured)
        if self.quantity.is_anchored:
            anchored = self._anchored(target, value)
            value, margin = anchored, margin + abs(anchored - value) / 2
        # Scatter says nothing about a law that bends, and the size left out does.
        return value, max(margin, abs(math.log(self._holdout_ratio or 1)))

    def _anchored(self, target: Point, value: float) -> float:
        """A limit moves by jumps, so the largest size says more of the next than a line through all of them."""
        is_top = (self._sizes * SAME_SIZE > self._sizes.max()) & ~self._is_bound
        if not is_top.any() or target.size < self._sizes.max():
            return value
        coefficients = self._fit @ self._measured
        residual = np.mean((self._measured - self._design @ coefficients)[is_top])
        top = self.points[int(np.argmax(self._sizes * is_top))]
        way = self._terms(target) - self._terms(
            target._replace(n_layer=top.n_layer, d_model=top.d_model, bulk=top.bulk)
        )
        trend = way @ coefficients
        doubt = self._shrinking * np.linalg.norm(way @ self._fit)
        sure_share = trend**2 / (trend**2 + (TREND_SIGMAS * doubt) ** 2 + 1e-30)
        return float(value + residual - (1 - sure_share) * trend)

    def _exponent(self, factors: dict[str, float]) -> float | None:
        """None unless the ladder pins it down, and has at least halved the doubt about it."""
        terms = np.array([0, *(factors.get(name, 0) for name in EXPONENT_SPREADS), *[0] * len(self._kinks)])
        allowed = min(np.linalg.norm(terms[1:] * self._spreads) / 2, KNOWN_EXPONENT * self.quantity.exponent_scale)
        if self._error(self._fit, terms, self._noise) > allowed:
            return None
        return float(terms @ self._fit @ self._measured)

    @cached_property
    def _holdout_ratio(self) -> float | None:
        is_top = self._sizes * SAME_SIZE > self._sizes.max()
        held_out = is_top & ~self._is_bound
        if not held_out.any() or count_sizes(self._sizes[~is_top & ~self._is_bound].tolist()) < 2:
            return None
        predicted = self._design[held_out] @ self._fit_to(~is_top, self._shrinking) @ self._measured
        return math.exp(np.mean(predicted - self._measured[held_out]))


def count_sizes(sizes: Sequence[float]) -> int:
    count, last = 0, 0.0
    for size in sorted(sizes):
        if size >= last * SAME_SIZE:
            count, last = count + 1, size
    return count


def fit(points: Sequence[Point], quantity: Quantity = RATE) -> Law | None:
    """None unless enough shapes have a value that is no bound."""
    exact = [point for point in points if 0 < point.value < math.inf and not point.is_lower_bound]
    if len({(point.n_layer, point.d_model) for point in exact}) < quantity.least_sizes:
        return None
    return Law(points, quantity)


def of_proxies(quantity: Quantity) -> Quantity:
    """Proxies of one model differ little in their best learning rates and their order, so two of them will do."""
    return replace(quantity, size_spread=None if quantity == LOSS_RATIO else PROXY_SPREAD, least_sizes=2)


def predict_loss(points: Sequence[Point], target: Point) -> Prediction | None:
    """It takes three sizes, of proxies too: two cannot show how the curve bends."""
    if not (law := fit(points, LOSS)):
        return None
    with_floor = LawWithFloor(law)
    if with_floor.scatter > LOSS.least_scatter:
        # They lie on no one law. Much shorter or longer runs are on another part of the curve.
        tokens = min(target.tokens, max(point.tokens for point in points))
        near = [point for point in points if tokens / NEAR_TOKENS <= point.tokens <= tokens * NEAR_TOKENS]
        with_floor = LawWithFloor(fit(near, LOSS) or law)
    return with_floor.predict(target)


class LawWithFloor:
    """A loss is a floor, and a power law above it. The floor is a likely one unless the curve shows another."""

    def __init__(self, plain: Law) -> None:
        self._plain = plain
        self._lowest = min(point.value for point in plain.points)
        self._laws = {share: self._law_above(share) for share in np.linspace(0, 0.9, 19).tolist()}
        self._share = min(self._laws, key=self._misfit)  # the floor, over the lowest loss

    @property
    def scatter(self) -> float:
        return math.sqrt(self._squares(self._share) / max(self._plain.scatter.freedom, 1))

    def predict(self, target: Point) -> Prediction:
        """Its interval covers those of the lowest and the highest floor that are plausible."""
        most = self._misfit(self._share) + _SIGMAS**2
        plausible = [share for share in self._laws if self._misfit(share) <= most]
        each = [self._predict(share, target) for share in (self._share, plausible[0], plausible[-1])]
        return replace(each[0], low=min(one.low for one in each), high=max(one.high for one in each))

    def _law_above(self, share: float) -> Law:
        quantity = self._plain.quantity
        stretch = 1 / (1 - share)  # what is left of a loss moves that much more, in the log
        scales = {key: stretch * getattr(quantity, key) for key in ("exponent_scale", "usual_scatter", "least_scatter")}
        above = [point._replace(value=point.value - share * self._lowest) for point in self._plain.points]
        return Law(above, replace(quantity, **scales))

    def _squares(self, share: float) -> float:
        return self._laws[share].scatter.squares * (1 - share) ** 2

    def _misfit(self, share: float) -> float:
        """Twice the negative log of how likely this floor is."""
        likely, spread = FLOOR_SHARE
        return self._plain.scatter.freedom * math.log(self._squares(share) + 1e-9) + ((share - likely) / spread) ** 2

    def _predict(self, share: float, target: Point) -> Prediction:
        above = self._laws[share].predict(target)
        floor = share * self._lowest
        ratio = above.holdout_ratio and share + (1 - share) * above.holdout_ratio
        return replace(
            above, value=floor + above.value, low=floor + above.low, high=floor + above.high, holdout_ratio=ratio
        )


def _logs(point: Point) -> np.ndarray:
    logs = np.log([point.size, point.n_layer / point.d_model, point.tokens, point.batch_tokens])
    return np.append(logs, _log_warmup(point.warmup_steps))


def _log_warmup(steps: int) -> float:
    return math.log1p(steps / WARMUP_SCALE)
