"""The (token, choice) pairs sorted by expert, into tiles of rows that each have one expert."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kv_layout.batch import locate, starts_of

_SIZES = (8, 16, 32, 64, 128)


class Tiles(NamedTuple):
    experts: Int[Array, " tiles"]  # -1 for a tile that holds no pair
    tokens: Int[Array, "tiles rows"]  # a row that holds no pair repeats token 0
    rows: Int[Array, "tokens k"]  # each pair's, counted through all tiles; -1 if it has no expert

    @classmethod
    def of(cls, chosen: Int[Array, "tokens k"], experts: int, most_rows: int | None = None) -> Self:
        pairs, k = chosen.size, chosen.shape[1]
        if len(chosen) == 1:  # its experts all differ, and a sort would be ten more kernels
            real = (chosen >= 0) & (chosen < experts)
            rows = jnp.where(real, jnp.arange(k) * _SIZES[0], -1)
            return cls(jnp.where(real, chosen, -1)[0], jnp.zeros((k, _SIZES[0]), jnp.int32), rows)

        # Twice an expert's mean load, so that most experts take one tile and are read once.
        size = next((size for size in _SIZES if size * experts >= 2 * pairs), _SIZES[-1])
        size = min(size, most_rows or size)
        count = min(pairs, (pairs + experts * (size - 1)) // size)

        # A counting sort: a pair's rank is the number of earlier pairs with the same expert.
        hits = chosen.reshape(pairs, 1) == jnp.arange(experts)
        seen = jnp.cumsum(hits, axis=0, dtype=jnp.int32)
        first_tiles = starts_of(-(-seen[-1] // size))
        rows = jnp.sum(first_tiles[:-1] * size + seen, axis=1, where=hits) - 1
        tokens = jnp.zeros(count * size, jnp.int32)
        tokens = tokens.at[rows].set(
            jnp.arange(pairs) // k, mode="drop", wrap_negative_indices=False
        )
        owners, _, used = locate(first_tiles, count)
        return cls(jnp.where(used, owners, -1), tokens.reshape(count, size), rows.reshape(-1, k))

    def combine(
        self, outputs: Float[Array, "tiles rows hidden"], weights: Float[Array, "tokens k"]
    ) -> Float[Array, "tokens hidden"]:
        """Each token's weighted sum. Rows that hold no pair may be anything."""
        weighted = outputs.reshape(-1, outputs.shape[2])[self.rows] * weights[..., None]
        return jnp.sum(weighted, axis=1, where=self.rows[..., None] >= 0)
