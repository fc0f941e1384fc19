"""The loss of a table that counts pairs of tokens: what a model gains from the previous token alone."""

import hashlib
from contextlib import suppress

import numpy as np

from normlab.common.errors import InputError
from normlab.common.storage import cache_folder, read_json, write_json
from normlab.data.batches import PADDING
from normlab.data.corpus import Corpus
from normlab.data.spans import SpanStream

DISCOUNT = 0.75
MAX_COUNTED_TOKENS = 1 << 24  # over all sources
BLOCK_TOKENS = 1 << 15  # a larger source is sampled in evenly spaced blocks of this size
MIN_CACHED_TOKENS = 1 << 20  # a smaller corpus is counted in a moment
FORMAT_VERSION = 1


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
