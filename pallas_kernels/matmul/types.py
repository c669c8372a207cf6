"""The types that the matmuls take on every backend."""

from collections.abc import Callable

from jaxtyping import Array, Float

from pallas_kernels.grouped import Grouped
from pallas_kernels.quantized import FP8, W8A8

type Weight = Float[Array, "_outputs inputs"] | FP8 | W8A8 | Grouped
type Activation = Callable[[Array], Array]
