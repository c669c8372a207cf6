"""The choice of a backend on a Hopper GPU, where Mosaic may fail to import."""

import re
import sys
from functools import cache
from pathlib import Path

import jax.numpy as jnp
import pytest

import pallas_kernels
from kv_layout import Group
from pallas_kernels import Backend, BackendError, backend, choose_backend
from pallas_kernels.norm.api import add_norm
from pallas_kernels.norm.types import Residual

POOLS = [Group("kv", layers=1, kv_heads=1, head_dim=256)], jnp.bfloat16


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setattr(backend, "_device_obstacle", lambda: None)
    for name in ("_import_obstacle", "_announce"):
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
