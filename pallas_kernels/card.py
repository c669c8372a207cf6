"""The GPU that kernels are chosen and sized for."""

from typing import NamedTuple

import jax


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    sms: int
    shared_memory: int  # the most that one thread block may have, in bytes

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= (8, 0)


H100 = Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 227 * 1024)


def present_card() -> Card | None:
    """The default device, if it is an NVIDIA GPU."""
    device = jax.local_devices()[0]
    major, dot, minor = getattr(device, "compute_capability", "").partition(".")
    if not dot:  # AMD's look like "gfx942"
        return None
    sizes = device.core_count, device.shared_memory_per_block_optin
    return Card(device.device_kind, (int(major), int(minor)), *sizes)


def current_card() -> Card:
    """The card that kernels are sized for. Without one, they are lowered or interpreted as for an
    H100."""
    return present_card() or H100
