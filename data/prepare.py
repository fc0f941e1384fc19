"""From files to a prepared folder."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from normlab.configs.command import progress_bar
from normlab.configs.schema import DataConfig
from normlab.configs.storage import file_sha256, write_json
from normlab.data import shards
from normlab.data.readers import read_documents
from normlab.data.split import Split, plan_split
from normlab.data.tokenizer import CharTokenizer, SentencePieceTokenizer, Tokenizer, given_tokenizer

log = logging.getLogger(__name__)

SAMPLE_CHARS = 16_000_000  # what a tokenizer is trained on, at most


def prepare(files: Sequence[Path], config: DataConfig, folder: Path) -> None:
    tokenizer = given_tokenizer(config.tokenizer)
    split = plan_split((document for path in files for document in read_documents(path, config)), config.val_fraction)
    tokenizer = tokenizer or _train_tokenizer(list(_sample(files, config, split)), config)
    tokenizer.save(folder / "tokenizer")

    dtype = shards.token_dtype(tokenizer.vocab_size)
    writers = {side: shards.ShardWriter(folder, side, dtype) for side in ("train", "val")}
    counts, documents = np.zeros(tokenizer.vocab_size, np.int64), 0
    end = np.array([] if tokenizer.end_id is None or split.cut is not None else [tokenizer.end_id], dtype)
    for path in progress_bar("tokenizing", iterable=files, unit="file", delay=1):
        for document in read_documents(path, config):
            side = None
            for side, text, first in split.pieces(document):
                ids = tokenizer.encode_array(text) if first else tokenizer.encode_continuation(text)
                writers[side].append(ids)
                if side == "train":
                    counts += np.bincount(ids, minlength=len(counts))
            if side:
                documents += 1
                writers[side].append(end)
                counts[end] += side == "train"

    np.save(folder / shards.COUNTS_FILE, counts)
    digests = [file_sha256(path) for writer in writers.values() for path in writer.paths]
    meta = {
        "vocab_size": tokenizer.vocab_size,
        "documents": documents,
        **{f"{side}_tokens": writer.tokens for side, writer in writers.items()},
        "dtype": dtype.name,
        "shards": {side: [path.name for path in writer.paths] for side, writer in writers.items()},
        "tokens_sha256": hashlib.sha256("".join(digests).encode()).hexdigest(),
    }
    write_json(folder / shards.META_FILE, meta, shards.FORMAT_VERSION)


def _train_tokenizer(sample: list[str], config: DataConfig) -> Tokenizer:
    if config.tokenizer == "char":
        return CharTokenizer.train(sample)
    log.info(f"Training a {config.vocab_size:,}-entry tokenizer on {sum(map(len, sample)):,} characters")
    tokenizer = SentencePieceTokenizer.train(sample, config.vocab_size)
    if tokenizer.vocab_size < config.vocab_size:
        log.warning(f"The corpus fills only {tokenizer.vocab_size:,} of the {config.vocab_size:,} tokenizer entries.")
    return tokenizer


def _sample(files: Sequence[Path], config: DataConfig, split: Split) -> Iterator[str]:
    """Training text for the tokenizer: all of a small corpus, else the head of each file in proportion to its size."""
    sizes = [path.stat().st_size for path in files]
    chars_per_byte, allowance = SAMPLE_CHARS / sum(sizes), 0.0
    for path, size in zip(files, sizes, strict=True):
        allowance += size * chars_per_byte
        if allowance <= 0:
            continue
        for piece in (piece for document in read_documents(path, config) for piece in split.pieces(document)):
            if piece.side == "train":
                yield piece.text
                allowance -= len(piece.text)
                if allowance <= 0:
                    break
