"""JSON and JSON Lines. Not through `datasets`, whose reader rewrites text that looks like a date."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from normlab.common.errors import InputError
from normlab.data.formats.records import Reading

_BLOCK_CHARS = 1 << 20
SEARCHED_RECORDS = 10_000  # for the first that has a text field
_BLANKS = re.compile(r"[\s\ufeff]*")


def is_a_record(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def read_json_lines(reading: Reading) -> Iterator[str]:
    def values() -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(reading.lines(file, are_records=True), 1):
            if line.isspace():
                continue
            try:
                value = json.loads(line.removeprefix("\ufeff"))  # files that were joined keep their marks
            except (ValueError, RecursionError) as error:
                reading.broken(f"line {number}", f"not JSON ({getattr(error, 'msg', 'it nests too deeply')})")
            else:
                yield number, value

    with reading.file.open_text(reading.config.encoding) as file:
        yield from _texts(reading, values())


def read_json(reading: Reading) -> Iterator[str]:
    """A list of records, records one after another, or an object around one list of them."""
    with reading.file.open_text(reading.config.encoding) as file:
        is_lines = is_a_record(file.readline(_BLOCK_CHARS)) and file.read(_BLOCK_CHARS).strip()
    if is_lines:  # many corpora call it .json; by line, a broken record can be skipped
        yield from read_json_lines(reading)
        return
    with reading.file.open_text(reading.config.encoding) as file:
        yield from _texts(reading, _Stream(file, reading).records())


def _texts(reading: Reading, values: Iterable[tuple[int, Any]]) -> Iterator[str]:
    name = None
    lacking: list[int] = []  # the lines of the records before the first with a text field
    first_fields: list[str] = []
    for line, record in values:
        if isinstance(record, dict):
            if name is None and not reading.candidates(list(record)):
                first_fields = first_fields or list(record)
                lacking.append(line)
                if len(lacking) > SEARCHED_RECORDS:
                    break
                continue
            name = name or reading.text_field(list(record))
            while lacking:
                reading.broken(f"line {lacking.pop(0)}", f"{name!r} holds no text")
            yield from reading.text(record.get(name), name, f"line {line}")
        elif isinstance(record, str):
            yield from reading.text(record, None, f"line {line}")
        else:
            reading.broken(f"line {line}", "not a JSON object")
    if lacking:
        reading.text_field(first_fields)  # raises


class _Stream:
    """The values of a JSON file, one at a time and with their lines, which the standard parser cannot give."""

    def __init__(self, file: IO[str], reading: Reading) -> None:
        self.file = file
        self.reading = reading
        self.buffer = ""
        self.at = 0
        self.line = 1

    def records(self) -> Iterator[tuple[int, Any]]:
        while start := self._peek():
            if start == "[":
                yield from self._list()
            elif start == "{":
                yield from self._object()
            else:
                yield self.line, self._value()

    def _list(self) -> Iterator[tuple[int, Any]]:
        for _ in self._members("]"):
            yield self.line, self._value()

    def _object(self) -> Iterator[tuple[int, Any]]:
        """Itself a record, unless a list of records comes before any text field."""
        fields: dict[str, Any] = {}
        line = self.line
        wraps = None
        for _ in self._members("}"):
            name = str(self._value())
            self._take(":")
            if self._peek() != "[" or self.reading.candidates(list(fields)):
                fields[name] = self._value()
                continue
            for place, item in self._list():
                is_record = isinstance(item, dict) and self.reading.candidates(list(item))
                if is_record and wraps not in (None, name):
                    raise InputError(f"{self.reading.file} has records in {wraps!r} and in {name!r}. Save one list.")
                if is_record or wraps == name or (isinstance(item, str) and self.reading.candidates([name])):
                    wraps = name
                    yield place, item
                elif isinstance(item, dict):
                    fields.update(dict.fromkeys(item))  # so that a message can offer these names too
        if wraps is None or self.reading.candidates(list(fields)):
            yield line, fields

    def _members(self, closer: str) -> Iterator[None]:
        self._take("[{")
        while self._peek() != closer:
            yield
            if self._peek() != closer:
                self._take(",")
        self._take(closer)

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.buffer, self.at)
            except RecursionError:
                raise self._refusal("it nests too deeply") from None
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if not (may_be_cut and self._read_more()):
                    self._advance(error.pos)
                    raise self._refusal(error.msg) from None
            else:
                if end < len(self.buffer) - 16 or not self._read_more():  # a number may go on in the next block
                    self._advance(end)
                    return value

    def _peek(self) -> str:
        while True:
            self._advance(_BLANKS.match(self.buffer, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.buffer) or not self._read_more():
                return self.buffer[self.at : self.at + 1]

    def _take(self, expected: str) -> None:
        if not self._peek() or self._peek() not in expected:
            raise self._refusal(f"expecting {expected!r}")
        self.at += 1

    def _advance(self, end: int) -> None:
        self.line += self.buffer.count("\n", self.at, end)
        self.at = end

    def _read_more(self) -> bool:
        held = len(self.buffer) - self.at
        if held > self.reading.max_parsed_chars:
            raise self.reading.too_long(f"line {self.line}")
        if more := self.file.read(max(held, _BLOCK_CHARS)):
            self.buffer = self.buffer[self.at :] + more
            self.at = 0
        return bool(more)

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{self.reading.file}, line {self.line}: not JSON ({problem}). Mend the file.")
