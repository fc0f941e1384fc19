"""What a ladder's runs say about a planned run: a forecast for each placement, and their ranking."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from normlab.configs.loading import with_changes
from normlab.configs.schema import RunConfig
from normlab.runs.records import recoveries_of
from normlab.runs.study_folder import ADVICE_FILE
from normlab.studies.comparisons import grouped, spelled
from normlab.studies.evidence import (
    MAX_INTERVAL,
    Extrapolation,
    Ladder,
    doubts_about,
    least_sizes,
    point_of,
    reach_of,
    refusals,
    target_point,
    weak_evidence,
)
from normlab.studies.ladder import Rung, are_proxies, ladder_for, recipe_of, rungs_of, smallest_first, variants_of
from normlab.studies.ladder_tables import rungs_of_tables
from normlab.studies.laws import LIMIT, LOSS_RATIO, Law, Prediction, fit, of_proxies
from normlab.studies.results import RunResult, RunSet, find_runs, renaming_notes, with_distinct_placements
from normlab.training.costs import block_params
from normlab.util.console import counted, listed
from normlab.util.files import Json, read_json

Kind = Literal["estimate", "bound", "declined"]

HEADROOM = 2.9  # a best learning rate this far below the first that fails does not lie at a cliff
FP16_MAX = 65504.0
WARMUPS_TRIED = 60  # between the ladder's shortest and its longest, in search of the least


@dataclass(frozen=True)
class LimitAtWarmup:
    """The largest usable learning rate that is forecast with this warmup, and its interval."""

    warmup_steps: int
    edge: float
    low: float
    high: float


@dataclass
class Forecast:
    kind: Kind
    max_usable_lr: float | None  # the edge: what a grid of rates would find if it were fine enough
    low: float | None
    high: float | None
    reason: str
    safety: str
    doubts: list[str]
    fp16_overflows: bool | None
    launch_lr: float | None
    extrapolation: Extrapolation
    holdout_ratio: float | None
    largest_rung_lr: float | None
    laws: dict[str, Prediction | None]
    rungs: list[Json]  # rows of rungs.csv
    outcome: Json | None = None  # the target's own row, once it has been trained
    launch_config: str | None = None
    largest_rung_edge: float | None = None
    by_warmup: list[LimitAtWarmup] = field(default_factory=list)
    least_warmup_steps: int | None = None  # for the target's rate
    rungs_left_out: int = 0


@dataclass(frozen=True)
class _Edge:
    """What can be said of the target's edge."""

    kind: Kind
    reason: str
    value: float | None = None
    low: float | None = None
    high: float | None = None
    nothing_works: bool = False


