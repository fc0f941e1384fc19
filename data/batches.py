"""The batch as a function of the seed and the step, the validation rows, and the count tables' losses on them."""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from normlab.configs.schema import RunConfig
from normlab.data.corpus import Corpus
from normlab.data.spans import SpanStream
from normlab.util.errors import InputError
from normlab.util.files import cache_folder, read_json, write_json

PADDING = -1  # fills a window past the end of the stream; never scored
TURNS = 10**9  # what the weights of a mixture are rounded to
_MASK = (1 << 64) - 1

DISCOUNT = 0.75
MAX_COUNTED_TOKENS = 1 << 24  # over all sources
BLOCK_TOKENS = 1 << 15  # a larger source is sampled in evenly spaced blocks of this size
MIN_CACHED_TOKENS = 1 << 20  # a smaller corpus is counted in a moment
FORMAT_VERSION = 1


@lru_cache(maxsize=1 << 14)  # a small corpus asks for the same few again and again
def _mix(*values: int) -> int:
    """SplitMix64. Written out because stored runs resume on it, and libraries' generators may change."""
    state = 0
    for value in values:
        state = (state + value + 0x9E3779B97F4A7C15) & _MASK
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
        state ^= state >> 31
    return state


def shuffled(index: int, count: int, key: int) -> int:
    """Place `index` of a permutation of range(count), in constant time and memory: a Feistel network."""
    bits = ((count - 1).bit_length() + 1) // 2
    half = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & half
        for round_number in range(4):
            left, right = right, left ^ _mix(key + round_number + (right << 2)) & half
        index = left << bits | right
        if index < count:  # the network permutes a power of four; walk on until back in range
            return index


class Position(NamedTuple):
    """Where a phase of a run stands in the data. The default is a run of one phase."""

    first_sequence: int = 0  # the number of its first sequence, in the whole run
    sequences: int = 0  # that it reads. Only a phase with a shorter context than the run's longest needs this
    blocks_read: Sequence[int] = ()  # of each source, by the phases before it
    block_len: int | None = None  # the run's longest context


