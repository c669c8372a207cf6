"""One parity suite for every backend and both layouts, against float32 NumPy."""

from dataclasses import replace
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kv_layout import Layout, LayoutError, StateGroup
from kv_layout.geometry import PAGE_SIZES
from pallas_kernels import Backend, BackendError, paged_attention
from pallas_kernels.attention.sm90 import fp8_tiles
from tests.pallas_kernels.cases import LAYER, LAYERS, Case, assert_rows_close
from tests.pallas_kernels.conftest import SM80_ON_THE_GPU_TOO

# Rounding the softmax weights and the output to bfloat16 costs about 0.003.
TOLERANCE = {jnp.bfloat16: 8e-3, jnp.float32: 2e-5}

# A whole prompt, an empty slot, a decode and a later chunk, sharing tiles.
MIXED = ((70, 70), (0, 0), (1, 130), (65, 200))
DECODE = ((1, 1), (0, 0), (1, 150), (1, 64), (1, 65))
SHORT = ((5, 5), (2, 129), (0, 7), (4, 258))
DECODE_THEN_PREFILL = ((1, 150), (0, 0), (1, 1), (45, 70), (0, 9), (2, 2))
LONG = ((1000, 1000), (3, 900), (300, 2100), (129, 129))
LONG_DECODE = ((1, 9000), (1, 2), (1, 777))

# Small enough for the interpreter, and between them every path of both kernels.
CORE = [
    Case(MIXED, dim=64, group=3, window=100),
    Case(((200, 330),), dim=128, group=1, kv_heads=2, page=256, window=190),
    Case(MIXED, dim=256, group=2, page=64),
    Case(MIXED, dim=512, group=1, page=8, window=50),
    Case(((45, 70),), dim=512, group=1, page=4),
    Case(DECODE, dim=64, group=3, kv_heads=2, window=64),
    Case(DECODE, dim=512, group=4, kv_heads=2, page=128),
    Case(SHORT, dim=256, group=4, window=33, page=32),
    Case(((1, 67), (1, 1)), dim=128, group=16, page=1, window=40),
]
WITH_SINKS = [
    Case(DECODE_THEN_PREFILL, dim=64, group=2, kv_heads=2, window=100, sinks=True, decoding=3),
    Case(((1, 150), (1, 2)), dim=128, group=2, sinks=True),  # over several splits of the keys
]
WHOLE_TILES = [  # of 8 heads, and windows so short that decode needs no merge
    Case(SHORT, dim=128, group=8, kv_heads=2, window=70, padding=0),
    Case(DECODE, dim=64, group=8, window=100, sinks=True),
    Case(DECODE, dim=256, group=4, kv_heads=4, window=70, sinks=True),
]
WITH_FP8 = [
    Case(DECODE_THEN_PREFILL, dim=64, group=1, kv_heads=2, window=100, decoding=3, fp8=True),
    Case(((45, 70),), dim=512, group=1, page=8, fp8=True),
    Case(((2, 70),), dim=256, page=32, fp8=True),
]
WITH_IMAGES = [
    Case(((1, 90), (150, 190), (30, 30)), group=1, window=40, decoding=1, image=70),
    Case(SHORT, dim=128, group=1, window=33, image=3),  # as few queries as a decode with drafts
]
CORE += WITH_SINKS + WITH_FP8 + WHOLE_TILES + WITH_IMAGES
MANY_SPLITS = [Case(((2, 4100),), dim=128, page=64, padding=1, sinks=True)]
WIDE = [
    *(
        Case(lengths, dim=dim, group=group, kv_heads=2, window=window)
        for lengths in (LONG, LONG_DECODE, SHORT)
        for dim, group, window in ((64, 3, None), (128, 16, 1), (256, 4, 512), (512, 8, None))
    ),
    *(
        Case(lengths, dim=dim, page=page, group=group, window=window)
        for lengths in (LONG, LONG_DECODE)
        for page, dim, group, window in zip(
            PAGE_SIZES,
            (256, 64, 512, 256, 128, 512, 64, 512, 256),
            (1, 5, 2, 7, 12, 1, 6, 4, 8),
            (512, None, 300) * 3,
            strict=True,
        )
    ),
    Case(
        ((1, 600),) * 70, dim=256, group=4, kv_heads=2, window=512
    ),  # more sequences than SMs: no splits
]
NOT_ONLY_BFLOAT16 = [
    replace(
        case, sinks=True, fp8=fp8, decoding=decoding, lengths=LONG_DECODE[:decoding] + case.lengths
    )
    for case in WIDE[:-1]
    for fp8, decoding in ((False, 3), (True, 0))
    if case.page >= 8 or not fp8
]
SHARING_SMS = [  # two blocks on each, with half its registers
    Case(((1, 700), (1, 65)) * count, dim=dim, group=4, kv_heads=2, fp8=True)
    for count, dim in ((16, 256), (16, 512), (35, 512))
]
# The published models' heads, with both kernels in each, then the other page sizes' loads.
LOWERED = [
    *(
        Case(DECODE_THEN_PREFILL, dim, group, kv_heads, page, window, 3, dim == 64, 3, fp8)
        for dim, group, kv_heads, page, window, fp8 in (
            (64, 8, 8, 16, 128, False),  # gpt-oss
            (64, 3, 3, 8, None, True),  # SmolLM2
            (128, 1, 32, 256, None, False),  # Llama 2
            (256, 2, 16, 1, 1024, False),  # 31B
            (256, 4, 2, 16, 512, True),  # E4B, Qwen3.5
            (512, 16, 1, 16, None, False),  # 12B
            (512, 8, 4, 4, None, False),  # 31B
            (512, 8, 1, 8, None, True),  # E2B
        )
    ),
    Case(SHORT, dim=512, group=8, page=64, fp8=True),  # the most shared memory
    Case(SHORT, dim=128, group=8, page=2, sinks=True),
    *MANY_SPLITS,
    SHARING_SMS[-1],
]


