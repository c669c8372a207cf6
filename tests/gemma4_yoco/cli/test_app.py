import inspect
import os
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path

import pytest

from gemma4_yoco import LLM, InputError, SamplingParams
from gemma4_yoco.cli.options import EngineOptions, SamplingOptions
from gemma4_yoco.cli.output import Printer, terminal
from gemma4_yoco.text import Delta


def python(*args, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(
        [sys.executable, *args], cwd=Path(__file__).parents[3], text=True, **options
    )


def fail_to_load(monkeypatch, error):
    def load(engine):
        raise error(engine)

    monkeypatch.setattr(EngineOptions, "load", load)


def test_help_does_not_import_jax():
    result = python("-X", "importtime", "-m", "gemma4_yoco", "generate", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "Complete a prompt" in result.stdout
    assert "typer" in imported and "jax" not in imported


def test_the_flags_are_the_python_arguments_with_their_defaults():
    defaults = {name: p.default for name, p in inspect.signature(LLM).parameters.items()}
    assert EngineOptions("m").arguments() | {"progress": False} == defaults | {"model": "m"}
    assert [f.name for f in fields(SamplingOptions)] == [f.name for f in fields(SamplingParams)]
    assert SamplingOptions().params(as_json=False) == SamplingParams()


def test_sglangs_spellings_work(run, monkeypatch):
    fail_to_load(monkeypatch, RuntimeError)
    flags = ("--no-kv-sharing-fast-prefill", "--enable-page-major-kv-layout", "--page-size", 1)
    with pytest.raises(RuntimeError) as raised:
        run("generate", "a", "--model-path", "random:SmolLM2-135M", *flags)
    expected = EngineOptions("random:SmolLM2-135M", fast_prefill=False, page_size=1)
    assert raised.value.args[0].arguments() == expected.arguments()


def test_ctrl_c_ends_quietly(run, monkeypatch):
    fail_to_load(monkeypatch, KeyboardInterrupt)
    assert run("generate", "a") == (130, "", "")


def test_a_bug_keeps_its_traceback(run, monkeypatch):
    fail_to_load(monkeypatch, ValueError)
    with pytest.raises(ValueError):
        run("generate", "a")


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    result = python("-m", "gemma4_yoco", "plan", "--model", "random:tiny", stdout=writer)
    os.close(writer)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr and "BrokenPipe" not in result.stderr


FULL = "error: cannot write standard output: No space left on device"
needs_dev_full = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@needs_dev_full
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_full_disk_ends_the_process_with_one_line_and_status_1(unbuffered):
    with Path("/dev/full").open("w") as full:
        env = os.environ | {"PYTHONUNBUFFERED": unbuffered}
        result = python("-m", "gemma4_yoco", "--help", stdout=full, env=env)
    assert (result.returncode, result.stderr) == (1, f"{FULL}\n")


@needs_dev_full
@pytest.mark.parametrize(
    "command",
    [
        ("generate", "a", "--max-tokens", 2),
        ("generate", "a", "--max-tokens", 2, "--json"),
        ("chat", "--max-tokens", 2),
        ("plan",),
        ("plan", "--json"),
    ],
    ids=str,
)
def test_a_full_disk_under_standard_output_is_one_line(run, command):
    with Path("/dev/full").open("w") as full, redirect_stdout(full):
        result = run(*command, stdin="a\n")
    assert (result.status, result.err.splitlines()[-1]) == (1, FULL)


@needs_dev_full
def test_output_that_is_still_buffered_when_a_command_returns_is_checked():
    refused = pytest.raises(InputError, match="No space left")
    with Path("/dev/full").open("w") as full, redirect_stdout(full), refused, terminal():
        print("a table")


def test_reasoning_goes_to_standard_error_and_nothing_is_markup(capsys):
    printer = Printer()
    printer(0, Delta(reasoning="[/hm]"))
    printer(0, Delta(text="[bold]:smile:"))
    printer.finish()
    assert capsys.readouterr() == ("[bold]:smile:\n", "[/hm]\n")
