"""docs/findings.md says what its tables of runs say."""

import csv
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


def test_the_ladder():
    rungs = rungs_in("runs.csv")
    assert all(rung.beats_bigram and rung.seeds == 2 for rung in rungs)
    without_warmup = [rung for rung in rungs if not rung.warmup]
    assert len(without_warmup) == 7 * len(PLACEMENTS)
    for rung in without_warmup:
        depth, width = rung.shape
        cells = cells_after(f"{depth} × {width} | {rung.config.train.steps:,}")
        assert cells[PLACEMENTS.index(rung.config.model.placement)] == f"{rung.edge:.2g} ({rung.best_loss:.2f})"
