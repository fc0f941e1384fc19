"""Presents the result of `normlab advise`: as terminal text, advice.json and advice.html."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from normlab.analysis.curves import LrCurve
from normlab.analysis.forecast import lr_scale
from normlab.analysis.recommend import Recommendation
from normlab.analysis.rows import LR, WARMUP, RunRow, grouped
from normlab.analysis.stress import NOT_TO_LAUNCH
from normlab.config.portable import portable_yaml
from normlab.report.answer import Answer, embedded, launch_command, render
from normlab.report.charts import LineChart, baselines_of, is_marked_as_failed, looks_of, lr_line
from normlab.report.figures import line_figure
from normlab.report.names import label_of, run_title, shape_name, with_warmup
from normlab.report.recommendation import (
    answer_of,
    candidate_name,
    curves_csv,
    doubts_of,
    left_out_json,
    left_out_sentences,
    options_table,
)
from normlab.report.sentences import LEFT_OUT, sentences
from normlab.report.stress import BLIND_SPOT, explanation, margin_text, write_stress
from normlab.runs.study_folder import ADVICE_FILE, LAUNCH_FILE
from normlab.sweep.advice_folder import FORMAT_VERSION, PAGE_FILE, RUNGS_FILE, STRESS_FOLDER, advice_output
from normlab.sweep.advise import Advice, stress_cost
from normlab.sweep.stress import continued_config
from normlab.training.costs import block_params
from normlab.util.console import Table, counted, number, table_of, wrapped
from normlab.util.files import Json, write_json

LINES_PER_FIGURE = 6


def write_advice(advice: Advice, arguments: Sequence[str]) -> tuple[str, bool]:
    """Writes launch.yaml (the config to train), advice.html, advice.json and, if there are results, rungs.csv.

    Returns the text to print, and whether the stress test speaks against the recommended config. `arguments` are the
    command-line arguments of `advise`, from which the command to continue with a larger budget is built.
    """
    spending, recommendation = advice.spending, advice.recommendation
    out = spending.out
    answer = _with_its_stress_test(advice, _answer(advice, arguments))
    assert answer.config
    output = advice_output(out)
    has_first_steps = advice.stress and advice.stress_result
    launch = f"# {' '.join(answer.headline.split())} {PAGE_FILE} says what that rests on.\n"
    launch += portable_yaml(answer.config, Path(answer.config.out_dir) if has_first_steps else out / "launch")
    output.write(LAUNCH_FILE, launch)
    if recommendation.options:
        output.write(RUNGS_FILE, curves_csv(recommendation.evidence.curves))
    doubts = [*doubts_of(recommendation), *left_out_sentences(recommendation), *sentences(advice.caveats)]
    output.claim(ADVICE_FILE)
    write_json(out / ADVICE_FILE, _json(advice, answer, doubts), FORMAT_VERSION)

    where = "a Slurm cluster" if spending.is_slurm else spending.hardware.name  # a cluster's GPUs are only assumed
    spent = spending.budget.in_words(spending.progress.spent_s)
    cost = (
        f"{counted(sum(row.is_done for row in advice.rows), 'small run')} finished. It has spent {spent} of "
        f"{spending.budget}, on {where}."
    )
    table = options_table(recommendation)
    page = render(
        "advice.html",
        top=answer,
        figures=_figures(recommendation),
        options=table,
        doubts=doubts,
        dropped=_dropped(recommendation),
        cost=cost,
        curves=_curves_table(recommendation) if recommendation.options else None,
        failures=_runs_table(_failures(advice.rows, recommendation), recommendation),
        runs=_runs_table(advice.rows, recommendation),
        launch=launch,
    )
    output.write(PAGE_FILE, page)
    paragraphs = [*answer.lines, *([f"Doubts: {' '.join(doubts)}"] if doubts else []), cost]
    lines = [*([table.as_text(), ""] if table else []), *map(wrapped, paragraphs), f"The page: {out / PAGE_FILE}"]
    lines += [f"{heading}: {command}" for heading, command in answer.commands.items()]
    return "\n".join(lines), bool(advice.stress_result and advice.stress_result.verdict in NOT_TO_LAUNCH)


def _answer(advice: Advice, arguments: Sequence[str]) -> Answer:
    spending = advice.spending
    planned = spending.design.planned
    answer = answer_of(advice.recommendation)
    if answer.config is None:
        own = f"{label_of({'model.placement': planned.model.placement})} at a learning rate of {planned.optim.lr:g}"
        cause = answer.evidence if advice.rows else "No small run fitted in the budget."
        cause = "The deadline has passed." if spending.until_deadline < 0 and not advice.rows else cause
        headline = f"A guess: the planned run as it is, {own}, {with_warmup(planned.schedule.warmup_steps)}."
        answer = replace(answer, headline=headline, evidence=cause, config=planned, settings={})
    details = dict(answer.details)
    commands = {"To launch it": launch_command(spending.out / LAUNCH_FILE)}
    if advice.settling_s and spending.until_deadline < 0:
        details["What stopped it"] = "The deadline has passed. The same command goes on with a later --deadline."
    elif advice.settling_s:
        commands["To go on with a larger budget"] = _with_budget(arguments, spending.budget.spell(advice.settling_s))
    model = planned.model
    subject = (
        f"Advice for a planned run of {shape_name(advice.recommendation.evidence.planned.settings)} "
        f"({block_params(model):,} parameters in the blocks) on {planned.tokens:,} tokens, "
        f"with {model.init_scheme} init, {model.norm} and {planned.optim.name}."
    )
    return replace(answer, subject=subject, details=details, commands=commands)


def _with_its_stress_test(advice: Advice, answer: Answer) -> Answer:
    """Adds the verdict and the follow-up commands of the planned run's stress test to the recommendation.

    It also writes the stress test's files. If no test was run, it adds only the command that would run one.
    """
    spending, plan, result = advice.spending, advice.stress_plan, advice.stress_result
    out = spending.out.absolute()
    words = ["normlab", "stress", "--config", str(out / LAUNCH_FILE), "--out", str(out / STRESS_FOLDER)]
    words += ["--slurm", "--ranks", str(plan.hardware.ranks)] if spending.is_slurm and plan else []
    if not (plan and advice.stress and result and answer.config):
        price = (
            f" Its first run takes about {spending.budget.in_words(spending.slowness * stress_cost(plan))}."
            if plan
            else ""
        )
        details = answer.details | {"The stress test": f"The planned run itself has not been tried.{price}"}
        return replace(
            answer, details=details, commands=answer.commands | {"To test the real model first": shlex.join(words)}
        )
    stress, _ = write_stress(plan, advice.stress, spending.is_slurm)
    own = result.runs[0]
    text = f"{stress.headline} {explanation(own)}"
    commands = dict(answer.commands)
    answer = replace(
        answer,
        config=continued_config(advice.stress, answer.config),
        links={"The stress test": f"{STRESS_FOLDER}/stress.html"},
    )
    if own.verdict == "passed":
        text += f" {margin_text(plan, result)} {BLIND_SPOT}"
        commands["To launch it"] = stress.commands["To go on from these steps"].replace(
            f"{STRESS_FOLDER}/{LAUNCH_FILE}", LAUNCH_FILE
        )
        if len(result.runs) == 1:
            budget = f"{math.ceil(200 * plan.share)}%"
            commands["To test two raised learning rates"] = shlex.join([*words, "--budget", budget])
        if answer.rests_on == "smaller_models":
            evidence = (
                f"It shows only that the planned run survives its first {own.row.steps:,} steps. The choice and "
                f"every forecast are from smaller models. {answer.evidence}"
            )
            answer = replace(answer, rests_on="real_model", evidence=evidence)
    elif own.verdict in NOT_TO_LAUNCH:
        lower = [f"optim.lr={own.row.lr / 3:.2g}", f"schedule.min_lr={plan.planned.schedule.min_lr / 3:.2g}"]
        commands = {"To test a third of the learning rate": shlex.join([*words, *lower])}
        outcome = "failed" if own.verdict == "failed" else "was degraded"
        chosen = label_of(result.settings)
        headline = f"Do not launch yet. The small runs chose {chosen}, and that {outcome} on the real model."
        answer = replace(
            answer,
            headline=headline,
            rests_on="real_model",
            evidence=f"The planned run {outcome} in its first steps.",
            is_winner=False,
        )
    else:
        commands["To test it for longer"] = shlex.join([*words, "--steps", str(2 * own.row.steps)])
    return replace(answer, details={"The stress test": text} | answer.details, commands=commands)


def _with_budget(arguments: Sequence[str], budget: str) -> str:
    words = list(arguments)
    for index, word in enumerate(arguments):
        if word == "--budget":
            words[index + 1] = budget
        elif word.startswith("--budget="):
            words[index] = f"--budget={budget}"
    return f"cd {shlex.quote(str(Path.cwd()))} && {shlex.join(['normlab', 'advise', *words])}"


def _dropped(recommendation: Recommendation) -> dict[str, str]:
    return {
        candidate_name(option.candidate): "it was over 2% behind the leader at two sizes"
        for option in recommendation.dropped
    }


def _json(advice: Advice, answer: Answer, doubts: list[str]) -> Json:
    spending, recommendation, stress = advice.spending, advice.recommendation, advice.stress_result
    numbers = ("warmup_steps", "best_lr", "max_usable_lr", "low", "high", "first_failing_lr")
    candidates = [
        {"placement": option.candidate.settings["model.placement"], "settings": option.candidate.settings}
        | {"lr": option.forecast.launch_lr, **{key: getattr(option.forecast, key) for key in numbers}}
        | {"behind_leader": option.behind.lead if option.behind and option.behind.pairs else None}
        for option in recommendation.options
    ]
    return answer.as_json() | {
        "margin": recommendation.chosen.forecast.headroom if recommendation.chosen else None,
        "stress": stress
        and {"verdict": stress.verdict, "margin": stress.margin, "first_failing_lr": stress.first_failing_lr},
        "spent_s": spending.progress.spent_s,
        "budget_s": spending.budget.seconds,
        "settling_budget": spending.budget.spell(advice.settling_s) if advice.settling_s else None,
        "runs": sum(row.is_done for row in advice.rows),
        "unused_runs": [entry["run"] for entry in left_out_json(recommendation)],
        "left_out": left_out_json(recommendation),
        "doubts": doubts,
        "dropped": _dropped(recommendation),
        "candidates": candidates,
    }


def _figures(recommendation: Recommendation) -> list[str]:
    """Plots the loss against the learning rate at the best candidate's largest model size, one figure per warmup.

    Returns data URLs. The advised learning rate, if there is one, is marked after scaling it to that size.
    """
    if not recommendation.options:
        return []
    leader = recommendation.options[0]
    planned = recommendation.evidence.planned
    largest = (leader.forecast.curves or planned.nearest_size(leader.candidate.curves))[0]
    names = {
        curve: candidate_name(each.candidate) for each in recommendation.options for curve in each.candidate.curves
    }
    shown = [curve for curve in names if curve.size == largest.size]
    marks = {}
    if (lr := leader.forecast.launch_lr) and leader.forecast.curves:
        scale = lr_scale(largest, planned)
        marks = {"advised" if scale == 1 else "advised, carried to this size": lr / scale}
    figures = []
    for curves in sorted(grouped(shown, lambda curve: curve.warmup), key=lambda curves: largest not in curves):
        curves = curves[:LINES_PER_FIGURE]
        looks = looks_of(curves)
        lines = [lr_line(curve, names[curve], looks[curve]) for curve in curves]
        title = f"{shape_name(largest.example.settings)}, {with_warmup(curves[0].warmup)}"
        chart = LineChart("rate", title, "learning rate", "validation loss, nats", lines, baselines_of(largest.example))
        figures.append(embedded(line_figure(replace(chart, is_log_x=True, marks=marks if largest in curves else {}))))
    return figures


def _curves_table(recommendation: Recommendation) -> Table:
    def cells(curve: LrCurve, name: str) -> dict[str, str]:
        usable = number(curve.interpolated_max_usable_lr, ".2g")
        return {
            "model": shape_name(curve.example.settings),
            "configuration": f"{name} {with_warmup(curve.warmup)}",
            "tokens": f"{curve.size.tokens:,}",
            "runs": str(len(curve.rows)),
            "seeds": str(len(curve.best_runs)),
            "best learning rate": f"{curve.smooth_best_lr:.2g}" if curve.has_learned else "none learned",
            "usable up to": f"≥ {usable}" if curve.has_learned and not curve.first_unusable_lr else usable,
            "fails from": number(curve.first_failing_lr, "g"),
            "best loss": f"{curve.best_loss:.3f} at {curve.best_lr:g}",
            "bigram loss": number(curve.example.bigram_loss, ".3f"),
        }

    names = {curve: candidate_name(each) for each in recommendation.evidence.candidates for curve in each.curves}
    ordered = sorted(sorted(names, key=lambda curve: curve.best_loss), key=lambda curve: curve.size, reverse=True)
    return table_of([cells(curve, names[curve]) for curve in ordered])


def _failures(rows: list[RunRow], recommendation: Recommendation) -> list[RunRow]:
    """The runs that stalled or diverged, or that ended 25% above the best loss at a learning rate above the best."""
    curves = recommendation.evidence.curves
    marked = {row for curve in curves for row in curve.rows if is_marked_as_failed(row, curve)}
    return [row for row in rows if row.has_failed or row in marked]


def _runs_table(rows: list[RunRow], recommendation: Recommendation) -> Table | None:
    reasons = {row: LEFT_OUT[reason] for reason, own in recommendation.evidence.left_out.items() for row in own}
    compared = [key for each in recommendation.evidence.candidates for key in each.settings]
    failed = set(_failures(rows, recommendation))
    keys = dict.fromkeys(["model.n_layer", "model.d_model", *compared, WARMUP, LR])

    def cells(row: RunRow) -> dict[str, str]:
        post_mortem = row.summary.post_mortem if row.has_failed else None
        return {
            "run": run_title(row, keys),
            "verdict": row.outcome + (", but far behind" if row in failed and not row.has_failed else ""),
            "loss": number(row.val_loss if row.is_done else None, ".3f"),
            "trouble from": post_mortem["timeline"][0] if post_mortem else "-",
            "left out, since it": reasons.get(row, "-"),
            "its folder in runs/ ends in": row.name.rpartition(",")[2],
        }

    ordered = sorted(rows, key=lambda row: (-row.size.bulk, row.placement, row.warmup, row.lr, row.seed))
    return table_of(list(map(cells, ordered))) if rows else None
