"""Times handing a prompt from a prefill worker to a decode worker, beside recomputing it there.

Each layout has a pair of servers, and all four share one GPU of 80 GB, so that they compile side by
side. Only one is busy at a time. Each compiles just the programs that are timed. A time is that of
a whole request for one token, as its client sees it.
"""

import argparse
import logging
import multiprocessing
import os
import statistics
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import jax
import numpy as np
from soak import metrics

from gemma4_yoco import LLM
from gemma4_yoco.bench.candidates import greedy
from gemma4_yoco.bench.client import Client
from gemma4_yoco.engine.config import EngineArgs, Role, resolve
from gemma4_yoco.engine.generation import GenerateTask
from gemma4_yoco.engine.inputs import InputProcessor, Prompt
from gemma4_yoco.engine.requests import Request
from gemma4_yoco.runtime import link
from gemma4_yoco.runtime.device import GIB
from gemma4_yoco.runtime.device import start as start_jax
from gemma4_yoco.server.peers import RELEASE_PATH
from gemma4_yoco.server.roles import PARAMS, engine_and_role
from gemma4_yoco.server.run import Server, bind, url_of
from gemma4_yoco.server.settings import Settings

PATH, PAGE = "/v1/completions", 16
LAYOUTS = ("page-major", "layer-major")
OTHER_LINKS = ((8, 8), (8, 0.5), (4, 2), (12, 2))  # streams, and MiB in a chunk
START = time.monotonic()
rng = np.random.default_rng(0)


class Sizes(NamedTuple):
    model: str = "random:gemma-4-E4B"
    lengths: tuple[int, int] = (8192, 32768)  # the first is a step's too
    batch: int = 32  # of the decode step, in page-major
    steps: int = 64
    laps: int = 5


TINY = Sizes("random:tiny", (64, 256), 2, 4, 1)


def say(text: str) -> None:
    print(f"[{time.monotonic() - START:5.1f} s] {text}", flush=True)


class Worker:
    """A server in its own process. The parent calls its methods through a pipe."""

    def __init__(self, sizes: Sizes, role: Role, layout: str) -> None:
        self.sizes, batches = sizes, role == "decode" and layout == LAYOUTS[0]
        share = 0.18 if role == "prefill" else 0.31 if batches else 0.25
        args = EngineArgs(
            sizes.model,
            kv_layout=layout,
            max_model_len=sizes.lengths[1] + 2 * PAGE,
            max_num_seqs=sizes.batch,
            max_batch_tokens=sizes.lengths[0],
            kv_cache_bytes=int((6.5 if batches else 1.5) * GIB),
            gpu_memory_utilization=share,
        )
        config = resolve(args, role=role)
        self.llm = LLM.of(config, InputProcessor.of(config))
        self.kept: list[Any] = []
        self.engine: Any = None
        weights = self.llm.model.nbytes / GIB
        say(f"{role} {layout}: {weights:.2f} GiB of weights, {self.llm.attention}")

    def serve(self, streams: int, chunk: int) -> str:
        """Starts a server with such a link, in place of any earlier one."""
        link.STREAMS, link.CHUNK_BYTES = streams, chunk
        if self.engine:
            self.engine.stop()
        settings = Settings()
        self.engine, role = engine_and_role(self.llm, settings)
        if self.llm.config.role == "decode":  # without the programs that score a prompt
            self.engine._task = GenerateTask(self.llm.engine.runner)
        server, bound = Server(self.engine, settings, role), bind("127.0.0.1", 0)
        self.kept.append(server)
        self.engine.start()
        bound.listen()
        threading.Thread(target=server.run, args=([bound],), daemon=True).start()
        return url_of(bound)

    def compile(self, *calls: tuple[int, int, int]) -> None:
        """Each call is a number of prompts, their length, and the tokens to generate."""
        writes = self.llm.config.role == "decode"
        blocks = threading.Thread(target=lambda: self.engine.blocks.precompile(writes=writes))
        blocks.start()

        def sequence(length: int, tokens: int) -> Any:
            request = Request(Prompt(np.zeros(length, np.int32)), greedy(tokens), lambda _: None)
            return self.engine._sequence(request, request.prompt, request.params)

        planned = [[sequence(*sizes) for _ in range(count)] for count, *sizes in calls]
        self.llm.engine.precompile(planned, self.engine._task)
        blocks.join()

    def decode_step(self, prompts: np.ndarray) -> float:
        """Seconds for a step of these prompts, whose pages must be in the prefix cache."""

        def seconds(tokens: int) -> float:
            start = time.perf_counter()
            answers = self.llm.generate(prompts, greedy(tokens))
            assert all(each.cached_tokens == prompts.shape[1] - PAGE for each in answers)
            return time.perf_counter() - start

        few, many = 9, 9 + self.sizes.steps
        seconds(few)
        return (seconds(many) - seconds(few)) / (many - few)

    def pause(self) -> None:
        self.engine.stop()

    def wait(self) -> None:
        """Until the device has finished. A prefill worker answers when its last step starts."""
        self.engine._call(lambda: jax.block_until_ready(self.llm.engine.runner.cache)).result()


