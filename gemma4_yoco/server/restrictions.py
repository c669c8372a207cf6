"""`bad_words` and `thinking_token_budget`: each narrows the masks of another constraint."""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np
from jaxtyping import UInt32

from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.vocabulary import Constraint
from gemma4_yoco.text import Tokenizer
from gemma4_yoco.text.channels import channels_after

type Endings = dict[tuple[int, ...], list[int]]  # words' last tokens, by the tokens before them


def endings_of(words: Sequence[str], tokenizer: Tokenizer) -> Endings:
    """As in vLLM, a word is its usual tokens, with and without a space before it."""
    endings = defaultdict(list)
    for word in words:
        for spelling in (word.lstrip(), f" {word.lstrip()}") if word.strip() else (word,):
            if ids := tokenizer.encode_rendered(spelling):
                endings[tuple(ids[:-1])].append(ids[-1])
    return dict(endings)


class BadWords(Constraint):
    """Forbids the token that would complete a word."""

    def __init__(self, inner: Constraint, endings: Endings) -> None:
        self._inner, self._endings = inner, endings
        self._lengths = {len(start) for start in endings}
        self._recent: tuple[int, ...] = ()
        self._cornered = False

    def mask(self) -> UInt32[np.ndarray, " words"]:
        """If no token is left, the inner mask stands, and `check` says why."""
        given = self._inner.mask()
        allowed = np.unpackbits(given.view(np.uint8), bitorder="little")
        for length in self._lengths:
            if length <= len(self._recent):
                allowed[self._endings.get(self._recent[len(self._recent) - length :], [])] = 0
        self._cornered |= not allowed.any()
        return given if self._cornered else np.packbits(allowed, bitorder="little").view(np.uint32)

    def accept(self, token: int) -> None:
        self._inner.accept(token)
        self._recent = (*self._recent, token)[-max(self._lengths) - 1 :]

    def check(self) -> None:
        self._inner.check()
        if self._cornered:
            raise ApiError("bad_words forbids every token that the request allows", "bad_words")

    def copy(self) -> Self:
        own = copy(self)
        own._inner = self._inner.copy()
        return own


class ThinkingBudget(Constraint):
    """Once the model has thought so many tokens, it must end the thought as soon as it may."""

    def __init__(
        self, inner: Constraint, budget: int, tokenizer: Tokenizer, prompt: Sequence[int]
    ) -> None:
        self._inner, self._left, self._tokenizer = inner, budget, tokenizer
        self._channels = channels_after(tokenizer, prompt)
        self._header = self._header_length()  # its tokens that are yet to come, which are free

    def mask(self) -> UInt32[np.ndarray, " words"]:
        given, end = self._inner.mask(), self._channels.thought_end
        if end is None or self._left > 0 or self._header:
            return given
        only_end = np.zeros_like(given)
        only_end[end // 32] = given[end // 32] & np.uint32(1 << end % 32)
        return only_end if only_end.any() else given

    def accept(self, token: int) -> None:
        self._inner.accept(token)
        was_thinking = self._channels.thought_end is not None
        self._channels.read(token)
        if self._channels.thought_end is None:
            return
        if not was_thinking:
            self._header = self._header_length()
        elif self._header:
            self._header -= 1
        else:
            self._left -= 1

    def check(self) -> None:
        self._inner.check()

    def copy(self) -> Self:
        own = copy(self)
        own._inner, own._channels = self._inner.copy(), copy(self._channels)
        return own

    def _header_length(self) -> int:
        return len(self._tokenizer.encode_rendered(self._channels.lead))
