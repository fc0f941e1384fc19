"""Which runs of a ladder come next. It keeps no state: the answer follows from the runs so far and the budget left."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from normlab.studies.advice_plan import (
    MOST_SEEDS,
    RATES,
    RUNGS_BEFORE_DROPPING,
    RUNS_PER_SEARCH,
    Design,
    fewest_configurations,
)
from normlab.studies.comparisons import Arm, is_usable
from normlab.studies.ladder import Choice, Rung, params_at, smallest_first
from normlab.studies.results import RunResult
from normlab.studies.search import Done, Trial, confirm_edge

CLEAR_LOSS = 0.02  # of the leader's loss. Seeds differ by about half of this on small rungs
PAST_BIGRAM = 0.05  # of the bigram loss. Nearer to it, a rung shows only which placement starts fastest
SCAN = (-2, -4, 2, -6, 4)  # places beyond the first window, while nothing has learned


class LadderRun(NamedTuple):
    level: int  # the rung, from 0
    choice: Choice
    place: int  # in RATES
    seed: int


# For the first search of an arm on a rung, or for one run of it: what it would take from the budget.
Price = Callable[[int, float], float]


def walk(window: range, done: Mapping[int, RunResult]) -> list[int]:
    """One seed's next places: a window around a guess, then outward to both sides of the best and past the edge."""

    def missing(places: Collection[int]) -> list[int]:
        return [place for place in places if 0 <= place < len(RATES) and place not in done]

    if first := missing(window):
        return first
    if not (learned := [place for place, run in done.items() if run.has_learned]):
        return missing([(window[0] if step < 0 else window[-1]) + step for step in SCAN])[:1]
    best = min(learned, key=lambda place: done[place].score)
    above = best + 1
    while above in done and is_usable(done[above], done[best].gain):
        above += 1
    return missing([best - 1, above])


