"""Compares a set of Mosaic kernels with the XLA backend, on small cases, on this card.

The kernels have passed their tests on few kinds of card. On any other, this runs before their first
use. Each result is kept on disk for this card, this JAX and this source.
"""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kv_layout import AnyGroup, Batch, Cache, Geometry, Group, Layout, StateGroup
from pallas_kernels.attention.api import paged_attention
from pallas_kernels.backend import Backend
from pallas_kernels.card import current_card
from pallas_kernels.gated_delta.api import gated_delta
from pallas_kernels.grouped import Levels
from pallas_kernels.grouped_matmul.api import experts
from pallas_kernels.matmul.api import add_bias, gated_matmul, matmul
from pallas_kernels.matmul.gated import Gated
from pallas_kernels.norm.api import add_norm
from pallas_kernels.norm.types import Normed, Residual
from pallas_kernels.quantized import quantize
from pallas_kernels.rope.api import rotate_and_write
from pallas_kernels.rope.types import Rotation
from pallas_kernels.router.api import route
from pallas_kernels.router.xla import Routing
from pallas_kernels.user_cache import cache_folder

logger = logging.getLogger("pallas_kernels")

type Case = Callable[[Backend], Any]  # gives arrays whose last axis is compared as a whole

_TOLERANCE = 0.03  # of a row's norm. Rounding to bfloat16 costs each backend under 0.01
_FP8_TOLERANCE = 0.1  # two backends may round a key to neighbouring FP8 values
_PAGE, _PROMPT = 16, 150
_NO_MEMORY = re.compile("out.of.memory|RESOURCE_EXHAUSTED|ALLOC_FAILED", re.IGNORECASE)


def failures(backend: Backend, groups: Iterable[AnyGroup], fp8: bool) -> dict[str, str]:
    """For each case that these pools need, what went wrong, or ""."""
    cases: dict[str, Case] = {"matmuls": _matmuls, "norm": _norm, "experts": _experts}
    cases |= {"quantised matmuls": _quantized_matmuls, "router": _router}
    for group in groups:
        if isinstance(group, StateGroup):
            cases[f"recurrent state {group.key_dim} x {group.value_dim}"] = partial(_state, group)
        else:
            name = f"attention at head size {group.head_dim}{', FP8 pages' * fp8}"
            cases[name] = partial(_attention, group.head_dim, fp8)

    def check(name: str) -> str:
        logger.info("checking the %s kernels on this card: %s", backend, name)
        return _compare(cases[name], backend, _FP8_TOLERANCE if "FP8" in name else _TOLERANCE)

    results = _kept(path := _results_path(backend))
    if new := [name for name in cases if name not in results]:
        # New threads compile side by side, and are outside any `jit` that the caller is tracing.
        with ThreadPoolExecutor(len(new)) as pool:
            results |= dict(zip(new, pool.map(check, new), strict=True))
        _keep(path, _read(path) | {name: results[name] for name in new})
    return {name: results[name] for name in cases}


def forget(backend: Backend) -> dict[str, str]:
    """Has every case checked again when it is next needed. Returns the results so far."""
    results = _kept(path := _results_path(backend))
    earlier = results.copy()
    results.clear()
    _keep(path, results)
    return earlier


def _compare(case: Case, backend: Backend, tolerance: float) -> str:
    try:
        results = [jax.tree.leaves(jax.device_get(case(one))) for one in (backend, Backend.XLA)]
    except Exception as error:  # from lowering, ptxas, the driver or the kernel itself
        if _NO_MEMORY.search(str(error)):
            raise  # it says nothing of the kernels, so it must not be kept
        return f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:300]}"
    for ours, truth in zip(*results, strict=True):
        ours, truth = ours.astype(np.float32), truth.astype(np.float32)
        size = np.linalg.norm(truth, axis=-1) + 1e-6
        if not (gap := np.max(np.linalg.norm(ours - truth, axis=-1) / size)) < tolerance:
            return f"a result is {gap:.0%} away from the XLA backend's"
    return ""


def _results_path(backend: Backend) -> Path:
    platform = jax.local_devices()[0].client.platform_version
    key = repr((backend, current_card(), platform, version("jaxlib"), _source_digest()))
    return cache_folder("kernel-checks") / hashlib.sha256(key.encode()).hexdigest()


@cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


@cache
def _kept(path: Path) -> dict[str, str]:
    """This process's results, which start as the file's."""
    return _read(path)


def _read(path: Path) -> dict[str, str]:
    """A damaged file has no results."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _keep(path: Path, results: dict[str, str]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results))
    except OSError as error:
        logger.warning("the kernels' check is not kept in %s: %s", path.parent, error.strerror)


def _normal(*shape: int, std: float = 1.0) -> np.ndarray:
    return np.random.default_rng(shape).normal(0, std, shape).astype(jnp.bfloat16)


def _mixed_batch(table: list[list[int]]) -> Batch:
    """A sequence's first token, which takes the decode kernels, and a prompt."""
    arrays = [0] * (1 + _PROMPT), [0, 1, 1 + _PROMPT], [1, _PROMPT]
    tokens, starts, lens = (np.array(x, np.int32) for x in arrays)
    return Batch(tokens, starts, lens, {"kv": np.array(table, np.int32)}, _PROMPT, decoding=1)  # type: ignore[arg-type,dict-item]


