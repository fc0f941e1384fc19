"""CSV and TSV, every cell as the text it is. Not through `datasets`, which retypes `007` and `NA`."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator
from typing import Any

from normlab.data.formats.records import Reading

log = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
HEADER_LINES = 50  # how far down a header is looked for
SURVEYED_LINES = 1000
_NO_SEPARATOR = "\x1f"  # one column: a comma in it is text


def read_csv(reading: Reading) -> Iterator[str]:
    csv.field_size_limit(reading.max_parsed_chars)
    with reading.file.open_text(reading.config.encoding) as file:
        lines = reading.lines(file)
        head = list(itertools.islice(lines, SURVEYED_LINES))
        if not any(line.strip() for line in head):
            return
        above, dialect = _find_header(head, reading)
        if titles := [line for line in head[:above] if line.strip(SEPARATORS + " \n") and not line.startswith("sep=")]:
            log.warning(f"{reading.file}: left out {len(titles)} line(s) above the header.")
        rows = csv.reader(itertools.chain(head[above:], lines), strict=True, **dialect)
        header = next(rows)
        column = header.index(reading.text_field(header))
        width = max(index for index, name in enumerate(header) if name.strip()) + 1
        while True:
            where = f"line {above + rows.line_num + 1}"
            try:
                row = next(rows, None)
            except csv.Error as error:
                if "field limit" in str(error):
                    raise reading.too_long(where) from None
                reading.broken(where, f"the quotes do not match ({error})")
                continue
            if row is None:
                return
            if row == header or not "".join(row).strip():  # files that were joined repeat their header
                continue
            if len(row) < width or "".join(row[len(header) :]).strip():
                reading.broken(where, f"{len(row)} cell(s) under a header of {len(header)}")
            else:
                yield from reading.text(row[column], header[column], where)


def _find_header(head: list[str], reading: Reading) -> tuple[int, dict[str, Any]]:
    """The header's line and the dialect: the first line with a text column, of those the one with the most cells."""
    found: list[tuple[int, int, str]] = []
    for number, line in enumerate(head[:HEADER_LINES]):
        for separator in SEPARATORS:
            cells = _cells(line, separator)
            if reading.candidates(cells):
                found.append((number, len(cells), separator if len(cells) > 1 else _NO_SEPARATOR))
    if not found:
        tables = (_cells(line, separator) for line in head[:HEADER_LINES] for separator in SEPARATORS)
        first_row = next((cells for cells in tables if sum(map(bool, cells)) > 1), None)
        reading.text_field(first_row or [next(filter(str.strip, head)).strip()])  # raises
    number, _, separator = found[0]
    if separator == _NO_SEPARATOR:  # it may be a title that says "Text", above the real header
        tables_below = (each for each in found if each[1] > 1 and _fits(head[each[0] :], each[2], each[1]))
        number, _, separator = next(tables_below, found[0])
    dialect: dict[str, Any] = {"delimiter": separator}
    if all(cell.startswith(" ") for cell in head[number].split(separator)[1:] or [""]):
        dialect["skipinitialspace"] = True  # typed as `id, text`
    if separator in "\t|" + _NO_SEPARATOR and _has_bare_quotes(head[number:], separator):
        dialect["quoting"] = csv.QUOTE_NONE
    return number, dialect


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True), [])


def _fits(lines: list[str], separator: str, width: int) -> bool:
    return all(len(row) == width for row in itertools.islice(filter(None, csv.reader(lines, delimiter=separator)), 5))


def _has_bare_quotes(lines: list[str], separator: str) -> bool:
    """Many TSV files quote nothing, so that a quotation mark is text. They are no valid CSV, yet split evenly."""
    cell = rf'(?:"(?:[^"]++|"")*+(?:"|\Z)|[^"\n{separator}]*+)'  # the last may go on past these lines
    is_valid_csv = re.fullmatch(rf"{cell}(?:[\n{separator}]{cell})*+", "".join(lines))
    return not is_valid_csv and len({line.count(separator) for line in lines if line.strip()}) == 1
