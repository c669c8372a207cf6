"""Arrays from one process's device to another's, over `jax.experimental.transfer`.

They go through pinned host memory, in chunks, over several TCP connections at once.
"""

import errno
import ipaddress
import logging
import secrets
import socket
import time
from datetime import datetime, timedelta
from typing import Any

import jax

from gemma4_yoco.errors import SettingError
from gemma4_yoco.runtime.device import format_bytes

logger = logging.getLogger("gemma4_yoco")

# Both ends must have the same. One connection is limited by one core's copying.
STREAMS = 8
CHUNK_BYTES = 2 * 2**20

_POLL_SECONDS = 2e-4
_SO_ZEROCOPY, _MSG_ZEROCOPY = 60, 0x4000000
_SENDERS = 4  # processes that may share one user's limit on locked memory
_LEAST_LOCKED_BYTES = 2**20
_UNLOCK = "raise it with `ulimit -l unlimited`, or Docker's --ulimit memlock=-1"


class Link:
    """This process's end. `host` is the IP address at which the other end reaches it."""

    def __init__(self, device: Any, host: str, window: int | None = None) -> None:
        """An end that sends takes `send_window()`."""
        from jax.experimental import transfer  # which JAX has on Linux only

        # JAX has two chunks on their way for each copy from the device.
        address, copies = _address(host, 0), 2 * STREAMS if window is None else 4
        self._server = transfer.start_transfer_server(
            device.client,
            address,
            [address] * STREAMS,
            max_num_parallel_copies=copies,
            transfer_size=min(window // (2 * copies), CHUNK_BYTES) if window else CHUNK_BYTES,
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


def send_window() -> int | None:
    """The most bytes to have on their way, if Linux limits them.

    JAX sends without copying, so those bytes count as the user's locked memory. One too many
    breaks the connection.
    """
    import resource

    _, limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    if not 0 <= limit < _SENDERS * 4 * STREAMS * CHUNK_BYTES or _may_send(limit + 1):
        return None
    problem = f"the limit on locked memory is {format_bytes(limit)}"
    if limit < _LEAST_LOCKED_BYTES:
        raise SettingError(f"{problem}, which is too low to send pages; {_UNLOCK}")
    logger.warning(f"{problem}, which slows the sending of pages; {_UNLOCK}")
    return 1 << (limit // _SENDERS).bit_length() - 1


def _may_send(size: int) -> bool:
    """Tries it on loopback, since a privileged process is not held to the limit."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        try:
            client.setsockopt(socket.SOL_SOCKET, _SO_ZEROCOPY, 1)
            client.send(bytes(size), _MSG_ZEROCOPY | socket.MSG_DONTWAIT)
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise SettingError(f"sending pages needs Linux's MSG_ZEROCOPY: {error}") from None
            return False
    return True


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
