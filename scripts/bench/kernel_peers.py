"""The attention kernels to beat: SGLang's Triton kernels and PyTorch's dense SDPA.

Each is checked against float32 maths, and timed as a CUDA graph of calls that take the layers in
turn. SGLang's source is read from an unpacked wheel, and none of it is kept here.
"""

import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from itertools import product
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from kernel_work import HEADS, TOLERANCE, Work
from torch.nn.attention import SDPBackend, sdpa_kernel

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # Triton's interpreter has no bfloat16
KV_SPLITS = (1, 2, 4, 8, 16, 32, 64, 128, 256) if ON_GPU else (2,)
SDPA_BACKENDS = ("cudnn", "flash", "efficient")

type Attend = Callable[[int], torch.Tensor]  # from a layer to its output


class Case:
    """Random inputs for sequences that all have one shape."""

    def __init__(self, work: Work) -> None:
        self.work, self.batch, self.scale = work, len(work.lengths), work.dim**-0.5
        [(self.queries, context)] = set(work.lengths)
        self.keys = min(context, (work.window or context) + self.queries - 1)
        table = torch.as_tensor(work.page_table, device=DEVICE)
        places = torch.arange(context - self.keys, context, device=DEVICE)
        self.slots = table[:, places // work.page] * work.page + places % work.page

        normal = partial(torch.randn, device=DEVICE, dtype=DTYPE)
        torch.manual_seed(0)
        self.q = normal(self.batch * self.queries, HEADS, work.dim)
        self.k, self.v = normal(2, work.layers, table.numel() * work.page, work.kv_heads, work.dim)
        self._truth = torch.stack([self._reference(int(token)) for token in work.checked_tokens])

    def visible(self, query: torch.Tensor) -> torch.Tensor:
        """Which of its sequence's `slots` each of these queries sees."""
        back = query[..., None] + self.keys - self.queries - torch.arange(self.keys, device=DEVICE)
        return (back >= 0) & (back < (self.work.window or self.keys))

    def check(self, name: str, out: torch.Tensor) -> None:
        gap = out[self.work.checked_tokens].float() - self._truth
        if not (error := (gap.norm(dim=-1) / self._truth.norm(dim=-1)).max()) < TOLERANCE:
            raise AssertionError(f"{self.work}, {name}: {error:.3f} away from the reference")

    def seconds(self, attend: Attend) -> float:
        def calls() -> None:
            for call in range(self.work.calls):
                attend(call % self.work.layers)

        replay = calls
        if ON_GPU:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                calls()
            replay = graph.replay
        times = []
        for _ in range(4 if ON_GPU else 2):
            start = time.perf_counter()
            for _ in range(laps := self.work.laps if ON_GPU else 1):
                replay()
            if ON_GPU:
                torch.cuda.synchronize()
            times.append((time.perf_counter() - start) / laps / self.work.calls)
        return statistics.median(times[1:])

    def _reference(self, token: int) -> torch.Tensor:
        sequence, query = divmod(token, self.queries)
        slots = self.slots[sequence, self.visible(torch.tensor(query, device=DEVICE))]
        q = self.q[token].float().unflatten(0, (self.work.kv_heads, -1))
        scores = torch.einsum("hgd,khd->hgk", q, self.k[0, slots].float()) * self.scale
        return torch.einsum("hgk,khd->hgd", scores.softmax(-1), self.v[0, slots].float()).flatten(
            0, 1
        )


def sdpa_seconds(case: Case) -> dict[str, float]:
    """Of each backend that has a kernel for this case, on keys and values that are dense."""
    work, group = case.work, HEADS // case.work.kv_heads
    k, v = (x[:, case.slots].transpose(2, 3).contiguous() for x in (case.k, case.v))
    q = case.q.unflatten(0, (case.batch, -1)).transpose(1, 2).contiguous()
    mask, causal = None, case.queries == case.keys and not work.window
    if causal:  # not every backend takes grouped heads
        k, v = (x.repeat_interleave(group, dim=2) for x in (k, v))
    else:  # a group's heads become more queries, so that its keys are read once
        q = q.reshape(case.batch, work.kv_heads, -1, work.dim)
        if case.queries > 1:
            seen = case.visible(torch.arange(case.queries, device=DEVICE).repeat(group))
            mask = torch.zeros(seen.shape, dtype=DTYPE, device=DEVICE).masked_fill(
                ~seen, -torch.inf
            )

    def attend(layer: int) -> torch.Tensor:
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(q, k[layer], v[layer], mask, is_causal=causal)

    times = {}
    for name in SDPA_BACKENDS:
        backend = getattr(SDPBackend, f"{name.upper()}_ATTENTION")
        with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
            try:
                out = attend(0).reshape(case.batch, HEADS, case.queries, -1)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # it has no kernel for this head size or mask
                continue
            case.check(name, out.transpose(1, 2).flatten(0, 1))
            times[name] = case.seconds(attend)
    return times


def sglang_seconds(case: Case, source: Path) -> dict[str, float]:
    """Of each of its settings."""
    times = {}
    for setting, attend in (_decodes if case.queries == 1 else _extends)(case, source):
        case.check(f"SGLang, {setting}", attend(0))
        times[setting] = case.seconds(attend)
    return times


def _decodes(case: Case, source: Path) -> Iterator[tuple[str, Attend]]:
    """It has no window here: its scheduler hands it the window's slots alone."""
    kernel = _sglang(source, "decode_attention").decode_attention_fwd
    starts, slots, out = _starts(case, case.keys), case.slots.flatten(), torch.empty_like(case.q)
    useful = [splits for splits in KV_SPLITS if splits <= max(case.keys // 32, 2)]
    for splits, early in product(useful, (False, True) if ON_GPU else (False,)):
        parts = torch.empty(case.batch, HEADS, splits, case.work.dim, device=DEVICE)
        counts = torch.full((case.batch,), splits, dtype=torch.int32, device=DEVICE)
        rest = (parts, torch.empty(parts.shape[:-1], device=DEVICE), counts, splits, case.scale)

        def attend(layer: int, rest: tuple = rest, early: bool = early) -> torch.Tensor:
            k, v = case.k[layer], case.v[layer]
            kernel(case.q, k, v, out, starts, slots, *rest, 1.0, 1.0, use_pdl=early)
            return out

        out.fill_(torch.nan)
        yield f"{splits} splits" + (", dependent launch" if early else ""), attend


def _extends(case: Case, source: Path) -> Iterator[tuple[str, Attend]]:
    """The new tokens' keys and values come contiguous, as they do in SGLang."""
    kernel, old = _sglang(source, "extend_attention").extend_attention_fwd, case.keys - case.queries
    new_k, new_v = (x[:, case.slots[:, old:].flatten()] for x in (case.k, case.v))
    out = torch.full_like(case.q, torch.nan)
    ragged = _starts(case, case.queries), _starts(case, old), case.slots[:, :old].flatten()
    options = {"custom_mask": None, "is_causal": True, "mask_indptr": None}
    options |= {"max_len_extend": case.queries, "k_scale": 1.0, "v_scale": 1.0}
    options["sliding_window_size"] = (case.work.window or 0) - 1  # it leaves out the query's own

    def attend(layer: int) -> torch.Tensor:
        pool = case.k[layer], case.v[layer]
        kernel(case.q, new_k[layer], new_v[layer], out, *pool, *ragged, **options)
        return out

    yield "extend", attend


def _starts(case: Case, length: int) -> torch.Tensor:
    return torch.arange(case.batch + 1, dtype=torch.int32, device=DEVICE) * length


@cache
def _sglang(source: Path, kernel: str) -> ModuleType:
    """Skips the packages' `__init__.py`, which import a whole server, and fakes the rest."""

    def module(name: str, **members: object) -> None:
        vars(sys.modules.setdefault(name, ModuleType(name))).update(members)

    for package in ("", ".srt", ".kernels", ".kernels.ops", ".kernels.ops.attention"):
        module(f"sglang{package}", __path__=[str(source.joinpath("sglang", *package.split(".")))])
    platform = SimpleNamespace(is_cuda=ON_GPU, is_hip=False)
    module("sglang.kernels.spec", PlatformInfo=SimpleNamespace(detect=lambda: platform))
    module(
        "sglang.srt.utils",
        **dict.fromkeys(("is_hip", "is_gfx95_supported", "is_gfx1250_supported"), lambda: False),
        get_device_core_count=lambda i: torch.cuda.get_device_properties(i).multi_processor_count,
    )
    return import_module(f"sglang.kernels.ops.attention.{kernel}")
