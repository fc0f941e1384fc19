"""What a placement's ladder says about a target."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from normlab.common.storage import Json
from normlab.configs.schema import RunConfig
from normlab.studies.forecast.ladder import Ladder, target_point
from normlab.studies.forecast.laws import LOSS, Law, Prediction
from normlab.studies.forecast.limits import MAX_INTERVAL, doubts_about, reach_of, refusals, weak_evidence
from normlab.studies.forecast.records import Forecast, Kind
from normlab.studies.forecast.rungs import Rung, block_params, recipe_of

FP16_MAX = 65504.0
WARMUPS_TRIED = 60  # between the ladder's shortest and its longest, in search of the least


@dataclass(frozen=True)
class _Edge:
    """What can be said of the target's edge."""

    kind: Kind
    reason: str
    value: float | None = None
    low: float | None = None
    high: float | None = None


def outlook(rungs: list[Rung], target: RunConfig, others: Sequence[Rung] = ()) -> Forecast:
    """`rungs` are one placement's, and `target` has that placement. Other placements' rungs tell of the scatter."""
    ladder = Ladder.of(rungs, target, others)
    edge_law = ladder.law(lambda rung: rung.edge, has_bounds=True)
    edge = edge_law.predict(target_point(target)) if edge_law else None
    result = _edge(ladder, edge)
    if result.kind != "estimate":
        edge_law = edge = None
    laws = {
        "max_usable_lr": edge,
        "best_lr": ladder.predict(lambda rung: rung.smooth_best_lr if rung.best_is_inside else None),
        "best_loss": ladder.predict(lambda rung: rung.best_loss if rung.edge else None, LOSS),
        "init_grad_norm": ladder.predict(lambda rung: rung.init_grad_norm),
        "residual_peak": ladder.predict(lambda rung: rung.residual_peak if rung.edge else None),
    }
    if result.kind == "declined":
        laws = dict.fromkeys(laws)
    doubts = doubts_about(ladder, edge)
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
        launch_lr=_rounded_down(min(best, edge.low)) if edge else None,
        extrapolation=reach_of(ladder),
        holdout_ratio=edge.holdout_ratio if edge else None,
        largest_rung_lr=ladder.largest[0].max_usable_lr,
        laws=laws,
        rungs=[rung.as_json() for rung in ladder.rungs],
        largest_rung_edge=ladder.largest[0].edge,
        by_warmup=_by_warmup(ladder, edge_law) if edge_law else [],
        least_warmup_steps=_least_warmup(ladder, edge_law) if edge_law else None,
        rungs_left_out=len(ladder.too_short),
    )


def outcome_of(forecast: Mapping[str, Any], trained: list[Rung], target: RunConfig) -> Json | None:
    """What the target really did, if it is among `trained`."""

    def identity(config: RunConfig) -> tuple:
        return config.model.placement, config.model.n_layer, config.model.d_model, recipe_of(config)

    alike = [rung for rung in trained if identity(rung.config) == identity(target)]
    rung = next((rung for rung in alike if math.isclose(rung.tokens, target.tokens, rel_tol=0.01)), None)
    if rung is None:
        return None
    if forecast["kind"] != "estimate" or not (rung.failing_lr and rung.max_usable_lr and rung.edge):
        return rung.as_json() | {"ratio": None, "edge_ratio": None}
    predicted = forecast["max_usable_lr"]
    return rung.as_json() | {"ratio": predicted / rung.max_usable_lr, "edge_ratio": predicted / rung.edge}


def _edge(ladder: Ladder, law: Prediction | None) -> _Edge:
    reasons = refusals(ladder)
    largest = ladder.largest
    if not reasons:
        if all(rung.edge is None for rung in largest) and block_params(ladder.target.model) >= largest[0].params:
            lowest = largest[0].lowest_lr
            reason = f"on the largest rung no rate that was tried, from {lowest:g} up, learned on every seed"
            return _Edge("bound", reason, lowest, high=lowest)
        learned = [rung for rung in largest if rung.edge]
        if learned and all(rung.failing_lr is None for rung in learned):
            reason = "the largest rung's edge lies above its grid, and the target's may be lower. Extend the grid"
            return _Edge("bound", reason, learned[0].edge, low=learned[0].edge)
    if law is None and len({rung.shape for rung in ladder.rungs}) >= 3:
        reasons.append("fewer than three sizes have both a rate that learns and a higher one that fails")
    elif law and not reasons and law.high > MAX_INTERVAL * law.low:
        reasons.append(f"the interval would span over {MAX_INTERVAL:g} times: the rungs scatter, or lie too far away")
    if law is None or reasons:
        return _Edge("declined", "; ".join(reasons + weak_evidence(ladder)))
    return _Edge("estimate", "a power law in size, tokens, batch and warmup", law.value, law.low, law.high)


def _by_warmup(ladder: Ladder, law: Law) -> list[Json]:
    """The target's edge at its own warmup, and at each of the ladder's that two sizes share."""
    shared = [steps for steps in ladder.warmups if sum(rung.warmup == steps for rung in ladder.rungs) > 1]
    point = target_point(ladder.target)
    entries = []
    for steps in sorted({*shared, point.warmup_steps}):
        edge = law.predict(point._replace(warmup_steps=steps))
        entries.append({"warmup_steps": steps, "edge": edge.value, "low": edge.low, "high": edge.high})
    return entries


def _least_warmup(ladder: Ladder, law: Law) -> int | None:
    """With which the target's rate lies below the edge's interval. None if no warmup within the ladder's does."""
    point = target_point(ladder.target)
    between = np.geomspace(ladder.warmups[0] + 1, ladder.warmups[-1] + 1, WARMUPS_TRIED) - 1
    for steps in sorted({round(steps) for steps in between} | set(ladder.warmups)):
        if law.predict(point._replace(warmup_steps=steps)).low >= ladder.target.optim.lr:
            return steps
    return None


def _rounded_down(rate: float) -> float:
    """To two digits, and never up into the edge's interval."""
    unit = 10.0 ** (math.floor(math.log10(rate)) - 1)
    return float(f"{math.floor(rate / unit + 1e-9) * unit:.2g}")


def _too_low(ladder: Ladder, best_lr: float) -> float:
    """A rate can also stall by being too far below the best. This is as near the best as any rung's that did."""
    shares = [rung.too_low_lr / rung.best_lr for rung in ladder.rungs if rung.too_low_lr]
    return max(shares, default=0.0) * (best_lr if best_lr < math.inf else ladder.largest[0].best_lr)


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
