"""Blocks carry pages bit for bit between pools of any layout, on any number of devices."""

import jax
import numpy as np
import pytest

from gemma4_yoco import LLM
from gemma4_yoco.engine.roles.blocks import Block, Blocks
from gemma4_yoco.runtime import sharding
from tests.gemma4_yoco.goldens import GOLDENS

KEYS = (b"one.", b"two.", b"3333")
rng = np.random.default_rng(0)


def random_like(x):
    if np.issubdtype(x.dtype, np.integer):
        return rng.integers(np.iinfo(x.dtype).max, size=x.shape, dtype=x.dtype)
    return rng.standard_normal(x.shape, x.dtype)


@pytest.mark.parametrize(
    ("model", "group", "settings", "sender", "receiver"),
    [("gemma4-e4b-like", "sliding", {"kv_dtype": "fp8"}, 4, 4), ("qwen3.5", "state", {}, 1, 2)],
)
def test_pages_arrive_whole_and_under_their_own_keys(model, group, settings, sender, receiver):
    def engine(devices, layout):
        own = {"tensor_parallel": devices, "kv_layout": layout, "max_model_len": 64}
        llm = LLM(GOLDENS / model, **own, **settings)
        return llm.engine.runner, Blocks(llm.engine.runner, llm.engine.geometry)

    (source, reader), (target, writer) = (
        engine(sender, "layer-major"),
        engine(receiver, "page-major"),
    )
    [whole] = (each for each in source.model.config.cache_groups if each.name == group)
    block, here, there = Block(group, KEYS), [2, 0, 1], [1, 3, 2]
    pages = jax.tree.map(random_like, sharding.read_pages(source.cache[group], here, whole))
    source.cache = source.cache.with_pool(sharding.write_pages(source.cache[group], here, pages))

    payload = reader.read(block, dict(zip(KEYS, here, strict=True)))
    sizes = (
        [(x.shape, x.dtype) for x in jax.tree.leaves(y)] for y in (payload, writer.shapes(block))
    )
    assert next(sizes) == next(sizes)
    places = dict(zip(KEYS, there, strict=True))
    assert not writer.write(Block(group, KEYS[::-1]), places, payload)
    assert writer.write(block, places, payload)
    for copies in zip(
        *map(jax.tree.leaves, (pages, pool_pages(target, group, there))), strict=True
    ):
        sent, got = copies
        axis = 2 if group == "state" else 3
        np.testing.assert_array_equal(
            got, np.repeat(sent, got.shape[axis] // sent.shape[axis], axis)
        )


def test_over_half_a_block_goes_as_one_and_less_in_small_ones():
    llm = LLM(GOLDENS / "gemma4-e4b-like", max_model_len=64)
    keys = {"sliding": [KEYS[0]] * 65, "global": [KEYS[1]] * (128 + 20)}
    blocks = Blocks(llm.engine.runner, llm.engine.geometry).split(keys)
    sizes = sorted((group, len(own)) for group, own in blocks)
    assert sizes == [("global", 4), ("global", 16), ("global", 128), ("sliding", 65)]


def pool_pages(runner, group, ids):
    """Every device's heads, copies included."""
    pool = runner.cache[group]
    return [np.asarray(x)[ids] for x in jax.tree.leaves(pool)]
