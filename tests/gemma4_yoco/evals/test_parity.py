import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from gemma4_yoco import LLM
from gemma4_yoco.engine.batching import Kind
from gemma4_yoco.engine.generation import GenerateTask
from gemma4_yoco.engine.inputs import Prompt
from gemma4_yoco.engine.output import Completion
from gemma4_yoco.evals.engines import Engines
from gemma4_yoco.evals.parity import baselines
from gemma4_yoco.evals.parity.baselines import Trace
from gemma4_yoco.evals.parity.prompts import builtin_prompts, read_prompts
from gemma4_yoco.evals.parity.run import check
from gemma4_yoco.evals.parity.verdict import FLOAT32_TOLERANCE, judge, rounding_tolerances
from gemma4_yoco.models.config import ModelConfig
from kv_layout import Batch
from pallas_kernels.attention import xla
from pallas_kernels.kv_write import api as kv_write
from tests.gemma4_yoco.evals.conftest import ENGINE, MODEL


@pytest.fixture
def prompts(tmp_path):
    """Of 300 tokens, so that the engines have the shapes of the eval tests' and share programs."""
    (file := tmp_path / "prompts.jsonl").write_text(f"[2]\n{[i % 251 for i in range(300)]}\n")
    return "--prompts", file, "--max-tokens", 4


@pytest.mark.slow
def test_sound_settings_pass(run, prompts):
    result = run("parity", *prompts, "--json")
    results = result.report["results"]
    assert result.status == 0 and len({each["setting"] for each in results}) == 4
    assert [(each["tokens"], each["verdict"]) for each in results] == [
        (1, "same"),
        (300, "same"),
    ] * 4


@pytest.mark.parametrize(
    "rounding", ["--quantization=fp8-w8a8", pytest.param("--kv-dtype=fp8", marks=pytest.mark.slow)]
)
def test_rounding_to_fp8_is_no_fault_against_a_peer_that_has_none(
    run, prompts, rounding, monkeypatch
):
    def peer(engines, *args):
        return baselines.plain_engine(engines.unrounded(), *args)

    monkeypatch.setattr(baselines, "transformers", peer)
    one_setting = "--kv-layout=layer-major", "--no-fast-prefill", "--attention=reference"
    result = run("parity", *prompts, *one_setting, rounding, "--against=transformers", "--json")
    assert result.status == 0
    assert all(r["max_logprob_difference"] > FLOAT32_TOLERANCE for r in result.report["results"])


def test_transformers_can_be_the_baseline(run, prompts):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    report = run("parity", *prompts, "--against", "transformers", "--json").report
    assert report["baseline"] == "transformers"
    assert {each["verdict"] for each in report["results"]} == {"same"}


def test_the_baseline_avoids_the_lengths_at_which_torch_is_wrong_on_a_gpu(monkeypatch):
    functional = pytest.importorskip("torch").nn.functional
    pytest.importorskip("transformers")
    engines, right = Engines({"model": MODEL}), functional.scaled_dot_product_attention
    prompts = [Prompt(np.arange(2, 2 + length)) for length in (1, 32, 33, 34, 65)]
    with monkeypatch.context() as whole:
        whole.setattr(baselines, "_safe_pieces", lambda prompt: [prompt])
        expected = baselines.transformers(engines, "float32", prompts, 2)

    def faulty(query, *args, **options):
        length = query.shape[2]
        return right(query, *args, **options) * (0 if length > 1 and length % 32 == 1 else 1)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", faulty)
    actual = baselines.transformers(engines, "float32", prompts, 2)
    np.testing.assert_allclose(
        [trace.logprobs for trace in actual], [trace.logprobs for trace in expected], atol=1e-4
    )


@pytest.mark.slow
def test_a_fault_is_named_and_sets_the_exit_status(run, prompts, monkeypatch):
    launch = GenerateTask.launch

    def forgetful(self, runner, step):
        if runner.fast_prefill and step.shape.kind is Kind.DECODE:
            runner.cache = jax.tree.map(jnp.zeros_like, runner.cache)
        return launch(self, runner, step)

    monkeypatch.setattr(GenerateTask, "launch", forgetful)
    result = run("parity", *prompts, "--kv-layout", "page-major")
    _, fast, full, total = result.out.split("\n\n")
    assert result.status == 3 and "faults: 2" in total
    assert "fast prefill" in fast and fast.count(" fault") == 2 and " fault" not in full


def wrong_donor(patch):
    kv_slot = ModelConfig.kv_slot
    patch.setattr(
        ModelConfig, "kv_slot", lambda self, i: kv_slot(self, i) - (i == len(self.layers) - 1)
    )


def gather_off_by_one(patch):
    gather = Batch.gather

    def shifted(self, rows):
        index, batch = gather(self, rows)
        return jnp.maximum(index - 1, 0), batch

    patch.setattr(Batch, "gather", shifted)


def window_off_by_one(patch):
    oldest_key = xla.oldest_key
    patch.setattr(xla, "oldest_key", lambda at, window: oldest_key(at, window and window - 1))


