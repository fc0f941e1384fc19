"""A forecast's folder, its text and its figure."""

import csv
import io
import logging
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from normlab.configs.loading import merge, nest
from normlab.configs.parsing import to_yaml
from normlab.configs.schema import RunConfig
from normlab.report.answer import portable_yaml
from normlab.studies.comparisons import grouped
from normlab.studies.evidence import LEAST_RUNGS, TESTED_SEEDS, cheapest_ladder
from normlab.studies.forecast import Forecast, ForecastRanking, forecast_each, notes_on_variants, outcome_of, read_rungs
from normlab.studies.ladder import (
    Rung,
    Size,
    rate_settings,
    run_settings,
    smaller_sizes,
    variants_of,
    without_batch_keys,
    without_rate_keys,
)
from normlab.studies.laws import CONFIDENCE
from normlab.studies.recommendation import Recommendation, recommend_for
from normlab.studies.results import FULL_NAMES
from normlab.studies.results_table import csv_cell
from normlab.training.costs import block_params
from normlab.util.console import Table, counted, number, wrapped
from normlab.util.errors import InputError
from normlab.util.files import Contents, Json, OutputFolder, read_json, strict
from normlab.util.plotting import as_svg, legend, panel, placement_style, plain_log_ticks

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD_FILE = "forecast.json"
LADDER_FILE = "ladder.yaml"
_LAUNCH_NOTE = "# The planned run at the learning rate with the least expected loss, counting the risk of a failure.\n"
SUGGESTED_RATES = [float(f"{1e-3 * 2.0**power:.3g}") for power in range(-7, 9)]

SAFETY = {
    "safe": "is safe: it lies below the interval",
    "untested": "lies below the interval, but is not called safe",
    "uncertain": "lies inside the interval, so it may fail",
    "too_low": "may be too low: small runs this far below their best learning rate did not learn",
    "unsafe": "is unsafe",
    "unknown": "cannot be judged",
}
EDGE_NOTE = (
    "The limit is the largest usable learning rate: there a run keeps 90% of the best run's gain over the unigram loss."
)

DODGE = 1.07  # between neighbouring placements' marks, so that none hides another


def forecast_output(out: Path) -> OutputFolder:
    """Its launch configs are those that its record names: users keep copies beside them."""
    launches = []
    with suppress(InputError, KeyError):
        record = read_json(out / RECORD_FILE, FORMAT_VERSION)
        launches = [entry["launch_config"] for entry in record["placements"].values() if entry["launch_config"]]
        if record["suggested_ladder"]:
            launches.append(LADDER_FILE)
    return OutputFolder(out, Contents(RECORD_FILE, ("rungs.csv", "forecast.svg", *launches)))


def run_forecast(sweeps: Sequence[str], target: RunConfig, out: Path, outcome: str | None = None) -> str:
    """Writes the forecast's folder, and returns what the terminal shows. `outcome` has the target's own runs."""
    forecast_output(out).check()
    rungs, outcomes, warnings = read_rungs(sweeps, [outcome] if outcome else [], target)
    warnings += notes_on_variants(rungs, target)
    for warning in warnings:
        log.warning(warning)
    if not rungs:
        raise InputError(f"No run in {', '.join(sweeps)} has finished. Run the sweep first.")
    forecasts, targets, ranking = forecast_each(rungs, target)
    for name, forecast in forecasts.items():
        forecast.outcome = outcome_of(forecast, outcomes, targets[name])
    if outcome and not any(forecast.outcome for forecast in forecasts.values()):
        raise InputError(f"{outcome} has no finished run with the planned run's size and settings. Check --outcome.")
    recommendation = recommend_for(target, rungs)
    return _write_forecast(forecasts, targets, target, rungs + outcomes, out, warnings, ranking, recommendation)


