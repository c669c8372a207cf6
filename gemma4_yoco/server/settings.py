"""The server's own settings. This imports nothing heavy, so the command can show the defaults."""

import re
from dataclasses import dataclass, field

from gemma4_yoco.errors import SettingError

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*A-Z]+")  # as a browser writes it
_PEER = re.compile(r"((?P<name>[\w.-]+)|\[(?P<ipv6>[0-9a-fA-F:.]+)\])(:(?P<port>[0-9]{1,5}))?")
_DAY = 24 * 3600


@dataclass(frozen=True, kw_only=True)
class Settings:
    served_model_name: str | None = None
    other_model_names: tuple[str, ...] = ()  # which requests may use too
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 1024  # sequences, running or waiting
    max_body_bytes: int = 8 * 2**20
    drain_seconds: float = 30
    allowed_origins: tuple[str, ...] = ()  # of web pages that may call the server
    kv_peers: tuple[str, ...] = ()  # that a decode worker may pull from; with none, loopback
    kv_hold_seconds: float = 60
    kv_timeout_seconds: float = 10

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and all("!" <= letter <= "~" for letter in key)):
            raise SettingError("the API key must be printable ASCII, not empty and without spaces")
        if self.max_queue < 1 or self.max_body_bytes < 1:
            raise SettingError("the limits on the queue and on a body must be at least 1")
        if not 0 <= self.drain_seconds < float("inf"):
            raise SettingError(f"the drain must last 0 seconds or more, not {self.drain_seconds}")
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                raise SettingError(f"{origin!r} is not * or an origin such as http://host:3000")
        if not all(0 < x <= _DAY for x in (self.kv_hold_seconds, self.kv_timeout_seconds)):
            raise SettingError("the times for a KV transfer must be above 0 and at most a day")
        for peer in self.kv_peers:
            split_peer(peer)


def split_peer(peer: str) -> tuple[str, int | None]:
    """A host, and its port if it names one."""
    if not (found := _PEER.fullmatch(peer)) or int(found["port"] or 1) not in range(1, 2**16):
        raise SettingError(f"{peer!r} is not a host such as 10.0.0.2, prefill-0:8000 or [::1]")
    return found["name"] or found["ipv6"], int(found["port"] or 0) or None