class LinkEnd:
    """One end of a bare link, with as many bytes as 8k tokens of E4B have."""

    def __init__(self) -> None:
        start_jax(0.05)
        self.arrays = jax.device_put([np.full(2**24, i, "bfloat16") for i in range(5)])
        self.links: list[link.Link] = []

    def open(self, streams: int, chunk: int, sends: bool) -> int:
        link.STREAMS, link.CHUNK_BYTES = streams, chunk
        window = link.send_window() if sends else None
        self.links.append(link.Link(jax.devices()[0], "127.0.0.1", window))
        return self.links[-1].port

    def offer(self) -> int:
        return self.links[-1].offer(self.arrays, 10)

    def pull(self, port: int, number: int) -> float:
        """Bytes a second."""
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in self.arrays]
        began = time.monotonic()
        link.wait(arrays := self.links[-1].pull("127.0.0.1", port, number, shapes, 10), began + 10)
        seconds = time.monotonic() - began
        assert np.asarray(arrays[3])[-1] == 3
        return sum(x.nbytes for x in arrays) / seconds


def work(parent: Connection, start: float, kind: type, *args: Any) -> None:
    global START
    START = start
    logging.basicConfig()
    worker = kind(*args)
    while True:
        try:
            method, *arguments = parent.recv()
        except EOFError:
            os._exit(0)
        try:
            parent.send(getattr(worker, method)(*arguments))
        except Exception:
            parent.send(RuntimeError(traceback.format_exc()))


class Remote:
    def __init__(self, deadline: float, *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(theirs, START, *args))
        self._deadline = deadline
        self.process.start()
        theirs.close()

    def send(self, *call: Any) -> None:
        self._pipe.send(call)

    def receive(self) -> Any:
        if not self._pipe.poll(max(self._deadline - time.monotonic(), 0)):
            raise TimeoutError("the time is up")
        if isinstance(result := self._pipe.recv(), Exception):
            raise result
        return result

    def call(self, *call: Any) -> Any:
        self.send(*call)
        return self.receive()


