"""The fields of OpenAI's and vLLM's requests that this server does not act on."""

from typing import Any

from gemma4_yoco.server.errors import ApiError

# None of these can change the answer here, so they are taken.
WITHOUT_EFFECT = frozenset(
    {
        *("user", "metadata", "safety_identifier", "session_id", "store"),  # for records
        *("service_tier", "priority", "prediction", "stream_interval"),  # for speed
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        *("media_io_kwargs", "mm_processor_kwargs", "mm_payload", "return_mm_kwargs"),
        *("length_penalty", "spaces_between_special_tokens", "guided_decoding_backend"),
        *("return_token_offsets", "routed_experts_prompt_start"),
    }
)

# These would change it, and are refused unless they have the value given here or are empty.
_UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "audio": (None, "the model only writes text"),
    "modalities": (["text"], "the model only writes text"),
    "chat_template": (None, "give it to the server as --chat-template"),
    "functions": (None, "use tools"),
    "function_call": ("none", "use tool_choice"),
    "logits_processors": (None, "use logit_bias or structured_outputs"),
    "logprob_token_ids": (None, "use allowed_token_ids, or up to 20 top log-probabilities"),
    "prompt_embeds": (None, "give text or token ids"),
    "use_beam_search": (False, "draw several choices with n"),
    "verbosity": ("medium", "ask for it in the prompt"),
    "web_search_options": (None, "give the model a tool of your own"),
    **dict.fromkeys(("watermarking", "return_weight_versions"), (False, "")),
    **dict.fromkeys(("suffix", "moderation", "repetition_detection"), (None, "")),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "vllm_xargs"), (None, "")),
}
_GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")


def acted_on(fields: dict[str, Any]) -> dict[str, Any]:
    """A request without the fields above, and with vLLM's older `guided_*` under their new name."""
    for name, (neutral, advice) in _UNSUPPORTED.items():
        empty: tuple[Any, ...] = () if name == "web_search_options" else ("", [], {})
        if fields.get(name) not in (None, neutral, *empty):
            message = f"{name} is not supported{advice and ': '}{advice}"
            raise ApiError(message, name, code="unsupported_parameter")
    kept = {k: v for k, v in fields.items() if k not in WITHOUT_EFFECT and k not in _UNSUPPORTED}
    if kept.get("structured_outputs") is None:
        guided = {k: v for k in _GUIDED if (v := kept.pop(f"guided_{k}", None)) is not None}
        kept["structured_outputs"] = guided or None
    return kept
