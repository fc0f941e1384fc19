"""The report's tables, for the terminal, the page and CSV."""

import csv
import io
import math
from statistics import fmean
from typing import Literal

from normlab.data.tasks import FIGURES
from normlab.studies.comparisons import Arm, Comparison, settings_of
from normlab.studies.findings import Findings, title_of
from normlab.studies.results import RunResult
from normlab.studies.results_table import csv_cell
from normlab.studies.statistics import spike_score
from normlab.training.costs import block_params
from normlab.util.console import Table, latex_text, markdown_text, number
from normlab.util.files import Json

_PAGE_COLUMNS = ("learning-rate sensitivity", "loss spikes, %", "gradient spikes, %", "tokens/s")


def arm_figures(arm: Arm, findings: Findings) -> Json:
    warmup_group = next(warmup_group for warmup_group in findings.warmup_groups if arm in warmup_group.arms)
    usable = arm.max_usable_rate
    spike_scores = [
        spike_score(run.history.curve().without_planned_jumps(run.history.losses)) for run in arm.recorded_runs
    ]
    grad_spike_scores = [spike_score(run.history.grad_norms) for run in arm.recorded_runs]
    return {
        "settings": arm.settings,
        "conditions": arm.conditions,
        "val_loss": arm.loss,
        "best_lr": arm.best_rate,
        "seeds": len(arm.best_runs),
        "failed_seeds": len(arm.failed_runs),
        "lr_within_1_percent": arm.near_best_rates,
        "max_usable_lr": usable,
        "max_usable_lr_is_bound": usable is not None and all(arm.passes(rate) for rate in arm.runs if rate > usable),
        "least_warmup_steps": warmup_group.least_warmup,
        "lr_sensitivity": math.nan if findings.is_searched else arm.sensitivity,  # it needs the same rates for all
        "spike_score": fmean(spike_scores) if spike_scores else math.nan,
        "grad_spike_score": fmean(grad_spike_scores) if grad_spike_scores else math.nan,
        "tokens_per_s": fmean(run.summary.get("tokens_per_s") or math.nan for run in arm.best_runs),
    }


def arms_table(comparison: Comparison, findings: Findings, is_brief: bool = False) -> Table:
    """A column with no values is left out. A brief table has only what fits a terminal."""
    rows = [_arm_cells(arm, comparison, findings) for arm in comparison.arms]
    header = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
    if is_brief:
        header = [name for name in header if name not in _PAGE_COLUMNS]
    return Table(header, [[row[name] for name in header] for row in rows])


def _arm_cells(arm: Arm, comparison: Comparison, findings: Findings) -> dict[str, str]:
    figures = arm_figures(arm, findings)
    seeds = figures["seeds"]
    usable = number(figures["max_usable_lr"], "g")
    if figures["max_usable_lr_is_bound"]:
        usable = f"≥ {usable}"
    near_best = "-"
    if arm.near_best_rates:
        near_best = " to ".join(f"{rate:g}" for rate in sorted(set(arm.near_best_rates)))
    has_rates = len(arm.runs) > 1
    return {
        "configuration": arm.name(comparison.shared_keys),
        "seeds": f"{seeds} trained"
        if arm.has_learned
        else f"{arm.failed_verdicts} in {figures['failed_seeds']} of {seeds}",
        "loss": number(arm.loss, ".3f"),
        "at learning rate": f"{arm.best_rate:g}",
        "behind the best": _gap_to_leader(arm, comparison),
        "learning rates within 1%": near_best if has_rates else "-",
        "largest usable learning rate": usable if has_rates else "-",
        "least warmup": number(figures["least_warmup_steps"], "d"),
        "learning-rate sensitivity": number(figures["lr_sensitivity"], ".3f"),
        "loss spikes, %": number(figures["spike_score"], ".2f"),
        "gradient spikes, %": number(figures["grad_spike_score"], ".2f"),
        "tokens/s": number(figures["tokens_per_s"], ",.0f"),
    }


def _gap_to_leader(arm: Arm, comparison: Comparison) -> str:
    if not comparison.leader.has_learned:
        return "-"
    if arm is comparison.leader:
        return "best"
    if not arm.has_learned:
        return "-"
    gap = comparison.differences[arm]
    if gap.seeds < 2:
        return f"{gap.mean:.3f}"
    return f"{gap.mean:.3f} ± {gap.high - gap.mean:.3f} ({100 * gap.confidence:.3g}%)"


