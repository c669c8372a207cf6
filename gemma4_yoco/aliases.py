"""vLLM's and SGLang's settings, and what each one means here.

A flag and the keyword of the same name share a row, so a value is either text from a command line
or a Python object. Each setting is translated, taken with a note, or refused with what to use.
"""

import functools
import json
import logging
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from gemma4_yoco.errors import SettingError

type Settings = dict[str, Any]
type Table = dict[str, Rule]


@dataclass(frozen=True)
class Reading:
    """What a setting comes to. In a note or a refusal, `name` stands for one of our settings."""

    settings: Mapping[str, Any]
    note: str = ""


class Refusal(Exception):
    """A value that cannot be honoured. The message says what to use."""


@dataclass(frozen=True)
class Rule:
    read: Callable[[Any, Settings], Reading]  # from its value, and all that was given beside it
    is_switch: bool = False  # as a flag it takes no value, and has a form that starts with --no-


def means(ours: str, convert: Callable[[Any], Any] = lambda v: v, *, switch: bool = False) -> Rule:
    return Rule(lambda value, _: Reading({ours: convert(value)}), switch)


def unneeded(why: str, *, switch: bool = False) -> Rule:
    return Rule(lambda *_: Reading({}, f"is not needed: {why}"), switch)


def refused(advice: str, *unless: object, switch: bool = False) -> Rule:
    """`unless` holds the values that ask for nothing, as None does."""

    def read(value: Any, _: Settings) -> Reading:
        if str(value) not in map(str, (None, *unless)):
            raise Refusal(advice)
        return Reading({})

    return Rule(read, switch)


def _count(value: Any) -> Any:
    """As in vLLM, 32k is 32,000 and 32K is 32,768. Anything else is left for the usual checks."""
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?)([kmgt]?)", value, re.IGNORECASE)):
        return value
    number, suffix = match.groups()
    scale = (1024 if suffix.isupper() else 1000) ** "_kmgt".index(suffix.lower() or "_")
    return int(count) if (count := Fraction(number) * scale).denominator == 1 else value


def _length(value: Any) -> Any:
    return None if str(value) in ("auto", "-1") else _count(value)


def _object(value: Any) -> Settings:
    try:
        fields = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        fields = value
    if not isinstance(fields, Mapping | None):
        raise Refusal("give a JSON object")
    return dict(fields or {})


def _object_or_none(value: Any) -> Settings | None:
    return None if value is None else _object(value)


def _gibibytes(value: Any) -> int:
    try:
        return int(float(value or 0) * 2**30)
    except (TypeError, ValueError, OverflowError):
        raise Refusal("give a number of GiB") from None


def _kv_dtype(value: Any, _: Settings) -> Reading:
    if value in ("auto", "bfloat16", "bf16"):
        return Reading({}, "" if value == "auto" else "is not needed: the cache is in `dtype`")
    if value not in ("fp8", "fp8_e4m3"):
        raise Refusal("use auto or fp8, which is e4m3")
    return Reading({"kv_dtype": "fp8"})


def _quantization(value: Any, _: Settings) -> Reading:
    if value == "int8_per_channel_weight_only":
        note = "runs as fp8, which also has 8 bits for a weight and a scale for each channel"
        return Reading({"quantization": "fp8"}, note)
    return Reading({"quantization": value})


def _chat_template(value: Any, _: Settings) -> Reading:
    """The recipes name a file of vLLM's own repository, which its containers hold."""
    if value == "examples/tool_chat_template_gemma4.jinja" and not Path(value).exists():
        return Reading({}, "names no file here, so the checkpoint's template is used")
    return Reading({"chat_template": value})


def _generation_config(value: Any, _: Settings) -> Reading:
    if value not in ("auto", "vllm"):
        raise Refusal("use auto or vllm, or `override_generation_config`")
    neutral = dict.fromkeys(("temperature", "top_k", "top_p", "min_p"))
    return Reading({"override_generation_config": neutral} if value == "vllm" else {})


