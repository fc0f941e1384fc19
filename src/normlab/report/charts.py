"""The data of the charts, which the page and figures.py both draw."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from normlab.runs.records import NO_VERDICT
from normlab.runs.thinning import extremes, value_range
from normlab.studies.comparisons import Arm, Comparison, WarmupGroup
from normlab.studies.findings import CONDITION_KEYS, Findings, title_of
from normlab.studies.results import WARMUP, RunResult, short_name
from normlab.util.plotting import placement_style

LINES_PER_PANEL = 7
CURVE_POINTS = 150

# Worst first, each with its cell's colour and the colour of text on it.
OUTCOME_COLOURS = {
    "diverged": ("#000000", "white"),
    "stalled": ("#E69F00", "black"),
    NO_VERDICT: ("#DDDDDD", "black"),
    "spiky": ("#9AD0F0", "black"),
    "stable": ("#0072B2", "white"),
}


# A measure that is not here is labelled by its name.
_LABELS = {
    "loss": "training loss, nats",
    "val_loss": "validation loss, nats",
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "residual_max": "largest activation",
    "update_ratio": "update / weight",
    "attention_logit_max": "largest attention logit",
    "grad_rms_over_eps": "gradient RMS / Adam's ε",
}
_LINEAR = ("token_similarity", "attention_entropy", "angular_distance")


def measure_label(name: str) -> str:
    words = name.replace("grad_norm_", "gradient norm of ").split("_")
    return _LABELS.get(name) or " ".join(word.upper() if word in ("rms", "mlp") else word for word in words)


def is_logarithmic(name: str, values: np.ndarray) -> bool:
    """Whether a heatmap of this measure has log colours."""
    return name not in _LINEAR and not (values < 0).any()


@dataclass
class ChartLine:
    """At each x, the mean over the seeds and the band that they span."""

    name: str
    look: dict  # from placement_style
    x: list[float] = field(default_factory=list)
    y: list[float] = field(default_factory=list)
    low: list[float] = field(default_factory=list)
    high: list[float] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)
    failed: list[int] = field(default_factory=list)  # of the seeds
    is_lower_bound: list[bool] = field(default_factory=list)

    def add(self, x: float, values: Iterable[float], failed: int = 0, is_lower_bound: bool = False) -> None:
        """Values that are not finite are left out, and so is an x that has no other."""
        if finite := [float(value) for value in values if math.isfinite(value)]:
            self.x.append(x)
            self.y.append(fmean(finite))
            self.low.append(min(finite))
            self.high.append(max(finite))
            self.seeds.append(len(finite))
            self.failed.append(failed)
            self.is_lower_bound.append(is_lower_bound)


@dataclass
class LineChart:
    kind: str  # "rate" or "curves", or the x axis of `normlab plot`
    title: str
    x_label: str
    y_label: str
    lines: list[ChartLine]
    baselines: dict[str, float]
    y_range: tuple[float, float] | None = None  # where one blow-up would flatten the rest
    is_log_x: bool = False
    is_log_y: bool = False
    phase_starts: list[int] = field(default_factory=list)


@dataclass
class MapCell:
    column: int
    row: int
    loss: float
    outcome: str  # the worst of its seeds
    count: int  # of the seeds with that outcome
    seeds: int


@dataclass
class StabilityMap:
    title: str
    rates: list[float]
    warmups: list[int]
    cells: list[MapCell]
    kind: str = field(default="stability", init=False)


def charts_of(findings: Findings) -> Iterator[LineChart | StabilityMap]:
    """Those with something to show: no map of one cell, and no loss against a single rate."""
    for warmup_group in findings.warmup_groups:
        if len(warmup_group.trials) > 1:
            yield _stability_map(warmup_group)
    for whole in findings.comparisons:
        for comparison in whole.by_conditions or [whole]:
            looks = looks_of(comparison.arms)
            for start in range(0, len(comparison.arms), LINES_PER_PANEL):
                arms = comparison.arms[start : start + LINES_PER_PANEL]
                if any(len(arm.runs) > 1 for arm in arms):
                    yield _loss_against_rate(comparison, arms, looks)
                if recorded := [arm for arm in arms if arm.recorded_runs]:
                    yield _loss_curves(comparison, recorded, looks)


def looks_of(arms: list[Arm]) -> dict[Arm, dict]:
    """Arms of one placement share its colour, and differ in dashes and markers."""
    looks = {}
    placements: list[str] = []
    for arm in arms:
        placement = short_name(arm.example.config.model)
        looks[arm] = placement_style(placement, variant=placements.count(placement))
        placements.append(placement)
    return looks


def baselines_of(run: RunResult) -> dict[str, float]:
    losses = {"unigram loss": run.summary.get("unigram_loss"), "bigram loss": run.summary.get("bigram_loss")}
    return {name: loss for name, loss in losses.items() if loss}


def shared_scale(runs: list[RunResult], measure: str) -> tuple[float, float] | None:
    """For log colours. It is set by the runs that learned, since a dead run's values would flatten all others."""
    return value_range(run.history.layers(measure) for run in runs if run.has_learned)


