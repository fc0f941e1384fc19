"""CSV files with a row for each run: a sweep's own, from which it can go on, and any trainer's."""

import csv
import hashlib
import io
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from normlab.configs.schema import RunConfig
from normlab.data.corpus import Corpus
from normlab.data.files import SourceFile
from normlab.diagnostics.verdict import EARLY_SHARE
from normlab.runs.records import VerdictName
from normlab.studies.comparisons import spelled
from normlab.studies.identity import resolved_settings, result_settings
from normlab.studies.results import RunResult
from normlab.training.costs import block_params
from normlab.util.errors import InputError
from normlab.util.files import Json, append_whole, taking_turns_in, write_atomically
from normlab.util.tables import GROUPED_DIGITS, NO_VALUE, TITLE_LINES, Header, find_header, table_rows

KEY_COLUMN = "run_key"
# Columns with a short name. Any other setting has a column under its dotted key.
SETTINGS = {
    "placement": "model.placement",
    "n_layer": "model.n_layer",
    "d_model": "model.d_model",
    "batch_size": "train.batch_size",
    "warmup_steps": "schedule.warmup_steps",
    "lr": "optim.lr",
    "seed": "train.seed",
}
# Written even at their defaults, since a reader takes an absent setting for its target's.
_ALWAYS = ("model.seq_len", "model.init", "model.norm", "model.mup", "optim.name", "schedule.name")
FAILURE_WORDS = ("diverged", "failed")  # in place of a loss
FIGURES = ("unigram_loss", "bigram_loss", "init_grad_norm", "residual_peak")
NULL = "default"  # in place of a setting's null, which pandas would read as a missing value
_LEFT_OUT = ("train.steps", "train.tokens", "data.source", "data.tokenizer", "train.start_from", "train.weights_from")

_OWN_COLUMNS = (KEY_COLUMN, "lr", "loss")  # by which a sweep finds its table's header

_DECIMAL = re.compile(r"-?\d+\.\d+(e[-+]?\d+)?")
MAX_BYTES = 50 << 20
MAX_ROWS = 50_000


@dataclass(frozen=True)
class Row:
    place: str  # the file and the line, for messages
    cells: dict[str, str]
    has_decimal_comma: bool

    def has(self, column: str) -> bool:
        return self.cells.get(column, "").lower() not in {*NO_VALUE, "nan"}

    def number(self, column: str) -> float:
        """NaN where it has none."""
        if not self.has(column):
            return math.nan
        text = self.cells[column]
        try:
            return float(text.replace(",", ".") if self.has_decimal_comma else text)
        except ValueError:
            raise self.error(column, "no number") from None

    def positive(self, column: str) -> float:
        if not 0 < (value := self.number(column)) < math.inf:
            raise self.error(column, "not a number above 0")
        return value

    def count(self, column: str, least: int = 1) -> int:
        text = self.cells[column]
        is_fraction = text.count(".") == 1 and not self.has_decimal_comma  # 12.000 is 12
        is_grouped = GROUPED_DIGITS.fullmatch(text) and not is_fraction
        value = float(re.sub(r"\D", "", text)) if is_grouped else self.number(column)
        if not least <= value < 1e18 or (value != round(value) and value < 1000):
            raise self.error(column, f"not a whole number of {least} or more")
        return round(value)

    def loss(self) -> float:
        """NaN for a run that diverged."""
        loss = math.nan if self.cells["loss"].lower() in FAILURE_WORDS else self.number("loss")
        if loss <= 0:
            raise self.error("loss", "no cross-entropy")
        return loss if math.isfinite(loss) else math.nan

    def error(self, column: str, problem: str) -> InputError:
        return InputError(f"{self.place}: {column} is {self.cells[column][:40]!r}, which is {problem}. Mend that line.")


