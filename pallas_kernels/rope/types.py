"""RoPE's angles, as the kernels take them."""

from typing import NamedTuple

from jaxtyping import Array, Float


class Rotation(NamedTuple):
    """Of each channel with the one half a head away."""

    cos: Float[Array, "tokens half"]
    sin: Float[Array, "tokens half"]
