"""Times served adapters, `update_weights` and the gradient at E4B's shape, against their targets.

With --compile-only it fills the compilation cache for a later run, from shapes alone. That takes
little GPU memory, so it can run beside other work.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from bench_engine import nothing_compiles
from jax.stages import Compiled
from safetensors.numpy import save_file
from targets import Results, Section, Target, isolated, parser_for, run

from gemma4_yoco import LLM, SamplingParams, load, logprobs
from gemma4_yoco.bench.timing import interleaved_medians
from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.checkpoint.adapter import WEIGHTS
from gemma4_yoco.checkpoint.random_weights import random_array
from gemma4_yoco.engine.config import EngineArgs, resolve
from gemma4_yoco.engine.core import Engine
from gemma4_yoco.engine.generation import GenerateTask
from gemma4_yoco.engine.inputs import Prompt
from gemma4_yoco.engine.model_runner import ModelRunner
from gemma4_yoco.engine.requests import Request, Token
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.models.adapters import adaptable
from gemma4_yoco.models.model import Model, Origin
from gemma4_yoco.models.registry import abstract_model, weight_specs
from gemma4_yoco.runtime.compilation import compiler_options, use_persistent_cache

ADAPTERS, RANK = 8, 16
PROJECTIONS = tuple(f".{p}_proj.weight" for p in ("q", "k", "v", "o", "gate", "up", "down"))
DTYPE, LAPS = jnp.dtype("bfloat16"), 3
ENGINES = [BASE, SERVED] = ["base", "adapters"]


class Workload:
    def __init__(self, args: argparse.Namespace) -> None:
        use_persistent_cache()
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        self.name = "random:tiny" if args.tiny else "random:gemma-4-E4B"
        self.batch, self.context, self.steps = (2, 8, 8) if args.tiny else (32, 1024, 64)
        self.prompt, self.completion = (30, 2) if args.tiny else (3840, 256)
        self.starts = {"with start": self.prompt, "without": 1}
        self.checkpoint = open_checkpoint(self.name)
        self.settings: dict[str, Any] = {
            "prefix_cache": False,
            "max_model_len": self.context + self.steps + 1,
            "max_num_seqs": self.batch,
            "max_batch_tokens": self.batch * self.context,  # so that each decode step has them all
            "kv_cache_bytes": 5 * 2**29,
        }

    def load(self) -> Model:
        return load(self.name, DTYPE)

    def shapes(self) -> Model:
        """The model without its weights."""
        place = jax.device_put(0, jax.devices()[0]).sharding
        decoder = jax.tree.map(
            lambda spec: spec.struct(DTYPE).update(sharding=place),
            abstract_model(self.checkpoint.config),
        )
        return Model.of(decoder, self.checkpoint.generation, origin=Origin("", self.checkpoint))

    @contextmanager
    def lora_modules(self) -> Iterator[dict[str, str]]:
        """One adapter under every name. An engine holds each apart, whatever its values."""
        rng, tensors = np.random.default_rng(0), {}
        for name, (outputs, inputs) in adaptable(self.checkpoint.config).items():
            if name.endswith(PROJECTIONS):
                for side, shape in {"A": (RANK, inputs), "B": (outputs, RANK)}.items():
                    key = f"base_model.model.model.{name.removesuffix('weight')}lora_{side}.weight"
                    tensors[key] = (rng.random(shape, np.float32) - 0.5) / 20
        with tempfile.TemporaryDirectory() as folder:
            save_file(tensors, Path(folder, WEIGHTS))
            config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
            Path(folder, "adapter_config.json").write_text(json.dumps(config))
            yield {f"adapter-{i}": folder for i in range(ADAPTERS)}

    def engines(
        self, model: Model, names: list[str], runner: type[ModelRunner] = ModelRunner
    ) -> dict[str, Engine]:
        """As `LLM` builds them, with the programs of this workload alone."""
        plain = resolve(EngineArgs(self.name, **self.settings), sharing=model)
        with self.lora_modules() as modules:
            served = resolve(replace(plain.args, lora_modules=modules), sharing=model)
            stacks = () if names == [BASE] else served.adapters.read(served.dtype)
        engines = {}
        for name in names:
            config, own = (plain, ()) if name == BASE else (served, stacks)
            parts = runner(model, None, config.geometry, config.limits, config.backend, True, own)
            engines[name] = Engine(parts, config.geometry, config.limits, progress=False)
        return engines

    def sequences(
        self, engine: Engine, task: GenerateTask, on_token: Callable[[Token], None]
    ) -> list[Sequence]:
        """A batch that is spread evenly over the engine's adapters."""
        params = SamplingParams(max_tokens=1 + self.steps, temperature=0, ignore_eos=True)
        params = params.resolved(self.checkpoint.generation)
        loras, rng = engine.limits.loras or (None,), np.random.default_rng(0)
        rows = rng.integers(self.checkpoint.config.vocab_size, size=(self.batch, self.context))
        prompts = [Prompt(row, lora=loras[i % len(loras)]) for i, row in enumerate(rows)]
        return [task.sequence(Request(p, params, on_token), p, params) for p in prompts]

    def precompile(self, engine: Engine) -> None:
        task = GenerateTask(engine.runner)
        engine.precompile([self.sequences(engine, task, lambda token: None)], task)

    def decode(self, engine: Engine) -> tuple[float, float]:
        """A step's seconds, from the batch's first tokens to its last, and their mean logprob."""
        task, times, scores = GenerateTask(engine.runner), [], []

        def note(token: Token) -> None:
            times.append(time.perf_counter())
            scores.append(token.logprob)

        engine.run(self.sequences(engine, task, note), task)
        return (times[-1] - times[self.batch - 1]) / self.steps, float(np.mean(scores))

    def gradient(self, start: int) -> Compiled:
        """Of the completion's mean log-probability, for every weight."""

        def objective(weights: tuple[jax.Array, ...], tokens: jax.Array) -> jax.Array:
            model = jax.tree.unflatten(jax.tree.structure(shapes), weights)
            return logprobs(model, tokens, start=start)[:, -self.completion :].mean()

        shapes = self.shapes()
        tokens = jax.ShapeDtypeStruct((1, self.prompt + self.completion), jnp.int32)
        # Matmuls go to cuBLAS untuned, as the engine's do. Tuning would need memory to compile.
        untuned = {k: v for k, v in compiler_options().items() if "triton" in k or "autotune" in k}
        jitted = jax.jit(jax.value_and_grad(objective), compiler_options=untuned)
        return jitted.lower(shapes.weights, tokens).compile()


