from dataclasses import replace

import jax
import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from kv_layout import Batch, Rows

SEQS, TOKENS = 4, 24

# For each sequence: its earlier tokens, its new ones, and how many of those are wanted.
sequences = st.lists(
    st.tuples(st.integers(0, 9), st.integers(0, 6), st.integers(0, 6)), min_size=SEQS, max_size=SEQS
)
places, gather = jax.jit(Batch.places), jax.jit(Batch.gather)


def batch_of(sequences):
    """The batch, and each token's sequence and position. A token's id is its index plus 100."""
    pasts, news, _ = np.array(sequences).T
    tables = {"kv": np.arange(2 * SEQS).reshape(SEQS, 2)}
    batch = Batch(100 + np.arange(TOKENS), np.cumsum([0, *news]), pasts + news, tables, 6)
    return batch, [(i, pasts[i] + j) for i in range(SEQS) for j in range(news[i])]


def real_places(batch):
    sequence, position, real = jax.device_get(places(batch))
    assert real.tolist() == sorted(real, reverse=True)
    return list(zip(sequence[real], position[real], strict=True))


@given(sequences)
@example([(3, 0, 0)] * SEQS)
@example([(1, 6, 0)] * SEQS)
def test_every_token_knows_its_sequence_and_position(sequences):
    batch, expected = batch_of(sequences)
    assert real_places(batch) == expected


@given(sequences, st.integers(1, SEQS))
def test_a_split_batch_keeps_each_token_in_its_place(sequences, decoding):
    sequences = [(p, min(n, 1) if i < decoding else n, 0) for i, (p, n, _) in enumerate(sequences)]
    batch, tokens = batch_of(sequences)
    assert batch.split() == (None, batch)
    decodes, prompts = replace(batch, decoding=decoding).split()
    count = min(decoding, SEQS - 1)
    first = [token for token in tokens if token[0] < count]
    assert (real_places(decodes), decodes.max_query_len) == (first, 1)
    assert [(i + count, p) for i, p in real_places(prompts)[len(first) :]] == tokens[len(first) :]
    assert (prompts.page_tables["kv"] == batch.page_tables["kv"][count:]).all()
    merged = decodes.overlay(jax.numpy.ones(count), jax.numpy.zeros(TOKENS))
    assert merged.tolist() == [1] * len(first) + [0] * (TOKENS - len(first))


@given(sequences, st.lists(st.integers(0, SEQS - 1), unique=True))
@example([(0, 0, 0), (5, 3, 1), (0, 0, 0), (0, 2, 1)], [0, 1, 2, 3])
@example([(1, 6, 6)] * SEQS, [3, 2, 1, 0])
def test_rows_are_each_sequences_last_real_tokens(sequences, wanted):
    batch, tokens = batch_of(sequences)
    counts, padding = [min(sequences[i][1:]) for i in wanted], [0] * (SEQS - len(wanted))
    rows = Rows(np.array(wanted + padding), np.array(counts + padding), TOKENS, 6)
    expected = [
        (i, sum(sequences[i][:2]) - back)
        for i, count in zip(wanted, counts, strict=True)
        for back in range(count, 0, -1)
    ]

    index, gathered = jax.device_get(gather(batch, rows))
    assert [tokens[i] for i in index[: len(expected)]] == expected
    assert (gathered.tokens == index + 100).all()
    assert [(wanted[i], position) for i, position in real_places(gathered)] == expected
    assert (gathered.page_tables["kv"] == batch.page_tables["kv"][rows.sequences]).all()


def test_horizons_follow_the_prompts_tokens_and_leave_decode_batches():
    batch, _ = batch_of([(4, 1, 0), (0, 0, 0), (2, 4, 0), (0, 2, 0)])
    horizons = np.pad([4, 2, 5, 5, 5, 0, 1], (0, TOKENS - 7))
    batch = replace(batch, decoding=2, horizons=horizons)
    decodes, prompts = batch.split()
    assert decodes.horizons is None and (prompts.horizons == horizons).all()
    _, gathered = batch.gather(Rows(np.array([3, 2]), np.array([1, 3]), 4, 3))
    assert gathered.horizons.tolist() == [1, 5, 5, 5]
    assert batch.gather(Rows(np.array([2]), np.array([1]), 1, 1))[1].horizons is None