def _hf_overrides(value: Any, _: Settings) -> Reading:
    """vLLM's recipe raises the image budget there too, beside `mm_processor_kwargs`."""
    fields = _object(value)
    vision = _object(fields.pop("vision_config", None))
    if (fields | vision).keys() - {"default_output_length", "vision_soft_tokens_per_image"}:
        raise Refusal("edit config.json in a copy of the checkpoint")
    return Reading({}, "is not needed: `mm_processor_kwargs` sets the image budget")


def _speculative_config(value: Any, _: Settings) -> Reading:
    if not (config := _object(value)):
        return Reading({})
    method, model = config.pop("method", None), config.pop("model", None)
    tokens = config.pop("num_speculative_tokens", None)
    if method in ("ngram", "ngram_gpu"):
        model = "ngram"
    elif model is None or method not in (None, "mtp", "gemma4_mtp", "draft_model"):
        raise Refusal('give a Gemma 4 assistant as "model", or "method": "ngram"')
    settings = {"draft": model} | ({} if tokens is None else {"num_draft_tokens": tokens})
    # Drafts are verified exactly, so how they are made changes the speed alone.
    return Reading(settings, f"is taken without {', '.join(config)}" if config else "")


def _speculative_algorithm(value: Any, given: Settings) -> Reading:
    if str(value).upper() == "NGRAM":
        return Reading({"draft": "ngram"})
    has_assistant = given.keys() & {"speculative_draft_model_path", "draft"}
    if not (has_assistant and str(value).upper() in ("NEXTN", "EAGLE", "FROZEN_KV_MTP")):
        raise Refusal("use NGRAM, or NEXTN with `speculative_draft_model_path`")
    return Reading({})


def _verified_tokens(value: Any, given: Settings) -> Reading:
    """SGLang counts the token before the drafts too, and lets the number of steps overrule it."""
    if "speculative_num_steps" in given:
        return Reading({})
    if not isinstance(count := _count(value), int):
        raise Refusal("give a number of tokens")
    return Reading({"num_draft_tokens": count - 1})


def _lora_modules(value: Any) -> Any:
    """A mapping as it is, or from entries: name=path, or vLLM's JSON with a name and a path."""
    if not isinstance(value, str | list | tuple):
        return value
    modules: Settings = {}
    for entry in [value] if isinstance(value, str) else value:
        if isinstance(entry, str) and not entry.lstrip().startswith("{"):
            name, _, path = entry.partition("=")
        else:
            fields = _object(entry)
            name, path = fields.get("name", ""), fields.get("path", "")
        if not (name and path and isinstance(name, str)):
            raise Refusal("give each adapter as name=path")
        if name in modules:
            raise Refusal(f"{name} is there twice")
        modules[name] = path
    return modules


def _lora_request(value: Any, _: Settings) -> Reading:
    """vLLM's LoRARequest, or one for each prompt. Its name must be in `lora_modules`."""

    def name(request: Any) -> Any:
        return getattr(request, "lora_name", request)

    return Reading(
        {"lora": [*map(name, value)] if isinstance(value, list | tuple) else name(value)}
    )


def _table(rows: dict[str, Rule]) -> Table:
    """A row's key holds all its names."""
    return {name: rule for names, rule in rows.items() for name in names.split()}


