import json
import logging
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gemma4_yoco import LLM, InputError, SamplingParams, generate
from gemma4_yoco.checkpoint import Checkpoint
from gemma4_yoco.engine import memory, offline, step_fns
from gemma4_yoco.engine.async_engine import AsyncEngine
from gemma4_yoco.models import partition
from gemma4_yoco.runtime import device
from gemma4_yoco.text import load_tokenizer
from kv_layout import Cache
from pallas_kernels import backend
from tests.gemma4_yoco.goldens import GOLDENS, GREEDY, assert_close, goldens_of

NAME = "gemma4-unshared"
SETTINGS = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 2, "max_batch_tokens": 16}
DRAWN = replace(GREEDY, temperature=3, seed=7)
ALL = goldens_of(NAME)
PROMPTS, GOLDEN = [golden.prompt for golden in ALL], ALL[1]
PROMPT, ANSWER = GOLDEN.prompt.tolist(), GOLDEN.greedy.tolist()


@pytest.fixture(scope="module")
def bare():
    """A folder with no tokenizer."""
    return LLM(GOLDENS / NAME, **SETTINGS)


@pytest.fixture(scope="module")
def llm(bare):
    """The same weights and programs, with a tokenizer of bytes."""
    llm = LLM(bare, **SETTINGS)
    llm.inputs = replace(llm.inputs, tokenizer=load_tokenizer(None, None))
    return llm


def tokens(completions):
    return [completion.token_ids for completion in completions]


def assert_works(llm):
    assert tokens(llm.generate(PROMPT, GREEDY)) == [ANSWER]


def test_a_prompt_may_be_a_list_or_an_array_alone_or_among_others(llm):
    for form in (list, tuple, iter, np.array, jnp.array, lambda ids: np.array(ids, np.uint8)):
        assert tokens(llm.generate(form(PROMPT), GREEDY)) == [ANSWER]
    for form in (list, iter, np.array, jnp.array):
        assert tokens(llm.generate(form([PROMPT] * 2), GREEDY)) == [ANSWER] * 2
    assert llm.generate([]) == llm.score([]) == []


def test_the_first_token_waits_for_no_queued_prompt_to_be_read(llm, monkeypatch):
    made, at_text, make = [], [], offline.Collector
    monkeypatch.setattr(offline, "Collector", lambda *args: made.append(args) or make(*args))
    answers = llm.generate([PROMPT] * 5, GREEDY, on_text=lambda *_: at_text.append(len(made)))
    assert at_text[0] <= SETTINGS["max_num_seqs"]
    assert len(made) == 5 and tokens(answers) == [ANSWER] * 5


def test_text_and_conversations_get_exactly_one_bos(llm):
    hi = [{"role": "user", "content": "Hi"}]
    completions = llm.generate(["a", "<bos>a"], GREEDY) + llm.chat([hi, hi], GREEDY)
    for completion in completions:
        assert completion.prompt_token_ids[0] == 2 and completion.prompt_token_ids.count(2) == 1
        assert completion.text == llm.inputs.tokenizer.decode(completion.token_ids)
    assert tokens(llm.chat(hi, GREEDY)) == tokens(completions[2:3])


def test_each_prompt_has_its_own_settings_and_end(llm):
    stop = ANSWER[5]
    params = [
        replace(GREEDY, max_tokens=1, logprobs=None),
        replace(GREEDY, stop_token_ids=[stop], logprobs=2),
        GREEDY,
        replace(GREEDY, max_tokens=1000),
    ]
    one, stopped, whole, longest = llm.generate(PROMPTS, params)
    assert (one.token_ids, one.finish_reason, one.logprobs) == ([ALL[0].greedy[0]], "length", None)
    assert (stopped.token_ids, stopped.finish_reason) == (ANSWER[: ANSWER.index(stop) + 1], "stop")
    assert stopped.text == llm.inputs.tokenizer.decode(stopped.token_ids[:-1])
    assert [len(top) for top in stopped.top_logprobs] == [2] * len(stopped.token_ids)
    assert (whole.token_ids, whole.top_logprobs) == (ALL[2].greedy.tolist(), [{}] * 12)
    assert longest.token_ids[:12] == ALL[3].greedy.tolist()
    assert (len(longest.token_ids), longest.finish_reason) == (128 - 101, "length")


