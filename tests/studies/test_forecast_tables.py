"""`normlab forecast` on tables with a planted law."""

import csv
import math

import pytest

from normlab.cli import main
from normlab.configs.loading import load_config
from normlab.configs.study import load_study
from normlab.studies.comparisons import grouped
from normlab.studies.ladder_tables import rungs_of_tables
from tests.studies.planted import (
    BIGRAM,
    SHAPES,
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


@pytest.fixture
def table(tmp_path):
    return tmp_path / "results.csv"


def test_each_axis_of_the_law_is_found(table):
    write_table(table, rows(batches=(16, 32), warmups=(0, 100, 400), seeds=[0]))
    size = TARGET | {"batch_size": 64, "warmup_steps": 200}
    rate = 0.8 * edge(**size)
    pre = forecast(table, lr=rate, **size)["placements"]["pre"]
    assert pre["max_usable_lr"] == pytest.approx(edge(**size), rel=0.05) and pre["high"] < 2 * pre["low"]
    exponents = [pre["laws"]["max_usable_lr"][f"{axis}_exponent"] for axis in ("depth", "width", "tokens", "batch")]
    assert exponents == pytest.approx([-0.5, -0.7, 0.1, 0.3], abs=0.03)
    assert pre["laws"]["best_lr"]["value"] == pytest.approx(edge(**size) / 4, rel=0.2)
    assert pre["laws"]["best_loss"]["value"] == pytest.approx(best_loss(**size), rel=0.005)
    by_warmup = {each["warmup_steps"]: each["edge"] for each in pre["by_warmup"]}
    assert by_warmup == pytest.approx({w: edge(**size | {"warmup_steps": w}) for w in (0, 100, 200, 400)}, rel=0.05)

    least = pre["least_warmup_steps"]
    assert rate < edge(**size | {"warmup_steps": least}) < 1.5 * rate


@pytest.mark.parametrize(
    ("ladder", "target", "doubt"),
    [
        ({}, {}, None),
        ({"bigram_loss": 2.0}, {}, "do not beat a bigram"),
        ({"bigram_loss": ""}, {}, "not known to beat"),
        ({"per_param": (1, 2)}, {}, "tokens a parameter"),
        ({}, {"n_layer": 64}, "times the small runs' depth"),
        ({}, {"batch_size": 512}, "batch of 512"),
        ({"seeds": [0]}, {}, "one seed"),
        ({"model.qk_norm": "head"}, {}, "differs from the small runs in model.qk_norm"),
    ],
)
def test_safe_needs_evidence(table, ladder, target, doubt):
    write_table(table, rows(**ladder))
    pre = forecast(table, lr=5e-4, **target)["placements"]["pre"]
    assert pre["safety"] == ("untested" if doubt else "safe")
    assert doubt in " ".join(pre["doubts"]) if doubt else not pre["doubts"]


def test_a_second_seed_at_the_best_rate_alone_does_not_move_the_edge(table):
    first = list(rows(seeds=[0]))
    before = forecast(write_table(table, first), lr=5e-4)["placements"]["pre"]
    cells = grouped(first, lambda row: (row["n_layer"], row["d_model"], row["tokens"]))
    second = [min(cell, key=lambda row: row["loss"]) | {"seed": 1} for cell in cells]
    after = forecast(write_table(table, first + second), lr=5e-4)["placements"]["pre"]
    assert [rung["edge"] for rung in after["rungs"]] == pytest.approx([rung["edge"] for rung in before["rungs"]])
    assert after["safety"] == "untested" and "one seed" in " ".join(after["doubts"])


def test_rungs_too_short_for_anything_to_learn_are_left_out(table):
    misleading = rows(per_param=[0.1], bigram_loss=2.0, noise=lambda: 4)
    pre = forecast(write_table(table, [*rows(), *misleading]))["placements"]["pre"]
    assert pre["rungs_left_out"] == 5 and pre["max_usable_lr"] == pytest.approx(edge(**TARGET), rel=0.05)


def test_the_ranking_says_what_is_too_close_to_call(table, capsys):
    arms = {"pre": 1.001, "peri": 1, "post": 1.05}
    write_table(table, (row for name, slower in arms.items() for row in rows(placement=name, slower=slower, seeds=[0])))
    result = forecast(table)
    assert (result["ranking"]["order"], result["ranking"]["too_close"]) == (["peri", "pre", "post"], ["pre"])
    losses = {
        name: entry["laws"]["best_loss"]["value"] / best_loss(**TARGET) for name, entry in result["placements"].items()
    }
    assert losses == pytest.approx(arms, rel=0.005)
    assert "too close to call among peri, pre." in capsys.readouterr().out


def test_a_refusal_gives_every_reason_and_a_ladder_that_is_not_refused(table, capsys):
    write_table(table, rows(shapes=[(2, 32), (4, 32)], warmups=[50], **{"model.init": "xavier"}))
    result = forecast(table)
    for words in ("model.init=xavier", "warmup_steps=50", "three model sizes", "model.d_model of 32 alone"):
        assert words in result["placements"]["pre"]["reason"]
    shown = capsys.readouterr().out + (table.parent / "out/forecast.svg").read_text()
    assert not any(words in shown for words in ("launch", "holdout", "Bars"))

    cells = load_study(table.parent / "out/ladder.yaml", ["grid.optim.lr=[1e-3,2e-3]"]).cells
    shapes = {(cell.config.model.n_layer, cell.config.model.d_model) for cell in cells}
    assert forecast(write_table(table, rows(shapes)))["placements"]["pre"]["kind"] == "estimate"
    assert not (table.parent / "out/ladder.yaml").exists()


def test_the_outcome_scores_the_forecast_and_does_not_move_it(table):
    write_table(table, rows())
    tokens = 12 * 12 * 224**2 * 10
    trained = write_table(table.with_name("trained.csv"), rows([(12, 224)], per_param=[10], noise=lambda: 2))
    before = forecast(table, tokens=tokens)["placements"]["pre"]
    after = forecast(table, "--outcome", trained, tokens=tokens)["placements"]["pre"]
    assert after["max_usable_lr"] == before["max_usable_lr"]
    assert after["outcome"]["edge_ratio"] == pytest.approx(0.5, rel=0.05)
    *_, last = csv.DictReader((table.parent / "out/rungs.csv").read_text().splitlines())
    assert (last["tokens"], last["bigram_loss"]) == (str(tokens), "5.5")


def figures(table):
    warnings = []
    rungs = rungs_of_tables([table], load_config(write_target(table.parent)), warnings)
    return [(rung.tokens, rung.seeds, round(rung.edge, 5), round(rung.best_loss, 5)) for rung in rungs], warnings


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
    optional = ("batch_size", "warmup_steps", "seed", "unigram_loss", "bigram_loss")
    found, warnings = figures(write_table(table, rows(**FEW), leave_out=optional))
    for (tokens, seeds, limit, best), (same_tokens, same_seeds, by_gain, same_loss) in zip(
        found, expected, strict=True
    ):
        assert (tokens, seeds, best) == (same_tokens, same_seeds, same_loss)
        # The planted loss rises as the square of the log of the learning rate, from a quarter of the limit by gain.
        assert limit == pytest.approx(by_gain / 4 * 4 ** math.sqrt(best / (UNIGRAM - best)), rel=0.05)
    assert "within 10% of the best" in warnings[0]


def test_a_column_that_is_not_read_hides_no_failure(table):
    lower = list(rows(**FEW, noise=lambda: 1 / 2**0.5, wd=0))
    expected, _ = figures(write_table(table, lower))
    found, warnings = figures(write_table(table, [*rows(**FEW, wd=0.1), *lower]))
    assert "differ only in wd" in warnings[0]
    assert [each[2] for each in found] == pytest.approx([each[2] for each in expected], rel=0.1)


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
    target = load_config("findings_target", ["model.init=xavier", "model.qk_norm=head"])
    rungs = rungs_of_tables([ROOT / "experiments/findings/runs.csv"], target, [])
    assert {(rung.config.model.init, rung.config.model.qk_norm, rung.config.model.mlp) for rung in rungs} == {
        ("gpt2", "none", "gelu")
    }


@pytest.mark.parametrize(("column", "meant"), [("warmup", "warmup_steps"), ("qk_norm", "model.qk_norm")])
def test_a_column_that_nearly_names_a_setting_is_refused(table, capsys, column, meant):
    write_table(table, rows(**FEW, **{column: 100}), leave_out=["warmup_steps"])
    assert main(["forecast", str(table), f"--config={write_target(table.parent)}", f"--out={table.parent}/out"]) == 2
    assert f"Did you mean {meant}?" in capsys.readouterr().err


def test_an_assumed_warmup_is_never_safe(table):
    pre = forecast(write_table(table, rows(), leave_out=["warmup_steps"]), lr=5e-4)["placements"]["pre"]
    assert pre["safety"] == "untested" and "warmup" in " ".join(pre["doubts"])


def test_each_value_of_a_further_setting_is_named(table):
    write_table(table, [row for value in ("none", "head") for row in rows(**FEW, **{"model.qk_norm": value})])
    warnings = " ".join(forecast(table)["warnings"])
    assert "from the runs with model.qk_norm=none" in warnings and "model.qk_norm=head" in warnings
    written = csv.DictReader((table.parent / "out/rungs.csv").read_text().splitlines())
    assert sorted(row["model.qk_norm"] for row in written) == 3 * ["head"] + 3 * ["none"]


LOSSES_ALONE = ("unigram_loss", "bigram_loss")


def test_a_table_of_losses_alone_does_not_hang_on_the_vocabulary(table):
    write_table(table, rows(), leave_out=LOSSES_ALONE)
    small, large = (forecast(table, f"data.vocab_size={size}")["placements"]["pre"] for size in (300, 200_000))
    assert small["kind"] == "estimate" and small["max_usable_lr"] == large["max_usable_lr"]


def test_a_configuration_whose_one_run_collapsed_has_failed(table):
    collapsed = {"n_layer": 12, "d_model": 192, "tokens": 1e8, "batch_size": 32, "warmup_steps": 0, "seed": 0}
    write_table(table, [*rows(), collapsed | {"lr": 1e-3, "loss": 5.0}], leave_out=LOSSES_ALONE)
    pre = forecast(table)["placements"]["pre"]
    assert (pre["kind"], pre["high"], pre["launch_lr"]) == ("bound", 1e-3, None)


def test_a_failure_with_less_warmup_does_not_bound_a_target_with_more(table):
    def failed_at_the_top(row):
        is_top = (row["n_layer"], row["d_model"], row["warmup_steps"]) == (8, 192, 100)
        return row | {"loss": UNIGRAM} if is_top else row

    write_table(table, map(failed_at_the_top, rows(warmups=(100, 1000))))
    assert forecast(table, warmup_steps=100)["placements"]["pre"]["kind"] == "bound"
    assert forecast(table, warmup_steps=300)["placements"]["pre"]["kind"] == "estimate"


def test_without_any_failure_the_best_learning_rate_and_the_loss_are_still_forecast(table):
    passing = [row for row in rows() if row["lr"] < 0.8 * edge(row["n_layer"], row["d_model"], row["tokens"])]
    pre = forecast(write_table(table, passing))["placements"]["pre"]
    assert pre["kind"] == "bound" and pre["launch_lr"] == pytest.approx(edge(**TARGET) / 4, rel=0.2)
    assert pre["laws"]["best_loss"]["value"] == pytest.approx(best_loss(**TARGET), rel=0.01)
    assert load_config(table.parent / "out" / pre["launch_config"]).optim.lr == pre["launch_lr"]


def test_a_wide_interval_does_not_push_the_launch_far_below_a_sure_best_learning_rate(table):
    def cut_at_random(row):
        """The best learning rate stays, and the limit lies from 1 to 5 times as high."""
        limit = edge(row["n_layer"], row["d_model"], row["tokens"])
        stretch = (1, 5, 1, 4, 1)[SHAPES.index((row["n_layer"], row["d_model"]))]
        return row | {"lr": row["lr"] * stretch} if row["lr"] > 0.45 * limit and stretch > 1 else row

    pre = forecast(write_table(table, map(cut_at_random, rows(per_param=[10]))))["placements"]["pre"]
    assert pre["low"] < 0.7 * pre["launch_lr"]
    assert loss(pre["launch_lr"], edge(**TARGET), 3.0) < 1.01 * 3.0


def test_a_loss_with_a_floor_is_not_forecast_too_low(table):
    def with_floor(size):
        return 2 + 3 * (params(size["n_layer"], size["d_model"]) / 1e5) ** -0.35

    def moved(cell):
        lowest = min(row["loss"] for row in cell)
        return [row | {"loss": row["loss"] - lowest + with_floor(row)} for row in cell]

    ladder = [row for shape in SHAPES for row in moved(list(rows([shape], per_param=[10])))]
    size = {"n_layer": 24, "d_model": 512, "tokens": 10 * params(24, 512)}
    pre = forecast(write_table(table, ladder), **size)["placements"]["pre"]
    assert pre["laws"]["best_loss"]["value"] == pytest.approx(with_floor(size), rel=0.03)


def falling_with_depth():
    """Post-LN's cliff comes down to the learning rates that are too low to learn."""
    for n_layer, cliff in ((2, 0.016), (4, 0.008), (8, 0.002)):
        cell = {"placement": "post", "n_layer": n_layer, "d_model": 64, "tokens": 1e7, "warmup_steps": 0}
        for lr in (0.0005 * 2**power for power in range(7)):
            learns = 0.0005 < lr <= cliff
            yield cell | {"lr": lr, "loss": 3.5 + 0.02 * math.log(cliff / lr) if learns else UNIGRAM}


def test_another_placement_makes_no_forecast_surer_and_none_may_work(table):
    size = {"n_layer": 32, "d_model": 64, "tokens": 1e7}
    post = [row | {"unigram_loss": UNIGRAM, "bigram_loss": BIGRAM} for row in falling_with_depth()]
    alone = forecast(write_table(table, post), **size)["placements"]["post"]
    beside = forecast(write_table(table, [*post, *rows([(2, 64), (4, 64), (8, 64)], placement="pre")]), **size)
    assert beside["placements"]["post"] == alone and alone["launch_lr"] is None
    assert "no learning rate is forecast to work" in alone["reason"] and alone["safety"] == "unsafe"
    assert beside["ranking"] is None and beside["recommendation"]["placement"] == "pre"


def test_a_refusal_names_the_extra_column_and_no_init_is_assumed(table, capsys):
    failing = [row | {"loss": UNIGRAM} if row["n_layer"] < 8 else row for row in rows(method="b", seeds=[0])]
    pre = forecast(write_table(table, [*rows(method="a", seeds=[0]), *failing]))["placements"]["pre"]
    assert pre["kind"] == "declined" and "method" in pre["reason"]
    assert "gpt2" not in capsys.readouterr().out + (table.parent / "out/rungs.csv").read_text()


def test_two_proxies_forecast_the_model_that_they_stand_for(table):
    wide = list(rows([(12, 224)], per_param=[1e8 / params(12, 224)]))
    proxies = [row | {"d_model": width, "model.proxy_width": 224} for width in (56, 112) for row in wide]
    result = forecast(write_table(table, [*proxies, *rows([(12, 56), (12, 112), (12, 168)])]))
    pre = result["placements"]["pre"]
    assert pre["max_usable_lr"] == pytest.approx(edge(**TARGET), rel=0.05) and len(pre["rungs"]) == 2
    assert pre["safety"] == "untested" and not result["recommendation"]["is_guess"]
    other = forecast(write_table(table, proxies), d_model=448)["placements"]["pre"]
    assert other["kind"] == "declined" and "proxy_width" in other["reason"]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({}, []),
        ({"model.n_head": 14}, ["the largest proxy's head size is 8, and the planned run's 56"]),
        ({"model.d_ff": 112}, ["the largest proxy's MLP ratio is 1, and the planned run's 4"]),
    ],
)
def test_a_proxy_of_other_proportions_is_doubted(table, columns, expected):
    wide = list(rows([(12, 224)], per_param=[1e8 / params(12, 224)]))
    proxies = [row | {"d_model": width, "model.proxy_width": 224} | columns for width in (56, 112) for row in wide]
    doubts = forecast(write_table(table, proxies))["placements"]["pre"]["doubts"]
    assert [doubt for doubt in doubts if "largest proxy" in doubt] == expected


def test_a_sweeps_table_without_a_count_of_heads_has_the_default_count(table):
    write_table(table, rows([(4, 128)], per_param=[10], seeds=[0], run_key="abc"))
    (rung,) = rungs_of_tables([table], load_config("gpt_124m"), [])
    assert rung.config.model.n_head == 4


def test_a_sweeps_table_without_its_verdicts_is_judged_by_its_losses(table):
    def rung_of(**columns):
        write_table(table, rows([(4, 128)], per_param=[10], seeds=[0], **columns))
        return rungs_of_tables([table], load_config("gpt_124m"), [])[0]

    assert rung_of(run_key="abc").edge == pytest.approx(edge(n_layer=4, d_model=128, tokens=10 * params(4, 128)), 0.05)
    assert rung_of(run_key="abc", verdict="no verdict").edge is None
