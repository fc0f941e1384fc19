"""`normlab stress`: its verdicts on made-up losses, its choice of runs, and the command on real runs."""

import itertools
import json
import math
import shlex
from pathlib import Path

import numpy as np
import pytest

from normlab.analysis.stress import StressResult, judge_first_steps
from normlab.analysis.table import row_of
from normlab.cli import main
from normlab.config.loading import load_config
from normlab.report.stress import cures, margin_text
from normlab.runs.folder import RunFolder
from normlab.runs.history import History
from normlab.runs.records import Summary
from normlab.sweep.search import toward_first_failure
from tests.studies.browser import assert_leads_with_the_loss_by_lr
from tests.support import assert_same_tensors, column, start_ranks, stored_tensors, wait_for

UNIGRAM, BIGRAM = 4.5, 3.4
STEPS = np.arange(1, 301)


def falling_to(loss, steps=STEPS):
    return loss + (6 - loss) * np.exp(-steps / 20)


def first_steps(losses, *settings, logit=20.0, is_cut_off=False):
    noise = np.random.default_rng(0).normal(0, 0.02, len(losses))
    layers = {
        "layer_grad_norm": [1e-9 if is_cut_off else 1, 1],
        "layer_token_similarity": [1.0 if is_cut_off else 0.3] * 2,
    }
    metrics = [
        {"step": step, "loss": loss, "grad_norm": 2 / step}
        | (layers | {"layer_attention_logit_max": [5, logit * step / len(losses)]} if step % 50 == 0 else {})
        for step, loss in enumerate((losses + noise).tolist(), 1)
    ]
    summary = Summary(status="stopped", steps=len(losses), unigram_loss=UNIGRAM, bigram_loss=BIGRAM)
    return row_of("run", load_config(None, ["train.steps=9000", *settings]), summary, History.of(summary, metrics))


@pytest.mark.parametrize(
    ("row", "verdict", "cause"),
    [
        (lambda: first_steps(falling_to(3.2)), "passed", "learned"),
        (lambda: first_steps(falling_to(3.2) + 2 * (abs(STEPS - 150) < 8)), "passed", "learned"),
        (lambda: first_steps(falling_to(3.2) + 1.3 * (STEPS > 150)), "failed", "diverged"),
        (lambda: first_steps(falling_to(3.2) + 1.3 * (STEPS > 290)), "undecided", "in_a_spike"),
        (lambda: first_steps(falling_to(3.5), logit=3000), "degraded", "large_logits"),
        (lambda: first_steps(falling_to(3.5), logit=30_000), "failed", "large_logits"),
        (lambda: first_steps(falling_to(UNIGRAM), logit=3000, is_cut_off=True), "failed", "collapsed"),
        (lambda: first_steps(falling_to(UNIGRAM), is_cut_off=True), "failed", "collapsed"),
        (
            lambda: first_steps(falling_to(UNIGRAM), "schedule.warmup_steps=200", is_cut_off=True),
            "undecided",
            "too_early",
        ),
        (lambda: first_steps(falling_to(UNIGRAM)), "undecided", "slow_start"),
        (lambda: first_steps(falling_to(3.2, STEPS[:100])), "undecided", "too_early"),
        (lambda: first_steps(falling_to(3.8)), "passed", "learned"),
        (lambda: first_steps(falling_to(3.8), "train.batch_size=4096"), "undecided", "slow_start"),
    ],
)
def test_the_verdict_on_a_runs_first_steps(row, verdict, cause):
    (run,) = judge_first_steps([row()])
    assert (run.verdict, run.reason.code, run.clipped_steps) == (verdict, cause, 1)


@pytest.mark.parametrize("has_collapsed", [False, True])
@pytest.mark.parametrize(
    ("qk_norm", "logit", "is_suggested"), [("none", 3000, True), ("head", 3000, False), ("none", 20, False)]
)
def test_qk_norm_is_suggested_for_large_logits_unless_the_model_has_it(qk_norm, logit, is_suggested, has_collapsed):
    losses = falling_to(UNIGRAM if has_collapsed else 3.5)
    (run,) = judge_first_steps([first_steps(losses, f"model.qk_norm={qk_norm}", logit=logit, is_cut_off=has_collapsed)])
    assert ("model.qk_norm=head" in cures(run)) == is_suggested


def test_a_failure_names_its_step_and_block_and_the_margin_ends_below_it():
    losses = {1: 3.2, 2: 3.1, 4: 3.65, 8: 3.3, 16: 3.8}
    result = StressResult(
        {"optim.lr": 1},
        judge_first_steps([first_steps(falling_to(loss), f"optim.lr={lr}") for lr, loss in losses.items()]),
    )
    assert [run.verdict for run in result.runs] == ["passed", "passed", "degraded", "passed", "failed"]
    assert (result.margin, result.first_failing_lr, result.first_failure.reason.code) == (2, 16, "far_behind")
    assert margin_text(None, result) == (
        "It also passed at 2 times that learning rate, it was degraded at 4 times, "
        "and it failed at 16 times, which is 16."
    )
    (run,) = judge_first_steps([first_steps(falling_to(3.5), logit=3000)])
    assert (run.first_sign.step, run.first_sign.layer) == (150, 1)


