"""Gated DeltaNet over a pool of states, against float32 NumPy on each whole sequence."""

from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kv_layout import Batch, Cache, Geometry, Group, Layout, LayoutError, StateGroup, gather_pages
from pallas_kernels import Backend
from pallas_kernels.backend import BackendError
from pallas_kernels.gated_delta.api import gated_delta
from tests.pallas_kernels.cases import LAYER, LAYERS, assert_rows_close

TOLERANCE = {jnp.bfloat16: 8e-3, jnp.float32: 2e-5}


def state_group(key_heads, heads, key_dim, value_dim, taps=4):
    channels = 2 * key_heads * key_dim + heads * value_dim
    return StateGroup("state", LAYERS, taps, channels, heads, key_dim, value_dim)


SMALL = state_group(2, 4, 8, 6)
SLOTS, POOL_SLOTS = (4, 0, 2, 5), 6
# Each step's new tokens by sequence, and `Batch.decoding`. Chunks end before, on and after a
# multiple of 64, some are shorter than the convolution, and sequence 1 begins with one token.
PREFILL = [((70, 0, 2, 64), 0), ((1, 0, 130, 1), 0), ((0, 0, 0, 0), 0)]
DECODE = [((1, 1, 0, 1), 0), ((0, 0, 0, 0), 0), ((1, 1, 1, 0), 0)]
MIXED = [((0, 1, 5, 66), 2), ((1, 1, 3, 0), 2)]

