"""Which text is kept for validation.

A document's side follows from the hash of its text, so identical documents lie on the same side.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from normlab.configs.errors import InputError
from normlab.data.documents import Document, pieces

SURVEYED_DOCUMENTS = 10_000
Side = Literal["train", "val"]


class Piece(NamedTuple):
    side: Side
    text: str
    first: bool  # of its document
    last: bool


@dataclass(frozen=True)
class Split:
    val_fraction: float
    chosen: frozenset[int] | None = None  # in a small corpus, the hashes that go to validation
    cut: int | None = None  # in a corpus of one document, the character where validation starts

    def pieces(self, document: Document) -> Iterator[Piece]:
        side = self._side(document) if self.cut is None else "train"
        start = 0
        for text, following in itertools.pairwise(itertools.chain(pieces(document), [""])):
            kept = len(text) if self.cut is None else max(self.cut - start, 0)
            if kept:
                yield Piece(side, text[:kept], start == 0, not following and kept >= len(text))
            if kept < len(text):
                yield Piece("val", text[kept:], start + kept == 0, not following)
            start += len(text)

    def _side(self, document: Document) -> Side:
        digest, _ = _fingerprint(document)
        is_val = digest < self.val_fraction * 2**64 if self.chosen is None else digest in self.chosen
        return "val" if is_val else "train"


def plan_split(documents: Iterable[Document], val_fraction: float, may_pick: bool = True) -> Split:
    """Among many documents a threshold on the hash gives the right share. Among few, they are picked to fit it."""
    sizes: dict[int, int] = {}
    length = 0
    for document in documents:
        digest, size = _fingerprint(document)
        if size:
            sizes[digest], length = sizes.get(digest, 0) + size, size
        if len(sizes) > (SURVEYED_DOCUMENTS if may_pick else 1):
            return Split(val_fraction)
    if not sizes:
        raise InputError("The source holds no text. Check its path and its text field.")
    if len(sizes) == 1:
        return Split(val_fraction, cut=int(length * (1 - val_fraction)))
    missing = val_fraction * sum(sizes.values())
    chosen: set[int] = set()
    for digest in sorted(sizes):
        if sizes[digest] < 2 * missing and len(chosen) < len(sizes) - 1:  # taking it comes nearer the share
            chosen.add(digest)
            missing -= sizes[digest]
    return Split(val_fraction, chosen=frozenset(chosen or {min(sizes, key=lambda digest: (sizes[digest], digest))}))


def _fingerprint(document: Document) -> tuple[int, int]:
    digest, size = hashlib.blake2b(digest_size=8), 0
    for text in [document] if isinstance(document, str) else pieces(document):
        digest.update(text.encode())
        size += len(text)
    return int.from_bytes(digest.digest()), size