@pytest.mark.parametrize("first_failing", range(10))
def test_the_search_finds_the_first_failure_in_few_runs_and_tries_four_times_first(first_failing):
    rows = {False: first_steps(falling_to(3.2)), True: first_steps(falling_to(UNIGRAM), is_cut_off=True)}
    done = {}
    while trials := toward_first_failure(9, [0], done):
        done |= {trial: rows[trial[0] >= first_failing] for trial in trials}
    places = [place for place, _ in done]
    assert places[:2] == ([0, 2] if first_failing else [0]) and len(places) <= 2 + math.ceil(first_failing / 2)
    assert {max(first_failing - 1, 0), min(first_failing, 8)} <= set(places)


@pytest.mark.parametrize(("first_degraded", "first_failing"), list(itertools.combinations(range(1, 9), 2)))
def test_the_search_finds_the_last_pass_and_climbs_past_degraded_runs_to_a_failure(first_degraded, first_failing):
    rows = [first_steps(falling_to(3.2), logit=logit) for logit in (20, 3000, 30_000)]
    done = {}
    while trials := toward_first_failure(9, [0], done):
        done |= {(place, seed): rows[(place >= first_degraded) + (place >= first_failing)] for place, seed in trials}
    assert {first_degraded - 1, first_degraded, first_failing - 1, first_failing} <= {place for place, _ in done}


def test_a_dry_run_prices_the_raised_runs_and_writes_nothing(tmp_path, capsys):
    assert main(shlex.split(f"stress --config gpt_1b --gpus 64 --dry-run --out {tmp_path / 'out'}")) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("raised")]
    count, share, cost = line.split()[-3:]
    matrix_hours = 6 * 1.3e9 * 1000 * 512 * 2048 / (0.3 * 989e12) / 3600
    assert (count, share) == ("1", "4.0%") and matrix_hours < float(cost.removesuffix("gpuh")) < 1.5 * matrix_hours
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--budget 5", "Write a time"),
        ("--budget x%", "Write a share"),
        ("--compare optim.lr=0.1,0.2", "chooses the learning rates"),
        ("--compare model.placement=pre,prei", "prei"),
        ("--ranks 3", "multiple of the 3 ranks"),
        ("--gpus 8", "add --slurm or --dry-run"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, capsys, arguments, words):
    assert main(["stress", "--config=pre_rmsnorm", f"--out={tmp_path / 'out'}", *arguments.split()]) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_launch_goes_on_from_the_test_and_equals_the_unbroken_run(runs, tiny):
    settings = "train.steps=320", "train.recover=true", "optim.lr=0.01", "train.eval_every=0", "checkpoint.every=0"
    out = runs.folder / "stress"
    command = ["stress", f"--config={tiny}", f"--out={out}", *settings]
    assert main([*command, "--steps=20"]) == 75
    assert main([*command, "--budget=100%"]) == 0
    (planned,) = json.loads((out / "stress.json").read_text())["configurations"]
    assert [(run["lr"], run["steps"] <= 300) for run in planned["runs"]] == [(0.01, True), (0.04, True)]
    assert (planned["verdict"], planned["margin"] in (1, 4)) == ("passed", True)
    assert not list(Path(out, planned["runs"][1]["dir"]).glob("checkpoints/*"))
    assert_leads_with_the_loss_by_lr(out / "stress.html", mark="planned")

    launch = load_config(out / "launch.yaml")
    assert launch.train.recover and not (launch.train.prune or launch.train.stop_at_step)
    assert wait_for(start_ranks(["train", f"--config={out / 'launch.yaml'}"], 1)) == [0]
    continued, unbroken = RunFolder(Path(launch.out_dir)), runs.train(*settings)
    assert [
        start["after_step"] for start in json.loads((continued.path / "provenance.json").read_text())["starts"]
    ] == [0, 20, 300]
    assert column(continued, "loss") == column(unbroken, "loss")
    assert_same_tensors(stored_tensors(continued), stored_tensors(unbroken))


@pytest.mark.slow
def test_under_slurm_a_planned_run_that_diverges_on_two_ranks_fails(tiny, tmp_path):
    command = [
        "stress",
        f"--config={tiny}",
        f"--out={tmp_path}",
        "--slurm",
        "--ranks=2",
        "optim.lr=1e20",
        "train.steps=9000",
    ]
    assert main(command) == 75 and "--ntasks=2\n" in (tmp_path / "sweep.sbatch").read_text()
    (job,) = tmp_path.glob("runs/*/job.yaml")
    assert wait_for(start_ranks(["train", f"--config={job}"], 2)) == [3, 3]
    assert main(command) == 3
    (planned,) = json.loads((tmp_path / "stress.json").read_text())["configurations"]
    assert (planned["verdict"], planned["margin"], planned["first_failing_lr"]) == ("failed", None, 1e20)
    assert planned["runs"][0]["steps"] < 20