class Batches:
    """Windows of seq_len + 1 tokens. An epoch of a source sees each once, in its own order and at its own offset.

    What is shuffled is blocks of the run's longest context. A phase with a shorter one cuts its blocks into windows,
    so that no phase reads what another has read.
    """

    def __init__(
        self,
        corpus: Corpus,
        seq_len: int,
        batch_size: int,
        seed: int,
        start_id: int | None = None,
        position: Position | None = None,
    ) -> None:
        self.corpus = corpus
        self.start_id = start_id
        self.streams = [part.train for part in corpus.parts]
        self.seq_len = seq_len
        self.batch_size = batch_size
        self.seed = seed
        self.position = position or Position()
        self.block_len = self.position.block_len or seq_len
        self.windows_per_block = self.block_len // seq_len
        self.blocks = [len(stream) // self.block_len - 1 for stream in self.streams]  # one fewer: room for the offset
        if min(self.blocks) < 1 or sum(self.blocks) * self.windows_per_block < batch_size:
            raise InputError(
                f"A source has {min(map(len, self.streams)):,} training tokens, and one batch needs "
                f"{batch_size * seq_len + self.block_len:,}. Use more text, or lower train.batch_size or model.seq_len."
            )
        if max(len(part.val) for part, share in zip(corpus.parts, corpus.shares, strict=True) if share) < 2:
            raise InputError("The validation split has under 2 tokens. Use more text, or raise data.val_fraction.")
        # Whole numbers, so that the turns are exact at any step.
        by_weight = [max(round(share * TURNS), 1) if share else 0 for share in corpus.shares]
        self.turns = by_weight if corpus.weights else self.blocks
        self._blocks_before = self.position.blocks_read or [0] * len(self.streams)
        self._own_blocks = self._blocks_for(self.position.sequences)

    def blocks_read(self) -> list[int]:
        """Of each source, by the end of its phase."""
        return [before + own for before, own in zip(self._blocks_before, self._own_blocks, strict=True)]

    def epochs(self) -> list[float]:
        """Of each source, by the end of its phase."""
        return [read / blocks for read, blocks in zip(self.blocks_read(), self.blocks, strict=True)]

    def _blocks_for(self, sequences: int) -> list[int]:
        """How many each source gives to the phase's first `sequences`."""
        remaining = sum(self.turns)
        blocks = []
        for turns in self.turns:
            windows = sequences * turns // remaining if turns else 0
            blocks.append(-(-windows // self.windows_per_block))
            sequences -= windows
            remaining -= turns
        return blocks

    def rows(self, step: int, rank: int = 0, world_size: int = 1) -> np.ndarray:
        """A rank's rows of the global batch, (batch_size / world_size, seq_len + 1). Steps count from 1."""
        return self.rows_from((step - 1) * self.batch_size, rank, world_size)

    def rows_from(self, first: int, rank: int = 0, world_size: int = 1, first_spare: int | None = None) -> np.ndarray:
        """Of the batch that follows `first` sequences. With `first_spare`, spare sequences take their places.

        Those are counted from the end of each source's epoch, which the run reaches last, if ever.
        """
        share = self.batch_size // world_size
        windows = []
        for row in range(rank * share, (rank + 1) * share):
            source, number = self._source_of(first - self.position.first_sequence + row)
            # Each of the phase's blocks gives one window before any gives a second, so a batch stays varied.
            part, block = divmod(number, self._own_blocks[source]) if self.windows_per_block > 1 else (0, number)
            block += self._blocks_before[source]
            if first_spare is not None:
                count = self.blocks[source]
                block = (block // count + 1) * count - 1 - (first_spare + row) % count
            windows.append(self._window(source, block, part))
        return self.started(np.stack(windows, dtype=np.int64))

    def started(self, rows: np.ndarray) -> np.ndarray:
        """For a model that expects a start token, it replaces each row's first, which is never a target."""
        if self.start_id is not None:
            rows[:, 0] = self.start_id
        return rows

    def _source_of(self, number: int) -> tuple[int, int]:
        """Whose turn window `number` is, and how many it has had. Each takes evenly from what those before it left."""
        remaining = sum(self.turns)
        for source, turns in enumerate(self.turns):
            had = number * turns // remaining
            if (number + 1) * turns // remaining > had:
                return source, had
            number -= had
            remaining -= turns
        raise AssertionError("the last source takes every turn that is left")

    def _window(self, source: int, block: int, part: int) -> np.ndarray:
        epoch, index = divmod(block, self.blocks[source])
        key = _mix(self.seed, epoch) + source
        start = shuffled(index, self.blocks[source], key) * self.block_len + key % self.block_len
        return self.streams[source].read(start + part * self.seq_len, self.seq_len + 1)


def batches_by_phase(
    corpus: Corpus, config: RunConfig, start_id: int | None, sequences_until: Callable[[int], int]
) -> list[Batches]:
    """`sequences_until` counts those that the run has read by the end of a step."""
    ends = [0, *(max(sequences_until(int(min(phase.last_step, config.train.steps))), 0) for phase in config.phases)]
    batches: list[Batches] = []
    for own, (first, end) in zip(config.phase_configs, itertools.pairwise(ends), strict=True):
        mixture = Corpus(corpus.parts, own.data.weights) if batches else corpus
        position = Position(first, end - first, batches[-1].blocks_read() if batches else (), config.phases[-1].seq_len)
        batches.append(Batches(mixture, own.model.seq_len, own.train.batch_size, own.train.seed, start_id, position))
    return batches


def validation_rows(corpus: Corpus, seq_len: int, max_tokens: int) -> np.ndarray:
    """Each source gets its share of the cap, or all that it has."""
    shares = [(part, share) for part, share in zip(corpus.parts, corpus.shares, strict=True) if share]
    return np.concatenate([evaluation_rows(part.val, seq_len, round(max_tokens * share)) for part, share in shares])


def evaluation_rows(stream: SpanStream, seq_len: int, max_tokens: int) -> np.ndarray:
    """Windows that score each token but the first once; past the cap, an evenly spaced choice of them."""
    windows = max(math.ceil((len(stream) - 1) / seq_len), 0)
    count = windows if len(stream) - 1 <= max_tokens else max(max_tokens // seq_len, 1)
    rows = np.full((count, seq_len + 1), PADDING, np.int64)
    for index, row in enumerate(rows):
        tokens = stream.read(index * windows // count * seq_len, seq_len + 1)
        row[: len(tokens)] = tokens
    return rows


def mean_unigram_loss(rows: np.ndarray, unigram_losses: np.ndarray) -> float:
    targets = rows[:, 1:]
    return float(unigram_losses[targets[targets != PADDING]].mean())


def bigram_loss(corpus: Corpus, rows: np.ndarray) -> float:
    """In nats per scored token of the validation `rows`. It is kept in the cache, never beside the tokens."""
    if sum(len(part.train) for part in corpus.parts) < MIN_CACHED_TOKENS:
        return _mean_loss(corpus, rows)
    recipe = [corpus.sha256, corpus.tokenizer.vocab_size, rows.shape, DISCOUNT, MAX_COUNTED_TOKENS, BLOCK_TOKENS]
    name = hashlib.sha256(repr(recipe).encode() + rows.tobytes()).hexdigest()[:20]
    path = cache_folder() / f"bigram-loss-{name}.json"
    with suppress(InputError, OSError, KeyError, TypeError, ValueError):
        return float(read_json(path, FORMAT_VERSION)["bigram_loss"])
    loss = _mean_loss(corpus, rows)
    with suppress(OSError):  # a shared cache may be read-only
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"bigram_loss": loss}, FORMAT_VERSION)
    return loss


def _mean_loss(corpus: Corpus, rows: np.ndarray) -> float:
    """In a mixture each source has a table, which weighs by how likely the previous token is to come from it."""
    vocab_size = corpus.tokenizer.vocab_size
    is_scored = rows[:, 1:] != PADDING
    scored = _pair_codes(rows[:, :-1][is_scored], rows[:, 1:][is_scored], vocab_size)
    pairs, occurrences = np.unique(scored, return_counts=True)

    weighted_probabilities = np.zeros(len(pairs))
    weights = np.zeros(len(pairs))
    for part, share in zip(corpus.parts, corpus.shares, strict=True):
        counts = part.train_counts() + 1.0
        unigram = counts / counts.sum()
        counted = _sorted_pairs(part.train, round(share * MAX_COUNTED_TOKENS), vocab_size)
        weight = share * unigram[pairs // vocab_size]
        weighted_probabilities += weight * _probabilities(pairs, counted, unigram)
        weights += weight
    return float(np.average(-np.log(weighted_probabilities / weights), weights=occurrences))


def _pair_codes(previous: np.ndarray, following: np.ndarray, vocab_size: int) -> np.ndarray:
    """One number for each pair, so that memory grows with the pairs seen and not with the vocabulary's square."""
    return previous.astype(np.int64) * vocab_size + following.astype(np.int64)


def _sorted_pairs(stream: SpanStream, max_pairs: int, vocab_size: int) -> np.ndarray:
    """The codes of all neighbouring tokens, or of about `max_pairs` of them."""
    available = max(len(stream) - 1, 0)
    if available <= max(max_pairs, BLOCK_TOKENS):
        starts = list(range(0, available, BLOCK_TOKENS))
    else:
        blocks = max(max_pairs // BLOCK_TOKENS, 1)
        starts = [index * available // blocks for index in range(blocks)]
    codes = np.empty(min(len(starts) * BLOCK_TOKENS, available), np.int64)
    for index, start in enumerate(starts):
        tokens = stream.read(start, BLOCK_TOKENS + 1)
        codes[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS] = _pair_codes(tokens[:-1], tokens[1:], vocab_size)
    codes.sort()
    return codes


def _probabilities(pairs: np.ndarray, counted: np.ndarray, unigram: np.ndarray) -> np.ndarray:
    """Absolute discounting: each pair that was seen gives up DISCOUNT of a count, which the unigram shares out."""
    previous, following = np.divmod(pairs, len(unigram))
    pair_counts = np.searchsorted(counted, pairs, "right") - np.searchsorted(counted, pairs)
    is_new_pair = np.ones(len(counted), bool)
    is_new_pair[1:] = counted[1:] != counted[:-1]
    first_codes = np.arange(len(unigram) + 1) * len(unigram)  # of each previous token
    totals = np.diff(np.searchsorted(counted, first_codes))[previous]
    distinct_followers = np.diff(np.searchsorted(counted[is_new_pair], first_codes))[previous]
    smoothed_counts = np.maximum(pair_counts - DISCOUNT, 0) + DISCOUNT * distinct_followers * unigram[following]
    return np.where(totals > 0, smoothed_counts / np.maximum(totals, 1), unigram[following])
