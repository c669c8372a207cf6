"""What settings are held against. Each call loads its own weights, and leaves none behind."""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Float

from gemma4_yoco.checkpoint.to_transformers import (
    import_peer,
    transformers_inputs,
    transformers_model,
    with_towers,
)
from gemma4_yoco.engine.inputs import Prompt
from gemma4_yoco.evals.engines import Engines, Setting
from gemma4_yoco.llm import LLM
from gemma4_yoco.sampling.params import SamplingParams

PLAIN = Setting("layer-major", fast_prefill=False, attention="reference")
_PLAIN_CHUNK = 256  # the reference kernel holds a chunk's scores for every key


class Trace(NamedTuple):
    """A prompt's continuation, and the distribution that each of its tokens came from."""

    tokens: list[int]
    logprobs: Float[np.ndarray, "steps vocab"]


class Baseline(Protocol):
    def __call__(
        self,
        engines: Engines,
        dtype: str,
        prompts: list[Prompt],
        steps: int,
        forced: list[list[int]] | None = None,
    ) -> list[Trace]:
        """Continues each prompt greedily, or with its `forced` tokens."""


def plain_engine(
    engines: Engines,
    dtype: str,
    prompts: list[Prompt],
    steps: int,
    forced: list[list[int]] | None = None,
) -> list[Trace]:
    """Every layer on every token, one sequence at a time, with textbook attention."""
    chunk = max([_PLAIN_CHUNK, *(len(span.item) for p in prompts for span in p.media)])
    sizes = {"max_num_seqs": 1, "max_batch_tokens": chunk, "kv_cache_bytes": None}
    [llm] = engines.load([PLAIN], max(map(len, prompts)) + steps, dtype=dtype, **sizes).values()
    if forced is None:
        params = SamplingParams(max_tokens=steps, temperature=0, ignore_eos=True)
        forced = [completion.token_ids for completion in llm.generate(prompts, params)]
    return follow(llm, prompts, forced)


def follow(llm: LLM, prompts: list[Prompt], forced: list[list[int]]) -> list[Trace]:
    """The distributions along given continuations, all from prefill."""
    fed = [
        replace(prompt, token_ids=np.array([*prompt.token_ids, *tokens[:-1]], np.int32))
        for prompt, tokens in zip(prompts, forced, strict=True)
    ]
    return list(map(Trace, forced, llm.next_logprobs(fed, last=len(forced[0]))))


def transformers(
    engines: Engines,
    dtype: str,
    prompts: list[Prompt],
    steps: int,
    forced: list[list[int]] | None = None,
) -> list[Trace]:
    torch, _ = import_peer()
    on_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
    model = transformers_model(engines.checkpoint, dtype, "cuda" if on_gpu else "cpu")
    if any(prompt.media for prompt in prompts):
        model = with_towers(model, engines.config.towers)
    with torch.inference_mode():
        traces = [
            _decode(torch, model, prompt, steps, forced[i] if forced else None)
            for i, prompt in enumerate(prompts)
        ]
    model.to("meta")
    torch.cuda.empty_cache()  # JAX needs the memory next
    return traces


def _decode(torch: Any, model: Any, prompt: Prompt, steps: int, forced: list[int] | None) -> Trace:
    tokens, rows, cache, pieces = [], [], None, _safe_pieces(prompt.token_ids.tolist())
    for step in range(steps):
        for piece in pieces:
            ids = torch.tensor([piece], device=model.device)
            media = (
                {} if cache is not None else transformers_inputs(model, len(piece), prompt.media)
            )
            output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1, **media)
            cache = output.past_key_values
        rows.append(output.logits[0, -1].float().log_softmax(-1).cpu().numpy())
        tokens.append(forced[step] if forced else int(rows[-1].argmax()))
        pieces = [tokens[-1:]]
    return Trace(tokens, np.stack(rows))


def _safe_pieces(prompt: list[int]) -> list[list[int]]:
    """A prompt of one more than a multiple of 32 tokens gives its last token a call of its own.

    With one KV head and a mask, torch's memory-efficient attention on a GPU is wrong at those
    lengths (https://github.com/pytorch/pytorch/issues/191937), and "a window and a token" is one.
    """
    return [prompt[:-1], prompt[-1:]] if len(prompt) > 1 and len(prompt) % 32 == 1 else [prompt]
