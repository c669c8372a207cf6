"""One token's routing: a thread block for each expert's logit, then one for each choice.

In the second kernel each lane has an expert, and counts those that beat it. So nothing is sorted.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.mosaic import common, internals
from pallas_kernels.mosaic.common import LANES, Ref, load_vector
from pallas_kernels.norm import mosaic as norm
from pallas_kernels.norm.types import Normed
from pallas_kernels.router.xla import Choices, Routing


def suits(x: Normed, routing: Routing) -> bool:
    return x.shape[0] == 1 and norm.suits(x.shape[1]) and len(routing.weight) <= LANES


@jax.jit
def route(x: Normed, routing: Routing) -> tuple[Array, Array, Choices]:
    logits, (hidden, normed) = _logits(x, routing)
    return hidden, normed, _choose(logits, routing)


def _logits(x: Normed, routing: Routing) -> tuple[Float[Array, " lanes"], tuple[Array, Array]]:
    """One for each lane, of which those past the experts are left unwritten."""

    def router_logits(x: Normed, routing: Routing, logits: Ref, settled: Ref) -> None:
        expert, own = lax.axis_index("expert"), routing  # type: tuple[Array, Ref]
        weights = norm.load(own.weight.at[expert])
        bias = 0 if own.bias is None else own.bias[expert].astype(jnp.float32)
        hidden, normed = norm.settle(x, 0)
        rounded = [piece.astype(x.dtype).astype(jnp.float32) for piece in normed]
        logits[expert] = norm.dot(rounded, weights, x.shape[1]) * routing.scale + bias
        norm.store_once(expert == 0, settled, (hidden, normed))

    out_type = jax.ShapeDtypeStruct((LANES,), jnp.float32), norm.results(x)
    grid = {"expert": len(routing.weight)}
    return common.kernel(router_logits, grid=grid, out_type=out_type)(x, routing)


def _choose(logits: Float[Array, " lanes"], routing: Routing) -> Choices:
    count, k = len(routing.weight), routing.k

    def choose_experts(logits: Ref, gains: Ref, chosen: Ref, weights: Ref) -> None:
        choice, layout = lax.axis_index("choice"), plgpu.Layout.WG_STRIDED((LANES,), vec_size=1)
        expert = plgpu.broadcasted_iota(jnp.int32, (LANES,), 0, layout=layout)
        internals.await_inputs()
        own, rank = jnp.where(expert < count, load_vector(logits), -jnp.inf), expert * 0
        for other, logit in enumerate([logits[n] for n in range(count)]):
            rank += ((own < logit) | ((own == logit) & (expert > other))).astype(jnp.int32)
        odds = jnp.where(rank < k, jnp.exp(own - own.max()), 0)
        # NaNs tie for the first place, and leave the others empty.
        chosen[0, choice] = found = jnp.where((rank == choice) & (expert < count), expert, 0).max()
        weight = jnp.where(rank == choice, odds, 0).sum() / odds.sum()
        weights[0, choice] = weight if gains is None else weight * gains[found].astype(jnp.float32)

    out_type = tuple(jax.ShapeDtypeStruct((1, k), dtype) for dtype in (jnp.int32, jnp.float32))
    kernel = common.kernel(choose_experts, grid={"choice": k}, out_type=out_type)
    return kernel(logits, routing.gains)
