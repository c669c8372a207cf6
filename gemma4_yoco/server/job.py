"""What the two endpoints share: the model that is served, and the frame of a reply."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar

from gemma4_yoco.engine.async_engine import Token
from gemma4_yoco.media.processor import MediaProcessor
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.server.choice import Choice, Piece
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.protocol import GenerationRequest
from gemma4_yoco.server.restrictions import BadWords, ThinkingBudget, endings_of
from gemma4_yoco.server.vocabulary import Constraint, TokenTable
from gemma4_yoco.text import TextStream, Tokenizer

type Json = dict[str, Any]

LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI writes
_CUT_SLACK = 256  # the most tokens that cutting a text short could add


@dataclass(frozen=True)
class Served:
    name: str
    tokenizer: Tokenizer
    vocabulary: TokenTable
    vocab_size: int
    max_model_len: int
    max_sequences: int  # that the server holds at once
    other_names: tuple[str, ...] = ()  # which requests may use too
    loras: tuple[str, ...] = ()  # a request picks an adapter by giving its name as the model
    media: MediaProcessor = field(default_factory=MediaProcessor)

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name, *self.other_names, *self.loras):
            message = f"the model here is {' or '.join((self.name, *self.loras))}, not {name!r}"
            raise ApiError(message, "model", status=404, code="model_not_found")

    def encode(self, text: str, encode: Callable[[str], list[int]], param: str) -> list[int]:
        """A text far over the context is refused from its start, since all of it takes seconds."""
        size = 8 * (self.max_model_len + _CUT_SLACK)
        while size < len(text):
            if len(encode(text[:size])) > self.max_model_len + _CUT_SLACK:
                raise self._too_long(f"the prompt has over {self.max_model_len} tokens", param)
            size *= 2
        return encode(text)

    def room(self, prompt: list[int], max_tokens: int | None, param: str) -> int:
        """How many tokens can follow the prompt. It is at least `max_tokens`."""
        room, size = self.max_model_len - len(prompt), f"the prompt has {len(prompt)} tokens"
        if room < 1:
            raise self._too_long(f"{size}, which leaves no room for another", param)
        if room < (max_tokens or 0):
            raise self._too_long(f"{size}, and max_tokens asks for {max_tokens} more", param)
        return room

    def _too_long(self, cause: str, param: str) -> ApiError:
        message = f"this model's maximum context length is {self.max_model_len} tokens: {cause}"
        return ApiError(message, param, code="context_length_exceeded")


class Job(ABC):
    """A request that has been checked and tokenised, and how its reply is written."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, served: Served, request: GenerationRequest, prompts: int) -> None:
        served.check_name(request.model)
        if prompts * request.n > served.max_sequences:
            raise ApiError(
                f"{prompts * request.n} choices are more than the {served.max_sequences} that this "
                "server holds at once"
            )
        self.choices: list[Choice] = []  # `n` for each prompt
        self.streamed = request.stream
        self._lora = request.model if request.model in served.loras else None
        self.model_name = self._lora or served.name
        self._served, self._request = served, request
        self._bad_words = endings_of(request.bad_words, served.tokenizer)
        as_ids = request.return_tokens_as_token_ids
        self._spelling = "token_id:{}".format if as_ids else served.vocabulary.spelling
        self._with_usage = request.stream_options.include_usage
        self._id = f"{self.ID_PREFIX}-{request.request_id or uuid.uuid4().hex}"
        self._created = int(time.time())

    @abstractmethod
    def _write(self, index: int, piece: Piece) -> Json:
        """An entry of `choices`, less its index and finish reason. Pieces come in order."""

    def whole(self, pieces: list[list[Piece]]) -> Json:
        choices = [self._entry(index, Piece.sum(own)) for index, own in enumerate(pieces)]
        return self._frame(self.OBJECT, choices) | {"usage": self._usage()}

    def first_chunks(self) -> list[Json]:
        """What a stream sends just before its first token."""
        return []

    def chunk(self, index: int, piece: Piece) -> Json:
        chunk = self._frame(self.CHUNK_OBJECT, [self._entry(index, piece)])
        if self._with_usage:
            continuous = self._request.stream_options.continuous_usage_stats
            chunk["usage"] = self._usage() if continuous else None
        return chunk

    def is_plain(self, index: int, piece: Piece) -> bool:
        """Whether a piece's chunk depends on nothing but its index and one string.

        That is its text, its reasoning, or more arguments of the last call.
        """
        choice, request = self.choices[index], self._request
        return (
            choice.generated > 1
            and choice.params.logprobs is None
            and bool(piece.text) + bool(piece.reasoning) + len(piece.calls) <= 1
            and not (piece.finish_reason or any(call.name is not None for call in piece.calls))
            and not (request.return_token_ids or request.stream_options.continuous_usage_stats)
        )

    def last_chunks(self) -> list[Json]:
        usage = self._frame(self.CHUNK_OBJECT, []) | {"usage": self._usage()}
        return [usage] if self._with_usage else []

    def _prompt_ids(self, prompt: str | list[int], max_tokens: int | None, param: str) -> list[int]:
        """Tokenised, and cut to `truncate_prompt_tokens`."""
        request, served, tokenizer = self._request, self._served, self._served.tokenizer
        encode = tokenizer.encode if request.add_special_tokens else tokenizer.encode_rendered
        if (keep := request.truncate_prompt_tokens) is None:
            return served.encode(prompt, encode, param) if isinstance(prompt, str) else prompt
        ids = encode(prompt) if isinstance(prompt, str) else prompt
        keep = max(served.max_model_len - (max_tokens or 1), 1) if keep == -1 else keep
        if len(ids) <= keep or request.truncation_side == "right":
            return ids[:keep]
        bos = ids[:1] if isinstance(prompt, str) and ids[0] == tokenizer.bos_id else []
        return bos + ids[len(ids) - keep + len(bos) :]

    def _constraint(self, grammar: str | None, param: str) -> Constraint | None:
        """`param` is the field that `grammar` came from."""
        vocabulary, allowed = self._served.vocabulary, self._request.allowed_token_ids
        if grammar is None:
            return vocabulary.only(allowed, "allowed_token_ids") if allowed else None
        for name in ("ignore_eos", "allowed_token_ids"):
            if getattr(self._request, name):
                raise ApiError(f"{name} cannot be used with {param}, which decides the end", name)
        return vocabulary.constraint(grammar, param)

    def _own_constraint(self, shared: Constraint | None, prompt: list[int]) -> Constraint | None:
        """One choice's copy of the request's constraint, with the request's other restrictions."""
        served, budget = self._served, self._request.thinking_token_budget
        if not (shared or self._bad_words or budget >= 0):
            return None
        own = shared.copy() if shared else served.vocabulary.anything()
        own = BadWords(own, self._bad_words) if self._bad_words else own
        return ThinkingBudget(own, budget, served.tokenizer, prompt) if budget >= 0 else own

    def _add_choice(
        self,
        prompt: list[int],
        params: SamplingParams,
        constraint: Constraint | None,
        *,
        split_reasoning: bool,
    ) -> Choice:
        stream = TextStream(
            self._served.tokenizer,
            prompt,
            tuple(params.stop),
            params.skip_special_tokens,
            split_reasoning=split_reasoning,
            min_tokens=params.min_tokens,
            include_stop=self._request.include_stop_str_in_output,
        )
        choice = Choice(prompt, params, stream, self._own_constraint(constraint, prompt))
        choice.cache_salt, choice.lora = self._request.cache_salt, self._lora
        choice.eos_ids = self._served.vocabulary.stop_ids
        self.choices.append(choice)
        return choice

    def _prompt_scores(self, choice: Choice) -> Json:
        """vLLM's `prompt_logprobs`, if they were asked for. Nothing predicts the first token."""
        if (count := self._request.prompt_logprobs) is None:
            return {}

        def scores(token: Token) -> Json:
            ranks = {token_id: rank for rank, token_id in enumerate(token.top, start=1)}
            return {
                str(token_id): {
                    "logprob": max(logprob, LEAST_LOGPROB),
                    "rank": ranks.get(token_id),
                    "decoded_token": self._spelling(token_id),
                }
                for token_id, logprob in [(token.id, token.logprob), *top_of(token, count)]
            }

        return {"prompt_logprobs": [None, *map(scores, choice.prompt_tokens)]}

    def _entry(self, index: int, piece: Piece) -> Json:
        entry = self._write(index, piece)
        ending = {"finish_reason": piece.finish_reason, "stop_reason": piece.stop_reason}
        if self._request.return_token_ids:
            return {"index": index, **entry, **ending, "token_ids": [t.id for t in piece.tokens]}
        return {"index": index, **entry, **ending}

    def _frame(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self._id, "object": kind, "created": self._created}
        return head | {"model": self.model_name, "choices": choices}

    def _usage(self) -> Json:
        firsts = self.choices[:: self._request.n]  # a prompt counts once, whatever `n`
        prompt = sum(len(choice.prompt) for choice in firsts)
        completion = sum(choice.generated for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in firsts)},
        }


def top_of(token: Token, count: int) -> list[tuple[int, float]]:
    """Its likeliest alternatives. A prompt's tokens may have more than one field asked for."""
    return list(islice(token.top.items(), count))
