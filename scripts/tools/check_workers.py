"""Checks prefill and decode workers behind vllm-router against one server, all on loopback.

`parity` sends prompts through two workers of each role. `soak` does so from many clients, of which
some leave, while one prefill worker is killed and the other is paused. Flags that it does not know
go to every server, after its own small sizes.
"""

import argparse
import json
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from gemma4_yoco.bench.client import Client, RequestError

type Json = dict[str, Any]

PATH = "/v1/completions"
SIZES = "--dtype float32 --max-model-len 512 --max-num-seqs 2 --max-batch-tokens 16"
RETRIES = "--retry-max-retries 10 --disable-circuit-breaker --health-check-endpoint /liveness"
LONGEST = 160


class Server(NamedTuple):
    process: subprocess.Popen[str]
    url: str

    def metrics(self) -> Counter[str]:
        families = text_string_to_metric_families(Client(self.url).text("/metrics"))
        found: Any = {
            " ".join([each.name.removeprefix("gemma4_yoco_"), *each.labels.values()]): each.value
            for family in families
            for each in family.samples
        }
        return Counter(found)

    def busy(self) -> Json:
        """The pages and places that are taken."""
        now = self.metrics()
        taken = {name: now[name] - now[f"free_{name}"] for name in now if name.startswith("pages ")}
        taken |= {name: now[name] for name in ("held", "running", "waiting", "kv_held")}
        return {name: count for name, count in taken.items() if count}


class Cluster(ExitStack):
    """Processes that are killed when it closes."""

    def serve(self, *flags: str) -> Server:
        process = self._start("gemma4_yoco", "serve", "--port=0", *flags, stderr=subprocess.PIPE)
        assert process.stderr is not None
        log = ""
        for line in process.stderr:
            if line.startswith("Listening on "):
                threading.Thread(target=_relay, args=[process.stderr], daemon=True).start()
                return Server(process, line.split()[-1])
            log += line
        raise RuntimeError(log)

    def route(self, prefills: Iterable[str], decodes: Iterable[str], *flags: str) -> str:
        return self._router(
            "--vllm-pd-disaggregation",
            *(f"--prefill={url}" for url in prefills),
            *(f"--decode={url}" for url in decodes),
            *flags,
        )

    def retry(self, url: str) -> str:
        """A plain router before one with roles, which itself never tries a second worker."""
        return self._router(f"--worker-urls={url}", *RETRIES.split())

    def _router(self, *flags: str) -> str:
        port = _free_port()
        process = self._start(
            "vllm_router.launch_router",
            *(f"--port={port}", f"--prometheus-port={_free_port()}"),
            *("--worker-startup-check-interval=1", *flags),
            stdout=subprocess.DEVNULL,
        )
        url = f"http://127.0.0.1:{port}"
        while process.poll() is None:
            with suppress(RequestError):
                Client(url).text("/health")
                return url
            time.sleep(0.05)
        raise RuntimeError("the router has ended")

    def _start(self, *command: str, **streams: Any) -> subprocess.Popen[str]:
        process = subprocess.Popen([sys.executable, "-m", *command], text=True, **streams)
        self.callback(process.wait)
        self.callback(process.kill)
        return process


