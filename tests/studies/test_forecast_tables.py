"""Tests of `normlab forecast` on CSV files whose losses follow a known law."""

import csv
import math

import pytest

from normlab.analysis.curves import lr_curves
from normlab.analysis.recommend import placement_forecasts, recommend
from normlab.analysis.rows import grouped
from normlab.analysis.table import read_runs
from normlab.cli import main
from normlab.config.loading import load_config
from normlab.report.sentences import sentences
from tests.studies.planted import (
    BIGRAM,
    TARGET,
    UNIGRAM,
    best_loss,
    edge,
    forecast,
    loss,
    params,
    rows,
    write_table,
    write_target,
)
from tests.support import ROOT

FEW = {"shapes": [(2, 64), (4, 64), (4, 128)], "per_param": [10], "seeds": [0]}
LOSSES_ALONE = ("unigram_loss", "bigram_loss")


@pytest.fixture
def table(tmp_path):
    return tmp_path / "results.csv"


def advice(table, *overrides, **changes):
    planned = load_config(write_target(table.parent, **changes), overrides)
    return recommend(read_runs([table], planned).rows, planned)


def pre(table, *overrides, **changes):
    return placement_forecasts(advice(table, *overrides, **changes))["pre"]


def codes(own):
    return [caveat.code for caveat in own.caveats]


def test_the_planted_learning_rates_and_loss_are_found(table):
    write_table(table, rows(batches=(16, 32), warmups=(0, 100, 400), seeds=[0]))
    size = TARGET | {"warmup_steps": 100}
    own = forecast(table, lr=0.4 * edge(**size), **size)["placements"]["pre"]
    assert own["max_usable_lr"] == pytest.approx(edge(**size), rel=0.05) and own["low"] < edge(**size) < own["high"]
    assert own["best_lr"] == pytest.approx(edge(**size) / 4, rel=0.05) and 0.9 < own["launch_lr"] / own["best_lr"] <= 1
    assert 3 * edge(**size) < own["first_failing_lr"] < 3 * 2**0.5 * edge(**size)
    assert own["best_loss"] == pytest.approx(best_loss(**size), rel=0.005)
    by_warmup = {each["warmup_steps"]: each["edge"] for each in own["by_warmup"]}
    assert by_warmup == pytest.approx({w: edge(**size | {"warmup_steps": w}) for w in (0, 100, 400)}, rel=0.05)
    assert (own["least_warmup_steps"], own["rests_on"]) == (100, "smaller_models")
    assert load_config(table.parent / "out" / own["launch_config"]).optim.lr == own["launch_lr"]


@pytest.mark.parametrize(
    ("ladder", "target", "doubt"),
    [
        ({}, {}, None),
        ({"bigram_loss": 2.0}, {}, "behind_bigram"),
        ({"bigram_loss": ""}, {}, "no_bigram_loss"),
        ({}, {"tokens": 1e11}, "beyond_tested"),
        ({}, {"n_layer": 64, "d_model": 1024}, "beyond_tested"),
        ({}, {"batch_size": 512}, "other_settings"),
        ({"seeds": [0]}, {}, "one_seed"),
        ({"model.qk_norm": "head"}, {}, "other_settings"),
        ({"shapes": [(8, 192)]}, {}, "one_size"),
    ],
)
def test_each_gap_in_the_evidence_is_named(table, ladder, target, doubt):
    own = pre(write_table(table, rows(**ladder)), **target)
    assert codes(own) == ([doubt] if doubt else [])
    assert own.rests_on == ("too_few_runs" if doubt in ("behind_bigram", "one_size") else "smaller_models")


def test_a_second_seed_at_the_best_learning_rate_alone_does_not_move_the_limit(table):
    first = list(rows(seeds=[0]))
    before = pre(write_table(table, first))
    cells = grouped(first, lambda row: (row["n_layer"], row["d_model"], row["tokens"]))
    second = [min(cell, key=lambda row: row["loss"]) | {"seed": 1} for cell in cells]
    assert pre(write_table(table, first + second)).max_usable_lr == pytest.approx(before.max_usable_lr)


def test_sizes_too_short_for_anything_to_learn_are_left_out(table):
    misleading = list(rows(shapes=[(2, 64), (4, 64)], per_param=[5], bigram_loss=2.0, noise=lambda: 4))
    result = advice(write_table(table, [*rows(), *misleading]))
    assert len(result.evidence.left_out["behind_bigram"]) == len(misleading)
    assert result.chosen.forecast.best_lr == pytest.approx(edge(**TARGET) / 4, rel=0.05)