def _write_forecast(
    forecasts: Mapping[str, Forecast],
    targets: dict[str, RunConfig],
    own: RunConfig,
    rungs: list[Rung],
    out: Path,
    warnings: Sequence[str],
    ranking: ForecastRanking | None,
    recommendation: Recommendation,
) -> str:
    """`own` is the target as it was given, and `targets` has it with each placement. Returns the terminal's text."""
    launches: dict[str, str] = {}
    for name, forecast in forecasts.items():
        if forecast.launch_lr:
            stem = f"launch-{re.sub(r'[^A-Za-z0-9_-]', '_', name)}"
            while f"{stem}.yaml" in launches:  # two names may differ only in what a file's name cannot hold
                stem += "_"
            forecast.launch_config = f"{stem}.yaml"
            launches[forecast.launch_config] = _LAUNCH_NOTE + launch_yaml(targets[name], forecast.launch_lr, out / stem)
    model = own.model
    target = {"placement": model.placement, "n_layer": model.n_layer, "d_model": model.d_model}
    target |= {"params": block_params(model), "lr": own.optim.lr, "warmup_steps": own.schedule.warmup_steps}
    target |= {"tokens": own.tokens, "batch_size": own.train.batch_size}
    declined = [name for name, forecast in forecasts.items() if forecast.kind == "declined"]
    sizes = _sizes_that_would_do(own) if declined else []
    record = {
        "target": target,
        "placements": {name: asdict(forecast) for name, forecast in forecasts.items()},
        "ranking": asdict(ranking) if ranking else None,
        "recommendation": recommendation.as_json(),
        "suggested_ladder": [size.settings for size in sizes],
        "warnings": list(warnings),
    }
    extras = launches | ({LADDER_FILE: _ladder_yaml(own, sizes, declined)} if sizes else {})

    output = forecast_output(out)
    output.claim(RECORD_FILE, "rungs.csv", "forecast.svg", *extras)
    for pattern in ("launch-*.yaml", LADDER_FILE):
        output.remove(pattern, keep=extras)
    for name, text in extras.items():
        output.write(name, text)
    output.write_record(record, FORMAT_VERSION)
    output.write("rungs.csv", rungs_csv(rungs))
    output.write("forecast.svg", as_svg(edge_figure(forecasts, own)))
    closing = [] if recommendation.is_guess else [wrapped(recommendation.headline)]
    closing += _ladder_advice(sizes, out) if declined else []
    closing.append(f"{'Figure, table and launch configs' if launches else 'Figure and table'}: {out}")
    return as_text(forecasts, own, ranking, closing)


def launch_yaml(target: RunConfig, rate: float, out_dir: Path) -> str:
    config = target.model_copy(update={"deepspeed": without_rate_keys(target.deepspeed)})
    return portable_yaml(config, out_dir, rate_settings(target, rate))


def _sizes_that_would_do(target: RunConfig) -> list[Size]:
    sizes = cheapest_ladder(smaller_sizes(target)[::-1], target)
    return sizes if len(sizes) >= LEAST_RUNGS else []


def _ladder_yaml(target: RunConfig, sizes: list[Size], placements: list[str]) -> str:
    base = merge(target.model_dump(mode="json", exclude={"out_dir"}), nest(run_settings() | {"schedule.min_lr": 0}))
    grid = {
        "model.placement": [name for name in placements if name in target.model.layouts] or [target.model.placement],
        "schedule.warmup_steps": sorted({0, target.schedule.warmup_steps}),
        "optim.lr": SUGGESTED_RATES,
    }
    study = {
        "base": base | {"deepspeed": without_batch_keys(target.deepspeed)},
        "ladder": {size.name: nest(size.settings) for size in sizes},
        "grid": grid,
        "search": "optim.lr",
        "seeds": list(range(TESTED_SEEDS)),
    }
    return "# Small runs that can speak for the planned run. `normlab plan` gives its cost.\n" + to_yaml(study)


def _ladder_advice(sizes: list[Size], out: Path) -> list[str]:
    if not sizes:
        return ["The planned run is too small to have smaller models below it. Sweep it directly."]
    rungs = ", ".join(f"{size.name} on {size.tokens:,} tokens" for size in sizes)
    return [
        wrapped(f"A study that would do has {rungs}. `normlab advise` fits one to a budget, or run this one:"),
        f"  normlab sweep --config {shlex.quote(str(out / LADDER_FILE))} --out {shlex.quote(str(out / 'ladder'))}",
    ]


def rungs_csv(rungs: list[Rung]) -> str:
    rows = [strict(rung.as_json() | variant) for rung, variant in zip(rungs, variants_of(rungs), strict=True)]
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(rows[0])
    for row in sorted(rows, key=lambda row: (row["init"], row["warmup_steps"], row["placement"])):
        writer.writerow(f"{value:.4g}" if isinstance(value, float) else csv_cell(value) for value in row.values())
    return file.getvalue()


def as_text(
    placements: Mapping[str, Forecast], target: RunConfig, ranking: ForecastRanking | None, closing: list[str]
) -> str:
    tables = [forecast_table(placements, target), warmup_table(placements, target)]
    sentences = [*_notes(placements, target), *_refusals(placements), *_outcomes(placements)]
    if ranking:
        sentences.append(ranking_sentence(ranking))
    sentences.append(_safety_sentence(placements, target))
    blocks = [f"{table.as_text()}\n" for table in tables if table]
    return "\n".join([*blocks, *map(wrapped, sentences), *closing])