def attend(case, backend, q, pool, batch):
    function = jax.jit(partial(paged_attention, scale=case.scale, backend=backend))
    return function(q, pool, LAYER, batch, sinks=case.sink_logits)


def check(case, layout, backend, dtype=jnp.bfloat16):
    q, pool, batch, dense = case.build(layout, dtype)
    out = attend(case, backend, q, pool, batch)
    assert out.dtype == dtype
    assert_rows_close(out, case.expected(q, dense), TOLERANCE[dtype])


def in_turn(cases, first=0):
    """Each case in one layout, to save time. The GPU runs the core cases in both."""
    layouts = [list(Layout)[(first + i) % 2] for i in range(len(cases))]
    return pytest.mark.parametrize(
        ("case", "layout"), list(zip(cases, layouts, strict=True)), ids=str
    )


@in_turn(CORE)
def test_xla_matches_numpy(case, layout):
    check(case, layout, Backend.XLA, jnp.float32)


@in_turn([CORE[0], CORE[7], WITH_SINKS[0], WITH_FP8[0], WITH_IMAGES[0]])
def test_the_reference_matches_numpy(case, layout):
    check(case, layout, Backend.REFERENCE, jnp.float32)


@in_turn([WIDE[2], WIDE[7], WIDE[12]])
def test_xla_matches_numpy_in_bfloat16_over_many_blocks(case, layout):
    check(case, layout, Backend.XLA)


@in_turn(CORE + MANY_SPLITS, first=1)
def test_mosaic_matches_numpy_in_the_interpreter(case, layout, interpreter):
    check(case, layout, Backend.MOSAIC)


@in_turn(
    [  # The interpreter is slow on these kernels' many small copies.
        Case(((1, 40), (70, 80)), group=1, window=50, decoding=1, sinks=True, image=9),
        Case(((33, 33),), dim=512, group=2, page=1),
        Case(((5, 70),), dim=128, group=4, page=4, fp8=True),
    ]
)
def test_sm80_matches_numpy_in_the_interpreter(case, layout, interpreter):
    check(case, layout, Backend.MOSAIC_SM80)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CORE, ids=str)
def test_mosaic_matches_numpy_on_the_gpu(case, layout):
    check(case, layout, "mosaic")


@pytest.mark.gpu
@in_turn(MANY_SPLITS + WIDE + NOT_ONLY_BFLOAT16 + SHARING_SMS)
def test_mosaic_matches_numpy_at_length_on_the_gpu(case, layout):
    check(case, layout, "mosaic")


@pytest.mark.gpu
@in_turn([*CORE, *MANY_SPLITS, *WIDE, *NOT_ONLY_BFLOAT16[::3], Case(MIXED, page=1, fp8=True)])
def test_sm80_matches_numpy_on_the_gpu(case, layout, request):
    """Half the cases have the instructions of cards before Hopper, and half those after it."""
    if layout is Layout.PAGE_MAJOR:
        request.getfixturevalue("as_for_ampere")
    check(case, layout, "mosaic-sm80")


@pytest.mark.parametrize("case", LOWERED, ids=str)
def test_mosaic_lowers_for_cuda_with_no_copy_of_the_pool(case):
    q, pool, batch, _ = case.build(Layout.LAYER_MAJOR)
    function = jax.jit(partial(paged_attention, scale=case.scale, backend=Backend.MOSAIC))
    traced = function.trace(q, pool, LAYER, batch, sinks=case.sink_logits)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "decode_attention" in text
    assert ("prefill_attention" in text) == bool(case.decoding)
    # The pool is only passed on and reshaped: never sliced, gathered or transposed.
    pool_type = f"tensor<{'x'.join(map(str, pool.data.shape))}x"
    uses = [line for line in text.splitlines() if pool_type in line and "func" not in line]
    assert uses
    assert all("stablehlo.reshape" in line or "call @" in line for line in uses)


