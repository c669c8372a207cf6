"""Published shapes in bfloat16 on the Mosaic kernels, against transformers on the same weights."""

import gc

import jax
import numpy as np
import pytest

import gemma4_yoco
from gemma4_yoco import LLM, SamplingParams
from gemma4_yoco.checkpoint import open_checkpoint, presets
from gemma4_yoco.checkpoint.to_transformers import transformers_model
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.runtime.executable_cache import ExecutableCache
from pallas_kernels.chains import launch

pytestmark = pytest.mark.gpu

LENGTHS = (1700, 513, 40)
STEPS = 4
SETTINGS = {"dtype": "bfloat16", "attention": "mosaic", "max_batch_tokens": 1024}
SETTINGS |= {"max_model_len": 2048, "max_num_seqs": 4}
EVERY_WAY_TO_DRAW = [  # each takes other branches of the CUDA graph
    SamplingParams(max_tokens=300, seed=0, ignore_eos=True, **{"logprobs": 0, "top_p": 1} | own)
    for own in (
        {"temperature": 0},
        {"temperature": 1, "top_k": 64},
        {"temperature": 1, "top_k": 0},
        {"temperature": 1, "top_k": 0, "top_p": 0.9, "presence_penalty": 1, "logprobs": 5},
    )
]


def centred(logits):
    """Log-probabilities and logits then agree: they differ by a constant in each row."""
    logits = np.concatenate(logits).astype(np.float64)
    return logits - logits.mean(axis=-1, keepdims=True)


def error(actual, truth):
    return np.linalg.norm(centred(actual) - centred(truth)) / np.linalg.norm(centred(truth))


def calm_error(actual, truth):
    """The rows' first decile. In most rows, rounding flips a choice of some random router."""
    actual, truth = centred(actual), centred(truth)
    return np.quantile(np.linalg.norm(actual - truth, axis=1) / np.linalg.norm(truth, axis=1), 0.1)


def shorten(preset, layers, monkeypatch, **changes):
    """So that the workers' models fit on one card together."""
    fields = presets.PRESETS[preset] | {"num_hidden_layers": layers} | changes
    if "layer_types" in fields:
        fields["layer_types"] = fields["layer_types"][:layers]
    monkeypatch.setitem(presets.PRESETS, preset, fields)


def transformers_logits(name, dtype, prompts, last):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    model = transformers_model(open_checkpoint(name), dtype, "cuda")
    with torch.inference_mode():
        outs = [model(torch.tensor(p[None], device="cuda"), logits_to_keep=last) for p in prompts]
        logits = [out.logits[0].float().cpu().numpy() for out in outs]
    del model, outs
    torch.cuda.empty_cache()
    return logits


@pytest.mark.parametrize(
    "name", ["random:gemma-4-E2B", "random:SmolLM2-135M", "random:Qwen3.5-0.8B"]
)
def test_bfloat16_logits_are_as_close_to_float32_as_transformers_own(name, monkeypatch):
    # Through all 24 of Qwen's random layers, transformers' own error is too large to judge by.
    shorten("Qwen3.5-0.8B", 8, monkeypatch)
    shorten("gemma-4-E2B", 15, monkeypatch, num_kv_shared_layers=5)
    llm = LLM(name, **SETTINGS)
    rng, config = np.random.default_rng(0), llm.model.config
    prompts = [rng.integers(config.vocab_size, size=length) for length in LENGTHS]
    params = SamplingParams(max_tokens=STEPS, temperature=1, seed=0, ignore_eos=True, logprobs=0)
    completions = llm.generate(prompts, params)
    prompts = [np.array(c.prompt_token_ids + c.token_ids[:-1]) for c in completions]

    truth = transformers_logits(name, "float32", prompts, 16)
    theirs = error(transformers_logits(name, "bfloat16", prompts, 16), truth)
    ours = error(llm.next_logprobs(prompts, last=16), truth)
    print(f"{name}: bfloat16 error {ours:.4f}, transformers' {theirs:.4f}")
    assert theirs < 0.05
    assert ours <= 1.5 * theirs

    # The decode kernel, by the log-probabilities of the tokens that it chose.
    for completion, logits in zip(completions, truth, strict=True):
        logprobs = logits - np.logaddexp.reduce(logits.astype(np.float64), -1, keepdims=True)
        expected = logprobs[np.arange(-STEPS, 0), completion.token_ids]
        sigma = theirs * centred(truth).std()
        np.testing.assert_allclose(completion.logprobs, expected, atol=5 * sigma)

    if config.shared_layers:
        right = ModelConfig.kv_slot

        def wrong_donor(self, layer):
            return right(self, layer) - (layer >= self.kv_layers)

        monkeypatch.setattr(ModelConfig, "kv_slot", wrong_donor)
        monkeypatch.setattr(ExecutableCache, "beside_jax_cache", lambda *_: None)
        jax.clear_caches()
        planted = error(LLM(llm, **SETTINGS).next_logprobs(prompts, last=16), truth)
        jax.clear_caches()
        print(f"{name}: error with a wrong donor {planted:.4f}")
        assert planted > 1.5 * theirs


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("gemma-4-26B-A4B", None),
        ("gemma-4-26B-A4B", "fp8"),
        ("gemma-4-31B", None),
        ("gpt-oss-20b", None),
    ],
)
def test_large_models_first_layers_lose_no_more_on_mosaic_than_on_xla(
    name, quantization, monkeypatch
):
    """A sliding layer and a global one. Whole, the models would not fit in float32."""
    shorten(name, 2, monkeypatch, vocab_size=2**15, eos_token_id=1)
    rng = np.random.default_rng(0)
    batches = [[rng.integers(2**15, size=length) for length in LENGTHS] for _ in range(16)]

    def logprobs(**changes):
        gc.collect()  # the last model's weights
        llm = LLM(f"random:{name}", **SETTINGS | changes, quantization=quantization)
        # Few rows go to the decode kernels, and many to those of prefill.
        few = [rows for prompts in batches for rows in llm.next_logprobs(prompts, last=2)]
        # The rows whose routing flips decide the error, so it takes hundreds to estimate it.
        many = [rows for prompts in batches[:4] for rows in llm.next_logprobs(prompts, last=32)]
        return few, many

    runs = logprobs(dtype="float32", attention="xla"), logprobs(attention="xla"), logprobs()
    for truth, *others in zip(*runs, strict=True):
        portable, ours = (error(other, truth) for other in others)
        print(f"{name}: bfloat16 error {ours:.4f}, on XLA {portable:.4f}")
        assert ours <= 1.5 * portable
        portable, ours = (calm_error(other, truth) for other in others)
        print(f"{name}: in calm rows {ours:.4f}, on XLA {portable:.4f}")
        assert portable < 0.1
        assert ours <= 1.5 * portable


