"""RoPE's angles, as the kernels take them."""

from typing import NamedTuple

from jaxtyping import Array, Float


class Rotation(NamedTuple):
    """Each token's cosines and sines. Channel `i` is rotated with channel `i + dim // 2`."""

    cos: Float[Array, "tokens half"]
    sin: Float[Array, "tokens half"]
