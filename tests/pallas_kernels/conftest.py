import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from kv_layout import Layout
from pallas_kernels import Backend
from pallas_kernels.attention.sm80 import ring as sm80
from pallas_kernels.attention.sm90 import fp8_tiles
from pallas_kernels.attention.sm90 import ring as sm90
from pallas_kernels.matmul import conversion
from pallas_kernels.matmul.sm90 import grouped, mxfp4
from pallas_kernels.mosaic import ampere, common, copies, internals


@pytest.fixture(params=list(Layout))
def layout(request):
    return request.param


def copy_rows_at_once(source, locate, target, *, column=0, scales=None, warpgroups=1):
    """Each warpgroup fills its share of the rows, and FP8 is widened as it lands."""
    rows, width = target.shape[0] // warpgroups, target.shape[1]
    first = jax.lax.axis_index("wg") * rows if warpgroups > 1 else 0
    index, wanted = locate(first + jnp.arange(rows))
    index, wanted = jnp.where(wanted, index, 0), jnp.broadcast_to(wanted, rows)[:, None]
    values = source[...].reshape(-1, source.shape[-1]).at[index].get(mode="fill")
    values = jax.lax.dynamic_slice_in_dim(jnp.pad(values, ((0, 0), (0, width))), column, width, 1)
    if scales is not None:
        values = values.view(jnp.float8_e4m3fn).astype(jnp.float32) * scales[...][index, None]
    target[pl.ds(first, rows)] = jnp.where(wanted, values, 0).astype(target.dtype)


def copy_table_at_once(source, top, count, left, target):
    rows, columns = map(jnp.arange, target.shape)
    values = source[...].reshape(-1, source.shape[-1])[top + rows[:, None], left + columns]
    target[...] = jnp.where(rows[:, None] < count, values, jnp.zeros_like(values))


def look_up_at_once(one_by_one):
    def look_up(keys, position, *rest):
        keys = keys._replace(pages=keys.pages[...]) if position.ndim else keys
        return one_by_one(keys, position, *rest)

    return look_up


class BlockBarrier:
    """`bar.sync` as an mbarrier, which the interpreter's race detector knows."""

    def __init__(self, kernel):
        self.plain_kernel, self.ref = kernel, None

    def kernel(self, body, **options):
        if options.get("num_threads") != 2 or body.__name__ != "prefill_attention":
            self.ref = None
            return self.plain_kernel(body, **options)

        def with_barrier(*refs):
            self.ref = refs[-1]
            body(*refs[:-1])

        options["scratch_types"] = [*options["scratch_types"], plgpu.Barrier(num_arrivals=2)]
        return self.plain_kernel(with_barrier, **options)

    def synchronize(self):
        if self.ref is not None:
            plgpu.barrier_arrive(self.ref)
            plgpu.barrier_wait(self.ref)


def mma(acc, a, b):
    return acc + a.astype(jnp.float32) @ b.astype(jnp.float32)


def mxfp4_codes(stored):
    """`mxfp4.pairs` of [row, block], times 2**126. A CPU flushes subnormals, so bits are read."""
    words = stored[...].view(jnp.int32).reshape(64, 2, 4)
    bits = jnp.stack(mxfp4.pairs(words), axis=2)[..., None].view(jnp.uint16).astype(jnp.int32)
    exponent, mantissa = bits >> 7 & 0xFF, bits & 0x7F
    codes = jnp.ldexp((mantissa + 128 * (exponent > 0)) / 128, exponent.clip(1) - 1)
    return jnp.where(bits >> 15, -codes, codes).reshape(64, 2, 32)


def convert_whole_arrays(stored, exponents, strip):
    exponents = jax.lax.dynamic_slice_in_dim(exponents[...].reshape(64, -1), 2 * strip, 2, axis=1)
    pair = mxfp4.scale_pair(mxfp4.raised(exponents))[..., None].view(jnp.bfloat16)
    scales = jnp.tile(pair.astype(jnp.float32), 16) * 2.0**-126
    return (mxfp4_codes(stored) * scales).reshape(64, 64).astype(jnp.bfloat16)


def unscaled_with_headroom(stored):
    """The codes take the row's headroom here, so that none is subnormal."""
    return (mxfp4_codes(stored) / mxfp4.REMAINDER).reshape(64, 64).astype(jnp.bfloat16)


def copy_arranged_at_once(source, target):
    target[...] = mxfp4.arrange(source[...][None])[0]


def load_columns_at_once(flat, rows, columns, layout):
    is_slice = isinstance(columns, pl.Slice)
    index = columns.start + jnp.arange(columns.size) if is_slice else columns
    return flat[...].reshape(rows, -1).at[:, index].get(mode="fill")


def clear_rows_at_once(buffer, which):
    buffer[...] = jnp.where(which(jnp.arange(buffer.shape[0]))[:, None], 0, buffer[...])


def write_diagonal_at_once(row, first, group, stage):
    lines, size = stage.shape
    own = jnp.arange(size) // group == jnp.arange(lines)[:, None]
    stage[...] = jnp.where(own, row[pl.ds(first, size)], 0)


