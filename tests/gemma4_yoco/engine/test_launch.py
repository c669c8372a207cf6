"""Programs that are called without JAX's checks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gemma4_yoco import LLM
from gemma4_yoco.engine.launch import launcher
from tests.gemma4_yoco.goldens import GOLDENS


def program(total, unused, parts):
    return total + parts["row"] * parts["scalar"], {"log": jnp.log(parts["row"])}


def arguments(row):
    parts = {"row": np.float32(row), "none": None, "scalar": np.int32(10)}
    return jnp.ones(2), jnp.zeros(5), parts


def launch(*args):
    compiled = jax.jit(program, donate_argnums=0).lower(*args).compile()
    return launcher(compiled, args[0].sharding)(*args)


def test_host_arrays_go_up_and_unused_ones_are_skipped_and_donated_ones_are_gone():
    args = arguments([1, 1])
    np.testing.assert_equal(jax.device_get(launch(*args)), ([11, 11], {"log": [0, 0]}))
    assert args[0].is_deleted() and not args[1].is_deleted()


def test_jax_can_still_look_for_nans():
    with jax.debug_nans(True), pytest.raises(Exception, match=r"(?i)nan"):
        launch(*arguments([1, -1]))


def test_a_program_gets_the_large_constants_that_it_closes_over():
    table, other, index = jnp.arange(4096), np.arange(4096)[::-1], jnp.array(7)
    look_up = jax.jit(lambda _, i: table[i] * jnp.asarray(other)[i]).lower(table, index).compile()
    assert launcher(look_up, index.sharding)(table, index) == 7 * 4088


def test_a_program_can_still_print(capsys):
    x = jnp.ones(())
    printing = jax.jit(lambda x: jax.debug.print("{}", x, ordered=True)).lower(x).compile()
    launcher(printing, x.sharding)(x)
    jax.effects_barrier()
    assert capsys.readouterr().out == "1.0\n"


def test_an_llm_runs_where_its_weights_are_whatever_the_default_device():
    settings = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 1}
    expected, second = LLM(GOLDENS / "llama", **settings).score([1, 2, 3]), jax.devices("cpu")[1]
    with jax.default_device(second):
        llm = LLM(GOLDENS / "llama", **settings, attention="xla")
    for each in (llm, LLM(llm, **settings, attention="xla")):
        np.testing.assert_allclose(each.score([1, 2, 3]), expected, rtol=1e-4)
        assert {d for x in jax.tree.leaves(each._engine.runner.cache) for d in x.devices()} == {
            second
        }
