"""The report's charts: their data, for the page, and their SVG files, for papers and slides."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from normlab.runs.heatmap import extremes, notable_rows, robust_range, step_edges
from normlab.runs.records import NO_VERDICT
from normlab.studies.comparisons import Arm, Comparison, WarmupGroup
from normlab.studies.findings import CONDITION_KEYS, Findings, title_of
from normlab.studies.results import WARMUP, RunResult, short_name
from normlab.util.plotting import as_svg, legend, mark_phases, panel, placement_style, plain_log_ticks

LINES_PER_PANEL = 7
CURVE_POINTS = 150
SCALE_ROWS = 200  # of each run's monitored steps, which is enough to set a colour scale
# Worst first, each with its cell's colour and the colour of text on it.
OUTCOME_COLOURS = {
    "diverged": ("#000000", "white"),
    "stalled": ("#E69F00", "black"),
    NO_VERDICT: ("#DDDDDD", "black"),
    "spiky": ("#9AD0F0", "black"),
    "stable": ("#0072B2", "white"),
}

MAX_HEATMAP_ARMS = 24
HEATMAP_COLUMNS = 200
_BASELINE_DASHES = {"unigram loss": "--", "bigram loss": ":"}


@dataclass(frozen=True)
class Measure:
    label: str
    is_log: bool = True


DRAWN_MEASURES = {
    "grad_norm": Measure("gradient norm"),
    "residual_rms": Measure("residual RMS"),
    "residual_max": Measure("largest activation"),
    "update_ratio": Measure("update / weight"),
    "token_similarity": Measure("token similarity", is_log=False),
    "attention_logit_max": Measure("largest attention logit"),
    "attention_entropy": Measure("attention entropy", is_log=False),
}


@dataclass
class ChartLine:
    name: str
    look: dict  # from placement_style
    x: list[float]
    y: list[float]
    low: list[float]
    high: list[float]


@dataclass
class LineChart:
    kind: str  # "rate" or "curves"
    title: str
    x_label: str
    y_label: str
    lines: list[ChartLine]
    baselines: dict[str, float]
    y_range: tuple[float, float] | None = None  # where one blow-up would flatten the rest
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
    """Set by the runs that learned, if there are any: a dead run's values would flatten all others."""

    def sample(run: RunResult) -> np.ndarray:
        values = run.history.layers(measure)
        return values[:: len(values) // SCALE_ROWS + 1].copy()

    is_log = DRAWN_MEASURES[measure].is_log
    healthy = robust_range((sample(run) for run in runs if run.has_learned), is_log)
    return healthy or robust_range(map(sample, runs), is_log)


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
    lines = []
    for arm in arms:
        scores = [list(by_seed.values()) for by_seed in arm.scores.values()]
        means = list(map(fmean, scores))
        name = arm.name(comparison.shared_keys)
        lines.append(
            ChartLine(name, looks[arm], list(arm.scores), means, list(map(min, scores)), list(map(max, scores)))
        )
    baselines = baselines_of(comparison.leader.example)
    return LineChart("rate", title_of(comparison), "learning rate", "validation loss", lines, baselines)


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


HEATMAPS = {name: DRAWN_MEASURES[name].label for name in ("grad_norm", "residual_rms")}


@dataclass
class Picture:
    kind: str
    title: str
    svg: bytes


def draw_all(findings: Findings) -> Iterator[Picture]:
    for chart in charts_of(findings):
        yield _picture(
            chart.kind, _draw_stability_map(chart) if isinstance(chart, StabilityMap) else _line_chart(chart)
        )
    arms = [arm for comparison in findings.comparisons for arm in comparison.arms]
    for measure in HEATMAPS:
        shown = [arm for arm in arms if arm.example.history.layers(measure).size > 1][:MAX_HEATMAP_ARMS]
        if scale := shared_scale([arm.example for arm in shown], measure):
            for arm in shown:
                yield _picture(measure, _heatmap(arm, measure, LogNorm(*scale, clip=True)))


def _picture(kind: str, figure: Figure) -> Picture:
    return Picture(kind, figure.get_suptitle().replace("\n", " "), as_svg(figure))


def _draw_stability_map(chart: StabilityMap) -> Figure:
    columns = len(chart.rates)
    rows = len(chart.warmups)
    figure, axes = panel(chart.title, 0.95 + 0.5 * rows, xlabel="learning rate", ylabel="warmup")
    for cell in chart.cells:
        fill, ink = OUTCOME_COLOURS[cell.outcome]
        text = f"{cell.loss:.3f}\n{cell.outcome}"
        if cell.count < cell.seeds:
            text += f" {cell.count}/{cell.seeds}"
        axes.add_patch(Rectangle((cell.column - 0.5, cell.row - 0.5), 1, 1, facecolor=fill, edgecolor="white"))
        axes.text(cell.column, cell.row, text, color=ink, ha="center", va="center", size=min(9, 40 / columns))
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(-0.5, rows - 0.5))
    axes.set_xticks(range(columns), [f"{rate:g}" for rate in chart.rates], rotation=45 if columns > 7 else 0)
    axes.set_yticks(range(rows), [str(warmup) for warmup in chart.warmups])
    return figure


def _line_chart(chart: LineChart) -> Figure:
    figure, axes = panel(chart.title, xlabel=chart.x_label, ylabel=chart.y_label)
    drawn = []
    for line in chart.lines:
        colour = line.look["color"]
        if chart.kind == "rate":
            drawn += axes.plot(line.x, line.y, **line.look)
            axes.vlines(line.x, line.low, line.high, color=colour)
        else:
            drawn += axes.plot(line.x, line.y, markevery=0.15, linewidth=1.2, **line.look)
            axes.fill_between(line.x, line.low, line.high, color=colour, alpha=0.15, linewidth=0)
    for name, loss in chart.baselines.items():
        drawn.append(axes.axhline(loss, color="grey", linewidth=0.8, linestyle=_BASELINE_DASHES[name]))
    if chart.kind == "rate":
        axes.set_xscale("log")
        plain_log_ticks(axes.xaxis)
    mark_phases(axes, chart.phase_starts)
    if chart.y_range:
        axes.set_ylim(*chart.y_range)
    legend(figure, drawn, [*(line.name for line in chart.lines), *chart.baselines])
    return figure


def _heatmap(arm: Arm, measure: str, scale: LogNorm) -> Figure:
    run = arm.example
    values = run.history.layers(measure)
    kept = notable_rows(values, HEATMAP_COLUMNS)
    steps = [run.history.layer_steps(measure)[row] for row in kept]
    title = f"{arm.name()}, learning rate {arm.best_rate:g}, seed {run.config.train.seed}: {run.outcome}"
    figure, axes = panel(title, 2.5, xlabel="step", ylabel="block", facecolor="#BBBBBB")
    block_edges = [block - 0.5 for block in range(values.shape[1] + 1)]
    # Rasterised, or the file would hold a shape for every cell.
    image = axes.pcolormesh(step_edges(steps), block_edges, values[kept].T.clip(1e-300), norm=scale, rasterized=True)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    plain_log_ticks(figure.colorbar(image, label=HEATMAPS[measure], extend="both").ax.yaxis)
    return figure