def interval(value: float, low: float, high: float) -> str:
    return f"{value:.2g} ({low:.2g} to {high:.2g})"


def forecast_table(placements: Mapping[str, Forecast], target: RunConfig) -> Table:
    """A column with no values is left out."""

    def cells(name: str, entry: Forecast) -> dict[str, str]:
        def law(key: str, spec: str = ".2g") -> str:
            prediction = entry.laws.get(key)
            return number(prediction.value if prediction else None, spec)

        return {
            "placement": name,
            f"limit ({CONFIDENCE:.0%} interval)": _edge(entry),
            "holdout ratio": number(entry.holdout_ratio, ".2f"),
            "best learning rate": law("best_lr"),
            "best loss": law("best_loss", ".3f"),
            "first gradient": law("init_grad_norm"),
            "residual peak": law("residual_peak"),
            "fp16": {True: "overflows", False: "fits", None: "-"}[entry.fp16_overflows],
            f"at {target.optim.lr:g}": entry.safety,
        }

    rows = [cells(name, entry) for name, entry in placements.items()]
    header = [column for column in rows[0] if any(row[column] != "-" for row in rows)]
    return Table(header, [[row[column] for column in header] for row in rows])


def _edge(entry: Forecast) -> str:
    if edge := entry.laws["max_usable_lr"]:
        return interval(edge.value, edge.low, edge.high)
    return "declined" if entry.kind == "declined" else f"{'≥' if entry.low else '<'} {entry.max_usable_lr:g}"


def warmup_table(placements: Mapping[str, Forecast], target: RunConfig) -> Table | None:
    """None unless the small runs have several warmups."""
    varied = {name: entry for name, entry in placements.items() if len(entry.by_warmup) > 1}
    if not varied:
        return None
    warmups = sorted({each.warmup_steps for entry in varied.values() for each in entry.by_warmup})
    rows = []
    for name, entry in varied.items():
        edges = {each.warmup_steps: interval(each.edge, each.low, each.high) for each in entry.by_warmup}
        least = "none tried is sure" if entry.least_warmup_steps is None else str(entry.least_warmup_steps)
        rows.append([name, *(edges.get(steps, "-") for steps in warmups), least])
    header = ["placement", *(f"limit, warmup {steps}" for steps in warmups), f"least warmup for {target.optim.lr:g}"]
    return Table(header, rows)


def ranking_sentence(ranking: ForecastRanking) -> str:
    leader = ranking.order[0]

    def behind(name: str) -> str:
        ratio = ranking.loss_ratios[name]
        return f"{name} {ratio.value - 1:+.1%} ({ratio.low - 1:+.1%} to {ratio.high - 1:+.1%})"

    gaps = f"Best losses against {leader}'s: {', '.join(map(behind, ranking.order[1:]))}."
    if ranking.too_close:
        return f"The ranking is too close to call among {', '.join([leader, *ranking.too_close])}. {gaps}"
    return f"{leader} is forecast to end lowest. {gaps}"


def _notes(placements: Mapping[str, Forecast], target: RunConfig) -> list[str]:
    entries = list(placements.values())
    reach = placements.get(target.model.placement, entries[0]).extrapolation
    notes = [
        f"The planned run has {reach.params:,.1f} times the small runs' parameters, {reach.tokens:,.1f} times their "
        f"tokens, {reach.n_layer:.3g} times their depth and {reach.d_model:.3g} times their width."
    ]
    if any(entry.kind != "declined" for entry in entries):
        notes.append(EDGE_NOTE)
    if any(entry.holdout_ratio for entry in entries):
        notes.append("The holdout ratio is forecast over outcome for the largest size, with that size left out.")
    if left_out := sum(entry.rungs_left_out for entry in entries):
        notes.append(f"Left out {counted(left_out, 'model size')} at which no run beat a bigram table.")
    return notes


def _refusals(placements: Mapping[str, Forecast]) -> list[str]:
    names = [name for name, entry in placements.items() if entry.kind != "estimate"]
    alike = grouped(names, lambda name: placements[name].reason)
    return [f"{', '.join(group)}: {placements[group[0]].reason}." for group in alike]


def _outcomes(placements: Mapping[str, Forecast]) -> list[str]:
    sentences = []
    for name, entry in placements.items():
        if not (outcome := entry.outcome):
            continue
        found = "no learning rate learned on every seed"
        if outcome["edge"]:
            found = f"the limit is {'' if outcome['failing_lr'] else '≥ '}{outcome['edge']:.2g}"
            found += f", and the best loss {outcome['best_loss']:.3f} at {outcome['best_lr']:g}"
        ratio = f" The forecast was {outcome['edge_ratio']:.2f} times that limit." if outcome.get("edge_ratio") else ""
        sentences.append(f"{name}, when trained: {found}.{ratio}")
    return sentences