def result_of_row(row: Row, config: RunConfig, assumed_unigram_loss: float = math.nan) -> RunResult:
    """A run that diverged scores its row's loss, which in a sweep's table is its first, or else the unigram loss."""
    summary: Json = {"unigram_loss": assumed_unigram_loss}
    summary |= {name: row.positive(name) for name in FIGURES if row.has(name)}
    loss = row.loss()
    verdict = row.cells.get("verdict")
    if math.isnan(loss):
        verdict = "diverged"
    elif verdict not in get_args(VerdictName):
        has_learned = loss < (1 - EARLY_SHARE) * summary["unigram_loss"]
        was_too_short = row.has(KEY_COLUMN) and row.has("verdict")  # a sweep says so in other words than a verdict's
        verdict = None if was_too_short else "stable" if has_learned else "stalled"
    summary |= {"status": "finished", "steps": config.train.steps, "verdict": verdict, "val_loss": loss}
    summary["initial_loss"] = summary["unigram_loss"] if math.isnan(loss) else loss
    summary["precision"] = row.cells.get("precision") or None
    return RunResult.of_row(row.place, config, summary)


def run_key(config: RunConfig, data_sha256: str) -> str:
    """The same for the same run on any machine, wherever its tokens lie."""
    settings = {key: value for key, value in result_settings(config).items() if not key.startswith("data.")}
    return hashlib.sha256(json.dumps([settings, data_sha256], sort_keys=True).encode()).hexdigest()[:12]


def row_of(run: RunResult) -> Json:
    config = run.config
    others = dict.fromkeys([*_ALWAYS, *result_settings(config)])
    return {
        **{column: run.settings[key] for column, key in SETTINGS.items()},
        "params": block_params(config.model),
        "tokens": run.tokens,
        "loss": round(run.score, 5),
        "verdict": run.outcome,
        "unigram_loss": _rounded(run.unigram_loss),
        "bigram_loss": _rounded(run.bigram_loss),
        "init_grad_norm": _rounded(run.init_grad_norm),
        "residual_peak": _rounded(run.residual_peak),
        **({"recoveries": len(recoveries)} if (recoveries := run.summary.get("recoveries")) else {}),
        "precision": run.summary.get("precision"),
        "train_s": round(run.summary["train_s"], 1),
        **{key: run.settings[key] for key in others if key in run.settings.keys() - {*SETTINGS.values(), *_LEFT_OUT}},
        KEY_COLUMN: run_key(config, run.summary["data_sha256"]),
    }


def _cell(setting: Any) -> Any:
    return NULL if setting is None else csv_cell(setting)


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else None


class ResultsTable:
    """A sweep's own table. Its rows stand in for runs whose folders are gone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp: str | None = None  # of the file, as it was last read or written
        self._rows = self._read()

    def find(self, config: RunConfig, corpus: Corpus) -> RunResult | None:
        row = self._rows.get(run_key(config, corpus.sha256))
        if row is None:
            return None
        run = result_of_row(row, config)
        run.name = Path(config.out_dir).name
        run.summary |= {"data_sha256": corpus.sha256, "tokenizer_sha256": corpus.tokenizer.sha256}
        return run

    def has_cap(self, max_tokens: int) -> bool:
        return any(row.cells.get("data.max_tokens") == str(max_tokens) for row in self._rows.values())

    def add(self, run: RunResult) -> None:
        row = row_of(run)
        if row[KEY_COLUMN] in self._rows:
            return
        texts = ["" if value is None else str(csv_cell(value)) for value in row.values()]
        cells = dict(zip(_names(list(row)), texts, strict=True))
        path = self.path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with taking_turns_in(path.parent):  # two sweeps may share a table
            if _stamp(path) != self._stamp:
                self._rows = self._read()
            if row[KEY_COLUMN] not in self._rows:
                has_comma = any(each.has_decimal_comma for each in self._rows.values())
                _append(path, cells, has_comma)
                self._rows[row[KEY_COLUMN]] = Row(run.name, cells, has_decimal_comma=False)
                self._stamp = _stamp(path)

    def _read(self) -> dict[str, Row]:
        self._stamp = _stamp(self.path)
        if not (self.path.exists() and self.path.stat().st_size):
            return {}
        rows = read_rows(self.path, _OWN_COLUMNS)
        by_key = {row.cells[KEY_COLUMN]: row for row in rows if row.has(KEY_COLUMN)}
        if len(by_key) < len(rows):
            raise InputError(f"{self.path} has a row without a {KEY_COLUMN} of its own. Mend it.")
        return by_key


def _stamp(path: Path) -> str | None:
    return SourceFile.local(path).stamp if path.exists() else None


def _append(path: Path, cells: dict[str, str], has_decimal_comma: bool) -> None:
    """Adds a line in the table's own form. What the table holds stays, but for a cell more under a new column."""
    text, encoding = _text_of(path) if path.exists() else ("", "utf-8")
    lines = io.StringIO(text, newline="").readlines()
    header = _header_of(lines, _OWN_COLUMNS)
    separator = header.separator if header else ","
    line_end = "\r\n" if "\r\n" in text else "\n"
    defaults = {"recoveries": 0} | {key: _cell(value) for key, value in resolved_settings(RunConfig()).items()}

    def as_line(values: Iterable[Any]) -> str:
        texts = ["" if value is None else str(value) for value in values]
        if has_decimal_comma:
            texts = [each.replace(".", ",") if _DECIMAL.fullmatch(each) else each for each in texts]
        file = io.StringIO()
        csv.writer(file, delimiter=separator, lineterminator=line_end).writerow(texts)
        return file.getvalue()

    known = _names(header.names) if header else []
    new = [name for name in cells if name not in known]
    row = as_line(cells.get(name) or defaults.get(name) for name in [*known, *new])
    if lines and not lines[-1].endswith("\n"):
        row = line_end + row
    if not header:
        write_atomically(path, as_line(new) + row)
    elif not new and path.read_bytes() == text.encode(encoding):
        append_whole(path, (text + row).encode(encoding)[path.stat().st_size :])
    else:
        rows = csv.reader(lines[header.line - 1 :], delimiter=separator, skipinitialspace=header.has_spaces)
        for old in rows if new else ():
            is_header = _names(old) == known
            if is_header or ("".join(old).strip() and not old[0].startswith("#")):
                added = [*[None] * (len(known) - len(old) + 1), *(new if is_header else map(defaults.get, new))]
                last = header.line - 2 + rows.line_num
                lines[last] = lines[last].rstrip("\r\n") + as_line(added)
        write_atomically(path, ("".join(lines).rstrip("\r\n") + line_end + row.lstrip("\r\n")).encode(encoding))