def adapters(args: argparse.Namespace) -> Results:
    work = Workload(args)
    engines = work.engines(work.load(), ENGINES)
    with ThreadPoolExecutor() as pool:
        compiled = {name: pool.submit(work.precompile, engine) for name, engine in engines.items()}
    scores, measures = {}, {}
    for name, engine in engines.items():
        compiled[name].result()
        _, scores[name] = work.decode(engine)
        measures[name] = lambda engine=engine: work.decode(engine)[0]
        step = measures[name]()
        print(f"{name}: {1e3 * step:.3f} ms at first, mean logprob {scores[name]:.6f}", flush=True)
    with nothing_compiles():
        seconds = interleaved_medians(measures, LAPS, rest=True)
    print(f"seconds for a decode step: {seconds}", flush=True)
    what = f"decode step at batch {work.batch}, {ADAPTERS} adapters of rank {RANK}"
    target = Target(f"{what} ÷ base", seconds[SERVED] / seconds[BASE], most=1.25)
    return {"seconds": seconds, "mean_logprob": scores}, [target]


def update_weights(args: argparse.Namespace) -> Results:
    work = Workload(args)
    llm, other = LLM(work.load(), **work.settings), jax.block_until_ready(work.load())
    with nothing_compiles():
        start = time.perf_counter()
        llm.update_weights(other)
        jax.block_until_ready(llm.model)
        seconds = time.perf_counter() - start
    return {"seconds": seconds}, [Target("seconds for update_weights", seconds, most=1)]


def gradient(args: argparse.Namespace) -> Results:
    work = Workload(args)
    with ThreadPoolExecutor() as pool:
        programs = {name: pool.submit(work.gradient, start) for name, start in work.starts.items()}
        weights = work.load().weights
    size = 1, work.prompt + work.completion
    tokens = np.random.default_rng(0).integers(work.checkpoint.config.vocab_size, size=size)
    values = {}

    def seconds_of(name: str) -> float:
        start = time.perf_counter()
        value, _ = jax.block_until_ready(programs[name].result()(weights, tokens.astype(np.int32)))
        values[name] = float(value)
        return time.perf_counter() - start

    measures = {name: partial(seconds_of, name) for name in programs}
    interleaved_medians(measures, 1)
    seconds = interleaved_medians(measures, LAPS, rest=True)
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    figures = {"seconds": seconds, "mean_logprob": values, "peak_bytes": peak}
    print(figures, flush=True)
    name = f"gradient for {work.prompt} + {work.completion} tokens: speed with start ÷ without"
    return figures, [Target(name, seconds["without"] / seconds["with start"], 1.4)]


class ShapesRunner(ModelRunner):
    """Compiles what a real runner would, and holds nothing on the device."""

    lost = False

    def _allocate(self) -> None:
        def state() -> Any:
            ModelRunner._allocate(self)
            return self.cache, self.page_tables, self.token_state, self.processors

        self.cache, self.page_tables, self.token_state, self.processors = jax.eval_shape(state)

    def _placed[T](self, arrays: T) -> T:
        return arrays


def compile_one(args: argparse.Namespace, name: str) -> None:
    work = Workload(args)
    if name in ENGINES:
        work.precompile(work.engines(work.shapes(), [name], ShapesRunner)[name])
    elif name in work.starts:
        work.gradient(work.starts[name])
    else:  # the programs that make random weights, but for the largest
        for spec in {spec.shape: spec for spec in weight_specs(work.checkpoint.config)}.values():
            if spec.nbytes(DTYPE) < 2**27:
                random_array(spec, DTYPE).block_until_ready()


def compile_all(args: argparse.Namespace) -> None:
    """A process for each, since tracing holds the GIL. A failure is raised once all have ended."""

    def one(name: str) -> None:
        start = time.perf_counter()
        isolated(compile_one, args, name)
        print(f"compiled in {time.perf_counter() - start:.0f} s: {name}", flush=True)

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    names = [*ENGINES, "with start", "without", "random weights"]
    with ThreadPoolExecutor(1 if args.tiny else len(names)) as pool:
        for future in [pool.submit(one, name) for name in names]:
            future.result()


SECTIONS: dict[str, Section] = {
    "adapters": adapters,
    "update-weights": update_weights,
    "gradient": gradient,
}

if __name__ == "__main__":
    parser = parser_for(__doc__, SECTIONS)
    parser.add_argument("--compile-only", action="store_true")
    arguments = parser.parse_args()
    compile_all(arguments) if arguments.compile_only else run(SECTIONS, arguments)
