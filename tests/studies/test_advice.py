"""`normlab advise`: its search on a planted law, and the command on real runs."""

import json
import math
import shlex
from collections import Counter
from pathlib import Path

import pytest

from normlab.cli import main
from normlab.configs.loading import load_config
from normlab.runs.history import History
from normlab.studies.advice_plan import CPU_CORE, RATES, Budget, Hardware, design_for, find_hardware
from normlab.studies.advice_search import Search
from normlab.studies.ladder import smaller_sizes
from normlab.studies.recommendation import recommend_for
from normlab.studies.results import RunResult
from normlab.training.costs import block_params
from tests.studies import planted
from tests.support import start_ranks, wait_for

CORES = Hardware("cores", CPU_CORE, vocab_size=512, ranks=1, lanes=2, charge=1)
HOUR = 3600
TINY = "--config pre_rmsnorm data.tokenizer=byte data.max_tokens=2e5 model.n_layer=4 model.d_model=32 model.seq_len=16"
TINY += " train.steps=60 train.eval_tokens=512"


def planted_loss(config, slower):
    cell = {"n_layer": config.model.n_layer, "d_model": config.model.d_model, "tokens": config.tokens}
    wide = cell | {"d_model": config.model.proxy_width or config.model.d_model}
    edge = planted.edge(**wide, warmup_steps=config.schedule.warmup_steps)
    best = planted.best_loss(**cell) * slower(config) * (1 if config.schedule.warmup_steps else 1.01)
    return planted.loss(config.optim.lr, edge, best)


def climb(target, budget_s, slower, bigram_loss=planted.BIGRAM, compared=()):
    """The search, with the planted law in place of training. Returns it and what it spent."""
    design = design_for(target, None, CORES, budget_s, compared)
    costs = [CORES.share(CORES.run_seconds(design.example(size))) for size in design.sizes]
    search = Search(design, {})
    spent = 0
    while jobs := search.due(budget_s - spent, lambda level, runs: runs * costs[level]):
        for job in jobs:
            config = design.config(design.sizes[job.level], job.choice, RATES[job.place], job.seed)
            loss = planted_loss(config, slower)
            verdict = "stable" if loss < planted.UNIGRAM else "stalled"
            summary = {"status": "finished", "verdict": verdict, "val_loss": loss, "bigram_loss": bigram_loss}
            search.results[job] = RunResult("", Path(), config, summary, History(planted.UNIGRAM))
            spent += costs[job.level]
    return search, spent


@pytest.fixture
def target(tmp_path):
    return load_config(planted.write_target(tmp_path), ["model.n_head=14"])


def test_it_finds_the_best_arm_and_drops_only_those_that_have_lost(target):
    def slower(config):
        late_starter = 1 - 0.02 * math.log(block_params(config.model) / block_params(target.model)) - 0.02
        return {"peri": 1, "pre": 1.01, "post": 1.06, "sandwich": late_starter}[config.model.placement]

    search, spent = climb(target, 30 * HOUR, slower)
    assert 0.8 * 30 * HOUR < spent < 1.1 * 30 * HOUR
    assert list(search.dropped()) == ["post"]
    assert not any(job.choice.placement == "post" and job.level > 1 for job in search.results)
    decision = recommend_for(search.design.target, search.rungs())
    config = decision.config
    assert (config.model.placement, config.schedule.warmup_steps) == ("sandwich", search.design.warmup)
    assert planted_loss(config, slower) < 1.01 * planted.best_loss(**planted.TARGET) * slower(config)
    edge = planted.edge(**planted.TARGET | {"warmup_steps": config.schedule.warmup_steps})
    assert decision.candidates[0].edge.value == pytest.approx(edge, rel=0.25) and not decision.guess_reasons


def test_a_ladder_behind_the_bigram_table_drops_nothing_and_gives_a_guess(target):
    search, _ = climb(target, HOUR / 2, lambda config: 1.1 if config.model.placement == "post" else 1, bigram_loss=1)
    decision = recommend_for(search.design.target, search.rungs())
    assert not search.dropped() and decision.safety == "unknown"
    assert any("bigram" in reason for reason in decision.guess_reasons)


@pytest.mark.parametrize("name", ["gpt_7b", "gpt_1b", "findings_target", "shakespeare_nanogpt"])
@pytest.mark.parametrize("ranks", [1, 8])
def test_every_rung_is_a_smaller_model_that_can_be_launched(name, ranks):
    target = load_config(name, ["model.n_kv_head=2"])
    design = design_for(target, None, Hardware("", CPU_CORE, 512, ranks, 1, 1), 1)
    params = [block_params(design.example(size).model) for size in design.sizes]
    assert params == sorted(set(params)) == pytest.approx([size.params for size in design.sizes], rel=0.03)
    assert all(size.settings["train.batch_size"] % ranks == 0 for size in design.sizes)
    half = smaller_sizes(target, ranks)[0]
    assert half.params / block_params(target.model) == pytest.approx(0.5, rel=0.25)
    assert half.tokens / half.params == pytest.approx(target.tokens / block_params(target.model), rel=0.01)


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
    assert (budget.seconds, budget.counts_gpus) == (seconds, counts_gpus) and Budget.parse(str(budget)) == budget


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
        ("--budget 2h --slurm", "give GPU-hours"),
        ("--budget 2h --placements pre,prei", "cannot be 'prei'"),
        ("--budget 2h train.weights_from=gpt2", "from scratch"),
        ("--budget 2h model.n_layer=1 model.d_model=8", "too small"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, capsys, arguments, words):
    assert main(["advise", "--config=pre_rmsnorm", f"--out={tmp_path / 'out'}", *arguments.split()]) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_dry_run_plans_for_gpus_that_are_not_there(tmp_path, capsys):
    assert main(shlex.split(f"advise --config gpt_1b --budget 200gpuh --dry-run --out {tmp_path / 'out'}")) == 0
    rungs = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("L")]
    assert len(rungs) >= 3 and 160 < sum(float(rung[-1].removesuffix("gpuh")) for rung in rungs) < 201
    _, params, tokens, *_, runs, _, cost = (cell.replace(",", "") for cell in rungs[-1])
    matrix_hours = float(runs) * 6 * float(params) * float(tokens) / (0.3 * 989e12) / HOUR
    assert matrix_hours < float(cost.removesuffix("gpuh")) < 2 * matrix_hours
    assert not (tmp_path / "out").exists()


