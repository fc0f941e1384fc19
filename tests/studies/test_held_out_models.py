"""The findings on the held-out models say what that study's tables say."""

import json
from collections import Counter

import pytest

from experiments.held_out.score import FOLDER, MODELS, limits_of, limits_table, scores
from normlab.analysis.curves import lr_curves
from normlab.analysis.table import read_runs
from normlab.cli import main
from tests.support import ROOT

FINDINGS = (ROOT / "docs/results/findings.md").read_text()


@pytest.fixture(scope="module")
def limits():
    return [each for model in MODELS for each in limits_of(model)]


def test_the_table_of_limits(limits):
    assert all(each.curve.beats_bigram and len(each.curve.best_runs) == 2 for each in limits)
    lines = [f"| `{model}` | {' | '.join(cells)} |" for model, *cells in limits_table(limits).rows]
    assert lines and "\n".join(lines) in FINDINGS
    assert next(scores(limits)).removeprefix("max_usable_lr") in FINDINGS


def test_the_table_of_the_error_under_muon():
    tables = [FOLDER / f"muon_{name}.csv" for name in ("real", "proxy", "causes")]
    curves = [curve for table in tables for curve in lr_curves(read_runs([table]).rows)[0]]
    limits = {}
    for curve in curves:
        settings = curve.example.settings
        if curve.example.placement == "pre":
            is_root = settings["optim.name"] == "muon" and settings.get("optim.muon_lr_scale", 1) == 1
            limits[settings["optim.name"], settings["model.d_model"], is_root] = curve.interpolated_max_usable_lr
    real = {"muon": limits.pop(("muon", 192, True)), "adamw": limits.pop(("adamw", 192, False))}
    assert len(limits) == 5
    for (optimizer, width, is_root), limit in limits.items():
        cells = [width, 192 // width, "√m" if is_root else "m", f"{limit:.2g}", f"{limit / real[optimizer]:.2g}"]
        assert f"| {' | '.join(map(str, cells))} |" in FINDINGS


@pytest.mark.parametrize(("model", "excess"), [("warm", 1), ("muon", 6**0.5)])
def test_the_interval_from_a_proxy_holds_the_real_limit(limits, tmp_path, model, excess):
    table, config = FOLDER / f"{model}_proxy.csv", FOLDER / f"{model}.yaml"
    main(["forecast", str(table), "--config", str(config), "--out", str(tmp_path)])
    forecasts = json.loads((tmp_path / "forecast.json").read_text())["placements"]
    for curve in (each.curve for each in limits if each.model == model):
        own = forecasts[curve.example.placement]
        assert own["low"] < curve.interpolated_max_usable_lr < own["high"]
        assert own["max_usable_lr"] / own["low"] == pytest.approx(2.2 * excess, rel=0.01)


def outcome_at(curve, lr):
    if curve.fails_at(lr):
        return "Failed"
    is_usable = all(map(curve.is_usable, curve.runs[lr].values()))
    return "Ended within 2% of their placement's best loss" if is_usable else "Ended 2% to 25% above it"


def test_the_table_of_stress_verdicts(limits):
    tried = [(each.curve, start) for each in limits for start in each.tried]
    counts = Counter((outcome_at(curve, start.lr), start.verdict) for curve, start in tried)
    assert len({outcome for outcome, _ in counts}) == 3
    for outcome, _ in counts:
        cells = [str(counts[outcome, verdict]) for verdict in ("passed", "degraded", "failed", "undecided")]
        assert f"| {outcome} | {' | '.join(cells)} |" in FINDINGS
    assert not any(start.alone == "passed" and curve.fails_at(start.lr) for curve, start in tried)