def test_the_ranking_says_what_is_too_close_to_call(table):
    def with_noise(row):
        return row | {"loss": row["loss"] * (1 + 0.004 * (row["placement"] == "pre") * (-1) ** row["seed"])}

    slower = {"pre": 1.001, "peri": 1, "post": 1.05}
    result = forecast(
        write_table(table, (with_noise(row) for name in slower for row in rows(placement=name, slower=slower[name])))
    )
    assert result["ranking"] == {"order": ["peri", "pre", "post"], "too_close": ["pre"]}
    losses = {name: entry["best_loss"] / best_loss(**TARGET) for name, entry in result["placements"].items()}
    assert losses == pytest.approx(slower, rel=0.005) and not result["recommendation"]["is_winner"]


def test_a_placement_that_never_fails_is_not_passed_over(table):
    sandwich = [row for row in rows(placement="sandwich", slower=0.98) if row["loss"] < UNIGRAM]
    result = advice(write_table(table, [*rows(), *sandwich]))
    assert (result.config.model.placement, result.has_winner, result.chosen.forecast.first_failing_lr) == (
        "sandwich",
        True,
        None,
    )


@pytest.mark.parametrize(("slower", "advised"), [(1.002, "peri"), (1.02, "post")])
def test_of_two_that_tie_the_one_at_a_cliff_is_not_advised(table, slower, advised):
    post = [row | {"loss": UNIGRAM} if row["lr"] > 0.4 * edge(**row) else row for row in rows(placement="post")]
    peri = [
        *rows(placement="peri", seeds=[0], slower=slower),
        *rows(placement="peri", seeds=[1], slower=slower - 0.003),
    ]
    result = advice(write_table(table, [*post, *peri]))
    assert result.config.model.placement == advised
    assert (result.is_chosen_for_safety, result.has_winner) == (advised == "peri", advised == "post")


def test_a_table_that_varies_one_setting_at_a_time_gets_an_answer(table):
    swept = [
        row
        for depth, batch in ((2, 8), (4, 16), (8, 32))
        for row in rows([(depth, 192)], [20], [batch], [10 * depth], [0])
    ]
    best = [min(cell, key=lambda row: row["loss"]) for cell in grouped(swept, lambda row: row["n_layer"])]
    sideways = [
        row | change | {"loss": row["loss"] + 0.01}
        for row in best[1:]
        for change in ({"batch_size": 64}, {"warmup_steps": 300})
    ]
    result = advice(write_table(table, swept + sideways), warmup_steps=200)
    assert result.config.schedule.warmup_steps == 200 and result.rests_on == "smaller_models"
    assert loss(result.config.optim.lr, edge(**TARGET) * 3**0.5, 1) < 1.005


@pytest.mark.parametrize(
    ("ladder", "code"), [({"model.init": "xavier"}, "other_question"), ({"warmups": [50]}, "only_with_warmup")]
)
def test_runs_about_another_question_get_a_refusal_and_no_launch(table, ladder, code):
    assert codes(pre(write_table(table, rows(**FEW, **ladder)))) == [code]
    own = forecast(table)["placements"]["pre"]
    assert own["reason"] and own["max_usable_lr"] is None and not list(table.parent.glob("out/launch*"))


def test_the_outcome_scores_the_forecast_and_does_not_move_it(table):
    write_table(table, rows())
    tokens = 12 * 12 * 224**2 * 10
    trained = write_table(table.with_name("trained.csv"), rows([(12, 224)], per_param=[10], noise=lambda: 2))
    after = forecast(table, "--outcome", trained, tokens=tokens)["placements"]["pre"]
    assert after["max_usable_lr"] == pre(table, tokens=tokens).max_usable_lr
    assert after["outcome"]["edge_ratio"] == pytest.approx(0.5, rel=0.05)
    *_, last = csv.DictReader((table.parent / "out/rungs.csv").read_text().splitlines())
    assert (last["tokens"], last["bigram_loss"]) == (str(tokens), str(BIGRAM))


def figures(table):
    found = read_runs([table], load_config(write_target(table.parent)))
    curves = sorted(lr_curves(found.rows)[0], key=lambda curve: curve.size)
    limits = [
        (c.size.tokens, round(c.interpolated_max_usable_lr, 5), c.first_failing_lr, round(c.best_loss, 5))
        for c in curves
    ]
    return limits, codes(found)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: "\ufeffMy sweep\r\n\r\n" + text.replace(",", "\t").replace("\n", "\r\n") + "\t\t\r\n",
        lambda text: text.replace("n_layer,d_model", "N Layer, D_Model").replace("983040", '"983,040"'),
        lambda text: text.replace(",7.5,7.5,", ",nan,7.5,") + text,
    ],
    ids=["decimal commas", "title and tabs", "typed by hand", "NaN, and pasted twice"],
)
def test_a_table_reads_the_same_however_it_is_saved(table, save):
    expected, _ = figures(write_table(table, rows(**FEW)))
    table.write_bytes(save(table.read_text()).encode())
    assert figures(table)[0] == expected


