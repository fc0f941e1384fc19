"""CSV files, as W&B, TensorBoard, Lightning and spreadsheets save them."""

import csv
import itertools
import re
from dataclasses import dataclass
from typing import IO

from normlab.common.errors import InputError
from normlab.runs.logs.keys import may_be_loss, step_key
from normlab.runs.logs.tables import ABSENT, Table, wanted_keys

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_JSON_FIELD = re.compile(r"""["']\s*:""")


@dataclass(frozen=True)
class Header:
    line: int  # from 1
    delimiter: str


def find_header(head: str, loss_key: str | None) -> Header | None:
    """The first line that names a step column or, failing that, a loss column. A title may stand above it."""
    with_loss = []
    for number, line in enumerate(head.split("\n")[:_TITLE_LINES], 1):
        if _JSON_FIELD.search(line):
            continue
        delimiter = max(_DELIMITERS, key=re.sub(r'"[^"]*"', "", line).count)
        try:
            keys = [key.strip() for key in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
        except csv.Error:
            continue
        if step_key(keys) and len(keys) > 1:
            return Header(number, delimiter)
        if any(may_be_loss(key, loss_key) and len(key.split()) <= 3 for key in keys):
            with_loss.append(Header(number, delimiter))
    return with_loss[0] if with_loss else None


def read_csv(file: IO[str], header: Header, source: str, loss_key: str | None) -> Table:
    lines = itertools.islice(file, header.line - 1, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    first_row = next(reader)
    keys = [key.strip() for key in first_row]
    columns: dict[str, list[str]] = {key: [] for key in wanted_keys(keys, loss_key)}
    if repeated := [key for key in columns if keys.count(key) > 1]:
        raise InputError(f"{source} has several columns named {repeated[0]!r}. Give each a name of its own.")
    places = [(keys.index(key), cells) for key, cells in columns.items()]
    try:
        for row in reader:
            if len(row) < len(keys):
                row += [ABSENT] * (len(keys) - len(row))
            elif len(row) > len(keys) and any(row[len(keys) :]):
                raise csv.Error(f"{len(row)} cells under a header of {len(keys)}")
            if row == first_row:  # a restarted trainer writes its header again
                row = [ABSENT] * len(keys)
            for place, cells in places:
                cells.append(row[place])
    except csv.Error as error:
        line = header.line - 1 + reader.line_num
        raise InputError(f"{source}, line {line}: {error}. Mend or delete that line.") from None
    has_decimal_comma = header.delimiter != "," and any(
        "," in cell for key, cells in columns.items() if key != step_key(keys) for cell in cells[:1000]
    )
    return Table(source, keys, columns, header.line + 1, has_decimal_comma)
