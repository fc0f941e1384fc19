"""Runs grouped by configuration, and the comparisons and the ranking among those."""

import itertools
import json
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, Literal, TypeVar

import numpy as np

from normlab.runs.records import Summary
from normlab.studies import statistics
from normlab.studies.identity import idle_digest_keys, is_execution_key
from normlab.studies.results import RATE, SEED, WARMUP, RunResult, full_name
from normlab.util.files import Settings

USABLE_SHARE = 0.9  # of what the best rate gains over the unigram loss
NEAR_BEST = 0.01  # of the best loss
TRAINS_SHARE = 0.5  # of what the best warmup gains over the unigram loss
WARMUP_TOLERANCE = 0.05  # of the best warmup's loss, or of 1 nat if that is more
SENSITIVITY_RATES = (3e-4, 3e-1)
Item = TypeVar("Item")

TREND_BINS = 40
LEAST_TREND = 0.005  # of the leader's loss


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def spelled(value: Any) -> str:
    if isinstance(value, str):
        return value
    return f"{value:g}" if isinstance(value, float) else json.dumps(value)


def label_of(settings: Settings, leave_out: Iterable[str] = ()) -> str:
    """Such as "post, init=gpt2"."""
    shown = {key: value for key, value in settings.items() if key not in leave_out}
    parts = [spelled(shown.pop("model.placement"))] if "model.placement" in shown else []
    return ", ".join(parts + [f"{key.partition('.')[2]}={spelled(value)}" for key, value in shown.items()])


def is_usable(run: RunResult, best_gain: float) -> bool:
    return run.has_learned and run.gain >= USABLE_SHARE * best_gain


def is_trained_by(run: RunResult, best_gain: float) -> bool:
    """Whether its warmup was enough. `best_gain` is what the same seed gains with the best warmup.

    A share of the gain alone would not do: with a unigram loss of 7.5, a loss of 5.1 has over half the gain of 3.0.
    """
    shortfall = best_gain - run.gain
    best_loss = run.score - shortfall
    is_close = shortfall <= WARMUP_TOLERANCE * max(best_loss, 1)
    return run.has_learned and is_close and run.gain >= TRAINS_SHARE * best_gain


