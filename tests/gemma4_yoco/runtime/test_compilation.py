import os
import subprocess
import sys

import jax
import pytest

from gemma4_yoco.runtime import compilation

RUN_TWO_PROGRAMS = """
import jax, gemma4_yoco.runtime.compilation
assert int(jax.jit(lambda x: x + 1)(1)) == int(jax.jit(lambda x: x * 2)(1))
"""


def test_a_truncated_entry_of_jaxs_cache_is_replaced(tmp_path):
    def complaints():
        cache = {
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        command = [sys.executable, "-c", RUN_TWO_PROGRAMS]
        result = subprocess.run(command, env=os.environ | cache, check=True, capture_output=True)
        return b"Error reading persistent compilation cache" in result.stderr

    assert not complaints()
    entries = list(tmp_path.glob("*-cache"))
    for entry, size in zip(entries, (0, 100), strict=True):
        os.truncate(entry, size)
    assert complaints()
    assert all(entry.stat().st_size > 100 for entry in entries)
    assert not complaints()


@pytest.mark.parametrize("named", [False, True])
def test_only_the_default_folder_is_cut_to_what_was_used_last(tmp_path, monkeypatch, named):
    folder = tmp_path / "gemma4-yoco" / "xla"
    (folder / "inner").mkdir(parents=True)
    for name, read, written in (("old", 2, 2), ("inner/read", 4, 1), ("written", 0, 3)):
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, (read, written))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compilation, "DISK_CACHE_BYTES", 250)
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(folder) if named else None)
    try:
        compilation.use_persistent_cache.__wrapped__()
    finally:
        jax.config.update("jax_compilation_cache_dir", before)
    left = {file.name for file in folder.rglob("*") if file.is_file()}
    assert left == {"read", "written"} | ({"old"} if named else set())


def test_compiler_options_are_given_to_the_outermost_jit_alone(monkeypatch):
    monkeypatch.setattr(compilation, "compiler_options", lambda: {"xla_no_such_option": True})
    double = compilation.jit(lambda x: 2 * x)
    assert jax.jit(double)(1) == 2
    assert jax.jit(lambda: double(1))() == 2  # no argument is traced
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_no_such_option"):
        double(1)
