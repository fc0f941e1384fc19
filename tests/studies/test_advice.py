"""Tests of `normlab advise`: its plan and choice of runs on losses from a known law, and the command on real runs."""

import json
import math
import re
import shlex
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest

from normlab.analysis import stress
from normlab.analysis.recommend import recommend
from normlab.analysis.table import row_of
from normlab.cli import main
from normlab.config.loading import load_config
from normlab.runs.history import History
from normlab.runs.records import Summary
from normlab.sweep.advice_folder import advice_output, resume_or_begin
from normlab.sweep.advice_plan import design_for
from normlab.sweep.budget import CPU_CORE, Budget, Hardware, find_hardware
from normlab.sweep.runner import RunQueue
from normlab.sweep.spending import Spending
from normlab.sweep.study import written_study
from normlab.training.costs import block_params
from tests.studies import planted
from tests.studies.browser import assert_leads_with_the_loss_by_lr
from tests.support import ROOT, start_ranks, wait_for

CLUSTER = Hardware("", CPU_CORE, vocab_size=512, ranks=1, lanes=1, charge=1, is_cluster=True)
HOUR = 3600
TINY = "--config pre_rmsnorm data.tokenizer=byte data.max_tokens=2e5 model.n_layer=4 model.d_model=32 model.seq_len=16"
TINY += " train.steps=60 train.eval_tokens=512"


def planted_loss(config, slower, cliff=lambda config: 3):
    cell = {"n_layer": config.model.n_layer, "d_model": config.model.d_model, "tokens": config.tokens}
    wide = cell | {"d_model": config.model.proxy_width or config.model.d_model}
    limit = planted.edge(**wide, warmup_steps=config.schedule.warmup_steps)
    best = planted.best_loss(**cell) * slower(config) * (1 if config.schedule.warmup_steps else 1.01)
    return planted.loss(config.optim.lr, limit, best) if config.optim.lr < cliff(config) * limit else planted.UNIGRAM


def climb(planned, out, budget_s, loss_of, placements=None, compared=None, bigram_loss=planted.BIGRAM):
    """Runs the study as far as the budget allows, with `loss_of` in place of training.

    Returns the rows and their cost.
    """
    budget = Budget(budget_s, counts_gpus=True)
    design, progress = resume_or_begin(
        design_for(planned, placements, compared or {}, CLUSTER, budget_s), True, budget, 1, out
    )
    spending = Spending(design, progress, CLUSTER, budget, out, is_slurm=True)
    spending.tick = lambda: None
    queue = RunQueue(written_study(advice_output(out), design.study(CLUSTER), "advise"), out, None, spending.allow)
    rows = {}
    queue.result = lambda config: rows.get(config.out_dir)
    while cells := queue.choose(queue.wanted(), [], None):
        for config in (cell.config for cell in cells):
            loss = loss_of(config)
            verdict = "stable" if loss < planted.UNIGRAM else "stalled"
            summary = Summary(status="finished", steps=1, verdict=verdict, val_loss=loss, bigram_loss=bigram_loss)
            rows[config.out_dir] = row_of(config.out_dir, config, summary, History(None))
            progress.spent_s += CLUSTER.run_seconds(config)
    return list(rows.values()), progress.spent_s


@pytest.fixture
def target(tmp_path, corpus):
    return load_config(
        planted.write_target(tmp_path), ["model.n_head=7", f"data.source={corpus}", "data.tokenizer=byte"]
    )


def test_it_finds_the_best_candidate_and_drops_only_those_that_have_lost(target, tmp_path):
    def slower(config):
        late_starter = 1 - 0.02 * math.log(block_params(config.model) / block_params(target.model)) - 0.04
        return {"peri": 1, "post": 1.06, "sandwich": late_starter}[config.model.placement]

    rows, spent = climb(
        target, tmp_path / "out", 250 * HOUR, lambda config: planted_loss(config, slower), ["peri", "post", "sandwich"]
    )
    assert 0.8 * 250 * HOUR < spent < 250 * HOUR
    result = recommend(rows, target)
    assert [option.candidate.settings["model.placement"] for option in result.dropped] == ["post"]
    assert len({row.size for row in rows if row.placement == "post"}) == 2 < len({row.size for row in rows})
    config = result.config
    assert config.model.placement == "sandwich" and config.schedule.warmup_steps and result.rests_on == "smaller_models"
    assert planted_loss(config, slower) < 1.002 * planted.best_loss(**planted.TARGET) * slower(config)
    limit = planted.edge(**planted.TARGET | {"warmup_steps": config.schedule.warmup_steps})
    assert result.chosen.forecast.max_usable_lr == pytest.approx(limit, rel=0.25)


