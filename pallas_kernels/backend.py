"""Which implementation runs. One that is asked for by name runs or raises; it is never swapped."""

import logging
from collections.abc import Iterable
from enum import StrEnum
from functools import cache
from importlib import import_module
from types import ModuleType

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from kv_layout import AnyGroup, StateGroup
from pallas_kernels.card import Card, present_card

logger = logging.getLogger("pallas_kernels")

_TESTED_CARDS = ("NVIDIA H100 80GB HBM3", "NVIDIA H200")  # where `pytest -m gpu` has passed

MOSAIC_HEAD_DIMS = (64, 128, 256, 512)
MOSAIC_STATE_DIMS = (64, 128)
MOSAIC_FP8_PAGE = 8  # tokens: one swizzle tile


class BackendError(ValueError):
    """A backend is unknown, or cannot run this shape or on this device."""


class Backend(StrEnum):
    MOSAIC = "mosaic"  # Pallas kernels for Hopper GPUs
    MOSAIC_SM80 = "mosaic-sm80"  # Pallas kernels for any NVIDIA GPU since Ampere
    XLA = "xla"  # any device
    REFERENCE = "reference"  # plain float32 maths, with quadratic memory

    @property
    def is_mosaic(self) -> bool:
        return self in KERNELS


# The module in each operation's folder that a Mosaic backend takes. Each says which shapes it
# `suits`, and the operation's `api` gives the others to XLA.
KERNELS = {
    Backend.MOSAIC: {
        "attention": "sm90",
        "kv_write": "sm90",
        "rope": "mosaic",
        "norm": "mosaic",
        "router": "mosaic",
        "matmul": "sm90",
        "grouped_matmul": "sm90",
        "gated_delta": "sm90",
    },
    Backend.MOSAIC_SM80: {
        "attention": "sm80",
        "kv_write": "sm80",
        "rope": "mosaic",
        "norm": "mosaic",
        "router": "mosaic",
        "matmul": "sm80",
        "grouped_matmul": "sm80",
        "gated_delta": "xla",
    },
}


def implementation(operation: str, backend: Backend) -> ModuleType:
    """An operation's module for a backend, imported on first use.

    Mosaic's interface changes with JAX's releases, and a failure there must not stop the others.
    """
    module = KERNELS[backend][operation] if backend in KERNELS else backend.value
    try:
        return import_module(f"pallas_kernels.{operation}.{module}")
    except Exception as error:
        raise BackendError(
            f"the {backend} kernels do not import on JAX {jax.__version__}: {error!r}"
        ) from error


def choose_backend(
    name: str, groups: Iterable[AnyGroup], dtype: DTypeLike, fp8_page_size: int | None = None
) -> Backend:
    """The backend for these pools on the default device. `"auto"` logs its choice, once.

    `"mosaic"` is the first set of Mosaic kernels that suits the card. Give `fp8_page_size` if the
    pools are FP8.
    """
    groups = list(groups)
    backend, obstacle = candidate(name, groups, dtype, fp8_page_size)
    level = logging.INFO
    if backend.is_mosaic:
        fault = _import_fault(backend) or _check_fault(backend, groups, fp8_page_size is not None)
        if fault and name != "auto":
            raise BackendError(fault)
        if fault:
            backend, obstacle, level = Backend.XLA, fault, logging.WARNING
    if name == "auto":
        _announce(backend, obstacle, level)
    return backend


def candidate(
    name: str, groups: Iterable[AnyGroup], dtype: DTypeLike, fp8_page_size: int | None = None
) -> tuple[Backend, str | None]:
    """The backend that suits the card and the pools, untried, and why `auto` takes XLA if so."""
    if name not in ("auto", *Backend):
        raise BackendError(f"the backend must be one of auto, {', '.join(Backend)}, not {name!r}")
    if name in (Backend.XLA, Backend.REFERENCE):
        return Backend(name), None
    card = present_card()
    if obstacle := _card_obstacle(card) or _shape_obstacle(groups, dtype):
        if name != "auto":
            raise BackendError(obstacle)
        return Backend.XLA, obstacle
    hopper = card is not None and card.capability == (9, 0) and not fp8_obstacle(fp8_page_size)
    return Backend.MOSAIC if hopper and name != Backend.MOSAIC_SM80 else Backend.MOSAIC_SM80, None


def resolve(backend: Backend | str, group: AnyGroup, dtype: DTypeLike) -> Backend:
    """As `choose_backend`, but a `Backend` is taken to suit the device.

    So a program can be lowered for CUDA, or interpreted, on a machine that has no GPU.
    """
    if not isinstance(backend, Backend):
        return choose_backend(backend, [group], dtype)
    if backend.is_mosaic and (obstacle := _shape_obstacle([group], dtype)):
        raise BackendError(obstacle)
    return backend


def fp8_obstacle(page_size: int | None) -> str | None:
    if page_size is None or page_size >= MOSAIC_FP8_PAGE:
        return None
    return f"the mosaic kernels need FP8 pages of {MOSAIC_FP8_PAGE} tokens or more, not {page_size}"


def _card_obstacle(card: Card | None) -> str | None:
    if card is not None and card.has_bfloat16:
        return None
    name = card.name if card else jax.local_devices()[0].device_kind
    return f"the mosaic kernels need an Ampere, Ada, Blackwell or Hopper GPU, not {name}"


def _shape_obstacle(groups: Iterable[AnyGroup], dtype: DTypeLike) -> str | None:
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"the mosaic kernels need bfloat16, not {jnp.dtype(dtype)}"
    for group in groups:
        if isinstance(group, StateGroup):
            if not {group.key_dim, group.value_dim} <= set(MOSAIC_STATE_DIMS):
                return (
                    f"the mosaic kernels need a recurrent state with sides in {MOSAIC_STATE_DIMS}, "
                    f"not {group.key_dim} by {group.value_dim}"
                )
        elif group.head_dim not in MOSAIC_HEAD_DIMS:
            return (
                f"the mosaic kernels need a head size in {MOSAIC_HEAD_DIMS}, not {group.head_dim}"
            )
    return None


@cache
def _import_fault(backend: Backend) -> str | None:
    try:
        for operation in KERNELS[backend]:
            implementation(operation, backend)
    except BackendError as error:
        return f"{error}; the cuda and cuda12 extras install the JAX that they were tested on"
    return None


def _check_fault(backend: Backend, groups: list[AnyGroup], fp8: bool) -> str | None:
    from pallas_kernels import self_check  # it imports the operations, which import this module

    if (card := present_card()) is None or card.name in _TESTED_CARDS:
        return None
    for case, failure in self_check.failures(backend, groups, fp8).items():
        if failure:
            return (
                f"the {backend} kernels failed their check on {card.name} ({case}: {failure}); "
                "`gemma4-yoco doctor` checks again, and prints a report to send us"
            )
    return None


@cache
def _announce(backend: Backend, obstacle: str | None, level: int) -> None:
    logger.log(level, "attention backend: %s%s", backend, f" ({obstacle})" if obstacle else "")
