"""The prefill worker's engine: it computes prompts' pages, and holds them for a decode worker."""

import time
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax

from gemma4_yoco.engine import memory
from gemma4_yoco.engine.async_engine import Stats
from gemma4_yoco.engine.batching import Output, Step
from gemma4_yoco.engine.core import Engine, Rest
from gemma4_yoco.engine.inputs import InputProcessor, Prompt
from gemma4_yoco.engine.model_runner import ModelRunner
from gemma4_yoco.engine.programs import Pipeline
from gemma4_yoco.engine.requests import Request, Token
from gemma4_yoco.engine.roles.blocks import Block
from gemma4_yoco.engine.roles.worker import Worker
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.errors import TransferError
from gemma4_yoco.runtime.link import Link
from gemma4_yoco.sampling.params import SamplingParams
from kv_layout.page_pool import Key
from kv_layout.prefix import whole_pages

_NO_TOKEN = Token(0, 0.0, {}, "length")


class Offer(NamedTuple):
    """Where blocks can be pulled."""

    port: int
    number: int


@dataclass
class _Held:
    """The pages of one transfer, which may have several prompts."""

    deadline: float = 0
    sequences: list[Sequence] = field(default_factory=list)
    pages: dict[str, dict[Key, int]] = field(default_factory=dict)


class _Ask(NamedTuple):
    transfer: str
    blocks: list[Block]
    link: Link
    deadline: float
    offer: Future[Offer]


class PrefillWorker(Worker):
    """A request's `transfer` is a secret name for its pages. It ends with a token to be ignored."""

    def __init__(
        self, engine: Engine, inputs: InputProcessor, name: str, timeout: float, hold: float
    ) -> None:
        """Pages that nobody has released are held for `hold` seconds."""
        super().__init__(engine, inputs, name, timeout)
        self._task, self._hold = _PagesTask(), hold
        self._held: dict[str, _Held] = {}
        self._asks: deque[_Ask] = deque()
        self._staged: dict[str, tuple[int, float]] = {}  # each transfer's last offer: bytes, end

    def warm_up(self, *, common_only: bool = False) -> None:
        super().warm_up(common_only=common_only)
        self.blocks.precompile(writes=False)

    def offer(self, transfer: str, blocks: list[Block], link: Link) -> Future[Offer]:
        """Copies held pages out of the pools. The transfer's last offer must have been pulled."""
        ask = _Ask(transfer, blocks, link, time.monotonic() + self.timeout, Future())

        def queue() -> None:
            self._staged.pop(transfer, None)
            self._asks.append(ask)

        self._call(queue)
        return ask.offer

    def release(self, transfer: str) -> None:
        self._call(partial(self._release, transfer))

    def stats(self) -> Stats:
        names = ("kv_expired_total", "kv_sent_bytes_total")
        counts = {name: self._counts[name] for name in names}
        return replace(super().stats(), transfers=counts | {"kv_held": len(self._held)})

    def _sequence(self, request: Request, prompt: Prompt, params: SamplingParams) -> Sequence:
        # The decode worker computes the last token, and a prompt that is scored.
        wanted = len(prompt) - 1 if params.prompt_logprobs is None else 0
        count = whole_pages(wanted, self._engine.geometry.page_size, prompt.media)
        sequence = Sequence(prompt.token_ids[:count], count, count, request)
        sequence.cache_salt, sequence.lora = prompt.cache_salt, prompt.lora
        sequence.client, sequence.media = request.client, prompt.media
        sequence.on_parked = partial(self._keep, sequence)
        return sequence

    def _keep(self, sequence: Sequence) -> None:
        """Holds a computed sequence's pages, and answers its request."""
        request: Request = sequence.owner
        with self._changed:
            if self._sequences.pop(request, None) is None:  # cancelled, and soon to be freed
                return
        held = self._held.setdefault(request.transfer, _Held())
        held.deadline = time.monotonic() + self._hold
        held.sequences.append(sequence)
        if sequence.length:
            pages = self._prefixes.pages_of(sequence, sequence.length)
            for name, keys in self._prefixes.keys_of(sequence, sequence.length).items():
                held.pages.setdefault(name, {}).update(zip(keys, pages[name].tolist(), strict=True))
        request.cached_tokens = sequence.num_cached or 0
        request.on_token(_NO_TOKEN)

    def _release(self, transfer: str) -> None:
        self._staged.pop(transfer, None)
        for sequence in self._held.pop(transfer, _Held()).sequences:
            self._engine.end(sequence)

    def _poll(self) -> None:
        super()._poll()
        now = time.monotonic()
        for transfer in [name for name, held in self._held.items() if held.deadline < now]:
            self._counts["kv_expired_total"] += 1
            self._release(transfer)
        self._unblock()
        self._staged = {name: own for name, own in self._staged.items() if own[1] > now}
        while self._asks and self._answer(self._asks[0], now):
            self._asks.popleft()

    def _unblock(self) -> None:
        """Gives up a request's first prompts if they alone keep its next one out of the pools."""
        scheduler = self._scheduler
        if scheduler.refused and not scheduler.running:
            transfer = scheduler.refused.owner.transfer
            if scheduler.parked <= set(self._held.get(transfer, _Held()).sequences):
                self._release(transfer)

    def _answer(self, ask: _Ask, now: float) -> bool:
        """False if it must wait until earlier offers have been pulled."""
        pages = self._held.get(ask.transfer, _Held()).pages
        nbytes = sum(map(self.blocks.nbytes, ask.blocks))
        is_held = all(key in pages.get(name, ()) for name, keys in ask.blocks for key in keys)
        fits = nbytes + sum(size for size, _ in self._staged.values()) <= memory.STAGING_BYTES
        if is_held and not fits and now < ask.deadline:
            return False
        if not ask.offer.set_running_or_notify_cancel():
            return True
        if not is_held:
            ask.offer.set_exception(TransferError("these pages are not held, or no longer"))
        elif not fits:
            ask.offer.set_exception(TransferError("too many pages are waiting to be pulled"))
        else:
            self._make_transfers()
            payloads = [self.blocks.read(block, pages[block.group]) for block in ask.blocks]
            ask.offer.set_result(Offer(ask.link.port, ask.link.offer(payloads, self.timeout)))
            self._staged[ask.transfer] = nbytes, now + self.timeout
            self._counts["kv_sent_bytes_total"] += nbytes
        return True


class _PagesTask:
    """Wants no row, so only the self-decoder runs."""

    kind: Hashable = "pages"

    def __init__(self) -> None:
        self._running: Any = None

    def pipeline(self, runner: ModelRunner, step: Step) -> Pipeline:
        occurs = step.shape.has_prompts and not step.shape.rows
        return Pipeline(runner.hidden_programs(step.shape) if occurs else [], runner.inputs(step))

    def launch(self, runner: ModelRunner, step: Step) -> Rest:
        # No result is read, so nothing else keeps the host from queueing every step, and an offer
        # would then wait behind them all.
        before = self._running
        self._running = runner.run(*self.pipeline(runner, step))["last_rows"].slots
        jax.block_until_ready(before)
        return lambda: None

    def by_step(self, step: Step, arrays: None) -> list[None]:
        return []

    def receive(self, output: Output, values: None) -> bool:
        return True
