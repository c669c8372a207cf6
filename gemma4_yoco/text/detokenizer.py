"""Decode token by token, giving only text that no later token can change.

`tokenizers.DecodeStream` cannot be flushed, and it gives up a character of a byte run that a later
byte may still turn into U+FFFD.
"""

import re
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from gemma4_yoco.text.tokenizer import Tokenizer

_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
_REPLACEMENT = "\ufffd"
_CONTEXT = 4  # tokens kept: a character has at most 4 bytes, and a token at least 1
_LOOK_BACK = 256  # tokens of the prompt, so that starting a stream takes a bounded time

_whole_lengths: WeakKeyDictionary[Tokenizer, dict[int, int]] = WeakKeyDictionary()


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special_tokens: bool
    ) -> None:
        self._tokenizer, self._lengths = tokenizer, _whole_lengths.setdefault(tokenizer, {})
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        # Llama's decoder strips a text's first space. Starting after a token of the prompt keeps
        # that space, so that prompt and completion join.
        recent = map(int, reversed(prompt_ids[-_LOOK_BACK:]))
        self._window = next(([i] for i in recent if self._whole_length(i)), [])
        self._given = len(self._decode())  # characters of the window that are already out

    def push(self, token_id: int) -> str:
        if length := self._whole_length(token_id):  # all is final, and it is context enough
            self._window.append(token_id)
            new = self._decode()[self._given :]
            self._window, self._given = [token_id], length
            return new
        piece = self._tokenizer.piece(token_id)
        if piece is None or token_id in self._skipped:
            return ""
        self._window.append(token_id)
        if _BYTE_PIECE.fullmatch(piece):  # one bad byte spoils its whole run, so wait for the end
            return ""
        text = self._decode()
        unfinished = int(text.endswith(_REPLACEMENT))
        new = text[self._given : len(text) - unfinished]
        del self._window[:-_CONTEXT]
        self._given = len(self._decode()) - unfinished
        return new

    def flush(self) -> str:
        text = self._decode()
        new, self._given = text[self._given :], len(text)
        return new

    def _whole_length(self, token_id: int) -> int:
        """The characters in a token that cannot combine with the bytes around it, or else 0."""
        if token_id not in self._lengths:
            piece, text = self._tokenizer.piece(token_id), self._tokenizer.decode([token_id])
            whole = piece and _REPLACEMENT not in text and not _BYTE_PIECE.match(piece)
            self._lengths[token_id] = len(text) if whole else 0
        return self._lengths[token_id]

    def _decode(self) -> str:
        return self._tokenizer.decode(self._window, skip_special_tokens=False)
