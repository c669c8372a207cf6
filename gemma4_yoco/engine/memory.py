"""How large the KV pools are, and so how long and how many the sequences can be."""

import bisect
import os
import sys
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from gemma4_yoco import sharding, work
from gemma4_yoco.buckets import bucket
from gemma4_yoco.config import ModelConfig
from gemma4_yoco.errors import CacheTooSmallError, SettingError
from kv_layout import AnyGroup, Geometry, Group

GIB = 2**30
WORKSPACE_BYTES = 3 * GIB  # left free on the device for a step's temporaries
STEP_OUTPUT_BYTES = GIB // 4  # of whole distributions or hidden states
GPU_BATCH_TOKENS = 8192
_DRAFT_ROWS = 160  # drawing from so many takes 1 GiB, and arithmetic starts to bound the step
_BURST_BYTES = 32 * GIB  # about 10 ms of reading weights. A launch takes the host up to 6 ms
_LONGEST_BURST = 8
_TOKENS_PER_SLOT = 2048  # the length of sequence that scarce memory is divided for
_SMALLER_WEIGHTS = 'dtype="bfloat16", quantization="fp8" and tensor_parallel each make them smaller'


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_batch_tokens: int
    pages: dict[str, int]  # of each group's pool
    prefix_cache: bool = False
    host_cache_bytes: int = 0
    draft_tokens: int = 0
    burst: int = 1  # the most decode steps in one program
    whole_decode: bool = True  # decode is one program. Bursts need it

    @property
    def max_step(self) -> int:
        return _max_step(self.max_batch_tokens, self.draft_tokens)

    def drafts_for(self, seqs: int) -> bool:
        """Whether so many sequences decode with drafts."""
        return self.draft_tokens > 0 and bucket(seqs) * (self.draft_tokens + 1) <= _DRAFT_ROWS


def _max_step(batch_tokens: int, draft_tokens: int) -> int:
    """How far a sequence's pages reach past its known length, with two steps' drafts in flight."""
    return max(batch_tokens, 2 * draft_tokens + 1)


def format_bytes(size: int) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.4g} {unit}"
    return f"{size} bytes"


def default_batch_tokens() -> int:
    return 512 if jax.default_backend() == "cpu" else GPU_BATCH_TOKENS


def default_num_seqs() -> int:
    return 16 if jax.default_backend() == "cpu" else 128


def launches_are_dear() -> bool:
    """On a CPU they are not, and decode is better off sharing the prompts' cross-decoder."""
    return jax.default_backend() != "cpu"


