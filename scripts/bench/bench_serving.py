"""Times one server through HTTP, at E4B's shape: many clients, sampling, grammars, and its start.

The server has a process of its own. While it is idle, `LLM.generate` runs there on the same engine,
for the times that it is compared with. Each figure is printed as it comes.
"""

import argparse
import json
import multiprocessing
import os
import re
import socket
import statistics
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import jax
import numpy as np
import soak
from targets import Target

from gemma4_yoco import LLM
from gemma4_yoco.bench.candidates import greedy
from gemma4_yoco.bench.client import Client, RequestError
from gemma4_yoco.engine.async_engine import AsyncEngine, Request, Token
from gemma4_yoco.engine.batching import Packer, StepShape
from gemma4_yoco.engine.config import EngineArgs, resolve
from gemma4_yoco.engine.inputs import InputProcessor
from gemma4_yoco.server import run
from gemma4_yoco.server.settings import Settings

type Json = dict[str, Any]

rng = np.random.default_rng(0)

SHORT = 10  # tokens of the prompt that comes behind a long one

STREAMED: Json = {"temperature": 0, "ignore_eos": True, "stream": True}
# Even random weights cannot finish it within a reply.
WORDS = {"type": "array", "items": {"type": "string"}, "minItems": 300}
SCHEMA = {"type": "object", "properties": {"words": WORDS}, "required": ["words"]}
LOADS: dict[str, Json] = {
    "greedy": {},
    "sampled": {"temperature": 1, "top_k": 64, "top_p": 0.95},
    "a penalty": {"presence_penalty": 0.5},
    "5 log-probabilities": {"logprobs": 5},
    "a JSON schema": {"structured_outputs": {"json": SCHEMA}, "ignore_eos": False},
    "tools": {
        "messages": [{"role": "user", "content": "List some words."}],
        "tools": [{"type": "function", "function": {"name": "note", "parameters": SCHEMA}}],
        "tool_choice": "required",
        "ignore_eos": False,
    },
}


class Sizes(NamedTuple):
    model: str = "random:gemma-4-E4B"
    some: int = 32  # clients
    many: int = 128
    beside: int = 8
    prompt: int = 128
    output: int = 256
    long_prompt: int = 120_000
    chunk: int = 8192
    laps: int = 9  # of a first token
    soak: tuple[int, int] = (5000, 256)  # requests and clients


TINY = Sizes("random:tiny", 2, 4, 2, 16, 48, 480, 32, 1, (20, 4))


# The server's process


def serve(args: argparse.Namespace, sizes: Sizes, cache: str, parent: Connection) -> None:
    jax.config.update("jax_compilation_cache_dir", cache)
    if args.few_programs:
        compile_few(sizes)
    settings: Json = {"max_num_seqs": sizes.many, "max_batch_tokens": sizes.chunk}
    settings |= {"max_model_len": 512} if args.tiny else {}
    config = resolve(EngineArgs(sizes.model, **settings))
    llm = LLM.of(config, InputProcessor.of(config, args.tokenizer))

    waits = count_waits(llm)

    def answer() -> None:
        try:
            while True:
                if (asked := parent.recv()) is None:
                    parent.send(waits.pop())
                    continue
                prompts, tokens = asked
                params = greedy(tokens)
                start = time.perf_counter()
                llm.generate(prompts, params)
                parent.send(time.perf_counter() - start)
        except Exception:  # the parent has gone, or would wait for ever
            traceback.print_exc()
            os._exit(1)

    def say(line: str) -> None:
        if line.startswith(run.LISTENING):
            parent.send(line.removeprefix(run.LISTENING))

    threading.Thread(target=answer, daemon=True).start()
    with run.bind("127.0.0.1", 0) as bound:
        run.serve(llm, bound, Settings(), say)


def count_waits(llm: LLM) -> list[int | None]:
    """Gathers how many steps end between each `SHORT` prompt's arrival and its first token.

    A client would count those that pass while it asks, too. None means that it ran alone.
    """
    waits, scheduler, submit = list[int | None](), llm.engine.scheduler, AsyncEngine.submit

    def counted(engine: AsyncEngine, request: Request) -> None:
        if len(request.prompt) != SHORT or request.params.max_tokens > 1:
            return submit(engine, request)
        on_token = request.on_token

        def note(token: Token) -> bool | None:
            waits.append(scheduler.counters.launches - before if behind else None)
            return on_token(token)

        request.on_token = note
        with engine._changed:
            submit(engine, request)
            before, behind = scheduler.counters.launches, bool(scheduler.running)

    AsyncEngine.submit = counted  # type: ignore[method-assign, assignment]
    return waits


def compile_few(sizes: Sizes) -> None:
    """Leaves the background only the shapes that are timed. Other steps stay padded."""
    groups_of = Packer.shapes_by_need

    def is_timed(shape: StepShape) -> bool:
        if not shape.has_prompts:
            return shape.rows in (sizes.beside, sizes.some)
        return (shape.tokens, shape.rows) in ((sizes.prompt, 1), (2 * sizes.prompt, 16))

    def fewer(packer: Packer) -> list[list[StepShape]]:
        largest, lone, decodes, prompts, _ = groups_of(packer)
        return [largest, lone, *(list(filter(is_timed, group)) for group in (decodes, prompts))]

    Packer.shapes_by_need = fewer  # type: ignore[method-assign, assignment]


