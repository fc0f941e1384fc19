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
from normlab.analysis.stress import judge_first_steps, least_length
from normlab.analysis.table import read_run, read_runs
from normlab.runs.folder import RunFolder
from normlab.util.console import Table, number

FOLDER = Path(__file__).parent
MODELS = ("deep", "warm", "muon")


class FirstSteps(NamedTuple):
    """What a stress test would have said of a run."""

    placement: str
    lr: float
    verdict: str
    cause: str
    loss: float
    largest_logit: float  # of any block, at the test's last monitored step


class Limits(NamedTuple):
    """One placement of one model: what was foretold, and what its whole runs showed."""

    model: str
    curve: LrCurve
    forecast_usable_lr: float
    verdicts: dict[float, str]  # of the first steps, by learning rate

    @property
    def stress_failing_lr(self) -> float | None:
        failed = (lr for lr, verdict in self.verdicts.items() if verdict == "failed" and lr > self.curve.best_lr)
        return min(failed, default=None)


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
            yield FirstSteps(placement, run.row.lr, run.verdict, run.reason.code, round(run.loss, 4), round(logit, 1))


def write_first_steps(model: str, judged: list[FirstSteps]) -> None:
    with (FOLDER / f"{model}_first_steps.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([FirstSteps._fields, *judged])


def read_first_steps(model: str) -> list[FirstSteps]:
    lines = list(csv.reader((FOLDER / f"{model}_first_steps.csv").read_text().splitlines()))[1:]
    return [
        FirstSteps(placement, float(lr), verdict, cause, float(loss), float(logit))
        for placement, lr, verdict, cause, loss, logit in lines
    ]


def limits_of(model: str) -> Iterator[Limits]:
    table = FOLDER / f"{model}_real.csv"
    if not table.is_file():
        return
    forecasts = json.loads((FOLDER / f"{model}_forecast.json").read_text())["placements"]
    first_steps = read_first_steps(model)
    for curve in lr_curves(read_runs([table]).rows)[0]:
        placement = curve.example.placement
        verdicts = {each.lr: each.verdict for each in first_steps if each.placement == placement}
        yield Limits(model, curve, forecasts[placement]["max_usable_lr"], verdicts)


def times_off(first: float, second: float) -> float:
    return math.exp(abs(math.log(first / second)))


def limits_table(limits: list[Limits]) -> Table:
    header = ["model", "placement", "usable up to", "from the proxy", "fails from", "by the stress test"]
    rows = []
    for each in limits:
        lrs = (
            each.curve.interpolated_max_usable_lr,
            each.forecast_usable_lr,
            each.curve.first_failing_lr,
            each.stress_failing_lr,
        )
        rows.append([each.model, each.curve.example.placement, *(number(lr, ".2g") for lr in lrs)])
    return Table(header, rows)


def scores(limits: list[Limits]) -> Iterator[str]:
    usable = [(lr, each.forecast_usable_lr) for each in limits if (lr := each.curve.interpolated_max_usable_lr)]
    error = geometric_mean(times_off(*pair) for pair in usable)
    of_constant = min(geometric_mean(times_off(lr, constant) for lr, _ in usable) for constant, _ in usable)
    yield f"max_usable_lr is off by {error:.2f} times on average, and the best constant by {of_constant:.2f}."

    failing = [(each.curve.first_failing_lr or math.inf, each.stress_failing_lr or math.inf) for each in limits]
    near = sum(real == tested or 0.5 <= tested / real <= 2 for real, tested in failing)
    yield f"first_failing_lr is within 2 times in {near} of {len(failing)}."

    tried = [
        (each.curve, lr, verdict) for each in limits for lr, verdict in each.verdicts.items() if lr in each.curve.runs
    ]
    failures = [verdict for curve, lr, verdict in tried if lr > curve.best_lr and curve.fails_at(lr)]
    good = [verdict for curve, lr, verdict in tried if all(map(curve.is_usable, curve.runs[lr].values()))]
    yield f"The stress test passed {failures.count('passed')} of {len(failures)} learning rates at which a run failed."
    yield f"It failed {good.count('failed')} of {len(good)} at which the runs were within 2% of the best."
    yield f"It was undecided in {sum(verdict == 'undecided' for *_, verdict in tried)} of {len(tried)}."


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
