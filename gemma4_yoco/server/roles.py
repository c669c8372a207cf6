"""What a prefill or a decode worker makes of a request's `kv_transfer_params`.

router → prefill    the request, with {"do_remote_decode": true}
prefill → router    an empty answer, with where the pages are and a secret `transfer_id`
router → decode     the request, with those params
decode → prefill    POST /kv_transfer/offer with the keys of the pages that it lacks, then a
                    pull over the link; at the end, POST /kv_transfer/release
"""

import asyncio
import ipaddress
import secrets
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field

from gemma4_yoco.engine.async_engine import AsyncEngine
from gemma4_yoco.engine.roles.blocks import Block
from gemma4_yoco.engine.roles.decode import ROUND_BLOCKS, DecodeWorker, Transfer
from gemma4_yoco.engine.roles.prefill import PrefillWorker
from gemma4_yoco.errors import TransferError
from gemma4_yoco.llm import LLM
from gemma4_yoco.runtime import link
from gemma4_yoco.server.body import parse_object, read_body
from gemma4_yoco.server.choice import Piece
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.exchange import Exchange
from gemma4_yoco.server.job import Json
from gemma4_yoco.server.peers import OFFER_PATH, RELEASE_PATH, Links, Peer, is_allowed
from gemma4_yoco.server.protocol import Generous, Items, Strict
from gemma4_yoco.server.settings import Settings

type Prepare = Callable[[Json], Exchange]
type Identities = Mapping[str | None, Json]  # what two workers must have in common, by adapter

PARAMS = "kv_transfer_params"
_FORMAT = 1  # of keys, blocks and checksums
_MAX_OFFER_BYTES = 4 * 2**20
# One copy of a prompt's pages serves all its choices. The router adds `min_tokens` in every API.
_FOR_DECODE_ALONE = ("n", "best_of", "min_tokens")

type TransferId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class _Remote(Generous):
    do_remote_prefill: Literal[True]
    remote_host: str
    remote_port: int = Field(ge=1, le=65535)
    transfer_id: TransferId
    pages: dict[str, Any]  # all that decides what a page holds


class _Pulling(Generous):
    kv_transfer_params: _Remote


class _Release(Strict):
    transfer_id: TransferId


class _Keys(Strict):
    group: str
    keys: Items[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]]


class _Ask(_Release):
    blocks: Items[_Keys] = Field(min_length=1, max_length=ROUND_BLOCKS)


class PrefillRole:
    def __init__(self, worker: PrefillWorker, identities: Identities) -> None:
        self._worker, self._identities = worker, identities
        self._links = Links(worker.blocks.device, link.send_window())
        self.routes = APIRouter(include_in_schema=False)  # a transfer's id is their key
        self.routes.post(OFFER_PATH)(self._offer)
        self.routes.post(RELEASE_PATH)(self._release)

    def prepare(self, request: Request, prepare: Prepare, fields: Json) -> Exchange:
        params = fields.pop(PARAMS, None)
        if not isinstance(params, dict) or params.get("do_remote_decode") is not True:
            raise ApiError(
                f'a prefill worker generates nothing: it needs {PARAMS} with "do_remote_decode": '
                "true, as vllm-router sends them with --vllm-pd-disaggregation",
                PARAMS,
            )
        exchange = prepare({k: v for k, v in fields.items() if k not in _FOR_DECODE_ALONE})
        if exchange.streamed:
            raise ApiError("a prefill worker's reply cannot be streamed", "stream")
        transfer, (host, port) = secrets.token_hex(16), _own_address(request)
        for choice in exchange.job.choices:
            choice.transfer, choice.empty = transfer, True
        remote = {"do_remote_prefill": True, "remote_host": host, "remote_port": port}
        pages = self._identities[exchange.job.choices[0].lora]
        return _HandOver(exchange, remote | {"transfer_id": transfer, "pages": pages})

    async def _offer(self, request: Request) -> Json:
        ask = _Ask.parse(parse_object(await read_body(request, _MAX_OFFER_BYTES)))
        blocks = [Block(each.group, tuple(map(bytes.fromhex, each.keys))) for each in ask.blocks]
        if not all(map(self._worker.blocks.is_valid, blocks)):
            raise ApiError("a block is empty, too large or of an unknown group", "blocks")
        own = await asyncio.to_thread(self._links.at, _own_address(request)[0])
        try:
            offer = await asyncio.wrap_future(self._worker.offer(ask.transfer_id, blocks, own))
        except TransferError as error:
            raise ApiError(str(error), status=409) from None
        return offer._asdict()

    async def _release(self, request: Request) -> Json:
        fields = parse_object(await read_body(request, _MAX_OFFER_BYTES))
        self._worker.release(_Release.parse(fields).transfer_id)
        return {}