ENGINE = _table(
    {
        # Translated.
        "tensor_parallel_size tp": means("tensor_parallel", _count),
        "max_model_len context_length": means("max_model_len", _length),
        "max_num_batched_tokens chunked_prefill_size": means("max_batch_tokens", _count),
        "max_running_requests": means("max_num_seqs", _count),
        "block_size": means("page_size", _count),
        "mem_fraction_static": means("gpu_memory_utilization"),
        "kv_cache_memory_bytes": means("kv_cache_bytes", _count),
        "kv_offloading_size": means("host_cache_bytes", _gibibytes),
        "enable_prefix_caching": means("prefix_cache", switch=True),
        "disable_radix_cache": means("prefix_cache", lambda off: not off, switch=True),
        "kv_sharing_fast_prefill": means("fast_prefill", switch=True),
        "dtype": means("dtype", lambda v: "float32" if isinstance(v, str) and v == "float" else v),
        "kv_cache_dtype": Rule(_kv_dtype),
        "quantization q": Rule(_quantization),
        "chat_template": Rule(_chat_template),
        "generation_config": Rule(_generation_config),
        "override_generation_config": means("override_generation_config", _object_or_none),
        "speculative_config sc": Rule(_speculative_config),
        "speculative_algorithm": Rule(_speculative_algorithm),
        "speculative_draft_model_path": means("draft"),
        "speculative_num_steps": means("num_draft_tokens", _count),
        "speculative_num_draft_tokens": Rule(_verified_tokens),
        "lora_modules lora_paths": means("lora_modules", _lora_modules),
        "limit_mm_per_prompt": means("limit_mm_per_prompt", _object_or_none),
        "mm_processor_kwargs": means("mm_processor_kwargs", _object_or_none),
        # Taken, with a note.
        "enable_lora": unneeded("`lora_modules` is enough", switch=True),
        "max_loras max_cpu_loras max_loras_per_batch max_lora_rank": unneeded(
            "every adapter in `lora_modules` stays on the device, at its own rank"
        ),
        "tool_call_parser reasoning_parser": unneeded("the model's notation is recognised"),
        "enable_auto_tool_choice": unneeded("tool_choice may always be auto", switch=True),
        "chat_template_content_format": unneeded("each template gets the form that it reads"),
        "trust_remote_code": unneeded("a checkpoint's code is never run", switch=True),
        "async_scheduling": unneeded("scheduling always overlaps the device's work", switch=True),
        "enable_chunked_prefill": unneeded("long prompts are always chunked", switch=True),
        "enforce_eager disable_cuda_graph": unneeded("XLA compiles every step", switch=True),
        "compilation_config cc cuda_graph_max_bs": unneeded("XLA compiles every step"),
        "max_cudagraph_capture_size max_seq_len_to_capture": unneeded("XLA compiles every step"),
        "disable_custom_all_reduce": unneeded("XLA runs the collectives", switch=True),
        "attention_backend": unneeded("`attention` chooses among this engine's own"),
        "structured_outputs_config grammar_backend": unneeded("llguidance makes the masks"),
        "guided_decoding_backend": unneeded("llguidance makes the masks"),
        "enable_expert_parallel": unneeded("`tensor_parallel` divides experts too", switch=True),
        "ep ep_size moe_a2a_backend": unneeded("`tensor_parallel` divides experts too"),
        "distributed_executor_backend": unneeded("one process drives every device"),
        "swap_space": unneeded("a preempted sequence is computed again"),
        "mm_processor_cache_gb": unneeded("the prefix cache keeps what comes of an image"),
        "disable_chunked_mm_input": unneeded("an image that fits a step is never cut", switch=True),
        "mm_encoder_tp_mode": unneeded("every device runs the whole tower"),
        "skip_mm_profiling": unneeded("nothing is profiled", switch=True),
        "hf_overrides": Rule(_hf_overrides),
        "uvicorn_log_level log_level": unneeded("only warnings and errors are logged"),
        "disable_log_stats disable_log_requests": unneeded("neither is logged", switch=True),
        "disable_uvicorn_access_log": unneeded("requests are not logged", switch=True),
        "enable_metrics": unneeded("/metrics is always there", switch=True),
        "enable_prompt_tokens_details enable_cache_report": unneeded(
            "usage always counts cached tokens", switch=True
        ),
        # Refused, unless the value asks for nothing.
        "pipeline_parallel_size pp pp_size": refused("use `tensor_parallel`", 1),
        "data_parallel_size dp dp_size": refused("only `serve` has replicas", 1),
        "kv_transfer_config": refused("give `serve` --role prefill or --role decode"),
        "enable_dp_attention": refused("use `tensor_parallel`", False, switch=True),
        "nnodes": refused("one host is served: use `tensor_parallel` on its devices", 1),
        "speculative_eagle_topk": refused("drafts are a chain, so use 1", 1),
        "load_format": refused(
            "safetensors are read, and the model random:<preset> has dummy weights",
            *("auto", "safetensors", "fastsafetensors", "runai_streamer"),
        ),
        "tokenizer tokenizer_path": refused("put the tokenizer in the checkpoint's folder"),
        "tokenizer_mode": refused("tokenizer.json is read, so use auto", "auto", "hf"),
        "config": refused("give the file's settings as flags"),
        "ssl_keyfile ssl_certfile root_path": refused("put a reverse proxy before the server"),
        "enable_log_requests": refused("log requests in a reverse proxy", False, switch=True),
        "runner task": refused("only text is generated, so use generate", "auto", "generate"),
        "scheduling_policy": refused("requests have no priority, so use fcfs", "fcfs"),
        "logprobs_mode": refused("they are the model's own, so use raw_logprobs", "raw_logprobs"),
        "max_logprobs": refused("a request may have up to 20, so leave it out", 20),
        "allow_credentials": refused("use `api_key`, since no cookie is read", False, switch=True),
        "download_dir": refused("set the variable HF_HUB_CACHE"),
        "seed random_seed": refused("give a seed with each request", 0),
        "cpu_offload_gb": refused("use `quantization` or `tensor_parallel` to make room", 0),
        "enable_hierarchical_cache": refused("use `host_cache_bytes`", False, switch=True),
    }
)

