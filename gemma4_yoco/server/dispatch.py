"""Between the event loop and the engine: the limit on the queue, tokens in, cancellation out."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import numpy as np

from gemma4_yoco.engine.async_engine import AsyncEngine, Request, Token
from gemma4_yoco.engine.inputs import Prompt
from gemma4_yoco.server.choice import Choice, Piece
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.metrics import Metrics

type Event = tuple[int, Token] | BaseException

# A write costs far more than a token. So after each round of writes the loop rests, and meanwhile
# clients' tokens gather to share their next one.
_REST_SECONDS = 8e-4  # for each request of the round
_LONGEST_REST_SECONDS = 0.05


class Dispatcher:
    """All but `post` is for the event loop's thread."""

    def __init__(self, engine: AsyncEngine, metrics: Metrics, max_sequences: int) -> None:
        self.engine, self.metrics = engine, metrics
        self._max_sequences, self._held = max_sequences, 0
        self._tickets: set[Ticket] = set()
        self._uploads: set[asyncio.Timeout] = set()
        self._aborted: ApiError | None = None
        self._urgent: deque[tuple[Ticket, Event]] = deque()
        self._due: set[Ticket] = set()  # those with tokens for the next round
        self._urgent_is_coming = self._round_is_coming = False
        self._preparers = ThreadPoolExecutor(thread_name_prefix="prepare")
        metrics.held.set_function(lambda: self._held)

    @property
    def load(self) -> int:
        """The sequences that it holds, running or waiting."""
        return self._held

    def check_health(self) -> None:
        if self.engine.failure is not None:
            raise ApiError("the engine has failed; the server's log has the cause", status=503)
        if self._aborted:
            raise self._aborted

    @asynccontextmanager
    async def receiving(self) -> AsyncIterator[None]:
        """Lets `abort` reach a request whose body is still arriving, and so has no ticket."""
        try:
            async with asyncio.timeout(None) as deadline:
                self._uploads.add(deadline)
                try:
                    yield
                finally:
                    self._uploads.remove(deadline)
        except TimeoutError as error:
            raise self._aborted or error from None

    @contextmanager
    def admit(self) -> Iterator["Ticket"]:
        """Holds a place from before a request is parsed until its work ends, however it ends."""
        self.check_health()
        self._loop = asyncio.get_running_loop()
        ticket = Ticket(self)
        self._tickets.add(ticket)
        try:
            yield ticket
        finally:
            self._tickets.remove(ticket)
            ticket.close()

    async def prepare(self, choice: Choice) -> None:
        """Loads and compiles for media and scored prompts, on threads that others never need."""
        if choice.media or choice.prompt_logprobs:
            work = partial(self.engine.prepare, _prompt_of(choice), choice.params)
            await self._loop.run_in_executor(self._preparers, work)

    def hold(self, places: int) -> None:
        """Takes places in the queue, or gives them back."""
        if self._held + places > self._max_sequences:
            message = f"the queue is full: it holds {self._max_sequences} sequences; try again soon"
            raise ApiError(message, status=429, code="queue_full")
        self._held += places

    def abort(self, error: ApiError) -> None:
        self._aborted = error
        for deadline in self._uploads:
            deadline.reschedule(0)
        for ticket in self._tickets:
            ticket.fail(error)

    def post(self, ticket: "Ticket", event: Event, *, urgent: bool = True) -> None:
        """Only `urgent` events wake a loop that rests. That is a system call, so they share one."""
        ticket.inbox.append(event)
        if urgent:
            self._urgent.append((ticket, event))
            if not self._urgent_is_coming:
                self._urgent_is_coming = True
                self._call_soon(self._deliver_urgent)
        else:
            self._due.add(ticket)
            if not self._round_is_coming:
                self._round_is_coming = True
                self._call_soon(self._deliver_round)

    def _call_soon(self, function: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed, and nobody waits for this
            self._loop.call_soon_threadsafe(function)

    def _deliver_urgent(self) -> None:
        self._urgent_is_coming = False
        while self._urgent:
            ticket, event = self._urgent.popleft()
            ticket.notice(event)

    def _deliver_round(self) -> None:
        self._round_is_coming = False
        if count := len(self._due):
            self._round_is_coming = True
            for _ in range(count):
                self._due.pop().arrived.set()
            rest = min(count * _REST_SECONDS, _LONGEST_REST_SECONDS)
            self._loop.call_later(rest, self._deliver_round)


def _prompt_of(choice: Choice) -> Prompt:
    return Prompt(np.array(choice.prompt), choice.cache_salt, choice.lora, media=choice.media)


class Ticket:
    """One request's sequences in the engine."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        dispatcher.hold(1)
        self._dispatcher, self._places = dispatcher, 1
        self._arrival = time.perf_counter()
        self.inbox: deque[Event] = deque()  # the engine's thread appends to it
        self.arrived = asyncio.Event()
        self._begun: set[int] = set()  # the choices that the engine has given a token
        self._choices: Sequence[Choice] = ()
        self._live: dict[int, Request] = {}

    def submit(self, choices: Sequence[Choice]) -> None:
        dispatcher = self._dispatcher
        dispatcher.hold(len(choices) - self._places)
        self._choices, self._places = choices, len(choices)
        for index, choice in enumerate(choices):
            request = Request(
                _prompt_of(choice),
                choice.params,
                partial(self._post_token, index),
                on_error=partial(dispatcher.post, self),
                constraint=choice.constraint,
                client=self if len(choices) > 1 else None,
                transfer=choice.transfer,
            )
            dispatcher.engine.submit(request)
            self._live[index] = request

    def _post_token(self, index: int, token: Token) -> bool:
        urgent = token.finish_reason is not None or index not in self._begun
        self._begun.add(index)
        self._dispatcher.post(self, (index, token), urgent=urgent)
        return False

    def notice(self, event: Event) -> None:
        """A finished sequence gives up its place at once, even if its client is not reading."""
        self.arrived.set()
        if self._places and isinstance(event, tuple) and event[1].finish_reason:
            self._dispatcher.hold(-1)
            self._places -= 1

    async def pieces(
        self, before_waiting: Callable[[], Awaitable[None]] | None = None
    ) -> AsyncIterator[tuple[int, Piece]]:
        """Each choice's pieces as they come. Text is made here, not on the engine's thread."""
        metrics, began = self._dispatcher.metrics, {}
        while self._live:
            while not self.inbox:
                self.arrived.clear()
                if before_waiting:
                    await before_waiting()
                await self.arrived.wait()
            if isinstance(event := self.inbox.popleft(), BaseException):
                if self._dispatcher.engine.failure is not None:  # which is in the log already
                    self._dispatcher.check_health()
                raise event
            index, token = event
            if (request := self._live.get(index)) is None:  # a stop string has ended it
                continue
            choice, now = self._choices[index], time.perf_counter()
            if index not in began:
                began[index] = now
                metrics.first_token.observe(now - self._arrival)
                choice.cached_tokens = request.cached_tokens
                choice.prompt_tokens = request.prompt_tokens
            piece = choice.push(token)
            if piece.finish_reason:
                self._dispatcher.engine.cancel(self._live.pop(index))
                if choice.generated > 1:
                    metrics.per_token.observe((now - began[index]) / (choice.generated - 1))
            yield index, piece
        metrics.latency.observe(time.perf_counter() - self._arrival)

    def fail(self, error: BaseException) -> None:
        """Frees the pages at once, and has `pieces` raise `error` ahead of any unread tokens."""
        for request in self._live.values():
            self._dispatcher.engine.cancel(request)
        self.inbox.clear()
        self.inbox.appendleft(error)
        self.arrived.set()

    def close(self) -> None:
        while self._live:
            self._dispatcher.engine.cancel(self._live.popitem()[1])
        self._dispatcher.hold(-self._places)
        self._places = 0
