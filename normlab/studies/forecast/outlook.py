"""What a placement's ladder says about a target, and how far that can be trusted."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from normlab.common.storage import Json
from normlab.configs.schema import RunConfig
from normlab.studies.forecast.laws import Point, Prediction, predict
from normlab.studies.forecast.records import Extrapolation, Forecast, Kind
from normlab.studies.forecast.rungs import DECISIVE, Rung, block_params, ladder_for, recipe_of

# How far past its largest rung the method has been checked by training the target: docs/findings.md.
TESTED_REACH = {"params": 8.5, "n_layer": 2.0, "d_model": 2.0, "steps": 1.0}
TESTED_SEEDS = 3
MAX_SPANS = 2.0  # in the log, a target may lie this many of the ladder's own spans beyond it
MAX_INTERVAL = 100.0  # high over low
FP16_MAX = 65504.0


@dataclass(frozen=True)
class _Edge:
    """What can be said of the target's largest usable rate."""

    kind: Kind
    reason: str
    value: float | None = None
    low: float | None = None
    high: float | None = None


def outlook(rungs: list[Rung], target: RunConfig) -> Forecast:
    """`rungs` are one placement's, and `target` has that placement."""
    ladder, differences = ladder_for(rungs, target)
    reach = _reach(ladder, target)
    size = Point(target.model.n_layer, target.model.d_model)
    edge = _law(ladder, size, lambda rung: rung.edge, lambda rung: rung.failing_lr is None)
    result = _edge(ladder, target, differences, edge)
    is_estimate = result.kind == "estimate"
    laws = {
        "max_usable_lr": edge,
        "best_lr": _law([rung for rung in ladder if rung.best_is_inside], size, lambda rung: rung.best_lr),
        "init_grad_norm": _law(ladder, size, lambda rung: rung.init_grad_norm),
        "residual_peak": _law([rung for rung in ladder if rung.edge], size, lambda rung: rung.residual_peak),
    }
    if result.kind == "declined":
        laws = dict.fromkeys(laws)
    elif not is_estimate:
        laws["max_usable_lr"] = None
    doubts = _doubts(ladder, reach, differences, edge)
    best = laws["best_lr"].value if laws["best_lr"] else math.inf
    return Forecast(
        kind=result.kind,
        max_usable_lr=result.value,
        low=result.low,
        high=result.high,
        reason=result.reason,
        safety=_safety(result, target.optim.lr, _too_low(ladder, best), doubts),
        doubts=doubts,
        fp16_overflows=_overflows(laws["residual_peak"], doubts),
        launch_lr=float(f"{min(best, edge.low):.2g}") if edge and is_estimate else None,
        extrapolation=reach,
        holdout_ratio=edge.holdout_ratio if edge and is_estimate else None,
        largest_rung_lr=ladder[-1].max_usable_lr,
        laws=laws,
        rungs=[rung.as_json() for rung in ladder],
    )


def outcome_of(forecast: Mapping[str, Any], trained: list[Rung], target: RunConfig) -> Json | None:
    """What the target really did, if it is among `trained`."""

    def identity(config: RunConfig) -> tuple:
        return config.model.placement, config.model.n_layer, config.model.d_model, config.train.steps, recipe_of(config)

    rung = next((rung for rung in trained if identity(rung.config) == identity(target)), None)
    if rung is None:
        return None
    usable = rung.max_usable_lr if forecast["kind"] == "estimate" and rung.failing_lr else None
    return rung.as_json() | {"ratio": usable and forecast["max_usable_lr"] / usable}


def _law(
    ladder: list[Rung],
    size: Point,
    value: Callable[[Rung], float | None],
    is_bound: Callable[[Rung], bool] = lambda _: False,
) -> Prediction | None:
    models = [rung.config.model for rung in ladder]
    points = [
        Point(m.n_layer, m.d_model, value(r) or math.nan, is_bound(r)) for m, r in zip(models, ladder, strict=True)
    ]
    return predict(points, size)


