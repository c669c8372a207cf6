import json
import re
import subprocess
import sys
import tomllib

import pytest

from gemma4_yoco import LLM, SamplingParams
from tests.released.common import (
    HERE,
    ROOT,
    SMALL,
    SMALL_FLAGS,
    SMALL_LIMITS,
    TINY,
    assert_has,
    assert_holds,
    read_json,
)

FLAGS = read_json(HERE / "flags.json")
GREEDY = f"{TINY} --dtype float32 --temperature 0 --max-tokens 4 --ignore-eos"
PARAMS = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
COMPLETION = (
    "prompt_token_ids token_ids text reasoning finish_reason cached_tokens accepted_length "
    "logprobs top_logprobs"
)


def flags_in(help_text):
    """Each spelling of each flag, with what it takes and its default, or `required`."""
    flags = {}
    for entry in re.split(r"\n  (?=-)", help_text)[1:]:
        head, _, about = re.sub(r"\s{2,}", "\t", entry, count=1).partition("\t")
        words = head.replace(",", " ").replace("/", " ").split()
        about = " ".join(re.sub(r"(?<=\w-)\n\s+", "", about).split())
        default = re.search(r"[\[ ]default: \(?(.*?)\)?[;\]]", about)
        meaning = ["switch" if words[-1].startswith("-") else "value"]
        meaning += [default[1]] if default else ["required"] if "required]" in about else []
        flags |= {word: ": ".join(meaning) for word in words if word.startswith("-")}
    return flags


@pytest.mark.parametrize("command", FLAGS)
def test_flags_and_their_defaults(run, command):
    now = flags_in(run(f"{command} --help").out)
    for flag, released in FLAGS[command].items():
        assert flag in now
        # A flag may cease to be required, and the help may come to show a default.
        kind, _, default = released.partition(": ")
        assert now[flag].startswith(kind), flag
        assert default in ("", "required") or now[flag] == released, flag
    required = {flag for flag, meaning in now.items() if meaning.endswith(": required")}
    assert all(FLAGS[command].get(flag) == now[flag] for flag in required)


def test_both_entry_points():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["gemma4-yoco"] == "gemma4_yoco.cli:main"
    assert_has(project["optional-dependencies"], "cuda eval harness plot")
    command = [sys.executable, "-m", "gemma4_yoco", "--help"]
    out = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert {name.split()[0] for name in FLAGS} <= set(out.split())


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("generate --model random:no-such-preset Hi", 1),
        (f"generate {TINY} --temperature -1 Hi", 1),
        (f"generate {TINY} --max-tokens many Hi", 2),
        ("no-such-command", 2),
    ],
)
def test_bad_input_gets_one_line_and_a_status(run, line, status):
    result = run(line, status=status)
    assert (result.out, len(result.err.splitlines())) == ("", 1)


def test_generate(run, llm):
    [expected] = llm.generate("Hi", PARAMS)
    assert run(f"generate {GREEDY} Hi").out.removesuffix("\n") == expected.text
    out = json.loads(run(f"generate {GREEDY} --json --logprobs 2", stdin="Hi\n").out)
    assert_has(out, COMPLETION)
    assert (out["token_ids"], out["finish_reason"]) == (expected.token_ids, "length")
    assert len(out["logprobs"]) == 4 and [len(top) for top in out["top_logprobs"]] == [2] * 4


def test_generate_from_a_file(run, llm):
    messages = [{"role": "user", "content": "Hi"}]
    records = ["Hi", {"id": "q2", "prompt": [2, 7], "max_tokens": 1}, {"messages": messages}]
    out = run(f"generate {GREEDY} --input -", stdin="\n".join(map(json.dumps, records))).out
    text, ids, chat = map(json.loads, out.splitlines())
    assert text["token_ids"] == llm.generate("Hi", PARAMS)[0].token_ids
    assert (ids["id"], ids["prompt_token_ids"], len(ids["token_ids"])) == ("q2", [2, 7], 1)
    assert chat["prompt_token_ids"] == llm.chat(messages, PARAMS)[0].prompt_token_ids


def test_chat(run, llm):
    messages = [{"role": "system", "content": "Go"}, {"role": "user", "content": "Hi"}]
    [expected] = llm.chat(messages, PARAMS)
    out = run(f"chat {GREEDY} --system Go --json", stdin="Hi\nMore\n/clear\nHi\n").out
    first, second, afresh = map(json.loads, out.splitlines())
    assert_has(first, COMPLETION)
    assert first["prompt_token_ids"] == afresh["prompt_token_ids"] == expected.prompt_token_ids
    assert len(second["prompt_token_ids"]) > len(expected.prompt_token_ids)


def test_plan(run):
    line = "plan --model random:gemma-4-E4B --memory 80GiB --max-model-len 32768"
    assert "13.9 GiB" in run(line).out
    plan = json.loads(run(f"{line} --json").out)
    assert_has(plan, "sequence_bytes prefill_bytes kv_cache_bytes sequences max_batch_tokens")
    sliding = {"layers": 20, "window": 512, "bytes_per_token": 40960}
    whole = {"layers": 4, "window": None, "bytes_per_token": 16384}
    assert_holds(
        plan,
        {
            "model": "random:gemma-4-E4B",
            "dtype": "bfloat16",
            "quantization": None,
            "tensor_parallel": 1,
            "groups": {"sliding": sliding, "global": whole},
            "kv_bytes_per_token": 57344,
            "state_bytes": 0,
            "max_model_len": 32768,
        },
    )
    assert plan["weight_bytes"] == pytest.approx(13.9 * 2**30, rel=0.01)


def test_convert(run, tmp_path):
    folder, golden = tmp_path / "converted", read_json(SMALL / "golden.json")
    assert run("convert --model", SMALL, "--output", folder).out.strip() == str(folder)
    run("convert --model", SMALL, "--output", folder, status=1)
    run("convert --overwrite --model", SMALL, "--output", folder)
    [scores] = LLM(folder, dtype="float32", **SMALL_LIMITS).score(golden["prompt"])
    assert scores == pytest.approx(golden["scores"], abs=2e-3)


def test_parity(run, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": [3, 17, 5, 30, 8, 8, 21, 2]}')
    line = f"parity {SMALL_FLAGS} --kv-layout page-major --max-tokens 1 --json"
    paths = "--model", SMALL, "--prompts", prompts
    report = json.loads(run(line, *paths).out)
    assert_has(report, "model weights engine versions hardware baseline near_ties inconclusive")
    assert_holds(report, {"format": "gemma4-yoco parity", "version": 1, "steps": 1, "faults": 0})
    row = report["results"][0]
    assert_has(row, "setting prompt tokens first_difference margin max_logprob_difference kl")
    assert (row["verdict"], row["tolerance"]) == ("same", 0.002)
    # With no tolerance, any rounding is a fault.
    status = 3 if any(row["max_logprob_difference"] for row in report["results"]) else 0
    strict = json.loads(run(f"{line} --tolerance 0", *paths, status=status).out)
    assert bool(strict["faults"]) == bool(status)