def test_five_columns_are_enough(table):
    expected, _ = figures(write_table(table, rows(**FEW)))
    optional = ("batch_size", "warmup_steps", "seed", *LOSSES_ALONE)
    assert figures(write_table(table, rows(**FEW), leave_out=optional)) == (expected, ["assumed_warmup"])


def test_a_column_that_is_not_read_hides_no_failure(table):
    lower = list(rows(**FEW, noise=lambda: 1 / 2**0.5, wd=0))
    expected, _ = figures(write_table(table, lower))
    found, caveats = figures(write_table(table, [*rows(**FEW, wd=0.1), *lower]))
    assert caveats == ["ignored_columns"] and [each[2] for each in found] == [each[2] for each in expected]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no column n_layer"),
        ("n_layer,d_model,lr,loss\n", "has no column tokens"),
        ("n_layer,d_model,tokens,lr,loss\n", "no rows"),
        ("n_layer,d_model,tokens,lr,loss\n2,32,1e6,fast,3\n", "line 2: lr is 'fast'"),
        ("n_layer,d_model,tokens,lr,loss\n2.5,32,1e6,0.1,3\n", "line 2: n_layer is '2.5'"),
        ("n_layer,d_model,tokens,lr,loss\n2,32,1e6,0.1,-3\n", "line 2: loss is '-3'"),
        ("n_layer,d_model,tokens,lr,loss\n2,32,1e6,0,1,3\n", "6 cells under a header of 5"),
        ("n_layer,d_model,tokens,lr,loss\n2,1e12,1e6,0.1,3\n", "line 2: model.d_model"),
        ("n_layer,d_model,tokens,lr,loss,placement\n2,32,1e6,0.1,3,prei\n", "no placement 'prei'"),
    ],
)
def test_a_bad_table_is_refused_by_its_line(table, capsys, text, words):
    table.write_text(text)
    assert main(["forecast", str(table), "--config=pre_rmsnorm", f"--out={table.parent / 'out'}"]) == 2
    assert words in capsys.readouterr().err and not (table.parent / "out").exists()


def test_a_sweeps_own_table_keeps_its_settings():
    planned = load_config("gpt_124m", ["model.init=xavier", "model.qk_norm=head"])
    found = read_runs([ROOT / "experiments/findings/runs.csv"], planned).rows
    keys = "model.init", "model.qk_norm", "model.mlp", "model.tie_embeddings"
    assert {tuple(row.values_of(keys).values()) for row in found} == {("gpt2", "none", "gelu", False)}


@pytest.mark.parametrize(("column", "meant"), [("warmup", "warmup_steps"), ("qk_norm", "model.qk_norm")])
def test_a_column_that_nearly_names_a_setting_is_refused(table, capsys, column, meant):
    write_table(table, rows(**FEW, **{column: 100}), leave_out=["warmup_steps"])
    assert main(["forecast", str(table), f"--config={write_target(table.parent)}", f"--out={table.parent}/out"]) == 2
    assert f"Did you mean {meant}?" in capsys.readouterr().err


def test_capitals_in_a_settings_value_change_nothing(table):
    written = {"optim.name": "AdamW", "model.norm": "RMSNorm", "model.init": "GPT2", "model.qk_norm": "None"}
    clean = forecast(write_table(table, rows(**FEW, **{key: value.lower() for key, value in written.items()})))
    assert clean["placements"]["pre"]["launch_lr"] and forecast(write_table(table, rows(**FEW, **written))) == clean


def test_each_value_of_a_further_setting_is_weighed(table):
    slower = {"none": 1.03, "head": 1}
    result = forecast(
        write_table(table, [row for key in slower for row in rows(**FEW, slower=slower[key], **{"model.qk_norm": key})])
    )
    assert result["placements"]["pre"]["settings"]["model.qk_norm"] == "none"
    assert result["recommendation"]["settings"]["model.qk_norm"] == "head" and "qk_norm=head" in result["warnings"][0]
    written = csv.DictReader((table.parent / "out/rungs.csv").read_text().splitlines())
    assert sorted(row["model.qk_norm"] for row in written) == 3 * ["head"] + 3 * ["none"]


@pytest.mark.parametrize(("batch_size", "launches"), [(32, False), (8, True)])
def test_a_collapse_of_the_largest_model_stops_the_launch_unless_its_batch_was_smaller(table, batch_size, launches):
    collapsed = {"n_layer": 12, "d_model": 192, "tokens": 1e8, "batch_size": batch_size, "warmup_steps": 0, "seed": 0}
    own = pre(write_table(table, [*rows(), collapsed | {"lr": 1e-3, "loss": 5.0}], leave_out=LOSSES_ALONE))
    assert bool(own.launch_lr) == launches
    assert (
        "failed_at_smaller_batch" in codes(own) if launches else (codes(own), own.high) == (["nothing_learned"], 1e-3)
    )


