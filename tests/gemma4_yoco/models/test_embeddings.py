"""The scales of Gemma 4's embeddings, against transformers' Gemma4TextScaledWordEmbedding."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.models.gemma4 import PerLayerInputs
from gemma4_yoco.models.registry import abstract_model

ROW, TOKEN = [1, 0.30078125, -1.7109375, 0.01123046875], jnp.array([0])


def embedded(preset, dtype):
    vocabulary = abstract_model(open_checkpoint(f"random:gemma-4-{preset}").config).vocabulary
    return jax.tree.map(lambda _: jnp.array([ROW], dtype), vocabulary).embed(TOKEN)[0].tolist()


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("31B", [73.5, 22.125, -126.0, 0.82421875]),
        ("E4B", [50.5, 15.1875, -86.5, 0.56640625]),
        ("E2B", [39.25, 11.8125, -67.0, 0.44140625]),
    ],
)
def test_the_scale_is_rounded_to_bfloat16_before_it_is_applied(preset, expected):
    assert embedded(preset, jnp.bfloat16) == expected


def test_float32_keeps_the_whole_scale():
    assert embedded("31B", jnp.float32)[0] == np.float32(5376**0.5)


def test_the_per_layer_scale_is_rounded_too():
    """transformers scales rows of 24 by 4.90625, not 4.899. The projection here is zero."""
    config = replace(open_checkpoint("random:gemma-4-E2B").config, per_layer_size=24, vocab_size=1)
    abstract = PerLayerInputs(config, range(1))
    row = jnp.linspace(1, 2, 24, dtype=jnp.bfloat16)
    inputs = jax.tree.map(lambda spec: jnp.zeros(spec.shape, row.dtype), abstract)
    inputs.table[...] = row[None]
    embedded = jnp.zeros((1, config.hidden_size), row.dtype)
    actual = inputs(TOKEN, embedded, jnp.ones(24), "xla")[0]
    expected = (row.astype(jnp.float32) * 4.90625 * 0.5**0.5).astype(row.dtype)
    assert actual.tolist() == expected.tolist()
