"""The findings on proxies and their real model say what that study's tables say."""

import csv
import json

import pytest

from normlab.configs.loading import load_config
from normlab.configs.study import load_study
from normlab.studies.forecast import forecast_each
from normlab.studies.ladder_tables import rungs_of_tables
from normlab.studies.results import FULL_NAMES
from normlab.studies.results_table import run_key
from tests.support import ROOT

FOLDER = ROOT / "experiments/proxy_forecast"
TARGET = load_config(FOLDER / "target.yaml")
CORPUS_SHA256 = "b276f005d69b55904c1bc5647e2ad3980e66548d99d2019e7d81febc6931dbbe"
FINDINGS = (ROOT / "docs/results/findings.md").read_text().splitlines()


def rungs_in(name):
    return rungs_of_tables([FOLDER / f"{name}.csv"], TARGET, [])


def recorded(ladder):
    return json.loads((FOLDER / f"forecast_from_{ladder}.json").read_text())["placements"]


@pytest.fixture(scope="module")
def real():
    return {rung.config.model.placement: rung for rung in rungs_in("outcome")}


@pytest.mark.parametrize(
    ("law", "measure", "spec"),
    [("max_usable_lr", "edge", ".2g"), ("best_lr", "best_lr", ".2g"), ("best_loss", "best_loss", ".3f")],
)
def test_the_table_of_findings(real, law, measure, spec):
    order = ["peri", "post", "pre", "sandwich"]
    assert any(line.endswith(f"| {' | '.join(FULL_NAMES[name] for name in order)} |") for line in FINDINGS)
    lines = [[getattr(real[name], measure) for name in order]]
    lines += [[recorded(ladder)[name]["laws"][law]["value"] for name in order] for ladder in ("proxies", "narrow")]
    for values in lines:
        assert any(line.endswith(f"| {' | '.join(format(value, spec) for value in values)} |") for line in FINDINGS)


def test_each_real_limit_lies_within_one_step_of_the_grid(real):
    for rung in real.values():
        assert rung.seeds == 2 and rung.beats_bigram and rung.best_is_inside
        assert rung.failing_lr < 1.45 * rung.max_usable_lr


def test_two_proxies_give_an_interval_that_holds_the_real_limit_and_no_loss(real):
    forecasts, _, ranking = forecast_each(rungs_in("proxies"), TARGET)
    assert ranking.order == sorted(real, key=lambda name: real[name].best_loss)
    for name, forecast in forecasts.items():
        assert forecast.low < real[name].edge < forecast.high == forecast.laws["max_usable_lr"].high
        assert forecast.launch_lr == recorded("proxies")[name]["launch_lr"]  # a higher top makes no launch bolder
        assert forecast.laws["best_loss"] is None


def test_a_largest_size_without_a_rate_below_its_best_does_not_make_caution_free(real):
    rungs = rungs_in("proxies") + rungs_in("wider")
    largest = max((rung for rung in rungs if rung.config.model.placement == "post"), key=lambda rung: rung.params)
    assert largest.best_lr == largest.lowest_lr
    assert forecast_each(rungs, TARGET)[0]["post"].launch_lr > real["post"].best_lr / 4


@pytest.mark.parametrize("name", ["outcome", "wider", "advised"])
def test_each_row_is_a_run_of_its_study(name):
    keys = {run_key(cell.config, CORPUS_SHA256) for cell in load_study(FOLDER / f"{name}.yaml").cells}
    rows = csv.DictReader((FOLDER / f"{name}.csv").read_text().splitlines())
    assert {row["run_key"] for row in rows} <= keys
