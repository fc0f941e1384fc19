"""A forecast's folder, and what the terminal shows of it."""

import csv
import io
import re
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from normlab.common.errors import InputError
from normlab.common.ownership import Contents, OutputFolder
from normlab.common.plotting import as_svg, legend, panel, placement_style, plain_log_ticks
from normlab.common.storage import Json, read_json, strict
from normlab.configs.parsing import to_yaml
from normlab.configs.schema import RunConfig
from normlab.studies.forecast.laws import CONFIDENCE
from normlab.studies.forecast.records import Forecast
from normlab.studies.forecast.rungs import Rung, block_params
from normlab.studies.report.tables import Table, csv_cell, number

FORMAT_VERSION = 1
RECORD_FILE = "forecast.json"
_SAFETY = {
    "safe": "is safe: it lies below the interval",
    "untested": "lies below the interval, but is not called safe",
    "uncertain": "lies inside the interval, so it may fail",
    "too_low": "may be too low: on the ladder, runs this far below their best rate did not learn",
    "unsafe": "is unsafe",
    "unknown": "cannot be judged",
}


def forecast_output(out: Path) -> OutputFolder:
    """Its launch configs are those that its record names: users keep copies beside them."""
    launches = []
    with suppress(InputError, KeyError):
        placements = read_json(out / RECORD_FILE, FORMAT_VERSION)["placements"]
        launches = [entry["launch_config"] for entry in placements.values() if entry["launch_config"]]
    return OutputFolder(out, Contents(RECORD_FILE, ("rungs.csv", "forecast.svg", *launches)))


def write_forecast(
    placements: Mapping[str, Mapping[str, Any]],
    targets: dict[str, RunConfig],
    own: RunConfig,
    rungs: list[Rung],
    out: Path,
    warnings: Sequence[str] = (),
) -> str:
    """`own` is the target as it was given, and `targets` has it with each placement. Returns the terminal's text."""
    forecasts = {name: Forecast.from_json(entry) for name, entry in placements.items()}
    launches: dict[str, str] = {}
    for name, forecast in forecasts.items():
        forecast.launch_config = None
        if forecast.launch_lr:
            stem = f"launch-{re.sub(r'[^A-Za-z0-9_-]', '_', name)}"
            while f"{stem}.yaml" in launches:  # two names may differ only in what a file's name cannot hold
                stem += "_"
            forecast.launch_config = f"{stem}.yaml"
            launches[forecast.launch_config] = _launch_config(targets[name], forecast.launch_lr, out / stem)
    model = own.model
    target = {"placement": model.placement, "n_layer": model.n_layer, "d_model": model.d_model}
    target |= {"params": block_params(model), "lr": own.optim.lr, "warmup_steps": own.schedule.warmup_steps}
    entries = {name: forecast.as_json() for name, forecast in forecasts.items()}

    output = forecast_output(out)
    output.claim(RECORD_FILE, "rungs.csv", "forecast.svg", *launches)
    output.remove("launch-*.yaml", keep=launches)
    for name, text in launches.items():
        output.write(name, text)
    output.write_record({"target": target, "placements": entries, "warnings": list(warnings)}, FORMAT_VERSION)
    output.write("rungs.csv", _rungs_csv(rungs))
    output.write("forecast.svg", as_svg(_figure(forecasts, own)))
    return _as_text(forecasts, own, out)


def _launch_config(target: RunConfig, rate: float, out_dir: Path) -> str:
    settings: Json = target.model_dump(mode="json") | {"out_dir": str(out_dir)}
    settings["schedule"]["min_lr"] = rate * (target.schedule.min_lr / target.optim.lr)
    settings["optim"]["lr"] = rate
    return (
        "# The target at its forecast best rate, or at the low end of the edge's interval if that is less.\n"
        + to_yaml(settings)
    )


def _rungs_csv(rungs: list[Rung]) -> str:
    rows = [strict(rung.as_json()) for rung in rungs]
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(rows[0])
    for row in sorted(rows, key=lambda row: (row["init"], row["warmup_steps"], row["placement"])):
        writer.writerow(f"{value:.4g}" if isinstance(value, float) else csv_cell(value) for value in row.values())
    return file.getvalue()


