"""Xiong et al.'s translation and BERT results, checked as their counterparts on a small language model."""

from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from normlab.common.errors import InputError
from normlab.common.storage import Json
from normlab.configs.loading import merge, nest
from normlab.configs.study import Study, build_study
from normlab.data.hub_listings import pinned_in
from normlab.runs.folder import RunFolder
from normlab.studies.probing import line_chart
from normlab.studies.report.runs import Run
from normlab.studies.reproduce.claims import XIONG, Claim, Lab, Outcome
from normlab.studies.sweep.pool import default_jobs
from normlab.studies.sweep.sweep_folder import run_sweep

STEPS = 400
SEEDS = (0, 1)
EVALUATIONS = range(25, STEPS + 1, 25)
WARMUP = 200
SHORT_WARMUP = WARMUP // 8  # the paper's 500 steps against its 4,000
RATE = 3e-3
SMALL_RATE = 3e-4
SGD_RATE = 1.0
BASE: Json = {
    "model": {
        **{"n_layer": 6, "n_head": 2, "d_model": 32, "seq_len": 32},
        **{"norm": "layernorm", "mlp": "relu", "init": "xavier", "bias": True},
    },
    "data": {"vocab_size": 512},
    "optim": {"betas": [0.9, 0.98]},
    "schedule": {"name": "linear"},
    "train": {"steps": STEPS, "eval_every": EVALUATIONS.step, "eval_tokens": 4096},
    "monitor": {"sample_tokens": 0},
}
SETTING = (
    "Language-model counterpart, not the paper's task: 6 blocks of width 32, LayerNorm, Xavier init, "
    f"{STEPS} steps, {len(SEEDS)} seeds"
)


class Recipe(NamedTuple):
    placement: str
    warmup: int = 0
    optimizer: str = "adam"
    lr: float = RATE
    schedule: str = "linear"

    def __str__(self) -> str:
        return f"{self.placement}, {self.optimizer} at {self.lr:g}, warmup {self.warmup}"


class Trial:
    """The runs of some recipes. They share one sweep folder, so no claim trains what another has."""

    def __init__(self, lab: Lab, *recipes: Recipe) -> None:
        keys = ("model.placement", "schedule.warmup_steps", "optim.name", "optim.lr", "schedule.name")
        base = merge(BASE, nest({"data.source": lab.source, "train.threads": 1}))
        studies = [build_study(base, dict(zip(keys, recipe, strict=True)), SEEDS) for recipe in recipes]
        cells = [cell for study in studies for cell in study.cells]
        with pinned_in(lab.out / "sweep"):
            configs = iter(run_sweep(Study(list(keys), cells), lab.out / "sweep", lab.jobs or default_jobs(1)))
        self.runs = {recipe: [_finished(Path(next(configs).out_dir)) for _ in SEEDS] for recipe in recipes}

    def gain(self, recipe: Recipe) -> float:
        """Nats below the unigram loss."""
        return fmean(run.gain for run in self.runs[recipe])

    def curve(self, recipe: Recipe) -> np.ndarray:
        """Validation loss as (seed, evaluation). A run that stopped stays at its score."""
        curves = np.array([[run.score] * len(EVALUATIONS) for run in self.runs[recipe]])
        for curve, run in zip(curves, self.runs[recipe], strict=True):
            losses = [row["val_loss"] or run.score for row in RunFolder(run.path).metrics() if "val_loss" in row]
            curve[: len(losses)] = losses
        return curves

    def outcome(self, holds: bool, note: str = "") -> Outcome:
        losses = {str(recipe): fmean(run.score for run in runs) for recipe, runs in self.runs.items()}
        losses["unigram"] = next(iter(self.runs.values()))[0].history.unigram_loss
        measured = note + "; ".join(f"{name}: {loss:.2f}" for name, loss in losses.items())
        return Outcome(measured, bool(holds), losses, self._figure())

    def _figure(self) -> Figure:
        lines = {str(recipe): (EVALUATIONS, self.curve(recipe)) for recipe in self.runs}
        return line_chart("Language-model counterpart", "step", "validation loss", lines, log=False)


def _finished(path: Path) -> Run:
    run = Run.read(RunFolder(path), path.name)
    if not run.is_done:
        raise InputError(f"{path} is {run.outcome}; its train.log says why. Run the same command to go on.")
    return run


def _trains(trial: Trial, recipe: Recipe, reference: Recipe) -> bool:
    """It learns on every seed, and gains at least half of what the reference does."""
    return all(run.has_learned for run in trial.runs[recipe]) and trial.gain(recipe) >= trial.gain(reference) / 2


def needs_warmup(optimizer: str, lr: float, lab: Lab) -> Outcome:
    post = Recipe("post", 0, optimizer, lr)
    warm_post = Recipe("post", WARMUP, optimizer, lr)
    pre = Recipe("pre", 0, optimizer, lr)
    warm_pre = Recipe("pre", WARMUP, optimizer, lr)
    trial = Trial(lab, post, warm_post, pre, warm_pre)
    post_needs_it = _trains(trial, warm_post, warm_pre) and not _trains(trial, post, warm_post)
    return trial.outcome(post_needs_it and _trains(trial, pre, warm_pre))


