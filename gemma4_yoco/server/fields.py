"""The fields of OpenAI's and vLLM's requests that this server does not act on."""

from typing import Any

from gemma4_yoco.server.errors import unsupported

# None of these can change the answer here, so they are taken.
WITHOUT_EFFECT = frozenset(
    {
        *("user", "metadata", "safety_identifier", "session_id", "store"),  # for records
        *("service_tier", "priority", "prediction", "stream_interval"),  # for speed
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        *("mm_payload", "return_mm_kwargs"),
        *("length_penalty", "spaces_between_special_tokens", "guided_decoding_backend"),
        *("return_token_offsets", "routed_experts_prompt_start"),
        "verbosity",  # no model here has this setting
    }
)

_EMPTY: tuple[Any, ...] = ("", [], {})

# These would change it. Each has the values that ask for nothing, and advice for any other.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "audio": (_EMPTY, "the model only writes text"),
    "modalities": ((*_EMPTY, ["text"]), "the model only writes text"),
    "chat_template": (_EMPTY, "give it to the server as --chat-template"),
    "functions": (_EMPTY, "use tools"),
    "function_call": ((*_EMPTY, "none", "auto"), "use tool_choice"),
    "kv_transfer_params": (_EMPTY, "start the server with --role prefill or --role decode"),
    "logits_processors": (_EMPTY, "use logit_bias or structured_outputs"),
    "logprob_token_ids": (_EMPTY, "use allowed_token_ids, or up to 20 top log-probabilities"),
    "prompt_embeds": (_EMPTY, "give text or token ids"),
    "use_beam_search": ((False,), "draw several choices with n"),
    "web_search_options": ((), "give the model a tool of your own"),
    # SGLang's, which vllm-router adds to every request with these values.
    "no_stop_trim": ((False,), "use include_stop_str_in_output"),
    "return_hidden_states": ((False,), ""),
    **dict.fromkeys(("separate_reasoning", "stream_reasoning"), ((True,), "use include_reasoning")),
    **dict.fromkeys(("watermarking", "return_weight_versions"), ((*_EMPTY, False), "")),
    **dict.fromkeys(("suffix", "moderation", "repetition_detection"), (_EMPTY, "")),
    **dict.fromkeys(("ec_transfer_params", "vllm_xargs"), (_EMPTY, "")),
}
_GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")


def acted_on(fields: dict[str, Any]) -> dict[str, Any]:
    """A request without the fields above, and with vLLM's older `guided_*` under their new name."""
    for name, (neutral, advice) in _UNSUPPORTED.items():
        if fields.get(name) not in (None, *neutral):
            raise unsupported(name, advice)
    kept = {k: v for k, v in fields.items() if k not in WITHOUT_EFFECT and k not in _UNSUPPORTED}
    if kept.get("structured_outputs") is None:
        guided = {k: v for k in _GUIDED if (v := kept.pop(f"guided_{k}", None)) is not None}
        kept["structured_outputs"] = guided or None
    return kept
