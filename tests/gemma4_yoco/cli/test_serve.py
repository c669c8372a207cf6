"""`serve`'s flags for roles, and its replicas behind the real vllm-router."""

import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from gemma4_yoco.bench.client import Client, RequestError
from gemma4_yoco.cli import replicas
from gemma4_yoco.errors import SettingError
from scripts.bench.soak import metrics
from tests.gemma4_yoco.server.test_end_to_end import SIZES


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--kv-peers 127.0.0.1", "needs --role decode"),
        ("--role decode --kv-hold-seconds 5", "needs --role prefill"),
        ("--role decode --kv-peers http://127.0.0.1:1", "is not a host"),
        ("--role decode --kv-peers 127.0.0.1:70000", "is not a host"),
        ("--role prefill --kv-timeout-seconds nan", "above 0"),
        ("--role decode --no-prefix-cache", "needs the prefix cache"),
        ("--role prefill --draft ngram", "no cross-decoder"),
        ("--role prefill -dp 2", "start each worker"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(run, flags, cause):
    result = run("serve", "--port", 0, *flags.split())
    assert result.status == 1 and cause in result.err


@pytest.mark.parametrize(("model", "most"), [("E2B", 0.45), ("E4B", 0.65)])
def test_a_prefill_worker_has_a_part_of_the_weights(run, model, most):
    def plan(role):
        flags = ("--memory", "80GiB", "--max-model-len", 8192, "--role", role, "--json")
        return run("plan", *flags, model=f"random:gemma-4-{model}").records[0]

    prefill, decode = plan("prefill"), plan("decode")
    assert prefill["weight_bytes"] <= most * decode["weight_bytes"]
    assert prefill["kv_cache_bytes"] > decode["kv_cache_bytes"]
    assert prefill["transfer_bytes"] == decode["transfer_bytes"] == decode["sequence_bytes"]


def test_each_replica_gets_its_own_gpus(monkeypatch):
    monkeypatch.setattr(replicas, "visible_gpus", lambda: ["1", "3", "4", "6", "7"])
    assert replicas.gpu_shares(2, 2) == ["1,3", "4,6"]
    with pytest.raises(SettingError, match="3 replicas need 6 GPUs, but there are 5"):
        replicas.gpu_shares(3, 2)


def test_replicas_have_one_address_and_stop_together():
    pytest.importorskip("vllm_router")
    command = f"-m gemma4_yoco serve random:tiny --port 0 -dp 2 --api-key k {SIZES}".split()
    with subprocess.Popen(
        [sys.executable, *command], cwd=Path(__file__).parents[3], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            log = ""
            while "Listening on" not in log:
                log += (line := process.stderr.readline())
                assert line, log
            *workers, router = urls = re.findall(r"http://127.0.0.1:\d+", log)
            check_router(router, [Client(url, "k") for url in workers])
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()
    for url in urls:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))


def check_router(url, workers):
    router = Client(url, "k")
    for text in ("a" * 60, "b" * 60, "c" * 60):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 2, "temperature": 0}
        first, again = (router.json("/v1/chat/completions", body) for _ in range(2))
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 64  # the same replica
        assert first["choices"] == again["choices"]
    assert sum(metrics(worker).get("requests_total 200", 0) for worker in workers) == 6
    assert [each["load"] for each in json.loads(router.text("/get_loads"))["workers"]] == [0, 0]
    with pytest.raises(RequestError, match="401"):
        Client(url).text("/list_workers")
