"""Logs with named columns: CSV files, W&B's exports, JSON Lines and transformers' trainer_state.json."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from normlab.common.errors import InputError
from normlab.runs.logs.keys import choose_loss_key, may_be_loss, run_key, step_key
from normlab.runs.logs.series import Series

ABSENT = ""  # a cell in which nothing was logged. JSON's null is None.
_NOT_LOGGED = {"", "-", "na", "n/a", "#n/a", "null", "none", "undefined", "\\n"}
_WANDB_RANGE = ("__MIN", "__MAX")
_GROUPED_DIGITS = re.compile(r"\d{1,3}([,.' \xa0\u202f]\d{3})+")


@dataclass(frozen=True)
class Table:
    source: str
    keys: list[str]  # of all columns
    columns: dict[str, list[Any]]  # those that were wanted
    first_line: int = 1  # of the first row, for messages
    has_decimal_comma: bool = False

    def numbers(self, key: str, is_step: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """A column's values, and which rows have one."""
        cells = self.columns[key]
        is_logged = np.array([cell != ABSENT for cell in cells], bool)
        values = np.full(len(cells), np.nan)
        if not self.has_decimal_comma:
            try:
                values[is_logged] = [cell for cell in cells if cell != ABSENT]
                return values, is_logged
            except (ValueError, TypeError, OverflowError):
                pass  # cell by cell is slower, and finds the line to blame
        for row in np.flatnonzero(is_logged):
            value = self._number(key, int(row), is_step)
            is_logged[row] = value is not None
            values[row] = value
        return values, is_logged

    def _number(self, key: str, row: int, is_step: bool) -> float | None:
        cell = self.columns[key][row]
        if cell is None:
            return math.nan
        text = str(cell).strip()
        if text.lower() in _NOT_LOGGED:
            return None
        if is_step and _GROUPED_DIGITS.fullmatch(text):
            text = re.sub(r"\D", "", text)
        elif self.has_decimal_comma:
            text = text.replace(",", ".")
        try:
            return float(text)
        except ValueError:
            raise InputError(
                f"{self.source}, line {self.first_line + row}: {key} is {str(cell)[:40]!r}, which is no number. "
                "Mend or delete that line."
            ) from None


def wanted_keys(keys: list[str], loss_key: str | None) -> list[str]:
    """The columns that `series_of` may need, so that a reader can leave out the rest."""
    losses = [key for key in keys if _may_be_loss_column(key, loss_key)]
    return list(dict.fromkeys(key for key in (step_key(keys), run_key(keys), *losses) if key is not None))


def series_of(table: Table, loss_key: str | None) -> list[Series]:
    """The loss of each run in the table."""
    columns = [key for key in table.columns if _may_be_loss_column(key, loss_key)]
    if loss_key in columns:
        columns = [loss_key]
        loss_key = _metric(loss_key)
    counts: Counter[str] = Counter()
    for column in columns:
        cells = table.columns[column]
        counts[_metric(column)] += len(cells) - cells.count(ABSENT)
    metrics = {_metric(key) for key in table.keys if key and not key.endswith(_WANDB_RANGE)}
    chosen = choose_loss_key(counts, loss_key, table.source, metrics)
    others = [column for column in columns if _metric(column) != chosen]
    found = [each for column in columns if column not in others for each in _series_of_column(table, column, others)]
    if not found:
        raise InputError(f"{table.source} has no row with both a step and {chosen}. Try another --loss-key.")
    return found


def _metric(column: str) -> str:
    """W&B heads a column with `run - metric`."""
    return column.rpartition(" - ")[2]


def _may_be_loss_column(column: str, loss_key: str | None) -> bool:
    return column == loss_key or (not column.endswith(_WANDB_RANGE) and may_be_loss(_metric(column), loss_key))


def _series_of_column(table: Table, column: str, other_losses: list[str]) -> list[Series]:
    losses, is_logged = table.numbers(column)
    notes = []
    # A null beside another loss is an evaluation's row. Alone, it is how strict JSON spells NaN.
    for row in np.flatnonzero(is_logged & np.isnan(losses)):
        if table.columns[column][row] is None:
            is_logged[row] = all(table.columns[other][row] in (ABSENT, None) for other in other_losses)

    if (key := step_key(table.columns)) is not None:
        steps, _ = table.numbers(key, is_step=True)
        if stepless := np.count_nonzero(is_logged & np.isnan(steps)):
            notes.append(f"{stepless:,} rows have no {key}, and are left out.")
        is_logged &= ~np.isnan(steps)
    else:
        steps = np.cumsum(is_logged)
        notes.append("It has no step column, so its losses are numbered from 1.")
    if not is_logged.any():
        return []

    run = column.rpartition(" - ")[0]
    rows_by_run = {run: is_logged}
    if (key := run_key(table.columns)) is not None:
        names = np.array(table.columns[key], dtype=object).astype(str)
        rows_by_run = {str(name): is_logged & (names == name) for name in dict.fromkeys(names[is_logged])}
    elif not run and (later := len(np.unique(steps[steps > steps[is_logged].max()]))) > 1:
        notes.append(f"Its last {later:,} steps have no {column}. If they were NaN, the run diverged.")
    return [
        Series(_metric(column), steps[rows], losses[rows], name, tuple(notes)) for name, rows in rows_by_run.items()
    ]
