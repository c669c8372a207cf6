import fcntl
import json
import resource
from pathlib import Path

import numpy as np
import pytest

from gemma4_yoco.bench import plots
from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.errors import InputError, SettingError
from gemma4_yoco.evals.engines import Engines
from gemma4_yoco.evals.journal import open_journal
from gemma4_yoco.evals.mmlu import MMLU
from gemma4_yoco.evals.summary import summarize
from gemma4_yoco.models.registry import weight_bytes
from gemma4_yoco.runtime import device
from tests.gemma4_yoco.evals.conftest import ENGINE, MODEL, SAMPLES

TOKENIZER = ("--tokenizer", SAMPLES / "tokenizer")
ON_MMLU = ("eval mmlu", "--data", SAMPLES / "mmlu", *TOKENIZER)
ON_GSM8K = ("eval gsm8k", "--data", SAMPLES / "gsm8k", *TOKENIZER)


def read(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_every_setting_scores_mmlu_as_the_harness_does(run, recording, tmp_path):
    report = run(*ON_MMLU, "--compare", "--json", "--output", tmp_path / "run").report
    header, *lines = read(tmp_path / "run")
    expected = np.array([each["logprobs"] for each in recording["mmlu"]])
    letters = ["ABCD"[i] for i in expected.argmax(axis=1)]

    assert header["settings"] == [
        "page-major, fast prefill, xla",
        "layer-major, fast prefill, xla",
        "page-major, full prefill, xla",
    ]
    assert header["version"] == 1 and not header["engine"]["prefix_cache"]
    for setting in header["settings"]:
        logprobs = [line["answers"][setting]["logprobs"] for line in lines]
        np.testing.assert_allclose(logprobs, expected, rtol=0, atol=1e-3)
    assert report["predictions"] == letters
    assert report["accuracy"] == np.mean([a == b for a, b in zip(letters, "BCAD", strict=True)])
    assert [result["flipped"] for result in report["results"][1:]] == [[], []]


def test_every_setting_writes_the_harnesses_gsm8k_text(run, recording, tmp_path):
    result = run(*ON_GSM8K, "--compare", "--max-tokens", 64, "--output", tmp_path / "run")
    assert result.out.count("0 flipped, 0 gained, 0 lost (McNemar p = 1); 0 texts differ") == 2
    for line, expected in zip(read(tmp_path / "run")[1:], recording["gsm8k"], strict=True):
        for answer in line["answers"].values():
            assert len(answer["text"]) > 30 or answer["text"] == expected["text"]
            assert expected["text"].startswith(answer["text"])


@pytest.mark.parametrize(("whole_lines", "torn_bytes"), [(0, 9), (1, 0), (3, 40), (5, 0)])
def test_a_killed_run_resumes_where_it_was(run, tmp_path, monkeypatch, whole_lines, torn_bytes):
    file, asked, answer = tmp_path / "run", [], MMLU.answer

    def counting(self, llm, tokenizer, prompts, targets):
        asked.append((targets, len(read(file)) - 1))
        return answer(self, llm, tokenizer, prompts, targets)

    before = run(*ON_MMLU, "--json", "--output", file).report
    lines = file.read_bytes().splitlines(keepends=True)
    kept = b"".join(lines[:whole_lines])
    file.write_bytes(b"".join(lines)[: len(kept) + torn_bytes])
    monkeypatch.setattr(MMLU, "answer", counting)
    after = run(*ON_MMLU, "--json", "--output", file).report

    # Each question left is asked once, with all those before it on disk already.
    assert asked == [(["BCAD"[i]], i) for i in range(max(whole_lines - 1, 0), 4)]
    assert file.read_bytes().startswith(kept)
    assert [line["id"] for line in read(file)[1:]] == before["ids"]
    assert after["predictions"] == before["predictions"]


def test_a_run_resumes_only_as_itself(run, refusal, tmp_path):
    command = (*ON_MMLU, "--output", file := tmp_path / "run")
    run(*command)
    content = file.read_bytes()
    assert 'kv_layout is "page-major"' in refusal(*command, "--kv-layout", "layer-major")
    assert "its questions is 4, and this run's is 2" in refusal(*command, "--limit", 2)
    assert "cannot resume" in refusal(*command, "--shots", 4)
    assert "its model is" in refusal(*command, model="random:tiny")
    with file.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in refusal(*command)
    assert file.read_bytes() == content

    header, first, *_ = content.splitlines(keepends=True)
    for damaged, cause in (
        (header + first + first, "run:3: this is not the run's question 2"),
        (header + b"oops\n", "run:2: this is not a line"),
        (b"my notes", "run:1: this is not a line"),
        (b'{"question": "q"}\n', "is not the record of a run"),
    ):
        file.write_bytes(damaged)
        assert cause in refusal(*command)
        assert file.read_bytes() == damaged


def test_a_prompt_that_does_not_fit_is_reported(refusal):
    assert "_test.csv:1: the prompt is too long" in refusal(*ON_MMLU, "--max-model-len", 200)
    assert "test.jsonl:1: the prompt is too long" in refusal(*ON_GSM8K, "--max-tokens", 640)
    assert "has no tokenizer.json" in refusal("eval mmlu", "--data", SAMPLES / "mmlu")


def test_the_plot_is_drawn(run, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    assert run(*ON_MMLU, "--plot", tmp_path).status == 0
    assert image.imread(tmp_path / "mmlu.png").std() > 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_a_record_or_a_plot_is_one_line(run, refusal, tmp_path):
    assert "cannot write /dev/full" in refusal(*ON_MMLU, "--output", "/dev/full")
    pytest.importorskip("matplotlib")
    for name in ("mmlu.png", "first-token.png"):
        (tmp_path / name).symlink_to("/dev/full")
    result = run(*ON_MMLU, "--plot", tmp_path)
    assert result.status == 1 and result.err.endswith("mmlu.png: No space left on device\n")
    row = {"setting": "a", "tokens": 1, "seconds": 1}
    with pytest.raises(InputError, match=r"first-token\.png: No space left"):
        plots.draw({"model": "m", "dtype": "d", "device": "d", "first_token": [row]}, tmp_path)


@pytest.mark.parametrize("room", [10, 100])
def test_a_record_that_runs_out_of_room_says_so_and_resumes(tmp_path, room):
    header, ids = {"format": "run", "settings": []}, ["a", "b"]
    lines = [{"id": name, "answers": {}, "text": "x" * 20} for name in ids]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InputError, match=r"\Acannot write .*run: File too large\Z"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            with open_journal(tmp_path / "run", header, ids) as journal:
                journal.extend(lines)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with open_journal(tmp_path / "run", header, ids) as journal:
        assert journal.lines == lines[: room // 100]


def test_intervals_and_the_paired_test_have_their_textbook_values():
    def answer(correct):
        times = {"seconds": 1.0, "warm_up_seconds": 0.0}
        return {"prediction": "AB"[correct], "correct": correct, "text": str(correct), **times}

    pairs = [(True, True)] * 72 + [(True, False)] * 9 + [(False, True)] + [(False, False)] * 181
    summary = summarize(
        [
            {"id": str(i), "target": "B", "answers": {"on": answer(a), "off": answer(b)}}
            for i, (a, b) in enumerate(pairs)
        ]
    )
    _, other = summary["results"]
    assert summary["interval"] == pytest.approx([0.2553, 0.3662], abs=1e-4)  # Wilson's, 81 of 263
    assert (other["gained"], other["lost"]) == (1, 9)
    assert other["p_value"] == pytest.approx(2 * (1 + 10) / 2**10)
    assert [flip["id"] for flip in other["flipped"]] == [str(i) for i in range(72, 82)]


def test_a_split_model_is_charged_only_its_shard_on_each_device(monkeypatch):
    whole = weight_bytes(open_checkpoint(MODEL).config, "float32", 1)
    monkeypatch.setattr(device, "host_bytes", lambda: whole)
    arguments = {"model": MODEL, **ENGINE, "max_model_len": 16}
    with pytest.raises(SettingError, match="the weights take"):
        Engines(arguments).config.check()
    engines = Engines(arguments | {"tensor_parallel": 2})
    [llm] = engines.load([engines.chosen], 16).values()
    assert llm.model.mesh.size == 2
