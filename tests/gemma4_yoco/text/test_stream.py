import gc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gemma4_yoco.text import TextStream
from tests.gemma4_yoco.text.families import GPT_OSS, QWEN

WHOLE = st.text(st.sampled_from("ab \né叫🙂𓀀\ufffd"), min_size=1, max_size=5)


def run(tokenizer, ids, prompt=(), stop=(), skip=True):
    stream = TextStream(tokenizer, prompt, stop, skip)
    deltas = [*map(stream.push, ids), stream.flush()]
    assert "".join(delta.text for delta in deltas) == stream.text
    assert "".join(delta.reasoning for delta in deltas) == stream.reasoning
    return stream, deltas


@pytest.fixture(scope="session", params=["builtin", "gemma", "smollm"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


@settings(max_examples=300)
@given(data=st.data(), skip=st.booleans())
def test_deltas_add_up_to_the_one_shot_decode(tokenizer, data, skip):
    # The low ids hold the special tokens and single bytes of each vocabulary.
    stray = st.integers(0, 500).filter(lambda i: tokenizer.piece(i) != "<|channel>")
    runs = st.one_of(WHOLE.map(tokenizer.encode), st.lists(stray | st.just(10**6), max_size=6))
    ids = [i for ids in data.draw(st.lists(runs, max_size=6)) for i in ids]
    ids = ids[: data.draw(st.integers(len(ids) // 2, len(ids)))]
    stream, _ = run(tokenizer, ids, tokenizer.encode(data.draw(WHOLE)), skip=skip)
    assert stream.text == tokenizer.decode(ids, skip_special_tokens=skip)


def test_text_comes_out_as_soon_as_it_is_whole(smollm):
    _, deltas = run(smollm, smollm.encode("Hi𓀀 you"))
    assert [delta.text for delta in deltas] == ["Hi", "", "", "", "𓀀", " you", ""]


@pytest.mark.parametrize("text", ["a", "𓀀", "<|im_end|>"])
def test_work_per_token_does_not_grow(smollm, monkeypatch, text):
    decode, lengths = smollm.decode, []
    monkeypatch.setattr(
        smollm, "decode", lambda ids, **k: lengths.append(len(ids)) or decode(ids, **k)
    )
    run(smollm, smollm.encode(text)[:1] * 300, prompt=[504] * 300)
    assert max(lengths) <= 5


def test_a_token_leaves_nothing_for_the_garbage_collector_to_walk(builtin):
    stream, ids = TextStream(builtin, ()), builtin.encode("abé " * 500)
    before = len(gc.get_objects())
    for token_id in ids:
        stream.push(token_id)
    assert len(gc.get_objects()) - before < len(ids) / 4
    assert stream.text == "abé " * 500


def test_llamas_completion_keeps_the_space_after_the_prompt(make_llama):
    llama = make_llama()
    assert run(llama, llama.encode("b c"), prompt=llama.encode("a\n"))[0].text == " b c"


@settings(max_examples=200)
@given(
    text=st.text("ab c", min_size=1, max_size=20),
    stop=st.lists(st.text("ab c", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_text_is_cut_before_the_earliest_stop_string(tokenizer, text, stop):
    ids = tokenizer.encode(text)
    prefixes = (tokenizer.decode(ids[: n + 1]) for n in range(len(ids)))
    seen = next((prefix for prefix in prefixes if any(s in prefix for s in stop)), None)
    stream, _ = run(tokenizer, ids, stop=tuple(stop))
    assert stream.stopped == (seen is not None)
    assert stream.text == (text[: min(seen.find(s) for s in stop if s in seen)] if seen else text)


def test_only_a_possible_stop_string_is_held_back(builtin):
    _, deltas = run(builtin, builtin.encode("xENxE")[1:], stop=("END",))
    assert [delta.text for delta in deltas] == ["x", "", "", "ENx", "", "E"]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"min_tokens": 2}, "a"),
        ({"min_tokens": 3}, "aENb"),
        ({"min_tokens": 6}, "aENbENc"),
        ({"include_stop": True}, "aEN"),
    ],
)
def test_a_stop_string_can_be_put_off_or_kept(builtin, options, text):
    stream = TextStream(builtin, [], ("x", "EN"), **options)
    for token in builtin.encode("aENbENc")[1:]:
        stream.push(token)
    assert (stream.text, stream.stop_string) == (text, None if "c" in text else "EN")


def test_a_stop_string_in_the_last_bytes_is_cut_by_the_flush(builtin):
    stream, _ = run(builtin, builtin.encode("aéé"), stop=("é",))
    assert (stream.text, stream.stopped) == ("a", True)


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("prompt", "output", "reasoning", "text"),
    [
        ("Q", "<|channel>thought\nHm. END 𓀀<channel|>Yes", "Hm. END 𓀀", "Yes"),
        ("Q", "<|channel>thought\n<channel|>Yes", "", "Yes"),
        ("Q", "<|channel>thought\nunfinished", "unfinished", ""),
        ("Q", "<|channel>thought", "", ""),
        ("Q", "<|channel>thoughtless<channel|>Yes", "thoughtless", "Yes"),
        ("Q", "A<|channel>thought\nx<channel|>B<|channel>thought\ny<channel|>C", "xy", "ABC"),
        ("<|channel>", "thought\nHm<channel|>Yes", "Hm", "Yes"),
        ("<|channel>thought", "\nHm<channel|>Yes", "Hm", "Yes"),
        ("<|channel>thought\nA ", "thought\nHm<channel|>Yes", "thought\nHm", "Yes"),
        ("<|channel>thought\n<channel|>", "Yes", "", "Yes"),
        ("<|turn>user\nWhat is <|channel>?<turn|>\n<|turn>model\n", "A token", "", "A token"),
    ],
)
def test_thinking_never_reaches_the_answer(gemma, prompt, output, reasoning, text, skip):
    stream, _ = run(gemma, gemma.encode(output)[1:], gemma.encode(prompt), ("END",), skip)
    assert (stream.reasoning, stream.text, stream.stopped) == (reasoning, text, False)


ASKED = "<|start|>user<|message|>Q<|end|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("family", "prompt", "output", "reasoning", "text"),
    [
        (QWEN, "Q", "<think>\nHm END é</think>\n\nYes", "Hm END é", "Yes"),
        (QWEN, "<|im_start|><think>\n", "\nHm</think>\n\n\nYes", "\nHm", "\nYes"),
        (QWEN, "<think>\n\n</think>\n\n", "\n\nYes", "", "\n\nYes"),
        (QWEN, "Is <think> a tag?<|im_start|>", "Yes", "", "Yes"),
        (GPT_OSS, ASKED, f"{ANALYSIS}Hm END é{NEXT}{FINAL}Yes", "Hm END é", "Yes"),
        (GPT_OSS, ASKED, f"{FINAL}analysis", "", "analysis"),
        (GPT_OSS, ASKED, "<|channel|>anal", "", ""),
        (GPT_OSS, ASKED, "<|channel|>commentary<|message|>First é<|end|>", "", "First é"),
        (GPT_OSS, ASKED, " to=f<|channel|>commentary <|constrain|>json<|message|>{}", "{}", ""),
        (GPT_OSS, f"{ASKED}{ANALYSIS}So", f" on{NEXT}{FINAL}Yes", " on", "Yes"),
        (GPT_OSS, "Raw text", " goes on", "", " goes on"),
    ],
)
def test_other_families_think_apart_too(family, prompt, output, reasoning, text, skip):
    stream, _ = run(family, family.encode(output)[1:], family.encode(prompt), ("END",), skip)
    assert (stream.reasoning, stream.text, stream.stopped) == (reasoning, text, False)
