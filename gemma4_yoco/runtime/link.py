"""Arrays from one process's device to another's, over `jax.experimental.transfer`.

They go through pinned host memory, in chunks, over several TCP connections at once.
"""

import ipaddress
import secrets
import time
from datetime import datetime, timedelta
from typing import Any

import jax

# Both ends must have the same. One connection is limited by one core's copying.
STREAMS = 8
CHUNK_BYTES = 2 * 2**20

_POLL_SECONDS = 2e-4


class Link:
    """This process's end. `host` is the IP address at which the other end reaches it."""

    def __init__(self, device: Any, host: str) -> None:
        from jax.experimental import transfer  # which JAX has on Linux only

        address = _address(host, 0)
        self._server = transfer.start_transfer_server(
            device.client,
            address,
            [address] * STREAMS,
            max_num_parallel_copies=2 * STREAMS,
            transfer_size=CHUNK_BYTES,
        )
        self.port = int(self._server.address().rpartition(":")[2])
        self._connection: tuple[str, Any] | None = None

    def offer(self, arrays: Any, seconds: float) -> int:
        """Keeps a pytree for one pull within so many seconds, under the number that it returns."""
        self._server.await_pull(number := secrets.randbits(64), arrays, _after(seconds))
        return number

    def pull[T](self, host: str, port: int, number: int, shapes: T, seconds: float) -> T:
        """Returns at once. Until `wait` has returned, a program that reads the arrays may stall
        the device for good."""
        address, known = _address(host, port), self._connection
        if known is None or known[0] != address:
            known = self._connection = address, self._server.connect(address)
        return known[1].pull(number, shapes, _after(seconds))

    def disconnect(self) -> None:
        """A connection that has failed stays so. The next pull opens another."""
        self._connection = None


def wait(arrays: Any, deadline: float) -> None:
    """Raises if pulled arrays have failed, or are not there by `deadline` on the monotonic clock.

    JAX's own timeout is kept by the other end, which may be the one that has stopped.
    """
    for array in jax.tree.leaves(arrays):
        while not array.is_ready():
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")
            time.sleep(_POLL_SECONDS)
        array.block_until_ready()


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ipaddress.ip_address(host).version == 6 else f"{host}:{port}"


def _after(seconds: float) -> datetime:
    return datetime.now() + timedelta(seconds=seconds)
