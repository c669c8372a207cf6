"""Command lines in vLLM's and SGLang's spellings, as far as the settings that they come to."""

import shlex

import pytest

import gemma4_yoco
from gemma4_yoco.aliases import ENGINE
from gemma4_yoco.cli import main
from gemma4_yoco.cli.options import EngineOptions

pytest.importorskip("gemma4_yoco.server.run")

NEUTRAL = dict.fromkeys(("temperature", "top_k", "top_p", "min_p"))


@pytest.fixture
def serve(monkeypatch, capsys):
    """The engine's options and the server's settings for a command line, and what it printed."""

    def serve(line):
        seen = {}

        def load(engine):
            seen["engine"] = engine
            raise KeyboardInterrupt

        monkeypatch.setattr(EngineOptions, "load", load)
        monkeypatch.setattr("gemma4_yoco.cli.serve.Settings", lambda **given: seen.update(given))
        main(["serve", "--port", "0", *shlex.split(line)])
        return seen, capsys.readouterr().err.splitlines()

    return serve


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("m", {}),
        ("--model m", {}),
        ("--model-path=m --tp 4", {"tensor_parallel": 4}),
        ("-tp 2 m --tensor_parallel_size=2", {"tensor_parallel": 2}),
        ("m --max-model-len 32k --max_num_seqs 3", {"max_model_len": 32000, "max_num_seqs": 3}),
        ("m --max-model-len 32K", {"max_model_len": 32768}),
        ("m --context-length 25.6k", {"max_model_len": 25600}),
        ("m --max-model-len auto --kv-cache-dtype auto --dtype float", {"dtype": "float32"}),
        (
            "m --max-num-batched-tokens 2K --block-size 8",
            {"max_batch_tokens": 2048, "page_size": 8},
        ),
        ("m --kv-cache-dtype fp8_e4m3", {"kv_dtype": "fp8"}),
        ("m --kv-cache-memory-bytes 1G", {"kv_cache_bytes": 2**30}),
        ("m --kv-offloading-size 0.5", {"host_cache_bytes": 2**29}),
        ("m --mem-fraction-static 0.7", {"gpu_memory_utilization": 0.7}),
        ("--no-enable-prefix-caching m", {"prefix_cache": False}),
        (
            "m --disable-radix-cache --no-fast-prefill",
            {"prefix_cache": False, "fast_prefill": False},
        ),
        ("m --enable-prefix-caching --load-format fastsafetensors -pp 1 --seed 0", {}),
        ("m --runner generate --no-enable-log-requests --scheduling-policy fcfs", {}),
        ("m --revision v2 --chat-template a.jinja", {"revision": "v2", "chat_template": "a.jinja"}),
        (
            """m --default-chat-template-kwargs '{"a": 1}' --default-chat-template-kwargs.b true""",
            {"default_chat_template_kwargs": {"a": 1, "b": True}},
        ),
        (
            """m --override-generation-config '{"top_k": 5}' --generation-config vllm""",
            {"override_generation_config": NEUTRAL | {"top_k": 5}},
        ),
        (
            """m --speculative-config '{"model": "a", "num_speculative_tokens": 2}'""",
            {"draft": "a", "num_draft_tokens": 2},
        ),
        ("--lora-modules a=x b=y=z m", {"lora_modules": {"a": "x", "b": "y=z"}}),
        (
            """m --lora-modules '{"name": "a", "path": "x"}' b=y --lora_modules=c=z""",
            {"lora_modules": {"a": "x", "b": "y", "c": "z"}},
        ),
        ("m --speculative-config.method ngram", {"draft": "ngram"}),
        (
            "m --speculative-algorithm NEXTN --speculative-draft-model-path a "
            "--speculative-num-steps 3 --speculative-num-draft-tokens 4 --speculative-eagle-topk 1",
            {"draft": "a", "num_draft_tokens": 3},
        ),
        (
            "m --speculative-algorithm NGRAM --speculative-num-draft-tokens 3",
            {"draft": "ngram", "num_draft_tokens": 2},
        ),
    ],
)
def test_a_flag_sets_what_ours_would(serve, line, settings):
    seen, printed = serve(line)
    assert (seen["engine"], printed) == (EngineOptions("m", **settings), [])


