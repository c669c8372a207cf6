"""Checks of static shapes, shared by the operations."""

import numpy as np
from jaxtyping import Array, Float, Int

from kv_layout import Batch, Group, LayoutError, Pool


def check_operand(
    name: str,
    x: Float[Array, "tokens heads dim"],
    pool: Pool,
    layer: int | Int[Array, ""],
    batch: Batch,
) -> None:
    group = pool.group
    if not isinstance(group, Group):
        raise LayoutError(f"group {group.name!r} holds no keys and values")
    if x.ndim != 3 or (len(x), x.shape[2]) != (batch.num_tokens, group.head_dim):
        raise LayoutError(
            f"{name} must be [{batch.num_tokens} tokens, heads, {group.head_dim}], not {x.shape}"
        )
    if pool.scales is None and x.dtype != pool.data.dtype:
        raise LayoutError(f"{name} is {x.dtype}, but the pool holds {pool.data.dtype}")
    check_layer(pool, layer, batch)


def check_layer(pool: Pool, layer: int | Int[Array, ""], batch: Batch) -> None:
    group = pool.group
    if isinstance(layer, int | np.integer) and not 0 <= layer < group.layers:
        raise LayoutError(f"layer {layer} is outside the pool's 0 to {group.layers - 1}")
    if group.name not in batch.page_tables:
        raise LayoutError(f"the batch has no page table for group {group.name!r}")
