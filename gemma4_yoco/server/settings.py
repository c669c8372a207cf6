"""The server's own settings. This imports nothing heavy, so the command can show the defaults."""

import re
from dataclasses import dataclass, field

from gemma4_yoco.errors import SettingError

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*A-Z]+")  # as a browser writes it


@dataclass(frozen=True, kw_only=True)
class Settings:
    served_model_name: str | None = None
    other_model_names: tuple[str, ...] = ()  # which requests may use too
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 1024  # sequences, running or waiting
    max_body_bytes: int = 8 * 2**20
    drain_seconds: float = 30
    allowed_origins: tuple[str, ...] = ()  # of web pages that may call the server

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