def dropped_kv_write(patch):
    """One token of each page, in the first layer of a pool."""
    original = kv_write.xla.write

    def write(kv, pool, layer, pages, offsets):
        dropped = (layer == 0) & (offsets == 3)
        return original(kv, pool, layer, jnp.where(dropped, -1, pages), offsets)

    patch.setattr(kv_write.xla, "write", write)


PLANTED = {  # with the verdicts for prompts of 1 and 45 tokens; the window is 24
    None: ["same", "same"],
    wrong_donor: ["fault", "fault"],
    gather_off_by_one: ["fault", "fault"],
    window_off_by_one: ["same", "fault"],
    dropped_kv_write: ["fault", "fault"],
}


REPEATS = gather_off_by_one, dropped_kv_write  # of wrong_donor's verdicts


@pytest.mark.parametrize(
    "plant", [pytest.param(p, marks=[pytest.mark.slow] * (p in REPEATS)) for p in PLANTED]
)
def test_planted_faults_are_caught(plant, monkeypatch):
    golden = load_file(MODEL / "golden.safetensors")
    prompts = [Prompt(golden[f"prompt.{i}"]) for i in (0, 2)]
    traces = [Trace(golden[f"greedy.{i}"].tolist(), golden[f"logprobs.{i}"]) for i in (0, 2)]
    length = 512
    if plant:
        plant(monkeypatch)
        # Page tables of a width that nothing else has: no traced program comes in or gets out.
        length -= 16 * list(PLANTED).index(plant)
    llm = LLM(MODEL, **ENGINE, max_model_len=length, attention="xla")
    verdicts = check(llm, prompts, traces, [FLOAT32_TOLERANCE] * 2)
    assert [each.verdict for each in verdicts] == PLANTED[plant]


@pytest.mark.parametrize(
    ("prefilled", "decoded", "token", "tolerance", "verdict"),
    [
        ([5, 4.9, 0], [5, 4.9, 0], 0, 0.2, "same"),
        ([5, 4.9, 0], [4.9, 5, 0], 1, 0.2, "near-tie"),
        ([5, 4.9, 0], [4.9, 5, 0], 1, FLOAT32_TOLERANCE, "fault"),
        ([5, 4.9, 1], [5, 4.9, 0], 0, 0.2, "fault"),
        ([5, 4.9, 0], [5, 4.9, 1], 0, 0.2, "fault"),
        ([5, 4.9, 0], [5, 4.9, 0], 2, 0.2, "fault"),
        ([5, 4.9, 0], [5, np.nan, 0], 0, 0.2, "fault"),
        ([5, 4.9, 0], [5, 4.9, 0], 0, 9, "inconclusive"),
    ],
)
def test_a_near_tie_is_told_from_a_fault(prefilled, decoded, token, tolerance, verdict):
    def trace(logits):
        return Trace([0], np.array([logits]) - np.log(np.exp(logits).sum()))

    top = [dict(enumerate(trace(decoded).logprobs[0]))]
    completion = Completion(prompt_token_ids=[], token_ids=[token], top_logprobs=top)
    found = judge(trace([5, 4.9, 0]), trace(prefilled), completion, tolerance)
    assert (found.verdict, found.first_difference) == (verdict, 0 if token else None)


def test_the_divergence_is_from_the_baseline():
    half, skewed = Trace([0], np.log([[0.5, 0.5]])), Trace([0], np.log([[0.9, 0.1]]))
    found = judge(half, skewed, Completion(prompt_token_ids=[]), 0.1)
    assert (found.kl, found.max_logprob_difference) == pytest.approx((np.log(5 / 3), np.log(5)))


def test_the_bfloat16_tolerance_follows_the_baselines_own_error():
    rounded = [Trace([0], np.array([[0, error]])) for error in (0.001, 0.1, -0.3)]
    exact = [Trace([0], np.zeros((1, 2)))] * 3
    assert rounding_tolerances(rounded, exact) == pytest.approx([0.4, 0.4, 1.2])


@pytest.mark.parametrize(("model", "window"), [(MODEL, 24), ("random:tiny", 32)])
def test_builtin_prompts_cross_windows_and_chunks(model, window):
    prompts = builtin_prompts(Engines({"model": model, "max_batch_tokens": 128}), steps=16)
    lengths = {len(prompt) for prompt in prompts.values()}
    assert {1, window, window + 1, 3 * window + 5, 128, 129, 259} <= lengths


def test_prompt_files_are_read_as_people_save_them(tmp_path, refusal):
    engines = Engines({"model": "random:tiny"})
    expected = [engines.tokenizer.encode(text) for text in ("one", "twö")]
    (tmp_path / "a.txt").write_bytes("one\r\n\r\ntwö\r\n".encode("utf-16"))
    (tmp_path / "a.json").write_text(json.dumps(["one", {"prompt": expected[1]}]), "utf-8-sig")
    for name in ("a.txt", "a.json"):
        prompts = read_prompts(tmp_path / name, engines, 4).values()
        assert [prompt.token_ids.tolist() for prompt in prompts] == expected

    (file := tmp_path / "bad.jsonl").write_text('[2]\n{"text": "x"}\n')
    assert "bad.jsonl:2: give exactly one of" in refusal("parity", "--prompts", file)
    file.write_text("[2]\n[256]\n")
    assert "bad.jsonl:2: the prompt has token id 256" in refusal("parity", "--prompts", file)
