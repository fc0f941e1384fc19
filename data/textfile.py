"""Decoding files as people save them, in constant memory."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from normlab.configs.errors import InputError

COMPRESSED_SUFFIXES = (".gz",)
ENCODING_FLAG = "--encoding (data.encoding in a config)"

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        magic = file.read(4)
    return gzip.open(path) if magic.startswith(b"\x1f\x8b") else path.open("rb")


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """The file's text, with "\\n" for every kind of line end. An encoding is never guessed."""
    try:
        encoding = _encoding_of(path, encoding)
        with io.TextIOWrapper(open_bytes(path), encoding) as file:
            yield file
    except UnicodeError:
        raise InputError(
            f"{path}, line {_first_bad_line(path, encoding)}: not valid {encoding}. "
            f"Name the encoding with {ENCODING_FLAG}, such as cp1252 or shift_jis."
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Fetch it again.") from None


def _encoding_of(path: Path, named: str | None) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if named:
        try:
            "".encode(named)
        except LookupError:
            raise InputError(f"{named!r} is no known encoding. Try utf-8, cp1252, latin-1 or shift_jis.") from None
        return named
    if head.count(0) > len(head) // 50:
        raise InputError(
            f"{path} is binary, or UTF-16 without a byte order mark. "
            f"Leave it out, or name utf-16-le or utf-16-be with {ENCODING_FLAG}."
        )
    return "utf-8"


def _first_bad_line(path: Path, encoding: str | None) -> int:
    decoder, line = codecs.getincrementaldecoder(encoding or "utf-8")(), 1
    with open_bytes(path) as file:
        try:
            while part := file.readline(1 << 20):
                line += decoder.decode(part).count("\n")
        except UnicodeError:
            pass
    return line