def default_burst(config: ModelConfig, geometry: Geometry, devices: int) -> int:
    """Enough decode steps to keep a GPU busy for longer than the host takes to launch them."""
    if not launches_are_dear():
        return 1
    step_bytes = work.decode_bytes(config, geometry, batch=1, context=1)
    return min(-(-_BURST_BYTES * devices // step_bytes), _LONGEST_BURST)


def free_device_bytes(mesh: Mesh | None = None) -> int:
    """What JAX may still allocate, on the fullest device. On a CPU, the machine's memory."""
    if mesh is None:
        return _free_bytes(jax.local_devices()[0])
    return sharding.least_of_all(mesh, min(map(_free_bytes, mesh.local_devices)))


def _free_bytes(device: Any) -> int:
    if stats := device.memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return _host_bytes()


def _host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_host_tier(geometry: Geometry, size: int, devices: int) -> None:
    least = sum(map(geometry.page_bytes, geometry.groups))
    most = _host_bytes() // min(devices, jax.local_device_count())
    if size and not least <= size <= most:
        raise SettingError(
            f"host_cache_bytes must be 0, or from a page's {format_bytes(least)} to the host's "
            f"{format_bytes(most)}, not {format_bytes(size)}"
        )


def bytes_left(weights: int, pools: int = 0, mesh: Mesh | None = None) -> int:
    """What the device will have free once these, which are not on it yet, are."""
    free = free_device_bytes(mesh)
    for what, size in (("the weights", weights), ("the weights and the KV cache", weights + pools)):
        if size >= free:
            raise SettingError(
                f"{what} take {format_bytes(size)}, but the device has {format_bytes(free)} free; "
                + ("lower kv_cache_bytes" if weights < free else _SMALLER_WEIGHTS)
            )
    return free - weights - pools


def default_cache_bytes(weights: int, mesh: Mesh | None = None) -> int:
    """What weights that are still to be loaded will leave. A CPU's memory is not ours to fill."""
    left = bytes_left(weights, mesh=mesh)
    if jax.default_backend() == "cpu":
        return min(left // 2, GIB)
    return gpu_cache_bytes(left)


def gpu_cache_bytes(left: int) -> int:
    """Of the memory that the weights leave: all but the workspace, and at least half."""
    return max(left - WORKSPACE_BYTES, left // 2, 0)


def pages_needed(geometry: Geometry, group: AnyGroup, length: int, seqs: int, step: int) -> int:
    """For `seqs` sequences of `length` tokens, which prefill `step` tokens at a time in all."""
    prefilling = min(-(-step // length), seqs)
    decoding = (seqs - prefilling) * geometry.pages_held(group, length)
    return prefilling * geometry.pages_held(group, length, step) + decoding


def bytes_needed(geometry: Geometry, length: int, seqs: int, step: int) -> int:
    return sum(
        pages_needed(geometry, group, length, seqs, step) * geometry.page_bytes(group)
        for group in geometry.groups
    )


def pool_bytes(geometry: Geometry, pages: dict[str, int]) -> int:
    return sum(pages[group.name] * geometry.page_bytes(group) for group in geometry.groups)


def fit(
    geometry: Geometry,
    budget: int,
    max_positions: int,
    *,
    max_model_len: int | None,
    max_num_seqs: int,
    max_batch_tokens: int,
    prefix_cache: bool = False,
    host_cache_bytes: int = 0,
    draft_tokens: int = 0,
    burst: int = 1,
) -> Limits:
    """Divides at most `budget` bytes among the pools. No `max_model_len` means what fits."""
    step = _max_step(max_batch_tokens, draft_tokens)

    def alone(length: int) -> int:
        return bytes_needed(geometry, length, 1, step)

    longest = bisect.bisect_right(range(1, max_positions + 1), budget, key=alone)
    length = max_model_len or max(longest, min(2, max_positions))
    if length > max_positions:
        raise SettingError(
            f"max_model_len is {length}, but the model has {max_positions} positions"
        )
    if length > longest:
        raise CacheTooSmallError(
            f"the KV cache is too small: a sequence of {length} tokens needs "
            f"{format_bytes(alone(length))}, and it has {format_bytes(budget)}; "
            "raise kv_cache_bytes, or lower max_model_len or max_batch_tokens"
        )

    # One longest sequence always fits. Short ones use every group's pages alike, so the rest is
    # dealt out page for page, until a group has all that `max_num_seqs` sequences could use, and as
    # much again for the prefix cache.
    holders = max_num_seqs * (2 if prefix_cache else 1)
    pages_per_slot = -(-min(length, _TOKENS_PER_SLOT) // geometry.page_size)

    def pages(extra: int) -> dict[str, int]:
        return {
            group.name: min(
                pages_needed(geometry, group, length, 1, step)
                + (extra if isinstance(group, Group) else extra // pages_per_slot),
                pages_needed(geometry, group, length, holders, step),
            )
            for group in geometry.groups
        }

    extras = range(min(holders * length, sys.maxsize))
    too_many = bisect.bisect_right(extras, budget, key=lambda n: pool_bytes(geometry, pages(n)))
    dealt = pages(too_many - 1)
    seqs = min(max_num_seqs, *dealt.values())  # each holds a page at least
    tokens = min(max_batch_tokens, length * seqs)
    burst = max(min(burst, tokens // _max_step(1, draft_tokens)), 1)  # it needs no more pages
    whole = burst > 1 or launches_are_dear()
    return Limits(
        length, seqs, tokens, dealt, prefix_cache, host_cache_bytes, draft_tokens, burst, whole
    )
