from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backend import Backend, implementation
from pallas_kernels.norm import xla
from pallas_kernels.norm.types import Normed, Residual


def add_norm(
    residual: Residual, weight: Float[Array, " width"] | None, eps: float, *, backend: Backend
) -> tuple[Float[Array, "rows width"], Float[Array, "rows width"] | None]:
    """The residual's value and, given a weight, that value's norm.

    The Mosaic backend does it in one kernel where the width is a multiple of 8, from 128 up.
    """
    if Backend(backend).is_mosaic:
        mosaic = implementation("norm", backend)
        if mosaic.suits(residual.hidden.shape[1]):
            return mosaic.add_norm(Normed(residual, weight, eps))
    hidden = xla.settle(residual, eps).astype(residual.hidden.dtype)
    if weight is None:
        return hidden, None
    return hidden, xla.rms_norm(hidden, weight, eps).astype(hidden.dtype)


def sum_of_norms(
    parts: list[tuple[Float[Array, "_splits rows width"], Float[Array, " width"]]],
    eps: float,
    dtype: DTypeLike,
    *,
    backend: Backend,
) -> Float[Array, "rows width"]:
    """Norms each part's partial sums with its own weight, and adds them up."""
    if Backend(backend).is_mosaic:
        mosaic = implementation("norm", backend)
        if mosaic.suits(len(parts[0][1])):
            return mosaic.sum_of_norms(parts, eps, dtype)
    norms = [xla.rms_norm(xla.sum_partials(terms), weight, eps) for terms, weight in parts]
    return xla.sum_partials(norms).astype(dtype)