def test_the_checkpoints_stop_ids_and_settings_apply_unless_overridden(tmp_path):
    shutil.copytree(GOLDENS / NAME, tmp_path, dirs_exist_ok=True)
    defaults = {"eos_token_id": [1, ANSWER[3]], "do_sample": True, "temperature": 9, "top_k": 1}
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
    params = [SamplingParams(max_tokens=12, ignore_eos=flag) for flag in (False, True)]
    stopped, ignored = tokens(LLM(tmp_path, **SETTINGS).generate([PROMPT] * 2, params))
    assert (stopped, ignored) == (ANSWER[: ANSWER.index(ANSWER[3]) + 1], ANSWER)


def test_a_stop_string_cuts_the_text_and_the_stream(llm):
    params = replace(DRAWN, max_tokens=100)
    [whole] = llm.generate(PROMPT, params)
    pairs = (whole.text[i : i + 2] for i in range(10, len(whole.text)))
    stop, streamed = next(pair for pair in pairs if pair.isascii()), ["", ""]

    def on_text(index, delta):
        streamed[index] += delta.text

    cut, other = llm.generate([PROMPT] * 2, [replace(params, stop=stop), params], on_text=on_text)
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert len(cut.token_ids) < 100 and other.token_ids == whole.token_ids
    assert streamed == [cut.text, whole.text]


@pytest.mark.slow
def test_a_seed_gives_the_same_tokens_alone_in_a_batch_and_from_the_jitted_generate(llm):
    [alone] = llm.generate(PROMPT, DRAWN)
    unseeded = replace(DRAWN, seed=None)
    params = [GREEDY, DRAWN, replace(DRAWN, seed=8), unseeded, unseeded]
    greedy, seeded, *others = tokens(llm.generate([PROMPT] * 5, params))
    assert (greedy, seeded) == (ANSWER, alone.token_ids)
    assert len({tuple(each) for each in (greedy, seeded, *others)}) == 5
    assert generate(llm.model, [PROMPT], DRAWN).tokens.tolist() == [alone.token_ids]
    # Log-probabilities are the model's own, whatever the temperature.
    assert_close(llm.score(PROMPT + alone.token_ids, start=len(PROMPT)), [alone.logprobs])


def test_score_and_next_logprobs_give_the_rows_asked_for(llm):
    starts = np.array([1, 7, 30, 100], np.int8)
    for scores, golden, start in zip(llm.score(PROMPTS, starts), ALL, starts, strict=True):
        assert_close(scores, golden.prompt_logprobs[start - 1 :])
    rows = llm.next_logprobs(PROMPTS, candidates=[9, 3, 9])
    assert_close(rows, [golden.logprobs[:1, [9, 3, 9]] for golden in ALL])


@pytest.mark.slow
def test_prompts_queue_for_a_pool_that_holds_one_and_leave_nothing_to_the_next(bare):
    settings = SETTINGS | {"max_model_len": 113, "page_size": 2}
    geometry = replace(bare.engine.geometry, page_size=2)
    least = memory.bytes_needed(geometry, 113, 1, 16)
    with pytest.raises(InputError, match="too small"):
        LLM(bare, kv_cache_bytes=least - 1, **settings)
    llm = LLM(bare, kv_cache_bytes=least, **settings)
    runner, order = llm.engine.runner, [ALL[i] for i in (3, 0, 3, 2, 2, 0, 1, 3, 0)]
    assert runner.cache.nbytes == least
    runner.cache = jax.tree.map(lambda pool: jnp.full_like(pool, jnp.nan), runner.cache)
    completions = llm.generate([golden.prompt for golden in order], GREEDY)
    assert tokens(completions) == [golden.greedy.tolist() for golden in order]
    assert_close([c.logprobs for c in completions], [golden.greedy_logprobs for golden in order])


@pytest.mark.parametrize("decode_steps", [1, 3])
def test_decode_as_one_program_gives_the_same_tokens(bare, monkeypatch, decode_steps):
    monkeypatch.setattr(memory, "has_launch_overhead", lambda: True)  # as on a GPU
    monkeypatch.setattr(memory, "default_decode_steps", lambda *_: decode_steps)
    llm = LLM(bare, **SETTINGS)
    for params in (GREEDY, DRAWN):
        [ours], [theirs] = llm.generate(PROMPT, params), bare.generate(PROMPT, params)
        assert ours.token_ids == theirs.token_ids
        assert_close(ours.logprobs, theirs.logprobs)
    assert step_fns.decode_step in {key[0] for key in llm.engine.runner.executables.ready}