SAMPLING = _table(
    {
        "max_tokens": means("max_tokens", lambda most: 2**31 - 1 if most is None else most),
        "seed": means("seed", lambda seed: None if isinstance(seed, int) and seed == -1 else seed),
        "detokenize": unneeded("an answer always has both its text and its ids"),
        "output_kind": unneeded("answers come whole, and on_text gets their deltas"),
        "spaces_between_special_tokens": unneeded("text is decoded as it was written"),
        "structured_outputs guided_decoding": refused("use the server's structured_outputs"),
        "bad_words": refused("give those tokens -100 in `logit_bias`", []),
        "allowed_token_ids": refused("give those tokens 100 in `logit_bias`"),
        "logits_processors": refused("use `logit_bias` and the penalties", []),
        "best_of": refused("use `n` with `logprobs`, and choose among the answers", 1),
        "include_stop_str_in_output": refused("the text is cut before a stop string", False),
        "truncate_prompt_tokens": refused("cut the prompt's token ids yourself"),
    }
)

GENERATE = _table(
    {
        "use_tqdm": unneeded("LLM's `progress` shows progress"),
        "lora_request": Rule(_lora_request),
        "priority": refused("prompts start in the order in which they are given"),
        "tokenization_kwargs": refused("tokenise the prompts yourself, and give their ids", {}),
    }
)

CHAT = GENERATE | {
    "chat_template_kwargs": Rule(lambda value, _: Reading(_object(value))),
    "chat_template": refused("give `chat_template` to LLM"),
    "chat_template_content_format": ENGINE["chat_template_content_format"],
}


def translate(
    given: Settings, table: Table, say: Callable[[str], None], spell: Callable[[str], str] = str
) -> Settings:
    """`given` under our names. `say` gets the notes, in which `spell` writes a setting's name."""

    def worded(text: str) -> str:
        return re.sub(r"`(\w+)`", lambda match: spell(match[1]), text)

    ours: Settings = {}
    sources: dict[str, str] = {}
    for name, value in given.items():
        try:
            reading = table[name].read(value, given) if name in table else Reading({name: value})
        except Refusal as refusal:
            shown = " ".join(reprlib.repr(value).split())
            raise SettingError(f"{spell(name)} cannot be {shown}: {worded(str(refusal))}") from None
        if reading.note:
            say(f"{spell(name)} {worded(reading.note)}")
        for key, new in reading.settings.items():
            old = ours.get(key, new)
            if isinstance(old, dict) and isinstance(new, dict):  # our own name has the last word
                new = old | new if name == key else new | old
            elif old is not new and str(old) != str(new):
                raise SettingError(f"{spell(name)} contradicts {spell(sources[key])}")
            ours[key], sources[key] = new, name
    return ours


def also_takes[F: Callable[..., Any]](table: Table) -> Callable[[F], F]:
    """Lets a function take `table`'s keywords. Any other unknown one is still a TypeError."""

    def decorate(function: F) -> Any:
        @functools.wraps(function)
        def translated(*args: Any, **keywords: Any) -> Any:
            return function(*args, **translate(keywords, table, _log_once))

        return translated

    return decorate


@functools.cache
def _log_once(note: str) -> None:
    logging.getLogger("gemma4_yoco").warning(note)