@pytest.mark.parametrize(
    ("line", "settings", "note"),
    [
        ("m --tool-call-parser gemma4", {}, "--tool-call-parser is not needed"),
        ("--enable-auto-tool-choice m", {}, "--enable-auto-tool-choice is not needed"),
        ("m --no-enforce-eager", {}, "XLA compiles"),
        ("m --disable_chunked_mm_input", {}, "never cut"),
        ("m --attention-backend triton", {}, "--attention chooses"),
        ("m --chat-template examples/tool_chat_template_gemma4.jinja", {}, "checkpoint's template"),
        ("m -q int8_per_channel_weight_only", {"quantization": "fp8"}, "runs as fp8"),
        ("m -sc.method ngram -sc.prompt_lookup_max 3", {"draft": "ngram"}, "without prompt_lookup"),
    ],
)
def test_a_flag_that_is_not_followed_to_the_letter_gets_a_note(serve, line, settings, note):
    seen, [printed] = serve(line)
    assert seen["engine"] == EngineOptions("m", **settings) and note in printed


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m --pipeline-parallel-size 2", "cannot be '2': use --tensor-parallel"),
        ("m --lora-modules a", "name=path"),
        ("m --lora-paths a=x a=y", "a is there twice"),
        ("m --lora-modules m=x", "both the model and an adapter"),
        ("m --ssl-keyfile key.pem", "reverse proxy"),
        ("--config a.yaml", "settings as flags"),
        ("m --kv-cache-dtype fp8_e5m2", "use auto or fp8"),
        ("m --speculative-config [", "give a JSON object"),
        ("m --speculative-config.method eagle3 --speculative-config.model a", "Gemma 4 assistant"),
        ("m --speculative-algorithm NEXTN", "with --speculative-draft-model-path"),
        ("m --tp 2 --tensor-parallel 4", "--tensor-parallel contradicts --tp"),
        ("m --max-model-len 32q", "--max-model-len"),
        ("m --tp", "--tp needs a value"),
        ("m --no-tp 2", "No such option"),
        ("m --tensor-parallel-sise 2", "No such option"),
        ("m n", "extra argument"),
        ("m --model n", "extra argument"),
        ("", "Missing option '--model'"),
        ("m --allowed-origins '[1'", "not a JSON list"),
    ],
)
def test_a_refusal_is_one_line_that_says_what_to_use(serve, line, cause):
    seen, [printed] = serve(line)
    assert "engine" not in seen and cause in printed


@pytest.mark.parametrize(
    "line", ["m --served-model-name a b c", "--served_model_name a b c --model m"]
)
def test_the_model_may_have_several_names(serve, line):
    seen, _ = serve(line)
    assert (seen["served_model_name"], seen["other_model_names"]) == ("a", ("b", "c"))
    assert seen["engine"].model == "m"


@pytest.mark.parametrize("origins", ["""'["http://a", "http://b"]'""", "http://a,http://b"])
def test_origins_are_a_json_list_or_have_commas(serve, origins):
    assert serve(f"m --allowed-origins {origins}")[0]["allowed_origins"] == ("http://a", "http://b")


def test_a_key_that_was_set_for_vllm_still_guards_the_server(serve, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert serve("m")[0]["api_key"] == "theirs"
    monkeypatch.setenv("GEMMA4_YOCO_API_KEY", "ours")
    assert serve("m")[0]["api_key"] == "ours"


def test_a_commands_own_flags_and_values_are_left_alone(run):
    flags = ["--stop", "--tp", "--seed", 7, "--max_tokens=2", "--ignore-eos", "--json", "--tp", 1]
    [first], [second] = (run("generate", *flags, "--", "--dp").records for _ in range(2))
    assert first["token_ids"] == second["token_ids"] and len(first["token_ids"]) == 2
    assert len(first["prompt_token_ids"]) == 1 + len("--dp")


def test_only_a_server_takes_adapters_by_name(capsys):
    assert main(["generate", "--model", "m", "--lora-modules", "a=x"]) == 1
    assert "give the adapter as --model" in capsys.readouterr().err


def test_the_page_on_moving_names_every_flag(request):
    page = (request.config.rootpath / "docs/vllm.md").read_text()
    assert not [name for name in ENGINE if f"-{name.replace('_', '-')}`" not in page]


def test_the_version_is_printed(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"gemma4-yoco {gemma4_yoco.__version__}\n"