class DecodeRole:
    def __init__(
        self, worker: DecodeWorker, identities: Identities, peers: tuple[str, ...]
    ) -> None:
        self._worker, self._identities, self._peers = worker, identities, peers
        self._links = Links(worker.blocks.device)
        self.routes = APIRouter()

    def prepare(self, request: Request, prepare: Prepare, fields: Json) -> Exchange:
        if (params := fields.pop(PARAMS, None)) in (None, {}):
            return prepare(fields)
        if isinstance(params, dict) and params.get("do_remote_decode"):
            raise ApiError("do_remote_decode is for a prefill worker, and this one decodes", PARAMS)
        remote = _Pulling.parse({PARAMS: params}).kv_transfer_params
        host, port = self._checked_host(remote), remote.remote_port
        exchange = prepare(fields)
        _check_pages(remote.pages, self._identities[exchange.job.choices[0].lora])
        peer = Peer(host, port, remote.transfer_id, self._links, self._worker.timeout)
        transfer = Transfer(peer, pending=len(exchange.job.choices))
        for choice in exchange.job.choices:
            choice.transfer = transfer
        return exchange

    def _checked_host(self, remote: _Remote) -> str:
        try:
            host = str(ipaddress.ip_address(remote.remote_host))
        except ValueError:
            raise ApiError("remote_host must be an IP address", f"{PARAMS}.remote_host") from None
        if not is_allowed(self._peers, host, remote.remote_port):
            allowed = "the hosts in --kv-peers" if self._peers else "loopback, without --kv-peers"
            raise ApiError(
                f"this worker pulls pages only from {allowed}, and not from {host} port "
                f"{remote.remote_port}",
                f"{PARAMS}.remote_host",
            )
        return host


type Role = PrefillRole | DecodeRole


def engine_and_role(llm: LLM, settings: Settings) -> tuple[AsyncEngine, Role | None]:
    """The engine for the role that `llm` was loaded for, and that role's part of the server."""
    parts = llm.engine, llm.inputs, llm.config.checkpoint.name
    if llm.config.role is None:
        return AsyncEngine(*parts), None
    wire = {"format": f"{_FORMAT}/{link.STREAMS}/{link.CHUNK_BYTES}"}
    identities = {name: {**llm.page_identity(name), **wire} for name in (None, *llm.inputs.loras)}
    if llm.config.role == "prefill":
        prefill = PrefillWorker(*parts, settings.kv_timeout_seconds, settings.kv_hold_seconds)
        return prefill, PrefillRole(prefill, identities)
    decode = DecodeWorker(*parts, settings.kv_timeout_seconds)
    return decode, DecodeRole(decode, identities, settings.kv_peers)


class _HandOver(Exchange):
    """Another exchange's reply, with the params for the decode worker."""

    def __init__(self, inner: Exchange, params: Json) -> None:
        super().__init__(inner.job)
        self.streamed, self._inner, self._params = False, inner, params

    def whole(self, pieces: list[list[Piece]]) -> Json:
        reply = self._inner.whole(pieces)
        # The router would put these, which are empty, in place of the decode worker's.
        for part in (reply, *reply.get("choices", ())):
            part.pop("prompt_logprobs", None)
            if "logprobs" in part:
                part["logprobs"] = None
        return reply | {PARAMS: self._params}


def _own_address(request: Request) -> tuple[str, int]:
    """The address at which this request reached the server, which may listen on several."""
    host, port = request.scope["server"]
    return str(getattr(ipaddress.ip_address(host), "ipv4_mapped", None) or host), port


def _check_pages(theirs: Json, ours: Json) -> None:
    if theirs.get("model") != ours["model"]:
        raise ApiError("the prefill worker has another model or adapter", PARAMS)
    for name, value in ours.items():
        if theirs.get(name) != value:
            message = f"the prefill worker's {name} is {theirs.get(name)}, and this one's {value}"
            raise ApiError(message, PARAMS)
