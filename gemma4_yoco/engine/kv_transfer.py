"""A prefix's pages on their way out of an engine, and into one."""

from collections.abc import Hashable, Iterator

import jax
import numpy as np
from jaxtyping import Int32, UInt8

from gemma4_yoco.engine.batching import Output, Step
from gemma4_yoco.engine.core import Engine, Rest
from gemma4_yoco.engine.model_runner import ModelRunner
from gemma4_yoco.engine.prefix_file import Prefix
from gemma4_yoco.engine.programs import Pipeline
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.errors import PrefixFileError
from gemma4_yoco.media.item import MediaSpan
from gemma4_yoco.runtime import sharding
from kv_layout import AnyGroup, Pool
from kv_layout.offload import BLOCK_BYTES, padded_ids

type Ids = Int32[np.ndarray, " pages"]
type Raw = UInt8[np.ndarray, "pages bytes"]  # a page's data, then any scales


def export_prefix(
    engine: Engine,
    tokens: Int32[np.ndarray, " whole_pages"],
    lora: str | None = None,
    media: tuple[MediaSpan, ...] = (),
) -> Prefix:
    """Runs the tokens, as far as the prefix cache lacks them."""
    task = _ReadTask(engine, Prefix(tokens, {}, tuple(s for s in media if s.start < len(tokens))))
    sequence = Sequence(tokens, len(tokens) - 1, len(tokens))
    sequence.lora, sequence.media = lora, media
    engine.run([sequence], task)
    return task.prefix


def import_prefix(engine: Engine, prefix: Prefix, lora: str | None = None) -> None:
    """Puts the pages in the prefix cache, for prompts with that adapter."""
    allocator, tokens = engine.scheduler.allocator, prefix.tokens
    if len(tokens) >= (most := engine.limits.max_model_len):
        raise PrefixFileError(f"the prefix has {len(tokens)} tokens, but max_model_len is {most}")
    for name in engine.limits.pages:
        if len(prefix.pages[name]) < allocator.pages_seen(name, len(tokens)):
            raise PrefixFileError(
                "an assistant looks further back than the prefix's window goes; "
                "save it again with the same draft"
            )
    with engine.exclusive():
        prefixes, runner, owner = engine.scheduler.prefixes, engine.runner, object()
        assert prefixes is not None
        prefixes.adopt(owner, tokens, lora, prefix.spans)
        runner.transfer(prefixes.drain())
        held = prefixes.pages_of(owner, len(tokens))
        for group in runner.model.config.cache_groups:
            ids, raw = held[group.name], prefix.pages[group.name]
            pool = _write(runner.cache[group.name], group, ids, raw[len(raw) - len(ids) :])
            runner.cache = runner.cache.with_pool(pool)
        prefixes.free(owner)


class _ReadTask:
    """Copies a sequence's pages to the host, after the step that completes them."""

    kind: Hashable = "read pages"

    def __init__(self, engine: Engine, prefix: Prefix) -> None:
        self._engine, self.prefix = engine, prefix

    def pipeline(self, runner: ModelRunner, step: Step) -> Pipeline:
        return Pipeline(runner.hidden_programs(step.shape), runner.inputs(step))

    def launch(self, runner: ModelRunner, step: Step) -> Rest:
        runner.run(*self.pipeline(runner, step))
        for output in step.outputs:
            held = self._engine.scheduler.allocator.pages_of(output.sequence, output.stop)
            for group in runner.model.config.cache_groups:
                name = group.name
                self.prefix.pages[name] = _read(runner.cache[name], group, held[name])
        return lambda: None

    def by_step(self, step: Step, arrays: None) -> list[None]:
        return [None]

    def receive(self, output: Output, values: None) -> bool:
        return True


def _read(pool: Pool, whole: AnyGroup, ids: Ids) -> Raw:
    """`whole` is the group on one device. The bytes are the same from any layout and mesh."""
    rows = []
    for _, block in _blocks(pool, ids):
        arrays = jax.tree.leaves(sharding.read_pages(pool, block, whole))
        rows.append(np.hstack([_bytes(array) for array in arrays]))
    return np.concatenate(rows)[: len(ids)]


def _write(pool: Pool, whole: AnyGroup, ids: Ids, raw: Raw) -> Pool:
    blank = sharding.read_pages(pool, next(_blocks(pool, ids[:0]))[1], whole)
    arrays, structure = jax.tree.flatten(blank)
    edges = np.cumsum([array[0].nbytes for array in arrays])[:-1]
    for start, block in _blocks(pool, ids):
        parts = np.hsplit(
            np.resize(raw[start : start + len(block)], (len(block), raw.shape[1])), edges
        )
        own = (p.copy().view(x.dtype).reshape(x.shape) for p, x in zip(parts, arrays, strict=True))
        pool = sharding.write_pages(pool, block, jax.tree.unflatten(structure, own))
        jax.block_until_ready(pool)
    return pool


def _bytes(array: np.ndarray) -> Raw:
    return np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)


def _blocks(pool: Pool, ids: Ids) -> Iterator[tuple[int, Ids]]:
    """At least one run of the ids, all of one size: one program moves them, in little memory."""
    size = min(max(BLOCK_BYTES * pool.num_pages // pool.nbytes, 1), pool.num_pages)
    for start in range(0, max(len(ids), 1), size):
        yield start, padded_ids(ids[start : start + size], size)
