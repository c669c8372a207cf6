"""Safetensors → Orbax → load."""

import json
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

from gemma4_yoco import LLM, load
from gemma4_yoco.checkpoint import open_checkpoint, stream
from gemma4_yoco.checkpoint.convert import convert
from gemma4_yoco.checkpoint.converted import MANIFEST
from gemma4_yoco.checkpoint.weights import Weights
from gemma4_yoco.cli import main
from gemma4_yoco.errors import CheckpointError, SettingError
from tests.gemma4_yoco.goldens import (
    GOLDENS,
    assert_close,
    assert_same_weights,
    rewritten,
    unpack_experts,
)

LLAMA = GOLDENS / "llama3"
FORMAT_1, FORMAT_2 = GOLDENS / "converted-format-1", GOLDENS / "converted-format-2"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "copy", ignore=lambda *_: ["golden.json"])


def unpacked_in_float32(config, tensors):
    config, tensors = unpack_experts(config, tensors)
    return config, {name: tensor.astype(np.float32) / 3 for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("name", "change", "quantization"),
    [
        ("gemma4-e2b-like", None, None),
        ("gpt-oss", None, None),
        ("gpt-oss", unpacked_in_float32, "fp8"),
        ("qwen3.5", None, "fp8"),
    ],
)
def test_a_converted_checkpoint_loads_bit_for_bit(tmp_path, name, change, quantization):
    source = rewritten(tmp_path / "source", name, change) if change else GOLDENS / name
    convert(open_checkpoint(source, quantization=quantization), tmp_path / "out")
    ours, original = load(tmp_path / "out"), load(source, quantization=quantization)
    assert_same_weights(ours, original)
    assert ours.generation == original.generation


def test_a_conversion_is_its_source_until_its_config_is_edited(tmp_path):
    def fingerprint(folder):
        return open_checkpoint(folder).fingerprinter()()

    convert(open_checkpoint(LLAMA), tmp_path)
    config = json.loads((file := tmp_path / "config.json").read_text())
    file.write_text(json.dumps(config, indent=2, sort_keys=True))
    assert fingerprint(tmp_path) == fingerprint(LLAMA)
    file.write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert fingerprint(tmp_path) != fingerprint(LLAMA)


def test_it_streams_into_what_orbax_restores_as_the_sources_tensors(tmp_path, monkeypatch):
    sizes, rows = [], Weights.rows
    monkeypatch.setattr(stream, "_BLOCK_ELEMENTS", 2000)
    monkeypatch.setattr(Weights, "rows", lambda *a: sizes.append((x := rows(*a)).size) or x)
    convert(open_checkpoint(LLAMA), tmp_path)
    assert max(sizes) == 2000

    restored = ocp.PyTreeCheckpointer().restore(tmp_path / "weights")
    source = load_file(LLAMA / "model.safetensors")
    assert {name: (x.dtype, x.tobytes()) for name, x in restored.items()} == {
        name.removeprefix("model."): (x.dtype, x.tobytes()) for name, x in source.items()
    }


def test_format_1_opens_and_scores_as_transformers_does():
    """Never rewrite this folder: it stands for those that users have."""
    expected = json.loads((FORMAT_1 / "golden.json").read_text())
    assert_close(LLM(FORMAT_1, dtype="float32").score([expected["prompt"]])[0], expected["scores"])


def test_format_2_opens_with_the_weights_that_it_was_converted_from():
    """Never rewrite this folder either."""
    assert_same_weights(load(FORMAT_2), load(FORMAT_1))


def test_a_conversion_holds_no_path_of_the_machine_that_made_it(tmp_path):
    convert(open_checkpoint(LLAMA), tmp_path)
    for folder in (tmp_path, FORMAT_1, FORMAT_2):
        assert (folder / "weights" / "commit_success.txt").read_bytes() == b""
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        for path in (tmp_path.parent, GOLDENS):
            assert str(path).encode() not in file.read_bytes(), file


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    ("name", "zeros"), [("embed_tokens.weight", 2**13), ("layers.0.mlp.down_proj.weight", 64)]
)
def test_zeros_in_a_chunk_are_refused_by_the_tensors_name(
    tmp_path, monkeypatch, name, zeros, devices
):
    """Devices split the first tensor by row and the second by column."""
    monkeypatch.setattr("gemma4_yoco.checkpoint.convert._CHUNK_BYTES", 2**14)
    convert(open_checkpoint(LLAMA), tmp_path)
    chunk = max((tmp_path / "weights" / name).glob("*.0"))
    assert chunk.stat().st_size > zeros
    with chunk.open("r+b") as file:
        file.write(bytes(zeros))
    with pytest.raises(CheckpointError, match=rf"\A.*{name} is truncated or damaged.*\Z"):
        load(tmp_path, tensor_parallel=devices)
    with pytest.raises(CheckpointError, match=name):
        convert(open_checkpoint(tmp_path), tmp_path / "again")