def _reach(ladder: list[Rung], target: RunConfig) -> Extrapolation:
    return Extrapolation(
        params=block_params(target.model) / ladder[-1].params,
        n_layer=target.model.n_layer / max(rung.config.model.n_layer for rung in ladder),
        d_model=target.model.d_model / max(rung.config.model.d_model for rung in ladder),
        steps=target.train.steps / max(rung.config.train.steps for rung in ladder),
    )


def _edge(ladder: list[Rung], target: RunConfig, differences: list[str], law: Prediction | None) -> _Edge:
    largest = ladder[-1]
    if key := next((key for key in differences if key in DECISIVE), None):
        theirs, ours = recipe_of(largest.config)[key], recipe_of(target)[key]
        return _Edge(
            "declined", f"the ladder has {key}={theirs}, and the target {ours}. Run a ladder with the target's"
        )
    if len({(rung.config.model.n_layer, rung.config.model.d_model) for rung in ladder}) < 3:
        return _Edge("declined", "a law needs three sizes or more. Add rungs")
    for key in ("n_layer", "d_model"):
        sizes, wanted = [getattr(rung.config.model, key) for rung in ladder], getattr(target.model, key)
        span = (max(sizes) / min(sizes)) ** MAX_SPANS
        if not min(sizes) / span <= wanted <= max(sizes) * span:
            spanned = f"model.{key} from {min(sizes)} to {max(sizes)}"
            return _Edge("declined", f"a ladder with {spanned} cannot speak for {wanted}. Add rungs nearer to it")
    if largest.edge is None and block_params(target.model) >= largest.params:
        reason = f"on the largest rung no rate that was tried, from {largest.lowest_lr:g} up, learned on every seed"
        return _Edge("bound", reason, largest.lowest_lr, high=largest.lowest_lr)
    if any(rung.edge is None for rung in ladder):
        return _Edge("declined", "on some rungs no rate learned on every seed. Give them more steps, or other rates")
    if largest.failing_lr is None:
        reason = "the largest rung's edge lies above its grid, and the target's may be lower. Extend the grid"
        return _Edge("bound", reason, largest.edge, low=largest.edge)
    if law is None:
        return _Edge("declined", "too few rungs have their edge inside the grid to tell depth from width. Add some")
    if law.high > MAX_INTERVAL * law.low:
        return _Edge("declined", "the rungs scatter too widely around any law. Add rungs or seeds")
    return _Edge("estimate", "a power law in depth and width", law.value, law.low, law.high)


def _doubts(ladder: list[Rung], reach: Extrapolation, differences: list[str], law: Prediction | None) -> list[str]:
    """Each way in which this forecast goes beyond those that were checked."""
    doubts = [
        f"{key} is {reach[key]:.3g} times the ladder's, and up to {limit:g} is tested"
        for key, limit in TESTED_REACH.items()
        if reach[key] > limit
    ]
    if differences:
        names = ["a plug-in's code" if key.endswith("_sha256") else key for key in differences]
        doubts.append(f"the target differs from the ladder in {', '.join(dict.fromkeys(names))}")
    if (seeds := min(rung.seeds for rung in ladder)) < TESTED_SEEDS:
        doubts.append(f"a rung has {seeds} seed(s), and {TESTED_SEEDS} are tested")
    if law and law.holdout_ratio is None:
        doubts.append("the ladder is too small to check itself on its largest rung")
    return doubts


def _too_low(ladder: list[Rung], best_lr: float) -> float:
    """A rate can also stall by being too far below the best. This is as near the best as any rung's that did."""
    shares = [rung.too_low_lr / rung.best_lr for rung in ladder if rung.too_low_lr]
    return max(shares, default=0.0) * (best_lr if best_lr < math.inf else ladder[-1].best_lr)


def _safety(result: _Edge, rate: float, too_low: float, doubts: list[str]) -> str:
    if result.high is not None and rate > result.high:
        return "unsafe"
    if result.kind != "estimate":
        return "unknown"
    if result.low is not None and rate > result.low:
        return "uncertain"
    if rate <= too_low:
        return "too_low"
    return "untested" if doubts else "safe"


def _overflows(peak: Prediction | None, doubts: list[str]) -> bool | None:
    if peak and peak.value > FP16_MAX:
        return True
    return False if peak and peak.high < FP16_MAX and not doubts else None