on_mosaic = pytest.mark.parametrize(
    "backend", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


def expected_outputs(group, qkv, weight, log_decay, beta):
    x = np.pad(qkv.astype("f4"), ((group.conv_taps - 1, 0), (0, 0)))
    x = sum(x[tap : tap + len(qkv)] * weight[:, tap] for tap in range(group.conv_taps))
    x /= 1 + np.exp(-x)
    qk, v = np.split(x, [-group.heads * group.value_dim], axis=1)
    qk = qk.reshape(len(x), 2, group.key_heads, group.key_dim)
    v = v.reshape(len(x), group.heads, group.value_dim)
    qk /= np.sqrt((qk * qk).sum(-1, keepdims=True) + 1e-6)
    out = np.zeros_like(v)
    for head in range(group.heads):
        state = np.zeros((group.key_dim, group.value_dim), "f4")
        for t, (q, k) in enumerate(qk[:, :, head * qk.shape[2] // group.heads]):
            state *= np.exp(log_decay[t, head])
            state += beta[t, head] * np.outer(k, v[t, head] - k @ state)
            out[t, head] = q @ state / group.key_dim**0.5
    return out


def pool_of_nan(group, layout, dtype, slots=POOL_SLOTS):
    pool = Cache.zeros(Geometry((group,), layout, dtype=dtype), {"state": slots})["state"]
    return pool.with_data(~pool.data)


def batch_of(news, pasts, tokens, decoding=0, slots=SLOTS):
    table = np.where(np.add(news, pasts) > 0, slots, -1)[:, None]
    starts, longest = np.cumsum([0, *news]), 1 if tokens <= len(news) else tokens
    return Batch(np.zeros(tokens), starts, np.add(news, pasts), {"state": table}, longest, decoding)


def random_inputs(group, tokens, dtype, rng):
    """The slowest head forgets little within a sequence, and the fastest all within a chunk."""
    rates = np.geomspace(0.005, 4, group.heads)
    return (
        rng.standard_normal((tokens, group.channels)).astype(dtype),
        (-rates * rng.random((tokens, group.heads))).astype("f4"),
        rng.random((tokens, group.heads), "f4"),
    )


def repeated_inputs(group, tokens, dtype, rng):
    """One query and one key throughout, with no decay: each value all but replaces the last."""
    qkv, log_decay, beta = random_inputs(group, tokens, dtype, rng)
    keys = group.key_heads * group.key_dim
    qkv[:, : 2 * keys] = qkv[:1, : 2 * keys]
    return qkv, 0 * log_decay, 1 - beta / 50


@cache
def jitted(backend):
    return jax.jit(partial(gated_delta, backend=backend))


def check(group, steps, layout, backend, dtype, make_inputs=random_inputs):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((group.channels, group.conv_taps), "f4") / 2
    inputs = [make_inputs(group, n, dtype, rng) for n in np.sum([s for s, _ in steps], axis=0)]
    expected = [expected_outputs(group, x, weight, g, b) for x, g, b in inputs]
    pool, pasts = pool_of_nan(group, layout, dtype), np.zeros(len(SLOTS), int)
    for news, decoding in steps:
        tokens = len(SLOTS) if (news, decoding) in DECODE else max(140, sum(news))

        def packed(arrays, fill, news=news, pasts=pasts, tokens=tokens):
            rows = np.concatenate(
                [x[p : p + n] for x, p, n in zip(arrays, pasts, news, strict=True)]
            )
            return np.concatenate(
                [rows, np.full((tokens - len(rows), *rows.shape[1:]), fill, rows.dtype)]
            )

        qkv, log_decay, beta = (packed(arrays, np.nan) for arrays in zip(*inputs, strict=True))
        batch, before = batch_of(news, pasts, tokens, decoding), pool
        out, pool = jitted(backend)(qkv, weight, log_decay, beta, pool, LAYER, batch)
        assert out.dtype == dtype
        assert_rows_close(
            out.reshape(tokens, -1), packed(expected, 0).reshape(tokens, -1), TOLERANCE[dtype]
        )

        changed = np.any(np.asarray(pool.data) != np.asarray(before.data), axis=(2, 3, 4))
        owned = [layout.order(slot, LAYER) for slot, new in zip(SLOTS, news, strict=True) if new]
        assert list(map(tuple, np.argwhere(changed))) == sorted(owned)
        pasts += news


def test_state_starts_from_zero_and_continues_through_the_pool(layout):
    check(SMALL, PREFILL + DECODE + MIXED, layout, Backend.XLA, jnp.float32)


def test_the_reference_matches_numpy():
    check(SMALL, PREFILL + MIXED, Layout.LAYER_MAJOR, Backend.REFERENCE, jnp.float32)


def test_a_sequence_continues_from_one_round_of_chunks_to_the_next():
    check(SMALL, [((3, 2200, 1, 65), 0)], Layout.LAYER_MAJOR, Backend.XLA, jnp.float32)


def test_a_history_in_bfloat16_may_end_in_the_middle_of_a_word():
    check(
        state_group(1, 3, 4, 5, taps=2),
        MIXED + DECODE,
        Layout.PAGE_MAJOR,
        Backend.XLA,
        jnp.bfloat16,
    )


def test_mosaic_matches_numpy_in_the_interpreter(layout, interpreter):
    check(state_group(2, 4, 64, 128), DECODE, layout, Backend.MOSAIC, jnp.bfloat16)


@pytest.mark.parametrize(
    ("layout", "shape", "steps"),
    [
        (Layout.PAGE_MAJOR, (2, 4, 128, 64), [((130, 0, 0, 0), 0), ((3, 0, 2, 0), 0)]),
        (Layout.LAYER_MAJOR, (1, 1, 64, 128), MIXED),
    ],
    ids=["prefill", "mixed"],
)
def test_mosaic_prefills_in_the_interpreter(layout, shape, steps, interpreter):
    check(state_group(*shape), steps, layout, Backend.MOSAIC, jnp.bfloat16)


@on_mosaic
def test_prefill_is_accurate_when_keys_repeat(backend):
    group, steps = state_group(1, 1, 64, 64), [((0, 0, 128, 0), 0)]
    check(group, steps, Layout.PAGE_MAJOR, backend, jnp.bfloat16, repeated_inputs)


@on_mosaic
def test_prefill_keeps_nan_to_the_sequence_that_has_no_slot(backend):
    """Copies of 64 rows take in the neighbours' tokens, and there are fewer than that in all."""
    group, rng = state_group(1, 1, 64, 64), np.random.default_rng(0)
    qkv, log_decay, beta = random_inputs(group, 24, jnp.bfloat16, rng)
    qkv[:3] = qkv[12:16] = log_decay[12:16] = beta[12:16] = np.nan
    pool = pool_of_nan(group, Layout.PAGE_MAJOR, jnp.bfloat16)
    weight = np.ones((group.channels, 4), "f4")
    batch = batch_of((3, 9, 4, 5), (0, 0, 9, 0), 24, slots=(-1, 3, 2**30, POOL_SLOTS))
    out, pool = jitted(backend)(qkv, weight, log_decay, beta, pool, LAYER, batch)
    out = np.asarray(out, "f4")
    expected = expected_outputs(group, qkv[3:12], weight, log_decay[3:12], beta[3:12])
    assert_rows_close(out[3:12], expected, TOLERANCE[jnp.bfloat16])
    assert np.isnan(out[:3]).all()
    assert np.isnan(out[12:21]).all()
    assert not out[21:].any()
    assert np.isfinite(np.asarray(pool.data)[3, LAYER, :, : group.state_rows].view("f4")).all()
    assert not np.any(~gather_pages(pool, [0, 1, 2, 4, 5]))


@pytest.mark.gpu
def test_mosaic_prefills_4096_tokens_on_the_gpu():
    steps = [((0, 4096, 0, 0), 0), DECODE[0]]
    check(state_group(16, 32, 128, 128), steps, Layout.PAGE_MAJOR, "mosaic", jnp.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 32, 128, 128), (16, 16, 128, 128), (1, 3, 64, 64)], ids=str)
def test_mosaic_matches_numpy_on_the_gpu(layout, shape):
    check(state_group(*shape), DECODE + PREFILL + DECODE + MIXED, layout, "mosaic", jnp.bfloat16)


@pytest.mark.parametrize(("heads", "tokens", "writers"), [(16, 4, 1), (32, 140, 2)])
def test_mosaic_lowers_for_cuda_in_place(heads, tokens, writers):
    group = state_group(16, heads, 128, 128)
    pool = jax.eval_shape(lambda: pool_of_nan(group, Layout.PAGE_MAJOR, jnp.bfloat16))
    qkv, log_decay, beta = random_inputs(group, tokens, jnp.bfloat16, np.random.default_rng(0))
    batch = batch_of((1, 1, 1, 0), (0, 5, 5, 0), tokens, decoding=2)
    traced = jitted(Backend.MOSAIC).trace(qkv, qkv[:4].T, log_decay, beta, pool, LAYER, batch)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    calls = [line for line in text.splitlines() if "@mosaic_gpu" in line]
    assert sum("output_operand_alias<" in call for call in calls) == writers
    assert "stablehlo.while" not in text


@pytest.mark.parametrize("tokens", [4, 140], ids=["decode", "prefill"])
def test_a_slot_outside_the_pool_gives_nan_and_is_not_written(layout, tokens):
    qkv, log_decay, beta = random_inputs(SMALL, tokens, jnp.float32, np.random.default_rng(0))
    pool, weight = pool_of_nan(SMALL, layout, jnp.float32), np.ones((SMALL.channels, 4), "f4")
    batch = batch_of((1, 1, 1, 1), (0, 0, 0, 9), tokens, slots=(-1, 3, POOL_SLOTS, 2**30))
    out, pool = jitted(Backend.XLA)(qkv, weight, log_decay, beta, pool, LAYER, batch)
    assert np.isnan(out[:4]).all(axis=(1, 2)).tolist() == [True, False, True, True]
    assert np.isfinite(out[1]).all()
    assert not np.any(~gather_pages(pool, [0, 1, 2, 4, 5]))


def test_a_donated_pool_is_updated_in_place(layout):
    pool = jax.eval_shape(lambda: pool_of_nan(SMALL, layout, jnp.bfloat16, slots=2**16))
    qkv, log_decay, beta = random_inputs(SMALL, 16, jnp.bfloat16, np.random.default_rng(0))
    batch = batch_of((1, 1, 3, 0), (0, 5, 5, 0), 16, decoding=2)
    function = jax.jit(partial(gated_delta, backend=Backend.XLA), donate_argnums=4)
    compiled = function.lower(qkv, qkv[:4].T, log_decay, beta, pool, LAYER, batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pool.nbytes / 100


def test_operands_that_do_not_suit_the_pool_are_refused():
    qkv, g, beta = random_inputs(SMALL, 4, jnp.float32, np.random.default_rng(0))
    pool, batch = pool_of_nan(SMALL, "page-major", jnp.float32), batch_of([1] * 4, [0] * 4, 4)
    for message, args in {
        "qkv must be": (qkv[:, 1:], qkv.T, g, beta, pool, LAYER, batch),
        "conv_weight must be": (qkv, qkv, g, beta, pool, LAYER, batch),
        "beta must be": (qkv, qkv.T, g, beta[:, :2], pool, LAYER, batch),
        "another dtype": (qkv.astype(jnp.bfloat16), qkv.T, g, beta, pool, LAYER, batch),
        "layer 3 is outside": (qkv, qkv.T, g, beta, pool, LAYERS, batch),
        "no recurrent": (qkv, qkv.T, g, beta, replace(pool, group=Group("a", 1, 1, 1)), 0, batch),
    }.items():
        with pytest.raises(LayoutError, match=message):
            gated_delta(*args)


def test_mosaic_refuses_a_convolution_wider_than_a_chunk():
    group = state_group(1, 1, 64, 64, taps=65)
    qkv, g, beta = random_inputs(group, 65, jnp.bfloat16, np.random.default_rng(0))
    pool = jax.eval_shape(lambda: pool_of_nan(group, Layout.PAGE_MAJOR, jnp.bfloat16))
    batch = batch_of((65, 0, 0, 0), (0, 0, 0, 0), 65)
    with pytest.raises(BackendError, match="64 taps at most"):
        jitted(Backend.MOSAIC).trace(qkv, qkv.T, g, beta, pool, LAYER, batch)
