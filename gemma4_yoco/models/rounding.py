"""Rounds weights to integers, with a float16 scale for each group. It needs no calibration data."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from pallas_kernels.grouped import Levels

# The levels at which a group's largest weight is tried. On a QAT export's grid it has one of the
# whole ones, or one that divides them. Other weights often gain by clipping it a little.
_PEAK_LEVELS = (8, 4, 6, 7, 5, 7.5, 8.5, 9)
_TIE = 1e-5  # a later level must be better by this share, which rounding to bfloat16 is not

type Groups = Float32[Array, "*rows groups group"]


def to_int4(weight: Float32[Array, "*rows inputs"], group: int) -> Levels:
    """Levels from -8 to 7, at the step that leaves each group the least squared error."""
    groups = weight.reshape(*weight.shape[:-1], -1, group)
    high, low = groups.max(-1, keepdims=True), groups.min(-1, keepdims=True)
    peak = jnp.where(high > -low, high, low)  # takes a negative level, of which there is one more

    def levels_at(peak_level: Array) -> Groups:
        return jnp.round(groups * _ratio(-peak_level, peak)).clip(-8, 7)

    def fitted(levels: Groups) -> tuple[Array, Array]:
        """The least-squares step, and how much of the group's squared norm it explains."""
        product = (groups * levels).sum(-1, keepdims=True)
        step = _ratio(product, (levels * levels).sum(-1, keepdims=True))
        return step, step * product

    def keep_better(best: tuple[Array, Array], level: Array) -> tuple[tuple[Array, Array], None]:
        (chosen, most), (_, explained) = best, fitted(levels_at(level))
        better = explained > most * (1 + _TIE)
        return (jnp.where(better, level, chosen), jnp.where(better, explained, most)), None

    (chosen, _), _ = lax.scan(keep_better, (jnp.zeros_like(peak),) * 2, jnp.array(_PEAK_LEVELS))
    levels = levels_at(chosen)
    step, _ = fitted(levels)
    # An export holds its grid rounded to bfloat16. A step that gives just that is the true one.
    step = jnp.where(jnp.isfinite(peak), step, jnp.nan)
    short = _as_bfloat16(step)
    step = jnp.where((_as_bfloat16(levels * short) == groups).all(-1, keepdims=True), short, step)
    return Levels(levels.reshape(weight.shape).astype(jnp.int8), step[..., 0].astype(jnp.float16))  # type: ignore[call-arg]


def to_int8(weight: Float32[Array, "*rows inputs"], group: int) -> Levels:
    """Levels from -127 to 127, as in GGUF's Q8_0."""
    groups = weight.reshape(*weight.shape[:-1], -1, group)
    step = jnp.abs(groups).max(-1) / 127
    levels = jnp.round(_ratio(groups, step[..., None])).reshape(weight.shape)
    return Levels(levels.astype(jnp.int8), step.astype(jnp.float16), element="int8")  # type: ignore[call-arg]


def _ratio(above: Array, below: Array) -> Array:
    """0 for a group of zeros."""
    return jnp.where(below == 0, 0, above / below)


def _as_bfloat16(x: Array) -> Array:
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)  # XLA may drop two casts