def test_a_failure_with_less_warmup_does_not_bound_a_run_with_more(table):
    def failed_at_the_top(row):
        is_top = (row["n_layer"], row["d_model"], row["warmup_steps"]) == (8, 192, 100)
        return row | {"loss": UNIGRAM} if is_top else row

    write_table(table, map(failed_at_the_top, rows(warmups=(100, 1000))))
    assert not pre(table, warmup_steps=100).launch_lr and pre(table, warmup_steps=300).launch_lr
    assert advice(table, warmup_steps=100).config.schedule.warmup_steps == 1000


def test_without_any_failure_the_best_learning_rate_and_the_loss_are_still_forecast(table):
    own = pre(write_table(table, [row for row in rows() if row["lr"] < 0.8 * edge(**row)]))
    assert (own.high, own.first_failing_lr) == (None, None) and own.launch_lr == pytest.approx(
        edge(**TARGET) / 4, rel=0.1
    )
    assert own.best_loss == pytest.approx(best_loss(**TARGET), rel=0.01)


def test_runs_of_one_length_give_no_loss_for_another(table):
    write_table(
        table, [row for shape in ((2, 192), (4, 192), (8, 192)) for row in rows([shape], [1e7 / params(*shape)])]
    )
    assert pre(table, tokens=1e7).best_loss and pre(table, tokens=1e9).best_loss is None


def test_a_launch_stays_below_a_cliff_that_comes_down_with_depth(table):
    def post(n_layer):
        cliff = 0.032 / n_layer
        cell = {
            "placement": "post",
            "n_layer": n_layer,
            "d_model": 64,
            "tokens": 1e7,
            "warmup_steps": 0,
            "unigram_loss": UNIGRAM,
        }
        for lr in (0.000125 * 2**power for power in range(10)):
            yield cell | {"lr": lr, "loss": 3.5 + 0.02 * math.log(cliff / lr) if lr <= cliff else UNIGRAM}

    result = advice(
        write_table(table, [row for depth in (2, 4, 8) for row in post(depth)]), n_layer=32, d_model=64, tokens=1e7
    )
    assert 0.25 * 0.001 < result.config.optim.lr <= 0.001 and "shallower_cliff" in codes(result.chosen.forecast)


def proxies(**columns):
    wide = list(rows([(12, 224)], per_param=[1e8 / params(12, 224)]))
    return [row | {"d_model": width, "model.proxy_width": 224} | columns for width in (56, 112) for row in wide]


def test_two_proxies_forecast_the_model_that_they_stand_for(table):
    plain = list(rows([(12, 56), (12, 112), (12, 168)]))
    result = advice(write_table(table, [*proxies(), *plain]))
    own = result.chosen.forecast
    assert own.max_usable_lr == pytest.approx(edge(**TARGET), rel=0.05) and (len(own.curves), own.best_loss) == (
        2,
        None,
    )
    assert own.low < edge(**TARGET) < own.high
    assert own.rests_on == "smaller_models" and len(result.evidence.left_out["other_ground"]) == len(plain)
    assert codes(pre(write_table(table, proxies()), d_model=448)) == ["other_question"]


@pytest.mark.parametrize(("times_longer", "is_doubted"), [(1, False), (4, True)])
def test_proxies_that_are_shorter_than_the_planned_run_are_a_doubt(table, times_longer, is_doubted):
    result = advice(write_table(table, proxies()), tokens=times_longer * TARGET["tokens"])
    own, planned = result.chosen.forecast, result.evidence.planned
    assert ("shorter_proxies" in codes(own)) == is_doubted
    assert any(f"{planned.tokens:,}" in text for text in sentences(own.caveats)) == is_doubted


@pytest.mark.parametrize(
    ("columns", "expected"),
    [({}, []), ({"model.n_head": 14}, [("head size", 8, 56)]), ({"model.d_ff": 112}, [("MLP ratio", 1, 4)])],
)
def test_a_proxy_of_other_proportions_is_doubted(table, columns, expected):
    caveats = pre(write_table(table, proxies(**columns))).caveats
    assert [tuple(each.values.values()) for each in caveats if each.code == "other_proportion"] == expected


def test_a_sweeps_table_without_its_verdicts_is_judged_by_its_losses(table):
    def verdicts(**columns):
        write_table(table, rows([(4, 128)], per_param=[10], seeds=[0], **columns))
        return {row.verdict for row in read_runs([table]).rows}

    assert (verdicts(run_key="abc"), verdicts(run_key="abc", verdict="no verdict")) == ({"stable", "stalled"}, {None})
