"""`/v1/completions`: a prompt's continuation, as the model writes it."""

import codecs
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from gemma4_yoco.engine.async_engine import Token
from gemma4_yoco.errors import PromptError
from gemma4_yoco.sampling.validation import token_ids
from gemma4_yoco.server.choice import Piece
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.grammar import Grammar
from gemma4_yoco.server.job import LEAST_LOGPROB, Job, Json, Served, top_of
from gemma4_yoco.server.protocol import CompletionRequest
from gemma4_yoco.server.structured import answer_rule

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionJob(Job):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"
    _request: CompletionRequest

    def __init__(self, served: Served, fields: Json) -> None:
        request = CompletionRequest.parse(fields)
        given: Any = request.prompt
        several = isinstance(given, list) and given and not isinstance(given[0], int)
        self._prompts: list[str | list[int]] = list(given) if several else [given]
        super().__init__(served, request, len(self._prompts))
        self._cursors: dict[int, _Cursor] = {}

        grammar = Grammar(served.tokenizer)
        answer, param = answer_rule(request, grammar)
        constraint = self._constraint(answer and grammar.source(answer), param)
        most = _DEFAULT_MAX_TOKENS if request.max_tokens is None else request.max_tokens
        counts = (request.logprobs if request.echo else None, request.prompt_logprobs)
        scores = max((count for count in counts if count is not None), default=None)
        for at, prompt in enumerate(self._prompts):
            ids = self._encode(prompt, most)
            if request.truncate_prompt_tokens is not None:
                self._prompts[at] = ids  # to echo what the model read
            room = served.room(ids, request.max_tokens, "prompt")
            for number in range(request.n):
                params = request.sampling(number, min(most, room) or 1, request.logprobs, scores)
                self._add_choice(ids, params, constraint, split_reasoning=False).empty = not most

    def _encode(self, prompt: str | list[int], max_tokens: int) -> list[int]:
        try:
            ids = self._prompt_ids(prompt, max_tokens, "prompt")
            self._served.room(ids, None, "prompt")
            return token_ids(ids, self._served.vocab_size).tolist()
        except PromptError as error:
            raise ApiError(str(error), "prompt") from None

    def _write(self, index: int, piece: Piece) -> Json:
        choice, about = self.choices[index], {}
        if index not in self._cursors:
            about = self._prompt_scores(choice)
            if self._request.return_token_ids:
                about["prompt_token_ids"] = choice.prompt
        return self._text(index, piece) | about

    def _text(self, index: int, piece: Piece) -> Json:
        request, choice = self._request, self.choices[index]
        echo, echoing = "", request.echo and index not in self._cursors
        if echoing:
            echo = self._echo(index)
        if index not in self._cursors:
            self._cursors[index] = _Cursor(self._served, request.skip_special_tokens, len(echo))
        if request.logprobs is None:
            return {"text": echo + piece.text, "logprobs": None}

        tokens = [*choice.prompt_tokens, *piece.tokens] if echoing else piece.tokens
        logprobs: Json = {
            "tokens": [self._spelling(token.id) for token in tokens],
            "token_logprobs": [max(token.logprob, LEAST_LOGPROB) for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
            "text_offset": self._cursors[index].starts([token.id for token in piece.tokens]),
        }
        if echoing:  # nothing predicts the first token
            firsts = (
                [self._spelling(choice.prompt[0])],
                [None],
                [None],
                self._echo_offsets(index, echo),
            )
            for column, first in zip(logprobs.values(), firsts, strict=True):
                column[:0] = first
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
        alternatives = top_of(token, self._request.logprobs or 0)
        for token_id, logprob in [*alternatives, (token.id, token.logprob)]:
            top.setdefault(self._spelling(token_id), max(logprob, LEAST_LOGPROB))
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
