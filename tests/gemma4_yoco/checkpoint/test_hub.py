"""The real hub client, against a small server that speaks the hub's protocol."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jax
import numpy as np
import pytest
from huggingface_hub import constants

from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.checkpoint.safetensors_files import INDEX
from gemma4_yoco.errors import CheckpointError

LLAMA = Path(__file__).parents[2] / "goldens" / "llama"
COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        name = path.rpartition("/")[2]
        if "/acme/absent" in path:
            self.reply(404, error="RepoNotFound")
        elif "/revision/" in path or path.endswith("/models/acme/model"):
            siblings = [{"rfilename": name} for name in files]
            self.reply(200, json.dumps({"id": "x", "sha": COMMIT, "siblings": siblings}).encode())
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(body), "oid": digest(body)}
                for name, body in files.items()
            ]
            self.reply(200, json.dumps(tree).encode())
        elif "/acme/gated" in path:  # anyone may list a gated repository's files
            self.reply(401, error="GatedRepo")
        elif name in files:
            self.server.requested.add(name)
            self.reply(200, files[name])
        else:
            self.reply(404, error="EntryNotFound")

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{digest(body)}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(body):
    return hashlib.sha1(body).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {file.name: file.read_bytes() for file in LLAMA.iterdir()}
    server.requested = set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def assert_is_llama(checkpoint):
    expected = open_checkpoint(LLAMA).load("float32")
    jax.tree.map(np.testing.assert_array_equal, checkpoint.load("float32"), expected)


def test_only_the_needed_files_are_fetched_when_needed_and_silently(hub, capfd):
    checkpoint = open_checkpoint("acme/model")
    assert hub.requested == {"config.json", "generation_config.json"}
    assert_is_llama(checkpoint)
    assert hub.requested == {"config.json", "generation_config.json", "model.safetensors"}
    assert capfd.readouterr() == ("", "")


def test_the_index_says_which_shards_to_fetch(hub):
    hub.files["shard.safetensors"] = hub.files.pop("model.safetensors")
    hub.files[INDEX] = json.dumps({"weight_map": {"lm_head.weight": "shard.safetensors"}}).encode()
    assert_is_llama(open_checkpoint("acme/model"))
    assert "golden.safetensors" not in hub.requested


def test_a_cached_model_loads_when_the_hub_is_down(hub):
    open_checkpoint("acme/model").load("float32")
    stop(hub)
    assert_is_llama(open_checkpoint("acme/model"))
    with pytest.raises(CheckpointError, match=r"\Aacme/other .*cannot be reached.*\Z"):
        open_checkpoint("acme/other")


@pytest.mark.parametrize(
    ("model", "cause"),
    [("acme/absent", "is neither a folder nor on the hub"), ("acme/gated", "is gated")],
)
def test_a_refusal_is_one_line(hub, model, cause):
    with pytest.raises(CheckpointError, match=rf"\A{model} {cause}.*\Z"):
        open_checkpoint(model)


def test_a_repository_without_safetensors_says_so(hub):
    del hub.files["model.safetensors"]
    with pytest.raises(CheckpointError, match=r"model\.safetensors is not on the hub"):
        open_checkpoint("acme/model").load("float32")
