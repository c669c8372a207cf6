"""Each token's bytes, and the masks that hold a completion to a grammar."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt32
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.server.errors import ApiError, unenforceable
from gemma4_yoco.text import Tokenizer


class Constraint:
    """One completion's place in a grammar. The engine calls `mask` and `accept`."""

    def __init__(self, matcher: LLMatcher, param: str, words: int) -> None:
        self._matcher, self._param, self._words = matcher, param, words
        self._error = matcher.get_error()

    def mask(self) -> UInt32[np.ndarray, " words"]:
        """A matcher that has hit a limit allows only a stop id, and then `check` says why."""
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        self._error = self._matcher.get_error()
        return words[: self._words]

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            self._error = self._matcher.get_error()

    def check(self) -> None:
        """Safe on any thread, since it leaves the matcher alone."""
        if self._error:
            raise unenforceable(self._param, self._error)

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._param, self._words)


class TokenTable:
    """llguidance reads tokenizer.json itself, so the version of `tokenizers` does not matter."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: Sequence[int]) -> None:
        try:
            self._tokens = LLTokenizer(tokenizer.spec, size, list(stop_ids) or None)
        except ValueError as error:
            raise CheckpointError(f"llguidance cannot read the tokenizer: {error}") from None
        self._can_end = bool(stop_ids)

    def bytes_of(self, *ids: int) -> bytes:
        return self._tokens.decode_bytes(list(ids))

    def spelling(self, token_id: int) -> str:
        """A token's text or, for part of a character, its bytes as OpenAI writes them."""
        raw = self.bytes_of(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def constraint(self, lark: str, param: str) -> Constraint:
        """`param` is the request's field that the grammar came from."""
        if not self._can_end:
            raise ApiError(f"{param} needs a stop id, and this checkpoint names none", param)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokens, lark, log_level=0, limits=limits)
        constraint = Constraint(matcher, param, words=-(-self._tokens.vocab_size // 32))
        constraint.mask()  # builds the lexer here, not on the engine's thread
        constraint.check()
        return constraint