def fitting_scale(values: np.ndarray, shared: tuple[float, float] | None) -> tuple[float, float] | None:
    """The shared scale if it holds these values, and else one of their own: a colour never hides a value."""
    own = value_range([values])
    return shared if shared and own and shared[0] <= own[0] and own[1] <= shared[1] else own


def thinned_losses(run: RunResult, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Steps and losses as they were logged, with every spike that is the highest of its neighbourhood."""
    losses = run.history.losses
    kept = extremes(losses, most)
    return run.history.steps[kept], losses[kept]


def _stability_map(warmup_group: WarmupGroup) -> StabilityMap:
    rates = sorted({rate for arm in warmup_group.arms for rate in arm.runs})
    cells = []
    for row, arm in enumerate(warmup_group.arms):
        for rate, runs in arm.runs.items():
            outcomes = [run.outcome for run in runs.values()]
            worst = next(outcome for outcome in OUTCOME_COLOURS if outcome in outcomes)
            loss = fmean(arm.scores[rate].values())
            cells.append(MapCell(rates.index(rate), row, loss, worst, outcomes.count(worst), len(outcomes)))
    title = f"{warmup_group.best.name([WARMUP, *CONDITION_KEYS])}, {warmup_group.best.conditions}"
    return StabilityMap(title, rates, [arm.warmup for arm in warmup_group.arms], cells)


def _loss_against_rate(comparison: Comparison, arms: list[Arm], looks: dict[Arm, dict]) -> LineChart:
    lines = [ChartLine(arm.name(comparison.shared_keys), looks[arm]) for arm in arms]
    for line, arm in zip(lines, arms, strict=True):
        for rate, by_seed in arm.scores.items():
            line.add(rate, by_seed.values(), failed=sum((rate, seed) in arm.failed for seed in by_seed))
    baselines = baselines_of(comparison.leader.example)
    return LineChart("rate", title_of(comparison), "learning rate", "validation loss", lines, baselines, is_log_x=True)


def _loss_curves(comparison: Comparison, arms: list[Arm], looks: dict[Arm, dict]) -> LineChart:
    lines = [_mean_curve(arm, f"{arm.name(comparison.shared_keys)} at {arm.best_rate:g}", looks[arm]) for arm in arms]
    baselines = baselines_of(comparison.leader.example)
    chart = LineChart("curves", title_of(comparison), "step", "training loss", lines, baselines)
    chart.phase_starts = arms[0].recorded_runs[0].history.phase_starts
    ceiling = 1.3 * max(arm.example.initial_loss for arm in arms)
    if max(max(line.high) for line in lines) > ceiling:
        chart.y_range = (0.9 * min(min(line.low) for line in lines), ceiling)
    return chart


def _mean_curve(arm: Arm, name: str, look: dict) -> ChartLine:
    """The mean over seeds and neighbouring steps. Its band spans every loss among those, so no spike is hidden."""
    steps = max(len(run.history) for run in arm.recorded_runs)
    losses = np.empty((len(arm.recorded_runs), steps))
    for row, run in zip(losses, arm.recorded_runs, strict=True):
        row[:] = run.score  # a seed that stopped early stays in the mean, at its score
        row[: len(run.history)] = np.nan_to_num(run.history.losses, nan=run.initial_loss)
    points = min(CURVE_POINTS, max(steps // 5, 20))
    starts = np.arange(0, steps, math.ceil(steps / points))
    sizes = np.diff(starts, append=steps)
    return ChartLine(
        name,
        look,
        x=(starts + (sizes + 1) / 2).tolist(),
        y=(np.add.reduceat(losses.mean(0), starts) / sizes).tolist(),
        low=np.minimum.reduceat(losses.min(0), starts).tolist(),
        high=np.maximum.reduceat(losses.max(0), starts).tolist(),
    )
