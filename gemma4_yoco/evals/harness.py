"""This engine as a model of lm-evaluation-harness. Importing this registers it as `gemma4-yoco`.

python -m gemma4_yoco.evals.harness --model gemma4-yoco --model_args pretrained=M --tasks T
"""

from collections import defaultdict
from itertools import batched
from typing import Any

import numpy as np
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from gemma4_yoco.errors import CheckpointError, PromptError, SettingError
from gemma4_yoco.llm import LLM
from gemma4_yoco.sampling.params import SamplingParams

_MOST_LOGPROBS = 2**27  # on the host at once: 512 MiB
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")


@register_model("gemma4-yoco")
class HarnessModel(TemplateLM):
    def __init__(
        self,
        pretrained: str | LLM,
        *,
        max_gen_toks: int = 256,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
        **arguments: Any,
    ) -> None:
        """`arguments` are `LLM`'s. The harness always passes its batch sizes and torch device,
        which mean nothing here: the engine fills its own steps, on JAX's default device.
        """
        super().__init__()
        self._llm = LLM(pretrained, **arguments)
        self._text = self._llm.inputs.need_tokenizer("the harness's tasks")
        self._max_gen_toks = max_gen_toks

    @property
    def eot_token_id(self) -> int:
        if not (stop_ids := self._llm.config.checkpoint.generation.stop_ids):
            raise CheckpointError("this task needs a BOS or EOS id, and the checkpoint has neither")
        return stop_ids[0]

    @property
    def prefix_token_id(self) -> int:
        bos_id = self._llm.config.checkpoint.generation.bos_id
        return self.eot_token_id if bos_id is None else bos_id

    @property
    def tokenizer_name(self) -> str:
        return self._llm.config.checkpoint.name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is False or not string:
            return self._text._encode(string, add_special_tokens=False)
        return self._text.encode(string)

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        text = self._text.render_chat(chat_history, add_generation_prompt=add_generation_prompt)
        if add_generation_prompt:
            return text
        # The task has begun the answer, so the turn must stay open.
        begun = chat_history[-1]["content"].strip()
        return text[: text.rindex(begun) + len(begun)]

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        # Choices that differ only in their last token, as MMLU's do, share one pass.
        passes: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
        for number, (_key, context, continuation) in enumerate(requests):
            if continuation:
                passes[len(continuation)][(*context, *continuation[:-1])].append(number)

        results = [(0.0, True)] * len(requests)
        for count, askers in passes.items():
            size = max(_MOST_LOGPROBS // (count * self._llm.config.checkpoint.config.vocab_size), 1)
            for prompts in batched(askers, size):
                # Whole distributions, since the harness also asks whether each token is greedy.
                for prompt, rows in zip(
                    prompts, self._llm.next_logprobs(prompts, last=count), strict=True
                ):
                    greedy = rows.argmax(axis=1).tolist()
                    for number in askers[prompt]:
                        key, _context, tokens = requests[number]
                        total = rows[np.arange(count), tokens].sum(dtype=np.float64)
                        results[number] = float(total), tokens == greedy
                        self.cache_hook.add_partial("loglikelihood", key, results[number])
        return results

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        # `LLM.score` counts the last target towards a sequence's length.
        size, prefix = self._llm.max_model_len - 1, self.prefix_token_id
        windows = [
            get_rolling_token_windows(self.tok_encode(text, False), prefix, size, context_len=1)
            for (text,) in (request.args for request in requests)
        ]
        documents = [list(map(make_disjoint_window, each)) for each in windows]
        pairs = [pair for document in documents for pair in document]
        scores = iter(self._llm.score([a + b for a, b in pairs], [len(a) for a, _ in pairs]))
        totals = [sum(sum(next(scores)) for _ in document) for document in documents]
        return self._cached("loglikelihood_rolling", requests, totals)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts = [self.tok_encode(r.args[0]) or [self.prefix_token_id] for r in requests]
        params = [self._params(request.args[1]) for request in requests]
        for request, prompt, each in zip(requests, prompts, params, strict=True):
            if len(prompt) + each.max_tokens > self._llm.max_model_len:
                raise PromptError(
                    f"{request.task_name}, document {request.doc_id}: {len(prompt)} tokens and "
                    f"{each.max_tokens} more exceed max_model_len {self._llm.max_model_len}"
                )
        texts = [completion.text for completion in self._llm.generate(prompts, params)]
        return self._cached("generate_until", requests, texts)

    def _params(self, options: dict[str, Any]) -> SamplingParams:
        rest: dict[str, Any] = dict(normalize_gen_kwargs(options, self._max_gen_toks))
        sampling: dict[str, Any] = {k: rest.pop(k) for k in _SAMPLING if k in rest}
        if not rest.pop("do_sample"):
            sampling = {"temperature": 0.0}
        stop, most = [text for text in rest.pop("until") if text], rest.pop("max_gen_toks")
        if rest:
            raise SettingError(f"the generation option {next(iter(rest))!r} is not supported")
        return SamplingParams(max_tokens=most, stop=stop, **sampling)

    def _cached[T](self, kind: str, requests: list[Instance], results: list[T]) -> list[T]:
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial(kind, request.args, result)
        return results


if __name__ == "__main__":
    cli_evaluate()
