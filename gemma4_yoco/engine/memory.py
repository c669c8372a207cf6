"""How large the KV pools are, and so how long and how many the sequences can be."""

import bisect
import sys
from dataclasses import dataclass

import jax

from gemma4_yoco.errors import CacheTooSmallError, SettingError
from gemma4_yoco.models import cost
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.runtime.buckets import bucket
from gemma4_yoco.runtime.device import GIB, Device, format_bytes, host_bytes, is_cpu
from kv_layout import AnyGroup, Geometry, Group

STAGING_BYTES = GIB  # of pages on their way between two workers, outside the pools of each
STEP_OUTPUT_BYTES = GIB // 4  # of whole distributions or hidden states
_DRAFT_ROWS = 160  # drawing from so many takes 1 GiB, and arithmetic starts to bound the step
_MULTI_STEP_SECONDS = 0.01  # of reading weights. A launch takes the host up to 6 ms
_MULTI_STEP_BYTES = 32 * GIB  # what an H100 reads in that time, and the most on any card
_LEAST_BATCH_TOKENS = 512  # by default
_MAX_DECODE_STEPS = 8
_TOKENS_PER_SLOT = 2048  # the length of sequence that scarce memory is divided for


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_batch_tokens: int
    pages: dict[str, int]  # of each group's pool
    prefix_cache: bool = False
    host_cache_bytes: int = 0
    draft_tokens: int = 0
    decode_steps: int = 1  # the most decode steps in one program
    fused_decode: bool = True  # decode is one program. Multi-step decode needs it
    loras: tuple[str, ...] = ()  # the adapters' names, in the order of their ids
    media: bool = False  # whether prompts may have images or audio
    two_way: bool = False  # whether an image's tokens see its later ones

    @property
    def max_step(self) -> int:
        return _max_step(self.max_batch_tokens, self.draft_tokens)

    def drafts_for(self, seqs: int) -> bool:
        """Whether so many sequences decode with drafts."""
        return self.draft_tokens > 0 and bucket(seqs) * (self.draft_tokens + 1) <= _DRAFT_ROWS


def _max_step(batch_tokens: int, draft_tokens: int) -> int:
    """How far pages reach past the host's length of a sequence, with two steps' drafts pending."""
    return max(batch_tokens, 2 * draft_tokens + 1)


def has_launch_overhead() -> bool:
    """Whether launch overhead justifies one fused decode program.

    Without it, decode shares the prompts' programs, and fewer are compiled.
    """
    return not is_cpu()


def default_decode_steps(
    config: ModelConfig, geometry: Geometry, device: Device, devices: int
) -> int:
    """Enough decode steps to keep a GPU busy for longer than the host takes to launch them."""
    if not has_launch_overhead():
        return 1
    step_bytes = cost.decode_bytes(config, geometry, batch=1, context=1)
    launch_bytes = int(min(_MULTI_STEP_SECONDS * device.bandwidth, _MULTI_STEP_BYTES))
    return min(-(-launch_bytes * devices // step_bytes), _MAX_DECODE_STEPS)


def check_host_tier(geometry: Geometry, size: int, devices: int) -> None:
    least = sum(map(geometry.page_bytes, geometry.groups))
    most = host_bytes() // min(devices, jax.local_device_count())
    if size and not least <= size <= most:
        raise SettingError(
            f"host_cache_bytes must be 0, or from a page's {format_bytes(least)} to the host's "
            f"{format_bytes(most)}, not {format_bytes(size)}"
        )


def default_cache_bytes(device: Device, weights: int) -> int:
    """The free memory less weights and workspace, which takes at most half. 1 GiB on a CPU."""
    left = max(device.free_bytes - weights, 0)
    workspace = device.defaults(weights).workspace_bytes
    return min(left // 2, GIB) if device.is_cpu else max(left - workspace, left // 2)


def pages_needed(geometry: Geometry, group: AnyGroup, length: int, seqs: int, step: int) -> int:
    """A group's pages for `seqs` sequences of `length` tokens, in steps of `step` tokens."""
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


def longest_sequence(geometry: Geometry, budget: int, most: int, step: int) -> int:
    """The longest sequence, up to `most`, that fits `budget` bytes in steps of `step` tokens."""
    lengths = range(1, most + 1)
    return bisect.bisect_right(lengths, budget, key=lambda n: bytes_needed(geometry, n, 1, step))


def default_batch_tokens(geometry: Geometry, budget: int, length: int | None, most: int) -> int:
    """Halves a step, if need be, until a sequence of `length` fits beside its sliding windows."""
    steps = (step for step in (most >> n for n in range(5)) if step >= _LEAST_BATCH_TOKENS)
    return next((s for s in steps if bytes_needed(geometry, length or 1, 1, s) <= budget), most)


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
    decode_steps: int = 1,
) -> Limits:
    """Divides at most `budget` bytes among the pools. No `max_model_len` means what fits."""
    step = _max_step(max_batch_tokens, draft_tokens)

    longest = longest_sequence(geometry, budget, max_positions, step)
    length = max_model_len or max(longest, min(2, max_positions))
    if length > longest:
        raise CacheTooSmallError(
            f"the KV cache is too small: a sequence of {length} tokens needs "
            f"{format_bytes(bytes_needed(geometry, length, 1, step))}, and it has "
            f"{format_bytes(budget)}; raise kv_cache_bytes or gpu_memory_utilization, or lower "
            "max_model_len or max_batch_tokens"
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
    decode_steps = max(
        min(decode_steps, tokens // _max_step(1, draft_tokens)), 1
    )  # it needs no more pages
    fused = decode_steps > 1 or has_launch_overhead()
    return Limits(
        length,
        seqs,
        tokens,
        dealt,
        prefix_cache,
        host_cache_bytes,
        draft_tokens,
        decode_steps,
        fused,
    )