def test_64_bit_mode_changes_no_drawn_token(bare, monkeypatch):
    params = [DRAWN, replace(DRAWN, frequency_penalty=1)]
    expected = [tokens(bare.generate(PROMPT, p)) for p in params]
    monkeypatch.setattr(memory, "default_decode_steps", lambda *_: 3)
    with jax.enable_x64():
        llm = LLM(bare, **SETTINGS)
        assert [tokens(llm.generate(PROMPT, p)) for p in params] == expected


def test_new_lengths_and_settings_compile_nothing(bare, compilations):
    llm = LLM(bare, **SETTINGS)
    llm.generate(PROMPT, SamplingParams(max_tokens=2, temperature=0))
    compilations.clear()
    for length, params in (
        (1, DRAWN),
        (16, SamplingParams(max_tokens=3, top_k=5, top_p=0.5, min_p=0.1, logprobs=20)),
        (99, replace(GREEDY, max_tokens=20, stop_token_ids=[1, 2, 3])),
    ):
        llm.generate([5] * length, params)
    assert not compilations


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate(""), "empty"),
        (lambda llm: llm.generate([[1], []]), "prompt 1 is empty"),
        (lambda llm: llm.generate([1] * 128), "too long"),
        (lambda llm: llm.score([1] * 129), "too long"),
        (lambda llm: llm.generate([1, 256]), "id 256, outside the vocabulary"),
        (lambda llm: llm.generate([-1]), "id -1, outside the vocabulary"),
        (lambda llm: llm.generate([2**32 + 1]), "outside the vocabulary"),
        (lambda llm: llm.generate([1.5]), "integer token ids"),
        (lambda llm: llm.generate([1, 1.5]), "integer token ids"),
        (lambda llm: llm.generate([1, 2**32 - 1]), "id 4294967295, outside the vocabulary"),
        (lambda llm: llm.generate([[1, [2]]]), "integer token ids"),
        (lambda llm: llm.generate(None), "integer token ids"),
        (lambda llm: llm.generate(5), "integer token ids"),
        (lambda llm: llm.generate(np.array(5)), "integer token ids"),
        (lambda llm: llm.generate(b"bytes"), "integer token ids"),
        (
            lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {"image": b""}}),
            "text-only",
        ),
        (lambda llm: llm.chat([{"role": "user", "content": [{"type": "image"}]}]), "text-only"),
        (lambda llm: llm.generate([1], SamplingParams(temperature=-1)), "temperature"),
        (lambda llm: llm.generate([1], SamplingParams(stop_token_ids=[256])), "stop id 256"),
        (lambda llm: llm.generate([1], [GREEDY] * 2), "one SamplingParams"),
        (lambda llm: llm.generate([1], {"max_tokens": 1}), "one SamplingParams"),
        (lambda llm: llm.generate([1], on_text=True), "on_text"),
        (lambda llm: generate(llm, [[1]]), "from load"),
        (lambda llm: generate(llm.model, [[1]], key=0), "jax.random.key"),
        (lambda llm: llm.score([1, 2], start=0), "start"),
        (lambda llm: llm.score([1, 2], start=3), "start is 3"),
        (lambda llm: llm.score([1, 2], start=[1, 1]), "one start"),
        (lambda llm: llm.next_logprobs([1], candidates=[256]), "candidates"),
        (lambda llm: llm.next_logprobs([1], last=np.ones((9, 9))), "last"),
        (lambda llm: llm.hidden_states([1], [4]), "layers 0 to 3"),
        (lambda llm: llm.hidden_states([1], [0, [1]]), "a layer"),
        (lambda llm: llm.hidden_states([1], []), "layers 0 to 3"),
    ],
)
def test_bad_input_is_refused_in_one_line_and_the_llm_still_works(llm, call, cause):
    with pytest.raises(InputError, match=cause) as raised:
        call(llm)
    assert "\n" not in str(raised.value)
    assert_works(llm)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dtype": "float16"}, "overflows"),
        ({"dtype": "int4"}, "dtype"),
        ({"kv_layout": "diagonal"}, "layout"),
        ({"page_size": 3}, "page size"),
        ({"attention": "flash"}, "backend"),
        ({"attention": "mosaic", "dtype": "float32"}, "mosaic kernels need"),
        ({"fast_prefill": "no"}, "fast_prefill"),
        ({"max_model_len": 513}, "512 positions"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"max_batch_tokens": 1.5}, "max_batch_tokens"),
        ({"kv_cache_bytes": 100}, "too small"),
        ({"host_cache_bytes": 8}, "host_cache_bytes"),
        ({"host_cache_bytes": 10**15}, "host_cache_bytes"),
        ({"host_cache_bytes": 2**20, "prefix_cache": False}, "needs the prefix cache"),
        ({"kv_dtype": "int4"}, "KV dtype"),
        ({"kv_cache_bytes": 2**50, "max_num_seqs": 10**12}, "KV cache take .* free"),
        ({"tensor_parallel": 3}, "does not divide"),
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_before_a_weight_is_read(settings, cause, monkeypatch):
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(ValueError, match=cause) as raised:
        LLM(GOLDENS / NAME, **settings)
    assert raised.type is not ValueError and "\n" not in str(raised.value)