def _safety_sentence(placements: Mapping[str, Forecast], target: RunConfig) -> str:
    model = target.model
    subject = f"{model.placement} at learning rate {target.optim.lr:g}"
    if all(rung["init"] for entry in placements.values() for rung in entry.rungs):  # a table may not say
        subject = f"Under {model.init_scheme} init and {model.norm}, {subject}"
    if not (own := placements.get(model.placement)):
        return f"{subject} cannot be judged: no small run has that placement."
    sentence = f"{subject} with {target.schedule.warmup_steps} warmup steps {SAFETY[own.safety]}."
    return f"{sentence} Doubts: {'; '.join(own.doubts)}." if own.doubts and own.kind != "declined" else sentence


def edge_figure(placements: Mapping[str, Forecast], target: RunConfig, marks_its_rate: bool = False) -> Figure:
    params = block_params(target.model)
    shown = {name: _rungs_to_show(entry, target) for name, entry in placements.items()}
    figure, axes = panel(_title(placements, shown, target), height=3.6, xscale="log", yscale="log")
    axes.set(xlabel="parameters in the blocks", ylabel="largest usable learning rate")
    sizes = [params, *(rung["params"] for entry in placements.values() for rung in entry.rungs)]
    axes.set_xlim(min(sizes) / 1.5, max(sizes) * 1.8)
    lines = {}
    for index, (name, entry) in enumerate(placements.items()):
        look = placement_style(name)
        dodge = DODGE ** (index - (len(placements) - 1) / 2)
        rungs = shown[name]
        axes.plot([r["params"] * dodge for r in rungs], [r["edge"] for r in rungs], **look | {"linestyle": "none"})
        for rung in rungs:
            if not rung["failing_lr"]:
                place = rung["params"] * dodge, rung["edge"]
                axes.annotate("≥", place, color=look["color"], ha="center", va="bottom")
        if edge := entry.laws["max_usable_lr"]:
            bar = [[edge.value - edge.low], [edge.high - edge.value]]
            axes.errorbar(params * dodge, edge.value, bar, capsize=2, **look)
        if entry.outcome and entry.outcome["edge"]:
            axes.plot(params * dodge, entry.outcome["edge"], "*", color=look["color"], markersize=11, mec="black")
        if rungs:
            (lines[FULL_NAMES.get(name, name)],) = axes.plot([], [], **look | {"linestyle": "none"})
    if lines and marks_its_rate:
        lines["the advised learning rate"] = axes.axhline(target.optim.lr, color="black", linewidth=0.8, linestyle="--")
    if lines:
        legend(figure, list(lines.values()), lines)
    else:
        axes.set_ylim(1e-4, 1)
    plain_log_ticks(axes.yaxis)
    plain_log_ticks(axes.xaxis)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


def _rungs_to_show(entry: Forecast, target: RunConfig) -> list[Json]:
    """Of each size and length, the rung whose warmup and batch are nearest the target's."""

    def unlikeness(rung: Json) -> tuple[float, float]:
        batch_size = rung.get("batch_size", 0)
        return abs(rung["warmup_steps"] - target.schedule.warmup_steps), abs(batch_size - target.train.batch_size)

    cells = grouped(entry.rungs, lambda rung: (rung["n_layer"], rung["d_model"], rung.get("tokens")))
    nearest = [min(cell, key=unlikeness) for cell in cells]
    if exact := [rung for rung in nearest if unlikeness(rung)[0] == 0]:
        nearest = exact
    return [rung for rung in nearest if rung["edge"]]


def _title(placements: Mapping[str, Forecast], shown: Mapping[str, list[Json]], target: RunConfig) -> str:
    warmups = sorted({rung["warmup_steps"] for rungs in shown.values() for rung in rungs})
    if not warmups:
        return "No model size has a learning rate that learned on every seed"
    if len(warmups) > 1:
        title = f"Model sizes with {warmups[0]} to {warmups[-1]} warmup steps"
    else:
        title = f"Model sizes with {warmups[0]} warmup steps" if warmups[0] else "Model sizes without warmup"
    if any(entry.kind == "estimate" for entry in placements.values()):
        wanted = target.schedule.warmup_steps
        title += ". Bars: the forecast for the planned run" + (
            "" if warmups == [wanted] else f", with {wanted} warmup steps"
        )
    if any(entry.outcome and entry.outcome["edge"] for entry in placements.values()):
        title += ". Stars: the outcome"
    return title
