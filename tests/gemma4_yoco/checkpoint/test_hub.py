"""The real hub client, against a small server that speaks the hub's protocol."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import jax
import numpy as np
import pytest
from huggingface_hub import constants

from gemma4_yoco import load
from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.checkpoint.gguf_file import read_header
from gemma4_yoco.checkpoint.safetensors_files import INDEX
from gemma4_yoco.cli import main
from gemma4_yoco.engine.adapters import _model_name, plan_adapters
from gemma4_yoco.errors import CheckpointError, SettingError
from tests.gemma4_yoco.checkpoint.test_gguf import retyped
from tests.gemma4_yoco.goldens import QUANTIZED, assert_same_weights

LLAMA = Path(__file__).parents[2] / "goldens" / "llama"
COMMIT, NEWER = "c" * 40, "d" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        asked = re.search(r"/(?:revision|tree|resolve)/([^/]+)", path)
        revision = unquote(asked[1]) if asked else "main"
        self.commit = self.server.refs.get(revision, revision)
        files = self.server.commits.get(self.commit)
        if "/acme/absent" in path:
            self.reply(404, error="RepoNotFound")
        elif files is None:
            self.reply(404, error="RevisionNotFound")
        elif "/revision/" in path or path.endswith("/models/acme/model"):
            siblings = [{"rfilename": name} for name in files]
            info = {"id": "x", "sha": self.commit, "siblings": siblings}
            self.reply(200, json.dumps(info).encode())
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
        self.send_header("X-Repo-Commit", self.commit)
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
    server.commits, server.refs = {COMMIT: server.files}, {"main": COMMIT}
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


def push(hub):
    """Moves `main` to a commit with another config."""
    config = json.loads(hub.files["config.json"]) | {"rms_norm_eps": 0.5}
    hub.commits[NEWER] = hub.files | {"config.json": json.dumps(config).encode()}
    hub.refs["main"] = NEWER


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


@pytest.mark.parametrize("revision", ["v1", "refs/pr/1", COMMIT])
def test_a_revision_pins_a_commit_online_and_offline(hub, revision):
    hub.refs |= {"v1": COMMIT, "refs/pr/1": COMMIT}
    push(hub)
    assert open_checkpoint("acme/model").commit == NEWER
    assert load("acme/model", revision=revision).config == open_checkpoint(LLAMA).config
    stop(hub)
    pinned = open_checkpoint("acme/model", revision=revision)
    assert pinned.commit == COMMIT
    assert_is_llama(pinned)


def test_convert_takes_a_revision(hub, tmp_path):
    push(hub)
    out = tmp_path / "out"
    assert main(["convert", "--model=acme/model", f"--revision={COMMIT}", f"--output={out}"]) == 0
    assert open_checkpoint(out).config == open_checkpoint(LLAMA).config


@pytest.mark.parametrize(
    ("model", "revision", "error", "cause"),
    [
        ("acme/model", "v9", CheckpointError, "'v9' .* no such branch, tag or commit"),
        ("acme/model", "", SettingError, "must name a branch"),
        ("acme/model", "../main", SettingError, "must name a branch"),
        ("acme/model", 1, SettingError, "must name a branch"),
        (LLAMA, "main", SettingError, "needs a hub id, but .* is a folder"),
        (LLAMA / "config.json", "main", SettingError, "needs a hub id, but .* is a file"),
        ("random:SmolLM2-135M", "main", SettingError, "needs a hub id, but .* is a preset"),
    ],
)
def test_a_revision_that_cannot_be_used_is_refused(hub, model, revision, error, cause):
    with pytest.raises(error, match=rf"\A.*{cause}.*\Z"):
        open_checkpoint(model, revision=revision)


def test_planning_for_a_newer_commit_leaves_the_cached_one_to_load_offline(hub):
    load("acme/model")
    push(hub)
    assert main(["plan", "--model", "acme/model"]) == 0
    assert open_checkpoint("acme/model").commit == NEWER
    stop(hub)
    assert_is_llama(open_checkpoint("acme/model"))


def test_a_failed_download_leaves_the_cached_commit_to_load_offline(hub):
    load("acme/model")
    push(hub)
    del hub.commits[NEWER]["model.safetensors"]
    with pytest.raises(CheckpointError, match="is not on the hub"):
        load("acme/model")
    stop(hub)
    assert_is_llama(open_checkpoint("acme/model"))


def test_the_commit_that_was_last_loaded_is_the_one_offline(hub):
    load("acme/model")
    push(hub)
    load("acme/model")
    stop(hub)
    assert load("acme/model").config.norm_eps == 0.5


def test_a_model_that_was_only_opened_opens_offline(hub):
    open_checkpoint("acme/model")
    stop(hub)
    assert open_checkpoint("acme/model").commit == COMMIT


def test_an_adapter_on_the_hub_is_merged_into_its_base(hub, monkeypatch):
    monkeypatch.chdir(LLAMA.parent)  # where the base that it names is
    folder = Path("tuning", "rslora")
    hub.files.clear()
    hub.files.update({file.name: file.read_bytes() for file in folder.iterdir()})
    assert_same_weights(load("acme/model"), load(folder))
    assert hub.requested == {"adapter_config.json", "adapter_model.safetensors"}


@pytest.mark.parametrize("copy", ["-GGUF:Q4_K_M", "-AWQ-4bit", "-NVFP4", "-FP8-block"])
def test_a_quantised_copy_is_the_base_of_its_models_adapters(copy):
    assert _model_name(f"other/Model-it{copy}") == _model_name("acme/model-it") == "model-it"


@pytest.mark.parametrize("base", ["unsloth/Model-unsloth-bnb-4bit", "acme/model-it"])
def test_an_adapter_for_another_hub_model_is_refused_but_not_for_a_copy(hub, tmp_path, base):
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "base_model_name_or_path": base}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    model = open_checkpoint("acme/model")
    if base.endswith("-it"):
        with pytest.raises(CheckpointError, match="trained on acme/model-it, but the model is"):
            plan_adapters({"a": tmp_path}, model, 1)
    else:
        assert list(plan_adapters({"a": tmp_path}, model, 1).by_name) == ["a"]


@pytest.fixture
def gguf_hub(hub):
    hub.files.clear()
    hub.files |= {file.name: file.read_bytes() for file in QUANTIZED.glob("*.gguf")}
    return hub


def test_a_gguf_file_is_chosen_by_its_type_and_opens_before_it_is_downloaded(gguf_hub, tmp_path):
    checkpoint, expected = open_checkpoint("acme/model:Q4_0"), load(QUANTIZED / "tiny-q4_0.gguf")
    assert checkpoint.config == expected.config and not any(tmp_path.rglob("*.gguf"))
    assert_same_weights(load("acme/model:Q4_0"), expected)
    assert gguf_hub.requested == {"tiny-q4_0.gguf"}
    stop(gguf_hub)
    assert_same_weights(load("acme/model:q4_0"), expected)


def test_a_gguf_type_is_refused_before_its_file_is_downloaded(gguf_hub, tmp_path):
    file = gguf_hub.files["tiny-q4_0.gguf"]
    gguf_hub.files["tiny-q4_0.gguf"] = retyped(file, "blk.0.ffn_up.weight", "NVFP4")
    with pytest.raises(CheckpointError, match="is NVFP4, which is not supported"):
        load("acme/model:Q4_0")
    with pytest.raises(CheckpointError, match=r"2 GGUF models.*tiny-q4_0\.gguf, tiny-q8_0\.gguf"):
        load("acme/model")
    with pytest.raises(CheckpointError, match=r"on the hub is owner/name:file\.gguf"):
        load("acme/model/tiny-q4_0.gguf")
    assert not any(tmp_path.rglob("*.gguf"))


def test_a_gguf_file_that_is_cut_in_its_config_is_refused_before_it_is_downloaded(gguf_hub):
    factors = read_header(QUANTIZED / "tiny-q4_0.gguf").tensors["rope_freqs.weight"]
    gguf_hub.files["tiny-q4_0.gguf"] = gguf_hub.files["tiny-q4_0.gguf"][: factors.offset + 6]
    with pytest.raises(CheckpointError, match=r"truncated: it ends in tensor 'rope_freqs\.weight'"):
        open_checkpoint("acme/model:Q4_0")


def test_the_files_outrank_the_configs_lists_once_they_are_downloaded(hub):
    hub.files.clear()
    hub.files |= {file.name: file.read_bytes() for file in (QUANTIZED / "nvfp4").iterdir()}
    hub.files["config.json"] = hub.files["config.json"].replace(b"self_attn|", b"")
    model = load("acme/model")
    assert model.origin.checkpoint.config != model.config
    assert_same_weights(model, load(QUANTIZED / "nvfp4"))