def _figure(placements: dict[str, Forecast], target: RunConfig) -> Figure:
    model = target.model
    warmup = target.schedule.warmup_steps
    title = (
        f"{f'{warmup} warmup steps' if warmup else 'No warmup'}, {model.init} init, {model.norm}. Bars: the forecast"
    )
    if any(entry.outcome for entry in placements.values()):
        title += "; stars: the outcome"
    labels = {"xlabel": "parameters in the blocks", "ylabel": "largest usable learning rate"}
    figure, axes = panel(title, height=3.6, xscale="log", yscale="log", **labels)
    axes.set_xlim(min(entry.rungs[0]["params"] for entry in placements.values()) / 1.5, block_params(model) * 1.8)
    lines = []
    for index, (name, entry) in enumerate(placements.items()):
        look = placement_style(name)
        x = block_params(model) * 1.12 ** (index - (len(placements) - 1) / 2)
        rungs = [rung for rung in entry.rungs if rung["edge"]]
        for width in sorted({rung["d_model"] for rung in rungs}):  # a line joins the depths of one width
            alike = [rung for rung in rungs if rung["d_model"] == width]
            axes.plot([rung["params"] for rung in alike], [rung["edge"] for rung in alike], linewidth=1, **look)
        for rung in filter(lambda rung: not rung["failing_lr"], rungs):
            axes.annotate("≥", (rung["params"], rung["edge"]), color=look["color"], ha="center", va="bottom")
        lines += axes.plot([], [], **look)
        if entry.kind == "estimate" and (law := entry.laws["max_usable_lr"]):
            axes.errorbar(x, law.value, [[law.value - law.low], [law.high - law.value]], capsize=2, **look)
        if entry.outcome and entry.outcome["max_usable_lr"]:
            axes.plot(x, entry.outcome["max_usable_lr"], "*", color=look["color"], markersize=11, mec="black")
    if not any(rung["edge"] for entry in placements.values() for rung in entry.rungs):
        axes.set_ylim(1e-4, 1)
    plain_log_ticks(axes.yaxis)
    plain_log_ticks(axes.xaxis)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    legend(figure, lines, placements)
    return figure


def _as_text(placements: dict[str, Forecast], target: RunConfig, out: Path) -> str:
    def edge(entry: Forecast) -> str:
        if entry.kind == "estimate":
            return f"{entry.max_usable_lr:.2g} ({entry.low:.2g} to {entry.high:.2g})"
        return "declined" if entry.kind == "declined" else f"{'≥' if entry.low else '<'} {entry.max_usable_lr:g}"

    def law(entry: Forecast, name: str) -> str:
        prediction = entry.laws[name]
        return number(prediction.value if prediction else None, ".2g")

    header = ["placement", f"largest usable rate ({CONFIDENCE:.0%})", "holdout ratio", "best rate", "first gradient"]
    header += ["residual peak", "fp16", f"at {target.optim.lr:g}"]
    fp16 = {True: "overflows", False: "fits", None: "unknown"}
    rows = [
        [name, edge(entry), number(entry.holdout_ratio, ".2f")]
        + [law(entry, key) for key in ("best_lr", "init_grad_norm", "residual_peak")]
        + [fp16[entry.fp16_overflows], entry.safety]
        for name, entry in placements.items()
    ]
    model = target.model
    own = placements.get(target.model.placement)
    reach = (own or next(iter(placements.values()))).extrapolation
    sentences = [
        f"The target has {reach.params:.3g} times the parameters of the largest rung, {reach.n_layer:.3g} times "
        f"its depth and {reach.d_model:.3g} times its width. The holdout ratio is forecast over outcome for that "
        "rung, with the rung left out."
    ]
    sentences += [f"{name}: {entry.reason}." for name, entry in placements.items() if entry.kind != "estimate"]
    for name, entry in placements.items():
        if outcome := entry.outcome:
            found = (
                f"{'' if outcome['failing_lr'] else '≥ '}{outcome['max_usable_lr']:g}" if outcome["edge"] else "none"
            )
            ratio = f" The forecast was {outcome['ratio']:.2f} times that." if outcome["ratio"] else ""
            sentences.append(f"{name}, when trained: {found}.{ratio}")
    subject = f"Under {model.init_scheme} init and {model.norm}, {model.placement} at rate {target.optim.lr:g}"
    if own:
        doubts = f": {'; '.join(own.doubts)}" if own.safety == "untested" else ""
        sentences.append(f"{subject} with {target.schedule.warmup_steps} warmup steps {_SAFETY[own.safety]}{doubts}.")
    else:
        sentences.append(f"{subject} cannot be judged: the ladder has no such placement.")
    paragraphs = [textwrap.fill(each, 110, subsequent_indent="  ") for each in sentences]
    return "\n".join([Table(header, rows).as_text(), "", *paragraphs, f"Figure, table and launch configs: {out}"])
