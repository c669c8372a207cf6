"""The programs that the engine compiles, on weights and pools that are never allocated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gemma4_yoco import init_cache, load, prefill
from gemma4_yoco.checkpoint import open_checkpoint, presets
from gemma4_yoco.engine import memory
from gemma4_yoco.engine.generation import GenerateTask
from gemma4_yoco.engine.model_runner import ModelRunner
from gemma4_yoco.engine.page_tables import PageTables
from gemma4_yoco.engine.programs import Pipeline
from gemma4_yoco.engine.scheduler import Scheduler
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.models import forward, partition
from gemma4_yoco.models.model import Model
from gemma4_yoco.models.registry import abstract_model
from gemma4_yoco.runtime import sharding
from kv_layout import Cache, Geometry
from pallas_kernels import Backend
from tests.gemma4_yoco.goldens import GOLDENS, assert_close


class Abstract:
    """A model, and the steps that prefill one prompt and then decode."""

    def __init__(
        self, name, tokens, dtype, layout="page-major", rows=1, pages=4096, devices=1, **options
    ):
        checkpoint = open_checkpoint(name, **options)
        self.config = config = checkpoint.config
        mesh = partition.mesh_for(config, devices)
        decoder = jax.tree.map(
            lambda stored: partition.placed(mesh, stored, dtype) if mesh else stored.struct(dtype),
            abstract_model(config),
        )
        decoder = decoder if mesh else sharding.abstract(jnp.zeros(()).sharding, decoder)
        self.model = Model.of(decoder, checkpoint.generation, mesh)
        self.geometry = geometry = Geometry(config.device_groups(devices), layout, 16, dtype)
        names = [group.name for group in geometry.groups]
        self.cache = jax.eval_shape(
            sharding.per_device(mesh, lambda: Cache.zeros(geometry, dict.fromkeys(names, pages)))
        )
        sequence = Sequence(np.ones(tokens, np.int32), tokens - rows, tokens + 1)
        limits = memory.Limits(tokens + 1, 1, max(tokens, 16), dict.fromkeys(names, pages))
        self.limits, scheduler = limits, Scheduler(geometry, limits)
        scheduler.waiting.append(sequence)
        self.prefill, self.decode = scheduler.next_step(), scheduler.next_step()

    def compile(self, *steps, fast_prefill=True):
        """What the engine would run for these steps."""
        limits = memory.Limits(1, 1, 1, dict.fromkeys(self.cache.pools, 1), decode_steps=2)
        runner = ModelRunner(self.model, None, self.geometry, limits, Backend.XLA, fast_prefill)
        runner.cache, task = self.cache, GenerateTask(runner)
        runner.precompile(
            Pipeline(runner.token_programs(step.shape), task.pipeline(runner, step).values)
            for step in steps
        )
        return [executable.compiled for executable in runner.executables.ready.values()]


def flops(programs):
    return sum(program.cost_analysis().get("flops", 0) for program in programs)


def flops_per_token(config, whole_layers):
    """Of the matmuls in the first `whole_layers` layers, and of every K and V projection."""
    outputs = 0
    for i, layer in enumerate(config.layers):
        head = layer.attention
        if i < len(config.layers) - config.shared_layers:
            outputs += 2 * head.kv_heads * head.head_dim
        if i < whole_layers:
            outputs += 2 * head.heads * head.head_dim + 3 * layer.mlp_size
            outputs += 3 * config.per_layer_size
    return 2 * config.hidden_size * outputs


@pytest.mark.parametrize(
    ("name", "whole", "layers"),
    [("E4B", 23, 42), pytest.param("E2B", 14, 35, marks=pytest.mark.slow)],
)
def test_fast_prefill_cuts_compiled_flops_as_the_layer_counts_predict(name, whole, layers):
    # XLA counts a loop's body once, which leaves attention out. One layer more would add over 4%.
    tokens = 2048
    abstract = Abstract(f"random:gemma-4-{name}", tokens, jnp.float32)
    for fast, wide_layers in ((True, whole), (False, layers)):
        measured = flops(abstract.compile(abstract.prefill, fast_prefill=fast))
        predicted = tokens * flops_per_token(abstract.config, wide_layers)
        print(f"{name}, fast prefill {fast}: {measured:.4g} FLOPs, predicted {predicted:.4g}")
        assert measured == pytest.approx(predicted, rel=0.01)


def test_the_fast_path_adds_no_work_and_no_launch_to_a_short_prompt():
    abstract = Abstract(GOLDENS / "gemma4-e2b-like", 2, jnp.float32)
    fast, plain = (abstract.compile(abstract.prefill, fast_prefill=on) for on in (True, False))
    assert len(fast) == 2 <= len(plain)
    assert flops(fast) < flops(plain)


@pytest.mark.parametrize(
    ("name", "layout", "dtype", "devices"),
    [
        ("gemma4-e2b-like", "page-major", jnp.bfloat16, 1),
        ("qwen3.5", "layer-major", jnp.float32, 2),
    ],
)
def test_temporary_memory_does_not_grow_with_the_pool(name, layout, dtype, devices):
    pages = 2**21  # of one KV head, as in E2B: XLA is apt to move an axis of size 1
    abstract = Abstract(GOLDENS / name, 32, dtype, layout, pages=pages, devices=devices)
    uses = [p.memory_analysis() for p in abstract.compile(abstract.prefill, abstract.decode)]
    # Less than a byte for each page, and prefill and decode write in place.
    assert max(use.temp_size_in_bytes for use in uses) < pages
    assert max(use.output_size_in_bytes - use.alias_size_in_bytes for use in uses) < pages
    assert sum(use.alias_size_in_bytes >= abstract.cache.nbytes // devices for use in uses) == 2


def test_logits_of_many_rows_are_never_held_at_once():
    vocabulary = Abstract("random:gemma-4-E2B", 1, jnp.float32).model.decoder.vocabulary
    hidden, ids = jax.ShapeDtypeStruct((8192, 1536), jnp.float32), np.zeros(8192, np.int32)
    for function, last in ((forward.score, ids), (forward.predict, ids[:4])):
        compiled = jax.jit(function).lower(vocabulary, hidden, last).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 2**30


def test_rows_in_slices_get_the_log_probabilities_of_rows_at_once():
    vocabulary = load(GOLDENS / "gemma4-unshared", "float32").decoder.vocabulary
    rng = np.random.default_rng(0)
    hidden, ids = rng.normal(size=(600, 40)).astype(np.float32), rng.integers(256, size=600)
    expected = np.asarray(jax.nn.log_softmax(vocabulary.logits(hidden)))
    assert_close(jax.jit(forward.score)(vocabulary, hidden, ids), expected[np.arange(600), ids])
    assert_close(jax.jit(forward.predict)(vocabulary, hidden, ids[:3]), expected[:, ids[:3]])


def test_a_model_with_no_layer_before_the_cut_runs(monkeypatch):
    shape = {"num_hidden_layers": 2, "num_kv_shared_layers": 1}
    shape["layer_types"] = ["full_attention"] * 2
    monkeypatch.setitem(presets.PRESETS, "tiny", presets.PRESETS["tiny"] | shape)
    model = load("random:tiny", "float32")
    fast, plain = (
        prefill(model, init_cache(model, 1, 16), [range(9)], fast_prefill=on)[0]
        for on in (True, False)
    )
    assert_close(fast, plain)


@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [
        pytest.param("gemma-4-E2B", "layer-major", {"rows": 5}, marks=pytest.mark.slow),
        ("gemma-4-E4B", "page-major", {}),
        pytest.param("gemma-4-12B", "layer-major", {"quantization": "fp8"}, marks=pytest.mark.slow),
        pytest.param("gemma-4-26B-A4B", "page-major", {}, marks=pytest.mark.slow),
        pytest.param("gemma-4-31B", "page-major", {"devices": 2}, marks=pytest.mark.slow),
        ("gpt-oss-20b", "layer-major", {}),
        pytest.param("Qwen3.5-0.8B", "layer-major", {}, marks=pytest.mark.slow),
        ("Qwen3.5-4B", "page-major", {}),
        ("SmolLM2-135M", "page-major", {}),
        pytest.param("Llama-2-7b", "layer-major", {}, marks=pytest.mark.slow),
    ],
)
def test_published_shapes_lower_for_cuda_on_the_mosaic_kernels(name, layout, options):
    abstract = Abstract(f"random:{name}", 2048, jnp.bfloat16, layout, **options)
    model, cache = abstract.model, abstract.cache

    def prefill_and_decode(model, cache, *plans):
        """As one program, so that the two share the lowering of their cross-decoder."""
        hidden = []
        for batch, rows in plans:
            states, cache = forward.self_decoder(model, cache, batch, backend=Backend.MOSAIC)
            states, batch = forward.gather(states, batch, rows)
            states = forward.cross_decoder(model, states, cache, batch, backend=Backend.MOSAIC)
            hidden.append(forward.last(states))
        return hidden, cache

    tables = PageTables.empty(abstract.geometry, abstract.limits)
    steps = abstract.prefill, abstract.decode
    plans = [(tables.fill(step.batch, step.tables.slots), step.rows) for step in steps]
    program = jax.jit(sharding.per_device(model.mesh, prefill_and_decode))
    lowered = program.trace(model, cache, *plans).lower(lowering_platforms=("cuda",))
    text = lowered.as_text()
    assert "@mosaic_gpu" in text
    assert "stablehlo.while" not in text  # the portable backend would attend in a loop
    for hidden, (_, rows) in zip(lowered.out_info[0], plans, strict=True):
        assert hidden.shape == (rows.size, abstract.config.hidden_size)