@dataclass(eq=False)
class Arm:
    """One choice of every setting but the rate and the seed."""

    settings: Settings  # those that tell it from the others
    runs: dict[float, dict[int, RunResult]]  # by rate and seed

    @cached_property
    def scores(self) -> statistics.ByRate:
        return {rate: {seed: run.score for seed, run in runs.items()} for rate, runs in self.runs.items()}

    @cached_property
    def failed(self) -> statistics.Failed:
        return {(rate, seed) for rate, runs in self.runs.items() for seed, run in runs.items() if not run.has_learned}

    @cached_property
    def best_rate(self) -> float:
        return statistics.best_rate(self.scores, self.failed)

    @property
    def best_runs(self) -> list[RunResult]:
        return list(self.runs[self.best_rate].values())

    @property
    def failed_runs(self) -> list[RunResult]:
        """Those at the best rate that did not learn."""
        return [run for run in self.best_runs if not run.has_learned]

    @property
    def failed_verdicts(self) -> str:
        return " or ".join(sorted({run.outcome for run in self.failed_runs}))

    @property
    def example(self) -> RunResult:
        return self.best_runs[0]

    @property
    def recorded_runs(self) -> list[RunResult]:
        """Those at the best rate whose metrics could be read."""
        return [run for run in self.best_runs if len(run.history)]

    @property
    def loss(self) -> float:
        return fmean(run.score for run in self.best_runs)

    @property
    def gain(self) -> float:
        return fmean(run.gain for run in self.best_runs)

    @property
    def has_learned(self) -> bool:
        return all(run.has_learned for run in self.best_runs)

    @property
    def warmup(self) -> int:
        return self.example.config.schedule.warmup_steps

    @property
    def size(self) -> tuple[int, ...]:
        """For grouping and sorting: the blocks, and then the tokens. A placement's own few parameters do not count."""
        model = self.example.config.model
        budget = comparison_basis(self.example)["budget"]
        return model.n_layer * model.d_model**2, model.n_layer, model.d_ff or 0, model.proxy_width or 0, budget

    @property
    def conditions(self) -> str:
        model = self.example.config.model
        return f"{model.init_scheme} init and {model.norm if model.has_norms else 'no norm'}"

    @property
    def grid_conditions(self) -> tuple[str, str]:
        """As configured: a placement with its own init still competes with those that it was run beside."""
        return self.example.config.model.init, self.example.config.model.norm

    def label(self, leave_out: Iterable[str] = ()) -> str:
        return label_of({"model.placement": self.example.config.model.placement} | self.settings, leave_out)

    def name(self, leave_out: Iterable[str] = ()) -> str:
        """The label with the placement's full name, such as "Post-LN, init=gpt2"."""
        return label_of(self.settings | {"model.placement": full_name(self.example.config.model)}, leave_out)

    @property
    def grid_end(self) -> str | None:
        """The end of the grid at which the best rate lies, if it does."""
        if len(self.runs) > 1 and self.has_learned:
            return {min(self.runs): "lowest", max(self.runs): "highest"}.get(self.best_rate)
        return None

    def passes(self, rate: float) -> bool:
        """Whether each seed that ran at this rate gains 90% of what it gains at the best."""
        best = self.runs[self.best_rate]
        return all(
            is_usable(run, best[seed].gain if seed in best else self.gain) for seed, run in self.runs[rate].items()
        )

    @property
    def passing_rates(self) -> list[float]:
        """Upward from the best rate, until one fails."""
        return list(itertools.takewhile(self.passes, sorted(rate for rate in self.runs if rate >= self.best_rate)))

    @property
    def max_usable_rate(self) -> float | None:
        """The last of the passing rates that has every seed."""
        return max((rate for rate in self.passing_rates if len(self.runs[rate]) == len(self.best_runs)), default=None)

    @property
    def near_best_rates(self) -> tuple[float, float] | None:
        """The ends of the unbroken range of rates around the best whose mean loss is within 1% of it."""
        if not self.has_learned:
            return None
        seeds = self.runs[self.best_rate].keys()

        def is_near(rate: float) -> bool:
            runs = self.runs[rate]
            is_sound = runs.keys() >= seeds and all(run.has_learned for run in runs.values())
            return is_sound and fmean(runs[seed].score for seed in seeds) <= (1 + NEAR_BEST) * self.loss

        rates = sorted(self.runs)
        place = rates.index(self.best_rate)
        downward = itertools.takewhile(is_near, reversed(rates[:place]))
        upward = itertools.takewhile(is_near, rates[place + 1 :])
        return min(downward, default=self.best_rate), max(upward, default=self.best_rate)

    @property
    def sensitivity(self) -> float:
        """Wortsman et al.'s: the mean over rates of min(final loss, initial loss), less the best."""
        low, high = SENSITIVITY_RATES
        losses = [
            fmean(min(run.score, run.initial_loss) for run in runs.values())
            for rate, runs in self.runs.items()
            if low <= rate <= high
        ]
        return fmean(losses) - min(losses) if len(losses) > 1 else math.nan


@dataclass(eq=False)
class Comparison:
    """Arms with the same warmup, size, tokens and budget."""

    arms: list[Arm]

    def __post_init__(self) -> None:
        scores = {arm: arm.scores for arm in self.arms}
        self.leader, self.differences = statistics.rank(scores, {arm: arm.failed for arm in self.arms})
        self.arms = [self.leader, *self.differences]

    @property
    def winner(self) -> Arm | None:
        is_clear = bool(self.differences) and all(each.is_clear for each in self.differences.values())
        return self.leader if is_clear and self.leader.has_learned else None

    @cached_property
    def by_conditions(self) -> list["Comparison"]:
        """The contest again within each init and norm, where there are several with rivals."""
        groups = grouped(self.arms, lambda arm: arm.grid_conditions)
        if len(groups) == 1 or min(map(len, groups)) == 1:
            return []
        return [Comparison(group) for group in sorted(groups, key=lambda group: group[0].grid_conditions)]

    @property
    def shared_keys(self) -> list[str]:
        first = self.leader.settings
        return [
            key for key in first if key != "model.placement" and all(a.settings[key] == first[key] for a in self.arms)
        ]


@dataclass(eq=False)
class WarmupGroup:
    """Arms that differ only in warmup, shortest first."""

    arms: list[Arm]

    @property
    def whole_arms(self) -> list[Arm]:
        """Those with every seed: a search leaves some with fewer."""
        return [arm for arm in self.arms if len(arm.best_runs) == max(len(each.best_runs) for each in self.arms)]

    @property
    def best(self) -> Arm:
        return min(self.whole_arms, key=lambda arm: (not arm.has_learned, arm.loss))

    @property
    def label(self) -> str:
        return self.best.label([WARMUP])

    @property
    def least_warmup(self) -> int | None:
        """The shortest that was enough for every seed, at its own best rate. One warmup alone says nothing."""
        if len(self.arms) < 2:
            return None
        best = self.best
        gains = {seed: run.gain for seed, run in best.runs[best.best_rate].items()}
        for arm in self.whole_arms:
            if all(is_trained_by(run, gains.get(seed, best.gain)) for seed, run in arm.runs[arm.best_rate].items()):
                return arm.warmup
        return None

    @property
    def trials(self) -> dict[float, dict[int, RunResult]]:
        """The runs by seed at each pair of a warmup and a rate. The pairs are numbered, to be ranked as rates are."""
        return dict(enumerate(runs for arm in self.arms for runs in arm.runs.values()))


