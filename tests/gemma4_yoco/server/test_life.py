"""The queue, disconnections, failures, the key, metrics and the drain."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import pytest

from gemma4_yoco.errors import SettingError
from gemma4_yoco.server import run
from gemma4_yoco.server.run import bind
from gemma4_yoco.server.settings import Settings
from tests.gemma4_yoco.server.scripted import eventually


def held(server, **fields):
    """The connection of a request that the engine has, and is not getting on with."""
    before = len(server.service.live)
    connection = server.open("/v1/completions", {"prompt": "a"} | fields)
    eventually(lambda: len(server.service.live) == before + fields.get("n", 1))
    return connection


def error_of(connection, streamed):
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    if streamed:
        text = text.split("data: ")[-2]
    return json.loads(text)["error"]


def test_a_full_queue_gets_429_and_disturbs_nobody(serve):
    server = serve(max_queue=3)
    server.service.hold()
    first = held(server, n=2)
    assert server.fetch("/v1/completions", {"prompt": "a", "n": 2}).status == 429
    second = held(server)
    with pytest.raises(openai.RateLimitError) as raised:
        server.complete()
    assert raised.value.response.headers["retry-after"] == "1"
    assert (server.metric("held"), server.metric('requests_total{status="429"}')) == (3, 2)

    server.service.tokens.release(1000)
    for connection in (first, second):
        assert json.load(connection.getresponse())["choices"][0]["text"] == "Hello"
        connection.close()
    assert len(server.complete(n=3).choices) == 3


def test_a_client_that_leaves_frees_its_place(serve, streamed):
    server = serve()
    server.service.hold()
    held(server, n=2, stream=streamed).close()
    eventually(lambda: server.metric('requests_total{status="499"}') == 1)
    assert not server.service.live and server.metric("held") == 0


def not_reading(server, streamed, tokens=999, send_buffer=4096):
    """A client whose reply is larger than the buffers on its way."""
    server.service.script = "a" * 1000
    server.server.servers[0].sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_buffer)
    fields = {"prompt": "a", "n": 8, "max_tokens": tokens, "logprobs": 3, "stream": streamed}
    body = json.dumps(fields)
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", server.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}"
    client.sendall(f"{head}\r\n\r\n{body}".encode())
    eventually(lambda: len(server.service.requests) == 8)
    return client


def test_a_client_that_stops_reading_gives_up_its_places(serve):
    server = serve(max_queue=8)
    eventually(lambda: server.server.started)
    with not_reading(server, streamed=True):
        eventually(lambda: server.metric("held") == 0)
        assert server.metric('requests_total{status="200"}') == 0  # its reply is still waiting
        assert len(server.complete(n=8, max_tokens=1).choices) == 8
    eventually(lambda: server.metric("held") == 0)


def test_a_client_that_stops_reading_is_dropped(serve, streamed, monkeypatch, caplog):
    monkeypatch.setattr(run, "STALL_SECONDS", 0.2)
    server = serve()
    eventually(lambda: server.server.started)
    with not_reading(server, streamed):
        state = server.server.server_state
        eventually(lambda: not (state.connections or state.tasks))
    assert server.metric(f'requests_total{{status="{499 if streamed else 200}"}}') == 1
    assert not caplog.records


def test_a_client_that_leaves_a_little_unread_is_dropped_too(serve, monkeypatch):
    monkeypatch.setattr(run, "STALL_SECONDS", 0.2)
    server = serve()
    eventually(lambda: server.server.started)
    with not_reading(server, streamed=False, tokens=50):
        eventually(lambda: not server.server.server_state.connections)


@pytest.mark.skipif(not hasattr(socket, "TCP_NOTSENT_LOWAT"), reason="the kernel hides progress")
def test_a_client_that_reads_slowly_is_kept(serve, monkeypatch):
    monkeypatch.setattr(run, "STALL_SECONDS", 2)
    server = serve()
    eventually(lambda: server.server.started)
    with not_reading(server, streamed=True, send_buffer=2**20) as client:
        for _ in range(100):
            client.recv(4096, socket.MSG_WAITALL)
            time.sleep(0.03)
        assert server.server.server_state.connections


def test_a_client_that_leaves_half_way_through_its_body_is_no_fault(serve, caplog):
    server = serve()
    server.open("/v1/completions", b"{", {"Content-Length": 99}).close()
    eventually(lambda: server.metric('requests_total{status="499"}') == 1)
    assert not caplog.records


def test_a_stop_string_ends_the_sequence_in_the_engine(serve):
    server = serve()
    server.service.hold()
    server.service.tokens.release(2)
    assert server.complete(stop="e").choices[0].text == "H"
    assert not server.service.live


def test_a_failed_sequence_ends_its_request_alone(serve, streamed):
    server = serve()
    server.service.hold()
    failing, other = held(server, n=2, stream=streamed), held(server)
    server.service.requests[0].on_error(ValueError("a secret"))
    error = error_of(failing, streamed)
    assert error["type"] == "server_error" and "secret" not in error["message"]
    assert server.service.live == {server.service.requests[2]}
    other.close()


def test_a_failed_engine_is_unhealthy_and_stops_the_server(serve):
    server = serve()
    assert server.fetch("/health").status == 200
    server.service.failure = RuntimeError()
    with pytest.raises(Exception, match="engine has failed"):
        server.server.config.app.state.dispatcher.check_health()
    eventually(lambda: not server.server.servers[0].is_serving())


def test_a_failed_engines_requests_get_503_and_log_nothing_more(serve, caplog):
    server = serve()
    server.service.hold()
    connection = held(server)
    server.service.failure = RuntimeError()
    server.service.requests[0].on_error(server.service.failure)
    assert connection.getresponse().status == 503 and not caplog.records
    connection.close()


def test_the_key_guards_all_but_health(serve):
    server = serve(api_key="key", served_model_name="a/b")
    assert server.client.models.retrieve("a/b") == server.client.models.list().data[0]
    assert server.fetch("/health").status == 200
    for path, body in (("/v1/models", None), ("/metrics", None), ("/v1/completions", b"{")):
        for header in ("", "key", "Bearer", "Bearer kéy", "Basic key"):
            assert server.fetch(path, body, {"Authorization": header}).status == 401


@pytest.mark.parametrize("setting", [{"api_key": ""}, {"max_queue": 0}, {"drain_seconds": -1}])
def test_a_bad_setting_is_refused(setting):
    with pytest.raises(SettingError):
        Settings(**setting)


def test_a_port_in_use_is_refused(server):
    with pytest.raises(SettingError, match="cannot listen"):
        bind("127.0.0.1", server.port)


def test_metrics_count_latency_and_pass_on_the_engines(serve):
    server = serve()
    server.complete(n=2)
    counts = {"first_token": 2, "per_token": 2, "request": 1}
    assert {name: server.metric(f"{name}_seconds_count") for name in counts} == counts
    assert server.metric('free_pages{group="global"}') == 9
    assert server.metric("skipped_rows_total") == 7


def test_the_drain_finishes_what_it_has_and_takes_no_more(serve):
    server = serve()
    server.service.hold()
    connection = held(server)
    server.server.should_exit = True
    eventually(lambda: not server.server.servers[0].is_serving())
    with pytest.raises(ConnectionRefusedError):
        server.fetch("/health")
    server.service.tokens.release(1000)
    assert json.load(connection.getresponse())["choices"][0]["text"] == "Hello"
    connection.close()


def test_a_request_that_outlasts_the_drain_is_told_so(serve, streamed):
    server = serve(drain_seconds=0)
    server.service.hold()
    connection = held(server, stream=streamed)
    server.server.should_exit = True
    assert "shutting down" in error_of(connection, streamed)["message"]
    assert not server.service.live


def test_a_body_that_outlasts_the_drain_is_told_so(serve):
    server = serve(drain_seconds=0)
    connection = server.open("/v1/completions", b"{", {"Content-Length": 99})
    eventually(lambda: server.server.server_state.tasks)
    server.server.should_exit = True
    assert "shutting down" in error_of(connection, streamed=False)["message"]


def test_the_other_commands_run_without_the_servers_packages():
    script = """
import sys
sys.modules.update(dict.fromkeys(["fastapi", "starlette", "uvicorn", "llguidance"]))
import gemma4_yoco.bench.run, gemma4_yoco.bench.traffic, gemma4_yoco.cli
sys.exit(gemma4_yoco.cli.main(["serve", "--model", "random:tiny"]))
"""
    root = Path(__file__).parents[3]
    result = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True)
    assert (result.returncode, result.stderr) == (1, b"error: serving needs the package uvicorn\n")
