"""The ranking behind the recommendation: every choice at the largest size, each at its best warmup and rate."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from normlab.studies.report import statistics
from normlab.studies.report.arms import Arm, Family, comparison_basis
from normlab.studies.report.runs import WARMUP

TREND_BINS = 40
LEAST_TREND = 0.005  # of the leader's loss


@dataclass(eq=False)
class Ranking:
    leader: Arm
    differences: dict[Arm, statistics.Difference]  # of each rival, best first

    @property
    def arms(self) -> list[Arm]:
        return [self.leader, *self.differences]

    @cached_property
    def names(self) -> dict[Arm, str]:
        """With only the settings that tell these arms apart."""
        settings = self.leader.settings
        shared = [key for key in settings if all(arm.settings[key] == settings[key] for arm in self.arms)]
        hidden = {WARMUP, *shared} - {"model.placement"}
        return {arm: arm.name(hidden) for arm in self.arms}


def rank_largest(families: list[Family]) -> Ranking | None:
    """A larger model's loss says nothing of a placement, so only the largest size and budget compete.

    Losses on other tokens mean something else, so only those on the first family's tokens count.
    """
    if not families:
        return None
    comparable = [family for family in families if _tokens(family) == _tokens(families[0])]
    largest = max(comparable, key=lambda family: family.best.size).best
    basis = comparison_basis(largest.example)
    finalists = {
        family.best: Arm({}, family.trials)
        for family in comparable
        if family.best.size == largest.size and comparison_basis(family.best.example) == basis
    }
    scores = {arm: trials.scores for arm, trials in finalists.items()}
    return Ranking(*statistics.rank(scores, {arm: trials.failed for arm, trials in finalists.items()}))


def _tokens(family: Family) -> tuple:
    basis = comparison_basis(family.best.example)
    return basis["data"], basis["tokenizer"]


def trend_against(leader: Arm, rival: Arm) -> Literal["overtaken", "closing"] | None:
    """Compares the gap in training loss over the third quarter of the runs with that over their last tenth."""
    ahead = _binned_losses(leader)
    behind = _binned_losses(rival)
    if ahead is None or behind is None:
        return None
    gaps = behind - ahead
    earlier = np.median(gaps[TREND_BINS // 2 : 3 * TREND_BINS // 4])
    ending = gaps[-TREND_BINS // 10 :]
    late = np.median(ending)
    noise = np.diff(gaps[TREND_BINS // 2 :]).std() / math.sqrt(2)  # of one bin
    tolerance = max(LEAST_TREND * leader.loss, 4 * noise / math.sqrt(len(ending)))
    if earlier < -tolerance and late - earlier > tolerance and late > earlier / 2:
        return "overtaken"
    if earlier > tolerance and earlier - late > tolerance and late < earlier / 2:
        return "closing"
    return None


def _binned_losses(arm: Arm) -> np.ndarray | None:
    """The mean over seeds in each equal part of the run. None if the runs are too short for that."""
    curves = [run.history.losses for run in arm.recorded_runs]
    curves = [losses[np.isfinite(losses)] for losses in curves]
    if not curves or min(map(len, curves)) < TREND_BINS:
        return None
    return np.mean([[part.mean() for part in np.array_split(losses, TREND_BINS)] for losses in curves], axis=0)
