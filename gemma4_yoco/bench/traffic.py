"""Drive a running server: at a set rate, however many are unanswered, or with so many clients."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from gemma4_yoco.bench.client import Client, RequestError
from gemma4_yoco.bench.latency import Timing, summarise
from gemma4_yoco.errors import SettingError

FORMAT_VERSION = 1
_IDS_THAT_ANY_MODEL_HAS = 256
_GRAMMARS = {"response_format", "structured_outputs", "tools"}  # whose end cannot be ignored


@dataclass(frozen=True)
class Traffic:
    requests: int
    rate: float | None  # requests a second, arriving at random (Poisson); None is all at once
    prompt_len: int
    output_len: int
    clients: int | None = None  # each sends its next request when its last has been answered
    extra_body: dict[str, Any] | None = None  # fields to add to requests, or to replace
    extra_every: int = 1  # one request in so many has them

    def __post_init__(self) -> None:
        if self.rate is not None and not 0 < self.rate < np.inf:
            raise SettingError(f"the request rate must be a number above 0, not {self.rate}")
        if self.rate and self.clients:
            raise SettingError("give a request rate or a number of clients, not both")
        if not isinstance(self.extra_body, dict | None):
            raise SettingError(f"the extra body must be a JSON object, not {self.extra_body!r}")
        if self.extra_every > 1 and not self.extra_body:
            raise SettingError("--extra-every needs --extra-body")


def drive(client: Client, model: str, traffic: Traffic) -> dict[str, Any]:
    match client.json("/v1/models"):
        case {"data": [*cards]} if own := [card for card in cards if card.get("id") == model]:
            vocab_size = own[0].get("vocab_size", _IDS_THAT_ANY_MODEL_HAS)
        case other:
            raise SettingError(f"the server has no model {model}: it lists {other}")
    # Unseeded, or a second run would find its prompts in the prefix cache.
    prompts = np.random.default_rng().integers(
        vocab_size, size=(traffic.requests + 1, traffic.prompt_len)
    )

    def request(number: int, due: float) -> Timing:
        extra = (number % traffic.extra_every == 0 and traffic.extra_body) or {}
        body = {"model": model, "temperature": 0, "max_tokens": traffic.output_len}
        body["ignore_eos"] = _GRAMMARS.isdisjoint(extra)
        if "messages" not in extra:
            body["prompt"] = prompts[number].tolist()
        return _time(client, body | extra, time.perf_counter() if traffic.clients else due)

    request(0, 0)  # what the server will always refuse fails here, once
    gaps = np.random.default_rng(0).exponential(1 / (traffic.rate or np.inf), traffic.requests)
    with ThreadPoolExecutor(traffic.clients or traffic.requests) as threads:
        futures = []
        for number, due in enumerate(time.perf_counter() + gaps.cumsum(), 1):
            time.sleep(max(due - time.perf_counter(), 0))
            futures.append(threads.submit(request, number, float(due)))

    timings, failures = [], Counter[str]()
    for future in futures:
        try:
            timings.append(future.result())
        except RequestError as error:
            failures[str(error)] += 1
    if not timings:
        raise RequestError(f"every request failed: {next(iter(failures))}")
    head = {"version": FORMAT_VERSION, "model": model, "vocab_size": vocab_size}
    return head | asdict(traffic) | summarise(timings) | {"failures": dict(failures)}


def _time(client: Client, body: dict[str, Any], due: float) -> Timing:
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    arrivals, usage = [], None
    for chunk in client.stream(path, body):
        if chunk["choices"]:
            arrivals.append(time.perf_counter())
        usage = chunk.get("usage") or usage
    if not (arrivals and usage):
        raise RequestError("the stream had no tokens, or no usage")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Timing(due, arrivals[0], arrivals[-1], usage["completion_tokens"], cached)
