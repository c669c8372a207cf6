"""The server's life: bind, listen, and drain on a signal."""

import asyncio
import gc
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from gemma4_yoco.engine.async_engine import AsyncEngine
from gemma4_yoco.errors import SettingError
from gemma4_yoco.llm import LLM
from gemma4_yoco.server.app import create_app
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.roles import Role, engine_and_role
from gemma4_yoco.server.settings import Settings

_LAST_WORD_SECONDS = 2  # for aborted replies to be sent, once the drain's time is up
# llguidance recurses along a schema's references, and a stack overflow would end the process.
# A thread's stack takes memory only as far as it is used.
_STACK_BYTES = 256 * 2**20
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, or a close could race a request
_UNSENT_BYTES = 2**15  # of a reply, in the kernel
STALL_SECONDS = 60.0
_STALL_CHECKS = 30  # in that time
LISTENING = "Listening on "


class _Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """Drops a client that has read none of its waiting reply for `STALL_SECONDS`."""

    _check: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        """Keeps what is unsent in the transport's buffer, where its progress can be seen.

        The kernel would take megabytes, and ask for more only when a third of them had been read.
        """
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)
        with suppress(AttributeError, OSError):  # some systems and sandboxes lack the option
            own = transport.get_extra_info("socket")
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop_if_stalled()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._cancel_check()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._cancel_check()

    def _drop_if_stalled(self, unsent_before: float = math.inf, deadline: float = 0) -> None:
        unsent, now = self.transport.get_write_buffer_size(), self.loop.time()
        if unsent < unsent_before:
            deadline = now + STALL_SECONDS
        if now < deadline:
            wait = STALL_SECONDS / _STALL_CHECKS
            self._check = self.loop.call_later(wait, self._drop_if_stalled, unsent, deadline)
        else:
            self.transport.abort()

    def _cancel_check(self) -> None:
        if self._check:
            self._check.cancel()


class Server(uvicorn.Server):
    """On SIGTERM or SIGINT it stops accepting, and lets the requests that it has finish."""

    def __init__(self, engine: AsyncEngine, settings: Settings, role: Role | None = None) -> None:
        threading.stack_size(_STACK_BYTES)
        os.environ.setdefault("RUST_MIN_STACK", str(_STACK_BYTES))  # for llguidance's own threads
        app = create_app(engine, settings, role)
        self._engine, self._dispatcher = engine, app.state.dispatcher
        self._drain_seconds = settings.drain_seconds
        config = uvicorn.Config(
            app,
            log_config=None,  # its own would close the handlers that the process has
            log_level="warning",
            lifespan="off",
            # uvloop keeps the interpreter lock while it writes, and so keeps the engine waiting.
            loop="asyncio",
            http=_Connection,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(settings.drain_seconds) + _LAST_WORD_SECONDS,
        )
        super().__init__(config)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._engine.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        error = ApiError("the server is shutting down", status=503)
        asyncio.get_running_loop().call_later(self._drain_seconds, self._dispatcher.abort, error)
        await super().shutdown(sockets)


def bind(host: str, port: int) -> socket.socket:
    """Claims the address before the weights load. Connections are refused until `serve`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        with ExitStack() as unless_bound:
            bound = unless_bound.enter_context(socket.socket(family, kind, protocol))
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
            unless_bound.pop_all()
    except (OSError, UnicodeError) as error:
        raise SettingError(f"cannot listen on {host}:{port}: {error}") from None
    return bound


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(llm: LLM, bound: socket.socket, settings: Settings, say: Callable[[str], None]) -> None:
    """Returns once drained. If the engine fails, it raises that failure.

    While programs still compile in the background, it ends the process instead.
    """
    engine, role = engine_and_role(llm, settings)
    server = Server(engine, settings, role)
    say("Compiling and warming up")
    engine.warm_up(common_only=True)
    # Uvicorn handles the signal while it runs, and then raises it again for this handler.
    before = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    engine.start()
    try:
        bound.listen(server.config.backlog)
        say(f"{LISTENING}{url_of(bound)}")
        engine.compile_rest(then=_freeze_heap)
        server.run([bound])
    except KeyboardInterrupt:
        _exit_if_compiling(engine, 128 + signal.SIGINT)
        raise
    finally:
        engine.stop()
        signal.signal(signal.SIGTERM, before)
    _exit_if_compiling(engine, int(engine.failure is not None))
    if engine.failure is not None:
        raise engine.failure


def _freeze_heap() -> None:
    """Tracing leaves millions of objects, and each full collection would stop all to walk them."""
    gc.collect()
    gc.freeze()


def _exit_if_compiling(engine: AsyncEngine, status: int) -> None:
    """A compilation cannot be interrupted, and Python would wait for it before it exits."""
    if engine.compiling:
        sys.stderr.flush()
        os._exit(status)
