"""Times the attention kernels at Gemma 4's shapes against the GPU's ceilings, SGLang and SDPA.

Every result is checked against float32 maths before it is timed. A timed program loops over a chain
of calls, each on another layer of the pool, so neither launches nor the L2 cache skew small cases.
"""

import argparse
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from kernel_work import HEADS, TOLERANCE, Work, decode, prefill
from targets import Results, Section, Target, parser_for, run, same_speed

from gemma4_yoco.bench import plots
from gemma4_yoco.bench.ceilings import Ceilings, measure_ceilings, seconds_per_call
from gemma4_yoco.bench.timing import interleaved_medians
from gemma4_yoco.runtime.compilation import compiler_options
from kv_layout import Batch, Geometry, Group, Layout, Pool
from pallas_kernels import Backend, paged_attention

PROMPT, DECODES = Work(prefill(8192), 256), Work(decode(63, 8192), 256)

# Each case, and how many times as fast as what it should be.
GOALS: dict[Work, dict[str, float]] = {
    PROMPT: {"SGLang": 3.5, "cuDNN": 0.9},
    Work(prefill(8192), 256, window=512): {"SGLang": 3.5},
    Work(prefill(8192), 512): {"SGLang": 3},
    Work(prefill(32768), 512): {"SGLang": 3},
    Work(decode(64, 8192), 256): {"the read ceiling": 0.9},
    Work(decode(64, 8192), 512): {"the read ceiling": 0.9},
    Work(decode(1, 32768), 512): {"the read ceiling": 0.7},
    Work(decode(1, 32768, queries=5), 512): {"the read ceiling": 0.7},
    Work(decode(1, 1000), 256, window=512): {"SGLang": 1.3},
    Work(decode(64, 1000), 256, window=512): {"SGLang": 1.3},
    DECODES: {},
    Work(DECODES.lengths + PROMPT.lengths, 256): {"the two apart": 1},
    Work(prefill(8192), 256, page=1): {"SGLang": 1},
    Work(decode(64, 8192), 256, page=1): {"SGLang": 1},
}
SM80_GOALS: dict[Work, dict[str, float]] = {
    PROMPT: {"SGLang": 2.2},
    Work(prefill(8192), 512): {"SGLang": 1.6},
    Work(decode(64, 8192), 256): {"the read ceiling": 0.8},
    Work(decode(64, 8192), 512): {"the read ceiling": 0.8},
}


def inputs(work: Work, layout: Layout, kv_dtype: str | None) -> tuple[jax.Array, Pool, Batch]:
    queries, contexts = np.array(work.lengths, np.int32).T
    table, group = work.page_table, Group("kv", work.layers, work.kv_heads, work.dim, work.window)
    shape = Geometry((group,), layout, work.page).pool_shape(group, table.size)
    normal = partial(jax.random.normal, dtype=jnp.bfloat16)
    tokens = queries.sum() + -queries.sum() % 8  # a model pads them so
    batch = Batch(
        jnp.zeros(tokens, jnp.int32),
        jnp.asarray([0, *queries.cumsum()]),
        jnp.asarray(contexts),
        {"kv": jnp.asarray(table)},
        int(queries.max()),
        decoding=int((queries == 1).sum()) if queries.max() > 1 else 0,
    )
    q = normal(jax.random.key(0), (tokens, HEADS, work.dim))
    data, scales = normal(jax.random.key(1), shape), None
    if kv_dtype:
        data = jax.lax.bitcast_convert_type(data.astype(jnp.float8_e4m3fn), jnp.uint8)
        scales = jax.random.uniform(jax.random.key(2), shape[:-1], minval=0.5)
    return q, Pool(data, group, layout, scales), batch


@jax.jit
def relative_error(
    out: jax.Array, q: jax.Array, pool: Pool, batch: Batch, tokens: jax.Array
) -> jax.Array:
    """The worst of these tokens, each as the reference sees it alone."""
    sequences, positions, _ = batch.places()
    scale, norm = q.shape[-1] ** -0.5, partial(jnp.linalg.norm, axis=-1)

    def error(token: jax.Array) -> jax.Array:
        tables = {"kv": batch.page_tables["kv"][sequences[token]]}
        alone = Batch(token, jnp.arange(2), positions[token] + 1, tables, 1)
        truth = paged_attention(q[token], pool, 0, alone, scale=scale, backend=Backend.REFERENCE)
        return norm((out[token] - truth).astype(float)) / norm(truth.astype(float))

    return jax.lax.map(error, tokens[:, None]).max()


def chain(
    backend: Backend, laps: int, q: jax.Array, pool: Pool, batch: Batch, layers: list[jax.Array]
) -> list[jax.Array]:
    """Each layer's output, so many times over. Each waits for the one before, as in a model."""
    attend = jax.jit(partial(paged_attention, scale=q.shape[-1] ** -0.5, backend=backend))

    def lap(_: jax.Array, carry: tuple[jax.Array, list[jax.Array]]) -> Any:
        q, outs = carry[0], []
        for layer in layers:
            q, out = jax.lax.optimization_barrier((q, attend(q, pool, layer, batch)))
            outs.append(out)
        return q, outs

    return jax.lax.fori_loop(0, laps, lap, (q, [q] * len(layers)))[1]


