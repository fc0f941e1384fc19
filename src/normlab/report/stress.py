"""Presents the result of `normlab stress`: as terminal text, stress.json and stress.html.

A stress test trains the first steps of the planned run, at its learning rate and at raised ones.
"""

import math
import os
import shlex
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from normlab.analysis.rows import LR, PLACEMENT
from normlab.analysis.stress import NOT_TO_LAUNCH, StressResult, StressRun, least_length
from normlab.config.portable import portable_yaml
from normlab.report.answer import Answer, embedded, launch_command, render
from normlab.report.charts import ChartLine, LineChart, baselines_of
from normlab.report.figures import line_figure
from normlab.report.names import label_of, shape_name, with_warmup
from normlab.report.sentences import sentence
from normlab.report.terms import measure_label, measure_term
from normlab.runs.study_folder import LAUNCH_FILE
from normlab.sweep.runner import RunQueue
from normlab.sweep.stress import FORMAT_VERSION, PAGE_FILE, StressPlan, continued_config, stress_output, stress_results
from normlab.util.console import Table, counted, number, table_of, wrapped
from normlab.util.files import Json
from normlab.util.plotting import depth_style, placement_style

LAYER_MEASURES = ("attention_logit_max", "residual_max", "grad_norm")
MOST_DRAWN_RUNS = 12
BLIND_SPOT = (
    "A short test cannot see what comes late: spikes after many thousands of steps, a bad stretch of data, or a later "
    "phase with another batch or context. It has one seed. Its losses do not tell the best learning rate, since a "
    "higher one can look better early."
)


def write_stress(plan: StressPlan, queue: RunQueue, is_slurm: bool) -> tuple[Answer, str]:
    """Writes stress.json, stress.html and launch.yaml, the config that resumes the planned run from the test's steps.

    `queue` holds the test's runs and its output folder. With `is_slurm`, the suggested launch command submits a Slurm
    job. Returns the conclusion that opens the page, and the text to print.
    """
    out = queue.out
    results = stress_results(queue)
    config = continued_config(queue, plan.planned)
    answer = _answer(plan, results[0], out, is_slurm, queue.cells[0].ranks)
    output = stress_output(out)
    output.write_record(
        {"steps": plan.last_step, "configurations": [_json(each, out) for each in results]}, FORMAT_VERSION
    )
    note = f"# The planned run, which goes on from the steps of its stress test. {answer.headline}\n"
    output.write(LAUNCH_FILE, note + portable_yaml(config, Path(config.out_dir)))
    runs = [(result, run) for result in results for run in result.runs]
    table = runs_table(results) if runs else None
    layers = [(_run_name(result, run), _layer_figures(run)) for result, run in runs[:MOST_DRAWN_RUNS]]
    figures = [embedded(_loss_by_lr(results, plan)), embedded(_loss_by_step(results))] if runs else []
    reasons = [f"{_run_name(result, run)}: {explanation(run)}" for result, run in runs]
    page = render(
        "stress.html",
        top=answer,
        figures=figures,
        table=table,
        reasons=reasons,
        layers=layers,
        measures=list(map(measure_term, LAYER_MEASURES)),
        more=len(runs) - len(layers),
    )
    output.write(PAGE_FILE, page)
    lines = [*([table.as_text(), ""] if table else []), *map(wrapped, answer.lines), f"The page: {out / PAGE_FILE}"]
    return answer, "\n".join([*lines, *(f"{heading}: {command}" for heading, command in answer.commands.items())])


