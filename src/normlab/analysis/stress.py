"""Judges a run by its first steps: it has passed, it is degraded, it has failed, or it is too early to tell.

A run fails on a definite sign: it diverged, its attention logits grew too large, it collapsed (it stalled at about
the unigram loss), or it is far behind a run that passed at a lower learning rate, which saw the same batches. With
smaller logits or a smaller lag it is degraded: it may finish, but with a poor loss. It passes if it is long enough and
has got far enough from the unigram loss toward the bigram loss. A loss that is merely high leaves it undecided, since a
healthy run can stay at the unigram loss until well after its warmup.

A pass says nothing about later steps. docs/methods/stress.md has the rule as a table, and an example.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from normlab.analysis.rows import Caveat, RunRow
from normlab.data.batches import MAX_COUNTED_TOKENS
from normlab.diagnostics.signals import Move, moves_of_a_rise, moves_of_a_stall
from normlab.diagnostics.verdict import BIGRAM_SHARE, judge_curve
from normlab.runs.records import LARGEST_LOGIT
from normlab.util.files import Settings

StressVerdict = Literal["passed", "degraded", "failed", "undecided"]
NOT_TO_LAUNCH = ("degraded", "failed")

LEAST_STEPS = 300
WARMUPS = 2  # a test lasts this many times the warmup
ENDING_SHARE = 0.1  # the run's loss is the median over this last share of its steps
ON_UNIGRAM_LOSS = 0.1  # with less progress toward the bigram loss, a run is still at the unigram loss


class Limit(NamedTuple):
    """A run gets this verdict if it ends above either value."""

    verdict: StressVerdict
    attention_logit: float
    loss_ratio: float  # its loss over the lowest of the runs that passed at lower learning rates


FAILED = Limit("failed", LARGEST_LOGIT, 1.2)  # the ratio is fitted to the whole runs of experiments/held_out
DEGRADED = Limit("degraded", 1000.0, 1.15)


@dataclass(frozen=True)
class StressRun:
    row: RunRow
    verdict: StressVerdict
    reason: Caveat
    loss: float  # the median training loss of its last steps, corrected for how hard each batch was
    first_sign: Move | None = None  # the earliest signal of a failure in the blocks; the loss may have risen before

    @property
    def clipped_steps(self) -> int:
        return int(np.sum(self.row.history.grad_norms > (self.row.settings["optim.clip"] or math.inf)))

    @property
    def has_large_logits(self) -> bool:
        return _large_logit(self.row, DEGRADED.attention_logit) is not None

    def largest(self, measure: str) -> np.ndarray:
        """The maximum over the blocks of a per-layer metric, as an array of shape (monitored steps,)."""
        values = self.row.history.layers(measure)
        return values.max(axis=1) if values.size else np.empty(0)


@dataclass(frozen=True)
class StressResult:
    """One configuration's runs, from the planned learning rate upward."""

    settings: Settings
    runs: list[StressRun]

    @property
    def verdict(self) -> StressVerdict:
        return self.runs[0].verdict if self.runs else "undecided"

    @property
    def first_failure(self) -> StressRun | None:
        return next((run for run in self.runs if run.verdict == "failed"), None)

    @property
    def first_failing_lr(self) -> float | None:
        return self.first_failure.row.lr if self.first_failure else None

    @property
    def margin(self) -> float | None:
        """The highest learning rate that passed, below any in trouble, as a multiple of the planned one."""
        limit = min((run.row.lr for run in self.runs if run.verdict in NOT_TO_LAUNCH), default=math.inf)
        passed = [run.row.lr for run in self.runs if run.verdict == "passed" and run.row.lr < limit]
        return max(passed) / self.runs[0].row.lr if passed else None


def least_length(warmup_steps: int) -> int:
    return max(WARMUPS * warmup_steps, LEAST_STEPS)


