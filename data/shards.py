"""A prepared folder: token shards, their tokenizer and meta.json."""

import bisect
import hashlib
import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from normlab.configs.cores import usable_cores
from normlab.configs.errors import InputError
from normlab.configs.storage import Json, read_json, sync, write_json
from normlab.data.tokenizer import INFO_FILE, Tokenizer
from normlab.data.tokenizer_files import load_tokenizer

FORMAT_VERSION = 1
META_FILE = "meta.json"  # written last: a folder without it is unfinished
PROGRESS_FILE = "unfinished.json"  # written first, and removed last
TOKENIZER_FOLDER = "tokenizer"
SIDES = ("train", "val")
COUNTS_FILE = "train_counts.npy"
SHARD_TOKENS = 1 << 31


def is_ours(folder: Path) -> bool:
    """A prepared folder, finished or not."""
    is_finished = (folder / META_FILE).is_file() and (folder / TOKENIZER_FOLDER / INFO_FILE).is_file()
    return is_finished or (folder / PROGRESS_FILE).is_file()


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def shard_path(folder: Path, side: str, index: int) -> Path:
    return folder / f"{side}-{index:05d}.bin"


class TokenStream:
    """Memory-mapped shards, read as one sequence."""

    def __init__(self, paths: Sequence[Path], dtype: np.dtype) -> None:
        self.paths, self.dtype = list(paths), dtype
        self._starts = [0, *itertools.accumulate(path.stat().st_size // dtype.itemsize for path in paths)]
        self._maps: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        """`count` tokens, or fewer at the end of the stream."""
        index = bisect.bisect_right(self._starts, start) - 1
        if index == len(self.paths):
            return np.empty(0, self.dtype)
        offset = start - self._starts[index]
        tokens = self._shard(index)[offset : offset + count]
        if len(tokens) == count:
            return tokens
        return np.concatenate([tokens, self.read(start + len(tokens), count - len(tokens))])

    def _shard(self, index: int) -> np.ndarray:
        if index not in self._maps:
            if len(self._maps) >= 512:  # each map holds a file descriptor
                del self._maps[next(iter(self._maps))]
            self._maps[index] = np.asarray(np.memmap(self.paths[index], self.dtype, "r"))
        return self._maps[index]


class Prepared:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / META_FILE).is_file():
            raise InputError(f"{folder} is only half prepared. Run the same normlab prepare command to finish it.")
        self.meta = read_json(folder / META_FILE, FORMAT_VERSION)
        self.tokenizer = load_tokenizer(folder / TOKENIZER_FOLDER)
        self.sha256: str = self.meta["tokens_sha256"]
        self.train, self.val = self._stream("train"), self._stream("val")

    def train_counts(self) -> np.ndarray:
        return np.load(self.folder / COUNTS_FILE)

    def _stream(self, side: str) -> TokenStream:
        paths = [self.folder / name for name in self.meta["shards"][side]]
        stream = TokenStream([path for path in paths if path.is_file()], np.dtype(self.meta["dtype"]).newbyteorder("<"))
        if len(stream) != self.meta[f"{side}_tokens"]:
            raise InputError(f"{self.folder} lacks some of its {side} tokens. Delete the folder and prepare it again.")
        return stream


class ShardWriter:
    """Appends to one side's shards, after the `tokens` that are known to be there."""

    def __init__(self, folder: Path, side: str, dtype: np.dtype, tokens: int = 0) -> None:
        self.folder, self.side, self.dtype, self.tokens = folder, side, dtype, tokens
        self._file: IO[bytes] | None = None
        for surplus in set(folder.glob(f"{side}-*.bin")) - set(self.paths):
            surplus.unlink()
        if tokens % SHARD_TOKENS:
            os.truncate(self.paths[-1], tokens % SHARD_TOKENS * dtype.itemsize)

    @property
    def paths(self) -> list[Path]:
        return [shard_path(self.folder, self.side, index) for index in range(-(-self.tokens // SHARD_TOKENS))]

    def append(self, tokens: np.ndarray) -> None:
        while len(tokens):
            index, used = divmod(self.tokens, SHARD_TOKENS)
            head, tokens = tokens[: SHARD_TOKENS - used], tokens[SHARD_TOKENS - used :]
            if not (used and self._file):
                self.close()
                self._file = shard_path(self.folder, self.side, index).open("ab", buffering=1 << 20)
            self._file.write(head.astype(self.dtype, copy=False).data)
            self.tokens += len(head)

    def sync(self) -> None:
        if self._file:
            self._file.flush()
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self.sync()
        if self._file:
            self._file.close()
        self._file = None


def finish_folder(
    folder: Path, tokenizer: Tokenizer, dtype: np.dtype, paths: dict[str, list[Path]], facts: Json
) -> None:
    """Count and hash the shards, and write meta.json."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        scans = {side: list(pool.map(partial(_scan, dtype, tokenizer.vocab_size), paths[side])) for side in SIDES}
    counts = {side: sum((each for _, each in scans[side]), np.zeros(tokenizer.vocab_size, np.int64)) for side in SIDES}
    np.save(folder / COUNTS_FILE, counts["train"])
    sync(folder / COUNTS_FILE)
    digests = "".join(digest for side in SIDES for digest, _ in scans[side])
    meta = {
        "vocab_size": tokenizer.vocab_size,
        **{f"{side}_tokens": int(counts[side].sum()) for side in SIDES},
        **facts,
        "dtype": dtype.name,
        "shards": {side: [path.name for path in paths[side]] for side in SIDES},
        "tokens_sha256": hashlib.sha256(digests.encode()).hexdigest(),
    }
    write_json(folder / META_FILE, meta, FORMAT_VERSION)
    (folder / PROGRESS_FILE).unlink()


def _scan(dtype: np.dtype, vocab_size: int, path: Path) -> tuple[str, np.ndarray]:
    digest, counts = hashlib.sha256(), np.zeros(vocab_size, np.int64)
    with path.open("rb") as file:
        while block := file.read(1 << 21):
            digest.update(block)
            counts += np.bincount(np.frombuffer(block, dtype), minlength=vocab_size)
    return digest.hexdigest(), counts
