"""The KV pools that a model needs, and the kernels that will read them."""

from jax.typing import DTypeLike

from gemma4_yoco.models.config import ModelConfig
from kv_layout import Geometry, Layout
from pallas_kernels import Backend, choose_backend


def geometry_for(
    config: ModelConfig,
    dtype: DTypeLike,
    devices: int,
    kv_layout: str,
    page_size: int,
    kv_dtype: str | None,
) -> Geometry:
    """The pools of each of so many devices."""
    groups = config.device_groups(devices)
    return Geometry(groups, Layout.parse(kv_layout), page_size, dtype, kv_dtype)  # type: ignore[arg-type]


def backend_for(attention: str, geometry: Geometry) -> Backend:
    fp8_page_size = geometry.page_size if geometry.kv_dtype else None
    return choose_backend(attention, geometry.groups, geometry.dtype, fp8_page_size)
