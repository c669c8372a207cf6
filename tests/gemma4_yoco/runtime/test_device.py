"""Memory limits and JAX's start, on a GPU that is simulated."""

import os
from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest

from gemma4_yoco import LLM, InputError
from gemma4_yoco.engine import memory as engine_memory
from gemma4_yoco.engine.config import EngineArgs, resolve
from gemma4_yoco.runtime import device
from gemma4_yoco.runtime.device import GIB, Device

OURS, DEPRECATED = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"


@pytest.fixture(autouse=True)
def card(monkeypatch):
    device.warn_once.cache_clear()
    monkeypatch.setattr(device, "_gpu_bytes", lambda ordinal: 80 * GIB)
    for name in (OURS, DEPRECATED):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("asked", "started", "given", "seen"),
    [
        (None, False, {}, "0.9"),
        (0.5, False, {}, "0.5"),
        (0.5, True, {}, None),
        (None, False, {OURS: "0.3"}, "0.3"),
        (0.5, False, {DEPRECATED: "0.3"}, None),
    ],
)
def test_an_llm_sets_the_limit_only_of_a_jax_that_has_none(
    monkeypatch, asked, started, given, seen
):
    def backend():
        raise RuntimeError(f"limit {os.getenv(OURS)}\nand more")

    monkeypatch.setattr(device, "backends_are_initialized", lambda: started)
    monkeypatch.setattr(jax, "default_backend", backend)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=rf"JAX cannot start \(limit {seen}\).*cuda12"):
        LLM("random:tiny", gpu_memory_utilization=asked)
    assert os.getenv(OURS) == given.get(OURS)


@pytest.mark.parametrize(
    ("asked", "free", "warned"),
    [(None, 50, False), (0.5, 30, False), (0.75, 50, False), (0.9, 50, True)],
)
def test_the_lower_of_jaxs_limit_and_the_asked_one_holds(monkeypatch, caplog, asked, free, warned):
    stats = {"bytes_limit": 60 * GIB, "bytes_in_use": 10 * GIB}
    gpu = SimpleNamespace(memory_stats=lambda: stats, local_hardware_id=0)
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    assert Device.present(None, asked).free_bytes == free * GIB
    assert ("limited to 0.75" in caplog.text) == warned


@pytest.mark.parametrize(
    ("platforms", "gpu_bytes", "warnings"), [("", GIB, 1), ("cpu", GIB, 0), ("", 0, 0)]
)
def test_a_gpu_that_jax_cannot_use_is_reported_once(
    monkeypatch, caplog, platforms, gpu_bytes, warnings
):
    monkeypatch.setattr(device, "_gpu_bytes", lambda ordinal: gpu_bytes)
    config = SimpleNamespace(values={"jax_platforms": platforms})
    monkeypatch.setattr(
        device, "jax", SimpleNamespace(config=config, default_backend=lambda: "cpu")
    )
    device.start(0.9)
    device.start(0.9)
    assert caplog.text.count("cannot use this machine's GPU") == warnings


@pytest.mark.parametrize("share", [0, 1.5, -1, float("nan"), "0.9"])
def test_a_share_that_is_none_is_refused(share):
    with pytest.raises(InputError, match="gpu_memory_utilization"):
        LLM("random:tiny", gpu_memory_utilization=share)


@pytest.mark.parametrize(
    ("memory", "bandwidth", "weights", "tokens", "seqs", "workspace", "steps"),
    [
        (80, 3.35e12, 15, 8192, 128, 3, 4),  # H100
        (24, 1.0e12, 10, 4096, 128, 3, 2),  # RTX 4090
        (24, 1.0e12, 15, 4096, 64, 2, 2),
        (24, 0.3e12, 10, 2048, 128, 3, 1),  # L4
        (80, 3.35e12, 70, 2048, 32, 1, 4),
    ],
)
def test_defaults_follow_the_cards_memory_and_speed(
    monkeypatch, memory, bandwidth, weights, tokens, seqs, workspace, steps
):
    gpu = replace(Device.gpu(memory * GIB), bandwidth=bandwidth)
    assert gpu.defaults(weights * GIB)[:2] == (tokens, seqs)
    pools = engine_memory.default_cache_bytes(gpu, weights * GIB)
    assert gpu.free_bytes - weights * GIB - pools == workspace * GIB

    monkeypatch.setattr(engine_memory, "is_cpu", lambda: False)
    config = resolve(EngineArgs("random:gemma-4-E4B"), device=gpu)
    assert config.limits.decode_steps == steps


def test_a_card_without_bfloat16_is_told_so_and_planned_in_float32(caplog):
    v100 = replace(Device.gpu(32 * GIB), lacks_bfloat16=True)
    old, new = (
        resolve(EngineArgs("random:gemma-4-E2B"), device=one)
        for one in (v100, Device.gpu(32 * GIB))
    )
    assert old.dtype == "float32" and old.weight_bytes == 2 * new.weight_bytes
    assert caplog.text.count("has no bfloat16") == 1
