"""Prompts are the harness's, in whatever form their files come."""

import csv
import io
import json
import shutil

import pytest

from gemma4_yoco.errors import InputError
from gemma4_yoco.evals.gsm8k import GSM8K, mark
from gemma4_yoco.evals.mmlu import MMLU
from tests.gemma4_yoco.checkpoint.test_hub import hub  # noqa: F401
from tests.gemma4_yoco.evals.conftest import SAMPLES

SUBJECT = "elementary_mathematics"
TEST = f"test/{SUBJECT}_test.csv"
CLEAN = (SAMPLES / "mmlu" / TEST).read_text()
ROWS = list(csv.reader(io.StringIO(CLEAN)))
HEADER = ["Question", "A", "B", "C", "D", "Answer"]


def asked(benchmark, data, shots=5, **keywords):
    questions = benchmark(data, shots=shots, limit=None, **keywords).questions
    return [(question.prompt, question.target) for question in questions]


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue().encode()


def as_records(split):
    with (SAMPLES / "mmlu" / split / f"{SUBJECT}_{split}.csv").open() as file:
        return [
            {"question": q, "subject": SUBJECT, "choices": choices, "answer": "ABCD".index(a)}
            for q, *choices, a in csv.reader(file)
        ]


def as_parquet(records):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "data")


@pytest.fixture
def mmlu(recording):
    return list(zip((each["prompt"] for each in recording["mmlu"]), "BCAD", strict=True))


@pytest.fixture
def gsm8k(recording):
    prompts = (each["prompt"] for each in recording["gsm8k"])
    return list(zip(prompts, ["1000", "-3", "12"], strict=True))


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN.encode(), id="clean"),
        pytest.param(CLEAN.encode("utf-8-sig"), id="bom"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(as_csv(ROWS, delimiter="\t").decode().encode("utf-16"), id="utf-16-tabs"),
        pytest.param(as_csv(ROWS, delimiter=";"), id="semicolons"),
        pytest.param(as_csv([[], ROWS[0], [""] * 6, [" "], *ROWS[1:], []]), id="blank-rows"),
        pytest.param(as_csv([HEADER, *ROWS]), id="header"),
        pytest.param(as_csv([["My quiz", "", "", "", "", ""], HEADER, *ROWS]), id="title"),
        pytest.param(as_csv([row[::-1] for row in [HEADER, *ROWS]]), id="other-order"),
        pytest.param(as_csv([[*row[:5], f" {row[5].lower()}", ""] for row in ROWS]), id="lower"),
    ],
)
def test_mmlu_prompts_are_the_harnesses(data, content, mmlu):
    (data / "mmlu" / TEST).write_bytes(content)
    assert asked(MMLU, data / "mmlu") == asked(MMLU, data / "mmlu" / TEST) == mmlu


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_gsm8k_prompts_are_the_harnesses(data, encoding, gsm8k):
    for file in (data / "gsm8k").iterdir():
        file.write_bytes(file.read_text().replace("\n", "\r\n\r\n").encode(encoding))
    assert asked(GSM8K, data / "gsm8k") == asked(GSM8K, data / "gsm8k" / "test.jsonl") == gsm8k


def test_a_title_is_not_dropped_silently(data, caplog):
    (data / "mmlu" / TEST).write_text("My quiz\n" + CLEAN)
    asked(MMLU, data / "mmlu")
    assert "_test.csv:1: taken as a title" in caplog.text


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("q,1,2,3,A", "expected 6 cells"),
        ("q,1,2,3,4,5,A", "expected 6 cells"),
        ("a stray line", "expected 6 cells"),
        ("q,1,2,3,4,E", "must be A, B, C or D, not 'E'"),
        ("q,1,2,3,4,1", "must be A, B, C or D, not '1'"),
        (",1,2,3,4,A", "'question' must be some text"),
        ('"q,1,2,3,4,A', "not valid CSV"),
    ],
)
def test_a_bad_row_is_named_by_its_line(data, row, cause):
    (data / "mmlu" / TEST).write_text(f"{CLEAN}{row}\n")
    with pytest.raises(InputError, match=f"_test.csv:7: .*{cause}"):
        asked(MMLU, data / "mmlu")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"question": "q"}, "there is no 'answer'"),
        ({"question": "q", "answer": "4"}, "must end in '#### ' and a number"),
        (["q", "#### 4"], "expected a JSON object"),
    ],
)
def test_a_bad_record_is_named_by_its_line(data, record, cause):
    with (data / "gsm8k" / "test.jsonl").open("a") as file:
        print(json.dumps(record), file=file)
    with pytest.raises(InputError, match=f"test.jsonl:4: .*{cause}"):
        asked(GSM8K, data / "gsm8k")


def test_missing_or_doubled_data_is_refused(data):
    with pytest.raises(InputError, match="6 shots need as many dev questions"):
        asked(MMLU, data / "mmlu", shots=6)
    with pytest.raises(InputError, match="no subject 'law'"):
        asked(MMLU, data / "mmlu", subjects=["law"])
    (data / "gsm8k" / "train.jsonl").rename(data / "gsm8k" / "test.json")
    with pytest.raises(InputError, match="hold the same split"):
        asked(GSM8K, data / "gsm8k")
    with pytest.raises(InputError, match="has no train split"):
        asked(GSM8K, data / "gsm8k" / "test.jsonl")


def test_data_comes_from_the_hub_by_default(hub, mmlu, gsm8k):  # noqa: F811
    def lines(split):
        text = (SAMPLES / "gsm8k" / f"{split}.jsonl").read_text()
        return list(map(json.loads, text.splitlines()))

    class Files(dict):
        """The server looks a file up by the last part of its path."""

        def __contains__(self, name):
            return any(path.endswith(f"/{name}") for path in self)

        def __missing__(self, name):
            return next(body for path, body in self.items() if path.endswith(f"/{name}"))

    for benchmark, expected, folder, splits, records in (
        (MMLU, mmlu, "all", ("dev", "test"), as_records),
        (GSM8K, gsm8k, "main", ("train", "test"), lines),
    ):
        wanted = {f"{folder}/{s}-00000-of-00001.parquet": as_parquet(records(s)) for s in splits}
        unwanted = {f"{folder}/auxiliary_train-00000-of-00001.parquet": b"large"}
        hub.commits[hub.refs["main"]] = Files(wanted | unwanted)
        assert asked(benchmark, None) == expected
    assert not [name for name in hub.requested if "auxiliary" in name]


def test_the_published_files_lose_no_row(shared_data):
    questions = MMLU(shared_data / "mmlu", shots=5, limit=None).questions
    rows = 0
    for path in (shared_data / "mmlu" / "test").iterdir():
        with path.open(newline="") as file:
            rows += len(list(csv.reader(file)))
    assert len(questions) == rows
    assert len(asked(GSM8K, shared_data / "gsm8k")) == 1319


@pytest.mark.parametrize(
    ("text", "prediction", "strict", "flexible"),
    [
        ("so 5\n#### 1,000.", "1000", True, True),
        ("#### 1000\n#### 7", "1000", True, False),
        ("It costs $1,000.", None, False, True),
        ("#### 1000.0", "1000.0", False, False),
        ("no idea", None, False, False),
    ],
)
def test_gsm8k_is_marked_strictly_and_flexibly(text, prediction, strict, flexible):
    expected = {"prediction": prediction, "correct": strict, "flexibly_correct": flexible}
    assert mark(text, "1000") == expected | {"text": text}