def _answer(plan: StressPlan, result: StressResult, out: Path, is_slurm: bool, ranks: int) -> Answer:
    lr = result.settings[LR]
    subject = f"Stress test of {label_of(result.settings, [LR])}"
    if not result.runs:
        evidence = "The run at the planned learning rate did not finish its steps. Its train.log says why."
        return Answer("The stress test is undecided.", "too_few_runs", evidence, subject=subject)
    own = result.runs[0]
    verdicts = {"passed": "passed", "degraded": "is degraded", "failed": "failed", "undecided": "is undecided"}
    headline = f"The planned run {verdicts[own.verdict]} at its learning rate of {lr:g}, after {own.row.steps:,} steps."
    details = {"Why": explanation(own)}
    commands = {}
    if own.verdict == "passed":
        details["The margin"] = margin_text(plan, result)
        details["Where it goes on"] = f"The launch command trains and saves in {own.row.path}."
        launch = out / LAUNCH_FILE
        on_a_cluster = shlex.join(
            ["normlab", "plan", "--config", str(launch.absolute()), "--gpus", str(ranks), "--slurm", "run.sbatch"]
        )
        commands["To go on from these steps"] = (
            f"{on_a_cluster} && sbatch run.sbatch" if is_slurm else launch_command(launch, ranks)
        )
    elif own.verdict in NOT_TO_LAUNCH:
        details["What to try"] = cures(own)
    elif own.row.steps < plan.planned.train.steps:
        steps = max(2 * (own.row.steps - plan.first_step), least_length(own.row.warmup))
        details["What to try"] = f"The same command with --steps {steps}. It goes on from these steps."
    if result.first_failure and result.first_failure is not own:
        details["What failed first"] = f"The run at {result.first_failing_lr:g}. {explanation(result.first_failure)}"
    details["Growth"] = _growth(own)
    details["What it cannot see"] = BLIND_SPOT
    evidence = f"It ran the planned config itself: {shape_name(own.row.settings)}, {with_warmup(own.row.warmup)}."
    is_undecided = own.verdict == "undecided"
    details = {heading: text for heading, text in details.items() if text}
    return Answer(
        headline,
        "too_few_runs" if is_undecided else "real_model",
        evidence,
        details,
        subject=subject,
        commands=commands,
    )


def cures(run: StressRun) -> str:
    usual = "a third of the learning rate, a longer warmup, or another placement. --compare tests several at once."
    if run.has_large_logits and run.row.settings["model.qk_norm"] == "none":
        return f"QK-norm (model.qk_norm=head), which holds the attention logits down, or else {usual}"
    return usual.capitalize()


def explanation(run: StressRun) -> str:
    return sentence(run.reason) + (
        f" In the blocks, the trouble shows from {run.first_sign}." if run.first_sign else ""
    )


def margin_text(plan: StressPlan, result: StressResult) -> str:
    if len(result.runs) == 1:
        return (
            f"No raised learning rate was tried: one such run is {plan.share:.1%} of the planned run. "
            "`normlab stress` with a larger --budget tries some."
        )
    passed = (
        "No raised learning rate passed"
        if result.margin == 1
        else f"It also passed at {result.margin:g} times that learning rate"
    )
    if degraded := next((run for run in result.runs if run.verdict == "degraded"), None):
        passed += f", it was degraded at {degraded.row.lr / result.settings[LR]:g} times"
    if not result.first_failing_lr:
        return f"{passed}, and none failed, up to {result.runs[-1].row.lr:g}."
    return (
        f"{passed}, and it failed at {result.first_failing_lr / result.settings[LR]:g} times, which is "
        f"{result.first_failing_lr:g}."
    )


def _growth(run: StressRun) -> str:
    parts = []
    for measure in LAYER_MEASURES[:2]:
        values, steps = run.largest(measure), run.row.history.layer_steps(measure)
        if len(values):
            halfway = int(np.searchsorted(steps, steps[-1] / 2))
            shown = [
                f"{_short(values[index])} at step {steps[index]:,}" for index in sorted({0, halfway, len(steps) - 1})
            ]
            parts.append(f"The {measure_label(measure)} was {', '.join(shown)}.")
    return " ".join(
        [*parts, f"The gradient was clipped in {run.clipped_steps:,} of {counted(len(run.row.history), 'step')}."]
    )


def _short(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}" if math.isfinite(value) else "not finite"


def _last(run: StressRun, measure: str) -> float | None:
    return float(run.largest(measure)[-1]) if len(run.largest(measure)) else None


def _run_name(result: StressResult, run: StressRun) -> str:
    return f"{label_of(result.settings, [LR])} at {run.row.lr:g}"


