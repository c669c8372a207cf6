"""What the engines of the two roles share."""

from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from gemma4_yoco.engine.async_engine import AsyncEngine
from gemma4_yoco.engine.core import Engine
from gemma4_yoco.engine.inputs import InputProcessor
from gemma4_yoco.engine.roles.blocks import Blocks


class Worker(AsyncEngine):
    """An engine whose pages other threads move, by calls that it runs between steps."""

    IDLE_SECONDS = 0.1

    def __init__(self, engine: Engine, inputs: InputProcessor, name: str, timeout: float) -> None:
        """`timeout` is the most seconds for one round of pages to go from worker to worker."""
        super().__init__(engine, inputs, name)
        assert engine.scheduler.prefixes is not None
        self.timeout, self.blocks = timeout, Blocks(engine.runner, engine.geometry)
        self._scheduler, self._prefixes = engine.scheduler, engine.scheduler.prefixes
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._counts: defaultdict[str, float] = defaultdict(float)

    def _call[T](self, function: Callable[[], T]) -> Future[T]:
        """Runs a function on the engine's thread, after those that came before it."""
        future: Future[T] = Future()
        with self._changed:
            if self._stopping:
                future.cancel()
            else:
                self._calls.append((function, future))
                self._changed.notify()
        return future

    def _has_news(self) -> bool:
        return super()._has_news() or bool(self._calls)

    def _poll(self) -> None:
        super()._poll()
        while self._calls:
            function, future = self._calls[0]
            future.set_result(function())
            self._calls.popleft()

    def _fail_all(self, error: BaseException) -> None:
        super()._fail_all(error)
        while self._calls:
            self._calls.popleft()[1].cancel()

    def _make_transfers(self) -> None:
        """Makes the copies that the prefix cache has planned, which a step would make first."""
        self._engine.runner.transfer(self._prefixes.drain())
