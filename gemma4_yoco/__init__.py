"""Gemma 4 inference in JAX and Pallas, with fast prefill and a switchable KV layout."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gemma4_yoco.errors import InputError

if TYPE_CHECKING:
    from gemma4_yoco.checkpoint.loader import load
    from gemma4_yoco.checkpoint.save import save
    from gemma4_yoco.functional.api import decode, generate, init_cache, prefill
    from gemma4_yoco.functional.media import embed
    from gemma4_yoco.functional.training import logprobs
    from gemma4_yoco.llm import LLM
    from gemma4_yoco.models.named_weights import state_dict, with_weights
    from gemma4_yoco.sampling.params import SamplingParams
    from gemma4_yoco.speculative.drafter import load_draft

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "InputError",
    "SamplingParams",
    "decode",
    "embed",
    "generate",
    "init_cache",
    "load",
    "load_draft",
    "logprobs",
    "prefill",
    "save",
    "state_dict",
    "with_weights",
]

_HOMES = {
    "LLM": "llm",
    "embed": "functional.media",
    "load": "checkpoint.loader",
    "load_draft": "speculative.drafter",
    "logprobs": "functional.training",
    "SamplingParams": "sampling.params",
    "save": "checkpoint.save",
    "state_dict": "models.named_weights",
    "with_weights": "models.named_weights",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `gemma4-yoco --help` need not wait for JAX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'functional.api')}"), name)


def __dir__() -> list[str]:
    return __all__
