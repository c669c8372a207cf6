"""Take a request from its body to its last byte, as one JSON object or as server-sent events."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from gemma4_yoco.server.body import parse_object, read_body
from gemma4_yoco.server.choice import Piece
from gemma4_yoco.server.dispatch import Dispatcher, Ticket
from gemma4_yoco.server.errors import ApiError, as_api_error
from gemma4_yoco.server.exchange import Exchange
from gemma4_yoco.server.job import Json

_logger = logging.getLogger(__name__)

_WRITE_BYTES = 2**14  # of a backlog at a time, so that a slow client's is not all held as JSON


async def reply(
    request: Request,
    prepare: Callable[[Json], Exchange],
    dispatcher: Dispatcher,
    max_body_bytes: int,
) -> Response:
    try:
        with ExitStack() as open_until_done:
            open_until_done.enter_context(dispatcher.metrics.counting())
            async with dispatcher.receiving():
                body = await read_body(request, max_body_bytes)
            ticket = open_until_done.enter_context(dispatcher.admit())
            # Templates, tokenizers and grammars take long enough to stall other clients' streams.
            exchange = await asyncio.to_thread(lambda: prepare(parse_object(body)))
            await dispatcher.prepare(exchange.job.choices[0])
            ticket.submit(exchange.job.choices)
            open_until_done.enter_context(_watching(request, ticket))
            if exchange.streamed:
                return _EventStream(exchange, ticket, open_until_done.pop_all())
            pieces: list[list[Piece]] = [[] for _ in exchange.job.choices]
            async for index, piece in ticket.pieces():
                pieces[index].append(piece)
            return await asyncio.to_thread(lambda: JSONResponse(exchange.whole(pieces)))
    except Exception as error:
        return error_response(request, error)


async def reply_without_engine(
    request: Request, answer: Callable[[Json], Json], dispatcher: Dispatcher, max_body_bytes: int
) -> Response:
    """It still takes a place in the queue, which bounds the work that waits for a thread."""
    try:
        async with dispatcher.receiving():
            body = await read_body(request, max_body_bytes)
        with dispatcher.admit():
            return await asyncio.to_thread(lambda: JSONResponse(answer(parse_object(body))))
    except Exception as error:
        return error_response(request, error)


def error_response(request: Request, error: Exception) -> Response:
    """In the form of the API that the request was meant for."""
    refusal, path = _reported(error), request.scope["path"]
    anthropic = path.startswith("/v1/messages") or "anthropic-version" in request.headers
    body = refusal.anthropic_body if anthropic else refusal.body
    return JSONResponse(body, refusal.status, refusal.headers)


def _reported(error: Exception) -> ApiError:
    if (refusal := as_api_error(error)).status == 500:
        _logger.error("a request failed", exc_info=error)
    return refusal


@contextmanager
def _watching(request: Request, ticket: Ticket) -> Iterator[None]:
    """Notices a client that leaves while nothing is being sent to it."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        ticket.fail(ClientDisconnect())

    task = asyncio.create_task(watch())
    try:
        yield
    finally:
        task.cancel()


class _EventStream(Response):
    """Starlette's own stream never starts, and so never cleans up, if the client has just left."""

    def __init__(self, exchange: Exchange, ticket: Ticket, resources: ExitStack) -> None:
        self._exchange, self._ticket, self._resources = exchange, ticket, resources
        self.status_code, self.media_type, self.background = 200, "text/event-stream", None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A write costs far more than an event, so the tokens that have arrived share one."""
        exchange, unsent = self._exchange, bytearray()

        async def write(more: bool = True) -> None:
            if (body := bytes(unsent)) or not more:
                unsent.clear()
                await send({"type": "http.response.body", "body": body, "more_body": more})

        try:
            with self._resources:
                await send(
                    {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                )
                async for index, piece in self._ticket.pieces(before_waiting=write):
                    choice = exchange.job.choices[index]
                    if choice.generated <= 1 and choice.prompt_logprobs:  # which may be huge
                        unsent += await asyncio.to_thread(exchange.events, index, piece)
                    else:
                        unsent += exchange.events(index, piece)
                    if len(unsent) >= _WRITE_BYTES:
                        await write()
                unsent += exchange.last_events()
        except Exception as error:
            unsent += exchange.error_events(_reported(error))
        await write(more=False)
