import json
from dataclasses import asdict

import pytest

from gemma4_yoco import SamplingParams
from gemma4_yoco.text import load_tokenizer

FLAGS = ("--max-tokens", 24, "--seed", 1, "--temperature", 50, "--top-k", 0, "--ignore-eos")
SETTINGS = {"max_tokens": 24, "seed": 1, "temperature": 50, "top_k": 0, "ignore_eos": True}
PROMPT = "[bold]é\n[/x]"


def as_json(completion):
    """The user has the prompt already."""
    return json.loads(json.dumps({k: v for k, v in asdict(completion).items() if k != "prompt"}))


def prompt_of(record):
    return load_tokenizer(None, None).decode(record["prompt_token_ids"], skip_special_tokens=False)


@pytest.mark.parametrize(
    ("args", "stdin"),
    [
        ([PROMPT], ""),
        (["--prompt", PROMPT], ""),
        ([], f"{PROMPT}\n"),
        ([], f"{PROMPT}\n".replace("\n", "\r\n").encode("utf-16")),
    ],
)
def test_each_source_of_a_prompt_prints_the_completion_alone(run, llm, args, stdin):
    [expected] = llm.generate(PROMPT, SamplingParams(**SETTINGS))
    assert expected.text
    assert run("generate", *FLAGS, *args, stdin=stdin)[:2] == (0, f"{expected.text}\n")


def test_json_has_the_whole_completion(run, llm):
    [expected] = llm.generate("Hi", SamplingParams(**SETTINGS, logprobs=2))
    assert run("generate", "Hi", *FLAGS, "--logprobs", 2, "--json").records == [as_json(expected)]


def test_chat_wraps_the_prompt_in_the_template(run):
    [record] = run("generate", "Hi", "--chat", "--system", "S", "--json", *FLAGS).records
    assert (
        prompt_of(record)
        == "<bos><|turn>system\nS<turn|>\n<|turn>user\nHi<turn|>\n<|turn>assistant\n"
    )


def test_a_file_gives_a_line_for_each_record_in_order(run, tmp_path):
    lines = [
        {"prompt": "long", "id": "é"},
        "bare",
        {"prompt": [2, 101], "max_tokens": 2, "messages": None, "seed": None},
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "logprobs": 0},
    ]
    (file := tmp_path / "in.jsonl").write_text("\n\n".join(map(json.dumps, lines)))
    records = run("generate", "--input", file, *FLAGS).records
    chat = "<bos><|turn>user\nHi<turn|>\n<|turn>assistant\n"
    assert [prompt_of(r) for r in records] == ["<bos>long", "<bos>bare", "<bos>a", chat]
    assert [len(r["token_ids"]) for r in records] == [24, 24, 2, 3]
    assert [r.get("id") for r in records] == ["é", None, None, None]
    assert [r["logprobs"] is not None for r in records] == [False, False, False, True]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("[2, 3]", "expected {"),
        ("{}", "exactly one of"),
        ('{"prompt": "a", "temprature": 0}', "unknown key 'temprature'"),
        ('{"prompt": "a", "top_p": NaN}', "top_p must be"),
        ('{"prompt": "a", "stop_token_ids": [512]}', "outside the vocabulary"),
        ('{"prompt": [512]}', "outside the vocabulary"),
        ('{"prompt": 7}', "must be text or a list"),
        ('""', "empty"),
        (json.dumps("a" * 4095), "too long"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "text-only"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_record_is_refused_by_its_line(refusal, line, cause):
    message = refusal("generate", "--input", "-", stdin=f'"fine"\n\n{line}\n')
    assert message.startswith("error: standard input:3: ") and cause in message


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "empty"),
        (["", "--chat"], "empty"),
        (["a", "--prompt", "b"], "only one of"),
        (["abc", "--max-model-len", 4], "too long"),
        (["a", "--temperature", "-1"], "temperature must be"),
        (["a", "--temperature", "hot"], "'--temperature'"),
        (["a", "--logprobs", 1], "needs --json"),
        (["a", "--system", "S"], "add --chat"),
        (["a", "--page-size", 3], "power of two"),
        (["a", "--attention", "flash"], "'flash'"),
        (["a", "--dtype", "float16"], "overflows"),
        (["a", "--kv-cache-bytes", "1KiB"], "too small"),
        (["a", "--kv-cache-bytes", "1G"], "not a size"),
        (["a", "--quantization", "awq"], "must be fp8"),
        (["a", "--kv-layout", "layer-major", "--enable-page-major-kv-layout"], "contradicts"),
        (["a", "--model", "random:[/x]"], "no preset '[/x]'"),
        (["a", "--frobnicate"], "No such option"),
    ],
)
def test_bad_arguments_are_refused(refusal, args, cause):
    assert cause in refusal("generate", *args)
