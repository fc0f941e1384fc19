"""The tokens to score, in flat memory, with the bytes of text that they stand for."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from normlab.configs.schema import DataConfig
from normlab.data import nanogpt
from normlab.data.corpus import is_prepared
from normlab.data.files import SourceFile, pieces
from normlab.data.readers import read_documents
from normlab.data.records import Reading, Tally
from normlab.data.shards import Prepared
from normlab.data.sources import find_token_files, held_out_files
from normlab.data.spans import Span
from normlab.data.token_files import read_tokens
from normlab.data.token_import import check_ids
from normlab.data.tokenizer import TextStream, Tokenizer
from normlab.util.console import counted
from normlab.util.errors import InputError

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
    if is_prepared(name):
        prepared = Prepared(Path(name).expanduser())
        _check_tokenizer(name, prepared.tokenizer, tokenizer)
        return _of_tokens((ids for span in prepared.val.spans for ids in span.blocks()), tokenizer)
    files = held_out_files(name, config)
    if not find_token_files(name, config):
        return _of_files(files, config, tokenizer)
    stated = nanogpt.stated_tokenizer(files[0])
    if stated and stated.kind != "ids":
        _check_tokenizer(name, stated, tokenizer)
    return _of_tokens(_ids_of_files(files, config, tokenizer), tokenizer)


def _check_tokenizer(name: str, own: Tokenizer, models: Tokenizer) -> None:
    if own.sha256 != models.sha256:
        raise InputError(f"{name} holds the tokens of another tokenizer than the model's. Give --data the text itself.")


def _ids_of_files(files: list[SourceFile], config: DataConfig, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    for file, tokens in read_tokens(files, config):
        for ids in tokens.blocks() if isinstance(tokens, Span) else [tokens]:
            check_ids(ids, file)
            if len(ids) and ids.max() >= tokenizer.vocab_size:
                raise InputError(f"{file} has id {ids.max()}, which the model lacks. Give --data the text itself.")
            yield ids.astype(np.int64)


def _of_files(files: list[SourceFile], config: DataConfig, tokenizer: Tokenizer) -> Iterator[Chunk | None]:
    tally = Tally()
    for document in (document for file in files for document in read_documents(Reading(file, config, tally))):
        for number, text in enumerate(pieces(document)):
            yield Chunk(tokenizer.encode_pieces([text], [number == 0])[0], len(text.encode()))
        yield None
    if tally.skipped_records or tally.empty_records:
        log.warning(f"Left out {tally.skipped_records:,} broken and {counted(tally.empty_records, 'empty record')}.")


def _of_tokens(blocks: Iterable[np.ndarray], tokenizer: Tokenizer) -> Iterator[Chunk | None]:
    text = TextStream(tokenizer)
    parts = (ids[start : start + CHUNK_TOKENS] for ids in blocks for start in range(0, len(ids), CHUNK_TOKENS))
    for ids, following in itertools.pairwise(itertools.chain(parts, [np.empty(0)])):
        yield Chunk(ids, len(text.add(ids.tolist(), is_last=not len(following)).encode()))
    yield None


def _with_ends_between(chunks: Iterator[Chunk | None], tokenizer: Tokenizer) -> Iterator[Chunk]:
    last = tokenizer.end_id
    has_ended = False
    for chunk in chunks:
        if chunk is None:
            has_ended = True
        elif len(chunk.ids):
            if has_ended and tokenizer.end_id not in (None, last):
                yield Chunk(np.array([tokenizer.end_id]), 0)
            yield chunk
            last = chunk.ids[-1]
            has_ended = False


def _capped(chunks: Iterator[Chunk], max_tokens: int | None, tokenizer: Tokenizer) -> Iterator[Chunk]:
    room = max_tokens or 1 << 62
    for chunk in chunks:
        yield chunk if len(chunk.ids) <= room else Chunk(chunk.ids[:room], text_bytes(chunk.ids[:room], tokenizer))
        room -= len(chunk.ids)
        if room <= 0:
            return
