"""The findings say what their tables of runs say."""

import csv
import json
import math
import re
from statistics import geometric_mean

from normlab.configs.loading import load_config
from normlab.report.forecast import run_forecast
from normlab.studies.ladder import smallest_first
from normlab.studies.ladder_tables import rungs_of_tables
from normlab.studies.results import FULL_NAMES
from tests.support import ROOT

FOLDER = ROOT / "experiments/findings"
PAGE = (ROOT / "docs/results/findings.md").read_text() + (FOLDER / "README.md").read_text()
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


def stored(name):
    return json.loads((FOLDER / name).read_text())


def largest_without_warmup(name):
    rungs = smallest_first(rungs_in(name))
    return {rung.config.model.placement: rung for rung in rungs if not rung.warmup}


def accuracy_cells(edges, ladder):
    """`edges` has each placement's forecast, with its `value`, `low` and `high`."""
    measured = {name: rung.edge for name, rung in largest_without_warmup("target.csv").items()}
    largest = largest_without_warmup(ladder)

    def error(guesses):
        factors = [max(guess / measured[name], measured[name] / guess) for name, guess in guesses.items()]
        return f"{geometric_mean(factors):.2f}, {max(factors):.2f}"

    return [
        str(len(edges)),
        error({name: edge["value"] for name, edge in edges.items()}),
        error({name: largest[name].edge for name in edges}),
        f"{max(edge['high'] / edge['low'] for edge in edges.values()):.1f}-fold",
        str(sum(edge["low"] <= measured[name] <= edge["high"] for name, edge in edges.items())),
    ]


def test_the_ladder():
    rungs = rungs_in("runs.csv")
    assert all(rung.beats_bigram and rung.seeds == 2 for rung in rungs)
    without_warmup = [rung for rung in rungs if not rung.warmup]
    assert len(without_warmup) == 7 * len(PLACEMENTS)
    for rung in without_warmup:
        depth, width = rung.shape
        cells = cells_after(f"{depth} × {width} | {rung.config.train.steps:,}")
        assert cells[PLACEMENTS.index(rung.config.model.placement)] == f"{rung.edge:.2g} ({rung.best_loss:.2f})"


def test_the_other_placements():
    rungs = {rung.config.model.placement: rung for rung in rungs_in("others.csv")}
    assert rungs.keys() == set(FULL_NAMES) - {"peri", "pre", "post", "gated_residual", "averaged_sandwich"}
    assert not rungs.pop("plain").has_learned
    for name, rung in rungs.items():
        assert rung.beats_bigram and rung.seeds == 2
        label = "`model.embed_std=1` has" if name == "sandwich" else f"`{name}` |"
        assert f"{label} {rung.edge:.2g} ({rung.best_loss:.2f})" in PAGE


def test_the_forecast_against_the_outcome():
    laws = [stored("forecast.json")["placements"][name]["laws"] for name in PLACEMENTS]
    edges = [law["max_usable_lr"] for law in laws]
    assert cells_after("Forecast limit") == [f"{edge['value']:.2g}" for edge in edges]
    assert cells_after("Its 90% interval") == [f"{edge['low']:.2g} to {edge['high']:.2g}" for edge in edges]
    assert cells_after("Forecast best loss") == [f"{law['best_loss']['value']:.2f}" for law in laws]

    trained = largest_without_warmup("target.csv")
    assert all(rung.seeds == 2 and rung.failing_lr == 2 * rung.max_usable_lr for rung in trained.values())
    assert cells_after("Measured limit") == [f"{trained[name].edge:.2g}" for name in PLACEMENTS]
    assert cells_after("Measured best loss") == [f"{trained[name].best_loss:.2f}" for name in PLACEMENTS]


def test_the_forecast_from_the_ladder_beats_its_largest_size_and_launches_what_trains(tmp_path):
    target = load_config("findings_target", ["data.source=builtin"])
    run_forecast([str(FOLDER / "runs.csv")], target, tmp_path, str(FOLDER / "target.csv"))
    forecasts = json.loads((tmp_path / "forecast.json").read_text())["placements"].values()
    errors = [abs(math.log(each["outcome"]["edge_ratio"])) for each in forecasts]
    baseline = [abs(math.log(each["largest_rung_edge"] / each["outcome"]["edge"])) for each in forecasts]
    assert max(errors) < math.log(2) and sum(errors) < sum(baseline)
    assert all(each["launch_lr"] <= 1.1 * each["outcome"]["max_usable_lr"] for each in forecasts)


def test_the_accuracy_of_the_forecasts():
    edges = {name: entry["laws"]["max_usable_lr"] for name, entry in stored("forecast.json")["placements"].items()}
    assert cells_after("The target, from the ladder")[1:-1] == accuracy_cells(edges, "runs.csv")
    candidates = stored("advice.json")["candidates"]
    edges = {each["placement"]: each["edge"] for each in candidates if not each["warmup_steps"]}
    assert cells_after("The same, from the runs of `advise`")[1:-1] == accuracy_cells(edges, "advice_runs.csv")


def test_the_advice_against_the_grid():
    grid = [row for row in rows_in("target.csv") if row["seed"] == "0" and 0.001 <= float(row["lr"]) <= 0.016]
    assert len(grid) == 20
    best = min(grid, key=lambda row: float(row["loss"]))
    minutes = sum(float(row["train_s"]) for row in grid) / 2 / 60
    assert cells_after("The grid's best") == [*cells_of_run(best), "100%", f"{minutes:.0f}"]

    advice = stored("advice.json")
    (advised,) = rows_in("advised.csv")
    assert cells_of_run(advised)[:3] == [f"`{advice['placement']}`", str(advice["lr"]), str(advice["warmup_steps"])]
    share = flops_of(rows_in("advice_runs.csv")) / flops_of(grid)
    assert cells_after("The advice") == [*cells_of_run(advised), f"{share:.0%}", f"{advice['spent_s'] / 60:.0f}"]
