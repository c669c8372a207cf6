"""Linked programs against NumPy. Their kernels are stand-ins, which Python runs on the CPU."""

import ctypes
import json
from functools import partial
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.chains import ffi, launch, link

SIZE = 6
KERNELS = {}  # what `link` has returned, by name
PLANS = []  # that have run


def run_kernel(code, addresses, _=0):
    """Each overwrites its result before it reads, so a result that shares an input shows."""
    arrays = (np.ctypeslib.as_array((ctypes.c_float * SIZE).from_address(a)) for a in addresses)
    a, b, out = arrays
    if b"in place" in code:
        assert addresses[0] == addresses[2]
        out[:] = out[::-1] + b
    else:
        out[:] = np.nan
        out[:] = a - b / 2


def run_chain(plan, addresses, _):
    PLANS.append(steps := json.loads(plan))
    for name, buffers in steps:
        run_kernel(KERNELS[name], [addresses[i] for i in buffers])


@pytest.fixture(scope="module", autouse=True)
def _handlers():
    ffi.register("mosaic_gpu_stand_in", run_kernel, "cpu")
    ffi.register(link.TARGET, run_chain, "cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@partial(jax.jit, static_argnames=("in_place", "waits"))
def kernel(a, b, in_place=False, waits=True):
    module = f'module attributes {{x.y = "{"in place" * in_place} {link.WAIT * waits}"}} {{}}'
    aliases = {0: 0} if in_place else {}
    call = jax.ffi.ffi_call("mosaic_gpu_stand_in", a, input_output_aliases=aliases)
    return call(a, b, module=module)


def linked(function, *args):
    lowered = jax.jit(function).lower(*args)
    KERNELS.update(link.link(lowered))
    PLANS.clear()
    return jax.block_until_ready(lowered.compile()(*args))


OPERATIONS = {  # each with its share of a random program, and what it is in NumPy
    kernel: (10, lambda a, b: a - b / 2),
    partial(kernel, in_place=True): (4, lambda a, b: a[::-1] + b),
    partial(kernel, waits=False): (1, lambda a, b: a - b / 2),
    jnp.maximum: (1, np.maximum),
    (lambda a, _: jnp.pad(a.reshape(2, 3)[None], 0)[0].ravel()): (3, lambda a, _: a),
    (lambda a, _: jax.lax.pad(a, 0.0, [(1, -1, 0)])): (1, lambda a, _: np.pad(a[:-1], (1, 0))),
    (lambda a, b: jax.lax.fori_loop(0, 2, lambda _, x: kernel(x, b), a)): (1, np.subtract),
}


@pytest.mark.parametrize("seed", range(12))
def test_a_linked_program_computes_what_it_did(seed):
    rng, functions = np.random.default_rng(seed), list(OPERATIONS)
    shares = np.array([share for share, _ in OPERATIONS.values()])
    steps = [
        (functions[rng.choice(len(shares), p=shares / shares.sum())], *-rng.geometric([0.7, 0.3]))
        for _ in range(60)
    ]

    def program(x, y, implement=lambda function: function):
        values = [x, y] * 20
        for function, a, b in steps:
            values.append(implement(function)(values[a], values[b]))
        return values[-1], values[-20], values[-40]

    inputs = rng.integers(9, size=(2, SIZE)).astype(np.float32)
    expected = program(*inputs, lambda function: OPERATIONS[function][1])
    np.testing.assert_allclose(linked(program, *inputs), expected, rtol=1e-4, atol=1e-3)
    assert PLANS


def test_a_run_passes_over_views_and_unrelated_work_and_reuses_its_buffers():
    def program(x, y):
        for turn in range(10):
            x = jnp.pad(kernel(x, y + turn)[None], 0)[0]
        return x

    x = np.arange(SIZE, dtype=np.float32)
    np.testing.assert_array_equal(linked(program, x, x * 0), x - 22.5)
    [plan] = PLANS
    assert len(plan) == 10 and len({buffers[-1] for _, buffers in plan}) == 2
    assert [b"uses_pdl" in KERNELS[name] for name, _ in plan] == [False, *[True] * 9]


def test_a_kernel_between_two_of_xlas_is_a_chain_of_its_own():
    x = np.arange(SIZE, dtype=np.float32)
    np.testing.assert_array_equal(linked(lambda x: kernel(3 * x, x) + 1, x), 2.5 * x + 1)
    [[(name, _)]] = PLANS
    assert b"uses_pdl" not in KERNELS[name]


def test_an_error_in_the_handler_is_the_programs():
    ffi.register("fails", lambda *_: {}["why"], "cpu")
    x = np.zeros(SIZE, np.float32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="fails: KeyError\\('why'\\)"):
        jax.ffi.ffi_call("fails", x)(x, plan="").block_until_ready()


def test_a_kernel_that_failed_to_compile_is_tried_again_and_one_that_did_is_not(monkeypatch):
    outcomes = [RuntimeError("no memory"), "compiled"]
    monkeypatch.setattr(launch, "_launchers", {})
    monkeypatch.setattr(launch, "_compile", Mock(side_effect=outcomes))
    with pytest.raises(RuntimeError, match="no memory"), launch.loading({"name": b""}):
        pass
    for _ in range(2):
        with launch.loading({"name": b""}):
            pass
    assert launch._compile.call_count == 2


@pytest.mark.parametrize(("version", "fault"), [((0, 12, 0), None), ((0, 11, 2), AttributeError)])
def test_a_jax_whose_launchers_are_unknown_goes_without_chains(monkeypatch, caplog, version, fault):
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(launch, "_mosaic_compiler", Mock(side_effect=fault))
    assert not launch._prepare.__wrapped__() and "do not overlap" in caplog.text
