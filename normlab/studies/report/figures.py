"""The report's figures. Each is a small panel, so that a page can lay them out for any width."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from normlab.common.plotting import as_svg, legend, panel, plain_log_ticks, style
from normlab.studies.report.arms import Arm, Contest, Family
from normlab.studies.report.findings import Findings, title_of

LINES_PER_PANEL = 7
MAX_HEATMAP_ARMS = 24
CURVE_POINTS = 150
HEATMAPS = {"grad_norm": "gradient norm", "residual_rms": "residual RMS"}
# Worst first, each with its cell's colour and the colour of text on it.
OUTCOME_COLOURS = {
    "diverged": ("#000000", "white"),
    "stalled": ("#E69F00", "black"),
    "undecided": ("#DDDDDD", "black"),
    "spiky": ("#9AD0F0", "black"),
    "stable": ("#0072B2", "white"),
}


@dataclass
class Picture:
    kind: str
    title: str
    svg: bytes


def draw_all(findings: Findings) -> Iterator[Picture]:
    for family in findings.families:
        yield _picture("stability", _stability_map(family))
    placements = list(dict.fromkeys(run.config.model.placement for run in findings.runs))
    for contest in (part for whole in findings.contests for part in whole.by_conditions or [whole]):
        for start in range(0, len(contest.arms), LINES_PER_PANEL):
            arms = contest.arms[start : start + LINES_PER_PANEL]
            # A placement keeps its look from panel to panel, unless that would give two lines one colour.
            looks = [placements.index(arm.example.config.model.placement) for arm in arms]
            if len({look % LINES_PER_PANEL for look in looks}) < len(arms):
                looks = list(range(len(arms)))
            lines = dict(zip(arms, looks, strict=True))
            yield _picture("rate", _loss_against_rate(contest, lines))
            if recorded := {arm: look for arm, look in lines.items() if arm.recorded_runs}:
                yield _picture("curves", _loss_curves(contest, recorded))
    shown = [arm for contest in findings.contests for arm in contest.arms if arm.example.history.monitored_steps]
    for measure in HEATMAPS:
        scale = _shared_scale(shown[:MAX_HEATMAP_ARMS], measure)
        yield from (_picture(measure, _heatmap(arm, measure, scale)) for arm in shown[:MAX_HEATMAP_ARMS])


def _picture(kind: str, figure: Figure) -> Picture:
    return Picture(kind, figure.get_suptitle().replace("\n", " "), as_svg(figure))


def _stability_map(family: Family) -> Figure:
    rates = sorted({rate for arm in family.arms for rate in arm.runs})
    title = f"{family.best.label(['schedule.warmup_steps', 'model.init', 'model.norm'])}, {family.best.conditions}"
    figure, axes = panel(title, 0.95 + 0.5 * len(family.arms), xlabel="learning rate", ylabel="warmup")
    for row, arm in enumerate(family.arms):
        for rate, runs in arm.runs.items():
            outcomes = [run.outcome for run in runs.values()]
            worst = next(outcome for outcome in OUTCOME_COLOURS if outcome in outcomes)
            fill, ink = OUTCOME_COLOURS[worst]
            share = f" {outcomes.count(worst)}/{len(outcomes)}" * (len(set(outcomes)) > 1)
            axes.add_patch(Rectangle((rates.index(rate) - 0.5, row - 0.5), 1, 1, facecolor=fill, edgecolor="white"))
            text = f"{fmean(arm.scores[rate].values()):.3f}\n{worst}{share}"
            axes.text(rates.index(rate), row, text, color=ink, ha="center", va="center", size=min(9, 40 / len(rates)))
    axes.set(xlim=(-0.5, len(rates) - 0.5), ylim=(-0.5, len(family.arms) - 0.5))
    axes.set_xticks(range(len(rates)), [f"{rate:g}" for rate in rates], rotation=45 * (len(rates) > 7))
    axes.set_yticks(range(len(family.arms)), [str(arm.warmup) for arm in family.arms])
    return figure


def _loss_against_rate(contest: Contest, looks: dict[Arm, int]) -> Figure:
    figure, axes = panel(title_of(contest), xlabel="learning rate", ylabel="validation loss", xscale="log")
    lines = []
    for arm, look in looks.items():
        scores = [list(by_seed.values()) for by_seed in arm.scores.values()]
        lines += axes.plot(list(arm.scores), list(map(fmean, scores)), **style(look))
        axes.vlines(list(arm.scores), list(map(min, scores)), list(map(max, scores)), color=style(look)["color"])
    plain_log_ticks(axes.xaxis)
    lines.append(axes.axhline(contest.leader.example.history.unigram_loss, color="grey", linewidth=0.8))
    legend(figure, lines, [*(arm.label(contest.shared_keys) for arm in looks), "unigram loss"])
    return figure


def _loss_curves(contest: Contest, looks: dict[Arm, int]) -> Figure:
    figure, axes = panel(title_of(contest), xlabel="step", ylabel="training loss")
    lines = []
    for arm, look in looks.items():
        steps = max(len(run.history) for run in arm.recorded_runs)
        losses = np.empty((len(arm.recorded_runs), steps))
        for row, run in zip(losses, arm.recorded_runs, strict=True):
            row[:] = run.score  # a seed that stopped early stays in the mean, at its score
            row[: len(run.history)] = np.nan_to_num(run.history.losses, nan=run.initial_loss)
        edges = np.arange(0, steps, -(-steps // min(CURVE_POINTS, max(steps // 5, 20))))
        sizes = np.diff(edges, append=steps)
        means, centres = np.add.reduceat(losses, edges, axis=1) / sizes, edges + (sizes + 1) / 2
        lines += axes.plot(centres, means.mean(0), markevery=0.15, linewidth=1.2, **style(look))
        axes.fill_between(centres, means.min(0), means.max(0), color=style(look)["color"], alpha=0.2, linewidth=0)
    low, high = axes.get_ylim()
    ceiling = 1.3 * max(arm.example.initial_loss for arm in looks)
    if high > ceiling:  # one blow-up must not flatten the rest
        axes.set_ylim(max(low, 0), ceiling)
    lines.append(axes.axhline(contest.leader.example.history.unigram_loss, color="grey", linewidth=0.8))
    legend(
        figure, lines, [*(f"{arm.label(contest.shared_keys)} at {arm.best_rate:g}" for arm in looks), "unigram loss"]
    )
    return figure


def _shared_scale(arms: list[Arm], measure: str) -> LogNorm:
    """At most eight decades, so that one vanished gradient does not wash out the rest."""
    values = np.concatenate([[np.nan], *(arm.example.history.layers(measure).ravel() for arm in arms)])
    values = values[values > 0]
    if not len(values):
        return LogNorm(0.1, 1)
    centre = np.median(values)
    return LogNorm(max(values.min(), centre / 1e4) / 1.001, min(values.max(), centre * 1e4) * 1.001, clip=True)


def _heatmap(arm: Arm, measure: str, scale: LogNorm) -> Figure:
    run = arm.example
    values, steps = run.history.layers(measure), run.history.monitored_steps
    title = f"{arm.label()}, rate {arm.best_rate:g}, seed {run.config.train.seed}: {run.outcome}"
    figure, axes = panel(title, 2.5, xlabel="monitored step", ylabel="block", facecolor="#BBBBBB")
    image = axes.imshow(values.T.clip(1e-300), norm=scale, origin="lower", aspect="auto", interpolation="none")
    columns = np.unique(np.linspace(0, len(steps) - 1, 6).round().astype(int))
    axes.set_xticks(columns, [str(steps[column]) for column in columns])
    axes.set_yticks(range(0, values.shape[1], -(-values.shape[1] // 6)))
    plain_log_ticks(figure.colorbar(image, label=HEATMAPS[measure]).ax.yaxis)
    return figure
