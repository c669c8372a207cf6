"""Drafts with no model: what followed the same tokens earlier in the sequence."""

import jax.numpy as jnp
from jaxtyping import Array, Int

_LONGEST_NGRAM = 4


def look_up(tokens: Int[Array, " width"], newest: Int[Array, ""], k: int) -> Int[Array, " k"]:
    """What followed the longest earlier match of the tokens up to `newest`; the latest, if tied."""
    place = jnp.arange(len(tokens))
    matching, score = place < newest, place
    for back in range(_LONGEST_NGRAM):
        matching &= (jnp.roll(tokens, back) == tokens[newest - back]) & (place >= back)
        score += matching * len(tokens)
    end = jnp.argmax(jnp.where(place < newest, score, -1))
    # A match that runs into the present goes round again: that is a repeating pattern.
    return tokens[end + 1 + jnp.arange(k) % jnp.maximum(newest - end, 1)]
