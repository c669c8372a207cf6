"""The routes."""

import secrets
import time
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from gemma4_yoco.engine.async_engine import AsyncEngine
from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.server.chat import ChatJob
from gemma4_yoco.server.completions import CompletionJob
from gemma4_yoco.server.dispatch import Dispatcher
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.job import Json, Served
from gemma4_yoco.server.metrics import Metrics
from gemma4_yoco.server.protocol import ChatRequest, CompletionRequest
from gemma4_yoco.server.reply import error_response, reply
from gemma4_yoco.server.settings import Settings
from gemma4_yoco.server.vocabulary import TokenTable

_SCHEMAS = "#/components/schemas/{model}"


def create_app(engine: AsyncEngine, settings: Settings) -> FastAPI:
    served, metrics = _served(engine, settings), Metrics(engine)
    dispatcher = Dispatcher(engine, metrics, settings.max_queue)
    answer = partial(reply, dispatcher=dispatcher, max_body_bytes=settings.max_body_bytes)
    card = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "local"}
    card |= {"max_model_len": served.max_model_len, "vocab_size": served.vocab_size}

    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        right = secrets.compare_digest(key.strip().encode(), (settings.api_key or "").encode())
        if settings.api_key and not (right and scheme.lower() == "bearer"):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    app = FastAPI(title="gemma4-yoco", docs_url=None, redoc_url=None)
    keyed = APIRouter(dependencies=[Depends(check_key)])

    @keyed.post("/v1/completions", openapi_extra=_takes(CompletionRequest))
    async def completions(request: Request) -> Response:
        return await answer(request, partial(CompletionJob, served))

    @keyed.post("/v1/chat/completions", openapi_extra=_takes(ChatRequest))
    async def chat_completions(request: Request) -> Response:
        return await answer(request, partial(ChatJob, served))

    @keyed.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @keyed.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        served.check_name(name)
        return card

    @keyed.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Json:
        dispatcher.check_health()
        return {"status": "ok"}

    app.include_router(keyed)
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, error_response)
    _describe_bodies(app, served.name)
    app.state.dispatcher = dispatcher
    return app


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
    )


def _takes(body: type) -> Json:
    schema = {"$ref": _SCHEMAS.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _describe_bodies(app: FastAPI, name: str) -> None:
    """FastAPI does not parse them, since it would do so on the event loop and with no limit."""
    bodies = (CompletionRequest, ChatRequest)
    _, schemas = models_json_schema([(b, "validation") for b in bodies], ref_template=_SCHEMAS)
    for body in bodies:
        schemas["$defs"][body.__name__]["properties"]["model"] = {"enum": [name]}
    document = app.openapi()
    document["components"]["schemas"] |= schemas["$defs"]
    app.openapi = lambda: document  # type: ignore[method-assign]
