"""docs/findings.md says what its tables of runs say."""

import csv
import json
import re

from normlab.configs.loading import load_config
from normlab.studies.forecast.table_rungs import rungs_of_tables
from tests.support import ROOT

FOLDER = ROOT / "docs" / "findings"
PAGE = (ROOT / "docs" / "findings.md").read_text()
PLACEMENTS = ("peri", "pre", "sandwich", "post")


def rungs_in(name):
    return rungs_of_tables([FOLDER / name], load_config("findings_target", ["data.source=builtin"]), [])


def rows_in(name):
    return list(csv.DictReader((FOLDER / name).read_text().splitlines()))


def cells_after(label):
    (line,) = re.findall(rf"^\| {re.escape(label)} \| (.*) \|$", PAGE, re.MULTILINE)
    return line.split(" | ")


def cells_of_run(row):
    return [f"`{row['placement']}`", row["lr"], row["warmup_steps"], f"{float(row['loss']):.3f}"]


def flops_of(rows):
    def weights(row):
        return int(row["params"]) + int(row["d_model"]) * int(row["data.vocab_size"])

    return sum(6 * weights(row) * int(row["tokens"]) for row in rows)


def test_the_ladder():
    rungs = rungs_in("runs.csv")
    assert all(rung.beats_bigram and rung.seeds == 2 for rung in rungs)
    without_warmup = [rung for rung in rungs if not rung.warmup]
    assert len(without_warmup) == 7 * len(PLACEMENTS)
    for rung in without_warmup:
        depth, width = rung.shape
        cells = cells_after(f"{depth} × {width} | {rung.config.train.steps:,}")
        assert cells[PLACEMENTS.index(rung.config.model.placement)] == f"{rung.edge:.2g} ({rung.best_loss:.2f})"


def test_the_advice_against_the_grid():
    grid = [row for row in rows_in("target.csv") if row["seed"] == "0" and 0.001 <= float(row["lr"]) <= 0.016]
    assert len(grid) == 20
    best = min(grid, key=lambda row: float(row["loss"]))
    minutes = sum(float(row["train_s"]) for row in grid) / 2 / 60
    assert cells_after("The grid's best") == [*cells_of_run(best), "100%", f"{minutes:.0f}"]

    advice = json.loads((FOLDER / "advice.json").read_text())
    (advised,) = rows_in("advised.csv")
    assert cells_of_run(advised)[:3] == [f"`{advice['placement']}`", str(advice["lr"]), str(advice["warmup_steps"])]
    share = flops_of(rows_in("advice_runs.csv")) / flops_of(grid)
    assert cells_after("The advice") == [*cells_of_run(advised), f"{share:.0%}", f"{advice['spent_s'] / 60:.0f}"]