def prepare(
    work: Work, layout: Layout, kv_dtype: str | None = None, backend: Backend = Backend.MOSAIC
) -> Callable[[], float]:
    """Compiles and checks a case. The result times one call of it."""
    arrays = (
        *inputs(work, layout, kv_dtype),
        [jnp.int32(n % work.layers) for n in range(work.calls)],
    )
    backend = Backend.XLA if work.tiny else backend
    program = jax.jit(partial(chain, backend)).lower(1, *arrays).compile(compiler_options())
    out = program(1, *arrays)[0]
    if not (error := relative_error(out, *arrays[:3], work.checked_tokens)) < TOLERANCE:
        raise AssertionError(f"{work}, {layout}: {error:.3f} away from the reference")

    def seconds() -> float:
        """Many laps less one, so that launching the program does not count."""
        many, one = (seconds_per_call(partial(program, n, *arrays), 1, 1) for n in (work.laps, 1))
        return (many - one) / (work.laps - 1) / work.calls

    return seconds


def time_peers(work: Work, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Each peer's seconds, by its setting."""
    if len(set(work.lengths)) > 1 or not (args.sdpa or args.sglang):
        return {}
    if jax.default_backend() == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    import kernel_peers

    case, times = kernel_peers.Case(work), {}
    if args.sdpa:
        times["sdpa"] = kernel_peers.sdpa_seconds(case)
    if args.sglang:
        times["sglang"] = kernel_peers.sglang_seconds(case, args.sglang)
    return times


def targets(
    work: Work, rows: dict[Work, dict[str, Any]], ceilings: Ceilings, goals: dict[str, float]
) -> list[Target]:
    row, apart = rows[work], [rows[w]["seconds"] for w in (PROMPT, DECODES) if w in rows]
    baselines = {
        "SGLang": min(row.get("sglang", {}).values(), default=None),
        "cuDNN": row.get("sdpa", {}).get("cudnn"),
        "the read ceiling": row["bytes"] / ceilings.bytes,
        "the two apart": sum(s[Layout.PAGE_MAJOR] for s in apart) if len(apart) == 2 else None,
    }
    ours, name = row["seconds"][Layout.PAGE_MAJOR], row["work"]
    return [
        *(
            Target(f"{name}: speed ÷ {what}", baselines[what] and baselines[what] / ours, least)
            for what, least in goals.items()
        ),
        same_speed(name, row["seconds"]),
    ]


def shape(name: str, kv_heads: int, args: argparse.Namespace) -> Results:
    ceilings = measure_ceilings(side=128) if args.tiny else measure_ceilings()
    print(f"ceilings: {ceilings.flops / 1e12:.0f} TFLOP/s, {ceilings.bytes / 1e12:.2f} TB/s")
    goals = SM80_GOALS if args.attention is Backend.MOSAIC_SM80 else GOALS
    works = {goal: replace(goal, kv_heads=kv_heads) for goal in goals}
    works = {goal: work for goal, work in works.items() if re.search(args.cases, str(work))}
    if not works:
        raise ValueError(f"--cases {args.cases} matches no case")
    sized = {goal: work.shrunk() if args.tiny else work for goal, work in works.items()}
    with ThreadPoolExecutor(8) as pool:
        timers = {
            (w, o): pool.submit(prepare, sized[w], o, None, args.attention)
            for w in sized
            for o in Layout
        }

    rows = {}
    for goal, work in sized.items():
        own = {layout.value: timers.pop((goal, layout)).result() for layout in Layout}
        seconds = interleaved_medians(own, laps=5)
        no_peer = args.attention is Backend.MOSAIC_SM80 and "SGLang" not in goals[goal]
        peers = {} if no_peer else time_peers(work, args)
        rows[goal] = {"work": str(works[goal]), "flops": work.flops, "bytes": work.bytes}
        rows[goal] |= {"seconds": seconds, **peers}
        best = seconds | {peer: min(its.values()) for peer, its in peers.items() if its}
        print(f"{works[goal]}:", ", ".join(f"{k} {s * 1e6:.1f} us" for k, s in best.items()))

    figures = {"ceilings": ceilings._asdict(), "kernels": list(rows.values())}
    if args.plot:
        plots.prepare(folder := args.plot / name)
        device = jax.devices()[0].device_kind
        plots.draw_roofline(figures | {"layouts": list(Layout), "device": device}, folder)
    return figures, [
        target for goal in rows for target in targets(goal, rows, ceilings, goals[goal])
    ]


SECTIONS: dict[str, Section] = {"E4B": partial(shape, "E4B", 2), "E2B": partial(shape, "E2B", 1)}


def main() -> None:
    parser = parser_for(__doc__, SECTIONS)
    parser.add_argument("--cases", default="", help="a pattern for the cases' names")
    parser.add_argument("--attention", type=Backend, default="mosaic", help="or mosaic-sm80")
    parser.add_argument("--sdpa", action="store_true", help="time PyTorch's backends too")
    parser.add_argument("--sglang", type=Path, help="the folder in which its wheel is unpacked")
    parser.add_argument("--plot", type=Path, help="draw the rooflines under this folder")
    args = parser.parse_args()
    if args.sglang and not (args.sglang / "sglang/kernels/ops/attention").is_dir():
        parser.error(f"{args.sglang} has no sglang/kernels/ops/attention")
    if args.plot:
        plots.prepare(args.plot)
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.7")  # the peers take the rest
    run(SECTIONS, args)


if __name__ == "__main__":
    main()
