"""`doctor`: versions, the card, the kernels chosen for it, and whether they compute rightly."""

import platform
import time
from importlib.metadata import distributions
from typing import Annotated

import typer

from gemma4_yoco import __version__

_PACKAGES = ("jax", "flax", "tokenizers", "nvidia-cuda-nvcc", "nvidia-cublas")  # how names start


def doctor(
    attention: Annotated[
        str, typer.Option(help="The kernels to check: auto, mosaic or mosaic-sm80.")
    ] = "auto",
) -> None:
    """Print versions and the card, and check the kernels on it. Paste this into a bug report."""
    import jax
    import jax.numpy as jnp

    from gemma4_yoco.runtime import device
    from kv_layout import Group
    from pallas_kernels import Backend, self_check
    from pallas_kernels.backend import KERNELS, candidate
    from pallas_kernels.card import present_card

    _row("gemma4-yoco", __version__)
    _row("python", f"{platform.python_version()} on {platform.platform()}")
    installed = {d.name.lower().replace("_", "-"): d.version for d in distributions() if d.name}
    for name in sorted(name for name in installed if name.startswith(_PACKAGES)):
        _row(name, installed[name])

    device.start(None)
    first = jax.local_devices()[0]
    _row("devices", f"{jax.local_device_count()} x {first.device_kind}")
    if card := present_card():
        capability = ".".join(map(str, card.capability))
        _row("card", f"compute capability {capability}, {card.sms} SMs")
        _row("shared memory", f"{card.shared_memory // 1024} KiB a block")
        _row("runtime", " ".join(first.client.platform_version.split()))
    _row("memory", f"{device.format_bytes(device.Device.present().free_bytes)} for JAX")

    groups = [Group("sliding", 1, 2, 256), Group("global", 1, 2, 512)]  # Gemma 4's
    backend, obstacle = candidate(attention, groups, jnp.bfloat16)
    _row("kernels", f"{backend} ({obstacle})" if obstacle else backend)
    if not backend.is_mosaic:
        return
    for operation, module in KERNELS[backend].items():
        _row(f"  {operation}", module)
    for case, failure in self_check.forget(backend).items():
        if failure:
            _row("failed earlier", f"{case}: {failure}")
    start, results = time.perf_counter(), dict[str, str]()
    for fp8 in (False, True):
        results |= self_check.failures(backend, groups, fp8)
    _row("check", f"against the {Backend.XLA} backend, in {time.perf_counter() - start:.0f} s")
    for case, failure in results.items():
        print(f"  {case}: {f'FAILED: {failure}' if failure else 'ok'}")
    if any(results.values()):
        raise typer.Exit(1)


def _row(label: str, text: str) -> None:
    print(f"{label:<20} {text}", flush=True)
