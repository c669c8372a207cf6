"""Ragged batches over hostile pools: pages are shuffled, and all that is not needed is NaN."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from kv_layout import Batch, Geometry, Group, Pool

LAYERS, LAYER = 3, 1


@dataclass(frozen=True)
class Case:
    lengths: tuple[tuple[int, int], ...]  # (queries, context) of each sequence
    dim: int = 64
    group: int = 2
    kv_heads: int = 1
    page: int = 16
    window: int | None = None
    padding: int = 3
    sinks: bool = False
    decoding: int = 0
    fp8: bool = False
    image: int = 0  # every other run of so many positions attends both ways

    def __str__(self):
        longest = max(queries for queries, _ in self.lengths)
        heads = f"{self.kv_heads}x{self.group}x{self.dim}"
        names = ("sinks", "decoding", "fp8", "image")
        flags = "".join(f"-{name}" for name in names if getattr(self, name))
        return f"q{longest}-heads{heads}-page{self.page}-window{self.window}{flags}"

    @property
    def sink_logits(self):
        """From far below the largest score to above it."""
        return np.linspace(8, -2, self.kv_heads * self.group, dtype="f4") if self.sinks else None

    @property
    def scale(self):
        return 2 * self.dim**-0.5

    def oldest(self, position):
        return max(position - self.window + 1, 0) if self.window else 0

    def horizons(self, queries, context):
        positions = np.arange(context - queries, context, dtype=np.int32)
        if not self.image:
            return positions
        run = positions // self.image
        return np.where(run % 2, np.minimum((run + 1) * self.image, context) - 1, positions)

    def build(self, layout, dtype=jnp.bfloat16):
        """Queries, pool and batch, then each sequence's dense `[context, 2, kv_heads, dim]` KV."""
        rng = np.random.default_rng(0)
        group = Group("kv", LAYERS, self.kv_heads, self.dim, self.window)
        geometry = Geometry((group,), layout, self.page, dtype)
        live = [range(self.oldest(n - q) // self.page, -(-n // self.page)) for q, n in self.lengths]
        count, width = sum(map(len, live)) + 2, max(map(len, live)) + 1
        stored = jnp.float8_e4m3fn if self.fp8 else dtype
        free = iter(rng.permutation(count))
        table = np.full((len(live), width), -1, np.int32)
        data = np.full((count, LAYERS, 2, self.kv_heads, self.page, self.dim), np.nan, stored)
        scales = np.full(data.shape[:-1], np.nan, np.float32)
        dense = []
        for row, pages, (queries, context) in zip(table, live, self.lengths, strict=True):
            for page in pages:
                row[page % width] = next(free)
            kv = rng.standard_normal((context, 2, self.kv_heads, self.dim)).astype(dtype)
            t = np.arange(self.oldest(context - queries), context)
            place = np.s_[row[t // self.page % width], LAYER, :, :, t % self.page]
            if self.fp8:  # the largest of each row is 448, so quantising it again changes nothing
                kv = kv.astype("f4")
                kv = (448 * kv / np.abs(kv).max(-1, keepdims=True)).astype(stored)
                scale = np.exp2(rng.integers(-9, -6, kv.shape[:-1])).astype("f4")
                data[place], scales[place] = kv[t], scale[t]
                kv = (kv.astype("f4") * scale[..., None]).astype(dtype)
            else:
                data[place] = kv[t]
            dense.append(kv)
        if layout == "layer-major":
            data, scales = data.swapaxes(0, 1), scales.swapaxes(0, 1)
        pool = Pool(jnp.asarray(data.view("u1") if self.fp8 else data), group, geometry.layout)
        pool = replace(pool, scales=jnp.asarray(scales)) if self.fp8 else pool
        queries, contexts = np.array(self.lengths, np.int32).T
        tokens = queries.sum() + self.padding
        batch = Batch(
            jnp.zeros(tokens, jnp.int32),
            jnp.asarray([0, *queries.cumsum()], jnp.int32),
            jnp.asarray(contexts),
            {"kv": jnp.asarray(table)},
            int(queries.max()),
            self.decoding,
        )
        if self.image:
            horizons = np.concatenate([self.horizons(*lengths) for lengths in self.lengths])
            batch = replace(batch, horizons=jnp.pad(horizons, (0, self.padding)))
        q = rng.standard_normal((tokens, self.kv_heads * self.group, self.dim)).astype(dtype)
        return jnp.asarray(q), pool, batch, dense

    def expected(self, q, dense):
        """Float32 NumPy on the dense keys and values. It never sees a page."""
        q = np.asarray(q).astype(np.float32)
        out, start = np.zeros_like(q), 0
        for (queries, context), kv in zip(self.lengths, dense, strict=True):
            if not queries:
                continue
            k, v = np.repeat(kv.astype(np.float32), self.group, axis=2).transpose(1, 2, 0, 3)
            scores = self.scale * q[start : start + queries].swapaxes(0, 1) @ k.swapaxes(1, 2)
            age = np.arange(context - queries, context)[:, None] - np.arange(context)
            ahead = np.arange(context) > self.horizons(queries, context)[:, None]
            scores[:, ahead | (age >= (self.window or context))] = -np.inf
            peak = scores.max(-1, keepdims=True)
            sink = np.exp(self.sink_logits[:, None, None] - peak) if self.sinks else 0
            weights = np.exp(scores - peak)
            weights /= weights.sum(-1, keepdims=True) + sink
            out[start : start + queries] = (weights @ v).swapaxes(0, 1)
            start += queries
        return out


def assert_rows_close(actual, expected, tolerance):
    """Each (token, head) on its own, so that one wrong row cannot hide in a mean."""
    error = np.linalg.norm(np.asarray(actual).astype(np.float32) - expected, axis=-1)
    np.testing.assert_array_less(error, tolerance * np.linalg.norm(expected, axis=-1) + 1e-30)
