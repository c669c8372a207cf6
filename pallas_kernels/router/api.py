from jaxtyping import Array, Float

from pallas_kernels.backend import Backend, implementation
from pallas_kernels.norm.api import add_norm
from pallas_kernels.norm.types import Normed
from pallas_kernels.router import xla
from pallas_kernels.router.xla import Adapter, Choices, Routing

type Rows = Float[Array, "tokens hidden"]


def route(
    x: Normed, routing: Routing, adapter: Adapter | None = None, *, backend: Backend
) -> tuple[Rows, Rows, Choices]:
    """The residual's value, its norm, and the experts for that norm.

    An `adapter` adds to the logits before they are scaled. Without one, the Mosaic backend has
    kernels for a lone token.
    """
    mosaic = implementation("router", backend) if Backend(backend).is_mosaic else None
    if mosaic and adapter is None and mosaic.suits(x, routing):
        return mosaic.route(x, routing)
    hidden, normed = add_norm(x.residual, x.weight, x.eps, backend=backend)
    assert normed is not None
    return hidden, normed, xla.choose(normed, routing, adapter)
