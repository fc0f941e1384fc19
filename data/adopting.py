"""A prepared folder for tokens that the user brings. They stay where they are, and are read through once."""

import hashlib
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO

import numpy as np

from normlab.common.command import progress_bar
from normlab.common.cores import usable_cores
from normlab.common.errors import InputError
from normlab.common.storage import file_sha256, sync
from normlab.configs.schema import DataConfig
from normlab.data import shards
from normlab.data.damage import is_blank, joint_sha256
from normlab.data.files import TOKEN_DTYPE_FLAG, SourceFile
from normlab.data.formats import nanogpt
from normlab.data.formats.token_files import LLMC_HEADER_BYTES, read_tokens
from normlab.data.named_splits import NamedSplit
from normlab.data.spans import BLOCK_TOKENS, Span, count_tokens, cut_spans
from normlab.data.tokenizer import Tokenizer
from normlab.data.tokenizing import token_room

log = logging.getLogger(__name__)

MAX_ID = shards.MAX_VOCAB_SIZE - 1
BLANK_TOKENS = 64  # a shorter file may be all zeros by chance


@dataclass
class _Scan:
    digests: list[str]
    counts: np.ndarray  # up to the largest id


def adopt_tokens(
    files: NamedSplit, config: DataConfig, given: Tokenizer | None, folder: Path, recipe: str, copy: bool
) -> None:
    """With `copy`, the folder gets shards of its own. Without, only what cannot be memory-mapped is copied."""
    output = shards.output_folder(folder)
    output.claim(shards.DECODED_FILE)
    with (folder / shards.DECODED_FILE).open("wb") as decoded:
        sides = _find_sides(files, config, decoded)
    scans = {side: _scan_side(spans) for side, spans in sides.items()}
    largest = max(len(scan.counts) for scan in scans.values()) - 1
    tokenizer = nanogpt.tokenizer_of(files.train[0], given, largest)
    shards.save_tokenizer(folder, tokenizer)
    sha256 = joint_sha256(digest for scan in scans.values() for digest in scan.digests)
    facts = {"documents": None, "recipe": recipe}
    if copy:
        dtype = shards.token_dtype(tokenizer.vocab_size)
        paths = {side: _copy(spans, shards.ShardWriter(folder, side, dtype)) for side, spans in sides.items()}
        output.remove(shards.DECODED_FILE)
        shards.finish_folder(folder, tokenizer, dtype, paths, facts | {"source_sha256": sha256})
        return
    decoded_path = folder / shards.DECODED_FILE
    sync(decoded_path)
    counts = np.pad(scans["train"].counts, (0, tokenizer.vocab_size - len(scans["train"].counts)))
    meta = {
        "vocab_size": tokenizer.vocab_size,
        **{f"{side}_tokens": count_tokens(spans) for side, spans in sides.items()},
        **facts,
        "spans": {side: shards.spans_to_json(spans, folder) for side, spans in sides.items()},
        "decoded_sha256": joint_sha256([file_sha256(decoded_path)]) if decoded_path.stat().st_size else None,
        "tokens_sha256": sha256,
    }
    shards.write_meta(folder, meta, counts)


def check_ids(ids: np.ndarray, path: Path | SourceFile) -> None:
    if len(ids) and not 0 <= ids.min() <= ids.max() <= MAX_ID:
        wrong = ids.min() if ids.min() < 0 else ids.max()
        raise InputError(
            f"{path} holds {wrong}, and token ids lie between 0 and {MAX_ID:,}. It is damaged or holds labels; "
            f"if it has no header, check {TOKEN_DTYPE_FLAG}."
        )


def _find_sides(files: NamedSplit, config: DataConfig, decoded: IO[bytes]) -> dict[str, list[Span]]:
    """Without files of its own, validation is the end of the tokens, so that it does not depend on their format."""
    room = token_room(config)
    if not files.val:
        room = {"train": sum(room.values()), "val": 0}
    val_files = set(files.val)
    sides: dict[str, list[Span]] = {"train": [], "val": []}
    for file, tokens in read_tokens([*files.val, *files.train], config):
        side = "val" if file in val_files else "train"
        if room[side]:
            span = tokens if isinstance(tokens, Span) else _keep(tokens, file, decoded)
            taken, _ = cut_spans([span], room[side])
            sides[side] += taken
            room[side] -= count_tokens(taken)
        if not room["train"]:
            break
    if not files.val:
        total = count_tokens(sides["train"])
        val_tokens = max(round(total * config.val_fraction), 2)
        sides["train"], sides["val"] = cut_spans(sides["train"], max(total - val_tokens, 0))
        log.info(f"No file is named for validation, so it is the last {val_tokens:,} tokens (data.val_fraction).")
    if not sides["train"]:
        raise InputError(f"{files.train[0]} leaves no tokens to train on. Use more, or lower data.val_fraction.")
    return sides


def _keep(ids: np.ndarray, file: SourceFile, decoded: IO[bytes]) -> Span:
    check_ids(ids, file)
    span = Span(Path(decoded.name), shards.DECODED_DTYPE, decoded.tell(), len(ids))
    decoded.write(ids.astype(shards.DECODED_DTYPE).data)
    return span


def _scan_side(spans: Sequence[Span]) -> _Scan:
    by_file = [list(group) for _, group in groupby(spans, lambda span: span.path)]
    total = _Scan([], np.zeros(0, np.int64))
    bar = progress_bar("counting tokens", total=len(by_file), unit="file", delay=1)
    with bar, ThreadPoolExecutor(usable_cores()) as pool:
        for scan in pool.map(_scan_file, by_file):
            total.digests += scan.digests
            total.counts = _add_counts(total.counts, scan.counts)
            bar.update()
    return total


def _scan_file(spans: list[Span]) -> _Scan:
    dtype = spans[0].dtype
    # The same bytes at another width are other tokens. 16-bit ones are hashed as a prepared folder's shards are.
    digest = hashlib.sha256(b"" if dtype == nanogpt.DTYPE else dtype.str.encode())
    counts = np.zeros(0, np.int64)
    for span in spans:
        for ids in span.blocks():
            is_file_head = span.offset <= LLMC_HEADER_BYTES and len(ids) == span.tokens
            is_telling = len(ids) == BLOCK_TOKENS or (is_file_head and len(ids) >= BLANK_TOKENS)
            if is_telling and is_blank(ids):
                raise InputError(f"{span.path} is damaged: {len(ids):,} tokens in a row are blank. Copy it again.")
            check_ids(ids, span.path)
            digest.update(ids.data)
            counts = _add_counts(counts, np.bincount(ids.astype(np.int64)))
    return _Scan([digest.hexdigest()], counts)


def _add_counts(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shorter, longer = sorted((first, second), key=len)
    longer[: len(shorter)] += shorter
    return longer


def _copy(spans: Sequence[Span], writer: shards.ShardWriter) -> list[Path]:
    for span in spans:
        for ids in span.blocks():
            writer.append(ids)
    writer.close()
    return writer.paths
