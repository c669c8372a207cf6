"""The functions on a caller's own mesh, against transformers' tokens for unsharded prompts."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from gemma4_yoco import InputError, decode, generate, init_cache, load, prefill
from pallas_kernels import Backend
from tests.gemma4_yoco.functional.test_api import E2B, model_of, padded
from tests.gemma4_yoco.goldens import GOLDENS, GREEDY, goldens_of

ROWS = P("data")
slow = pytest.mark.slow


def data_mesh():
    return jax.make_mesh((2,), ("data",))


def prompts_on(mesh, name):
    prompts = padded([golden.prompt for golden in goldens_of(name)])
    return jax.device_put(prompts, NamedSharding(mesh, ROWS))


def expected(name, count=None):
    return [golden.greedy[:count].tolist() for golden in goldens_of(name)]


def mapped(function, mesh, **options):
    specs = {"in_specs": (P(), ROWS, ROWS), "out_specs": ROWS}
    return jax.jit(jax.shard_map(function, mesh=mesh, **specs, **options))


def generated(model, tokens, lengths):
    return generate(model, tokens, GREEDY, lengths=lengths).tokens


def drafted(model, tokens, lengths):
    return generate(model, tokens, GREEDY, lengths=lengths, draft="ngram").tokens


def stepped(model, tokens, lengths):
    def step(carry, _):
        logits, cache = carry
        return decode(model, cache, logits.argmax(-1)), logits.argmax(-1)

    first = prefill(model, init_cache(model, len(tokens), 113), tokens, lengths)
    return jax.lax.scan(step, first, length=12)[1].T


@pytest.mark.parametrize("function", [generated, stepped])
def test_prompts_sharded_over_explicit_axes_run_in_a_callers_jit(function):
    out = jax.jit(function)(model_of("llama"), *prompts_on(data_mesh(), "llama"))
    assert out.tolist() == expected("llama")


def test_a_model_and_prompts_on_the_current_mesh_run_without_a_jit():
    with jax.set_mesh(mesh := data_mesh()):
        model = jax.device_put(model_of("llama"), NamedSharding(mesh, P()))
        tokens, lengths = prompts_on(mesh, "llama")
        logits, cache = prefill(model, init_cache(model, 4, 113), tokens, lengths)
        following, _ = decode(model, cache, logits.argmax(-1))
        out = jnp.stack([logits, following], axis=1).argmax(-1)
    assert out.tolist() == expected("llama", 2)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("llama", generated),
        ("llama", stepped),
        pytest.param(E2B, drafted, marks=slow),
        pytest.param("gpt-oss", generated, marks=slow),
        pytest.param("qwen3.5", generated, marks=slow),
    ],
)
def test_each_device_of_a_shard_map_runs_its_own_prompts(name, function):
    mesh = data_mesh()
    assert mapped(function, mesh)(model_of(name), *prompts_on(mesh, name)).tolist() == expected(
        name
    )


@slow
def test_a_shard_map_may_leave_another_axis_explicit():
    mesh = jax.make_mesh((2, 2), ("data", "other"))
    run = mapped(generated, mesh, axis_names={"data"})
    assert run(model_of("llama"), *prompts_on(mesh, "llama")).tolist() == expected("llama")


@slow
def test_seeded_draws_do_not_depend_on_the_sharding():
    def drawn(model, tokens, lengths):
        params = replace(GREEDY, temperature=5, seed=1)
        return generate(model, tokens, params, lengths=lengths).tokens

    model, prompts = model_of("llama"), prompts_on(mesh := data_mesh(), "llama")
    alone = drawn(model, *jax.device_get(prompts)).tolist()
    assert mapped(drawn, mesh)(model, *prompts).tolist() == alone != expected("llama")


def test_a_shard_map_sees_that_the_results_differ_between_devices():
    mesh = data_mesh()
    run = jax.shard_map(generated, mesh=mesh, in_specs=(P(), ROWS, ROWS), out_specs=P())
    with pytest.raises(ValueError, match="replicat"):
        jax.eval_shape(run, model_of("llama"), *prompts_on(mesh, "llama"))


@pytest.mark.parametrize("function", [generated, pytest.param(stepped, marks=slow)])
def test_a_tensor_parallel_model_takes_prompts_sharded_over_its_devices(function):
    model = load(GOLDENS / "llama", "float32", tensor_parallel=(mesh := data_mesh()))
    prompts = prompts_on(mesh, "llama")
    assert jax.jit(function)(model, *prompts).tolist() == expected("llama")
    with pytest.raises(InputError, match=r"call it outside jax\.shard_map"):
        mapped(function, mesh)(model, *prompts)


@slow
def test_the_mosaic_kernels_lower_for_cuda_on_a_callers_mesh():
    def run(model, tokens, lengths):
        cache = init_cache(model, len(tokens), 113)
        cache = replace(cache, shape=replace(cache.shape, backend=Backend.MOSAIC))
        logits, cache = prefill(model, cache, tokens, lengths)
        return decode(model, cache, logits.argmax(-1))[0]

    model, prompts = load("random:tiny", "bfloat16"), prompts_on(mesh := data_mesh(), "llama")
    for program in (jax.jit(run), mapped(run, mesh)):
        lowered = program.trace(model, *prompts).lower(lowering_platforms=("cuda",))
        assert "mosaic_gpu" in lowered.as_text()
