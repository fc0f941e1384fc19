"""Scores the forecasts and the stress test's rule against whole runs. README.md has the method.

python -m experiments.held_out.score --judge MODEL SWEEP...    writes the verdicts on the first steps of a model's runs
python -m experiments.held_out.score                           prints the scores of this folder's tables
"""

import argparse
import csv
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from normlab.analysis.curves import LrCurve, lr_curves
from normlab.analysis.rows import RunRow
from normlab.analysis.stress import NOT_TO_LAUNCH, judge_first_steps, least_length
from normlab.analysis.table import read_run, read_runs
from normlab.config.placements import FULL_NAMES
from normlab.runs.folder import RunFolder
from normlab.util.console import Table, number

FOLDER = Path(__file__).parent
MODELS = ("deep", "warm", "muon", "flat")
PLACEMENTS = ("post", "pre", "sandwich", "peri")


class FirstSteps(NamedTuple):
    """What a stress test would have said of a run."""

    placement: str
    lr: float
    verdict: str
    cause: str
    alone: str  # the verdict on it as the planned run, which has no run at a lower learning rate beside it
    loss: float
    largest_logit: float  # of any block, at the test's last monitored step


class Limits(NamedTuple):
    """One placement of one model: what was foretold, and what its whole runs showed."""

    model: str
    curve: LrCurve
    forecast: dict[str, float]  # from the proxy. Empty for a model that has none
    first_steps: list[FirstSteps]

    @property
    def stress_failing_lr(self) -> float | None:
        failed = (each.lr for each in self.first_steps if each.verdict == "failed")
        return min((lr for lr in failed if lr > self.curve.best_lr), default=None)

    @property
    def tried(self) -> list[FirstSteps]:
        """The first steps at those learning rates that also have a whole run."""
        return [each for each in self.first_steps if each.lr in self.curve.runs]


def judge_sweeps(sweeps: list[str]) -> Iterator[FirstSteps]:
    """A stored run begins as its stress test would, so each run of seed 0 is read as if it had stopped there."""
    starts: dict[str, dict[float, RunRow]] = defaultdict(dict)
    for row in read_runs(sweeps).rows:
        if row.seed == 0 and row.path:
            start = read_run(RunFolder(row.path), row.name, least_length(row.warmup))
            starts[row.placement].setdefault(row.lr, start)
    for placement, by_lr in sorted(starts.items()):
        for run in judge_first_steps([by_lr[lr] for lr in sorted(by_lr)]):
            logit = float(run.largest("attention_logit_max")[-1])
            (alone,) = judge_first_steps([run.row])
            yield FirstSteps(
                placement, run.row.lr, run.verdict, run.reason.code, alone.verdict, round(run.loss, 4), round(logit, 1)
            )


def write_first_steps(model: str, judged: list[FirstSteps]) -> None:
    with (FOLDER / f"{model}_first_steps.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([FirstSteps._fields, *judged])


def read_first_steps(model: str) -> list[FirstSteps]:
    lines = list(csv.reader((FOLDER / f"{model}_first_steps.csv").read_text().splitlines()))[1:]
    return [
        FirstSteps(placement, float(lr), verdict, cause, alone, float(loss), float(logit))
        for placement, lr, verdict, cause, alone, loss, logit in lines
    ]


def limits_of(model: str) -> Iterator[Limits]:
    table = FOLDER / f"{model}_real.csv"
    if not table.is_file():
        return
    forecast_file = FOLDER / f"{model}_forecast.json"
    forecasts = json.loads(forecast_file.read_text())["placements"] if forecast_file.is_file() else {}
    first_steps = read_first_steps(model)
    curves = lr_curves(read_runs([table]).rows)[0]
    for curve in sorted(curves, key=lambda curve: PLACEMENTS.index(curve.example.placement)):
        placement = curve.example.placement
        own = [each for each in first_steps if each.placement == placement]
        yield Limits(model, curve, forecasts.get(placement, {}), own)


def times_off(first: float, second: float) -> float:
    return math.exp(abs(math.log(first / second)))


def limits_table(limits: list[Limits]) -> Table:
    header = [
        "model",
        "placement",
        "best loss",
        "usable up to",
        "by the proxy",
        "fails from",
        "by the proxy",
        "by stress",
    ]
    rows = []
    for each in limits:
        lrs = (
            each.curve.interpolated_max_usable_lr,
            each.forecast.get("max_usable_lr"),
            each.curve.first_failing_lr,
            each.forecast.get("first_failing_lr"),
            each.stress_failing_lr,
        )
        name = FULL_NAMES[each.curve.example.placement]
        rows.append([each.model, name, f"{each.curve.best_loss:.2f}", *(number(lr, ".2g") for lr in lrs)])
    return Table(header, rows)


def scores(limits: list[Limits]) -> Iterator[str]:
    foretold = [each for each in limits if each.forecast and each.curve.has_learned]
    usable = [(each.curve.interpolated_max_usable_lr, each.forecast["max_usable_lr"]) for each in foretold]
    error = geometric_mean(times_off(*pair) for pair in usable)
    of_constant = min(geometric_mean(times_off(lr, constant) for lr, _ in usable) for constant, _ in usable)
    yield f"max_usable_lr is off by {error:.2f} times on average, and the best constant by {of_constant:.2f}."

    failing = [(each.curve.first_failing_lr or math.inf, each.stress_failing_lr or math.inf) for each in limits]
    near = sum(real == tested or 0.5 <= tested / real <= 2 for real, tested in failing)
    yield f"first_failing_lr is within 2 times in {near} of {len(failing)}."

    tried = [(each.curve, start) for each in limits for start in each.tried]
    failures = [start.alone for curve, start in tried if start.lr > curve.best_lr and curve.fails_at(start.lr)]
    good = [start.verdict for curve, start in tried if all(map(curve.is_usable, curve.runs[start.lr].values()))]
    rejected = sum(verdict in NOT_TO_LAUNCH for verdict in good)
    yield f"The stress test passed {failures.count('passed')} of {len(failures)} learning rates at which a run failed."
    yield f"It failed or called degraded {rejected} of {len(good)} at which the runs were within 2% of the best."
    yield f"It was undecided in {sum(start.verdict == 'undecided' for _, start in tried)} of {len(tried)}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--judge", nargs="+", metavar=("MODEL", "SWEEP"))
    args = parser.parse_args()
    if args.judge:
        model, *sweeps = args.judge
        write_first_steps(model, list(judge_sweeps(sweeps)))
    elif limits := [each for model in MODELS for each in limits_of(model)]:
        print(limits_table(limits).as_text(), *scores(limits), sep="\n")
    else:
        print("No model has whole runs yet.")


if __name__ == "__main__":
    main()
