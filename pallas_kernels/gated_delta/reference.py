"""The maths, in float32 and one token at a time. The other backends share its two steps."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from kv_layout import Batch, Pool, StateGroup
from pallas_kernels.gated_delta.slots import Slots, split_heads

NORM_EPS = 1e-6


class Tokens(NamedTuple):
    """What the delta rule takes, in float32, with queries and keys repeated for each value head."""

    q: Float[Array, "*tokens heads key_dim"]
    k: Float[Array, "*tokens heads key_dim"]
    v: Float[Array, "*tokens heads value_dim"]
    log_decay: Float[Array, "*tokens heads"]
    beta: Float[Array, "*tokens heads"]

    @classmethod
    def of(cls, convolved: Array, log_decay: Array, beta: Array, group: StateGroup) -> Self:
        def unit(x: Array) -> Array:
            x *= lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + NORM_EPS)
            return jnp.repeat(x, group.heads // group.key_heads, axis=-2)

        q, k, v = split_heads(jax.nn.silu(convolved), group)
        return cls(unit(q) * group.key_dim**-0.5, unit(k), lax.collapse(v, -3, -1), log_decay, beta)


def advance(
    state: Float[Array, "*tokens heads key_dim value_dim"], token: Tokens
) -> tuple[Float[Array, "*tokens heads value_dim"], Array]:
    """Decays the state, moves what it holds under the key towards the value, and queries it."""
    q, k = token.q[..., None], token.k[..., None]
    state *= jnp.exp(token.log_decay)[..., None, None]
    error = token.v - jnp.sum(state * k, axis=-2)
    state += k * (token.beta[..., None] * error)[..., None, :]
    return jnp.sum(state * q, axis=-2), state


def gated_delta(
    qkv: Float[Array, "tokens channels"],
    conv_weight: Float[Array, "channels taps"],
    log_decay: Float[Array, "tokens heads"],
    beta: Float[Array, "tokens heads"],
    pool: Pool[StateGroup],
    layer: Int[Array, ""],
    batch: Batch,
) -> tuple[Float[Array, "tokens heads value_dim"], Pool[StateGroup]]:
    group, slots, (sequence, _, _) = pool.group, Slots.of(batch, pool, layer), batch.places()

    def one_token(t: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (out, history, states), i = carry, sequence[t]
        inputs = jnp.concatenate([history[i], qkv[t][None]])
        token = Tokens.of(jnp.sum(inputs * conv_weight.T, axis=0), log_decay[t], beta[t], group)
        own, state = advance(states[i], token)
        return out.at[t].set(own), history.at[i].set(inputs[1:]), states.at[i].set(state)

    out = jnp.zeros((len(qkv), group.heads, group.value_dim))
    carry = out, slots.read_history(pool, qkv.dtype), slots.read_states(pool)
    out, history, states = lax.fori_loop(0, batch.query_starts[-1], one_token, carry)
    return out, slots.write_states(slots.write_history(pool, history), states)
