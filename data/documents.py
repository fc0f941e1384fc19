"""A document, and the short pieces in which it is tokenized."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from normlab.data.files import SourceFile

PIECE_CHARS = 1 << 14
_UP_TO_A_SPACE = re.compile(r".*\S(?= )", re.DOTALL)
_UP_TO_A_LINE_END = re.compile(r".*\n(?=\S)", re.DOTALL)


@dataclass(frozen=True)
class TextFile:
    """A document that may be too large to hold."""

    file: SourceFile
    encoding: str | None


Document = str | TextFile


def pieces(document: Document) -> Iterator[str]:
    """Cut between a word and a space, where no token reaches across; in text without spaces, after a line."""
    if isinstance(document, str) and len(document) <= PIECE_CHARS:
        if document:
            yield document
        return
    rest = ""
    for block in _blocks(document):
        rest += block
        while len(rest) > PIECE_CHARS:
            head = _UP_TO_A_SPACE.match(rest, 0, PIECE_CHARS) or _UP_TO_A_LINE_END.match(rest, 0, PIECE_CHARS)
            cut = head.end() if head else PIECE_CHARS
            yield rest[:cut]
            rest = rest[cut:]
    if rest:
        yield rest


def _blocks(document: Document) -> Iterator[str]:
    if isinstance(document, str):
        yield from (document[start : start + PIECE_CHARS] for start in range(0, len(document), PIECE_CHARS))
    else:
        with document.file.open_text(document.encoding) as file:
            yield from iter(lambda: file.read(PIECE_CHARS), "")