@dataclass
class Search:
    design: Design
    results: Mapping[LadderRun, RunResult]

    def due(self, left: float, price: Price, failed: Collection[LadderRun] = ()) -> list[LadderRun]:
        """Rung by rung, the most promising arms first, while the budget that is `left` can finish them. Then seeds."""
        for level in range(len(self.design.sizes)):
            jobs: list[list[LadderRun]] = []
            spare = left
            for choice in self.contenders(level):
                wanted = [job for job in self._next(level, choice, 1) if job not in failed]
                made = len(self._done(level, choice))
                cost = price(level, max(RUNS_PER_SEARCH - made, len(wanted)))
                if wanted and (made or cost <= spare or (level == 0 and not jobs and not self.results)):
                    jobs.append(wanted)
                    spare -= cost
            has_begun = any(job.level == level for job in self.results)
            if len(jobs) >= (1 if has_begun else fewest_configurations(level)):
                return _interleaved(jobs)
        return self._later_seeds(left, price, failed)

    def _later_seeds(self, left: float, price: Price, failed: Collection[LadderRun]) -> list[LadderRun]:
        finalists = [choice for choice in self.design.choices if choice.name not in self.dropped()]
        for seeds in range(2, MOST_SEEDS + 1):
            jobs = []
            for level in range(len(self.design.sizes)):
                for choice in finalists:
                    if self._whole_seeds(level, choice) != seeds - 1:
                        continue
                    wanted = [job for job in self._next(level, choice, seeds) if job not in failed]
                    has_begun = any(seed == seeds - 1 for _, seed in self._done(level, choice))
                    cost = price(level, 1 if has_begun else 2)
                    if wanted and cost <= left:
                        jobs.append(wanted)
                        left -= cost
            if jobs:
                return _interleaved(jobs)
        return []

    def contenders(self, level: int) -> list[Choice]:
        """Those that finished the rung below and have not clearly lost, the most promising first."""
        if level == 0:
            return self.design.choices
        dropped = self.dropped(level)
        alive = [choice for choice in self.design.choices if choice.name not in dropped]
        finished = [choice for choice in alive if self._whole_seeds(level - 1, choice)]

        def promise(choice: Choice) -> float:
            """Its loss, with half of its trend carried on to the target: some placements start slowly."""
            last = math.log(self._loss(level - 1, choice))
            trend = last - math.log(self._loss(0, choice))
            return last + trend * self._strides(0, level - 1) / 2 if level > 1 else last

        return sorted(finished, key=promise)

    def _strides(self, lower: int, upper: int) -> float:
        """How many times the way between these rungs is left, from the upper one to the target."""
        model = self.design.target.model
        low, high = self.design.sizes[lower].params, self.design.sizes[upper].params
        return math.log(params_at(model, model.n_layer, model.d_model) / high) / math.log(high / low)

    def dropped(self, below: int | None = None) -> dict[str, str]:
        """Those that had clearly lost on the rungs below that one, by `Choice.name`, each with the reason."""
        reasons: dict[str, str] = {}
        sizes = self.design.sizes[:below]
        for level in range(RUNGS_BEFORE_DROPPING - 1, len(sizes)):
            before, after = self._gaps(level - 1), self._gaps(level)
            lower, upper = sizes[level - 1], sizes[level]
            strides = self._strides(level - 1, level)
            for name in before.keys() & after.keys() - reasons.keys():
                closing = max(before[name] - after[name], 0)
                if min(before[name], after[name]) > CLEAR_LOSS and after[name] - strides * closing > CLEAR_LOSS / 2:
                    reasons[name] = (
                        f"its loss was {before[name]:.1%} above the best on {lower.name}, "
                        f"and {after[name]:.1%} on {upper.name}"
                    )
        return dict(sorted(reasons.items()))

    def rungs(self) -> list[Rung]:
        """Of the searches that are finished, with the seeds that are. Failing any, of whatever has run."""
        pairs = [(level, choice) for level in range(len(self.design.sizes)) for choice in self.design.choices]
        arms = [self._arm(*pair, seeds) for pair in pairs if (seeds := self._whole_seeds(*pair))]
        return smallest_first(map(Rung.of, arms or [self._arm(*pair, 1) for pair in pairs if self._done(*pair)]))

    def unused(self) -> list[LadderRun]:
        """The runs that are in none of `rungs`."""
        unfinished = [job for job in self.results if job.seed >= self._whole_seeds(job.level, job.choice)]
        return unfinished if len(unfinished) < len(self.results) else []

    def _gaps(self, level: int) -> dict[str, float]:
        """By how much of the leader's loss each placement trails. Empty unless the leader is well past bigrams."""
        losses: dict[str, float] = {}
        for choice in self.design.choices:
            if self._whole_seeds(level, choice):
                losses[choice.name] = min(losses.get(choice.name, math.inf), self._loss(level, choice))
        bigram_losses = [run.bigram_loss or 0 for job, run in self.results.items() if job.level == level]
        if not losses or min(losses.values()) >= (1 - PAST_BIGRAM) * min(bigram_losses):
            return {}
        return {name: loss / min(losses.values()) - 1 for name, loss in losses.items()}

    def _done(self, level: int, choice: Choice) -> Done:
        return {(job.place, job.seed): run for job, run in self.results.items() if job[:2] == (level, choice)}

    def _first_seed(self, level: int, choice: Choice) -> dict[int, RunResult]:
        return {place: run for (place, seed), run in self._done(level, choice).items() if seed == 0}

    def _loss(self, level: int, choice: Choice) -> float:
        """On the first seed alone, so that later seeds cannot change a decision that was made before them."""
        return min(run.score for run in self._first_seed(level, choice).values())

    def _next(self, level: int, choice: Choice, seeds: int) -> list[LadderRun]:
        first = self._first_seed(level, choice)
        trials: list[Trial] = [(place, 0) for place in walk(self._window(level, choice), first)]
        learned = [place for place, run in first.items() if run.has_learned]
        if not trials and seeds > 1 and learned:
            done = {trial: run for trial, run in self._done(level, choice).items() if trial[1] < seeds}
            trials = confirm_edge(min(learned, key=lambda place: first[place].score), len(RATES), range(seeds), done)
        return [LadderRun(level, choice, *trial) for trial in trials]

    def _window(self, level: int, choice: Choice) -> range:
        """Around the best rate of the rung below."""
        centre = self.design.first_place
        below = self._first_seed(level - 1, choice)
        if learned := [place for place, run in below.items() if run.has_learned]:
            centre = min(learned, key=lambda place: below[place].score)
        return range(centre - 1, centre + 2)

    def _whole_seeds(self, level: int, choice: Choice) -> int:
        """How many seeds' searches are finished."""
        begun = len({seed for _, seed in self._done(level, choice)})
        return next((seeds for seeds in range(begun) if self._next(level, choice, seeds + 1)), begun)

    def _arm(self, level: int, choice: Choice, seeds: int) -> Arm:
        runs: dict[float, dict[int, RunResult]] = {}
        for (place, seed), run in sorted(self._done(level, choice).items(), key=lambda item: item[0]):
            if seed < seeds:
                runs.setdefault(RATES[place], {})[seed] = run
        return Arm({}, runs)


def _interleaved(lists: list[list[LadderRun]]) -> list[LadderRun]:
    """A run of each arm in turn, so that two runs seldom compile one model at once."""
    return [jobs[turn] for turn in range(max(map(len, lists))) for jobs in lists if turn < len(jobs)]