def distinguishing_keys(runs: list[RunResult], grid_keys: list[str]) -> list[str]:
    """The grid's keys, and any other that can change a result and in which the runs differ."""
    ignored = [SEED, "model.custom_placements", *(f"{key}." for key in grid_keys)]  # a placement is told by its name
    ignored += idle_digest_keys([run.config for run in runs])
    if len({run.summary.get("data_sha256", run.name) for run in runs if run.is_done}) == 1:
        ignored.append("data.")
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    relevant = [key for key in keys if not is_execution_key(key) and not key.startswith(tuple(ignored))]
    differing = [key for key in relevant if len({spelled(run.settings.get(key)) for run in runs}) > 1]
    return list(dict.fromkeys([*grid_keys, *differing]))


def settings_of(run: RunResult, keys: list[str]) -> Settings:
    def value(key: str) -> Any:
        found: Any = dump
        for part in key.split("."):
            found = found.get(part) if isinstance(found, dict) else None
        return found

    dump = run.config.model_dump(mode="json")
    return {key: value(key) for key in keys}


def comparison_basis(run: RunResult) -> Settings:
    """What two runs must share for their losses to be compared."""
    config, summary = run.config, run.summary
    return {
        "tokenizer": summary.get("tokenizer_sha256") or (config.data.tokenizer, config.data.vocab_size),
        "data": Summary(summary).validation_set or tuple(config.data.sources),
        "budget": run.tokens,
        "validation tokens": config.train.eval_tokens,
    }


def form_arms(runs: list[RunResult], keys: list[str]) -> tuple[list[Arm], list[RunResult]]:
    """The arms of the finished runs, and the runs that merely repeat another's settings and seed."""
    arms: dict[str, Arm] = {}
    repeats = []
    for run in sorted((run for run in runs if run.is_done), key=lambda run: run.config.optim.lr):
        settings = settings_of(run, [key for key in keys if key != RATE])
        arm = arms.setdefault(json.dumps([settings, comparison_basis(run)]), Arm(settings, {}))
        by_seed = arm.runs.setdefault(run.config.optim.lr, {})
        seed = run.config.train.seed
        if seed not in by_seed:
            by_seed[seed] = run
        elif by_seed[seed].has_learned and not run.has_learned:  # a repeat must not hide a failure
            repeats.append(by_seed[seed])
            by_seed[seed] = run
        else:
            repeats.append(run)
    return list(arms.values()), repeats


def form_comparisons(arms: list[Arm]) -> list[Comparison]:
    def terms(arm: Arm) -> Hashable:
        return arm.warmup, arm.size, *comparison_basis(arm.example).values()

    return [Comparison(group) for group in grouped(sorted(arms, key=lambda arm: arm.warmup), terms)]


def form_warmup_groups(arms: list[Arm]) -> list[WarmupGroup]:
    groups = grouped(arms, lambda arm: (arm.label([WARMUP]), *comparison_basis(arm.example).values()))
    return [WarmupGroup(sorted(group, key=lambda arm: arm.warmup)) for group in groups]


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


def rank_largest(warmup_groups: list[WarmupGroup]) -> Ranking | None:
    """A larger model's loss says nothing of a placement, so only the largest size and budget compete.

    Losses on other tokens mean something else, so only those on the first family's tokens count.
    """
    if not warmup_groups:
        return None
    comparable = [warmup_group for warmup_group in warmup_groups if _tokens(warmup_group) == _tokens(warmup_groups[0])]
    largest = max(comparable, key=lambda warmup_group: warmup_group.best.size).best
    basis = comparison_basis(largest.example)
    finalists = {
        warmup_group.best: Arm({}, warmup_group.trials)
        for warmup_group in comparable
        if warmup_group.best.size == largest.size and comparison_basis(warmup_group.best.example) == basis
    }
    scores = {arm: trials.scores for arm, trials in finalists.items()}
    return Ranking(*statistics.rank(scores, {arm: trials.failed for arm, trials in finalists.items()}))


def _tokens(warmup_group: WarmupGroup) -> tuple:
    basis = comparison_basis(warmup_group.best.example)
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
