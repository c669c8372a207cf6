"""The choice of a backend by the card, where Mosaic may fail to import or be wrong."""

import re
import sys
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels
from gemma4_yoco.cli import main
from kv_layout import Group, StateGroup
from pallas_kernels import Backend, BackendError, backend, choose_backend, self_check
from pallas_kernels.attention.sm80 import ring
from pallas_kernels.card import H100, Card
from pallas_kernels.norm.api import add_norm
from pallas_kernels.norm.types import Residual

POOLS = [Group("kv", layers=1, kv_heads=1, head_dim=256)], jnp.bfloat16


RTX_4090 = Card("NVIDIA GeForce RTX 4090", (8, 9), 128, 99 * 1024)


@pytest.fixture(autouse=True)
def first_use(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(backend, "present_card", lambda: H100)
    for name in ("_import_fault", "_announce"):
        monkeypatch.setattr(backend, name, cache(getattr(backend, name).__wrapped__))


@pytest.fixture
def broken_mosaic(monkeypatch):
    for name in [
        name for name in sys.modules if re.search(r"^pallas_kernels.*(sm\d0|mosaic)", name)
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "jax.experimental.mosaic.gpu", None)


def test_choosing_mosaic_imports_the_kernels_of_every_operation():
    assert choose_backend("auto", *POOLS) is choose_backend("mosaic", *POOLS) is Backend.MOSAIC
    operations = {api.parent.name for api in Path(pallas_kernels.__path__[0]).glob("*/api.py")}
    modules = backend.KERNELS[Backend.MOSAIC]
    assert operations == modules.keys()
    assert all(f"pallas_kernels.{name}.{modules[name]}" in sys.modules for name in operations)


def test_auto_takes_xla_and_warns_once_if_mosaic_does_not_import(broken_mosaic, caplog):
    assert {choose_backend("auto", *POOLS) for _ in range(2)} == {Backend.XLA}
    [record] = caplog.records
    assert record.levelname == "WARNING" and "jax.experimental.mosaic.gpu" in record.message


def test_mosaic_by_name_raises_if_it_does_not_import(broken_mosaic):
    with pytest.raises(BackendError, match="the mosaic kernels do not import on JAX"):
        choose_backend("mosaic", *POOLS)
    with pytest.raises(BackendError, match="the mosaic kernels do not import on JAX"):
        add_norm(Residual(jnp.ones((1, 128))), None, 0.1, backend=Backend.MOSAIC)


@pytest.mark.parametrize(
    ("capability", "name", "fp8_page_size", "expected"),
    [
        *(((major, 0), "auto", None, "mosaic-sm80") for major in (8, 10, 12)),
        ((8, 6), "mosaic", None, "mosaic-sm80"),
        ((9, 0), "mosaic-sm80", None, "mosaic-sm80"),
        ((9, 0), "auto", 16, "mosaic"),
        ((9, 0), "auto", 4, "mosaic-sm80"),
        ((7, 5), "auto", None, "xla"),
    ],
)
def test_the_kernels_follow_the_card(capability, name, fp8_page_size, expected, monkeypatch):
    monkeypatch.setattr(backend, "present_card", lambda: H100._replace(capability=capability))
    assert choose_backend(name, *POOLS, fp8_page_size) == expected


@pytest.fixture
def untested_card(monkeypatch):
    """A CPU stands in for it, and XLA for its kernels, but for a norm that is given."""

    def add_norm(x, weight, eps, backend):
        calls.append(backend)
        hidden, normed = plain["add_norm"](x, weight, eps, backend=Backend.XLA)
        return hidden, planted["norm"](normed) if backend.is_mosaic else normed

    def on_xla(function):
        return lambda *args, **options: function(*args, **options | {"backend": Backend.XLA})

    names = "add_norm", "experts", "matmul", "gated_matmul", "paged_attention", "rotate_and_write"
    names += "route", "add_bias"
    plain, calls = {name: getattr(self_check, name) for name in names}, []
    for name, function in plain.items():
        monkeypatch.setattr(self_check, name, add_norm if name == "add_norm" else on_xla(function))
    monkeypatch.setattr(backend, "present_card", lambda: RTX_4090)
    return (planted := {"calls": calls, "norm": lambda x: x})


def test_an_untested_card_is_checked_once(untested_card):
    assert choose_backend("auto", *POOLS) is Backend.MOSAIC_SM80
    assert untested_card["calls"] == [Backend.MOSAIC_SM80, Backend.XLA]
    self_check._kept.cache_clear()  # as in a new process
    assert choose_backend("auto", *POOLS) is Backend.MOSAIC_SM80
    assert len(untested_card["calls"]) == 2


def test_a_variant_of_a_tested_card_is_checked(untested_card, monkeypatch):
    monkeypatch.setattr(backend, "present_card", lambda: H100._replace(name="NVIDIA H200 NVL"))
    assert choose_backend("auto", *POOLS) is Backend.MOSAIC
    assert Backend.MOSAIC in untested_card["calls"]


@pytest.mark.parametrize("damaged", [b"", b"\xff\xfe\x80", b"\0" * 9, b"7"])
def test_a_damaged_result_is_checked_again(untested_card, damaged, monkeypatch):
    monkeypatch.setattr(self_check, "_compare", lambda *_: "wrong")
    (path := self_check._results_path(Backend.MOSAIC_SM80)).parent.mkdir(parents=True)
    path.write_bytes(damaged)
    with pytest.raises(BackendError, match="wrong"):
        choose_backend("mosaic", *POOLS)


def test_a_process_remembers_what_it_cannot_keep_on_disk(untested_card, tmp_path, caplog):
    (tmp_path / "gemma4-yoco").touch()
    assert {choose_backend("auto", *POOLS) for _ in range(2)} == {Backend.MOSAIC_SM80}
    assert len(untested_card["calls"]) == 2 and caplog.text.count("is not kept") == 1


@pytest.mark.parametrize(
    "message", ["RESOURCE_EXHAUSTED: Failed to allocate", "CUDA_ERROR_OUT_OF_MEMORY"]
)
def test_a_full_card_is_not_held_against_the_kernels(untested_card, message):
    def run_out(x):
        raise RuntimeError(message)

    untested_card["norm"] = run_out
    with pytest.raises(RuntimeError, match=message):
        choose_backend("auto", *POOLS)
    untested_card["norm"] = lambda x: x
    assert choose_backend("auto", *POOLS) is Backend.MOSAIC_SM80


def test_doctor_shows_and_forgets_another_models_failure(untested_card, monkeypatch, capsys):
    narrow = [Group("kv", 1, 1, 128)], jnp.bfloat16
    monkeypatch.setattr(
        self_check,
        "_compare",
        lambda case, *_: "wrong" * ("128" in repr(getattr(case, "args", ""))),
    )
    assert choose_backend("auto", *narrow) is Backend.XLA
    monkeypatch.setattr(self_check, "_compare", lambda *_: "")
    main(["doctor"])
    assert re.search("failed earlier +attention at head size 128: wrong", capsys.readouterr().out)
    self_check._kept.cache_clear()
    assert choose_backend("auto", *narrow) is Backend.MOSAIC_SM80


def refuse(x):
    raise RuntimeError("ptxas fatal\nand much more")


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda x: x.at[1, 7].add(9), "away from the XLA"), (refuse, "ptxas fatal[)]")],
    ids=["wrong", "no compile"],
)
def test_kernels_that_fail_their_check_are_not_used(untested_card, fault, message, caplog):
    untested_card["norm"] = fault
    assert choose_backend("auto", *POOLS) is Backend.XLA
    [record] = [record for record in caplog.records if record.levelname == "WARNING"]
    assert re.search(f"RTX 4090 .norm: .*{message}", record.message)
    with pytest.raises(BackendError, match=message):
        choose_backend("mosaic", *POOLS)


