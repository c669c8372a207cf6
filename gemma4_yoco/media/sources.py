"""From a URL or a path to a file's bytes, as far as the user has allowed it."""

import base64
import http.client
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, quote, unquote, unquote_to_bytes, urljoin, urlsplit

from gemma4_yoco import __version__
from gemma4_yoco.errors import PromptError

MAX_BYTES = 64 * 2**20  # of one file
MAX_REDIRECTS = 5
FETCH_SECONDS = 10.0  # for all of one URL, redirects included

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*)://|(data|file):", re.IGNORECASE)
_REDIRECTS = (301, 302, 303, 307, 308)
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


@dataclass(frozen=True)
class Sources:
    hosts: frozenset[str] = frozenset()  # to fetch from, in lower case
    folder: Path | None = None  # resolved. Files are read only under it
    any_file: bool = True  # if there is no such folder. A server's clients are never trusted so

    def read(self, source: Any) -> Any:
        """The bytes behind a URL or a path. Anything else is returned as it is."""
        if isinstance(source, os.PathLike):
            source = self._read_file(Path(source))
        elif isinstance(source, str):
            source = self._read_url(source)
        if not isinstance(source, bytes | bytearray | memoryview):
            return source
        if len(source) > MAX_BYTES:
            raise PromptError(f"is over the limit of {MAX_BYTES:,} bytes")
        return bytes(source)

    def _read_url(self, url: str) -> bytes:
        found = _SCHEME.match(url)
        match (found[1] or found[2]).lower() if found else None:
            case "data":
                head, _, payload = url.partition(",")
                is_base64 = head.lower().endswith(";base64")
                return from_base64(unquote(payload)) if is_base64 else unquote_to_bytes(payload)
            case "http" | "https":
                return self._fetch(url)
            case "file":
                return self._read_file(Path(unquote(re.sub(r"^.{5}(//(localhost)?)?", "", url))))
            case None:
                return self._read_file(Path(os.path.expanduser(url) if self.any_file else url))  # noqa: PTH111
        raise PromptError("must be a data, http, https or file URL")

    def _read_file(self, path: Path) -> bytes:
        if self.folder is None and not self.any_file:
            raise PromptError(
                "is no data or http URL, and files are read only under allowed_local_media_path"
            )
        try:
            real = ((self.folder or Path()) / path).resolve()  # links and ".." lead nowhere else
            if self.folder and not real.is_relative_to(self.folder):
                raise PromptError("is outside allowed_local_media_path")
            if not real.is_file():  # a pipe or a device might never end
                raise PromptError(f"is no file: {str(path)[:200]!r}")
            with real.open("rb") as file:
                return file.read(MAX_BYTES + 1)
        except PromptError:
            raise
        except (OSError, ValueError, RuntimeError) as error:  # also a NUL, or a loop of links
            raise PromptError(f"cannot be read: {getattr(error, 'strerror', error)}") from error

    def _fetch(self, url: str) -> bytes:
        deadline = time.monotonic() + FETCH_SECONDS
        for hop in range(MAX_REDIRECTS + 1):
            with _fetching(deadline), _get(self._allowed(url, hop), deadline) as response:
                if response.status in _REDIRECTS and (target := response.getheader("location")):
                    url = urljoin(url, target)
                else:
                    return _body(response)
        raise PromptError(f"is redirected more than {MAX_REDIRECTS} times")

    def _allowed(self, url: str, hop: int) -> SplitResult:
        parts, verb = urlsplit(url), "is redirected to" if hop else "is on"
        if parts.scheme not in _CONNECTIONS:
            raise PromptError(f"{verb} a URL that is not http or https")
        if parts.hostname not in self.hosts:
            host = (parts.hostname or "")[:200]
            raise PromptError(f"{verb} {host!r}, which is not in allowed_media_domains")
        return parts


def from_base64(text: str) -> bytes:
    """Takes line breaks, missing padding and the URL-safe alphabet too."""
    letters = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError:
        raise PromptError("is not valid base64") from None


@contextmanager
def _get(url: SplitResult, deadline: float) -> Iterator[http.client.HTTPResponse]:
    """Connects to the very host that was checked. A timer ends a reply that only trickles."""
    kind, seconds = _CONNECTIONS[url.scheme], max(deadline - time.monotonic(), 1e-3)
    target = quote((url.path or "/") + (url.query and f"?{url.query}"), safe="%/?&=+:,;@!$'()*[]")
    with closing(kind(url.hostname or "", url.port or kind.default_port, timeout=seconds)) as link:
        link.connect()
        timer = threading.Timer(deadline - time.monotonic(), _cut, [link.sock])
        timer.start()
        try:
            link.request("GET", target, headers={"User-Agent": f"gemma4-yoco/{__version__}"})
            with link.getresponse() as response:
                yield response
        finally:
            timer.cancel()


def _cut(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _body(response: http.client.HTTPResponse) -> bytes:
    if response.status != 200:
        raise PromptError(f"cannot be fetched: its host answered {response.status}")
    if (response.length or 0) > MAX_BYTES:
        raise PromptError(f"is over the limit of {MAX_BYTES:,} bytes")
    return response.read(None if response.length else MAX_BYTES + 1)


@contextmanager
def _fetching(deadline: float) -> Iterator[None]:
    """Past the deadline, whatever came back or went wrong is the timer's doing."""
    try:
        yield
    except PromptError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise PromptError(f"cannot be fetched: {str(error)[:200]}") from error
    finally:
        if time.monotonic() >= deadline:
            raise PromptError(f"was not fetched within {FETCH_SECONDS:g} seconds")
