"""The report's tables, for the terminal, the page and CSV."""

import csv
import io
import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from normlab.common.storage import Json
from normlab.studies.report.arms import Arm, Contest, settings_of, spelled
from normlab.studies.report.findings import Findings, interval
from normlab.studies.report.runs import Run
from normlab.studies.report.statistics import spike_score


@dataclass
class Table:
    header: list[str]
    rows: list[list[str]]

    def as_text(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        lines = [self.header, ["-" * width for width in widths], *self.rows]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def number(value: float | None, spec: str = ".3g") -> str:
    return "-" if value is None or math.isnan(value) else format(value, spec)


def arm_figures(arm: Arm, findings: Findings) -> Json:
    family = next(family for family in findings.families if arm in family.arms)
    usable = arm.max_usable_rate
    spike_scores = [spike_score(run.history.losses) for run in arm.recorded_runs]
    return {
        "settings": arm.settings,
        "conditions": arm.conditions,
        "val_loss": arm.loss,
        "best_lr": arm.best_rate,
        "seeds": len(arm.best_runs),
        "max_usable_lr": usable,
        "max_usable_lr_is_bound": usable is not None and all(arm.passes(rate) for rate in arm.runs if rate > usable),
        "least_warmup_steps": family.least_warmup,
        "lr_sensitivity": math.nan if findings.is_searched else arm.sensitivity,  # it needs the same rates for all
        "spike_score": fmean(spike_scores) if spike_scores else math.nan,
        "tokens_per_s": fmean(run.summary.get("tokens_per_s") or math.nan for run in arm.best_runs),
    }


def arms_table(contest: Contest, findings: Findings) -> Table:
    header = ["arm", "best loss", "at rate", "seeds", "behind the leader", "largest usable rate", "least warmup"]
    rows = []
    for arm in contest.arms:
        figures = arm_figures(arm, findings)
        usable = number(figures["max_usable_lr"], "g")
        rows.append(
            [
                arm.label(contest.shared_keys),
                number(arm.loss, ".3f"),
                f"{arm.best_rate:g}",
                str(figures["seeds"]),
                "leader" if arm is contest.leader else interval(contest.differences[arm]),
                f"≥ {usable}" if figures["max_usable_lr_is_bound"] else usable,
                number(figures["least_warmup_steps"], "d"),
                number(figures["lr_sensitivity"], ".3f"),
                number(figures["spike_score"], ".2f"),
                number(figures["tokens_per_s"], ",.0f"),
            ]
        )
    return Table([*header, "rate sensitivity", "spike score, %", "tokens/s"], rows)


def runs_table(runs: list[Run]) -> Table:
    def first_and_last(run: Run, measure: str, look: int) -> str:
        values = run.history.layers(measure)
        return " → ".join(number(values[look, block]) for block in (0, -1)) if len(values) else "-"

    rows = [
        [
            run.name,
            run.outcome,
            number(run.summary["val_loss"], ".3f"),
            number(run.history.unigram_loss, ".3f"),
            first_and_last(run, "grad_norm", 0),
            first_and_last(run, "residual_rms", -1),
        ]
        for run in runs
    ]
    return Table(["run", "verdict", "val loss", "unigram", "step-1 gradient*", "final residual RMS*"], rows)


RUNS_FOOTNOTE = "* Of the first block → of the last."


def runs_csv(findings: Findings) -> str:
    fields = ["status", "verdict", "val_loss", "initial_loss", "unigram_loss", "steps", "params", "tokens_per_s"]
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(["run", *map(csv_cell, findings.keys), "seed", *fields, "score"])
    for run in findings.runs:
        values = [run.name, *settings_of(run, findings.keys).values(), run.config.train.seed]
        writer.writerow(map(csv_cell, [*values, *map(run.summary.get, fields), run.score if run.is_done else None]))
    return file.getvalue()


def csv_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets the quote that makes it text."""
    if value is None or isinstance(value, int | float):
        return value
    text = spelled(value)
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
