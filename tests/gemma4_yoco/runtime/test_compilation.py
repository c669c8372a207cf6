import jax
import pytest

from gemma4_yoco.runtime import compilation


def test_compiler_options_are_given_to_the_outermost_jit_alone(monkeypatch):
    monkeypatch.setattr(compilation, "compiler_options", lambda: {"xla_no_such_option": True})
    double = compilation.jit(lambda x: 2 * x)
    assert jax.jit(double)(1) == 2
    assert jax.jit(lambda: double(1))() == 2  # no argument is traced
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_no_such_option"):
        double(1)
