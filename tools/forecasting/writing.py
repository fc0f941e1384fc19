"""A forecast's folder, and what the terminal shows of it."""

import csv
import io
import re
import textwrap
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from normlab.configs.parsing import to_yaml
from normlab.configs.schema import RunConfig
from normlab.configs.storage import Json, strict, write_atomically, write_json
from normlab.tools.forecasting.laws import CONFIDENCE
from normlab.tools.forecasting.rungs import Rung, block_params
from normlab.tools.reporting.plotting import as_svg, legend, panel, plain_log_ticks, style
from normlab.tools.reporting.tables import Table, csv_cell, number

FORMAT_VERSION = 1
_SAFETY = {
    "safe": "is safe: it lies below the interval",
    "untested": "lies below the interval, but is not called safe",
    "uncertain": "lies inside the interval, so it may fail",
    "too_low": "is as far below the best rate as some at which a rung did not learn",
    "unsafe": "is unsafe",
    "unknown": "cannot be judged",
}


def write_forecast(
    placements: Json, targets: dict[str, RunConfig], own: RunConfig, rungs: list[Rung], out: Path
) -> str:
    out.mkdir(parents=True, exist_ok=True)
    for name, entry in placements.items():
        path = out / f"launch-{re.sub(r'[^A-Za-z0-9_-]', '_', name)}.yaml"
        path.unlink(missing_ok=True)
        entry["launch_config"] = path.name if entry["launch_lr"] else None
        if entry["launch_lr"]:
            write_atomically(path, _launch_config(targets[name], entry["launch_lr"], out / path.stem))
    model = own.model
    target = {"placement": model.placement, "n_layer": model.n_layer, "d_model": model.d_model}
    target |= {"params": block_params(model), "lr": own.optim.lr, "warmup_steps": own.schedule.warmup_steps}
    write_json(out / "forecast.json", {"target": target, "placements": placements}, FORMAT_VERSION)
    write_atomically(out / "rungs.csv", _rungs_csv(rungs))
    write_atomically(out / "forecast.svg", as_svg(_figure(placements, own)))
    return _as_text(placements, own, out)


def _launch_config(target: RunConfig, rate: float, out_dir: Path) -> str:
    settings: Json = target.model_dump(mode="json") | {"out_dir": str(out_dir)}
    settings["schedule"]["min_lr"] = rate * (target.schedule.min_lr / target.optim.lr)
    settings["optim"]["lr"] = rate
    return (
        "# The target at its forecast best rate, or at the low end of the edge's interval if that is less.\n"
        + to_yaml(settings)
    )


def _rungs_csv(rungs: list[Rung]) -> str:
    rows, file = [strict(rung.as_json()) for rung in rungs], io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(rows[0])
    for row in sorted(rows, key=lambda row: (row["init"], row["warmup_steps"], row["placement"])):
        writer.writerow(f"{value:.4g}" if isinstance(value, float) else csv_cell(value) for value in row.values())
    return file.getvalue()


