import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gemma4_yoco import (
    LLM,
    InputError,
    SamplingParams,
    decode,
    generate,
    init_cache,
    load,
    load_draft,
    prefill,
)
from tests.released.common import LIMITS, SMALL, SMALL_LIMITS, read_json

PROMPT = [2, 70, 71, 72, 70, 71]


def greedy(**fields):
    return SamplingParams(**{"max_tokens": 4, "temperature": 0, "ignore_eos": True} | fields)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.fixture(scope="module")
def answer(llm):
    [completion] = llm.generate(PROMPT, greedy(logprobs=2))
    return completion


def test_a_completions_fields(llm, answer):
    assert llm.max_model_len == 256 and llm.attention == "xla"
    assert (answer.prompt_token_ids, len(answer.token_ids)) == (PROMPT, 4)
    assert isinstance(answer.text, str) and answer.reasoning == ""
    assert (answer.finish_reason, answer.cached_tokens) == ("length", 0)
    assert answer.accepted_length is None
    steps = zip(answer.token_ids, answer.logprobs, answer.top_logprobs, strict=True)
    for token, logprob, top in steps:
        assert len(top) == 2 and max(top, key=top.get) == token
        assert_close(top[token], logprob)


def test_a_list_of_prompts_has_settings_for_each(llm, answer):
    ids, text = llm.generate([PROMPT, "Hi"], [greedy(), greedy(max_tokens=1)])
    assert (ids.token_ids, ids.logprobs, ids.top_logprobs) == (answer.token_ids, None, None)
    assert (text.prompt_token_ids, len(text.token_ids)) == ([2, 76, 111], 1)


def test_text_streams_and_stops(llm):
    fields, deltas = {"max_tokens": 32, "temperature": 50, "top_k": -1, "top_p": 1, "seed": 1}, []
    [whole] = llm.generate("Hi", greedy(**fields), on_text=lambda *each: deltas.append(each))
    assert "".join(delta.text for _, delta in deltas) == whole.text
    assert {(index, delta.reasoning) for index, delta in deltas} == {(0, "")}
    stop = [letter for letter in whole.text if letter.isascii()][-1]
    [cut] = llm.generate("Hi", greedy(**fields, stop=[stop]))
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")


def test_a_stop_id_is_kept_in_the_ids_and_not_in_the_text(llm, answer):
    [out] = llm.generate(PROMPT, greedy(stop_token_ids=answer.token_ids[:1]))
    assert (out.token_ids, out.text, out.finish_reason) == (answer.token_ids[:1], "", "stop")


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}], ids=str)
def test_a_filter_can_leave_only_the_likeliest_token(llm, answer, narrow):
    assert llm.generate(PROMPT, greedy(temperature=2, **narrow))[0].token_ids == answer.token_ids


def test_a_seed_decides_the_draws(llm):
    params = [greedy(temperature=50, seed=seed) for seed in (1, 1, 2**64 - 1)]
    first, same, other = (out.token_ids for out in llm.generate([PROMPT] * 3, params))
    assert first == same != other


def test_penalties(llm):
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 2, "repetition_penalty": 100}
    [out] = llm.generate(PROMPT, greedy(**penalties, skip_special_tokens=False))
    assert len(set(out.token_ids) - set(PROMPT)) == 4


def test_chat(llm):
    messages = [{"role": "user", "content": "Hi"}]
    [expected] = llm.generate("<|turn>user\nHi<turn|>\n<|turn>assistant\n", greedy())
    outs = llm.chat(messages, greedy()) + llm.chat([messages] * 2, greedy(), enable_thinking=False)
    assert [out.prompt_token_ids for out in outs] == [expected.prompt_token_ids] * 3
    assert [out.token_ids for out in outs] == [expected.token_ids] * 3


def test_score_and_next_logprobs_agree_with_generate(llm, answer):
    whole = PROMPT + answer.token_ids
    assert_close(llm.score(whole, start=len(PROMPT)), [answer.logprobs])
    assert [len(scores) for scores in llm.score([whole, whole], start=[6, 7])] == [4, 3]
    [rows] = llm.next_logprobs(whole[:-1], candidates=answer.token_ids, last=4)
    assert_close(np.diag(rows), answer.logprobs)
    [rows] = llm.next_logprobs(PROMPT)
    assert rows.shape == (1, 512) and rows.argmax() == answer.token_ids[0]


