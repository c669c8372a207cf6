"""Programs that come back from disk without being traced."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from gemma4_yoco import LLM
from gemma4_yoco.engine import programs
from gemma4_yoco.runtime import executable_cache
from tests.gemma4_yoco.goldens import GOLDENS

SETTINGS = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 1, "prefix_cache": False}
SCORE_WITHOUT_TRACING = f"""
import json, sys, jax
from gemma4_yoco import LLM
from gemma4_yoco.engine import programs
from gemma4_yoco.runtime import executable_cache
jax.config.update("jax_compilation_cache_dir", sys.argv[2])
executable_cache._lowers_quickly = lambda: False
if sys.argv[3] == "warm":
    programs._jitted = None
print(json.dumps(LLM(sys.argv[1], **{SETTINGS}).score([1, 2, 3])))
"""


@pytest.fixture
def traced(tmp_path, monkeypatch):
    """A list that grows with each program that is traced, with a cache in `tmp_path`."""
    names, jitted = [], programs._jitted
    monkeypatch.setattr(
        executable_cache.ExecutableCache,
        "beside_jax_cache",
        lambda _, owner: executable_cache.ExecutableCache(tmp_path, owner),
    )
    monkeypatch.setattr(
        programs, "_jitted", lambda f, *a: names.append(f.function.__name__) or jitted(f, *a)
    )
    # A CPU's program that JAX has read from its own cache loses its code when it is saved again.
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    jax.clear_caches()  # an earlier test may have left such a program in memory
    yield names
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()


def score(model=GOLDENS / "llama", **changes):
    return LLM(model, **SETTINGS | changes).score([1, 2, 3])


def test_a_damaged_program_is_compiled_again_and_the_others_are_not(traced, tmp_path):
    expected, count = score(), len(traced)
    assert score() == expected and len(traced) == count
    file = min(tmp_path.iterdir())
    file.write_bytes(file.read_bytes()[:-1])
    assert score() == expected and len(traced) == count + 1


def test_a_program_that_is_whole_but_does_not_load_is_compiled_again(traced, monkeypatch, caplog):
    expected, count = score(), len(traced)
    monkeypatch.setattr(executable_cache.serialize_executable, "deserialize_and_load", None)
    assert score() == expected and len(traced) == 2 * count
    assert "does not load" in caplog.text


def test_a_write_that_fails_midway_leaves_the_old_file_and_no_other(tmp_path, monkeypatch, caplog):
    path, compiled = tmp_path / "program", jax.jit(lambda: 1).lower().compile()
    executable_cache.put(path, compiled, {})
    before, write = path.read_bytes(), Path.write_bytes

    def fill_the_disk(file, data):
        write(file, data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    executable_cache.put(path, compiled, {})
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before
    assert "No space left" in caplog.text


def test_another_config_or_source_gets_its_own_programs(traced, tmp_path, monkeypatch):
    first = score()
    other = shutil.copytree(GOLDENS / "llama", tmp_path / "model")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 1.0}))
    assert score(other) != first

    traced.clear()
    monkeypatch.setattr(executable_cache, "_SOURCE", "a later release")
    assert score() == first and "self_decoder" in traced


def test_a_second_process_finds_every_program(tmp_path):
    def run(state):
        command = [sys.executable, "-c", SCORE_WITHOUT_TRACING, GOLDENS / "llama", tmp_path, state]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    assert run("cold") == run("warm")
