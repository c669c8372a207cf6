"""vLLM's keywords to `LLM`, its methods and `SamplingParams`."""

import logging
from dataclasses import replace

import pytest

from gemma4_yoco import LLM, SamplingParams, aliases
from gemma4_yoco.errors import SettingError

MESSAGES = [{"role": "user", "content": "Hi"}]
GREEDY = SamplingParams(temperature=0.0, max_tokens=2, ignore_eos=True)


@pytest.fixture(scope="module")
def llm():
    return LLM(
        model="random:tiny",
        tensor_parallel_size=1,
        max_model_len="0.064k",
        max_num_batched_tokens=64,
        max_num_seqs=1,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.9,
        trust_remote_code=True,
        chat_template="<bos>{{ messages[0].content }}{{ word }}",
        limit_mm_per_prompt={"image": 0},
    )


def test_vllms_arguments_set_ours(llm):
    limits = llm.config.limits
    assert (limits.max_model_len, limits.max_batch_tokens, limits.prefix_cache) == (64, 64, False)
    drafts = {"model": "random:tiny-assistant", "num_speculative_tokens": 3}
    args = LLM(llm, speculative_config=drafts, kv_cache_dtype="fp8", max_model_len=64).config.args
    assert (args.draft, args.num_draft_tokens, args.kv_dtype) == ("random:tiny-assistant", 3, "fp8")


def test_an_offline_script_of_vllms_runs(llm):
    [generated] = llm.generate("HiHm", GREEDY, use_tqdm=False, lora_request=None)
    [chatted] = llm.chat(
        messages=MESSAGES,
        sampling_params=GREEDY,
        use_tqdm=False,
        chat_template_kwargs={"word": "Hm"},
    )
    assert (generated.prompt, chatted.prompt) == ("HiHm", None)
    assert chatted.prompt_token_ids == generated.prompt_token_ids
    assert chatted.outputs[0].token_ids == generated.outputs[0].token_ids


def test_no_max_tokens_fills_the_context(llm):
    [answer] = llm.generate([5] * 60, replace(GREEDY, max_tokens=None))
    assert len(answer.token_ids) == 4


def test_the_checkpoints_sampling_defaults_can_be_replaced(llm):
    def filters(**keywords):
        [params] = LLM(llm, max_model_len=64, **keywords).inputs.params(None)
        return params.top_k, params.top_p

    assert filters() == (64, 0.95)
    assert filters(override_generation_config={"top_k": 5}) == (5, 0.95)
    assert filters(generation_config="vllm") == (0, 1)


def test_a_keyword_that_is_not_needed_is_noted_once(caplog):
    aliases._log_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        made = [SamplingParams(detokenize=False, best_of=1, seed=-1, bad_words=[]) for _ in "ab"]
    assert made == [SamplingParams()] * 2
    assert [note.partition(":")[0] for note in caplog.messages] == ["detokenize is not needed"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: LLM(llm, data_parallel_size=2), "has replicas"),
        (lambda llm: LLM(llm, tensor_parallel=1, tensor_parallel_size=2), "contradicts"),
        (lambda llm: LLM(llm, hf_overrides={"sliding_window": 8}), "edit config.json"),
        (lambda llm: LLM(llm, override_generation_config={"n": 2}), "temperature or top_k"),
        (lambda llm: LLM(llm, override_generation_config={"top_p": 2}), "top_p must be"),
        (lambda llm: SamplingParams(bad_words=["a"]), "-100 in logit_bias"),
        (lambda llm: llm.generate("a", lora_request="b"), "no adapter 'b'"),
        (lambda llm: llm.chat(MESSAGES, chat_template="{{ messages }}"), "to LLM"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_what_to_use(llm, call, cause):
    with pytest.raises(SettingError, match=cause):
        call(llm)


def test_an_unknown_keyword_still_raises(llm):
    for call in (lambda **k: LLM(llm, **k), SamplingParams, lambda **k: llm.generate("a", **k)):
        with pytest.raises(TypeError, match="tensor_parallel_sise"):
            call(tensor_parallel_sise=2)