def gradients_after_warmup(lab: Lab) -> Outcome:
    (runs,) = Trial(lab, Recipe("post", WARMUP)).runs.values()
    steps = {"at step 1": 1, "after the warmup": WARMUP}
    norms = {
        name: np.array([run.history.layers("grad_norm")[run.history.monitored_steps.index(step)] for run in runs])
        for name, step in steps.items()
    }
    before, after = (float(each[:, -1].mean()) for each in norms.values())
    lines = {name: (range(1, each.shape[1] + 1), each) for name, each in norms.items()}
    return Outcome(
        f"The last block's gradient norm is {before:.3g} at step 1 and {after:.3g} at step {WARMUP}",
        after <= before / 2,
        {name: each.mean(0).tolist() for name, each in norms.items()},
        line_chart("Post-LN, language-model counterpart", "block", "gradient norm", lines),
    )


def warmup_length(lab: Lab) -> Outcome:
    long = Recipe("post", WARMUP)
    short = Recipe("post", SHORT_WARMUP)
    short_and_slow = Recipe("post", SHORT_WARMUP, lr=RATE / 2)
    pre = Recipe("pre", WARMUP)
    trial = Trial(lab, long, short, short_and_slow, pre)
    return trial.outcome(_trains(trial, long, pre) and not _trains(trial, short, long))


def radam(lab: Lab) -> Outcome:
    post = Recipe("post")
    rescued = Recipe("post", optimizer="radam")
    pre = Recipe("pre")
    pre_radam = Recipe("pre", optimizer="radam")
    trial = Trial(lab, post, rescued, pre, pre_radam)
    is_rescued = _trains(trial, rescued, pre_radam) and not _trains(trial, post, rescued)
    return trial.outcome(is_rescued and abs(trial.gain(pre_radam) / trial.gain(pre) - 1) < 0.1)


def small_rate(lab: Lab) -> Outcome:
    slow = Recipe("post", lr=SMALL_RATE, schedule="constant")
    warm = Recipe("post", WARMUP)
    trial = Trial(lab, slow, warm)
    return trial.outcome(_trains(trial, slow, warm) and trial.gain(slow) < trial.gain(warm))


def pre_is_sooner(lab: Lab) -> Outcome:
    pre, post = Recipe("pre"), Recipe("post", WARMUP)
    trial = Trial(lab, pre, post)
    curves = [trial.curve(recipe).mean(0) for recipe in (pre, post)]
    goal = max(curve.min() for curve in curves)  # the lowest loss that both reach
    pre_step, post_step = (EVALUATIONS[int(np.argmax(curve <= goal))] for curve in curves)
    note = f"{goal:.2f} is reached at step {pre_step} by pre and {post_step} by post. At the end: "
    return trial.outcome(pre_step < post_step, note)


_NEEDS_IT = (
    "With warmup Post-LN gains half of what Pre-LN does. Without, it keeps under half of that; Pre-LN keeps more"
)
CLAIMS = [
    Claim(name, statement, XIONG, published, SETTING, criterion, check)
    for name, statement, published, criterion, check in (
        (
            "gradients_after_warmup",
            "Post-LN's gradients are small after the warmup",
            "Figures",
            "The last block's is at most half of that at step 1",
            gradients_after_warmup,
        ),
        (
            "warmup_adam",
            "With Adam, Post-LN needs warmup and Pre-LN does not",
            "IWSLT14 BLEU 8.45 without, about 34 with",
            _NEEDS_IT,
            partial(needs_warmup, "adam", RATE),
        ),
        (
            "warmup_sgd",
            "With SGD, Post-LN needs warmup and Pre-LN does not",
            "IWSLT14 figures",
            _NEEDS_IT,
            partial(needs_warmup, "sgd", SGD_RATE),
        ),
        (
            "warmup_length",
            "Post-LN is sensitive to the warmup's length",
            "With 500 steps, BLEU 31.16 at rate 5e-4 and 2.77 at 1e-3",
            "It gains half of what Pre-LN does, and under half as much with an eighth of the warmup",
            warmup_length,
        ),
        (
            "radam",
            "RAdam rescues Post-LN, and changes nothing for Pre-LN",
            "Figures",
            "Post-LN gains half of what Pre-LN does, and twice what it does with Adam; Pre-LN's moves under 10%",
            radam,
        ),
        (
            "small_rate",
            "A small fixed rate trains Post-LN without warmup, slowly",
            "Figures",
            "It gains less than with warmup, but at least half as much",
            small_rate,
        ),
        (
            "pre_is_sooner",
            "Pre-LN reaches a given loss sooner",
            "BERT: 500k steps at rate 3e-4, against 700k at 1e-4",
            "It is first to the lowest loss that both reach",
            pre_is_sooner,
        ),
    )
]