def test_orbax_restores_fp8_onto_devices():
    place = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    names = json.loads((FORMAT_2 / MANIFEST).read_text())["tensors"]
    how = dict.fromkeys(names, ocp.ArrayRestoreArgs(sharding=place))
    new, old = (
        ocp.PyTreeCheckpointer().restore(folder / "weights", restore_args=how)
        for folder in (FORMAT_2, FORMAT_1)
    )
    for name in names:
        assert new[name].dtype == old[name].dtype
        assert np.asarray(new[name]).tobytes() == np.asarray(old[name]).tobytes()


def test_the_command_brings_the_tokenizer_and_replaces_only_its_own_when_asked(tmp_path, capsys):
    source, out = shutil.copytree(LLAMA, tmp_path / "source"), tmp_path / "new" / "out"
    shutil.copytree(GOLDENS / "harness" / "tokenizer", source, dirs_exist_ok=True)

    def run(target, *flags):
        status = main(["convert", "--model", str(source), "--output", str(target), *flags])
        return status, capsys.readouterr().err

    assert run(out)[0] == 0
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    status, message = run(out, "--quantization", "fp8")
    assert (status, open_checkpoint(out).config.quantization) == (1, None)
    assert "--overwrite" in message
    assert run(out, "--quantization", "fp8", "--overwrite")[0] == 0
    assert open_checkpoint(out).config.quantization == "fp8"
    assert list(out.parent.iterdir()) == [out]

    assert "no converted checkpoint" in run(source, "--overwrite")[1]
    assert "cannot write" in run(source / "config.json" / "out")[1]
    assert (source / "model.safetensors").exists()


def test_overwriting_never_costs_the_source_or_a_file_of_the_users(copy):
    (link := copy.with_name("link")).symlink_to(copy)
    with pytest.raises(SettingError, match="holds the model"):
        convert(open_checkpoint(link, quantization="fp8"), copy, overwrite=True)
    (copy / "notes.txt").touch()
    with pytest.raises(SettingError, match=r"also holds 'notes\.txt'"):
        convert(open_checkpoint(LLAMA), link, overwrite=True)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (".", "current folder"),
        ("../volume", "mount point"),
        ("../loop", "loop"),
        ("~no one/x", "home"),
        ("../caf\udce9", "utf-8"),
    ],
)
def test_a_target_that_cannot_be_replaced_is_refused_at_once(tmp_path, monkeypatch, target, cause):
    (tmp_path / "loop").symlink_to("loop")
    for name in ("empty", "volume"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(Path, "is_mount", lambda path: path.name == "volume")
    monkeypatch.chdir(tmp_path / "empty")
    monkeypatch.setattr(Weights, "rows", lambda *_: pytest.fail("read before checking"))
    with pytest.raises(SettingError, match=cause):
        convert(open_checkpoint(LLAMA), Path(target))


def test_an_interruption_between_the_renames_keeps_the_earlier_conversion(copy, monkeypatch):
    def rename(path, to, rename=Path.rename):
        if path.name == "new":
            raise KeyboardInterrupt
        return rename(path, to)

    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        convert(open_checkpoint(FORMAT_1), copy, overwrite=True)
    assert list(copy.parent.iterdir()) == [copy]


KILLED = """
import itertools, os, signal, sys
from pathlib import Path
from gemma4_yoco.checkpoint import convert, open_checkpoint, weights

rows, calls = weights.Weights.rows, itertools.count()
weights.Weights.rows = lambda *a: rows(*a) if next(calls) < 12 else os.kill(os.getpid(), 9)
convert.convert(open_checkpoint(sys.argv[1]), Path(sys.argv[2]))
"""


def test_a_conversion_that_is_killed_leaves_nothing_that_loads(tmp_path):
    command = [sys.executable, "-c", KILLED, LLAMA, tmp_path / "out"]
    assert subprocess.run(command, cwd=GOLDENS.parents[1]).returncode == -signal.SIGKILL
    assert len(list(tmp_path.rglob("zarr.json"))) > 10
    for folder in [tmp_path / "out", *filter(lambda path: path.is_dir(), tmp_path.rglob("*"))]:
        with pytest.raises(CheckpointError):
            open_checkpoint(folder)


def test_a_conversion_that_runs_out_of_room_keeps_the_earlier_one(copy):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(SettingError, match=r"\Acannot write .*File too large.*\Z"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, limits[1]))
            convert(open_checkpoint(LLAMA), copy, overwrite=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(copy.parent.iterdir()) == [copy]
    assert_same_weights(load(copy), load(FORMAT_1))


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        (MANIFEST, b'{"format": 3}', "format = 3 is newer"),
        (MANIFEST, b'{"format": 1, "fingerprint": "x"}', "is missing"),
        ("weights/norm.weight/.zarray", None, r"norm\.weight is missing"),
        ("weights/norm.weight/0", None, r"norm\.weight is truncated"),
        ("weights/norm.weight/0", b"short", r"norm\.weight is truncated"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(copy, file, content, cause):
    (copy / file).write_bytes(content) if content else (copy / file).unlink()
    with pytest.raises(CheckpointError, match=rf"\A.*{cause}.*\Z"):
        load(copy)
