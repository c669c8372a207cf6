import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.engine import memory
from gemma4_yoco.errors import CacheTooSmallError
from gemma4_yoco.runtime.device import GIB
from kv_layout import Allocator, Geometry

MIB = 2**20
E2B, E4B = (open_checkpoint(f"random:gemma-4-{size}").config for size in ("E2B", "E4B"))


@pytest.mark.parametrize(
    ("config", "layers", "donors"),
    [
        (E2B, {"sliding": 12, "global": 3}, {"sliding": 13, "global": 14}),
        (E4B, {"sliding": 20, "global": 4}, {"sliding": 22, "global": 23}),
    ],
)
def test_shared_layers_own_no_storage_and_read_their_donors(config, layers, donors):
    assert {group.name: group.layers for group in config.cache_groups} == layers
    for layer in range(config.kv_layers, len(config.layers)):
        group = config.layers[layer].attention.group
        assert config.kv_slot(layer) == config.kv_slot(donors[group]) == layers[group] - 1


def test_32k_tokens_of_e4b_hold_533_mib_not_1792():
    geometry, length = Geometry(E4B.cache_groups), 32768
    assert length * sum(map(geometry.token_bytes, geometry.groups)) == 1792 * MIB
    assert round(memory.bytes_needed(geometry, length, 1, 1) / MIB) == 533

    limits = memory.fit(
        geometry, GIB, 131072, max_model_len=length, max_num_seqs=128, max_batch_tokens=8192
    )
    allocator = Allocator(geometry, limits.pages, length, 8192)
    for num_computed in range(8192, length + 1, 8192):
        allocator.extend("a", num_computed)
        allocator.trim("a", num_computed)
    held = {name: pages - allocator.free_pages(name) for name, pages in limits.pages.items()}
    assert memory.pool_bytes(geometry, held) == 532 * MIB


@given(
    st.integers(1, 3000),
    st.sampled_from([1, 16, 256]),
    st.sampled_from([1, 7, 128, 10**30]),
    st.sampled_from([1, 512, 8192]),
)
def test_a_budget_is_kept_to_and_used(mib, page_size, seqs, step):
    geometry, budget = Geometry(E4B.cache_groups, page_size=page_size), mib * MIB

    def fit(length):
        return memory.fit(
            geometry, budget, 131072, max_model_len=length, max_num_seqs=seqs, max_batch_tokens=step
        )

    if memory.bytes_needed(geometry, 2, 1, step) > budget:
        with pytest.raises(CacheTooSmallError):
            fit(None)
        return
    limits = fit(None)
    length, size = limits.max_model_len, memory.pool_bytes(geometry, limits.pages)
    assert size <= budget
    assert 1 <= limits.max_num_seqs <= min(seqs, *limits.pages.values())
    for group in geometry.groups:
        assert limits.pages[group.name] >= geometry.pages_held(group, length, step)
    spare = budget - size >= sum(map(geometry.page_bytes, geometry.groups))
    assert not spare or size == memory.bytes_needed(geometry, length, seqs, step)
    if length < 131072:
        with pytest.raises(CacheTooSmallError, match=f"{length + 1} tokens"):
            fit(length + 1)


def test_a_roomy_pool_holds_all_the_prompts_that_one_step_can_feed():
    geometry = Geometry(E4B.cache_groups)
    limits = memory.fit(
        geometry, 3 * GIB, 131072, max_model_len=1057, max_num_seqs=32, max_batch_tokens=32768
    )
    assert limits.pages == {"sliding": 32 * 67, "global": 32 * 67}
