"""`./run` in a copy of the checkout, with stand-ins for `nvidia-smi` and the venv's Python."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
NO_DRIVER = "echo 'NVIDIA-SMI has failed'; exit 9"


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def two_gpus(driver):
    query = "--query-gpu=driver_version --format=csv,noheader"
    return f'[ "$*" = "{query}" ] && echo {driver} && echo {driver}'


@pytest.fixture
def run(tmp_path):
    """Runs `echo ran`. Each call of pip shows on stderr."""
    for name in ("run", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    script(tmp_path / ".venv/bin/python", 'echo "$*"')
    script(tmp_path / ".venv/bin/pip", "")

    def run(nvidia_smi, **env):
        script(tmp_path / "bin/nvidia-smi", nvidia_smi)
        env["PATH"] = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
        command = [tmp_path / "run", "echo", "ran"]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return run


def installed(result):
    assert result.stdout == "ran\n", result.stderr
    return re.findall(r"install -e .*\[(.*)\]", result.stderr)


@pytest.mark.parametrize(
    ("driver", "extra", "requirement"),
    [
        ("590.44.01", "cuda", "jax[cuda13]=="),
        ("580.65.06", "cuda", "jax[cuda13]=="),
        ("575.57.08", "cuda12", "jax[cuda12]=="),
        ("525.60.13", "cuda12", "jax[cuda12]=="),
    ],
)
def test_the_driver_decides_which_cuda_is_installed(run, driver, extra, requirement):
    assert installed(run(two_gpus(driver))) == [f"dev,{extra}"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"][extra][0].startswith(requirement)


def test_a_machine_with_no_driver_gets_no_cuda(run):
    assert installed(run(NO_DRIVER)) == ["dev"]


def test_an_old_driver_is_refused_with_two_remedies_and_the_cpu_one_works(run):
    refused = run(two_gpus("520.61.05"))
    [message] = refused.stderr.splitlines()
    assert refused.returncode == 1 and not refused.stdout
    assert all(part in message for part in ("520.61.05", "525 or newer", "JAX_PLATFORMS=cpu"))
    assert installed(run(two_gpus("520.61.05"), JAX_PLATFORMS="cpu")) == ["dev"]


def test_only_a_driver_for_another_cuda_installs_again_and_it_removes_the_old_plugin(run):
    assert installed(run(two_gpus("550.54.14"))) == ["dev,cuda12"]
    assert installed(run(two_gpus("570.86.10"))) == []
    upgraded = run(two_gpus("580.65.06"))
    assert installed(upgraded) == ["dev,cuda"]
    assert re.search("uninstall .* jax-cuda12-plugin jax-cuda12-pjrt", upgraded.stderr)
