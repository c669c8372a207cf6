"""The sm80 kernels at the published models' shapes, to lower or assemble for any card.

Each case gives a function and the shapes of its arguments.
"""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import utils

from kv_layout import Layout
from pallas_kernels import Backend, paged_attention
from pallas_kernels.grouped import Levels
from pallas_kernels.grouped_matmul.api import experts
from pallas_kernels.matmul.api import add_bias, matmul, normed_matmul
from pallas_kernels.matmul.gated import Gated
from pallas_kernels.norm.types import Normed, Residual
from pallas_kernels.quantized import FP8
from pallas_kernels.rope.api import rotate_and_write
from pallas_kernels.rope.types import Rotation
from pallas_kernels.router.api import route
from pallas_kernels.router.xla import Routing
from tests.pallas_kernels.cases import Case
from tests.pallas_kernels.weights import GROUPED

SM80 = Backend.MOSAIC_SM80


@contextmanager
def lowering_for(capability):
    """Mosaic takes the instructions that it may use from the default device, or assumes Hopper."""
    with patch.object(utils, "_infer_arch", lambda: capability):
        yield


def struct(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def attention(context=70, **heads):
    """RoPE, the write, and a step with a decode and a prompt."""
    case = Case(((1, context), (70, 70)), decoding=1, padding=1, **heads)
    q, pool, batch, _ = case.build(Layout.PAGE_MAJOR)
    tokens, q_heads, dim = q.shape

    def function(qkv, angles, pool, batch):
        layer, rotation = jnp.int32(1), Rotation(angles, angles)
        norms = (
            {"eps": 1e-6, "q_norm": qkv[0, 0, :dim], "k_norm": qkv[0, 1, :dim]} if dim > 128 else {}
        )
        q, pool = rotate_and_write(
            qkv, rotation, pool, layer, batch, heads=q_heads, backend=SM80, **norms
        )
        return paged_attention(q, pool, 1, batch, scale=1, sinks=case.sink_logits, backend=SM80)

    qkv = struct(1, tokens, (q_heads + 2 * case.kv_heads) * dim)
    return function, (qkv, struct(tokens, dim // 2, dtype="f4"), pool, batch)


def packed(kind, *shape):
    if kind is None:
        return struct(*shape)
    if kind == "fp8":
        return FP8(struct(*shape, dtype=jnp.float8_e4m3fn), struct(*shape[:-1], dtype="f4"))
    element, group, dtype, others = GROUPED[kind]
    groups = (*shape[:-1], shape[-1] // group)
    numbers = {"zeros": struct(*groups, dtype="i1"), "offsets": struct(*groups, dtype="f2")}
    numbers["row_scales"] = struct(*shape[:-1], dtype="f4")
    arrays = struct(*shape, dtype="i1"), struct(*groups, dtype=dtype)
    levels = Levels(*arrays, element=element, **{name: numbers[name] for name in others})
    return jax.eval_shape(Levels.pack, levels)


def mlp(rows, hidden, size, kind=None):
    def function(x, norm, gate_up, down):
        normed = Normed(Residual(x), norm, 1e-6)
        _, _, inner = normed_matmul(normed, gate_up, jax.nn.gelu, backend=SM80)
        return matmul(inner[0], down, backend=SM80)

    weights = struct(hidden), packed(kind, 2 * size, hidden), packed(kind, hidden, size)
    return function, (struct(rows, hidden), *weights)


def mixture(tokens, count, k, hidden, size, kind=None):
    routing = struct(tokens, k, dtype="i4"), struct(tokens, k, dtype="f4")
    weights = packed(kind, count, 2 * size, hidden), packed(kind, count, hidden, size)
    function = partial(experts, glu=jnp.multiply, backend=SM80)
    return function, (struct(tokens, hidden), *routing, *weights)


def router(count, k, hidden):
    def function(x, norm, weight, gains):
        return route(
            Normed(Residual(x), norm, 1e-6), Routing(weight, gains, gains, k, 1.0), backend=SM80
        )

    return function, (struct(1, hidden), struct(hidden), struct(count, hidden), struct(count))


def epilogues(rows, size, hidden):
    def function(terms, bias, factors, weight):
        gated = Gated.of(add_bias(terms, bias, SM80), factors, jnp.int32(1), jax.nn.gelu)
        return matmul(gated, weight, backend=SM80)

    terms = struct(2, rows, size, dtype="f4")
    return function, (terms, struct(size), struct(rows, 2 * size), struct(hidden, size))


CASES = {
    "E2B sliding, FP8 pages": partial(attention, dim=256, group=8, window=512, fp8=True),
    "E2B global": partial(attention, dim=512, group=8, context=2100),
    "E4B sliding": partial(attention, dim=256, group=4, kv_heads=2, window=512),
    "E4B global, FP8 pages": partial(attention, dim=512, group=4, kv_heads=2, fp8=True, page=1),
    "12B and 26B sliding": partial(attention, dim=256, kv_heads=8, window=1024, image=20),
    "12B global": partial(attention, dim=512, group=16),
    "26B and 31B global": partial(attention, dim=512, group=8, kv_heads=4),
    "gpt-oss": partial(attention, dim=64, group=8, kv_heads=8, window=128, sinks=True),
    "Llama 2": partial(attention, dim=128, group=1, kv_heads=32, page=256),
    "E2B MLP, FP8": partial(mlp, 8, 1536, 6144, "fp8"),
    "E4B MLP": partial(mlp, 1, 2560, 10240),
    "12B MLP, AWQ": partial(mlp, 16, 3840, 15360, "awq"),
    "26B MLP": partial(mlp, 24, 2816, 2112),
    "31B MLP, Q4_K": partial(mlp, 32, 5376, 21504, "q4_k"),
    "E4B per-layer gate, biased": partial(epilogues, 8, 256, 2560),
    "26B router": partial(router, 128, 8, 2816),
    "26B experts, decode, NVFP4": partial(mixture, 1, 128, 8, 2816, 704, "nvfp4"),
    "26B experts, prefill": partial(mixture, 8192, 128, 8, 2816, 704),
}
