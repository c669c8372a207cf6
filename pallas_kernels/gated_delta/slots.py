"""One layer of a state pool, as each sequence of a batch sees it: from raw words to arrays."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from kv_layout import Batch, Pool, StateGroup
from kv_layout.geometry import WORD

type States = Float[Array, "seqs heads key_dim value_dim"]
type History = Float[Array, "seqs past_taps channels"]


class Slots(NamedTuple):
    slabs: Int[Array, " seqs"]  # -1 for a sequence that owns no token, or no slot in the pool
    fresh: Bool[Array, " seqs"]  # starts from zero, whatever its slot holds

    @classmethod
    def of(cls, batch: Batch, pool: Pool[StateGroup], layer: Int[Array, ""]) -> Self:
        slots = batch.page_tables[pool.group.name][:, 0]
        used = (batch.query_lens > 0) & (slots >= 0) & (slots < pool.num_pages)
        slabs = jnp.where(used, pool.slab_index(slots, layer), -1)
        return cls(slabs, used & (batch.past_lens == 0))

    def read_states(self, pool: Pool[StateGroup]) -> States:
        group = pool.group
        states = lax.bitcast_convert_type(self._read(pool, 0, group.state_rows), jnp.float32)
        return states.reshape(-1, group.heads, group.key_dim, group.value_dim)

    def write_states(self, pool: Pool[StateGroup], states: States) -> Pool[StateGroup]:
        return self._write(pool, 0, pool.group.state_rows, lax.bitcast_convert_type(states, WORD))

    def read_history(self, pool: Pool[StateGroup], dtype: DTypeLike) -> History:
        """The convolution's last inputs, oldest first."""
        group, seqs = pool.group, len(self.slabs)
        words = self._read(pool, group.state_rows, pool.data.shape[3])
        shape = (seqs, group.key_heads, group.conv_taps - 1, group.channels // group.key_heads)
        values = lax.bitcast_convert_type(words, dtype).reshape(seqs, group.key_heads, -1)
        values = values[..., : shape[2] * shape[3]].reshape(shape).swapaxes(1, 2)
        parts = jnp.split(values, [group.key_dim, 2 * group.key_dim], axis=3)
        return jnp.concatenate([lax.collapse(part, 2) for part in parts], axis=2)

    def write_history(self, pool: Pool[StateGroup], history: History) -> Pool[StateGroup]:
        group, rows = pool.group, pool.data.shape[3]
        parts = [lax.collapse(part, 3) for part in split_heads(history, group)]
        values = lax.collapse(jnp.concatenate(parts, axis=3).swapaxes(1, 2), 2)
        room = (rows - group.state_rows) * group.value_dim * WORD.itemsize // history.itemsize
        values = jnp.pad(values, ((0, 0), (0, 0), (0, room - values.shape[2])))
        return self._write(pool, group.state_rows, rows, values.view(WORD))

    def _rows(self, pool: Pool[StateGroup], first: int, stop: int) -> Int[Array, "seqs heads rows"]:
        """Indices into the pool as a matrix. XLA transposes the pool for any other scatter."""
        slabs, heads, rows, _ = pool.slabs.shape
        own = jnp.where(self.slabs >= 0, self.slabs, slabs)[:, None] * heads + jnp.arange(heads)
        return own[..., None] * rows + jnp.arange(first, stop)

    def _read(self, pool: Pool[StateGroup], first: int, stop: int) -> UInt32[Array, "seqs ..."]:
        # Without a slot, the words are filled with ones, which are NaN in every float dtype.
        words = lax.collapse(pool.data, 0, 4).at[self._rows(pool, first, stop)].get(mode="fill")
        return jnp.where(self.fresh[:, None, None, None], 0, words)

    def _write(self, pool: Pool[StateGroup], first: int, stop: int, words: Array) -> Pool:
        index = self._rows(pool, first, stop).reshape(-1)
        words = words.reshape(len(index), pool.group.value_dim)
        return pool.with_data(lax.collapse(pool.data, 0, 4).at[index].set(words, mode="drop"))


def split_heads(
    x: Float[Array, "*rows channels"], group: StateGroup
) -> tuple[
    Float[Array, "*rows key_heads key_dim"],
    Float[Array, "*rows key_heads key_dim"],
    Float[Array, "*rows key_heads shared value_dim"],
]:
    """The queries, the keys, and the values that share each key head."""
    width, heads = group.key_heads * group.key_dim, (*x.shape[:-1], group.key_heads)
    q, k, v = jnp.split(x, [width, 2 * width], axis=-1)
    v = v.reshape(*heads, group.heads // group.key_heads, group.value_dim)
    return q.reshape(*heads, group.key_dim), k.reshape(*heads, group.key_dim), v
