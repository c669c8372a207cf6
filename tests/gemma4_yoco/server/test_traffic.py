"""`bench --url`."""

import json
import threading
import time

import pytest

from gemma4_yoco.bench.latency import Timing, summarise
from gemma4_yoco.cli import main
from tests.gemma4_yoco.server.scripted import eventually


def bench(server, *flags, model="scripted"):
    url = f"http://127.0.0.1:{server.port}/v1"
    return main(["bench", "--model", model, "--url", url, "--output-len", "3", *map(str, flags)])


def test_percentiles_are_of_each_requests_own_times():
    report = summarise([Timing(i, 2 * i, 2 * i + 4 * (i % 2), 5, 1) for i in range(101)])
    assert report["first_token_seconds"] == {"p50": 50, "p99": 99}
    assert report["per_token_seconds"] == {"p50": 0, "p99": 1}
    assert (report["tokens_per_second"], report["cached_tokens"]) == (505 / 202, 101)


def test_requests_leave_at_the_rate_and_with_the_key(serve, capsys, monkeypatch):
    server, start = serve(api_key="key"), time.perf_counter()
    monkeypatch.setenv("GEMMA4_YOCO_API_KEY", "key")
    assert bench(server, "--requests", 20, "--request-rate", 40, "--prompt-len", 8, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert 0.4 < report["seconds"] < time.perf_counter() - start
    assert (report["completed"], report["cached_tokens"], report["failures"]) == (20, 40, {})
    assert len({tuple(request.prompt) for request in server.service.requests}) == 21


def test_so_many_clients_never_overfill_a_queue_of_that_size(serve, capsys):
    server = serve(max_queue=1)
    submit = server.service.submit
    server.service.submit = lambda request: time.sleep(0.1) or submit(request)
    assert bench(server, "--requests", 6, "--clients", 1, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["first_token_seconds"]["p99"] < report["seconds"] / 2  # timed from its own start


def test_one_request_in_so_many_has_the_extra_fields(server, capsys):
    extra = ["--extra-body", '{"temperature": 1, "presence_penalty": 0.5}', "--extra-every", 3]
    assert bench(server, "--requests", 6, *extra) == 0
    sent = [(r.params.temperature, r.params.presence_penalty) for r in server.service.requests]
    assert sorted(sent[1:]) == [(0, 0)] * 4 + [(1, 0.5)] * 2
    out = capsys.readouterr().out
    assert "4 without the extra fields\nfirst token" in out and "2 with the" in out


def test_one_client_in_so_many_has_the_extra_fields_and_is_timed_apart(serve, capsys):
    server = serve()
    submit = server.service.submit

    def submit_after_the_others(request):
        eventually(lambda: len(server.service.requests) >= 5)  # one is sent before the timing
        time.sleep(0.2)
        submit(request)

    def submit_plain_ones_late(request):
        if request.params.temperature:
            return submit(request)
        threading.Thread(target=submit_after_the_others, args=[request]).start()

    server.service.submit = submit_plain_ones_late
    extra = ["--extra-body", '{"temperature": 1}', "--extra-every", 3, "--json"]
    assert bench(server, "--requests", 6, "--clients", 3, *extra) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["plain"]["completed"], report["extra"]["completed"]) == (2, 4)
    assert report["plain"]["first_token_seconds"]["p50"] >= 0.2


@pytest.mark.parametrize(
    "extra",
    [
        {"response_format": {"type": "json_object"}},
        {"guided_json": {"type": "object"}},
        {
            "messages": [{"role": "user", "content": "Hi"}],
            "tools": [{"type": "function", "function": {"name": "now"}}],
        },
    ],
)
def test_a_load_can_have_a_grammar(server, extra):
    server.service.script = "{}"
    assert bench(server, "--requests", 2, "--extra-body", json.dumps(extra)) == 0
    assert [request.constraint is not None for request in server.service.requests] == [True] * 3


def test_refused_requests_are_counted_and_fail_the_run(serve, capsys):
    server = serve(max_queue=1)
    submit = server.service.submit
    server.service.submit = lambda request: time.sleep(0.2) or submit(request)
    assert bench(server, "--requests", 8) == 1
    out, err = capsys.readouterr()
    assert "p99" in out and "of 8 requests failed: HTTP 429" in err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "other"], "no model other"),
        (["--prompt-len", 4096], "context length"),
        (["--prompt-len", 1, "--prompt-len", 2], "one --prompt-len"),
        (["--request-rate", "nan"], "above 0"),
        (["--request-rate", 1, "--clients", 1], "not both"),
        (["--extra-body", "[]"], "a JSON object"),
        (["--extra-every", 2], "needs --extra-body"),
        (["--extra-every", 3, "--clients", 2, "--extra-body", '{"n": 1}'], "over the 2 clients"),
        (["--page-size", 1], "--page-size has no effect"),
        (["--repeats", 1], "--repeats has no effect"),
        (["--url", "localhost"], "not a URL"),
    ],
)
def test_a_bad_run_ends_with_one_line(server, capsys, flags, cause):
    assert bench(server, *flags) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize("key", ["secret\n", "secret-ключ"])
def test_a_key_that_no_header_can_hold_is_refused_and_not_shown(server, capsys, monkeypatch, key):
    monkeypatch.setenv("GEMMA4_YOCO_API_KEY", key)
    assert bench(server) == 1
    assert capsys.readouterr().err == "error: the API key must be printable ASCII\n"


def test_a_path_is_escaped(server, capsys):
    assert bench(server, "--url", f"http://127.0.0.1:{server.port}/é") == 1
    assert "HTTP 404" in capsys.readouterr().err


def test_a_rate_needs_a_server(capsys):
    assert main(["bench", "--model", "random:tiny", "--request-rate", "1"]) == 1
    assert "needs --url" in capsys.readouterr().err