def assert_scored_as_on_xla(prompts, *results):
    """Each result is the new tokens and their log-probabilities, by prompt."""
    oracle = LLM("random:tiny", **SETTINGS | {"dtype": "float32", "attention": "xla"})
    for tokens, logprobs in results:
        whole = [[*prompt, *new] for prompt, new in zip(prompts, tokens, strict=True)]
        expected = oracle.score(whole, start=[len(prompt) for prompt in prompts])
        np.testing.assert_allclose(logprobs, expected, atol=0.1)


def result_of(completions):
    return [c.token_ids for c in completions], [c.logprobs for c in completions]


@pytest.mark.parametrize(("layout", "page_size"), [("page-major", 16), ("layer-major", 1)])
def test_jitted_generate_and_llm_agree_with_the_xla_backend(layout, page_size):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(512, size=length) for length in (300, 1, 77)]
    params = SamplingParams(max_tokens=40, temperature=1, seed=0, ignore_eos=True, logprobs=0)
    settings = {"kv_layout": layout, "page_size": page_size, "max_batch_tokens": 256}
    llm = LLM("random:tiny", **SETTINGS | settings)
    out = gemma4_yoco.generate(llm.model, prompts, params, attention="mosaic", **settings)
    jitted = np.asarray(out.tokens).tolist(), out.logprobs
    assert_scored_as_on_xla(prompts, jitted, result_of(llm.generate(prompts, params)))


@pytest.mark.parametrize("draft", ["ngram", "random:tiny-assistant"])
def test_multi_step_drafts_agree_with_the_xla_backend(draft):
    prompts = [np.random.default_rng(0).integers(512, size=length) for length in (300, 1, 77)]
    params = SamplingParams(max_tokens=100, temperature=0, ignore_eos=True, logprobs=0)
    llm = LLM("random:tiny", **SETTINGS, draft=draft, num_draft_tokens=3)
    assert llm.engine.limits.decode_steps > 1
    completions = llm.generate(prompts, params)
    if draft == "ngram":  # a random model repeats itself, but a random assistant is seldom right
        assert any(1.2 < completion.accepted_length < 4 for completion in completions)
    assert_scored_as_on_xla(prompts, result_of(completions))


@pytest.mark.parametrize(
    ("preset", "formats", "batch"),
    [
        ("gemma-4-E2B", {}, 1),
        ("gemma-4-E2B", {"quantization": "int4", "draft": "ngram"}, 3),
        ("gemma-4-26B-A4B", {"kv_dtype": "fp8"}, 1),
        ("gpt-oss-20b", {"page_size": 1}, 1),
    ],
)
def test_chained_kernels_give_the_same_bits_as_kernels_that_take_turns(
    preset, formats, batch, monkeypatch
):
    shared = {"num_kv_shared_layers": 5} if "E2B" in preset else {}
    shorten(preset, 10 if shared else 2 if "oss" in preset else 6, monkeypatch, **shared)
    prompts = [list(range(5 + n, 15)) for n in range(batch)]
    settings = SETTINGS | formats | {"max_batch_tokens": 64}
    launched, steps = [], launch._steps
    monkeypatch.setattr(launch, "_steps", lambda plan: launched.append(steps(plan)) or steps(plan))

    llm = LLM(f"random:{preset}", **settings)
    chained = [result_of(llm.generate(prompts, params)) for params in EVERY_WAY_TO_DRAW]
    assert max(map(len, launched)) > (10 if "oss" in preset else 20)  # it has two layers
    launched.clear()
    monkeypatch.setenv("GEMMA4_YOCO_CHAINS", "0")
    settings.pop("quantization", None)
    plain = LLM(llm, **settings)
    assert [result_of(plain.generate(prompts, params)) for params in EVERY_WAY_TO_DRAW] == chained
    assert not launched