# The clients' process


class Bench:
    def __init__(self, sizes: Sizes, server: Connection) -> None:
        url = server.recv()
        self.sizes, self._server, self.client = sizes, server, Client(url)
        self._address = "127.0.0.1", urlsplit(url).port
        self._vocab_size = self.client.json("/v1/models")["data"][0]["vocab_size"]
        self._per_token: dict[tuple[str, int], float] = {}

    def prompts(self, count: int, length: int = 0) -> list[list[int]]:
        return rng.integers(self._vocab_size, size=(count, length or self.sizes.prompt)).tolist()

    def generate(self, count: int, tokens: int) -> float:
        """Seconds for `LLM.generate`."""
        soak.settled(self.client)
        self._server.send((self.prompts(count), tokens))
        return self._server.recv()

    def steps_waited(self) -> int | None:
        self._server.send(None)
        return self._server.recv()

    @contextmanager
    def request(self, prompt: list[int], tokens: int, load: str = "greedy") -> Iterator[Any]:
        """The response, once its head has come."""
        body = STREAMED | {"max_tokens": tokens}
        body |= LOADS[load] if "messages" in LOADS[load] else {"prompt": prompt} | LOADS[load]
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        with self.client.send(path, body) as connection, connection.getresponse() as response:
            if response.status != 200:
                raise RequestError(f"HTTP {response.status}: {response.read(500)!r}")
            yield response

    def arrivals(self, prompt: list[int], tokens: int, load: str = "greedy") -> np.ndarray:
        """When each event came. They are counted and not parsed, so that the client keeps up."""
        times, lines, reply = [], 0, bytearray()
        with self.request(prompt, tokens, load) as response:
            while data := response.read1():
                lines += data.count(b"\n")  # an event's two may come in different reads
                times += [time.perf_counter()] * (lines // 2 - len(times))
                reply += data
        if b'data: {"error"' in reply or len(times) <= tokens:
            raise RequestError(f"{len(times)} events for {tokens} tokens: {bytes(reply[-300:])!r}")
        return np.array(times)

    def first_token(self, length: int = 0) -> float:
        """From the request's write, on a connection that is open, as clients keep theirs."""
        body = json.dumps(STREAMED | {"prompt": self.prompts(1, length)[0], "max_tokens": 1})
        head = (
            f"POST /v1/completions HTTP/1.1\r\nHost: bench\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        with socket.create_connection(self._address, timeout=600) as connection:
            time.sleep(0.002)  # for the server to accept it
            reply, start = b"", time.perf_counter()
            connection.sendall((head + body).encode())
            while b"data: " not in reply and (data := connection.recv(2**16)):
                reply += data
            seconds = time.perf_counter() - start
        if b'data: {"id"' not in reply:
            raise RequestError(f"no first token came: {reply[-300:]!r}")
        return seconds

    def crowd(self, loads: list[str]) -> list[float]:
        """Each client's seconds for a token, while all of them are decoding."""
        prompts, tokens = self.prompts(len(loads)), [self.sizes.output] * len(loads)
        with ThreadPoolExecutor(len(loads)) as threads:
            streams = list(threads.map(self.arrivals, prompts, tokens, loads))
        start, stop = max(times[0] for times in streams), min(times[-1] for times in streams)
        inside = [times[(start <= times) & (times <= stop)] for times in streams]
        return list(map(slope, inside))

    def per_token(self, load: str, clients: int) -> float:
        if (load, clients) not in self._per_token:
            seconds = statistics.median(self.crowd([load] * clients))
            self._per_token[load, clients] = shown(f"a token, {load}, {clients} clients", seconds)
        return self._per_token[load, clients]


def slope(times: np.ndarray) -> float:
    """Seconds from one event to the next. They come in bunches, so two ends would be noisy."""
    moments, counts = np.unique(times, return_counts=True)
    return float(np.polyfit(counts.cumsum(), moments - moments[0], 1)[0])


def shown(name: str, seconds: float) -> float:
    print(f"{seconds * 1e3:21.2f} ms  {name}", flush=True)
    return seconds


def clients(bench: Bench) -> Iterator[Target]:
    sizes, few = bench.sizes, 9
    for count, most in ((sizes.some, 1.1), (sizes.many, 1.2)):
        _, short, long = (bench.generate(count, n) for n in (few, few, sizes.output))
        step = shown(f"LLM.generate's step, batch {count}", (long - short) / (sizes.output - few))
        ratio = bench.per_token("greedy", count) / step
        yield Target(f"a token with {count} clients ÷ LLM.generate's step", ratio, most=most)


def against_greedy(load: str, most: float, alone: bool = True) -> "Section":
    def section(bench: Bench) -> Iterator[Target]:
        bench.arrivals(*bench.prompts(1), 8, load)  # a program's first run is slow
        for count in (1, bench.sizes.some) if alone else (bench.sizes.some,):
            ratio = bench.per_token(load, count) / bench.per_token("greedy", count)
            yield Target(f"{load} ÷ greedy, {count} clients", ratio, most=most)

    return section


def beside_a_schema(bench: Bench) -> Iterator[Target]:
    count = bench.sizes.some
    _, *others = bench.crowd(["a JSON schema", *["greedy"] * (count - 1)])
    ratio = statistics.median(others) / bench.per_token("greedy", count)
    yield Target(f"{count - 1} greedy clients beside a schema ÷ {count} greedy", ratio, most=1.15)


def first_token(bench: Bench) -> Iterator[Target]:
    sizes = bench.sizes

    def median(name: str, measure: Callable[[], float]) -> float:
        _, *laps = (measure() for _ in range(1 + sizes.laps))
        return shown(f"first token after {sizes.prompt}, {name}", statistics.median(laps))

    offline = median("LLM.generate", lambda: bench.generate(1, 1))
    alone = median("alone", bench.first_token)
    yield Target("first token less LLM.generate's, ms", (alone - offline) * 1e3, most=3)

    def beside_others() -> float:
        with ExitStack() as others:
            for prompt in bench.prompts(sizes.beside):
                others.enter_context(bench.request(prompt, sizes.output)).read1()
            time.sleep(rng.uniform(0.03, 0.06))  # to arrive at any point of a launch
            return bench.first_token()

    ratio = median(f"beside {sizes.beside}", beside_others) / alone
    yield Target(f"first token beside {sizes.beside} decoding requests ÷ alone", ratio, most=1.7)


def behind_a_long_prompt(bench: Bench) -> Iterator[Target]:
    sizes = bench.sizes
    with bench.request(*bench.prompts(1, sizes.long_prompt), 1):
        time.sleep(sizes.long_prompt * 1e-6)  # a few steps into it
        shown(f"first token after {SHORT}, behind {sizes.long_prompt}", bench.first_token(SHORT))
    steps = bench.steps_waited()
    yield Target(f"steps to a first token behind a prompt of {sizes.long_prompt}", steps, most=3)


def soaked(bench: Bench) -> Iterator[Target]:
    report = soak.soak(bench.client, *bench.sizes.soak, max_growth=32)
    print(json.dumps(report), flush=True)
    if report["faults"]:
        raise RequestError(f"the soak found {len(report['faults'])} faults")
    yield from ()


type Section = Callable[[Bench], Iterator[Target]]

SECTIONS: dict[str, Section] = {
    "clients": clients,
    "sampled": against_greedy("sampled", 1.05, alone=False),
    "penalty": against_greedy("a penalty", 1.15),
    "logprobs": against_greedy("5 log-probabilities", 1.15),
    "schema": against_greedy("a JSON schema", 1.25),
    "tools": against_greedy("tools", 1.25),
    "beside-schema": beside_a_schema,
    "first-token": first_token,
    "long-prompt": behind_a_long_prompt,
    "soak": soaked,
}


def report(target: Target, args: argparse.Namespace) -> None:
    print(f"{'tiny' if args.tiny else target.verdict:<12} {target}", flush=True)


@contextmanager
def launched(args: argparse.Namespace, cache: str, name: str, most: float) -> Iterator[Bench]:
    sizes, context = TINY if args.tiny else Sizes(), multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=serve, args=(args, sizes, cache, theirs))
    start = time.perf_counter()
    server.start()
    theirs.close()
    try:
        bench = Bench(sizes, ours)
        bench.first_token()
        seconds = time.perf_counter() - start
        report(Target(f"launch to first answer, {name}, s", seconds, most=most), args)
        yield bench
    finally:
        server.kill()
        server.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join([*SECTIONS, "restart"])
    parser.add_argument("--only", default="", help=f"a pattern for some of: {names}")
    parser.add_argument("--tokenizer", help="a folder with Gemma's; without it, tokens are bytes")
    parser.add_argument("--cache", help="a folder for programs; by default a new one")
    parser.add_argument("--few-programs", action="store_true", help="compile only what is timed")
    parser.add_argument("--tiny", action="store_true", help="check the script; no figure counts")
    args, failed = parser.parse_args(), False
    if not any(re.search(args.only, name) for name in (*SECTIONS, "restart")):
        parser.error(f"--only {args.only} matches none of: {names}")
    if args.tokenizer and not Path(args.tokenizer, "tokenizer.json").is_file():
        parser.error(f"{args.tokenizer} has no tokenizer.json")

    with tempfile.TemporaryDirectory() as empty:
        cache = args.cache or empty
        with launched(args, cache, "with --cache" if args.cache else "cold", 75) as bench:
            start = time.perf_counter()
            soak.wait_until_compiled(bench.client)
            shown("more until the background has compiled", time.perf_counter() - start)
            for name in (name for name in SECTIONS if re.search(args.only, name)):
                try:
                    for target in SECTIONS[name](bench):
                        report(target, args)
                except Exception:
                    traceback.print_exc()
                    failed = True
        if re.search(args.only, "restart"):
            with launched(args, cache, "with programs on disk", 25):
                pass
    sys.exit(failed)


if __name__ == "__main__":
    main()
