"""The tokens to score, in flat memory, with the bytes of text that they stand for."""

import itertools
import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from normlab.configs.errors import InputError
from normlab.configs.schema import DataConfig
from normlab.data import shards
from normlab.data.corpus import is_tokenized, open_tokenized
from normlab.data.documents import pieces
from normlab.data.readers import read_documents
from normlab.data.records import Reading, Tally
from normlab.data.sources import find_files
from normlab.data.text_stream import TextStream
from normlab.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)

CHUNK_TOKENS = 1 << 14


class Chunk(NamedTuple):
    ids: np.ndarray
    bytes: int


def open_chunks(config: DataConfig, tokenizer: Tokenizer) -> Iterator[Chunk]:
    """The first chunk is read at once, so that a wrong source is refused before the model is loaded."""
    parts = itertools.chain.from_iterable([_of_source(name, config, tokenizer) for name in config.sources])
    chunks = _capped(_with_ends_between(parts, tokenizer), config.max_tokens, tokenizer)
    return itertools.chain(list(itertools.islice(chunks, 1)), chunks)


def text_bytes(ids: np.ndarray, tokenizer: Tokenizer) -> int:
    """Of tokens that may begin or end inside a character. Such a part counts as one byte."""
    return len(tokenizer.decode(ids.tolist()).replace("\ufffd", "?").encode())


def _of_source(name: str, config: DataConfig, tokenizer: Tokenizer) -> Iterator[Chunk | None]:
    """None ends a document."""
    if not is_tokenized(name):
        return _of_files(find_files([name], config), config, tokenizer)
    prepared = open_tokenized(name, config.model_copy(update={"max_tokens": None}), tokenizer)
    if prepared.tokenizer.sha256 != tokenizer.sha256:
        raise InputError(f"{name} holds the tokens of another tokenizer than the model's. Give --data the text itself.")
    return _of_tokens(prepared.val, tokenizer)


def _of_files(files: list, config: DataConfig, tokenizer: Tokenizer) -> Iterator[Chunk | None]:
    tally = Tally()
    for document in (document for file in files for document in read_documents(Reading(file, config, tally))):
        for number, text in enumerate(pieces(document)):
            yield Chunk(tokenizer.encode_pieces([text], [number == 0])[0], len(text.encode()))
        yield None
    if tally.skipped_records or tally.empty_records:
        log.warning(f"Left out {tally.skipped_records:,} broken and {tally.empty_records:,} empty record(s).")


def _of_tokens(stream: shards.TokenStream, tokenizer: Tokenizer) -> Iterator[Chunk | None]:
    text = TextStream(tokenizer)
    for start in range(0, len(stream), CHUNK_TOKENS):
        ids = stream.read(start, CHUNK_TOKENS)
        yield Chunk(ids, len(text.add(ids.tolist(), is_last=start + CHUNK_TOKENS >= len(stream)).encode()))
    yield None


def _with_ends_between(chunks: Iterator[Chunk | None], tokenizer: Tokenizer) -> Iterator[Chunk]:
    last, has_ended = tokenizer.end_id, False
    for chunk in chunks:
        if chunk is None:
            has_ended = True
        elif len(chunk.ids):
            if has_ended and tokenizer.end_id not in (None, last):
                yield Chunk(np.array([tokenizer.end_id]), 0)
            yield chunk
            last, has_ended = chunk.ids[-1], False


def _capped(chunks: Iterator[Chunk], max_tokens: int | None, tokenizer: Tokenizer) -> Iterator[Chunk]:
    room = max_tokens or 1 << 62
    for chunk in chunks:
        yield chunk if len(chunk.ids) <= room else Chunk(chunk.ids[:room], text_bytes(chunk.ids[:room], tokenizer))
        room -= len(chunk.ids)
        if room <= 0:
            return
