"""The reference of `add_norm`, which is the XLA backend's float32 maths, with its types."""

from pallas_kernels.norm.types import Normed, Residual
from pallas_kernels.norm.xla import rms_norm, settle
from pallas_kernels.norm.xla import sum_partials as total

__all__ = ["Normed", "Residual", "rms_norm", "settle", "total"]