@SM80_ON_THE_GPU_TOO
def test_a_mixed_batch_in_which_no_sequence_owns_a_token_gives_zeros(backend):
    case = Case(((0, 0),) * 3, padding=48, sinks=True, decoding=2)
    q, pool, batch, _ = case.build(Layout.PAGE_MAJOR)
    assert not np.any(attend(case, backend, q, pool, replace(batch, max_query_len=48)))


def test_xla_gives_a_decoding_sequence_one_query_and_not_a_tile_of_them():
    case = WITH_SINKS[0]
    q, pool, batch, _ = case.build(Layout.PAGE_MAJOR)
    function = partial(paged_attention, scale=case.scale, backend=Backend.XLA)
    scores = f"f32[{case.decoding},{case.kv_heads},1,{case.group},104]"
    assert scores in str(jax.make_jaxpr(function)(q, pool, LAYER, batch))


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_a_lane_finds_each_fp8_byte_where_tma_has_put_it(dim):
    width = min(dim, 128)
    tiles = np.arange(64 * dim).reshape(8, 8, -1, width).swapaxes(1, 2).ravel()
    address = np.arange(64 * dim)
    stored = tiles[address ^ ((address >> 7) % (width // 16) << 4)]  # PTX's swizzle modes
    key, channel = np.mgrid[:8, :8]
    for offsets in product(range(0, 64, 8), range(0, dim, 8)):
        found = stored[fp8_tiles.place(key, channel, offsets, dim)]
        np.testing.assert_array_equal(found, (key + offsets[0]) * dim + channel + offsets[1])


def test_mosaic_refuses_fp8_in_pages_that_do_not_fill_a_tile():
    q, pool, batch, _ = (case := Case(DECODE, page=4, fp8=True)).build(Layout.PAGE_MAJOR)
    with pytest.raises(BackendError, match="pages of 8 tokens or more"):
        attend(case, Backend.MOSAIC, q, pool, batch)


def check_page_outside_the_pool(lengths, backend):
    case = Case(lengths)
    q, pool, batch, dense = case.build(Layout.LAYER_MAJOR)
    table = batch.page_tables["kv"].at[2, 1].set(pool.num_pages)
    out = np.array(attend(case, backend, q, pool, replace(batch, page_tables={"kv": table})), "f4")
    victim, expected = int(batch.query_starts[2]), case.expected(q, dense)
    assert np.isnan(out[victim]).all()
    assert_rows_close(np.delete(out, victim, 0), np.delete(expected, victim, 0), 8e-3)


@pytest.mark.parametrize("lengths", [MIXED, DECODE], ids=["prefill", "decode"])
class TestPageOutsideThePoolGivesItsSequenceNaN:
    @pytest.mark.parametrize("backend", [Backend.XLA, Backend.REFERENCE])
    def test_portable(self, lengths, backend):
        check_page_outside_the_pool(lengths, backend)

    def test_interpreter(self, lengths, interpreter):
        check_page_outside_the_pool(lengths, Backend.MOSAIC)

    @pytest.mark.gpu
    @pytest.mark.parametrize("backend", ["mosaic", "mosaic-sm80"])
    def test_gpu(self, lengths, backend):
        check_page_outside_the_pool(lengths, backend)


def test_xla_memory_grows_linearly_with_length():
    def temporary_bytes(tokens):
        q, pool, batch, _ = (case := Case(((tokens, tokens),))).build(
            Layout.PAGE_MAJOR, jnp.float32
        )
        function = jax.jit(partial(paged_attention, scale=case.scale, backend=Backend.XLA))
        return function.lower(q, pool, LAYER, batch).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8192) < 4.1 * temporary_bytes(2048)


def test_operands_that_do_not_suit_the_pool_are_refused():
    q, pool, batch, _ = Case(DECODE, kv_heads=2).build(Layout.PAGE_MAJOR)
    for message, args in {
        "must be": (q[:, :, :32], pool, LAYER, batch),
        "cannot share": (q[:, :3], pool, LAYER, batch),
        "float32": (q.astype(jnp.float32), pool, LAYER, batch),
        "layer 3 is outside": (q, pool, LAYERS, batch),
        "no keys and values": (
            q,
            replace(pool, group=StateGroup("kv", 3, 4, 3, 1, 1, 1)),
            0,
            batch,
        ),
        "no page table": (q, pool, LAYER, replace(batch, page_tables={})),
    }.items():
        with pytest.raises(LayoutError, match=message):
            paged_attention(*args, scale=1.0)
    with pytest.raises(LayoutError, match="sinks must be"):
        paged_attention(q, pool, LAYER, batch, scale=1.0, sinks=np.zeros(2))
