"""Writing the report: a page, JSON, CSV, figures, and the best run's config."""

import base64
import dataclasses
import os
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2

from normlab.common.ownership import OutputFolder
from normlab.common.storage import Json
from normlab.configs.parsing import to_yaml
from normlab.diagnostics.post_mortem import describe
from normlab.runs import sweep_files as folders
from normlab.studies.report import figures, tables
from normlab.studies.report.arms import Arm, Contest, settings_of
from normlab.studies.report.findings import Findings, conclude, title_of
from normlab.studies.report.runs import Run, find_runs

TERMINAL_RUNS = 32  # a longer table is left to the page


def write_report(paths: Sequence[str | Path], out: Path) -> str:
    """Returns what the terminal shows."""
    folders.check_report_folder(out)
    is_sweep = folders.is_sweep_folder(out)
    if is_sweep:
        folders.check_sweep_folder(out, folders.BEST_FILE)
    findings = conclude(find_runs(paths))
    output = folders.report_output(out)
    output.write_record(_as_json(findings, out), folders.REPORT_VERSION)
    output.write("report.csv", tables.runs_csv(findings))
    if findings.best and is_sweep:
        folders.sweep_output(out).write(folders.BEST_FILE, _best_config(findings.best, out))
    output.write("report.html", _as_page(findings, _write_figures(findings, output)))
    return _as_text(findings, out)


def _write_figures(findings: Findings, output: OutputFolder) -> list[Json]:
    counts: Counter[str] = Counter()
    written = []
    for picture in figures.draw_all(findings):
        counts[picture.kind] += 1
        name = f"figures/{picture.kind}-{counts[picture.kind]:03d}.svg"
        output.write(name, picture.svg)
        data = base64.b64encode(picture.svg).decode()
        written.append({"kind": picture.kind, "title": picture.title, "file": name, "data": data})
    for pattern in folders.FIGURE_GLOBS:
        output.remove(pattern, keep={each["file"] for each in written})
    return written


def _as_json(findings: Findings, out: Path) -> Json:
    def contest_entry(contest: Contest) -> Json:
        gaps = {arm: dataclasses.asdict(gap) for arm, gap in contest.differences.items()}
        return {
            "title": title_of(contest),
            "warmup_steps": contest.leader.warmup,
            "arms": [tables.arm_figures(arm, findings) | {"behind_leader": gaps.get(arm)} for arm in contest.arms],
            "winner": contest.winner.settings if contest.winner else None,
            "by_conditions": [contest_entry(part) for part in contest.by_conditions],
        }

    def run_entry(run: Run) -> Json:
        return {
            "dir": str(run.path.resolve()),
            "settings": settings_of(run, findings.keys),
            "seed": run.config.train.seed,
            **{key: run.summary.get(key) for key in ("status", "verdict", "val_loss", "post_mortem")},
            "score": run.score if run.is_done else None,
        }

    best = findings.best and min(findings.best.best_runs, key=lambda run: run.score)
    return {
        "answer": findings.answer,
        "warnings": findings.warnings,
        "best_run": os.path.relpath(best.path, out) if best else None,
        "contests": [contest_entry(contest) for contest in findings.contests],
        "runs": [run_entry(run) for run in findings.runs],
    }


def _best_config(arm: Arm, out: Path) -> str:
    settings = arm.example.config.model_dump(mode="json") | {"out_dir": str((out / "best").resolve())}
    return "# The arm and rate with the lowest mean loss. report.html says whether its lead is clear.\n" + to_yaml(
        settings
    )


def _autopsies(findings: Findings) -> list[tuple[Run, list[str]]]:
    found = []
    for run in findings.runs:
        if run.summary.get("post_mortem"):
            reason = run.summary["verdict_reason"]
            found.append((run, [f"{reason[0].upper()}{reason[1:]}.", *describe(run.summary["post_mortem"])]))
        elif run.summary.get("error"):
            found.append((run, [run.summary["error"]]))
    return found


def _as_page(findings: Findings, pictures: list[Json]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8")).render(
        findings=findings,
        outcomes=Counter(run.outcome for run in findings.runs),
        contests=[(title_of(contest), tables.arms_table(contest, findings)) for contest in findings.contests],
        pictures=pictures,
        max_heatmaps=figures.MAX_HEATMAP_ARMS,
        autopsies=_autopsies(findings),
        runs=tables.runs_table(findings.runs),
        runs_footnote=tables.RUNS_FOOTNOTE,
    )


def _as_text(findings: Findings, out: Path) -> str:
    def paragraph(text: str) -> str:
        return textwrap.fill(text, 110, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)

    parts = []
    if len(findings.runs) <= TERMINAL_RUNS:
        parts.append(f"{tables.runs_table(findings.runs).as_text()}\n{tables.RUNS_FOOTNOTE}")
    failures = [paragraph(f"{run.name} ({run.outcome}): {' '.join(lines)}") for run, lines in _autopsies(findings)]
    parts += failures[:2]
    if len(failures) > 2:
        parts.append(f"The report has {len(failures) - 2} more post-mortem(s).")
    parts += [f"{title_of(each)}\n{tables.arms_table(each, findings).as_text()}" for each in findings.contests]
    parts += map(paragraph, [*findings.answer, *(f"Note: {warning}" for warning in findings.warnings)])
    return "\n\n".join(["", *parts, f"Report: {out / 'report.html'}\nFigures: {out / 'figures'}"])[1:]