@pytest.mark.parametrize(
    ("batch_size", "bigram_loss", "is_dropped"), [(32, 6.5, True), (8192, 6.5, False), (32, 1, False)]
)
def test_neither_a_failure_at_a_smaller_batch_nor_runs_behind_the_bigram_table_drop_a_placement(
    tmp_path, corpus, batch_size, bigram_loss, is_dropped
):
    def loss_of(config):
        is_post = config.model.placement == "post"
        return planted_loss(config, lambda _: 1.1 if is_post else 1, cliff=lambda _: 0.2 if is_post else 3)

    changes = ["model.n_head=7", f"data.source={corpus}", "data.tokenizer=byte"]
    planned = load_config(planted.write_target(tmp_path, batch_size=batch_size), changes)
    rows, _ = climb(planned, tmp_path / "out", 12 * HOUR, loss_of, ["pre", "post"], bigram_loss=bigram_loss)
    result = recommend(rows, planned)
    assert len({row.size for row in rows if row.placement == "post"}) >= 2 and bool(result.dropped) == is_dropped
    assert (rows[0].settings["train.batch_size"] == batch_size) == (batch_size == 32)
    assert (result.rests_on == "too_few_runs") == (bigram_loss == 1)


@pytest.mark.parametrize("name", ["gpt_7b", "shakespeare_nanogpt"])
@pytest.mark.parametrize("ranks", [1, 8])
def test_every_size_is_a_smaller_model_that_can_be_launched(name, ranks):
    planned = load_config(name, ["model.n_kv_head=2"])
    examples = design_for(planned, None, {}, Hardware("", CPU_CORE, 512, ranks, 1, 1), 1).examples
    params = [block_params(config.model) for config in [*examples, planned]]
    assert params == sorted(set(params)) and len(examples) > 1
    assert all(config.train.batch_size % ranks == 0 for config in examples)


@pytest.mark.parametrize(
    ("text", "seconds", "counts_gpus"),
    [
        ("30min", 1800, False),
        ("1.5 hours", 5400, False),
        ("90s", 90, False),
        ("200gpuh", 720_000, True),
        ("2 GPU-hours", 7200, True),
    ],
)
def test_budgets(text, seconds, counts_gpus):
    budget = Budget.parse(text)
    assert (budget.seconds, budget.counts_gpus) == (seconds, counts_gpus)
    assert Budget.parse(budget.spell(seconds)) == budget


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--budget 30", "Write a time"),
        ("--budget 0h", "above 0"),
        ("--budget 2gpuh", "no GPU"),
        ("--budget 2h --gpus 8", "add --slurm or --dry-run"),
        ("--budget 2gpuh --dry-run --gpus 2 --ranks 4", "Lower --ranks"),
        ("--budget 2h --deadline 5gpuh", "such as 12h or 5d"),
        ("--budget 2h --compare model.qk_norm=head", "different values"),
        ("--budget 2h --compare model.qk_nrom=none,head", "qk_norm"),
        ("--budget 2h --compare model.qk_norm=none,hed", "hed"),
        ("--budget 2h --compare data.vocab_size=300,400", "share their data"),
        ("--budget 2h --slurm", "Give GPU-hours"),
        ("--budget 2h --placements pre,prei", "cannot be 'prei'"),
        ("--budget 2h train.weights_from=gpt2", "from scratch"),
        ("--budget 2h model.n_layer=1 model.d_model=8", "too small"),
        ("--budget 500ms", "500ms"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, capsys, arguments, words):
    assert main(["advise", "--config=pre_rmsnorm", f"--out={tmp_path / 'out'}", *arguments.split()]) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_dry_run_plans_for_gpus_that_are_not_there(tmp_path, capsys):
    assert main(shlex.split(f"advise --config gpt_1b --budget 200gpuh --dry-run --out {tmp_path / 'out'}")) == 0
    sizes = [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines() if line.startswith("L")]
    assert (
        len(sizes) >= 3
        and {size[6] for size in sizes} == {"512"}
        and 160 < sum(float(size[-1].removesuffix("gpuh")) for size in sizes) < 201
    )
    _, params, tokens, *_, runs, _, cost = (cell.replace(",", "") for cell in sizes[-1])
    matrix_hours = float(runs) * 6 * float(params) * float(tokens) / (0.3 * 989e12) / HOUR
    assert matrix_hours < float(cost.removesuffix("gpuh")) < 2 * matrix_hours
    assert not (tmp_path / "out").exists()


