"""The released home of the argument types of `add_norm`. Its maths is in `xla`."""

from pallas_kernels.norm.types import Normed, Residual

__all__ = ["Normed", "Residual"]
