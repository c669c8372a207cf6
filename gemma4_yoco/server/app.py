"""The routes."""

import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from gemma4_yoco import __version__
from gemma4_yoco.engine.async_engine import AsyncEngine
from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.server.chat import ChatJob
from gemma4_yoco.server.completions import CompletionJob
from gemma4_yoco.server.dispatch import Dispatcher
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.exchange import Exchange
from gemma4_yoco.server.job import Json, Served
from gemma4_yoco.server.messages.reply import MessagesExchange
from gemma4_yoco.server.messages.request import CountTokensRequest, MessagesRequest
from gemma4_yoco.server.metrics import Metrics
from gemma4_yoco.server.protocol import ChatRequest, CompletionRequest
from gemma4_yoco.server.reply import error_response, reply, reply_without_engine
from gemma4_yoco.server.responses.reply import ResponsesExchange
from gemma4_yoco.server.responses.request import ResponsesRequest
from gemma4_yoco.server.roles import Role
from gemma4_yoco.server.settings import Settings
from gemma4_yoco.server.tokenization import (
    DetokenizeRequest,
    TokenizeRequest,
    count_tokens,
    detokenize,
    tokenize,
)
from gemma4_yoco.server.vocabulary import TokenTable

_SCHEMAS = "#/components/schemas/{model}"

# Each route's body, and what takes its fields.
_GENERATING: dict[str, tuple[type[BaseModel], Callable[[Served, Json], Exchange]]] = {
    "/v1/completions": (CompletionRequest, lambda *given: Exchange(CompletionJob(*given))),
    "/v1/chat/completions": (ChatRequest, lambda *given: Exchange(ChatJob(*given))),
    "/v1/responses": (ResponsesRequest, ResponsesExchange),
    "/v1/messages": (MessagesRequest, MessagesExchange),
}
_TOKENIZING: dict[str, tuple[type[BaseModel], Callable[[Served, Json], Json]]] = {
    "/v1/messages/count_tokens": (CountTokensRequest, count_tokens),
    "/tokenize": (TokenizeRequest, tokenize),
    "/detokenize": (DetokenizeRequest, detokenize),
}


def create_app(engine: AsyncEngine, settings: Settings, role: Role | None = None) -> FastAPI:
    served, metrics = _served(engine, settings), Metrics(engine)
    dispatcher = Dispatcher(engine, metrics, settings.max_queue)
    card = {"object": "model", "created": int(time.time()), "owned_by": "local"}
    card |= {"max_model_len": served.max_model_len, "vocab_size": served.vocab_size}
    cards = {name: card | {"id": name} for name in (served.name, *served.other_names)}
    cards |= {name: card | {"id": name, "parent": served.name} for name in served.loras}

    async def check_key(request: Request) -> None:
        if settings.api_key and not _has_key(request, settings.api_key):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    app = FastAPI(title="gemma4-yoco", version=__version__, docs_url=None, redoc_url=None)
    keyed = APIRouter(dependencies=[Depends(check_key)])

    def post(path: str, body: type, send: Callable[..., Awaitable[Response]], take: Any) -> None:
        @keyed.post(path, name=body.__name__, openapi_extra=_takes(body))
        async def route(request: Request) -> Response:
            prepare = partial(take, served)
            if role and path in _GENERATING:
                prepare = partial(role.prepare, request, prepare)
            return await send(request, prepare, dispatcher, settings.max_body_bytes)

    for path, (body, prepare) in _GENERATING.items():
        post(path, body, reply, prepare)
    for path, (body, answer) in _TOKENIZING.items():
        post(path, body, reply_without_engine, answer)

    @keyed.get("/version")
    async def version() -> Json:
        return {"version": __version__}

    @keyed.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": list(cards.values())}

    @keyed.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        served.check_name(name)
        return cards[name]

    @keyed.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Json:
        dispatcher.check_health()
        return {"status": "ok"}

    @app.get("/get_load")
    async def load() -> Json:
        """For vllm-router, which sends no key."""
        return {"load": dispatcher.load}

    app.include_router(keyed)
    if role:
        app.include_router(role.routes)
    app.add_exception_handler(ApiError, error_response)
    app.add_exception_handler(HTTPException, _no_such_route)
    if origins := settings.allowed_origins:
        app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"])
    _describe_bodies(app, [served.name, *served.loras])
    app.state.dispatcher = dispatcher
    return app


def _has_key(request: Request, key: str) -> bool:
    """OpenAI's clients send it as a bearer token, and Anthropic's as x-api-key."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    offered = (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    return any(secrets.compare_digest(each.strip().encode(), key.encode()) for each in offered)


def _no_such_route(request: Request, error: Any) -> Response:
    """Says that the route is at fault, since clients take a bare 404 for an unknown model."""
    path, routes = request.scope["path"], request.app.openapi()["paths"]
    message = f"this server has no route {request.method} {path}"
    if meant := next((each for each in (f"/v1{path}", path[3:]) if each in routes), None):
        message += f", but has {meant}: check the client's base URL"
    refusal = ApiError(message, status=error.status_code, code="route_not_found")
    refusal.headers = dict(error.headers or {})
    return error_response(request, refusal)


def _served(engine: AsyncEngine, settings: Settings) -> Served:
    if (tokenizer := engine.tokenizer) is None:
        raise CheckpointError("serving needs a tokenizer.json, and this checkpoint has none")
    return Served(
        settings.served_model_name or engine.name,
        tokenizer,
        TokenTable(tokenizer, engine.vocab_size, engine.defaults.stop_ids),
        engine.vocab_size,
        engine.max_model_len,
        settings.max_queue,
        other_names=settings.other_model_names,
        loras=engine.loras,
        media=engine.media.for_clients(),
    )


def _takes(body: type) -> Json:
    schema = {"$ref": _SCHEMAS.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _describe_bodies(app: FastAPI, names: list[str]) -> None:
    """FastAPI does not parse them, since it would do so on the event loop and with no limit."""
    bodies = [body for body, _ in (*_GENERATING.values(), *_TOKENIZING.values())]
    _, schemas = models_json_schema([(b, "validation") for b in bodies], ref_template=_SCHEMAS)
    chat = schemas["$defs"][ChatRequest.__name__]["properties"]
    for body in bodies:
        schema = schemas["$defs"][body.__name__]
        schema["properties"]["model"] = {"enum": names}
        if passed_on := getattr(body, "AS_IN_CHAT", ()):
            schema["properties"] |= {key: chat[key] for key in chat if key in passed_on}
            schema["additionalProperties"] = False
    document = app.openapi()
    document["components"]["schemas"] |= schemas["$defs"]
    app.openapi = lambda: document  # type: ignore[method-assign]
