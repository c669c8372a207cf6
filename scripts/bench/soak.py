"""Soaks an otherwise idle server: many clients at once, of which some leave and some stall.

It fails if a request is lost or cut short, if an abandoned one runs on, if a page is still held at
the end, or if the server's memory grows during the second half.
"""

import argparse
import json
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from gemma4_yoco.bench.client import Client, RequestError

PATH = "/v1/completions"
LEAVES_EVERY = 10
STALLS_EVERY, STALLED_TOKENS = 25, 64
STEMS, STEM_LEN = 8, 80  # prompts share their starts, so that the prefix cache is soaked too
LONGEST = STEM_LEN + 40
KINDS: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"frequency_penalty": 0.5},
    {"logprobs": 5, "logit_bias": {"9": 2}},
    {"structured_outputs": {"regex": "[0-9]{1000}"}, "ignore_eos": False},  # it never gets to end
]


def metrics(client: Client) -> dict[str, float]:
    families = text_string_to_metric_families(client.text("/metrics"))
    return {
        " ".join([sample.name.removeprefix("gemma4_yoco_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def settled(client: Client, seconds: float = 10) -> dict[str, float]:
    """The metrics once the server is idle, or after it has had time to be."""
    deadline = time.monotonic() + seconds
    while any(busy(now := metrics(client)).values()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return now


def wait_until_compiled(client: Client) -> None:
    while metrics(client)["compiling"]:
        time.sleep(0.2)


def busy(now: dict[str, float]) -> dict[str, float]:
    pages = {name: now[name] - now[f"free_{name}"] for name in now if name.startswith("pages ")}
    return pages | {name: now[name] for name in ("held", "running", "waiting")}


def visit(client: Client, card: dict[str, Any], number: int, stall_seconds: float) -> int:
    """Makes one request, and returns how many tokens it was given."""
    rng, ids = random.Random(number), range(card["vocab_size"])
    stem = random.Random(rng.randrange(STEMS)).choices(ids, k=rng.randint(0, STEM_LEN))
    prompt = stem + rng.choices(ids, k=rng.randint(1, LONGEST - STEM_LEN))
    body = {"prompt": prompt, "ignore_eos": True, "seed": number}
    streamed = rng.random() < 0.5

    if number % LEAVES_EVERY == 0:
        body["max_tokens"] = card["max_model_len"] - LONGEST
        if streamed:
            with closing(client.stream(PATH, body)) as chunks:
                next(chunks)
        else:
            with client.send(PATH, body):
                time.sleep(rng.random() / 20)
        return 0

    count, n = rng.randint(1, 16), rng.choice([1, 1, 1, 2])
    body |= {"max_tokens": count, "n": n, "logprobs": 0}
    body |= rng.choice(KINDS)
    if number % STALLS_EVERY == 1:  # it stops reading a large reply, and later wants all of it
        count = STALLED_TOKENS
        chunks = client.stream(PATH, body | {"max_tokens": count, "logprobs": 20})
        replies = [next(chunks)]
        time.sleep(stall_seconds)
        replies += chunks
    else:
        replies = list(client.stream(PATH, body)) if streamed else [client.json(PATH, body)]
    tokens = [0] * n
    for choice in (choice for reply in replies for choice in reply["choices"]):
        tokens[choice["index"]] += len(choice["logprobs"]["tokens"])
    if tokens != [count] * n or replies[-1]["usage"]["prompt_tokens"] != len(prompt):
        raise RequestError(f"request {number} asked for {n} of {count} tokens, and got {tokens}")
    return count * n


def soak(
    client: Client, requests: int, clients: int, max_growth: float, stall_seconds: float = 2
) -> dict[str, Any]:
    [card] = client.json("/v1/models")["data"]
    wait_until_compiled(client)  # which takes memory
    marks, futures, start = [settled(client)], [], time.perf_counter()
    for half in (range(requests // 2), range(requests // 2, requests)):
        with ThreadPoolExecutor(clients) as threads:
            futures += [threads.submit(visit, client, card, n, stall_seconds) for n in half]
        marks.append(settled(client))
    seconds = time.perf_counter() - start

    def change(name: str) -> int:
        return int(marks[-1].get(name, 0) - marks[0].get(name, 0))

    faults = [repr(error) for future in futures if (error := future.exception())]
    delivered = sum(future.result() for future in futures if not future.exception())
    leavers = len(range(0, requests, LEAVES_EVERY))
    counted = change("requests_total 200"), change("requests_total 499")
    if counted != (requests - leavers, leavers):
        faults.append(f"the server counted {counted[0]} replies and {counted[1]} disconnections")
    wasted = change("generated_tokens_total") - delivered
    if wasted > leavers * (card["max_model_len"] - LONGEST) / 2:
        faults.append(f"abandoned requests ran on for {wasted} tokens")
    faults += [f"{name} is still {count:.0f}" for name, count in busy(marks[-1]).items() if count]
    memory = [mark["process_resident_memory_bytes"] / 2**20 for mark in marks]
    if memory[2] - memory[1] > max_growth:
        faults.append(f"memory grew by {memory[2] - memory[1]:.0f} MiB in the second half")
    return {
        "requests": requests,
        "clients": clients,
        "disconnected": leavers,
        "stalled": len(range(1, requests, STALLS_EVERY)),
        "seconds": seconds,
        "delivered_tokens": delivered,
        "abandoned_tokens": wasted,
        "cached_tokens": change("cached_tokens_total"),
        "preemptions": change("preemptions_total"),
        "resident_mib": dict(zip(("start", "middle", "end"), memory, strict=True)),
        "faults": faults,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="of a server on Linux, with a context of 256 tokens or more")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--max-growth", type=float, default=16, help="in MiB")
    parser.add_argument("--stall-seconds", type=float, default=2, help="the server allows 60")
    args = parser.parse_args()
    client = Client(args.url, os.environ.get("GEMMA4_YOCO_API_KEY"))
    report = soak(client, args.requests, args.clients, args.max_growth, args.stall_seconds)
    print(json.dumps(report, indent=1))
    sys.exit(bool(report["faults"]))


if __name__ == "__main__":
    main()
