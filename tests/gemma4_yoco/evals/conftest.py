import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from gemma4_yoco.checkpoint import Checkpoint
from gemma4_yoco.cli import main

GOLDENS = Path(__file__).parents[2] / "goldens"
SAMPLES = GOLDENS / "harness"
MODEL = GOLDENS / "gemma4-e4b-like"
# One size of step and one sequence at a time, so that few programs compile.
ENGINE = {"dtype": "float32", "max_batch_tokens": 16, "max_num_seqs": 1}


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def report(self):
        assert self.out, self.err
        return json.loads(self.out)


@pytest.fixture(scope="session")
def recording():
    """What the harness computed with transformers; see scripts/tools/record_harness.py."""
    return json.loads((SAMPLES / "recording.json").read_text())


@pytest.fixture(scope="session")
def model_with_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for source in (MODEL, SAMPLES / "tokenizer"):
        shutil.copytree(source, folder, dirs_exist_ok=True)
    return folder


@pytest.fixture
def run(capsys):
    def run(command, *args, model=MODEL):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in ENGINE.items()]
        status = main([*command.split(), f"--model={model}", *flags, *map(str, args)])
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def refusal(run, monkeypatch):
    """The line with which a command fails, before it loads any weight."""

    def refusal(*args, **keywords):
        with monkeypatch.context() as patch:
            patch.setattr(Checkpoint, "load", lambda *_: pytest.fail("weights were loaded"))
            result = run(*args, **keywords)
        assert result.status == 1 and not result.out
        [line] = [line for line in result.err.splitlines() if "attention backend" not in line]
        return line

    return refusal
