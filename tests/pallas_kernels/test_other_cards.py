"""The sm80 kernels lower for the cards that we cannot run, within an RTX card's shared memory."""

import re

import jax
import pytest
from jax.experimental.mosaic.gpu import core

from tests.pallas_kernels.published import CASES, lowering_for

CAPABILITIES = (8, 0), (8, 6), (8, 9), (10, 0), (12, 0)


@pytest.mark.parametrize("capability", CAPABILITIES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_published_shape_lowers(name, capability, monkeypatch):
    function, args = CASES[name]()
    sizes, launch = [], core._launch

    def measured(token, grid, cluster, block, smem_buffers, *rest, **options):
        sizes.append((core.utils._infer_arch(), core._smem_tree_size(smem_buffers)))
        return launch(token, grid, cluster, block, smem_buffers, *rest, **options)

    monkeypatch.setattr(core, "_launch", measured)
    with lowering_for(capability):
        text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert re.search("choose_experts" if "router" in name else "prefill_attention|tiled_gemm", text)
    assert sizes and all(arch == capability and size < 99 * 1024 for arch, size in sizes)
