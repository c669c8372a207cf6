"""Each token's bytes, and the masks that hold a completion to a grammar."""

import os
from collections.abc import Sequence
from copy import copy
from functools import cache, lru_cache
from typing import Self

import numpy as np
from jaxtyping import UInt32
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.server.errors import ApiError, unenforceable
from gemma4_yoco.text import Tokenizer

_MASK_THREADS = 8


class Constraint:
    """The tokens that one completion may write. The engine calls `mask` and `accept`."""

    def __init__(self, allowed: UInt32[np.ndarray, " words"]) -> None:
        self._allowed = allowed

    def mask(self) -> UInt32[np.ndarray, " words"]:
        return self._allowed

    def accept(self, token: int) -> None:
        pass

    def check(self) -> None:
        """Raises if the constraint has failed. Safe on any thread."""

    @property
    def failed(self) -> bool:
        try:
            self.check()
        except ApiError:
            return True
        return False

    def copy(self) -> Self:
        return self


class _GrammarConstraint(Constraint):
    """One completion's place in a grammar."""

    def __init__(self, matcher: LLMatcher, param: str, words: int) -> None:
        self._matcher, self._param, self._words = matcher, param, words
        self._error = matcher.get_error()

    def mask(self) -> UInt32[np.ndarray, " words"]:
        """A matcher that has hit a limit allows only a stop id, and then `check` says why."""
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        self._error = self._matcher.get_error()
        return words[: self._words]

    @staticmethod
    def fill_masks(
        rows: "list[tuple[_GrammarConstraint, int]]", masks: UInt32[np.ndarray, "masks words"]
    ) -> None:
        """Side by side, for one release of the interpreter lock, which is slow to get back."""
        matchers = [(constraint._matcher, row) for constraint, row in rows]
        pointer, row_bytes = masks.ctypes.data, masks.strides[0]
        _mask_threads().unsafe_compute_mask_ptr(matchers, pointer, row_bytes, len(masks))
        for constraint, _ in rows:
            constraint._error = constraint._matcher.get_error()

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            self._error = self._matcher.get_error()

    def check(self) -> None:
        if self._error:
            raise unenforceable(self._param, self._error)

    def copy(self) -> Self:
        own = copy(self)
        own._matcher = self._matcher.deep_copy()
        return own


@cache
def _mask_threads() -> LLExecutor:
    return LLExecutor(min(os.cpu_count() or 1, _MASK_THREADS))


class TokenTable:
    """llguidance reads tokenizer.json itself, so the version of `tokenizers` does not matter."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: Sequence[int]) -> None:
        try:
            self._tokens = LLTokenizer(tokenizer.spec, size, list(stop_ids) or None)
        except ValueError as error:
            raise CheckpointError(f"llguidance cannot read the tokenizer: {error}") from None
        self.stop_ids = tuple(stop_ids)
        self._size, self._words = size, -(-size // 32)
        self.spelling = lru_cache(maxsize=2**16)(self._spelling)

    def bytes_of(self, *ids: int) -> bytes:
        return self._tokens.decode_bytes(list(ids))

    def _spelling(self, token_id: int) -> str:
        """A token's text or, for part of a character, its bytes as OpenAI writes them."""
        raw = self.bytes_of(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def anything(self) -> Constraint:
        return Constraint(np.full(self._words, 2**32 - 1, np.uint32))

    def only(self, ids: Sequence[int], param: str) -> Constraint:
        if not 0 <= min(ids) <= max(ids) < self._size:
            raise ApiError(f"{param} has an id outside the vocabulary of {self._size}", param)
        allowed = np.zeros(32 * self._words, np.bool_)
        allowed[list(ids)] = True
        return Constraint(np.packbits(allowed, bitorder="little").view(np.uint32))

    def constraint(self, grammar: str, param: str) -> Constraint:
        """`param` is the request's field that the grammar came from."""
        if not self.stop_ids:
            raise ApiError(f"{param} needs a stop id, and this checkpoint names none", param)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokens, grammar, log_level=0, limits=limits)
        constraint = _GrammarConstraint(matcher, param, self._words)
        constraint.mask()  # builds the lexer here, not on the engine's thread
        constraint.check()
        return constraint
