import io
import shlex
from types import SimpleNamespace

import pytest

from gemma4_yoco import LLM
from gemma4_yoco.cli import main
from tests.released.common import LIMITS, SMALL, SMALL_LIMITS


@pytest.fixture(scope="package")
def llm():
    return LLM("random:tiny", dtype="float32", **LIMITS)


@pytest.fixture(scope="package")
def small():
    return LLM(SMALL, dtype="float32", **SMALL_LIMITS)


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs a command line, then any paths, in this process, and checks the exit status."""

    def run(line, *paths, stdin="", status=0):
        stream = io.BufferedReader(io.BytesIO(stdin.encode()))
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(stream))
        capsys.readouterr()
        ended = main([*shlex.split(line), *map(str, paths)])
        out, err = capsys.readouterr()
        assert ended == status, err
        return SimpleNamespace(out=out, err=err)

    return run
