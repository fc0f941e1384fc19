"""Forecasts the learning rates and the loss of a planned run from the runs of smaller models.

The planned run is the full-size run that the user wants advice on, and a candidate is a norm placement with one value
of each other compared setting. The forecast scales a candidate's measurements to the planned size:

- Learning rates are divided by the square root of the growth in parameters. Those of muP models and of proxies
  (narrow models that are scaled to behave as the planned one) transfer unchanged.
- `best_lr` is the geometric mean over the sizes, capped by `max_usable_lr` where the runs show that limit.
- `max_usable_lr` and `first_failing_lr` come from the size nearest the planned one, usually the largest. A smaller
  model that fails abruptly (`LrCurve.is_at_a_cliff`) can lower them. curves.py defines all three.
- The loss is E + A / parameters^0.1 + B / tokens^0.4, fitted to the runs and scaled to pass through the largest size.

The exponents are fixed, and nothing corrects a learning rate for the batch, the warmup or the tokens. A term is here
only if it lowered the error on a sweep that it was not fitted on, and the interval is the error measured there.
docs/methods/forecast.md has a worked example, and experiments/forecast_terms.py scores each term.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import geometric_mean
from typing import Literal

import numpy as np

from normlab.analysis.curves import LrCurve
from normlab.analysis.evidence import DECISIVE_KEYS, Candidate, Planned
from normlab.analysis.rows import WARMUP, Caveat, grouped

RestsOn = Literal["real_model", "smaller_models", "too_few_runs"]

LR_EXPONENT = -0.5  # a learning rate is proportional to this power of the parameters
LOSS_EXPONENTS = (0.1, 0.4)  # of the parameters, and of the tokens
HEADROOM = 2.5  # `launch_lr` is at most `first_failing_lr` divided by this
LEAST_ERROR = 2.0  # the interval is `max_usable_lr` divided and multiplied by this, if no extrapolation is needed
ERROR_GROWTH = 0.2  # that factor grows with this power of the planned run's parameters over the largest model's
PROXY_ERROR = 2.2  # the interval's factor for proxies: their error on the one real model that it was set on
SWEPT_LRS = 3  # fewer learning rates cannot enclose a best one
SAME_LENGTH = 1.5  # runs whose tokens are within this factor count as equally long
LOSS_SIZES = 3  # the minimum number of model sizes for a forecast of the loss
LEAST_LOSS_PARAMS = 1e6  # from smaller models, the loss has come out up to 18% too low
TESTED_REACH = {"params": 45, "tokens": 45}  # the largest tested ratio of the planned run to the largest model
FP16_MAX = 65504.0


@dataclass(frozen=True)
class Forecast:
    """What one candidate is expected to do in the planned run, with `warmup_steps`. An unknown number is None."""

    candidate: Candidate
    warmup_steps: int
    rests_on: RestsOn = "too_few_runs"  # the kind of evidence behind the numbers
    caveats: list[Caveat] = field(default_factory=list)
    curves: list[LrCurve] = field(default_factory=list)  # the source of the numbers, the largest model first
    launch_lr: float | None = None  # the one to train with: `best_lr`, or less to keep a margin from failure
    best_lr: float | None = None
    best_loss: float | None = None
    max_usable_lr: float | None = None
    low: float | None = None  # `low` and `high` are the ends of the interval of `max_usable_lr`
    high: float | None = None  # also None if the loss did not suffer at any learning rate of the grid
    first_failing_lr: float | None = None

    @property
    def headroom(self) -> float | None:
        return self.first_failing_lr / self.launch_lr if self.first_failing_lr and self.launch_lr else None

    @property
    def is_held_back(self) -> bool:
        """Whether failure is so near the best learning rate that `launch_lr` must be lower than `best_lr`."""
        return bool(self.best_lr and self.first_failing_lr and self.first_failing_lr < HEADROOM * self.best_lr)

    @property
    def fp16_overflows(self) -> bool | None:
        """Whether the residual stream exceeds fp16's largest number.

        None if that is not known: only a run of the real model can show that it does not.
        """
        peak = self.curves[0].example.residual_peak if self.curves else math.nan
        return True if peak > FP16_MAX else False if peak <= FP16_MAX and self.rests_on == "real_model" else None


def forecast(candidate: Candidate, planned: Planned, warmup: int) -> Forecast:
    if refusal := _refusal(candidate, planned, warmup):
        return refusal
    curves = _one_curve_a_size(candidate, planned, warmup)
    most_lrs = max(len(curve.runs) for curve in curves)
    swept = [curve for curve in curves if len(curve.runs) >= min(SWEPT_LRS, most_lrs)]
    largest = swept[0]
    caveats = list(_caveats(candidate, planned, warmup, swept))
    if planned.is_measured_by(largest) and largest.warmup == warmup:
        return _measured(Forecast(candidate, warmup, caveats=caveats, curves=[largest]))

    def carried(lr: float, curve: LrCurve) -> float:
        return lr * lr_scale(curve, planned)

    first_failing_lr = _first_failing_lr(candidate, planned, warmup, swept)
    max_usable_lr = carried(largest.interpolated_max_usable_lr or largest.best_lr, largest)
    max_usable_lr = min(max_usable_lr, first_failing_lr)
    best_lr = geometric_mean([carried(curve.smooth_best_lr, curve) for curve in swept])
    if largest.first_unusable_lr or first_failing_lr < math.inf:
        best_lr = min(best_lr, max_usable_lr)
    max_usable_lr = max(max_usable_lr, best_lr)

    reach = abs(math.log(planned.params / largest.example.params))
    error = PROXY_ERROR if planned.is_proxy(largest) else LEAST_ERROR * math.exp(ERROR_GROWTH * reach)
    sizes = {curve.size.model for curve in swept}
    is_enough = len(sizes) > 1 and most_lrs >= SWEPT_LRS and largest.beats_bigram is not False
    return Forecast(
        candidate,
        warmup,
        rests_on="smaller_models" if is_enough else "too_few_runs",
        caveats=caveats,
        curves=swept,
        launch_lr=_rounded_down(min(best_lr, first_failing_lr / HEADROOM)),
        best_lr=best_lr,
        best_loss=_best_loss(curves, planned),
        max_usable_lr=max_usable_lr,
        low=max_usable_lr / error / _muon_excess(largest, planned),
        high=max_usable_lr * error if largest.first_unusable_lr else None,
        first_failing_lr=first_failing_lr if first_failing_lr < math.inf else None,
    )


def _muon_excess(curve: LrCurve, planned: Planned) -> float:
    """How many times too high a proxy's limit may be under Muon: the root of the ratio of the widths, as measured."""
    settings = curve.example.settings
    if planned.is_proxy(curve) and settings["optim.name"] == "muon":
        return math.sqrt(curve.size.proxy_width / settings["model.d_model"])
    return 1.0