def outlook(rungs: list[Rung], target: RunConfig, others: Sequence[Rung] = ()) -> Forecast:
    """`rungs` are one placement's, and `target` has that placement. `others` are the other placements'."""
    ladder = Ladder.of(rungs, target, others)
    edge_law = ladder.law(lambda rung: rung.edge, LIMIT, has_bounds=True)
    edge = edge_law.predict(target_point(target)) if edge_law else None
    result = _edge(ladder, edge)
    if result.kind != "estimate":
        edge_law = edge = None
    laws = {
        "max_usable_lr": ladder.with_shortfall(edge) if edge else None,
        "best_lr": ladder.predict(lambda rung: rung.smooth_best_lr if rung.best_is_inside else None),
        "best_loss": ladder.predict_loss(),
        "init_grad_norm": ladder.predict(lambda rung: rung.init_grad_norm),
        "residual_peak": ladder.predict(lambda rung: rung.residual_peak if rung.edge else None),
    }
    # Without a limit, the rest is known only where the best learning rate does not hang on it.
    if refusals(ladder) or (edge is None and not all(map(_has_headroom, ladder.largest))) or result.nothing_works:
        laws = dict.fromkeys(laws)
    doubts = doubts_about(ladder, edge)
    best = laws["best_lr"].value if laws["best_lr"] else math.inf
    return Forecast(
        kind=result.kind,
        max_usable_lr=result.value,
        low=result.low,
        high=result.high,
        reason=result.reason,
        safety="unsafe" if result.nothing_works else _safety(result, target.optim.lr, _too_low(ladder, best), doubts),
        doubts=doubts,
        fp16_overflows=_overflows(laws["residual_peak"], doubts),
        launch_lr=_launch_lr(ladder, edge, laws["best_lr"]),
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


def _has_headroom(rung: Rung) -> bool:
    return rung.has_learned and (rung.failing_lr or math.inf) >= HEADROOM * rung.best_lr


def _launch_lr(ladder: Ladder, edge: Prediction | None, best: Prediction | None) -> float | None:
    """The learning rate with the least expected loss: what caution costs, against the risk of passing the limit."""
    if edge is None or best is None:
        known = best.value if best else edge.low if edge else None
        return known and _rounded_down(known)
    top = ladder.largest[0]
    failed_loss = top.losses.get(top.failing_lr or 0, math.inf) / top.best_loss
    failed_loss = min(max(failed_loss, 1.1), 2.0)
    # The limit lies above the best learning rate, which is the better known of the two.
    least_headroom = min(max(rung.edge / rung.best_lr, 1) for rung in ladder.rungs if rung.edge)
    cautious = rung_for_caution([*ladder.rungs, top])  # the one most like the target comes last

    def expected_loss(lr: float) -> float:
        risk = min(edge.chance_below(lr), best.chance_below(lr / least_headroom))
        return (1 - risk) * cost_of_caution(cautious, lr / best.value) + risk * failed_loss

    highest = min(best.value, edge.value)
    return _rounded_down(min(np.geomspace(highest, highest / 32, 41).tolist(), key=expected_loss))


def rung_for_caution(rungs: list[Rung]) -> Rung:
    """The last that tried a rate below its best: on any other, caution would seem free."""
    return next((rung for rung in reversed(rungs) if rung.has_learned and rung.lowest_lr < rung.best_lr), rungs[-1])


def cost_of_caution(rung: Rung, share: float) -> float:
    """The loss at that share of the best learning rate, over the best loss. It is large beside a cliff."""
    rates = sorted(rate for rate in rung.losses if rate <= rung.best_lr)
    logs, losses = np.log(rates), [rung.losses[rate] for rate in rates]
    wanted = math.log(rung.best_lr * min(share, 1))
    if wanted < logs[0] and len(rates) > 1:  # the curve goes on as it ends
        return (losses[0] + (losses[0] - losses[1]) * (logs[0] - wanted) / (logs[1] - logs[0])) / rung.best_loss
    return float(np.interp(wanted, logs, losses)) / rung.best_loss


def outcome_of(forecast: Forecast, trained: list[Rung], target: RunConfig) -> Json | None:
    """What the target really did, if it is among `trained`."""

    def identity(config: RunConfig) -> tuple:
        return config.model.placement, config.model.n_layer, config.model.d_model, recipe_of(config)

    alike = [rung for rung in trained if identity(rung.config) == identity(target)]
    rung = next((rung for rung in alike if math.isclose(rung.tokens, target.tokens, rel_tol=0.01)), None)
    if rung is None:
        return None
    predicted = forecast.max_usable_lr
    if forecast.kind != "estimate" or not (predicted and rung.failing_lr and rung.max_usable_lr and rung.edge):
        return rung.as_json() | {"ratio": None, "edge_ratio": None}
    return rung.as_json() | {"ratio": predicted / rung.max_usable_lr, "edge_ratio": predicted / rung.edge}


def _edge(ladder: Ladder, law: Prediction | None) -> _Edge:
    reasons = refusals(ladder)
    if not reasons and (bound := _bound(ladder)):
        return bound
    sizes = least_sizes(ladder.rungs, ladder.target)
    if law is None and len({rung.shape for rung in ladder.rungs}) >= sizes:
        reasons.append(f"fewer than {sizes} sizes have both a learning rate that learns and a higher one that fails")
    elif law and not reasons and law.high > MAX_INTERVAL * law.low:
        reasons.append(f"the interval would span over {MAX_INTERVAL:g} times: the sizes scatter, or lie too far away")
    if law is None or reasons:
        if columns := sorted({column for rung in ladder.rungs for column in rung.ignored_columns}):
            reasons.append(f"rows that differ in {', '.join(columns)} count as seeds, so forecast each value by itself")
        return _Edge("declined", "; ".join(reasons + weak_evidence(ladder)))
    high = ladder.with_shortfall(law).high
    return _Edge("estimate", "a power law in size, tokens, batch and warmup", law.value, law.low, high)


def _bound(ladder: Ladder) -> _Edge | None:
    """What the largest size shows at any of its warmups. More warmup never lowers a limit."""
    target = ladder.target
    warmup = target.schedule.warmup_steps
    nearest = ladder.largest
    top = [rung for rung in ladder.rungs if rung.params >= 0.98 * ladder.rungs[-1].params]
    is_beyond = block_params(target.model) >= nearest[0].params

    as_warm = [rung for rung in top if rung.warmup >= min(warmup, ladder.warmups[-1])]
    least_warm = [rung for rung in as_warm if rung.warmup == min(each.warmup for each in as_warm)]
    if is_beyond and least_warm and not any(rung.has_learned for rung in least_warm):
        lowest = least_warm[0].lowest_lr
        reason = f"at the largest size no learning rate that was tried, from {lowest:g} up, learned on every seed"
        return _Edge("bound", reason, lowest, high=lowest)

    # A learning rate can also be too low to learn, and the room between the two may close.
    too_low = max((rung.too_low_lr or 0 for rung in nearest if rung.has_learned), default=0)
    if is_beyond and (fallen := _where_it_falls_to(ladder)) < too_low:
        reason = (
            f"no learning rate is forecast to work: the limit falls to about {fallen:.2g}, "
            f"and at the largest size {too_low:g} was too low to learn"
        )
        return _Edge("bound", reason, too_low, high=too_low, nothing_works=True)

    cooler = [rung for rung in top if rung.warmup <= warmup and rung.has_learned]
    warmest = [rung for rung in cooler if rung.warmup == max(each.warmup for each in cooler)]
    if warmest and all(rung.failing_lr is None for rung in warmest):
        edge = next((rung for rung in nearest if rung in warmest), warmest[0]).edge
        reason = "the largest size's limit lies above its grid, and the planned run's may be lower. Extend the grid"
        return _Edge("bound", reason, edge, low=edge)
    return None


def _where_it_falls_to(ladder: Ladder) -> float:
    """At the target, of a limit that has fallen at each of three sizes or more. Infinite for any other."""
    top = ladder.largest[0]
    rungs = [rung for rung in ladder.rungs if rung.warmup == top.warmup and rung.failing_lr]
    by_size = {rung.params: rung.edge for rung in rungs if rung.edge}
    sizes, edges = np.log(list(by_size)), np.log(list(by_size.values()))
    if len(sizes) < 3 or (np.diff(edges) >= 0).any() or top.warmup < ladder.target.schedule.warmup_steps:
        return math.inf
    slope = (edges[-1] - edges[0]) / (sizes[-1] - sizes[0])
    return math.exp(edges[-1] + slope * (math.log(block_params(ladder.target.model)) - sizes[-1]))


def _by_warmup(ladder: Ladder, law: Law) -> list[LimitAtWarmup]:
    """The target's edge at its own warmup, and at each of the ladder's that two sizes share."""
    shared = [steps for steps in ladder.warmups if sum(rung.warmup == steps for rung in ladder.rungs) > 1]
    point = target_point(ladder.target)
    entries = []
    for steps in sorted({*shared, point.warmup_steps}):
        edge = ladder.with_shortfall(law.predict(point._replace(warmup_steps=steps)))
        entries.append(LimitAtWarmup(steps, edge.value, edge.low, edge.high))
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


@dataclass(frozen=True)
class ForecastRanking:
    order: list[str]  # the leader first
    loss_ratios: dict[str, Prediction]  # each rival's best loss over the leader's
    too_close: list[str]  # the rivals whose ratio may be 1 or less


def loss_ratio(
    rival: list[Rung], leader: list[Rung], target: RunConfig, is_same_warmup: bool = True
) -> Prediction | None:
    """From the rungs that the two share. Their losses bend alike with size, so the ratio is surer than either."""

    def key(rung: Rung) -> tuple:
        return rung.cell, rung.warmup if is_same_warmup else None

    leaders = {key(rung): rung.best_loss for rung in leader}
    points = [point_of(rung, target, rung.best_loss / leaders[key(rung)]) for rung in rival if key(rung) in leaders]
    law = fit(points, of_proxies(LOSS_RATIO) if are_proxies(rival, target) else LOSS_RATIO)
    return law.predict(target_point(target)) if law else None


def rank(ladders: Mapping[str, list[Rung]], target: RunConfig) -> ForecastRanking | None:
    """None unless two placements share three sizes."""
    if not ladders:
        return None
    fullest = max(ladders, key=lambda name: len(ladders[name]))
    ratios = _ratios_to(fullest, ladders, target)
    if not ratios:
        return None
    values = {fullest: 1.0} | {name: ratio.value for name, ratio in ratios.items()}
    leader = min(values, key=values.__getitem__)
    ratios = _ratios_to(leader, ladders, target)
    rivals = sorted(ratios, key=lambda name: ratios[name].value)
    return ForecastRanking([leader, *rivals], ratios, [name for name in rivals if ratios[name].low <= 1])


def _ratios_to(leader: str, ladders: Mapping[str, list[Rung]], target: RunConfig) -> dict[str, Prediction]:
    ratios = {name: loss_ratio(rungs, ladders[leader], target) for name, rungs in ladders.items() if name != leader}
    return {name: ratio for name, ratio in ratios.items() if ratio}


def forecast_each(
    rungs: list[Rung], target: RunConfig
) -> tuple[dict[str, Forecast], dict[str, RunConfig], ForecastRanking | None]:
    """By placement, its forecast and the target with that placement. Then their ranking."""
    forecasts = {}
    targets = {}
    ladders = {}
    for own in sorted(grouped(rungs, _placement), key=lambda own: _placement(own[0])):
        name = _placement(own[0])
        others = [rung for rung in rungs if _placement(rung) != name]
        rows = own[0].config.model.model_dump(include={"placement", "custom_placements"})
        targets[name] = with_changes(target, {"model": rows})
        forecasts[name] = outlook(own, targets[name], others)
        if forecasts[name].laws["best_loss"] or forecasts[name].kind == "estimate":
            ladders[name] = Ladder.of(own, targets[name], others).rungs
    ranking = rank(ladders, target)
    if ranking:
        _align_losses(forecasts, ranking)
    return forecasts, targets, ranking


def notes_on_variants(rungs: list[Rung], target: RunConfig) -> list[str]:
    """Where the runs have several values of a further setting, which of them each forecast rests on."""
    sentences = []
    for own in grouped(rungs, _placement):
        labels = [" ".join(f"{key}={spelled(value)}" for key, value in each.items()) for each in variants_of(own)]
        chosen = ladder_for(own, target)[0][0]
        used = next(label for rung, label in zip(own, labels, strict=True) if rung is chosen)
        if others := [label for label in dict.fromkeys(labels) if label != used]:
            sentences.append(
                f"The forecast is from the runs with {used}, which are nearest the planned run. For those with "
                f"{listed(others)}, add that setting to this command."
            )
    return list(dict.fromkeys(sentences))


def _placement(rung: Rung) -> str:
    return rung.config.model.placement


def _align_losses(forecasts: dict[str, Forecast], ranking: ForecastRanking) -> None:
    """A rival's loss is the leader's times their ratio, so that the losses never contradict the ranking."""
    leader = forecasts[ranking.order[0]].laws["best_loss"]
    for name, ratio in ranking.loss_ratios.items():
        own = forecasts[name].laws["best_loss"]
        if leader and own:
            moved = own.times(leader.value * ratio.value / own.value)
            forecasts[name].laws = forecasts[name].laws | {"best_loss": moved}


def read_rungs(
    ladder: Sequence[str], trained: Sequence[str], target: RunConfig
) -> tuple[list[Rung], list[Rung], list[str]]:
    """The rungs in the `ladder`'s folders and tables, those in the `trained` target's, and warnings."""
    found = [_runs_in(paths) for paths in (ladder, trained)]
    warnings = [warning for each in found for warning in each.warnings()]
    if recovered := [run for each in found for run in each.runs if recoveries_of(run.summary)]:
        warnings.append(f"The forecast leaves out {counted(len(recovered), 'run')} that recovered.")

    if unfinished := unfinished_searches([run for each in found for run in each.runs]):
        warnings.append(f"Left out {counted(len(unfinished), 'run')} of searches that `advise` has not finished.")
    # Named together, so that a name means one placement in the ladder, the outcome and the target.
    every_run = [run for each in found for run in each.runs]
    named = dict(zip(every_run, with_distinct_placements(every_run, target.model), strict=True))
    warnings += renaming_notes(every_run, list(named.values()))
    rungs = []
    for paths, each in zip((ladder, trained), found, strict=True):
        own = rungs_of(replace(each, runs=[named[run] for run in each.runs if run not in recovered + unfinished]))
        tables = [path for path in map(_path, paths) if not path.is_dir()]
        rungs.append(_without_twins(own + rungs_of_tables(tables, target, warnings)) if tables else own)
    return rungs[0], rungs[1], list(dict.fromkeys(warnings))


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _runs_in(paths: Sequence[str]) -> RunSet:
    folders = [path for path in paths if _path(path).is_dir()]
    return find_runs(folders) if folders else RunSet([], [], 0)


def _without_twins(rungs: list[Rung]) -> list[Rung]:
    """A sweep and its own table have the same arms. The one with more rates stays."""
    twins = grouped(rungs, lambda rung: (_placement(rung), rung.cell, repr(recipe_of(rung.config))))
    return smallest_first(max(each, key=lambda rung: len(rung.losses)) for each in twins)


def unfinished_searches(runs: list[RunResult]) -> list[RunResult]:
    """The runs that `advise` made and could not use, because its budget ended in the middle of their search."""
    unused = set()
    for out in {run.path.resolve().parent.parent for run in runs if run.has_folder}:
        if (out / ADVICE_FILE).is_file():
            unused |= {out / "runs" / name for name in read_json(out / ADVICE_FILE, 1).get("unused_runs", [])}
    return [run for run in runs if run.path.resolve() in unused]