def tasks_table(findings: Findings) -> Table | None:
    """Each configuration at its best learning rate, as the mean over its seeds.

    Scores on other questions under one name, as after a task's file was edited, are never put together.
    """
    arms = findings.arms
    scores: dict[tuple[int, str, str], list[Json]] = {}  # by the configuration, the task's name and its questions
    for index, arm in enumerate(arms):
        for run in arm.best_runs:
            for name, score in (run.summary.get("tasks") or {}).items():
                if score["accuracy"] is not None:
                    scores.setdefault((index, name, score.get("sha256", "unknown")), []).append(score)

    rows = []
    for (index, name, sha256), alike in scores.items():
        if len(alike) < len(arms[index].best_runs):  # the mean would be over other seeds than its neighbours'
            continue
        has_versions = any(other == name and digest != sha256 for _, other, digest in scores)
        means = {key: fmean(score.get(key, math.nan) for score in alike) for key in FIGURES}
        remark = "" if all(score["above_chance"] for score in alike) else " (no better than chance)"
        cut = max(score.get("cut_questions", 0) for score in alike)
        rows.append(
            [
                arms[index].name(),
                f"{name} (questions {sha256[:7]})" if has_versions else name,
                f"{means['accuracy']:.1%}{remark}",
                number(means["accuracy_norm"], ".1%"),
                f"{alike[0]['chance']:.1%}",
                f"{means['bits_per_byte']:.3f}",
                f"{alike[0]['questions']:,}" + (f" ({cut:,} cut)" if cut else ""),
            ]
        )
    header = ["configuration", "task", "accuracy", "by length", "chance", "bits per byte", "questions"]
    return Table(header, rows) if rows else None


def tables_as(findings: Findings, form: Literal["markdown", "latex"]) -> str:
    """The results of each comparison and of the tasks, each under its title."""
    titled = [(title_of(each), arms_table(each, findings, is_brief=True)) for each in findings.comparisons]
    if tasks := tasks_table(findings):
        titled.append(("Benchmark tasks", tasks))
    note = "± gives a t interval of the gap, paired by seed, at the level in brackets. ≥ marks the end of the grid."
    if form == "markdown":
        return "\n".join([*(f"{markdown_text(title)}:\n\n{table.as_markdown()}\n" for title, table in titled), note])
    tables = [f"% {latex_text(title)}\n{table.as_latex()}\n" for title, table in titled]
    return "\n".join([*tables, f"% For the caption: {latex_text(note)}"])


def runs_table(runs: list[RunResult]) -> Table:
    def first_and_last(run: RunResult, measure: str, look: int) -> str:
        values = run.history.layers(measure)
        return " → ".join(number(values[look, block]) for block in (0, -1)) if len(values) else "-"

    rows = [
        [
            run.name,
            run.outcome,
            number(run.summary["val_loss"], ".3f"),
            number(run.final_training_loss, ".3f"),
            number(run.history.unigram_loss, ".3f"),
            first_and_last(run, "grad_norm", 0),
            first_and_last(run, "residual_rms", -1),
        ]
        for run in runs
    ]
    return Table(
        ["run", "verdict", "val loss", "train loss", "unigram", "step-1 gradient*", "final residual RMS*"], rows
    )


RUNS_FOOTNOTE = "* Of the first block → of the last."


def run_entry(run: RunResult, findings: Findings) -> Json:
    """A run in report.json, but for its folder. Another trainer's has no settings, seed or score."""
    is_own = not run.is_external
    return {
        "settings": settings_of(run, findings.keys) if is_own else {},
        "seed": run.config.train.seed if is_own else None,
        **{
            key: run.summary.get(key)
            for key in ("status", "verdict", "val_loss", "bigram_loss", "post_mortem", "tasks")
        },
        "recoveries": run.summary.get("recoveries") or [],
        "score": run.score if is_own and run.is_done else None,
    }


def runs_csv(findings: Findings) -> str:
    fields = ["status", "verdict", "val_loss", "initial_loss", "unigram_loss", "steps", "tokens_per_s"]
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(["run", *map(csv_cell, findings.keys), "seed", *fields, "params", "total_params", "score"])
    for run in findings.every_run:
        entry = run_entry(run, findings)
        settings = map(entry["settings"].get, findings.keys)
        values = [run.name, *settings, entry["seed"], *map(run.summary.get, fields)]
        values += [
            None if run.is_external else block_params(run.config.model),
            run.summary.get("params"),
            entry["score"],
        ]
        writer.writerow(map(csv_cell, values))
    return file.getvalue()
