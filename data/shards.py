"""A prepared folder: token shards, their tokenizer and meta.json."""

import bisect
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from normlab.configs.errors import InputError
from normlab.configs.storage import read_json
from normlab.data.tokenizer import load_tokenizer

FORMAT_VERSION = 1
META_FILE = "meta.json"  # written last: a folder without it is unfinished
COUNTS_FILE = "train_counts.npy"
SHARD_TOKENS = 1 << 31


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
        self.meta = read_json(folder / META_FILE, FORMAT_VERSION)
        self.tokenizer = load_tokenizer(folder / "tokenizer")
        self.sha256: str = self.meta["tokens_sha256"]
        self.train, self.val = self._stream("train"), self._stream("val")

    def unigram_losses(self) -> np.ndarray:
        """What each token costs, in nats, a model that knows only the training counts (add-one smoothed)."""
        counts = np.load(self.folder / COUNTS_FILE) + 1.0
        return np.log(counts.sum() / counts)

    def _stream(self, side: str) -> TokenStream:
        paths = [self.folder / name for name in self.meta["shards"][side]]
        stream = TokenStream([path for path in paths if path.is_file()], np.dtype(self.meta["dtype"]).newbyteorder("<"))
        if len(stream) != self.meta[f"{side}_tokens"]:
            raise InputError(f"{self.folder} lacks some of its {side} tokens. Delete the folder and prepare it again.")
        return stream


class ShardWriter:
    """Appends tokens to one side's shards."""

    def __init__(self, folder: Path, side: str, dtype: np.dtype) -> None:
        self.folder, self.side, self.dtype, self.tokens = folder, side, dtype, 0

    @property
    def paths(self) -> list[Path]:
        return [shard_path(self.folder, self.side, index) for index in range(-(-self.tokens // SHARD_TOKENS))]

    def append(self, tokens: np.ndarray) -> None:
        while len(tokens):
            index, used = divmod(self.tokens, SHARD_TOKENS)
            head, tokens = tokens[: SHARD_TOKENS - used], tokens[SHARD_TOKENS - used :]
            with shard_path(self.folder, self.side, index).open("ab" if used else "wb") as file:
                file.write(head.astype(self.dtype, copy=False).data)
            self.tokens += len(head)
