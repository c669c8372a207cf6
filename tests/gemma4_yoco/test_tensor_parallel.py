"""Several CPU devices, in one process and in two, against transformers' tokens."""

import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from gemma4_yoco import LLM, generate, init_cache, load
from gemma4_yoco.checkpoint import open_checkpoint, safetensors_source
from gemma4_yoco.checkpoint.convert import convert
from gemma4_yoco.errors import SettingError
from gemma4_yoco.models.registry import weight_bytes
from tests.gemma4_yoco.goldens import GOLDENS, GREEDY, assert_close, goldens_of

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


# On four devices, 26B's one global KV head is on all, and each of its two sliding ones on two.
@pytest.mark.parametrize(
    ("name", "devices"),
    [("gemma4-26b-like", 4), pytest.param("gpt-oss", 2, marks=pytest.mark.slow), ("qwen3.5", 4)],
)
def test_jitted_generate_gives_one_devices_tokens(name, devices):
    model, goldens = load(GOLDENS / name, "float32", tensor_parallel=devices), goldens_of(name)
    prompts = [golden.prompt for golden in goldens]
    out = generate(model, prompts, GREEDY, kv_layout="layer-major")
    assert out.tokens.tolist() == [golden.greedy.tolist() for golden in goldens]
    assert_close(out.logprobs, [golden.greedy_logprobs for golden in goldens])


@pytest.mark.slow
def test_the_engine_drafts_offloads_and_scores_on_two_devices():
    golden = goldens_of("gemma4-e4b-like")[3]
    sizes = {"max_model_len": 128, "max_num_seqs": 1, "max_batch_tokens": 128}
    llm = LLM(
        GOLDENS / "gemma4-e4b-like",
        tensor_parallel=2,
        draft=GOLDENS / "assistant-centroids",
        host_cache_bytes=2**22,
        **sizes,
    )
    [first] = llm.generate([golden.prompt], GREEDY)
    llm.generate([np.roll(golden.prompt, i) for i in range(1, 4)], GREEDY)
    assert llm.engine.limits.pages["global"] < 3 * 7  # so the first's pages have left the device
    [again] = llm.generate([golden.prompt], GREEDY)
    assert again.cached_tokens == 96
    for completion in (first, again):
        assert completion.token_ids == golden.greedy.tolist()
        assert_close(completion.logprobs, golden.greedy_logprobs)
    assert_close(llm.score([golden.prompt], start=100)[0], golden.prompt_logprobs[99:])


def test_each_device_reads_and_holds_its_shard_alone(monkeypatch):
    read, read_box = dict.fromkeys(jax.devices()[:4], 0), safetensors_source.read_box

    def counted(tensor, index):
        read[jax.config.jax_default_device] += 4 * (box := read_box(tensor, index)).size
        return box

    monkeypatch.setattr(safetensors_source, "read_box", counted)
    model = load(GOLDENS / "gemma4-26b-like", "float32", tensor_parallel=4)
    held = sum(weight.addressable_data(3).nbytes for weight in model.weights)
    assert set(read.values()) == {held} == {weight_bytes(model.config, "float32", 4)}
    assert held < 0.4 * weight_bytes(model.config, "float32")
    for pool in init_cache(model, 1, 16).kv.pools.values():
        assert pool.data.addressable_data(3).shape[3] == 1


@pytest.mark.parametrize("converted", [False, True])
def test_fp8_shards_are_those_of_one_devices_weights_on_a_mesh_of_any_shape(tmp_path, converted):
    source, mesh = GOLDENS / "llama3", jax.make_mesh((2, 1), ("x", "y"), devices=jax.devices()[2:4])
    whole = load(source, quantization="fp8").decoder.layers[0].mlp
    if converted:
        convert(open_checkpoint(source, quantization="fp8"), source := tmp_path)
    split = load(source, quantization="fp8", tensor_parallel=mesh).decoder.layers[0].mlp
    for ours, theirs in zip(jax.tree.leaves(split.down), jax.tree.leaves(whole.down), strict=True):
        assert ours.devices() == set(jax.devices()[2:4])
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()
    by_device = np.asarray(whole.gate_up.weight.get_value().scales).reshape(2, 2, -1).swapaxes(0, 1)
    np.testing.assert_array_equal(split.gate_up.weight.get_value().scales, by_device.ravel())


@pytest.mark.slow
def test_a_prefix_saved_on_one_device_loads_on_four_and_is_saved_unsharded(tmp_path):
    golden, released = goldens_of("qwen3.5")[2], GOLDENS / "prefixes" / "qwen3.5.v1.safetensors"
    sizes = {"max_model_len": 64, "max_num_seqs": 1, "max_batch_tokens": 16}
    llm = LLM(GOLDENS / "qwen3.5", tensor_parallel=4, kv_layout="layer-major", **sizes)
    llm.load_prefix(released)
    [completion] = llm.generate(golden.prompt, GREEDY)
    assert completion.cached_tokens == 32
    assert_close(completion.logprobs, golden.greedy_logprobs)
    llm.save_prefix(golden.prompt, tmp_path / "prefix")
    ours, theirs = load_file(tmp_path / "prefix"), load_file(released)
    for name in ("pages.global", "pages.state"):
        assert_close(ours[name].view(np.float32), theirs[name].view(np.float32))


@pytest.mark.parametrize(
    ("model", "devices", "cause"),
    [
        ("random:SmolLM2-135M", 2, "does not divide the 9 query heads; use 1 or 3$"),
        (GOLDENS / "llama", 3, "does not divide the 2 KV heads; use 1 or 2$"),
        ("random:Qwen3.5-4B", 32, "the 16 recurrent key heads"),
        ("random:gemma-4-31B", 32, r"JAX sees \d+ .*jax\.distributed"),
        ("random:tiny", 0, "positive integer"),
        ("random:tiny", "2", "positive integer"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused_with_one_that_would(model, devices, cause):
    with pytest.raises(SettingError, match=cause):
        LLM(model, tensor_parallel=devices)


PROCESS = """
import json, sys
import jax

address, rank, folder, prompt = sys.argv[1:]
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
from gemma4_yoco import LLM, SamplingParams

llm = LLM(folder, tensor_parallel=2, max_model_len=64, max_num_seqs=1, prefix_cache=False)
params = [SamplingParams(max_tokens=12, temperature=t, ignore_eos=True, logprobs=0) for t in (0, 5)]
greedy, drawn = llm.generate([json.loads(prompt)] * 2, params)
print(json.dumps([greedy.token_ids, greedy.logprobs, drawn.token_ids]))
"""


def test_two_processes_give_one_devices_tokens_and_agree_on_unseeded_draws(tmp_path):
    golden = goldens_of("llama3")[2]
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    env |= {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    env |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    arguments = [GOLDENS / "llama3", str(golden.prompt.tolist())]
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", PROCESS, address, rank, *arguments],
            stdout=subprocess.PIPE,
            cwd=GOLDENS.parents[1],
            env=env,
        )
        for rank in "01"
    ]
    try:
        first, second = (
            json.loads(p.communicate(timeout=300)[0].splitlines()[-1]) for p in processes
        )
    finally:
        for process in processes:
            process.kill()
    assert not list(tmp_path.iterdir()), "a second run would hang on what one process kept"
    assert first == second
    assert first[0] == golden.greedy.tolist() != first[2]
    assert_close(first[1], golden.greedy_logprobs)