def advise(out, *arguments):
    assert main(["advise", *TINY.split(), f"--out={out}", *arguments]) == 0
    return json.loads((out / "advice.json").read_text()) if (out / "advice.json").exists() else None


def test_no_budget_still_gives_a_guess_and_users_text_stays_text(tmp_path, capsys):
    name = "<b>mine</b>"
    rows = json.dumps({name: {"attention": ["input"], "mlp": ["input"]}})
    advice = advise(
        tmp_path, "--budget=1s", f"model.custom_placements={rows}", f"model.placement={name}", "schedule.warmup_steps=7"
    )
    assert (advice["is_guess"], advice["rests_on"], advice["runs"]) == (True, "too_few_runs", 0)
    assert Budget.parse(advice["settling_budget"]).seconds > 60 and "A guess" in capsys.readouterr().out
    assert load_config(tmp_path / "launch.yaml").schedule.warmup_steps == advice["warmup_steps"] == 7
    page = (tmp_path / "advice.html").read_text()
    assert "&lt;b&gt;mine" in page and "<b>" not in page
    assert main(["advise", *TINY.split(), "model.init=gpt2", f"--out={tmp_path}", "--budget=1s"]) == 2
    assert "another planned run" in capsys.readouterr().err


def test_the_page_names_no_gpu_that_was_only_assumed(tmp_path):
    advise(tmp_path, "--budget=0.0001gpuh", "--slurm")
    page = (tmp_path / "advice.html").read_text()
    assert "on a Slurm cluster" in page and "H100" not in page


@pytest.mark.slow
def test_a_larger_budget_goes_on_from_the_runs_that_are_there(tmp_path):
    first = advise(tmp_path, "--budget=12s", "--placements=pre")
    summaries = {
        path: path.read_bytes() for path in tmp_path.glob("runs/*/summary.json") if b'"finished"' in path.read_bytes()
    }
    second = advise(tmp_path, "--budget=26s", "--placements=pre")
    assert second["runs"] > first["runs"] and second["spent_s"] > first["spent_s"]
    assert summaries == {path: path.read_bytes() for path in summaries}
    launch = load_config(tmp_path / "launch.yaml")
    assert (launch.model.n_layer, launch.model.placement, launch.optim.lr) == (4, "pre", second["lr"])
    assert_leads_with_the_loss_by_lr(tmp_path / "advice.html", mark="Pre-LN")

    assert main(["forecast", str(tmp_path), f"--config={tmp_path}/launch.yaml", f"--out={tmp_path}/forecast"]) == 0
    assert main(["compare", str(tmp_path), f"--out={tmp_path}/report"]) == 0
    for record in ("forecast/forecast.json", "report/report.json"):
        recommended = json.loads((tmp_path / record).read_text())["recommendation"]
        assert all(recommended[key] == second[key] for key in ("placement", "lr", "warmup_steps", "is_guess"))


