"""Rounds rows of activations to FP8 in one pass over them, where XLA takes two."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels import quantized
from pallas_kernels.mosaic import common
from pallas_kernels.mosaic.common import Ref
from pallas_kernels.quantized import E4M3, FP8

_MAX_INPUTS = 24576  # that a warpgroup's registers hold


def quantize(x: Float[Array, "rows inputs"]) -> FP8:
    """As `quantized.quantize`, with a warpgroup for each row."""
    if x.shape[1] % (2 * common.LANES) or x.shape[1] > _MAX_INPUTS:
        return quantized.quantize(x)

    def quantize_row(x: Ref, values: Ref, scales: Ref) -> None:
        row = lax.axis_index("row")
        own = common.load_vector(x.at[row])
        scale = quantized.scale_for(jnp.abs(own).max())
        values[row] = (own / scale).astype(E4M3)
        scales[row] = scale

    results = jax.ShapeDtypeStruct(x.shape, E4M3), jax.ShapeDtypeStruct(x.shape[:1], jnp.float32)
    return FP8(*common.kernel(quantize_row, grid={"row": len(x)}, out_type=results)(x))
