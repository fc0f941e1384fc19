"""Searches along one key of a grid, to find the range in which training works without making every run.

Along the learning rate, the search finds the best value on one seed, and bisects upward for two limits: the highest
usable value and the first failing one (see analysis/curves.py). It then adds the other seeds, starting at those points.
Along the warmup, it bisects downward from the longest. In a stress test, it raises the learning rate from the planned
one to the first failure.

The functions keep no state. Each takes `done`, the runs so far, and returns the trials to run next, or none once it has
finished. A trial is a pair of a position in the ascending list of the key's `count` values, and a seed. They assume one
best value, and one position where runs begin to fail.
"""

from collections.abc import Callable, Mapping, Sequence

from normlab.analysis.curves import LrCurve
from normlab.analysis.rows import RunRow
from normlab.analysis.stress import judge_first_steps

SCAN_STRIDE = 2  # positions between tries, while nothing has learned
STRESS_STRIDE = 2  # doublings. If the budget pays for only one raised run, 4 times the learning rate says most
Trial = tuple[int, int]  # the position of a value in the ascending list, and a seed
Done = Mapping[Trial, RunRow]


def toward_lr_limits(count: int, seeds: Sequence[int], done: Done) -> list[Trial]:
    """The next runs in the search for the best, the highest usable and the first failing learning rate.

    The first seed finds the best one, and the other seeds are then added one by one.
    """
    if places := _toward_best(count, _curve(done, seeds[:1])):
        return [(place, seeds[0]) for place in places]
    for number in range(1, len(seeds) + 1):
        own = seeds[:number]
        curve = _curve(done, own)
        best = int(curve.best_lr)
        if not curve.has_learned:
            return []
        if missing := [(best, seed) for seed in own if (best, seed) not in done]:
            return missing
        upward = range(best, count)
        trials = _bisect(upward, own, done, curve.is_usable)
        trials += _bisect(upward, own, done, lambda row, curve=curve: not curve.is_failure(row))  # type: ignore[misc]
        if trials:
            return list(dict.fromkeys(trials))
    return []


def toward_least_warmup(count: int, seeds: Sequence[int], done: Done) -> list[Trial]:
    """The next runs in the search for the shortest usable warmup: all seeds at the longest, then bisection downward."""
    if missing := [(count - 1, seed) for seed in seeds if (count - 1, seed) not in done]:
        return missing
    whole = [place for place in range(count) if all((place, seed) in done for seed in seeds)]
    curve = _curve({trial: row for trial, row in done.items() if trial[0] in whole}, seeds)
    enough = [place for place in whole if all(map(curve.is_usable, curve.runs[place].values()))]
    return _bisect(range(min(enough), -1, -1), seeds, done, curve.is_usable) if enough else []


def toward_first_failure(count: int, seeds: Sequence[int], done: Done) -> list[Trial]:
    """The next runs of a stress test, which searches for the first failing learning rate on each seed.

    A seed starts at the lowest learning rate, which is the planned one, and ends there unless that run passes. It then
    climbs by up to STRESS_STRIDE positions, and bisects below the first run that did not pass. If that run is only
    undecided or degraded, it climbs on to find a failure.
    """
    trials = []
    for seed in seeds:
        places = sorted(place for place, own in done if own == seed)
        if places[:1] != [0]:
            trials.append((0, seed))
            continue
        verdicts = [run.verdict for run in judge_first_steps([done[place, seed] for place in places])]
        for goes_on in (("passed",), ("passed", "undecided", "degraded")) if verdicts[0] == "passed" else ():
            above = next((place for place, each in zip(places, verdicts, strict=True) if each not in goes_on), count)
            below = max(place for place in places if place < above)
            if above - below > 1:
                trials.append((min((below + above) // 2, below + STRESS_STRIDE), seed))
                break
    return trials


def _curve(done: Done, seeds: Sequence[int]) -> LrCurve:
    """A curve of these seeds' runs, in which each position in the grid stands in for a learning rate."""
    runs: dict[float, dict[int, RunRow]] = {}
    for (place, seed), row in sorted(done.items(), key=lambda item: item[0]):
        if seed in seeds:
            runs.setdefault(place, {})[seed] = row
    return LrCurve({}, runs)


def _toward_best(count: int, curve: LrCurve) -> list[int]:
    """The next positions to try for the best learning rate.

    It starts in the middle of the grid, and ends when both neighbours of the best position have run.
    """
    middle = (count - 1) // 2
    if not curve.runs:
        return [place for place in (middle, middle - 1, middle + 1) if 0 <= place < count]
    if not curve.has_learned:  # a run also stalls at a learning rate far too low, as Sandwich-LN does
        scan = [*range(middle - 1, -1, -SCAN_STRIDE), 0, *range(middle + 1, count, SCAN_STRIDE), count - 1]
        return [place for place in scan if place not in curve.runs][:1]
    best = int(curve.best_lr)
    below = int(max((place for place in curve.runs if place < best), default=-1))
    above = int(min((place for place in curve.runs if place > best), default=count))
    if above - below <= 2:
        return []
    # Toward a side with no run yet, double the distance from the middle. Between two runs, take a golden section.
    direction = 1 if above - best > best - below else -1
    room = above - best if direction == 1 else best - below
    is_open = best + direction * room not in curve.runs
    stride = direction * (best - middle) if is_open else round(0.4 * room)
    return [best + direction * min(max(stride, 1), room - 1)]


def _bisect(places: range, seeds: Sequence[int], done: Done, passes: Callable[[RunRow], bool]) -> list[Trial]:
    """The next runs of a bisection for the last of `places` at which every seed passes.

    `places` are grid positions, ascending or descending from one that is known to pass. Only the seed that failed
    nearest that start is bisected, and the others then confirm its result.
    """
    trials = ((step, seed) for step in range(1, len(places)) for seed in seeds if (places[step], seed) in done)
    failures = ((step, seed) for step, seed in trials if not passes(done[places[step], seed]))
    failed, leader = next(failures, (len(places), seeds[0]))
    passed = max(step for step in range(failed) if (places[step], leader) in done)
    if failed - passed > 1:
        return [(places[(passed + failed) // 2], leader)]
    return [(places[passed], seed) for seed in seeds if (places[passed], seed) not in done]