def test_a_choice_that_its_stress_test_calls_degraded_is_not_to_be_launched(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/63e022d", tmp_path / "stored"))
    monkeypatch.setattr(stress, "DEGRADED", stress.DEGRADED._replace(attention_logit=0))
    Path("advice/progress.json").unlink()
    command = ["advise", "--config=planned.yaml", "--out=advice", "--placements=pre,peri", "--budget=1s"]
    assert main(command) == 0
    assert main(["stress", "--config=advice/launch.yaml", "--out=advice/stress", "--budget=0%"]) == 3
    capsys.readouterr()
    assert main(command) == 3
    text = " ".join(capsys.readouterr().out.split())
    assert "Do not launch yet" in text and "was degraded on the real model" in text and "To launch it" not in text


@pytest.mark.slow
def test_a_job_array_holds_the_next_round_and_its_results_are_counted(tmp_path):
    arguments = "--budget=1gpuh", "--slurm", "--placements=pre"
    assert advise(tmp_path, *arguments) is None
    jobs = sorted(tmp_path.glob("runs/*/job.yaml"))
    assert f"--array=0-{len(jobs) - 1}" in (tmp_path / "sweep.sbatch").read_text()
    assert wait_for(start_ranks(["train", f"--config={jobs[0]}"], 1)) == [0]
    advise(tmp_path, *arguments)
    assert str(jobs[0].parent) not in (tmp_path / "sweep.sbatch").read_text()
    assert json.loads((tmp_path / "progress.json").read_text())["spent_s"] > 0


THREE_B = "model.n_layer=28 model.d_model=3072 model.n_head=24 model.n_kv_head=8 model.d_ff=8192 model.seq_len=4096"
THREE_B += " train.batch_size=1024 train.steps=240000"


def test_a_real_ladder_keeps_the_targets_shape_and_meets_the_deadline():
    target = load_config("gpt_1b", THREE_B.split())
    budget, deadline_s = Budget.parse("5000gpuh"), 5 * 24 * HOUR
    cluster = find_hardware(True, 50304, "H100", 1, None, True, 64, deadline_s)
    design = design_for(target, None, {}, cluster, budget.seconds)
    stages = design.stages(cluster, budget.seconds)
    for stage, config in zip(stages, design.examples, strict=False):
        model = config.model
        assert (model.n_layer, model.head_size, model.n_head // model.kv_heads, model.proxy_width) == (28, 128, 3, 3072)
        assert model.mlp_width * 3 == model.d_model * 8 and config.train.batch_size == target.train.batch_size
        assert config.train.batch_size % stage.ranks == 0 and stage.ranks <= 64 and stage.run_s < 12 * HOUR
    assert len(stages) >= 3 and block_params(design.examples[len(stages) - 1].model) > 3e8
    assert sum(stage.cost for stage in stages) <= budget.seconds
    assert sum(max(stage.cost / 64, 3 * stage.run_s) for stage in stages) <= deadline_s


def test_a_compared_setting_that_is_better_is_advised(target, tmp_path):
    def loss_of(config):
        return planted_loss(config, lambda _: 1 if config.model.qk_norm == "head" else 1.01)

    compared = {"model.qk_norm": ["none", "head"], "schedule.warmup_steps": [0, 2000]}
    rows, _ = climb(target, tmp_path / "out", 30 * HOUR, loss_of, ["pre"], compared)
    config = recommend(rows, target).config
    assert (config.model.qk_norm, config.model.proxy_width, config.schedule.warmup_steps) == ("head", None, 2000)


def test_a_job_array_keeps_within_the_gpus_and_none_is_written_after_the_deadline(tmp_path):
    arguments = "--budget=1gpuh", "--slurm", "--gpus=2", "--placements=pre", "--compare=model.qk_norm=none,head"
    assert advise(tmp_path, *arguments, "--deadline=1d") is None
    configs = [load_config(path) for path in tmp_path.glob("runs/*/job.yaml")]
    assert f"--array=0-{len(configs) - 1}%2" in (tmp_path / "sweep.sbatch").read_text()
    assert Counter(config.model.qk_norm for config in configs) == {"none": 12, "head": 12}
    time.sleep(1)  # the deadline counts from the first command, which may take under a second
    assert advise(tmp_path, *arguments, "--deadline=1s")["is_guess"]
    assert "The deadline has passed" in (tmp_path / "advice.html").read_text()


def test_a_small_budget_shortens_the_proxies_until_it_buys_two():
    budget = Budget.parse("60gpuh")
    cluster = find_hardware(True, 50304, "H100", 1, None, True)
    design = design_for(load_config("gpt_1b", THREE_B.split()), None, {}, cluster, budget.seconds)
    first, second, *_ = design.stages(cluster, budget.seconds)
    assert first.searches == second.searches == 8 and design.examples[1].tokens < 5 * block_params(
        design.examples[1].model
    )


def test_the_users_edits_of_the_study_are_run_and_never_overwritten(tmp_path, capsys):
    arguments = "--budget=1gpuh", "--slurm", "--placements=pre"
    advise(tmp_path, *arguments)
    study = tmp_path / "study.yaml"
    study.write_text(edited := study.read_text().replace("- pre", "- mix"))
    advise(tmp_path, *arguments)
    assert "placement=mix" in (tmp_path / "sweep.sbatch").read_text()
    assert main(["advise", *TINY.split(), f"--out={tmp_path}", *arguments[:2], "--placements=post"]) == 2
    assert "has been edited" in capsys.readouterr().err and study.read_text() == edited


def test_jobs_that_would_repeat_their_data_say_how_often(tmp_path, corpus, capsys):
    advise(tmp_path, "--budget=1gpuh", "--slurm", "--placements=pre", f"data.source={corpus}", "train.steps=20000")
    assert "repeat their data. Epochs: " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("seconds", "words"), [(0.2, "0 s"), (59.7, "1 min"), (170, "2 min 50 s"), (3600, "1 h"), (9000, "2 h 30 min")]
)
def test_a_time_is_shown_in_whole_units(seconds, words):
    assert Budget(1, counts_gpus=False).in_words(seconds) == words