def runs_table(results: list[StressResult]) -> Table:
    def cells(result: StressResult, run: StressRun) -> dict[str, str]:
        sign = run.first_sign
        logit, activation = (_last(run, measure) for measure in LAYER_MEASURES[:2])
        return {
            "configuration": label_of(result.settings, [LR]),
            "learning rate": f"{run.row.lr:g}",
            "verdict": run.verdict,
            "steps": f"{run.row.steps:,}",
            "training loss": number(run.loss, ".3f"),
            "attention logit": "-" if logit is None else _short(logit),
            "activation": "-" if activation is None else _short(activation),
            "clipped steps": f"{run.clipped_steps:,}",
            "shows in the blocks from": f"step {sign.step:,}" + ("" if sign.layer is None else f", block {sign.layer}")
            if sign
            else "-",
        }

    return table_of([cells(result, run) for result in results for run in result.runs])


def _json(result: StressResult, out: Path) -> Json:
    def run_entry(run: StressRun) -> Json:
        entry: Json = {
            "lr": run.row.lr,
            "verdict": run.verdict,
            "cause": run.reason.code,
            "reason": sentence(run.reason),
        }
        entry |= {"steps": run.row.steps, "loss": run.loss, "clipped_steps": run.clipped_steps}
        entry |= {measure: _last(run, measure) for measure in LAYER_MEASURES[:2]}
        return entry | {
            "first_sign": run.first_sign and asdict(run.first_sign),
            "dir": run.row.path and os.path.relpath(run.row.path, out),
        }

    summary = {key: getattr(result, key) for key in ("settings", "verdict", "first_failing_lr", "margin")}
    return summary | {"runs": list(map(run_entry, result.runs))}


def _loss_by_lr(results: list[StressResult], plan: StressPlan) -> Figure:
    lines = []
    for number_, result in enumerate(results):
        earlier = [each.settings.get(PLACEMENT) for each in results[:number_]].count(result.settings.get(PLACEMENT))
        line = ChartLine(label_of(result.settings, [LR]), placement_style(result.settings.get(PLACEMENT, ""), earlier))
        for run in result.runs:
            line.add(run.row.lr, [min(run.loss, run.row.initial_loss)], failed=run.verdict == "failed")
        lines += [line] if line.x else []
    row = next(run.row for result in results for run in result.runs)
    chart = LineChart(
        "rate",
        f"After up to {plan.last_step:,} steps",
        "learning rate",
        "training loss, nats",
        lines,
        baselines_of(row),
    )
    return line_figure(replace(chart, is_log_x=True, marks={"planned": results[0].settings[LR]}))


def _loss_by_step(results: list[StressResult]) -> Figure:
    result = next(each for each in results if each.runs)
    lines = []
    for place, run in enumerate(result.runs):
        line = ChartLine(f"{run.row.lr:g}: {run.verdict}", depth_style(place, len(result.runs)))
        for step, loss in zip(run.row.history.steps, run.row.history.losses, strict=True):
            line.add(int(step), [min(loss, 1.3 * run.row.initial_loss)])
        lines.append(line)
    title = f"{label_of(result.settings, [LR])}, by learning rate"
    return line_figure(LineChart("step", title, "step", "training loss, nats", lines, baselines_of(result.runs[0].row)))


def _layer_figures(run: StressRun) -> list[str]:
    figures = []
    for measure in LAYER_MEASURES:
        values, steps = run.row.history.layers(measure), run.row.history.layer_steps(measure)
        lines = [ChartLine(f"block {block}", depth_style(block, values.shape[1])) for block in range(values.shape[1])]
        for line, by_step in zip(lines, values.T, strict=True):
            for step, value in zip(steps, by_step, strict=True):
                line.add(step, [value if value > 0 else math.nan])
        if any(line.x for line in lines):
            marks = {"shows from here": float(run.first_sign.step)} if run.first_sign else {}
            figures.append(
                embedded(
                    line_figure(
                        LineChart("step", "", "step", measure_label(measure), lines, {}, is_log_y=True, marks=marks)
                    )
                )
            )
    return figures
