"""The shape that every family has: a self-decoder that writes KV, a cross-decoder that reads it.

    hidden, cache = self_decoder(cache, batch)           every token
    hidden, batch = gather(hidden, batch, rows)          static shape
    logits        = head(cross_decoder(hidden, cache, batch))

The cut runs through the last layer that owns keys and values. Other tokens need only its K and V,
so that much of it (`last_writer`) ends the self-decoder. Its queries, attention and MLP open the
cross-decoder, where it is a shared layer like the rest, with itself for a donor. A model that ends
in a recurrent layer has no such cut, and its cross-decoder is empty.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from gemma4_yoco.compat import nnx
from gemma4_yoco.models.config import AttentionConfig, ModelConfig
from gemma4_yoco.models.layers.attention import ContiguousKV, KVWriter, LayerContext, rotation_at
from gemma4_yoco.models.layers.dense import Hidden
from gemma4_yoco.models.layers.vocabulary import Vocabulary
from kv_layout import Batch, Cache
from pallas_kernels import Backend
from pallas_kernels.matmul.api import padded_rows
from pallas_kernels.norm.api import add_norm
from pallas_kernels.norm.types import Residual
from pallas_kernels.norm.xla import settle
from pallas_kernels.rope.types import Rotation


@jax.jit
def call_layer(layer: Callable[..., Any], *args: Any) -> Any:
    """Calls a layer with its weights as arguments, so that each kind is traced and lowered once."""
    return layer(*args)


# For training: the backward pass keeps a layer's inputs alone, and runs it again.
_call_rematerialized = jax.jit(jax.checkpoint(lambda layer, *args: layer(*args)))


class _InputNorm(nnx.Module):
    """All that the self-decoder uses of the layer that the cut runs through."""

    def __init__(self, layer: Any) -> None:
        self.attention_in = layer.attention_in


class Decoder(nnx.Module):
    """A decoder-only model, built from a family's vocabulary and layers.

    A layer maps `(residual, extra, pool, context)` to `(residual, pool)`. It leaves its last
    residual addition to the next layer's norm, so that one kernel does both. That norm is
    its `attention_in`. Each weight is held once, so that it has one gradient.
    """

    def __init__(self, config: ModelConfig, vocabulary: Vocabulary, layers: Sequence[Any]) -> None:
        self.config = config
        self.vocabulary = vocabulary
        self.layers = nnx.List(layers)
        self.last_writer = KVWriter(config, config.cross_layers[0]) if config.cross_layers else None

    @property
    def dtype(self) -> np.dtype:
        return self.vocabulary.dtype

    def drop_cross_decoder(self) -> None:
        """Leaves only the weights that writing keys and values needs."""
        whole, cut = self.config.self_layers, self.config.cross_layers[:1]
        kept = [self.layers[layer] for layer in whole]
        self.layers = nnx.List([*kept, *(_InputNorm(self.layers[layer]) for layer in cut)])
        self.vocabulary.untied = nnx.data(None)

    def layer_inputs(
        self, tokens: Int[Array, " tokens"], embedded: Hidden, layers: range, backend: Backend
    ) -> Sequence[Any]:
        """What each layer of the self-decoder or cross-decoder takes beside the hidden states."""
        return [None] * len(layers)

    def self_decoder(
        self, cache: Cache, batch: Batch, backend: Backend
    ) -> tuple[list[Hidden], Cache]:
        """Writes all KV. Returns the embeddings and each whole layer's output, and the cache."""
        contexts = self._contexts(batch, backend)
        embedded = self._embedded(batch, contexts[0].batch)
        layers = self.config.self_layers
        states, residual, cache = self._run(layers, embedded, embedded, cache, contexts)
        if self.last_writer is None:
            hidden, _ = add_norm(residual, None, self.config.norm_eps, backend=backend)
        else:
            cut = self.config.cross_layers.start
            pool = cache[self.config.layers[cut].attention.group]
            normed = self.layers[cut].attention_in(residual)
            hidden, pool = self.last_writer(normed, pool, contexts[cut])
            cache = cache.with_pool(pool)
        return [state[: batch.num_tokens] for state in (*states, hidden)], cache

    def cross_decoder(
        self, hidden: Hidden, cache: Cache, batch: Batch, backend: Backend
    ) -> list[Hidden]:
        """Each layer's output for any suffix of each sequence. It reads KV and writes none."""
        contexts = self._contexts(batch, backend)
        embedded = self._embedded(batch, contexts[0].batch)
        hidden = jnp.pad(hidden, ((0, len(embedded) - len(hidden)), (0, 0)))
        states, residual, _ = self._run(self.config.cross_layers, hidden, embedded, cache, contexts)
        hidden, _ = add_norm(residual, None, self.config.norm_eps, backend=backend)
        return [state[: batch.num_tokens] for state in (*states, hidden)[1:]]

    def _embedded(self, batch: Batch, padded: Batch) -> Hidden:
        if batch.embeddings is None:
            return self.vocabulary.embed(padded.tokens)
        return jnp.pad(batch.embeddings, ((0, padded.num_tokens - batch.num_tokens), (0, 0)))

    def _contexts(self, batch: Batch, backend: Backend) -> list[LayerContext]:
        batch = replace(batch, embeddings=None)  # so that layers are traced once, with or without
        if padding := padded_rows(batch.num_tokens, backend) - batch.num_tokens:
            by_token = batch.tokens, batch.horizons
            tokens, horizons = jax.tree.map(lambda x: jnp.pad(x, (0, padding)), by_token)
            batch = replace(batch, tokens=tokens, horizons=horizons)
        _, positions, _ = batch.places()
        kinds = [layer.attention for layer in self.config.layers]
        rotations: dict[object, Rotation] = {
            kind: rotation_at(positions, kind)
            for kind in dict.fromkeys(kinds)
            if isinstance(kind, AttentionConfig)
        }
        return [
            LayerContext(batch, rotations.get(kind), jnp.int32(self.config.kv_slot(layer)), backend)
            for layer, kind in enumerate(kinds)
        ]

    def _run(
        self,
        layers: range,
        hidden: Hidden,
        embedded: Hidden,
        cache: Cache,
        contexts: list[LayerContext],
    ) -> tuple[list[Hidden], Residual, Cache]:
        """Runs `layers`, and returns each one's input too. XLA drops those that go unused."""
        states, residual = [], Residual(hidden)
        extras = self.layer_inputs(contexts[0].batch.tokens, embedded, layers, contexts[0].backend)
        for layer, extra in zip(layers, extras, strict=True):
            states.append(settle(residual, self.config.norm_eps).astype(hidden.dtype))
            pool = cache[self.config.layers[layer].attention.group]
            call = _call_rematerialized if isinstance(pool, ContiguousKV) else call_layer
            residual, pool = call(self.layers[layer], residual, extra, pool, contexts[layer])
            cache = cache.with_pool(pool)
        return states, residual, cache
