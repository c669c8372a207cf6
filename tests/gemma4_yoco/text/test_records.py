import json

import pytest

from gemma4_yoco.errors import InputError
from gemma4_yoco.text import records
from gemma4_yoco.text.records import read_records

VALUES = [{"prompt": "é\u2028[叫]\r\n"}, "two", {"prompt": [2, 7]}]
LINES = [json.dumps(value, ensure_ascii=False) for value in VALUES]
CLEAN = "\n".join(LINES) + "\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content):
        path = (tmp_path / "in.jsonl").relative_to(tmp_path)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_records(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_give_the_same_records(read, encoding, newline):
    records = read(CLEAN.replace("\n", newline).encode(encoding))
    assert records == [(f"in.jsonl:{n}", value) for n, value in enumerate(VALUES, 1)]


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (CLEAN.rstrip(), [1, 2, 3]),
        ("\n" + CLEAN.replace("\n", " \n\t\n"), [2, 4, 6]),
        ("".join(f"\ufeff{line}\n" for line in LINES), [1, 2, 3]),
        (json.dumps(VALUES), [1, 1, 1]),
        (json.dumps(VALUES, indent=2), [2, 5, 6]),
        ("\n".join(json.dumps(value, indent=2) for value in VALUES), [1, 4, 5]),
    ],
)
def test_other_arrangements_keep_their_values_and_line_numbers(read, content, lines):
    assert read(content) == [(f"in.jsonl:{n}", v) for n, v in zip(lines, VALUES, strict=True)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", " has no records"),
        ("[ ]", " has no records"),
        ('"a"\n\n{"prompt": "b"\n"c"', ":3: not valid JSON: Expecting ',' delimiter at line 4"),
        ('"a"\nplain text', ":2: not valid JSON"),
        ('"a",\n"b"', ":1: ',' follows the JSON value"),
        ('{"seed": 1, "seed": 2}', ":1: the key 'seed' appears more than once"),
        ('"a"\n"é"'.encode("cp1252"), ":2: this is not UTF-8"),
        (CLEAN.encode("utf-16")[:-1], " is not valid UTF-16"),
        ("[" * 65 + "]" * 65, ":1: nested more than 64"),
        ("[" * 100_000, ":1: nested more than 64"),
        ("1" * 5000, ":1: Exceeds the limit"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_bad_file_is_reported_with_its_line_and_cause(read, content, message):
    with pytest.raises(InputError) as error:
        read(content)
    assert str(error.value).startswith(f"in.jsonl{message}")


def test_a_lone_line_of_token_ids_is_one_record(read):
    assert [record.value for record in read(b"[2, 7, 9]\n")] == [[2, 7, 9]]


def test_the_size_is_limited(read, monkeypatch):
    monkeypatch.setattr(records, "MAX_CHARACTERS", len(CLEAN))
    assert len(read(CLEAN)) == 3
    with pytest.raises(InputError, match="over the limit"):
        read(CLEAN + " ")


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match=f"cannot read {path}: "):
            read_records(path)