def _relay(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, end="", file=sys.stderr)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def with_tokenizer(model: Path, parent: Path) -> Path:
    """A copy of a checkpoint that has no tokenizer, with one of ASCII, since a server needs one."""
    copy = shutil.copytree(model, parent / model.name)
    vocab = {chr(code): code for code in range(128)}
    spec = {"model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}}
    spec["decoder"] = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    (copy / "tokenizer.json").write_text(json.dumps(spec | {"added_tokens": []}))
    (copy / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    return copy


def request(number: int, vocab: int) -> Json:
    """Prompts share their starts. Some are sampled, some have two choices, and some two prompts."""
    rng, ids = random.Random(number), range(vocab)

    def prompt() -> list[int]:
        stem = random.Random(rng.randrange(4)).choices(ids, k=rng.randint(0, LONGEST // 2))
        return stem + rng.choices(ids, k=rng.randint(1, LONGEST // 2))

    body: Json = {"prompt": [prompt() for _ in range(rng.choice([1, 1, 1, 2]))], "seed": number}
    body |= {"max_tokens": rng.randint(1, 12), "ignore_eos": True, "return_token_ids": True}
    return body | rng.choice([{"temperature": 0}, {"temperature": 1}, {"temperature": 1, "n": 2}])


def tokens(client: Client, body: Json, streamed: bool = False) -> dict[int, list[int]]:
    """Each choice's."""
    by_choice: dict[int, list[int]] = {}
    for reply in client.stream(PATH, body) if streamed else [client.json(PATH, body)]:
        for choice in reply["choices"]:
            by_choice.setdefault(choice["index"], []).extend(choice["token_ids"])
    return by_choice


def wait_until(condition: Callable[[], object], seconds: float = 30) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def check(args: argparse.Namespace, flags: list[str], cluster: Cluster) -> Json:
    if (model := Path(args.model)).is_dir() and not (model / "tokenizer.json").exists():
        model = with_tokenizer(model, Path(cluster.enter_context(TemporaryDirectory())))

    def serve(more: str = "") -> Server:
        return cluster.serve(str(model), *SIZES.split(), *flags, *more.split())

    single = serve()
    vocab = Client(single.url).json("/v1/models")["data"][0]["vocab_size"]
    bodies = [request(number, vocab) for number in range(args.requests)]
    with ThreadPoolExecutor(args.clients) as threads:
        expected = list(threads.map(lambda body: tokens(Client(single.url), body), bodies))
    single.process.kill()

    layouts = ("--kv-layout page-major", "--kv-layout layer-major")
    prefills = [serve(f"--role prefill --kv-hold-seconds 8 {layout}") for layout in layouts]
    decodes = [serve(f"--role decode --kv-timeout-seconds 2 {layout}") for layout in layouts]
    health = "--health-check-interval-secs=1", "--health-failure-threshold=1"
    urls = ([each.url for each in role] for role in (prefills, decodes))
    url = cluster.route(*urls, "--policy=random", *health, "--health-check-timeout-secs=60")
    router = Client(cluster.retry(url) if args.check == "soak" else url)
    outcomes, killed = list[str](), threading.Event()

    def visit(number: int) -> None:
        body, streamed = bodies[number], number % 2 == 1
        if args.check == "soak" and number % 10 in (0, 5):
            with suppress(RequestError):
                leave(router, body | {"max_tokens": 64}, streamed)
            return outcomes.append("left")
        try:
            got = tokens(router, body, streamed)
            outcomes.append("right" if got == expected[number] else "wrong")
        except RequestError as error:
            outcomes.append(f"failed: {error}")

    def upset(worker: Server, after: float, how: signal.Signals) -> None:
        """Picks a moment when it holds pages, so that a pull is caught."""
        wait_until(lambda: len(outcomes) > args.requests * after, 600)
        wait_until(lambda: worker.metrics()["kv_held"] > 1, 10)
        killed.set()
        worker.process.send_signal(how)

    with ThreadPoolExecutor(args.clients) as threads:
        visits = threads.map(visit, range(args.requests))
        if args.check == "soak":
            upset(prefills[0], 1 / 4, signal.SIGKILL)
            upset(prefills[1], 1 / 2, signal.SIGSTOP)
            time.sleep(5)
            prefills[1].process.send_signal(signal.SIGCONT)
        list(visits)

    alive = [each for each in prefills + decodes if each.process.poll() is None]
    wait_until(lambda: not any(each.busy() for each in alive))
    totals = sum((each.metrics() for each in alive), Counter[str]())
    faults = [each for each in set(outcomes) if each.startswith(("wrong", "failed"))]
    faults += [f"{each.url} still has {busy}" for each in alive if (busy := each.busy())]
    if len(alive) != 4 - killed.is_set():
        faults.append("a worker has ended")
    if not all(each.metrics()["kv_pulled_tokens_total"] for each in decodes):
        faults.append("a decode worker pulled nothing")
    if bool(totals["kv_failed_pulls_total"]) != killed.is_set():
        faults.append(f"{totals['kv_failed_pulls_total']} pulls failed")
    counts = {name: round(total, 1) for name, total in totals.items() if name.startswith("kv_")}
    return {"requests": Counter(outcomes), **counts, "faults": faults}


def leave(client: Client, body: Json, streamed: bool) -> None:
    if streamed:
        with closing(client.stream(PATH, body)) as chunks:
            next(chunks)
    else:
        with client.send(PATH, body):
            time.sleep(random.Random(body["seed"]).random() / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("check", choices=["parity", "soak"])
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--clients", type=int, default=16)
    with Cluster() as cluster:
        report = check(*parser.parse_known_args(), cluster)
    print(json.dumps(report, indent=1))
    sys.exit(bool(report["faults"]))


if __name__ == "__main__":
    main()