def lr_scale(curve: LrCurve, planned: Planned) -> float:
    """The factor that converts a learning rate of the curve's model to one of the planned model."""
    transfers = planned.is_proxy(curve) or planned.has_shape_of(curve) or curve.example.settings["model.mup"]
    return 1.0 if transfers else (planned.params / curve.example.params) ** LR_EXPONENT


def _first_failing_lr(candidate: Candidate, planned: Planned, warmup: int, swept: list[LrCurve]) -> float:
    """The lowest failing learning rate that the runs imply for the planned run. Infinite if they imply none.

    `swept` has the curves that the forecast is based on, with the size nearest the planned one first.
    """
    # Another curve's failure counts too, if its model is no smaller than the largest that was swept, and its warmup
    # and batch are no smaller than planned.
    no_safer = [curve for curve in candidate.curves if planned.is_no_safer(curve, warmup)]
    counted = [swept[0], *(curve for curve in no_safer if curve.size.model >= swept[0].size.model)]
    lrs = [lr * lr_scale(curve, planned) for curve in counted if (lr := curve.first_failing_lr)]
    # A cliff's learning rate is inversely proportional to the depth. `lr_scale` covers only the square root of that.
    for curve in _shallower_cliffs(swept, planned):
        deeper = planned.config.model.n_layer / curve.size.n_layer
        lrs.append((curve.first_failing_lr or math.inf) * lr_scale(curve, planned) / math.sqrt(deeper))
    return min(lrs, default=math.inf)


def _shallower_cliffs(curves: list[LrCurve], planned: Planned) -> list[LrCurve]:
    if planned.has_shape_of(curves[0]):
        return []
    return [curve for curve in curves if curve.is_at_a_cliff and curve.size.n_layer < planned.config.model.n_layer]


def _refusal(candidate: Candidate, planned: Planned, warmup: int) -> Forecast | None:
    """A forecast without a `launch_lr` and with the reason, if the runs cannot support a forecast. Otherwise None.

    They cannot if they differ from the planned run in one of `DECISIVE_KEYS`, show only failure, or learned only with a
    warmup while `warmup` is 0.
    """
    nearest = planned.nearest_size(candidate.curves)
    differences = planned.differences(nearest[0], candidate.settings)
    learned = [curve for curve in candidate.curves if curve.has_learned]
    failed = [c for c in nearest if not c.has_learned and c.first_failing_lr and planned.is_no_safer(c, warmup)]
    if decisive := {key: values for key, values in differences.items() if key in DECISIVE_KEYS}:
        return Forecast(candidate, warmup, caveats=[Caveat("other_question", differences=decisive)])
    if not learned or (failed and not any(curve.warmup <= warmup for curve in nearest if curve.has_learned)):
        curve = (failed or nearest)[0]
        caveats = [Caveat("nothing_learned", curve=curve)]
        lr = curve.first_failing_lr if failed else None
        return Forecast(candidate, warmup, caveats=caveats, high=lr, first_failing_lr=lr)
    if not warmup and all(curve.warmup for curve in learned):
        return Forecast(candidate, warmup, caveats=[Caveat("only_with_warmup")])
    return None