def _attention(dim: int, fp8: bool, backend: Backend) -> Any:
    """Writes and attends to a prompt. Then its last token attends again, as a decode step."""
    pages = -(-_PROMPT // _PAGE)
    batch = _mixed_batch([[0] * pages, list(range(pages, 0, -1))])
    groups, kv_dtype = (Group("kv", 2, 2, dim, window=100),), "fp8" if fp8 else None
    geometry = Geometry(groups, Layout.PAGE_MAJOR, _PAGE, jnp.bfloat16, kv_dtype)  # type: ignore[arg-type]

    @jax.jit
    def run(qkv: jax.Array, angles: jax.Array, batch: Batch) -> Any:
        pool, layer = Cache.zeros(geometry, {"kv": 1 + pages})["kv"], jnp.int32(1)
        rotation = Rotation(jnp.cos(angles), jnp.sin(angles))
        norms: Any = {"eps": 1e-6, "q_norm": 1 + qkv[0, 0, :dim] / 4, "k_norm": qkv[0, 1, :dim]}
        q, pool = rotate_and_write(
            qkv, rotation, pool, layer, batch, heads=4, backend=backend, **norms
        )
        assert q is not None
        attend = partial(paged_attention, scale=dim**-0.5, backend=backend)
        table = {"kv": batch.page_tables["kv"][1:]}
        last = Batch(batch.tokens[:1], jnp.arange(2), batch.context_lens[1:], table, 1)
        return attend(q, pool, layer, batch), attend(q[-1:], pool, layer, last)

    angles = _normal(1 + _PROMPT, dim // 2).astype(np.float32)
    return run(_normal(1, 1 + _PROMPT, 8 * dim), angles, batch)


def _state(group: StateGroup, backend: Backend) -> Any:
    geometry = Geometry((group,), Layout.PAGE_MAJOR, _PAGE, jnp.bfloat16)  # type: ignore[arg-type]
    batch, tokens = _mixed_batch([[0], [1]]), 1 + _PROMPT
    batch.page_tables[group.name] = batch.page_tables["kv"]

    @jax.jit
    def run(qkv: jax.Array, taps: jax.Array, gates: jax.Array, batch: Batch) -> jax.Array:
        pool, beta = Cache.zeros(geometry, {group.name: 2})[group.name], jax.nn.sigmoid(gates)
        out, _ = gated_delta(qkv, taps, -beta / 8, beta, pool, 0, batch, backend=backend)
        return out.reshape(tokens, -1)

    qkv, taps = _normal(tokens, group.channels), _normal(group.channels, group.conv_taps)
    return run(qkv, taps, _normal(tokens, group.heads), batch)


def _matmuls(backend: Backend) -> Any:
    @jax.jit
    def run(x: jax.Array, weight: jax.Array) -> Any:
        gated = gated_matmul(x, weight, jax.nn.gelu, backend=backend)
        terms = add_bias(matmul(x, weight, backend=backend), x[0, :256], backend=backend)
        deferred = Gated.of_halves(terms, jax.nn.gelu, x.dtype)
        pairs = (x[:1], weight), (deferred, weight[:, :128])
        return gated, [matmul(*pair, backend=backend).sum(0) for pair in pairs]

    return run(_normal(8, 2048), _normal(256, 2048, std=0.02))


def _quantized_matmuls(backend: Backend) -> Any:
    @jax.jit
    def run(x: jax.Array, weight: jax.Array, scales: jax.Array) -> Any:
        int4 = Levels(jnp.clip(3 * weight, -8, 7).astype(jnp.int8), scales).pack()  # type: ignore[call-arg]
        pairs = (x[:8], int4), (x, int4), (x[:8], quantize(weight))
        return [matmul(*pair, backend=backend).sum(0) for pair in pairs]

    return run(_normal(32, 1024), _normal(128, 1024), _normal(128, 32).astype(np.float16))


def _norm(backend: Backend) -> Any:
    @jax.jit
    def run(x: jax.Array) -> Any:
        return add_norm(Residual(x[0], x[1:], x[1, 0]), x[2, 0], 1e-6, backend=backend)

    return run(_normal(3, 4, 320))


def _experts(backend: Backend) -> Any:
    chosen = (np.arange(8, dtype=np.int32)[:, None] + np.arange(2, dtype=np.int32)) % 4
    arrays = _normal(8, 256), chosen, np.ones((8, 2)), _normal(4, 128, 256), _normal(4, 256, 64)
    return jax.jit(partial(experts, glu=jnp.multiply, backend=backend))(*arrays)


def _router(backend: Backend) -> Any:
    @jax.jit
    def run(x: jax.Array, weight: jax.Array) -> Any:
        logits = 3 * jnp.arange(16.0) % 16  # far enough apart that no rounding changes the choice
        routing = Routing(weight, logits, x[2, :16], 4, 0.01)  # type: ignore[call-arg]
        return route(Normed(Residual(x[:1]), x[1], 1e-6), routing, backend=backend)

    return run(_normal(3, 256), _normal(16, 256))
