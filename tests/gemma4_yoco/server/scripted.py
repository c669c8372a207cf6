"""A stand-in for `AsyncEngine` whose model says what a test tells it to, and a server around it."""

import http.client
import json
import threading
import time
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from gemma4_yoco.engine.async_engine import Stats, Token
from gemma4_yoco.media.processor import MediaProcessor
from gemma4_yoco.sampling.params import GenerationDefaults
from gemma4_yoco.sampling.validation import params_for
from gemma4_yoco.server.run import Server, bind
from gemma4_yoco.server.settings import Settings

EOS = 1


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


class Scripted:
    """Says `script` and then a stop id. Where a mask forbids that, it takes } or the lowest id."""

    name, max_model_len, loras = "scripted", 2048, ()
    media = MediaProcessor()
    defaults = GenerationDefaults(stop_ids=(EOS,))

    def __init__(self, tokenizer, vocab_size=300):
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        self.failure, self.script = None, "Hello"
        self.requests, self.live = [], set()
        self.tokens = threading.Semaphore(10**9)  # see `hold`

    def hold(self):
        """From now on, each token waits for a `tokens.release()`."""
        self.tokens = threading.Semaphore(0)

    def write_until(self, script, stop):
        """Takes this script, and holds it where the text `stop` would begin."""
        self.script = script
        self.hold()
        self.tokens.release(len(self.tokenizer.encode_rendered(script.partition(stop)[0])))

    def prepare(self, prompt, params):
        """It has no programs to compile."""

    def submit(self, request):
        params_for(1, request.params, self.defaults, self.vocab_size)
        request.lora = request.prompt.lora
        request.cache_salt, request.prompt = (
            request.prompt.cache_salt,
            request.prompt.token_ids.tolist(),
        )
        self.requests.append(request)
        self.live.add(request)
        threading.Thread(target=self._say, args=(request, self.script), daemon=True).start()

    def cancel(self, request):
        self.live.discard(request)

    def stats(self):
        pages = {"pages": {"global": 9}, "free_pages": {"global": 9 - len(self.live)}}
        return Stats(running=len(self.live), waiting=0, skipped_rows=7, **pages)

    def _say(self, request, script):
        def token(token_id, finish_reason=None):
            top = {token_id: -0.5, 3: -2.0, 4: -np.inf}
            top = dict(list(top.items())[: request.params.logprobs or 0])
            return Token(token_id, -0.5, top, finish_reason)

        request.cached_tokens = len(request.prompt) // 4
        if request.params.prompt_logprobs is not None:
            request.prompt_tokens = [token(i) for i in request.prompt[1:]]
        ids = self.tokenizer.encode_rendered(script) if isinstance(script, str) else script
        for at in range(request.params.max_tokens):
            while not self.tokens.acquire(timeout=0.01) and request in self.live:
                pass
            if request not in self.live:
                return
            token_id = ids[at] if at < len(ids) else EOS
            if constraint := request.constraint:
                if token_id not in (options := allowed(constraint.mask())):
                    brace = self.tokenizer.token_id("}")
                    token_id, ids = brace if brace in options else int(options[0]), []
                constraint.accept(token_id)
            last = "length" if at + 1 == request.params.max_tokens else None
            reason = "stop" if token_id == EOS else last
            if reason:
                self.live.discard(request)
            request.on_token(token(token_id, reason))


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Running:
    def __init__(self, service, server, port):
        self.service, self.server, self.port = service, server, port
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=0, timeout=60
        )

    def open(self, path, body=None, headers=(), **options):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, dict(headers), **options)
        return connection

    def fetch(self, *args, **options):
        connection = self.open(*args, **options)
        try:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def metric(self, name):
        lines = (line.rpartition(" ") for line in self.fetch("/metrics").text.splitlines())
        return next((float(value) for key, _, value in lines if key == f"gemma4_yoco_{name}"), 0)

    def complete(self, prompt="Hi", **fields):
        return self.client.completions.create(model=self.service.name, prompt=prompt, **fields)

    def chat(self, messages="Hi", *, streamed=False, **fields):
        """The whole reply. If `streamed`, it is what the client makes of the chunks."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        fields |= {"model": self.service.name, "messages": messages}
        if not streamed:
            return self.client.chat.completions.create(**fields)
        state = ChatCompletionStreamState()
        usage = {"include_usage": True}
        for chunk in self.client.chat.completions.create(
            **fields, stream=True, stream_options=usage
        ):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot


@contextmanager
def running(service, role=None, **settings):
    server = Server(service, Settings(**settings), role)
    with bind("127.0.0.1", 0) as bound:
        bound.listen(server.config.backlog)
        handle = Running(service, server, bound.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([bound],), daemon=True)
        thread.start()
        try:
            yield handle
        finally:
            handle.client.close()
            server.should_exit = True
            thread.join()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
