"""A whole answer, and how it is put together from the engine's tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from gemma4_yoco.engine.requests import Request, Token
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.text import Delta, TextStream, Tokenizer


@dataclass(kw_only=True)
class Completion:
    prompt_token_ids: list[int] = field(repr=False)
    token_ids: list[int] = field(default_factory=list)  # a stop id included
    text: str = ""  # empty without a tokenizer
    reasoning: str = ""  # the model's thinking, which is kept out of `text`
    finish_reason: Literal["stop", "length"] = "length"
    cached_tokens: int = 0  # prompt tokens whose keys and values were reused
    accepted_length: float | None = None  # tokens gained in an average step with drafts
    logprobs: list[float] | None = None  # the model's own, before temperature and filters
    top_logprobs: list[dict[int, float]] | None = None  # by token id, likeliest first
    # For each of the prompt's tokens but the first: its own, and its likeliest alternatives'.
    prompt_logprobs: list[dict[int, float] | None] | None = None
    other_choices: list["Completion"] = field(default_factory=list, repr=False)  # with `n` above 1
    prompt: str | None = field(default=None, repr=False, compare=False)  # if it was given as text

    @property
    def outputs(self) -> list["Completion"]:
        """All the prompt's choices, this one first, as vLLM names them."""
        return [self, *self.other_choices]


class Collector:
    """Builds a completion. It is a request's `on_token`, and says when the answer has ended."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        on_text: Callable[[Delta], None] | None,
    ) -> None:
        self.completion = Completion(prompt_token_ids=prompt)
        if params.logprobs is not None:
            self.completion.logprobs, self.completion.top_logprobs = [], []
        self._on_text, self._stream = on_text, None
        if tokenizer:
            stop, skip = tuple(params.stop), params.skip_special_tokens
            self._stream = TextStream(tokenizer, prompt, stop, skip, min_tokens=params.min_tokens)

    def __call__(self, token: Token) -> bool:
        completion, stream, reason = self.completion, self._stream, token.finish_reason
        completion.token_ids.append(token.id)
        if completion.logprobs is not None and completion.top_logprobs is not None:
            completion.logprobs.append(token.logprob)
            completion.top_logprobs.append(token.top)
        if stream is not None:
            if reason != "stop":
                self._emit(stream.push(token.id))
            if reason or stream.stopped:
                self._emit(stream.flush())
                completion.text, completion.reasoning = stream.text, stream.reasoning
                reason = "stop" if stream.stopped else reason
        completion.finish_reason = reason or "length"
        return reason is not None

    def finished(self, request: Request, sequence: Sequence) -> Completion:
        completion = self.completion
        completion.cached_tokens = request.cached_tokens
        if sequence.draft_steps:
            completion.accepted_length = 1 + sequence.accepted / sequence.draft_steps
        if request.params.prompt_logprobs is not None:
            given = ({token.id: token.logprob} | token.top for token in request.prompt_tokens)
            completion.prompt_logprobs = [None, *given]
        return completion

    def _emit(self, delta: Delta) -> None:
        if self._on_text and any(delta):
            self._on_text(delta)
