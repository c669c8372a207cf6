"""`serve --data-parallel-size`: a process for each replica, and one for vllm-router."""

import ctypes
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from gemma4_yoco.cli.options import EngineOptions
from gemma4_yoco.cli.output import note, terminal
from gemma4_yoco.errors import InputError, SettingError
from gemma4_yoco.runtime.device import visible_gpus
from gemma4_yoco.server.run import LISTENING, bind, serve, url_of
from gemma4_yoco.server.settings import Settings

_LOOPBACK = "127.0.0.1"
_EXIT_SECONDS = 10  # after the drain, before a process is killed
_PR_SET_PDEATHSIG = 1


class ReplicaError(InputError):
    """A replica or the router has ended by itself."""


class _StoppedError(Exception):
    """SIGTERM has come."""


def run_replicas(
    engine: EngineOptions, settings: Settings, count: int, bound: socket.socket
) -> None:
    """Returns after SIGTERM. When one process ends, so do all."""
    if find_spec("vllm_router") is None:
        raise SettingError('--data-parallel-size needs vllm-router; install the extra "router"')
    shares = gpu_shares(count, engine.tensor_parallel)
    with suppress(_StoppedError), _Processes(settings.drain_seconds) as processes:
        urls = []
        for number, gpus in enumerate(shares):
            with bind(_LOOPBACK, 0) as own:
                urls.append(url_of(own))
                processes.start(f"replica {number}", _replica, engine, settings, gpus, own)
        note(f"Starting replicas at {', '.join(urls)}")
        for _ in urls:
            processes.await_ready()

        url, address = url_of(bound), bound.getsockname()[:2]
        with bind(_LOOPBACK, 0) as metrics:  # the router takes no socket, and always has metrics
            metrics_port = metrics.getsockname()[1]
        bound.close()
        processes.start("the router", _router, urls, address, metrics_port, settings)
        while not _accepts(address):
            processes.await_ready(timeout=0.05)
        note(f"{LISTENING}{url}")
        processes.await_ready()


def gpu_shares(count: int, each: int) -> list[str | None]:
    """Each replica's CUDA_VISIBLE_DEVICES, or None where there is no GPU to share out."""
    if not (gpus := visible_gpus()):
        return [None] * count
    if count * each > len(gpus):
        raise SettingError(f"{count} replicas need {count * each} GPUs, but there are {len(gpus)}")
    return [",".join(gpus[number * each : (number + 1) * each]) for number in range(count)]


class _Processes(ExitStack):
    """Children that stop together. Each may send None when it is ready, or an error's message."""

    def __init__(self, drain_seconds: float) -> None:
        super().__init__()
        self._drain_seconds = drain_seconds
        self._children: dict[Connection, BaseProcess] = {}
        self.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _raise_stopped))
        self.callback(self._stop)

    def start(self, name: str, function: Callable[..., None], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_child, name=name, args=(theirs, function, *args))
        with theirs:
            child.start()
        self._children[ours] = child

    def await_ready(self, timeout: float | None = None) -> None:
        """Waits until one more is ready. Raises if one has ended."""
        pipe: Any
        for pipe in wait(self._children, timeout)[:1]:
            child = self._children[pipe]
            try:
                if (problem := pipe.recv()) is not None:
                    raise ReplicaError(problem)
            except EOFError:
                child.join(_EXIT_SECONDS)
                raise ReplicaError(f"{child.name} ended with status {child.exitcode}") from None

    def _stop(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        deadline = time.monotonic() + self._drain_seconds + _EXIT_SECONDS
        try:
            for child in reversed(self._children.values()):  # the router first
                child.terminate()
            for child in self._children.values():
                child.join(max(deadline - time.monotonic(), 0))
        finally:  # a second Ctrl-C cuts the drain short
            for child in self._children.values():
                child.kill()
                child.join()


def _raise_stopped(*_: Any) -> None:
    raise _StoppedError


def _child(parent: Connection, function: Callable[..., None], *args: Any) -> None:
    os.setsid()  # Ctrl-C is for the parent alone
    if sys.platform == "linux":  # so that it ends even if the parent is killed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    try:
        function(parent, *args)
    except InputError as error:
        parent.send(str(error))


def _replica(
    parent: Connection,
    engine: EngineOptions,
    settings: Settings,
    gpus: str | None,
    bound: socket.socket,
) -> None:
    if gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    with terminal():
        llm = engine.load()
        serve(llm, bound, settings, lambda s: parent.send(None) if LISTENING in s else None)


def _router(
    parent: Connection,
    urls: list[str],
    address: tuple[str, int],
    metrics_port: int,
    settings: Settings,
) -> None:
    from vllm_router.router import Router, policy_from_str

    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # where it writes its log
    host, port = address
    Router(
        worker_urls=urls,
        policy=policy_from_str("cache_aware"),
        host=f"[{host}]" if ":" in host else host,
        port=port,
        prometheus_host=_LOOPBACK,
        prometheus_port=metrics_port,
        log_level="warn",
        worker_startup_check_interval=1,
        max_payload_size=settings.max_body_bytes,
        # With no origins it would admit every web page.
        cors_allowed_origins=_origins(settings.allowed_origins),
        # Its routes for adding workers would otherwise be open. It asks a replica about a key.
        api_key_validation_urls=[f"{urls[0]}/version"] if settings.api_key else [],
    ).start()


def _origins(allowed: tuple[str, ...]) -> list[str]:
    return [] if "*" in allowed else list(allowed) or ["none"]


def _accepts(address: tuple[str, int]) -> bool:
    with suppress(OSError), socket.create_connection(address, timeout=1):
        return True
    return False
