"""What is timed: one `LLM` for each setting, all on the same weights, and transformers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import numpy as np
from jaxtyping import Int

from gemma4_yoco.checkpoint.to_transformers import import_peer
from gemma4_yoco.engine.generation import GenerateTask
from gemma4_yoco.engine.inputs import Prompt
from gemma4_yoco.engine.requests import Request
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.llm import LLM
from gemma4_yoco.sampling.params import SamplingParams

type Prompts = Int[np.ndarray, "batch tokens"]
type Call = tuple[int, int, int]  # so many prompts of this length, and new tokens for each


@dataclass(frozen=True)
class Candidate:
    name: str
    generate: Callable[[Prompts, int], Any]  # greedily, so many tokens, back on the host
    fast_prefill: bool
    decodes: bool = True  # False where decode would be the same as another candidate's
    precompile: Callable[[list[Call]], None] = lambda calls: None  # compiles for them all at once


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


def ours(llm: LLM, layout: str, fast_prefill: bool, decodes: bool = True) -> Candidate:
    def generate(prompts: Prompts, tokens: int) -> Any:
        return llm.generate(prompts, greedy(tokens))

    def precompile(calls: list[Call]) -> None:
        task = GenerateTask(llm.engine.runner)

        def sequences(batch: int, length: int, tokens: int) -> list[Sequence]:
            prompt, params = Prompt(np.zeros(length, np.int32)), greedy(tokens)
            request = Request(prompt, params, lambda token: False)
            return [task.sequence(request, prompt, params) for _ in range(batch)]

        llm.engine.precompile(starmap(sequences, calls), task)

    name = layout if fast_prefill else f"{layout}, fast prefill off"
    return Candidate(name, generate, fast_prefill, decodes, precompile)


def transformers_caveat() -> str | None:
    """What makes a comparison with the installed release unfair, if anything does."""
    version = import_peer()[1].__version__
    if tuple(map(int, version.split(".")[:2])) >= (5, 23):
        return None
    return f"transformers {version} runs Gemma 4's shared layers on every token; 5.23 skips them"


def transformers(model: Any) -> Candidate:
    """Uncompiled, in a bare loop, with logits for the last token alone."""
    torch, _ = import_peer()

    def generate(prompts: Prompts, tokens: int) -> Any:
        ids, cache = torch.as_tensor(prompts, device=model.device), None
        with torch.inference_mode():
            for _ in range(tokens):
                out = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
                ids, cache = out.logits.argmax(-1), out.past_key_values
        return ids.tolist()

    return Candidate("transformers", generate, fast_prefill=False)


def compiled_transformers(model: Any, max_len: int) -> Candidate:
    """Its own `generate`, which compiles decode into CUDA graphs when the cache is static."""
    torch, peer = import_peer()
    # Or torch would compile for a sliding cache's first length, and then again for any length.
    torch.compiler.config.dynamic_sources = ".*cumulative_length_int"
    compiling = peer.CompileConfig()
    compiling._compile_all_devices = True  # or on a CPU it would run uncompiled
    config = peer.GenerationConfig(do_sample=False, compile_config=compiling)
    model.generation_config = peer.GenerationConfig()  # without the checkpoint's stop ids

    @functools.cache
    def cache_for(batch: int) -> Any:
        """A reused static cache, since a new one would record the CUDA graphs again."""
        return peer.StaticCache(model.config, max_len)

    @torch.no_grad()
    def generate(prompts: Prompts, tokens: int) -> Any:
        ids = torch.as_tensor(prompts, device=model.device)
        cache = cache_for(len(ids))
        cache.reset()
        config.max_new_tokens = tokens
        out = model.generate(
            ids, config, attention_mask=torch.ones_like(ids), past_key_values=cache
        )
        if tokens > 1 and not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            raise RuntimeError("transformers ran without compiling")
        return out[:, ids.shape[1] + tokens - 1].tolist()

    return Candidate("transformers, compiled", generate, fast_prefill=False)
