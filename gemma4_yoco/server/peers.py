"""A decode worker's side of its talk with prefill workers, whose routes are in `roles.py`."""

import ipaddress
import json
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any

from gemma4_yoco.engine.roles.blocks import Block, Payload
from gemma4_yoco.errors import TransferError
from gemma4_yoco.runtime.link import Link
from gemma4_yoco.server.job import Json
from gemma4_yoco.server.settings import split_peer

OFFER_PATH, RELEASE_PATH = "/kv_transfer/offer", "/kv_transfer/release"
_MAX_REPLY_BYTES = 4096


class Links:
    """A process's links, each made on its first use and kept, since it pins host memory."""

    def __init__(self, device: Any, window: int | None = None) -> None:
        self._device, self._window, self._lock = device, window, threading.Lock()
        self._links: dict[tuple[str, object], Link] = {}

    def at(self, host: str, peer: object = None) -> Link:
        """A peer that stalls blocks a link's threads, so each that is named gets its own."""
        with self._lock:
            if (host, peer) not in self._links:
                self._links[host, peer] = Link(self._device, host, self._window)
            return self._links[host, peer]


def is_allowed(peers: tuple[str, ...], host: str, port: int) -> bool:
    """Whether an IP address is one of the peers' or, with none, a loopback address."""
    if not peers:
        return ipaddress.ip_address(host).is_loopback
    names = (name for name, own in map(split_peer, peers) if own in (None, port))
    return any(ipaddress.ip_address(host) in addresses_of(name) for name in names)


def addresses_of(name: str) -> set[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    """It asks each time, because a restarted worker may have a new address under its name."""
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return set()
    return {ipaddress.ip_address(each[4][0]) for each in found}


class Peer:
    """The prefill worker that holds one transfer's pages."""

    def __init__(self, host: str, port: int, transfer: str, links: Links, timeout: float) -> None:
        self._host, self._port, self._transfer = host, port, transfer
        self._links, self._timeout = links, timeout
        self._link: Link | None = None

    def __str__(self) -> str:
        return f"{self._host} port {self._port}"

    def fetch(self, blocks: list[Block], shapes: list[Payload]) -> list[Payload]:
        listed = [{"group": name, "keys": [key.hex() for key in keys]} for name, keys in blocks]
        with self._connected() as connection:
            own_host = connection.sock.getsockname()[0]
            offer = self._post(connection, OFFER_PATH, {"blocks": listed})
        self._link = self._links.at(own_host, (self._host, self._port))
        port, number = int(offer["port"]), int(offer["number"])
        return self._link.pull(self._host, port, number, shapes, self._timeout)

    def close(self, failed: bool) -> None:
        if failed and self._link:
            self._link.disconnect()
        # If this is lost, the pages are freed when their time has passed.
        with suppress(OSError, HTTPException, ValueError), self._connected() as connection:
            self._post(connection, RELEASE_PATH, {})

    @contextmanager
    def _connected(self) -> Iterator[HTTPConnection]:
        with closing(HTTPConnection(self._host, self._port, timeout=self._timeout)) as connection:
            connection.connect()
            yield connection

    def _post(self, connection: HTTPConnection, path: str, fields: Json) -> Json:
        body = json.dumps({"transfer_id": self._transfer} | fields).encode()
        connection.request("POST", path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        reply = response.read(_MAX_REPLY_BYTES)
        if response.status != 200:
            raise TransferError(f"HTTP {response.status}: {reply[:200]!r}")
        return json.loads(reply)