def test_doctor_checks_again_and_fails_on_a_wrong_kernel(untested_card, capsys):
    untested_card["norm"] = lambda x: x * jnp.nan
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "mosaic-sm80" in report and "norm: FAILED" in report and "matmuls: ok" in report
    untested_card["norm"] = lambda x: x
    assert main(["doctor"]) == 0
    assert choose_backend("auto", *POOLS) is Backend.MOSAIC_SM80


@pytest.mark.gpu
@pytest.mark.parametrize("name", [Backend.MOSAIC, Backend.MOSAIC_SM80])
def test_the_kernels_pass_their_check_on_the_gpu(name):
    groups = [Group("kv", 1, 1, 64), StateGroup("state", 1, 4, 1024, 4, 128, 128)]
    assert not any(self_check.failures(name, groups, fp8=True).values())


@pytest.mark.gpu
def test_doctor_catches_a_planted_wrong_kernel_on_the_gpu(monkeypatch, capsys):
    assert main(["doctor", "--attention=mosaic-sm80"]) == 0
    healthy = capsys.readouterr().out
    right = ring.Keys.row
    monkeypatch.setattr(ring.Keys, "row", lambda keys, position, kind: right(keys, position, 0))
    jax.clear_caches()
    status = main(["doctor", "--attention=mosaic-sm80"])
    jax.clear_caches()
    print(healthy, report := capsys.readouterr().out)
    assert status == 1 and "head size 256: FAILED" in report and "matmuls: ok" in report
