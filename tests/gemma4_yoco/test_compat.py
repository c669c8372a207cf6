import subprocess
import sys

import pytest
from jax._src import compilation_cache, xla_bridge

from gemma4_yoco import compat

BEFORE_AND_AFTER_THE_FIRST_ARRAY = """
import sys, jax
from gemma4_yoco.compat import backends_are_initialized
assert not backends_are_initialized() and "flax" not in sys.modules
jax.numpy.zeros(1)
assert backends_are_initialized()
"""


def test_backends_are_initialized_by_the_first_array_and_asking_imports_no_flax():
    subprocess.run([sys.executable, "-c", BEFORE_AND_AFTER_THE_FIRST_ARRAY], check=True)


def test_backends_count_as_initialized_on_a_jax_that_will_not_say(monkeypatch):
    monkeypatch.setattr(xla_bridge, "backends_are_initialized", lambda: False)
    assert not compat.backends_are_initialized()
    monkeypatch.delattr(xla_bridge, "backends_are_initialized")
    assert compat.backends_are_initialized()


def test_a_compile_cache_with_another_reader_is_left_alone(monkeypatch):
    monkeypatch.delattr(compilation_cache, "get_executable_and_time")
    compat.delete_unreadable_cache_entries()
    assert not hasattr(compilation_cache, "get_executable_and_time")


def test_flax_finds_the_parameters_inside_a_pytree():
    class Model(compat.nnx.Module):
        def __init__(self):
            self.weights = compat.nnx.data({"a": compat.nnx.Param(1.0)})

    assert list(compat.nnx.state(Model())["weights"]) == ["a"]


def test_without_custom_primitives_a_shard_map_is_told_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.interpreters", None)
    compat._invariant_primitive.cache_clear()
    with pytest.raises(ValueError, match="check_vma=False"):
        compat.as_invariant(1)