class Pair:
    def __init__(self, sizes: Sizes, layout: str, deadline: float) -> None:
        self.sizes, self.layout = sizes, layout
        self.workers = [
            Remote(deadline, Worker, sizes, role, layout) for role in ("prefill", "decode")
        ]
        for worker, more in zip(self.workers, ([], [(1, PAGE, 1)]), strict=True):
            worker.send("serve", link.STREAMS, link.CHUNK_BYTES)
            worker.send("compile", (1, sizes.lengths[0], 1), *more)

    def await_ready(self) -> None:
        self.prefill, self.decode = (Client(worker.receive()) for worker in self.workers)
        for worker in self.workers:
            worker.receive()
        say(f"{self.layout}: compiled")

    def ask(self, client: Client, prompt: np.ndarray, **fields: Any) -> tuple[float, Any]:
        body = {"prompt": prompt.tolist(), "max_tokens": 1, "temperature": 0, "logprobs": 0}
        start = time.perf_counter()
        reply = client.json(PATH, body | {"return_token_ids": False} | fields)
        return time.perf_counter() - start, reply

    def hold(self, prompt: np.ndarray) -> Any:
        return self.ask(self.prefill, prompt, **{PARAMS: {"do_remote_decode": True}})[1][PARAMS]

    def hand_over(self, prompt: np.ndarray) -> dict[str, float]:
        start, params = time.perf_counter(), self.hold(prompt)
        self.workers[0].call("wait")
        prefill, before = time.perf_counter() - start, metrics(self.decode)
        seconds, reply = self.ask(self.decode, prompt, **{PARAMS: params})
        after = metrics(self.decode)
        if reply["usage"]["prompt_tokens_details"]["cached_tokens"] != len(prompt) - PAGE:
            raise RuntimeError("the pages did not arrive")
        pull, nbytes = (
            after[name] - before[name]
            for name in ("kv_pull_seconds_total", "kv_pulled_bytes_total")
        )
        times = {"prefill": prefill, "hand over": seconds, "its pull": pull}
        return times | {"bytes": nbytes, "logprob": logprob_of(reply)}

    def compare(self, length: int, label: str = "") -> None:
        laps = []
        with suppress(RuntimeError):  # the first pull opens the link
            self.hand_over(fresh(length))
        for _ in range(1 + self.sizes.laps):
            lap = self.hand_over(prompt := fresh(length))
            if not label:
                lap["recompute"], reply = self.ask(self.decode, prompt, cache_salt="own")
                lap["cached"], again = self.ask(self.decode, prompt, cache_salt="own")
                lap["logprob"] -= logprob_of(again)
                assert not reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            laps.append(lap)
        error = max(abs(lap.pop("logprob")) for lap in laps)
        median = {name: statistics.median(lap[name] for lap in laps[1:]) for name in laps[0]}
        nbytes = median.pop("bytes")
        say(
            f"{self.layout}{label}, {length} tokens: "
            + ", ".join(f"{name} {1e3 * seconds:.1f} ms" for name, seconds in median.items())
            + f"; {nbytes / 1e6:.0f} MB at {nbytes / median['its pull'] / 1e9:.2f} GB/s"
            + ("" if label else f"; log-probability within {error:.1e} of that on its own pages")
        )

    def prefill_rate(self, length: int) -> None:
        """Prompts follow one another with no gap on the device, and are released at once."""
        prompts, times = [fresh(length) for _ in range(2 * self.sizes.laps + 2)], []
        for prompt in prompts:
            self.prefill.json(RELEASE_PATH, {"transfer_id": self.hold(prompt)["transfer_id"]})
            times.append(time.perf_counter())
        self.workers[0].call("wait")
        rate = length / statistics.median(np.diff(times[1:]))
        say(f"prefill worker, {length} tokens: {1e3 * length / rate:.1f} ms, {rate:.0f} tokens/s")

    def decode_rate(self) -> None:
        batch, length = self.sizes.batch, self.sizes.lengths[0]
        self.workers[1].call("compile", (batch, PAGE, 2))
        prompts = np.stack([fresh(length) for _ in range(batch)])
        for prompt in prompts:
            self.ask(self.decode, prompt)
        self.workers[1].call("pause")
        seconds = self.workers[1].call("decode_step", prompts)
        say(
            f"decode worker, batch {batch} at {length} tokens: {1e3 * seconds:.2f} ms a step, "
            f"{batch / seconds:.0f} tokens/s"
        )

    def other_link(self, streams: int, mib: float) -> None:
        urls = [worker.call("serve", streams, int(mib * 2**20)) for worker in self.workers]
        self.prefill, self.decode = map(Client, urls)
        self.compare(self.sizes.lengths[0], f" with {streams} streams and chunks of {mib} MiB")


def time_links(deadline: float) -> None:
    ends = sender, receiver = [Remote(deadline, LinkEnd) for _ in range(2)]
    try:
        for streams, mib in ((link.STREAMS, link.CHUNK_BYTES / 2**20), *OTHER_LINKS):
            port, _ = (end.call("open", streams, int(mib * 2**20), end is sender) for end in ends)
            rates = [receiver.call("pull", port, sender.call("offer")) for _ in range(4)]
            say(f"{streams} streams, chunks of {mib} MiB: {np.median(rates[1:]) / 1e9:.2f} GB/s")
    finally:
        for end in ends:
            end.process.kill()


def fresh(length: int) -> np.ndarray:
    return rng.integers(3, 512, length)


def logprob_of(reply: Any) -> float:
    return reply["choices"][0]["logprobs"]["token_logprobs"][0]


def attempt(part: Callable[..., None], *args: Any) -> None:
    try:
        part(*args)
    except Exception:
        say(f"{part.__name__}{args} failed:\n{traceback.format_exc()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check the script on a CPU")
    parser.add_argument("--link", action="store_true", help="time bare links, which takes seconds")
    parser.add_argument("--seconds", type=float, default=300, help="stop after so many")
    args = parser.parse_args()
    sizes = TINY if args.tiny else Sizes()
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        os.environ.pop(name, None)  # each process has its own share
    if args.link:
        return time_links(START + args.seconds)
    pairs = [Pair(sizes, layout, START + args.seconds) for layout in LAYOUTS]

    def measure() -> None:
        for pair in pairs:  # all first, since compiling would take the cores from a pull
            attempt(pair.await_ready)
        for pair in pairs:
            for length in sizes.lengths:
                attempt(pair.compare, length)
        for length in sizes.lengths:
            attempt(pairs[0].prefill_rate, length)
        for other in OTHER_LINKS:
            attempt(pairs[1].other_link, *other)
        attempt(pairs[0].decode_rate)

    thread = threading.Thread(target=measure, daemon=True)
    thread.start()
    thread.join(args.seconds)
    say("the time is up" if thread.is_alive() else "done")
    for worker in (worker for pair in pairs for worker in pair.workers):
        worker.process.kill()


if __name__ == "__main__":
    main()