def _one_curve_a_size(candidate: Candidate, planned: Planned, warmup: int) -> list[LrCurve]:
    """For each model size and length, the curve that learned and is most like the planned run.

    The size nearest the planned one is first.
    """

    def unlikeness(curve: LrCurve) -> tuple[float, ...]:
        warmups = abs(math.log((curve.warmup + 1) / (warmup + 1)))
        batches = abs(math.log(curve.batch_size / planned.config.train.batch_size))
        return len(curve.runs) < SWEPT_LRS, curve.warmup > warmup, warmups, batches

    learned = [curve for curve in candidate.curves if curve.has_learned and (warmup or not curve.warmup)]
    return sorted((min(alike, key=unlikeness) for alike in grouped(learned, lambda c: c.size)), key=planned.distance)


def _measured(blank: Forecast) -> Forecast:
    """Fills the forecast `blank` with the measurements of its one curve, which is a sweep of the planned run itself."""
    (curve,) = blank.curves
    return replace(
        blank,
        rests_on="too_few_runs" if curve.beats_bigram is False else "real_model",
        launch_lr=curve.best_lr,
        best_lr=curve.best_lr,
        best_loss=curve.best_loss,
        max_usable_lr=curve.interpolated_max_usable_lr,
        low=curve.max_usable_lr,
        high=curve.first_unusable_lr,
        first_failing_lr=curve.first_failing_lr,
    )


def _best_loss(curves: list[LrCurve], planned: Planned) -> float | None:
    """The planned run's loss at its best learning rate, from a scaling law that is fitted to the curves.

    None if the models are too few or too small, or if all trained on a similar number of tokens (within a factor of
    1.5) and the planned run trains on another.
    """
    largest = next((curve for curve in curves if len(curve.runs) >= SWEPT_LRS), curves[0])
    lengths = np.array([curve.size.tokens for curve in curves], float)
    tells_length = lengths.max() > SAME_LENGTH * lengths.min() or math.isclose(lengths[0], planned.tokens, rel_tol=0.1)
    if len({curve.size.model for curve in curves}) < LOSS_SIZES or not tells_length:
        return None
    if largest.example.params < LEAST_LOSS_PARAMS:
        return None

    from scipy.optimize import nnls  # slow to import

    def terms(params: float, tokens: float) -> np.ndarray:
        of_params, of_tokens = LOSS_EXPONENTS
        return np.array(
            [1, (largest.example.params / params) ** of_params, (largest.size.tokens / tokens) ** of_tokens]
        )

    design = np.array([terms(curve.example.params, curve.size.tokens) for curve in curves])
    losses = np.array([curve.best_loss for curve in curves])
    # Much shorter or longer runs lie on another part of the curve, so they weigh less.
    weights = np.exp(-abs(np.log(lengths / largest.size.tokens))) / losses
    coefficients, _ = nnls(design * weights[:, None], losses * weights)
    return largest.best_loss * float(coefficients @ terms(planned.params, planned.tokens) / coefficients.sum())


def _caveats(candidate: Candidate, planned: Planned, warmup: int, swept: list[LrCurve]) -> Iterator[Caveat]:
    largest = swept[0]
    is_real = planned.is_measured_by(largest)
    if largest.beats_bigram is False:
        yield Caveat("behind_bigram", loss=largest.best_loss, bigram_loss=largest.example.bigram_loss)
    if len({curve.size.model for curve in swept}) == 1 and not is_real:
        yield Caveat("one_size")
    if not largest.best_is_inside:
        yield Caveat("best_not_enclosed", curve=largest)
    for curve in planned.nearest_size(candidate.curves):
        if not curve.has_learned and curve.first_failing_lr and curve.batch_size < planned.config.train.batch_size:
            yield Caveat("failed_at_smaller_batch", curve=curve)
            break
    if cliffs := _shallower_cliffs(swept, planned):
        yield Caveat("shallower_cliff", curve=cliffs[0])
    if planned.is_proxy(largest):
        yield Caveat("proxies")
        if planned.tokens > SAME_LENGTH * largest.size.tokens:
            yield Caveat("shorter_proxies", of_proxy=largest.size.tokens, of_planned=planned.tokens)
        yield from (Caveat("other_proportion", **each._asdict()) for each in planned.unlike_proportions(largest))
    reach = {"params": planned.params / largest.example.params, "tokens": planned.tokens / largest.size.tokens}
    for name, tested in TESTED_REACH.items():
        if reach[name] > tested and not (name == "params" and planned.is_proxy(largest)):
            yield Caveat("beyond_tested", name=name, reach=reach[name], tested=tested)
    if differences := planned.differences(largest, candidate.settings | {WARMUP: warmup}):
        yield Caveat("other_settings", differences=differences)
    if len(largest.best_runs) == 1:
        yield Caveat("one_seed")
    if largest.beats_bigram is None:
        yield Caveat("no_bigram_loss")


def _rounded_down(lr: float) -> float:
    """The learning rate, rounded down to two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(lr)) - 1)
    return float(f"{math.floor(lr / unit + 1e-9) * unit:.2g}")