def fma_of_halves(a, b, c):
    """A CPU flushes subnormals, so `a` is read from its bits, and the power of two goes to `b`."""
    a, b, c = (jnp.asarray(x, jnp.int32)[..., None].view(jnp.uint16) for x in (a, b, c))
    exponent, mantissa = (a >> 7 & 0xFF).astype(jnp.int32), (a & 0x7F).astype(jnp.int32)
    digits = jnp.where(a >> 15, -1, 1) * (mantissa + 128 * (exponent > 0))
    power = (exponent.clip(1) << 23).view(jnp.float32)
    b, c = (x.view(jnp.bfloat16).astype(jnp.float32) for x in (b, c))
    return (
        (digits / 128 * jax.lax.optimization_barrier(power * b) + c)
        .astype(jnp.bfloat16)
        .view(jnp.int32)[..., 0]
    )


def convert_every_lane(words, element, groups):
    """Runs one lane's code on arrays of [row, lane], whose registers are two columns each."""
    stored = list(words.view(jnp.int32).reshape(64, -1, 4).swapaxes(0, 1))
    groups = jax.tree.map(lambda x: x.view("i4"), groups)
    pairs = conversion.convert_row(stored, element, groups)
    return jnp.concatenate(pairs, axis=1).view(jnp.bfloat16)


def load_fp8_at_once(block, first, *, transposed):
    codes = block[:, pl.ds(first, 64)].view(jnp.int8).astype(jnp.int16)
    pairs = (codes.T if transposed else codes).view(jnp.int32)
    return fp8_tiles.widened(pairs).reshape(64, -1).view(jnp.bfloat16)


@pytest.fixture
def interpreter(monkeypatch):
    """Runs Mosaic kernels on the CPU, and fails the test on a race."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("the Mosaic GPU interpreter needs JAX 0.12 for wgmma from registers")
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    # It runs no inline code. Only the GPU's tests cover the addresses and the registers there.
    monkeypatch.setattr(conversion, "convert", convert_every_lane)
    monkeypatch.setattr(internals, "fma_bf16x2", fma_of_halves)
    monkeypatch.setattr(internals, "multiply_singly", jnp.multiply)
    monkeypatch.setattr(internals, "and_or", lambda word, mask, bits: word & mask | bits)
    monkeypatch.setattr(fp8_tiles, "load", load_fp8_at_once)
    monkeypatch.setattr(grouped, "write_diagonal", write_diagonal_at_once)
    monkeypatch.setattr(mxfp4, "convert", convert_whole_arrays)
    monkeypatch.setattr(mxfp4, "unscaled", unscaled_with_headroom)
    monkeypatch.setattr(common, "load_columns", load_columns_at_once)
    monkeypatch.setattr(copies, "clear_rows", clear_rows_at_once)
    monkeypatch.setattr(mxfp4, "copy_arranged", copy_arranged_at_once)
    monkeypatch.setattr(copies, "start_rows", copy_rows_at_once)
    monkeypatch.setattr(copies, "start_table", copy_table_at_once)
    monkeypatch.setattr(sm80.Keys, "row", look_up_at_once(sm80.Keys.row))
    monkeypatch.setattr(sm90.Keys, "piece", look_up_at_once(sm90.Keys.piece))
    monkeypatch.setattr(copies, "widen_fp8", lambda buffer, warpgroups: None)
    monkeypatch.setattr(ampere, "as_lhs", lambda x: x)
    monkeypatch.setattr(plgpu, "mma", mma)
    barrier = BlockBarrier(common.kernel)
    monkeypatch.setattr(common, "kernel", barrier.kernel)
    monkeypatch.setattr(internals, "synchronize", barrier.synchronize)
    monkeypatch.setattr(internals, "cp_async_commit", lambda: None)
    monkeypatch.setattr(internals, "await_inputs", lambda **_: None)
    monkeypatch.setattr(internals, "hint_last_copy", lambda: None)
    monkeypatch.setattr(internals, "cp_async_wait", lambda pending: None)
    params = plgpu.InterpretGPUParams(detect_races=True)
    with jax.default_device(jax.devices("cpu")[0]), plgpu.force_gpu_interpret_mode(params):
        yield
    assert not gpu_callbacks.get_races().races_found


@pytest.fixture
def as_for_ampere(monkeypatch):
    """Mosaic then emits only what an A100 has."""
    monkeypatch.setattr(utils, "_infer_arch", lambda: (8, 0))


WAYS = {
    "xla": (Backend.XLA, None),
    "interpreter": (Backend.MOSAIC, "interpreter"),
    "sm80-interpreter": (Backend.MOSAIC_SM80, "interpreter"),
    "gpu": (Backend.MOSAIC, None),
    "sm80-gpu": (Backend.MOSAIC_SM80, "as_for_ampere"),
}


def ways(*names):
    """Each test that takes the `backend` fixture runs in these ways."""
    params = [pytest.param(name, marks=[pytest.mark.gpu] * ("gpu" in name)) for name in names]
    return pytest.mark.parametrize("backend", params, indirect=True)


EVERY_WAY = ways(*WAYS)
SM80_ON_THE_GPU_TOO = ways("xla", "interpreter", "gpu", "sm80-gpu")


@pytest.fixture(params=["xla", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """Each way that a fused operation can run."""
    backend, fixture = WAYS[request.param]
    if fixture:
        request.getfixturevalue(fixture)
    return backend
