"""Random weights in each format, with the float32 values that they stand for."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.grouped import Levels
from pallas_kernels.quantized import FP8, MXFP4

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


# An element, a group, the scales' dtype, and the other numbers.
GROUPED = {
    "q4_0": ("int4", 32, jnp.float16, ()),
    "awq": ("int4", 128, jnp.bfloat16, ("zeros",)),
    "q4_k": ("int4", 32, jnp.float16, ("offsets",)),
    "q6_k": ("int8", 16, jnp.float16, ()),
    "int8-zeros": ("int8", 64, jnp.float32, ("zeros",)),
    "nvfp4": ("e2m1", 16, jnp.float8_e4m3fn, ("row_scales",)),
    "fp8-block": ("e4m3", 64, jnp.float32, ()),
}


def random_grouped(kind, shape, rng):
    (element, group, dtype, others), rows = GROUPED[kind], shape[:-1]
    least, most = {"int4": (-8, 8), "e2m1": (0, 16)}.get(element, (-128, 128))
    levels = rng.integers(least, most, (*rows, shape[-1] // group, group), np.int8)
    if element == "e4m3":
        levels[levels & 127 == 127] = 0  # NaN
        values = levels.view(jnp.float8_e4m3fn).astype("f4")
    else:
        values = E2M1[levels] if element == "e2m1" else levels.astype("f4")
    step, groups = shape[-1] ** -0.5 / values.std(), levels.shape[:-1]
    numbers = {
        "zeros": rng.integers(least // 2, most // 2, groups, np.int8),
        "offsets": (step * rng.standard_normal(groups)).astype("f2"),
        "row_scales": (step * rng.uniform(0.5, 1.5, rows)).astype("f4"),
    }
    numbers = {name: numbers[name] for name in others}
    scales = rng.uniform(0.25, 1.5, groups) * (1 if "row_scales" in others else step)
    scales = (scales * rng.choice([-1, 1] if kind == "q4_0" else [1], groups)).astype(dtype)
    zeros, offsets = (numbers.get(n, np.zeros(groups))[..., None] for n in ("zeros", "offsets"))
    dense = ((values - zeros) * scales.astype("f4")[..., None] + offsets).reshape(shape)
    dense *= numbers.get("row_scales", np.ones(rows))[..., None]
    weight = jax.jit(Levels.pack)(Levels(levels.reshape(shape), scales, element=element, **numbers))
    return jax.tree.map(np.array, weight), dense.astype("f4")


def random_weight(kind, shape, rng, dtype=jnp.bfloat16):
    std = shape[-1] ** -0.5
    if kind in GROUPED:
        return random_grouped(kind, shape, rng)
    if kind == "fp8":
        values = (64 * rng.standard_normal(shape, "f4")).astype(jnp.float8_e4m3fn)
        scales = (std / 64 * rng.uniform(0.5, 1.5, shape[:-1])).astype("f4")
        return FP8(values, scales), values.astype("f4") * scales[..., None]
    if kind == "mxfp4":
        codes = rng.integers(0, 16, (*shape[:-1], shape[-1] // 32, 32), np.uint8)
        exponents = rng.integers(-3, 0, codes.shape[:-1]) + round(np.log2(std))
        weight = MXFP4(codes[..., ::2] + 16 * codes[..., 1::2], (exponents + 127).astype("u1"))
        return weight, np.ldexp(E2M1[codes], exponents[..., None]).reshape(shape)
    weight = (std * rng.standard_normal(shape, "f4")).astype(dtype)
    return weight, weight.astype("f4")
