from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from normlab.data.batches import PADDING, Batches, evaluation_rows
from normlab.data.corpus import Corpus
from normlab.data.place import shuffled


class Counting:
    """A stream whose every token is its own position."""

    def __init__(self, length, first=0):
        self.length, self.first = length, first

    def __len__(self):
        return self.length

    def read(self, start, count):
        return self.first + np.arange(start, min(start + count, self.length))


def counting_corpus(lengths, weights=None):
    """Source i counts from i · 10¹⁵."""
    streams = [Counting(length, i * 10**15) for i, length in enumerate(lengths)]
    parts = [SimpleNamespace(train=each, val=Counting(2), sha256=str(each.first)) for each in streams]
    return Corpus(parts, weights)


def batches(length, seq_len, batch_size, seed=0):
    return Batches(counting_corpus([length]), seq_len, batch_size, seed)


@given(st.integers(1, 600), st.integers(0, 2**64 - 1))
def test_shuffled_is_a_permutation(count, key):
    assert sorted(shuffled(index, count, key) for index in range(count)) == list(range(count))


@given(st.integers(1, 50), st.sampled_from([2, 3, 4, 12]), st.integers(0, 9))
def test_the_ranks_rows_make_up_the_global_batch(step, world_size, seed):
    source = batches(500, 7, 12, seed)
    assert np.array_equal(
        np.concatenate([source.rows(step, rank, world_size) for rank in range(world_size)]), source.rows(step)
    )


def test_an_epoch_scores_no_token_twice_and_the_next_has_another_order():
    source = batches(8 * 101 + 5, 8, 10)
    first, second = (np.concatenate([source.rows(step + start) for step in range(1, 11)]) for start in (0, 10))
    for epoch in (first, second):
        assert (np.diff(epoch) == 1).all()
        assert len(np.unique(epoch[:, 1:])) == 800
    assert abs(np.corrcoef(first[:, 0], second[:, 0])[0, 1]) < 0.3
    assert abs(np.corrcoef(first[:, 0], np.arange(100))[0, 1]) < 0.3
    assert not np.array_equal(source.rows(1), batches(8 * 101 + 5, 8, 10, seed=1).rows(1))


def test_any_step_of_a_trillion_tokens():
    starts = batches(10**12, 1024, 512).rows(1_500_000)[:, 0]
    assert len(set(starts)) == 512
    assert starts.mean() == pytest.approx(0.5e12, rel=0.1)


@given(st.integers(2, 200), st.integers(1, 20))
def test_evaluation_scores_every_token_but_the_first_once(length, seq_len):
    targets = evaluation_rows(Counting(length), seq_len, 1000)[:, 1:]
    assert targets[targets != PADDING].tolist() == list(range(1, length))


def test_a_capped_evaluation_is_spread_over_the_split():
    assert evaluation_rows(Counting(1001), 10, 40)[:, 0].tolist() == [0, 250, 500, 750]


@given(st.lists(st.floats(0.01, 10), min_size=2, max_size=4), st.sampled_from([1, 7, 10**7]))
def test_every_batch_of_a_mixture_has_its_shares_and_no_repeat(weights, step):
    starts = Batches(counting_corpus([10**12] * len(weights), weights), 4, 100, 0).rows(step)[:, 0]
    counts = np.bincount(starts // 10**15, minlength=len(weights))
    assert np.abs(counts - 100 * np.array(weights) / sum(weights)).max() < len(weights)
    assert len(set(starts)) == 100


def test_without_weights_an_epoch_sees_each_window_of_each_source_once():
    starts = Batches(counting_corpus([4 * 31, 4 * 8, 4 * 64]), 4, 100, 0).rows(1)[:, 0]
    assert len(set(starts)) == 100
    assert np.bincount(starts // 10**15).tolist() == [30, 7, 63]
