"""Drive a running server: at a set rate, however many are unanswered, or with so many clients."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

import numpy as np

from gemma4_yoco.bench.client import Client, RequestError
from gemma4_yoco.bench.latency import Timing, summarise
from gemma4_yoco.errors import SettingError

FORMAT_VERSION = 1
_IDS_THAT_ANY_MODEL_HAS = 256
# How the names of fields with a grammar begin. Its end cannot be ignored.
_GRAMMARS = "response_format", "structured_outputs", "tools", "guided_"

type _Outcome = tuple[bool, Timing | RequestError]  # the first: whether it had the extra fields
type _Request = Callable[[int, bool, float], _Outcome]


@dataclass(frozen=True)
class Traffic:
    requests: int
    rate: float | None  # requests a second, arriving at random (Poisson); None is all at once
    prompt_len: int
    output_len: int
    clients: int | None = None  # each sends its next request when its last has been answered
    extra_body: dict[str, Any] | None = None  # fields to add to requests, or to replace
    extra_every: int = 1  # one client in so many sends them or, at a rate, one request

    def __post_init__(self) -> None:
        if self.rate is not None and not 0 < self.rate < np.inf:
            raise SettingError(f"the request rate must be a number above 0, not {self.rate}")
        if self.rate and self.clients:
            raise SettingError("give a request rate or a number of clients, not both")
        if not isinstance(self.extra_body, dict | None):
            raise SettingError(f"the extra body must be a JSON object, not {self.extra_body!r}")
        if self.extra_every > 1 and not self.extra_body:
            raise SettingError("--extra-every needs --extra-body")
        if self.extra_every > self.senders:
            raise SettingError(f"--extra-every is over the {self.senders} clients or requests")

    @property
    def senders(self) -> int:
        """The most requests that can be open at once."""
        return min(self.clients or self.requests, self.requests)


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

    def request(number: int, has_extra: bool, due: float) -> _Outcome:
        extra = (has_extra and traffic.extra_body) or {}
        body = {"model": model, "temperature": 0, "max_tokens": traffic.output_len}
        body["ignore_eos"] = not any(name.startswith(_GRAMMARS) for name in extra)
        if "messages" not in extra:
            body["prompt"] = prompts[number].tolist()
        try:
            return has_extra, _time(client, body | extra, due)
        except RequestError as error:
            return has_extra, error

    if isinstance(refusal := request(0, True, 0)[1], RequestError):
        raise refusal  # what the server will always refuse fails here, once
    outcomes = (_by_clients if traffic.clients else _at_rate)(request, traffic)

    timed = [(has_extra, own) for has_extra, own in outcomes if isinstance(own, Timing)]
    failures = Counter(str(own) for _, own in outcomes if isinstance(own, RequestError))
    if not timed:
        raise RequestError(f"every request failed: {next(iter(failures))}")
    report = {"version": FORMAT_VERSION, "model": model, "vocab_size": vocab_size}
    report |= asdict(traffic) | summarise([own for _, own in timed])
    for name, wanted in (("plain", False), ("extra", True)) if traffic.extra_every > 1 else ():
        group = [own for has_extra, own in timed if has_extra == wanted]
        report[name] = summarise(group) if group else None
    return report | {"failures": dict(failures)}


def _at_rate(request: _Request, traffic: Traffic) -> list[_Outcome]:
    gaps = np.random.default_rng(0).exponential(1 / (traffic.rate or np.inf), traffic.requests)
    with ThreadPoolExecutor(traffic.requests) as threads:
        futures = []
        for number, due in enumerate(time.perf_counter() + gaps.cumsum(), 1):
            time.sleep(max(due - time.perf_counter(), 0))
            has_extra = number % traffic.extra_every == 0
            futures.append(threads.submit(request, number, has_extra, float(due)))
    return [future.result() for future in futures]


def _by_clients(request: _Request, traffic: Traffic) -> list[_Outcome]:
    """A client keeps to one kind of request, so the mix holds however soon either kind ends."""
    clients = traffic.senders
    later = iter(range(clients + 1, traffic.requests + 1))

    def client(first: int) -> list[_Outcome]:
        has_extra = first % traffic.extra_every == 0
        return [request(n, has_extra, time.perf_counter()) for n in chain([first], later)]

    with ThreadPoolExecutor(clients) as threads:
        return list(chain.from_iterable(threads.map(client, range(1, clients + 1))))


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