def _text_of(path: Path) -> tuple[str, str]:
    """A table's text, with its line ends as they are, and its encoding."""
    try:
        with SourceFile.local(path).open_text(None) as file:
            assert isinstance(file, io.TextIOWrapper)
            file.reconfigure(newline="")
            return file.read(MAX_BYTES + 1), file.encoding
    except InputError:
        raise InputError(f"{path} is not text in UTF-8 or UTF-16. Save the table as CSV in UTF-8.") from None


def _header_of(lines: list[str], required: tuple[str, ...]) -> Header | None:
    return find_header(lines, lambda names: len({*required} & {*_names(names)}))


def read_rows(path: Path, required: tuple[str, ...]) -> list[Row]:
    """Columns are named in lower case, with `_` for a space."""
    text, _ = _text_of(path)
    lines = io.StringIO(text, newline=None).readlines()
    if len(text) > MAX_BYTES or sum(not line.isspace() for line in lines) > MAX_ROWS + TITLE_LINES:
        raise InputError(f"{path} is past the limit of {MAX_ROWS:,} rows or 50 MB. Give a row for each run, not step.")
    header = _header_of(lines, required)
    columns = _names(header.names) if header else []
    if (missing := [name for name in required if name not in columns]) or not header:
        raise InputError(f"{path} has no column {', '.join(missing)}. A table of results needs {', '.join(required)}.")
    if repeated := [name for name in columns if name and columns.count(name) > 1]:
        raise InputError(f"{path} has several columns named {repeated[0]!r}. Give each a name of its own.")

    def refuse(line: int, problem: str) -> None:
        raise InputError(f"{path}, line {line}: {problem}. Mend or delete that line.")

    found = []
    for line, cells in table_rows(lines, header, refuse):
        if cells[0].startswith("#") or _names(cells) == columns:
            continue
        if len(cells) <= max(map(columns.index, required)):
            refuse(line, f"only {len(cells)} cells under a header of {len(columns)}")
        found.append((line, dict(zip(columns, map(str.strip, cells), strict=False))))
    has_decimal_comma = any("," in cells["lr"] + cells["loss"] for _, cells in found)
    return [Row(f"{path}, line {line}", cells, has_decimal_comma) for line, cells in found]


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().lstrip("#\ufeff ")).lower() for cell in cells]


def csv_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets the quote that makes it text."""
    if value is None or isinstance(value, int | float):
        return value
    text = spelled(value)
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