def test_hidden_states(llm):
    [states] = llm.hidden_states(PROMPT, layers=[0, 5], start=2)
    assert states.shape == (2, 4, 128) and np.isfinite(states).all()
    assert not np.allclose(*states)


def test_a_saved_prefix_serves_another_llm_on_the_same_weights(small, tmp_path):
    prompt, path = list(range(20)), tmp_path / "prefix.safetensors"
    assert small.save_prefix(prompt, path) == 16
    other = LLM(
        small,
        dtype="float32",
        kv_layout="layer-major",
        page_size=16,
        fast_prefill=False,
        attention="xla",
        kv_cache_bytes=2**22,
        prefix_cache=True,
        host_cache_bytes=2**20,
        progress=False,
        **SMALL_LIMITS,
    )
    assert other.load_prefix(path) == 16
    [ours], [theirs] = (each.generate(prompt, greedy(max_tokens=1)) for each in (small, other))
    assert (theirs.cached_tokens, theirs.token_ids) == (16, ours.token_ids)


def test_drafts_change_no_token(small):
    drafting = LLM(small, draft="ngram", num_draft_tokens=2, **SMALL_LIMITS)
    [plain], [out] = (each.generate([3, 4, 5, 3, 4], greedy()) for each in (small, drafting))
    assert out.token_ids == plain.token_ids and 1 <= out.accepted_length <= 3


def test_bad_input_is_a_value_error_and_the_llm_still_works(llm, answer):
    assert issubclass(InputError, ValueError)
    for call in (
        lambda: llm.generate([[512]]),
        lambda: llm.generate([[2] * 257]),
        lambda: SamplingParams(temperature=-1),
        lambda: LLM("random:no-such-preset"),
    ):
        with pytest.raises(InputError, match=r"^[^\n]+$"):
            call()
    assert llm.generate(PROMPT, greedy())[0].token_ids == answer.token_ids


def test_prefill_and_decode():
    golden, model = read_json(SMALL / "golden.json"), load(SMALL, "float32")
    *prompt, next_id, last_id = golden["prompt"]
    cache = init_cache(model, batch_size=1, max_len=16, kv_layout="layer-major")
    first, cache = prefill(model, cache, [prompt])
    second, cache = decode(model, cache, jnp.array([next_id]))
    logprobs = jax.nn.log_softmax(jnp.vstack([first, second]))
    assert_close(np.asarray(logprobs)[[0, 1], [next_id, last_id]], golden["scores"][-2:])


def test_generate_with_a_draft_inside_a_callers_jit(answer):
    @jax.jit
    def run(model, draft, tokens, lengths, key):
        settings = {"lengths": lengths, "key": key, "draft": draft, "num_draft_tokens": 1}
        return generate(model, tokens, greedy(), **settings)

    model = load("random:tiny", "float32", quantization=None, tensor_parallel=1)
    draft = load_draft("random:tiny-assistant", model)
    out = run(model, draft, jnp.array([[*PROMPT, 0, 0]]), jnp.array([6]), jax.random.key(0))
    assert (out.tokens.tolist(), out.lengths.tolist()) == ([answer.token_ids], [4])
    assert_close(out.logprobs, [answer.logprobs])
    assert 3 <= out.steps[0] <= 4


def test_compat_gives_flax_nnx():
    from gemma4_yoco.compat import nnx

    assert nnx.__name__ == "flax.nnx"


def test_the_harness_model(llm):
    pytest.importorskip("lm_eval", reason="needs the extra `harness`")
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    from gemma4_yoco.evals.harness import HarnessModel

    def ask(kind, *arguments):
        return getattr(harness, kind)([Instance(kind, {}, arguments, 0)])[0]

    assert get_model("gemma4-yoco") is HarnessModel
    harness = HarnessModel(pretrained=llm, batch_size=1, device="cpu", **LIMITS)
    [scores] = llm.score("Hi A")
    assert_close(ask("loglikelihood", "Hi", " A")[0], sum(scores[2:]))
    assert_close(ask("loglikelihood_rolling", "Hi A"), sum(scores))
    [out] = llm.generate("Hi", greedy(ignore_eos=False))
    assert ask("generate_until", "Hi", {"max_gen_toks": 4, "until": []}) == out.text