def advise(out, *arguments):
    assert main(["advise", *TINY.split(), f"--out={out}", *arguments]) == 0
    return json.loads((out / "advice.json").read_text()) if (out / "advice.json").exists() else None


def test_no_budget_still_gives_a_guess_and_users_text_stays_text(tmp_path, capsys):
    name = "<b>mine</b>"
    rows = json.dumps({name: {"attention": ["input"], "mlp": ["input"]}})
    advice = advise(tmp_path, "--budget=1s", f"model.custom_placements={rows}", f"model.placement={name}")
    assert (advice["is_guess"], advice["safety"], advice["runs"]) == (True, "unknown", 0)
    assert Budget.parse(advice["settling_budget"]).seconds > 60 and "A guess" in capsys.readouterr().out
    assert load_config(tmp_path / "launch.yaml").schedule.warmup_steps == advice["warmup_steps"] > 0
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
    first = advise(tmp_path, "--budget=18s", "--placements=pre")
    summaries = {
        path: path.read_bytes() for path in tmp_path.glob("runs/*/summary.json") if b'"finished"' in path.read_bytes()
    }
    second = advise(tmp_path, "--budget=36s", "--placements=pre")
    assert second["runs"] > first["runs"] and second["spent_s"] > first["spent_s"]
    assert summaries == {path: path.read_bytes() for path in summaries}
    launch = load_config(tmp_path / "launch.yaml")
    assert (launch.model.n_layer, launch.model.placement, launch.optim.lr) == (4, "pre", second["lr"])

    assert main(["forecast", str(tmp_path), f"--config={tmp_path}/launch.yaml", f"--out={tmp_path}/forecast"]) == 0
    assert main(["compare", str(tmp_path), f"--out={tmp_path}/report"]) == 0
    for record in ("forecast/forecast.json", "report/report.json"):
        recommended = json.loads((tmp_path / record).read_text())["recommendation"]
        assert all(recommended[key] == second[key] for key in ("placement", "lr", "warmup_steps", "is_guess"))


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
    cluster = find_hardware(budget, 50304, "H100", 1, None, True, 64, deadline_s)
    design = design_for(target, None, cluster, budget.seconds)
    stages = design.plan(cluster, budget.seconds)
    for stage in stages:
        config = design.example(stage.size)
        model = config.model
        assert (model.n_layer, model.head_size, model.n_head // model.kv_heads, model.proxy_width) == (28, 128, 3, 3072)
        assert model.mlp_width * 3 == model.d_model * 8 and config.tokens <= 20.01 * block_params(model)
        assert config.train.batch_size % stage.ranks == 0 and stage.ranks <= 64 and stage.run_s < 12 * HOUR
    assert len(stages) >= 4 and stages[-1].size.params > 5e8 and all(stage.seeds >= 2 for stage in stages)
    assert sum(stage.cost for stage in stages) <= budget.seconds
    assert sum(max(stage.cost / 64, 3 * stage.run_s) for stage in stages) <= deadline_s


def test_a_compared_setting_that_is_better_is_advised(target):
    def slower(config):
        return (1 if config.model.placement == "pre" else 1.01) * (1 if config.model.qk_norm == "head" else 1.01)

    search, _ = climb(target, 200 * HOUR, slower, compared=["model.qk_norm=none,head"])
    recommendation = recommend_for(target, search.rungs())
    model = recommendation.config.model
    assert (model.placement, model.qk_norm, model.proxy_width) == ("pre", "head", None)
    assert "qk_norm=head" in recommendation.headline and not recommendation.is_guess


def test_a_job_array_keeps_within_the_gpus_and_none_is_written_after_the_deadline(tmp_path):
    arguments = "--budget=1gpuh", "--slurm", "--gpus=2", "--placements=pre", "--compare=model.qk_norm=none,head"
    assert advise(tmp_path, *arguments, "--deadline=1d") is None
    configs = [load_config(path) for path in tmp_path.glob("runs/*/job.yaml")]
    assert f"--array=0-{len(configs) - 1}%2" in (tmp_path / "sweep.sbatch").read_text()
    assert Counter(config.model.qk_norm for config in configs) == {"none": 6, "head": 6}
    assert advise(tmp_path, *arguments, "--deadline=1s")["is_guess"]


def test_a_small_budget_shortens_the_proxies_until_it_buys_two():
    budget = Budget.parse("60gpuh")
    cluster = find_hardware(budget, 50304, "H100", 1, None, True)
    design = design_for(load_config("gpt_1b", THREE_B.split()), None, cluster, budget.seconds)
    first, second, *_ = design.plan(cluster, budget.seconds)
    assert first.arms == second.arms == 8 and second.size.tokens < 5 * second.size.params


def test_jobs_that_would_repeat_their_data_say_how_often(tmp_path, corpus, capsys):
    advise(tmp_path, "--budget=1gpuh", "--slurm", "--placements=pre", f"data.source={corpus}", "train.steps=20000")
    assert "repeat their data. Epochs: " in capsys.readouterr().err
