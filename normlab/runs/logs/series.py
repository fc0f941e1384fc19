"""From a log's values, in the order in which they were written, to a curve with one loss for each step."""

from dataclasses import dataclass, field

import numpy as np

from normlab.common.errors import InputError
from normlab.runs.curve import Curve


@dataclass(frozen=True)
class Log:
    """One run's curve, and where it came from."""

    source: str
    loss_key: str
    curve: Curve
    notes: list[str] = field(default_factory=list)  # what the reader left out or assumed


@dataclass(frozen=True, eq=False)
class Series:
    """The values of one key of one run, as they were written."""

    key: str
    steps: np.ndarray
    values: np.ndarray
    run: str = ""  # its name, in a file that names its runs
    notes: tuple[str, ...] = ()


def as_log(series: Series, source: str, is_table: bool = False) -> Log:
    """The rows of a table may be in any order. In other logs, a step that goes back is always a restart."""
    if not np.all(np.abs(series.steps) < 2**62) or np.any(series.steps % 1):
        raise InputError(f"{source} has steps that are not whole numbers. Export it with the step as its x axis.")
    notes = list(series.notes)
    steps, values = _mean_of_repeats(series.steps.astype(np.int64), series.values)
    if len(steps) < len(series.steps):
        notes.append(f"{len(series.steps) - len(steps):,} lines repeat the step before them: their mean is used.")

    setbacks = int(np.count_nonzero(np.diff(steps) < 0))
    if setbacks and is_table and _is_shuffled(steps, setbacks):
        steps, last_rows = np.unique(steps[::-1], return_index=True)
        values = values[::-1][last_rows]
        notes.append("The rows were not in the order of their steps, and are sorted.")
    elif setbacks:
        kept = surviving(steps)
        notes.append(
            f"It restarted {setbacks} time(s), first back to step {steps[np.argmax(np.diff(steps) < 0) + 1]:,}. "
            f"The {np.count_nonzero(~kept):,} losses that were abandoned are not judged."
        )
        steps, values = steps[kept], values[kept]
    losses = np.where(np.isfinite(values), values, np.nan)
    return Log(source, series.key, Curve(steps, losses), notes)


def surviving(steps: np.ndarray) -> np.ndarray:
    """Marks the entries that no later restart went back over."""
    lowest_from_here = np.minimum.accumulate(steps[::-1])[::-1]
    return steps < np.append(lowest_from_here[1:], np.inf)


def _mean_of_repeats(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Several ranks, or several micro-batches, may each log the same step."""
    starts = np.flatnonzero(np.diff(steps, prepend=steps[0] - 1))
    with np.errstate(invalid="ignore", over="ignore"):
        return steps[starts], np.add.reduceat(values, starts) / np.diff(starts, append=len(steps))


def _is_shuffled(steps: np.ndarray, setbacks: int) -> bool:
    """A restart logs some steps a second time. Rows that are merely out of order do not."""
    repeats = len(steps) - len(np.unique(steps))
    return repeats == 0 or setbacks > max(repeats, len(steps) / 4)