def _figure(placements: Json, target: RunConfig) -> Figure:
    model, warmup = target.model, target.schedule.warmup_steps
    title = (
        f"{f'{warmup} warmup steps' if warmup else 'No warmup'}, {model.init} init, {model.norm}. Bars: the forecast"
    )
    has_outcome = any(entry.get("outcome") for entry in placements.values())
    labels = {"xlabel": "parameters in the blocks", "ylabel": "largest usable learning rate"}
    figure, axes = panel(title + "; stars: the outcome" * has_outcome, height=3.6, xscale="log", yscale="log", **labels)
    axes.set_xlim(min(entry["rungs"][0]["params"] for entry in placements.values()) / 1.5, block_params(model) * 1.8)
    lines = []
    for index, entry in enumerate(placements.values()):
        look, x = style(index), block_params(model) * 1.12 ** (index - (len(placements) - 1) / 2)
        rungs = [rung for rung in entry["rungs"] if rung["edge"]]
        for width in sorted({rung["d_model"] for rung in rungs}):  # a line joins the depths of one width
            alike = [rung for rung in rungs if rung["d_model"] == width]
            axes.plot([rung["params"] for rung in alike], [rung["edge"] for rung in alike], linewidth=1, **look)
        for rung in filter(lambda rung: not rung["failing_lr"], rungs):
            axes.annotate("≥", (rung["params"], rung["edge"]), color=look["color"], ha="center", va="bottom")
        lines += axes.plot([], [], **look)
        if entry["kind"] == "estimate":
            value = entry["max_usable_lr"]
            axes.errorbar(x, value, [[value - entry["low"]], [entry["high"] - value]], capsize=2, **look)
        if (entry.get("outcome") or {}).get("max_usable_lr"):
            axes.plot(x, entry["outcome"]["max_usable_lr"], "*", color=look["color"], markersize=11, mec="black")
    if not any(rung["edge"] for entry in placements.values() for rung in entry["rungs"]):
        axes.set_ylim(1e-4, 1)
    plain_log_ticks(axes.yaxis)
    plain_log_ticks(axes.xaxis)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    legend(figure, lines, placements)
    return figure


def _as_text(placements: Json, target: RunConfig, out: Path) -> str:
    def edge(entry: Json) -> str:
        if entry["kind"] == "estimate":
            return f"{entry['max_usable_lr']:.2g} ({entry['low']:.2g} to {entry['high']:.2g})"
        return (
            "declined" if entry["kind"] == "declined" else f"{'≥' if entry['low'] else '<'} {entry['max_usable_lr']:g}"
        )

    def law(entry: Json, name: str) -> str:
        return number(entry["laws"][name] and entry["laws"][name]["value"], ".2g")

    header = ["placement", f"largest usable rate ({CONFIDENCE:.0%})", "holdout ratio", "best rate", "first gradient"]
    header += ["residual peak", "fp16", f"at {target.optim.lr:g}"]
    fp16 = {True: "overflows", False: "fits", None: "unknown"}
    rows = [
        [name, edge(entry), number(entry["holdout_ratio"], ".2f")]
        + [law(entry, key) for key in ("best_lr", "init_grad_norm", "residual_peak")]
        + [fp16[entry["fp16_overflows"]], entry["safety"]]
        for name, entry in placements.items()
    ]
    model, own = target.model, placements.get(target.model.placement)
    reach = (own or next(iter(placements.values())))["extrapolation"]
    sentences = [
        f"The target has {reach['params']:.3g} times the parameters of the largest rung, {reach['n_layer']:.3g} times "
        f"its depth and {reach['d_model']:.3g} times its width. The holdout ratio is forecast over outcome for that "
        "rung, with the rung left out."
    ]
    sentences += [f"{name}: {entry['reason']}." for name, entry in placements.items() if entry["kind"] != "estimate"]
    for name, entry in placements.items():
        if outcome := entry.get("outcome"):
            found = (
                f"{'' if outcome['failing_lr'] else '≥ '}{outcome['max_usable_lr']:g}" if outcome["edge"] else "none"
            )
            ratio = f" The forecast was {outcome['ratio']:.2f} times that." if outcome["ratio"] else ""
            sentences.append(f"{name}, when trained: {found}.{ratio}")
    subject = f"Under {model.init_scheme} init and {model.norm}, {model.placement} at rate {target.optim.lr:g}"
    if own:
        doubts = f": {'; '.join(own['doubts'])}" if own["safety"] == "untested" else ""
        sentences.append(
            f"{subject} with {target.schedule.warmup_steps} warmup steps {_SAFETY[own['safety']]}{doubts}."
        )
    else:
        sentences.append(f"{subject} cannot be judged: the ladder has no such placement.")
    paragraphs = [textwrap.fill(each, 110, subsequent_indent="  ") for each in sentences]
    return "\n".join([Table(header, rows).as_text(), "", *paragraphs, f"Figure, table and launch configs: {out}"])