def judge_first_steps(rows: list[RunRow]) -> list[StressRun]:
    """The verdict on each run. The runs must differ only in learning rate, and be in ascending order of it."""
    runs: list[StressRun] = []
    for row in rows:
        passed = [run for run in runs if run.verdict == "passed"]
        runs.append(_judge(row, min(passed, key=lambda run: run.loss, default=None)))
    return runs


def _judge(row: RunRow, reference: StressRun | None) -> StressRun:
    history = row.history
    if not len(history):
        return StressRun(row, "failed" if row.has_failed else "undecided", Caveat("no_metrics"), math.nan)
    curve = replace(history.curve(), warmup_steps=row.warmup)
    own_steps = curve.last_step - history.branch.step
    ending = max(round(ENDING_SHARE * own_steps), 1)
    loss = float(np.median(np.nan_to_num(curve.adjusted_losses()[-ending:], nan=math.inf)))
    bigram_loss = min(row.bigram_loss or math.inf, (1 - ON_UNIGRAM_LOSS) * row.unigram_loss)
    # Progress is 0 on the unigram loss, and 1 on the bigram loss.
    progress = (row.unigram_loss - loss) / (row.unigram_loss - bigram_loss)
    verdict = judge_curve(curve)
    stall = sorted(moves_of_a_stall(history), key=lambda move: move.step)
    is_long_enough = own_steps >= least_length(row.warmup) or row.is_done
    loss_ratio = loss / reference.loss if reference and is_long_enough else 1.0

    def in_trouble(how: StressVerdict, reason: Caveat, moves: list[Move]) -> StressRun:
        return StressRun(row, how, reason, loss, min(moves, key=lambda move: move.step, default=None))

    if row.outcome == "diverged" or verdict.name == "diverged":
        onset = verdict.rise_step or curve.last_step
        if row.is_done or onset <= curve.last_step - ending:
            rise = moves_of_a_rise(history, onset, curve.last_step)
            return in_trouble("failed", Caveat("diverged", step=onset), rise)
        return StressRun(row, "undecided", Caveat("in_a_spike", step=onset), loss)
    is_cut_off = {"token_collapse", "vanishing_gradient"} <= {move.signal for move in stall}
    if row.has_failed or (is_long_enough and is_cut_off and progress < ON_UNIGRAM_LOSS):
        return in_trouble("failed", Caveat("collapsed", loss=loss, unigram_loss=row.unigram_loss), stall)
    for limit in (FAILED, DEGRADED):
        if large_logit := _large_logit(row, limit.attention_logit):
            return in_trouble(limit.verdict, Caveat("large_logits", limit=limit.attention_logit), [large_logit, *stall])
        if loss_ratio > limit.loss_ratio:
            return in_trouble(limit.verdict, Caveat("far_behind", loss=loss, reference=reference), stall)
    if not is_long_enough:
        return StressRun(row, "undecided", Caveat("too_early", steps=least_length(row.warmup)), loss)
    # A model that has read as many tokens as the bigram table must beat it.
    has_read_enough = row.config is not None and row.config.tokens_until(curve.last_step) >= MAX_COUNTED_TOKENS
    if progress < (1 if has_read_enough else BIGRAM_SHARE):
        return StressRun(row, "undecided", Caveat("slow_start", loss=loss, run=row), loss)
    return StressRun(row, "passed", Caveat("learned", loss=loss, run=row, spikes=len(verdict.spikes)), loss)


def _large_logit(row: RunRow, limit: float) -> Move | None:
    """The step and block from which the attention logits stayed above `limit`. None if they end below it."""
    logits = row.history.layers("attention_logit_max")
    is_large = np.array([(by_block > limit).any() for by_block in logits], bool)
    if not is_large[-1:].any():
        return None
    index = max(np.flatnonzero(~is_large), default=-1) + 1
    block = int(np.nanargmax(logits[index]))
    step = row.history.layer_steps("attention_logit_max")[index]
    return Move(step, block, "attention_logits", "attention logits grew", float(logits[index, block]), "largest logit")
