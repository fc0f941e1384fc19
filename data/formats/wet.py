"""Common Crawl's WET files: WARC records, of which those of type `conversion` hold a page's text."""

import itertools
from collections.abc import Iterator
from typing import IO

from normlab.common.errors import InputError
from normlab.data.files import SourceFile
from normlab.data.formats import records
from normlab.data.formats.records import Reading

MAGIC = b"WARC/1."
_BLOCK_BYTES = 1 << 20


def is_wet(file: SourceFile) -> bool:
    with file.open_bytes() as stream:
        return stream.read(len(MAGIC)) == MAGIC


def read_wet(reading: Reading) -> Iterator[str]:
    with reading.file.open_bytes() as file:
        for number in itertools.count(1):
            where = f"record {number}"
            header = _header(file)
            if header is None:
                return
            length = header.get(b"content-length", b"")
            if not (length.isdigit() and len(length) < 19):
                raise InputError(f"{reading.file}, {where}: no WARC header with a Content-Length. Fetch it again.")
            kind = header.get(b"warc-type")
            if kind == b"response":
                raise InputError(f"{reading.file} holds web pages as they were sent, not text. Use the WET files.")
            if int(length) > records.MAX_RECORD_CHARS:
                reading.skip_too_long(where)
                _skip(file, int(length))
                continue
            content = file.read(int(length))
            if len(content) < int(length):
                reading.broken(where, "the file ends inside it")
            elif kind == b"conversion":
                yield from _text(content, reading, where)


def _header(file: IO[bytes]) -> dict[bytes, bytes] | None:
    """None at the end of the file, and empty where something other than a record follows."""
    lines = iter(lambda: file.readline(_BLOCK_BYTES), b"")
    first = next(filter(bytes.strip, lines), None)
    if first is None:
        return None
    if not first.startswith(MAGIC):
        return {}
    fields = (line.lower().partition(b":") for line in itertools.takewhile(bytes.strip, lines))
    return {name.strip(): value.strip() for name, _, value in fields}


def _skip(file: IO[bytes], count: int) -> None:
    while count and (block := file.read(min(count, _BLOCK_BYTES))):
        count -= len(block)


def _text(content: bytes, reading: Reading, where: str) -> Iterator[str]:
    try:
        text = content.decode()
    except UnicodeError:
        reading.broken(where, "not valid UTF-8")
    else:
        yield from reading.text(text.replace("\r\n", "\n"), None, where)