def test_weights_that_cannot_fit_are_refused_whatever_the_cache(monkeypatch):
    monkeypatch.setattr(device, "host_bytes", lambda: 1000)
    for budget in (None, 2**20):
        with pytest.raises(InputError, match="the weights take"):
            LLM(GOLDENS / NAME, kv_cache_bytes=budget)


@pytest.mark.parametrize(
    ("maker", "what"), [((partition, "place"), "the weights"), ((Cache, "zeros"), "the KV cache")]
)
@pytest.mark.parametrize("is_late", [False, True])
def test_memory_that_others_have_taken_is_an_error_at_the_start(maker, what, is_late, monkeypatch):
    """A CPU fails as the array is asked for, and a GPU when it is awaited."""

    def too_large(*_):
        return jnp.zeros(2**50, "uint8")

    late = SimpleNamespace(block_until_ready=too_large)
    monkeypatch.setattr(*maker, (lambda *_: late) if is_late else too_large)
    with pytest.raises(InputError, match=f"no room for {what}; .* gpu_memory_utilization"):
        LLM(GOLDENS / NAME, **SETTINGS)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("config.json", lambda data: data.replace(b"gemma4_text", b"mamba"), "mamba"),
        ("config.json", lambda data: data.replace(b'size": 56', b'size": 64'), "mlp"),
        (
            "config.json",
            lambda data: data.replace(b'embeddings": true', b'embeddings": false'),
            "head",
        ),
        ("model.safetensors", lambda data: data[:-9], "model.safetensors"),
    ],
    ids=["architecture", "misshapen", "missing", "truncated"],
)
def test_a_damaged_checkpoint_is_refused_in_one_line(tmp_path, file, damage, cause):
    shutil.copytree(GOLDENS / NAME, tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(InputError, match=cause) as raised:
        LLM(tmp_path)
    assert "\n" not in str(raised.value)


def test_without_a_tokenizer_ids_work_and_text_is_refused(bare):
    for call in (
        lambda: bare.generate("text"),
        lambda: bare.chat([{"role": "user", "content": "Hi"}]),
        lambda: bare.generate(PROMPT, SamplingParams(stop="x")),
        lambda: bare.generate(PROMPT, on_text=print),
    ):
        with pytest.raises(InputError, match="need a tokenizer"):
            call()
    assert_works(bare)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_in_on_text_reaches_the_caller_and_leaks_nothing(llm, error):
    def on_text(index, delta):
        raise error

    with pytest.raises(error):
        llm.generate(PROMPTS, GREEDY, on_text=on_text)
    assert tokens(llm.generate(PROMPTS, GREEDY)) == [golden.greedy.tolist() for golden in ALL]


def test_a_program_that_fails_to_compile_fails_warm_up_and_is_tried_again(bare, monkeypatch):
    llm = LLM(bare, **SETTINGS)
    with monkeypatch.context() as patch:
        patch.setattr(jax.stages.Lowered, "compile", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            AsyncEngine(llm.engine, llm.inputs).warm_up()
    assert_works(llm)


def test_a_program_that_was_not_declared_compiles_when_it_is_needed(bare, monkeypatch):
    llm = LLM(bare, **SETTINGS)
    monkeypatch.setattr(llm.engine.runner, "precompile", lambda pipelines: None)
    assert_works(llm)


def test_a_cache_lost_to_an_interrupt_is_made_anew(llm):
    jax.tree.leaves(llm.engine.runner.cache)[0].delete()
    assert_works(llm)


def test_a_call_from_on_text_is_refused_and_the_outer_call_goes_on(llm):
    own, refusals, results = LLM(llm, **SETTINGS), [], []

    def on_text(index, delta):
        try:
            own.score(PROMPT)
        except InputError as error:
            refusals.append(str(error))

    def call():
        results.extend(own.generate(PROMPT, GREEDY, on_text=on_text))

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(timeout=120)
    assert tokens(results) == [ANSWER]
    assert "on_text" in refusals[0]


def test_threads_take_turns(llm):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda prompt: llm.generate(prompt, GREEDY)[0], PROMPTS)
    assert tokens(results) == [golden.greedy.tolist() for golden in ALL]


def test_a_dtype_that_mosaic_cannot_take_is_refused_before_a_weight_is_read(monkeypatch):
    monkeypatch.setattr(backend, "_card_obstacle", lambda card: None)
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(ValueError, match="need bfloat16, not float32"):
        LLM("random:tiny", dtype="float32", attention="mosaic")


def test_mosaic_is_refused_on_a_cpu_and_auto_says_once_what_it_chose(caplog):
    if jax.default_backend() != "cpu":
        pytest.skip("needs a machine with no accelerator")
    with pytest.raises(ValueError, match="Hopper GPU"):
        LLM("random:tiny", dtype="bfloat16", attention="mosaic")
    backend._announce.cache_clear()
    with caplog.at_level(logging.INFO, "pallas_kernels"):
        assert {LLM(GOLDENS / NAME, **SETTINGS).attention for _ in range(2)} == {"xla"}
    [message] = [record.message for record in caplog.records if record.name == "pallas_kernels"]
    assert "xla" in message


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.slow
def test_programs_are_kept_in_the_users_cache_folder_if_it_can_be_written(tmp_path, writable):
    home = tmp_path / "cache"
    if not writable:
        home.write_text("A file in the folder's place stops root too.")
    environment = os.environ | {"XDG_CACHE_HOME": str(home), "JAX_PLATFORMS": "cpu"}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    del environment["JAX_COMPILATION_CACHE_DIR"]
    code = "import sys, gemma4_yoco; print(gemma4_yoco.LLM(sys.argv[1]).max_model_len)"
    result = subprocess.run(
        [sys.executable, "-c", code, GOLDENS / "llama"],
        env=environment,
        cwd=GOLDENS.parents[1],
        capture_output=True,
        text=True,
    )
    assert result.stdout == "512\n", result.stderr
    assert any(home.glob("gemma4-yoco/xla/*")) == writable


def test_each_of_n_choices_draws_with_its_own_seed_and_they_share_the_prompt(llm):
    prompt = [7, *PROMPTS[2]]
    [completion] = llm.generate(prompt, replace(DRAWN, n=3))
    assert [choice.cached_tokens for choice in completion.outputs] == [0, 32, 32]
    alone = llm.generate([prompt] * 3, [replace(DRAWN, seed=7 + i) for i in range(3)])
    assert tokens(completion.outputs) == tokens(alone)


def test_a_salted_prompt_shares_no_page_with_an_unsalted_one(llm):
    prompt, salted = [8, *PROMPTS[2]], {"prompt_token_ids": [8, *PROMPTS[2]], "cache_salt": "a"}
    hits = [llm.generate(each, GREEDY)[0].cached_tokens for each in (prompt, salted, salted)]
    assert hits == [0, 0, 32]


def test_prompt_logprobs_are_those_of_score(llm):
    [completion] = llm.generate(PROMPT, replace(GREEDY, prompt_logprobs=2))
    first, *others = completion.prompt_logprobs
    assert first is None and all(2 <= len(top) <= 3 for top in others)
    own = [top[token] for top, token in zip(others, PROMPT[1:], strict=True)]
    assert_close(own, GOLDEN.prompt_logprobs)
