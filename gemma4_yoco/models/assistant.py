"""Gemma 4's assistants: draft layers that own no KV, and read their target's."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from gemma4_yoco.compat import nnx
from gemma4_yoco.models.config import AttentionConfig, ModelConfig
from gemma4_yoco.models.decoder import call_layer
from gemma4_yoco.models.gemma4 import Gemma4Layer
from gemma4_yoco.models.layers.attention import LayerContext, rotation_at
from gemma4_yoco.models.layers.dense import Hidden, Linear, matrix, param
from gemma4_yoco.models.layers.vocabulary import Table, Vocabulary, lookup
from gemma4_yoco.models.weight_spec import WeightSpec
from kv_layout import Batch, Cache, Group, Pool
from kv_layout.batch import locate, starts_of
from pallas_kernels import Backend
from pallas_kernels.matmul.api import padded_rows
from pallas_kernels.matmul.xla import matmul
from pallas_kernels.norm.api import add_norm
from pallas_kernels.norm.types import Residual
from pallas_kernels.norm.xla import sum_partials

# An assistant attends to window + 1 keys, all before the newest token. That reaches two keys
# further back than the newest token's own window.
LOOK_BACK = 2

type Candidates = tuple[Int[Array, "rows candidates"], Float[Array, "rows candidates"]]


class CentroidHead(nnx.Module):
    """The vocabulary in clusters, of which only the likeliest are scored."""

    def __init__(self, config: ModelConfig, clusters: int, chosen: int) -> None:
        size = config.vocab_size
        ids = WeightSpec.tensor(
            "masked_embedding.token_ordering", size, mean=size / 2, std=size / 4
        )
        self.members = param(replace(ids, dtype="int32"))
        self.centroids = param(matrix("masked_embedding.centroids", clusters, config.hidden_size))
        self.chosen = chosen

    def __call__(self, x: Hidden, table: Table, backend: Backend) -> Candidates:
        scores = matmul(x, self.centroids[...], jnp.float32)
        counts = backend.is_mosaic and len(x) == 1  # a GPU then does that sooner than a sort
        best = _best(scores, self.chosen) if counts else lax.top_k(scores, self.chosen)[1]
        ids = self.members[...].reshape(scores.shape[1], -1)[best].reshape(len(x), -1)
        rows = lookup(table, ids, x.dtype)
        return ids, jnp.einsum("rh,rch->rc", x, rows, preferred_element_type=jnp.float32)


class Assistant(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        assert config.assistant is not None
        hidden, (target, clusters, chosen) = config.hidden_size, config.assistant
        self.config, self.vocabulary = config, Vocabulary(config)
        self.pre_projection = Linear(matrix("pre_projection", hidden, 2 * target))
        self.layers = nnx.List(Gemma4Layer(config, layer) for layer in range(len(config.layers)))
        self.post_projection = Linear(matrix("post_projection", target, hidden))
        self.centroid_head = CentroidHead(config, clusters, chosen) if clusters else None

    @property
    def dtype(self) -> np.dtype:
        return self.vocabulary.dtype

    def __call__(
        self,
        target: Vocabulary,
        cache: Cache,
        tables: dict[str, Int[Array, "seqs _width"]],
        newest: Int[Array, " seqs"],
        hidden: Float[Array, "seqs target_hidden"],
        lengths: Int[Array, " seqs"],
        live: Bool[Array, " seqs"],
        k: int,
        backend: Backend,
    ) -> tuple[Int[Array, "seqs k"], list[Candidates]]:
        """Drafts `k` tokens greedily after `newest`, and returns each one's candidates too.

        The target sampled `newest` from `hidden`, and has not yet computed its KV.
        """
        starts, seqs = starts_of(live), len(live)
        # Live sequences are packed, as queries are.
        rows, _, _ = locate(starts, padded_rows(seqs, backend))
        batch = Batch(newest[rows], starts, lengths, tables, max_query_len=1)
        places = []
        for layer in self.config.layers:
            assert isinstance(layer.attention, AttentionConfig)
            pool, rotation = (
                cache[layer.attention.group],
                rotation_at(lengths[rows], layer.attention),
            )
            assert isinstance(pool, Pool)
            context = LayerContext(batch, rotation, jnp.int32(pool.group.layers - 1), backend)
            places.append((replace(pool, group=widened(pool.group, 1)), context))

        def draft(carry: tuple[Array, Hidden], _: None) -> tuple[tuple[Array, Hidden], Any]:
            tokens, state = carry
            joined = jnp.concatenate([target.embed(tokens), state], axis=1)
            residual = Residual(
                sum_partials(self.pre_projection(joined, backend)).astype(state.dtype)
            )
            for block, (pool, context) in zip(self.layers, places, strict=True):
                residual, _ = call_layer(block, residual, None, pool, context)
            own, x = add_norm(
                residual, self.vocabulary.norm[...], self.config.norm_eps, backend=backend
            )
            assert x is not None
            ids, logits = self._candidates(own, x, backend)
            tokens = jnp.take_along_axis(ids, logits.argmax(axis=1, keepdims=True), axis=1)[:, 0]
            state = sum_partials(self.post_projection(x, backend)).astype(state.dtype)
            return (tokens, state), [each[starts[:-1]] for each in (tokens, ids, logits)]

        first = batch.tokens, target.normed(hidden[rows])
        # Unrolled, the drafts share their work on the page tables, but take longer to compile.
        _, (drafts, ids, logits) = lax.scan(draft, first, length=k, unroll=backend.is_mosaic)
        return drafts.T, list(zip(ids, logits, strict=True))

    def _candidates(self, hidden: Hidden, normed: Hidden, backend: Backend) -> Candidates:
        if self.centroid_head is not None:
            return self.centroid_head(normed, self.vocabulary.table.get_value(), backend)
        logits = self.vocabulary.logits(hidden, backend)
        return jnp.broadcast_to(jnp.arange(logits.shape[1]), logits.shape), logits


def _best(scores: Float[Array, "rows n"], k: int) -> Int[Array, "rows k"]:
    """`lax.top_k`'s indices. Each score counts those that beat it, so nothing is sorted."""
    own, other, index = scores[:, :, None], scores[:, None], jnp.arange(scores.shape[1])
    rank = ((other > own) | ((other == own) & (index < index[:, None]))).sum(axis=2)
    return (rank[:, None] == jnp.arange(k)[:, None]).argmax(axis=2)


def widened(group: Group, keys: int) -> Group:
    return group if group.window is None else replace(group, window=group.window + keys)
