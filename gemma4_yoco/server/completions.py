"""`/v1/completions`: a prompt's continuation, as the model writes it."""

import codecs
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from typing import Any

from gemma4_yoco.engine.async_engine import Token
from gemma4_yoco.errors import PromptError
from gemma4_yoco.sampling.validation import token_ids
from gemma4_yoco.server.choice import Choice, Piece
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.grammar import Grammar, checked
from gemma4_yoco.server.job import LEAST_LOGPROB, Job, Json, Served
from gemma4_yoco.server.protocol import CompletionRequest
from gemma4_yoco.text import TextStream

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionJob(Job):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"
    _request: CompletionRequest

    def __init__(self, served: Served, fields: Json) -> None:
        request = CompletionRequest.parse(fields)
        given: Any = request.prompt
        several = isinstance(given, list) and given and not isinstance(given[0], int)
        self._prompts: list[str | list[int]] = given if several else [given]
        super().__init__(served, request, len(self._prompts))
        self._cursors: dict[int, _Cursor] = {}

        constraint = None
        if (schema := request.answer_schema) is not None:
            grammar = Grammar(served.tokenizer)
            answer = grammar.json(checked(schema, "response_format"))
            constraint = self._constraint(grammar.lark(answer), "response_format")
        for ids in map(self._encode, self._prompts):
            room = served.room(ids, request.max_tokens, "prompt")
            most = _DEFAULT_MAX_TOKENS if request.max_tokens is None else request.max_tokens
            for number in range(request.n):
                params = request.sampling(number, min(most, room) or 1, request.logprobs)
                params = replace(params, prompt_logprobs=request.logprobs if request.echo else None)
                stop, skip = tuple(params.stop), params.skip_special_tokens
                choice = Choice(
                    ids,
                    params,
                    TextStream(served.tokenizer, ids, stop, skip, split_reasoning=False),
                    constraint and constraint.copy(),
                    empty=not most,
                )
                self.choices.append(choice)

    def _encode(self, prompt: str | list[int]) -> list[int]:
        served = self._served
        try:
            if isinstance(prompt, str):
                return served.encode(prompt, served.tokenizer.encode, "prompt")
            served.room(prompt, None, "prompt")
            return token_ids(prompt, served.vocab_size).tolist()
        except PromptError as error:
            raise ApiError(str(error), "prompt") from None

    def _write(self, index: int, piece: Piece) -> Json:
        request, choice = self._request, self.choices[index]
        echo, echoing = "", request.echo and index not in self._cursors
        if echoing:
            echo = self._echo(index)
        if index not in self._cursors:
            self._cursors[index] = _Cursor(self._served, request.skip_special_tokens, len(echo))
        if request.logprobs is None:
            return {"text": echo + piece.text, "logprobs": None}

        spelling = self._served.vocabulary.spelling
        tokens = [*choice.prompt_tokens, *piece.tokens] if echoing else piece.tokens
        offsets = self._echo_offsets(index, echo) if echoing else []
        unscored = choice.prompt[:1] if echoing else []  # nothing predicts the first token
        blank = [None] * len(unscored)
        logprobs = {
            "tokens": [*map(spelling, unscored), *(spelling(token.id) for token in tokens)],
            "token_logprobs": [*blank, *(max(token.logprob, LEAST_LOGPROB) for token in tokens)],
            "top_logprobs": [*blank, *map(self._top, tokens)],
            "text_offset": offsets + self._cursors[index].starts(t.id for t in piece.tokens),
        }
        return {"text": echo + piece.text, "logprobs": logprobs}

    def _echo(self, index: int) -> str:
        prompt, skip = self._prompts[index // self._request.n], self._request.skip_special_tokens
        if isinstance(prompt, str):
            return prompt
        return self._served.tokenizer.decode(prompt, skip_special_tokens=skip)

    def _echo_offsets(self, index: int, echo: str) -> list[int]:
        """Counted from the end, because a tokenizer may put a BOS or a space before the text."""
        as_text = isinstance(self._prompts[index // self._request.n], str)
        cursor = _Cursor(self._served, self._request.skip_special_tokens and not as_text, 0)
        starts = cursor.starts(self.choices[index].prompt)
        return [max(start + len(echo) - cursor.at, 0) for start in starts]

    def _top(self, token: Token) -> dict[str, float]:
        """The alternatives and the token itself. Of two that are spelt alike, the likelier."""
        top: dict[str, float] = {}
        for token_id, logprob in (token.top | {token.id: token.logprob}).items():
            top.setdefault(self._served.vocabulary.spelling(token_id), max(logprob, LEAST_LOGPROB))
        return top


class _Cursor:
    """Counts the characters that tokens add to a text."""

    def __init__(self, served: Served, skip_special_tokens: bool, at: int) -> None:
        self.at = at
        self._served = served
        self._skipped = served.tokenizer.special_ids if skip_special_tokens else frozenset()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def starts(self, ids: Iterable[int]) -> list[int]:
        *starts, self.at = accumulate(map(self._length, ids), initial=self.at)
        return starts

    def _length(self, token_id: int) -> int:
        if token_id in self._skipped or self._served.tokenizer.piece(token_id) is None:
            return 0
        return len(self._decoder.decode(self._served.vocabulary.bytes_of(token_id)))
