"""Programs that are called without JAX's checks."""

import sys
from functools import cache
from importlib import import_module
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gemma4_yoco import LLM, SamplingParams
from gemma4_yoco.runtime import dispatch
from gemma4_yoco.runtime.dispatch import launcher

SETTINGS = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 1, "attention": "xla"}


def program(total, unused, parts):
    return total + parts["row"] * parts["scalar"], {"log": jnp.log(parts["row"])}


def arguments(row):
    parts = {"row": np.float32(row), "none": None, "scalar": np.int32(10)}
    return jnp.ones(2), jnp.zeros(5), parts


def launcher_of(*args):
    return launcher(jax.jit(program, donate_argnums=0).lower(*args).compile(), args[0].sharding)


def test_host_arrays_go_up_and_unused_ones_are_skipped_and_donated_ones_are_gone():
    args = arguments([1, 1])
    results = launcher_of(*args)(*args)
    np.testing.assert_equal(jax.device_get(results), ([11, 11], {"log": [0, 0]}))
    assert args[0].is_deleted() and not args[1].is_deleted()


@pytest.fixture
def warnings_logged(caplog, monkeypatch):
    monkeypatch.setattr(dispatch, "_warn_once", cache(dispatch._warn_once.__wrapped__))
    return lambda: [record.message for record in caplog.records if record.name == "gemma4_yoco"]


def test_this_jax_launches_directly(monkeypatch, warnings_logged):
    monkeypatch.setattr(jax.stages.Compiled, "__call__", lambda *_: pytest.fail("JAX's own call"))
    args = arguments([1, 1])
    assert launcher_of(*args)(*args)[0].tolist() == [11, 11] and not warnings_logged()


class Renamed:
    """A compiled program as a JAX with other private names would give it."""

    def __init__(self, compiled, missing):
        self.compiled, self.missing = compiled, missing

    def __call__(self, *args):
        return self.compiled(*args)

    def __getattr__(self, name):
        if name == self.missing:
            raise AttributeError(name)
        value = getattr(self.compiled, name)
        return Renamed(value, self.missing) if name in ("_executable", "_params") else value


def change_jaxlib(monkeypatch, module, name, value=None):
    """Removes or replaces a name for new importers alone, since JAX itself uses it too."""
    names = vars(import_module(module)) | {name: value}
    if value is None:
        del names[name]
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(**names))


CHANGES = {
    "no ArrayImpl": ("jaxlib.xla_client", "ArrayImpl"),
    "no upload": ("jaxlib.xla_client", "batched_device_put"),
    "another upload": ("jaxlib.xla_client", "batched_device_put", lambda: None),
    "no results": ("jaxlib._jax", "ExecuteResults"),
}
ATTRIBUTES = ["_executable", "_params", "const_args", "_kept_var_idx", "xla_executable"]


@pytest.mark.parametrize("change", [*CHANGES, *ATTRIBUTES])
def test_a_jax_with_other_internals_gets_the_public_call_and_one_warning(
    change, monkeypatch, warnings_logged
):
    args = arguments([1, 1])
    compiled = Renamed(jax.jit(program).lower(*args).compile(), change)
    if change in CHANGES:
        change_jaxlib(monkeypatch, *CHANGES[change])
    for _ in range(2):
        assert launcher(compiled, args[0].sharding)(*args)[0].tolist() == [11, 11]
    [message] = warnings_logged()
    assert "slower" in message


def test_jax_can_look_for_nans_in_a_program_that_has_run_before():
    log = launcher_of(*arguments([1, -1]))
    assert np.isnan(log(*arguments([1, -1]))[1]["log"][1])
    with jax.debug_nans(True), pytest.raises(Exception, match=r"(?i)nan"):
        log(*arguments([1, -1]))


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


def greedy(llm):
    return llm.generate([1, 2, 3], SamplingParams(max_tokens=5, temperature=0))[0].token_ids


@pytest.fixture(scope="module")
def expected():
    return greedy(LLM("random:tiny", **SETTINGS))


def test_an_llm_runs_where_its_weights_are_whatever_the_default_device(expected):
    second = jax.devices("cpu")[1]
    with jax.default_device(second):
        llm = LLM("random:tiny", **SETTINGS)
    for each in (llm, LLM(llm, **SETTINGS, draft="random:tiny-assistant")):
        assert greedy(each) == expected
        assert all(x.devices() == {second} for x in jax.tree.leaves(each.engine.runner.cache))


def test_an_llm_gives_the_same_tokens_by_the_public_call(expected, monkeypatch, warnings_logged):
    change_jaxlib(monkeypatch, *CHANGES["no upload"])
    assert greedy(LLM("random:tiny", **SETTINGS)) == expected and len(warnings_logged()) == 1


def test_an_llm_takes_no_notice_of_its_callers_mesh(expected):
    outside = LLM("random:tiny", **SETTINGS)
    with jax.set_mesh(mesh := jax.sharding.Mesh(jax.devices("cpu"), "x")):
        assert greedy(outside) == greedy(LLM("random:tiny", **SETTINGS)) == expected
        assert jax.sharding.get_abstract_mesh() == mesh.abstract_mesh
