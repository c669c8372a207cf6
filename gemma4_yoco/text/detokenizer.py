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

_whole_texts: WeakKeyDictionary[Tokenizer, dict[int, str]] = WeakKeyDictionary()


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special_tokens: bool
    ) -> None:
        self._tokenizer, self._texts = tokenizer, _whole_texts.setdefault(tokenizer, {})
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        # Llama's decoder strips a text's first space. Starting after a token of the prompt keeps
        # that space, so that prompt and completion join.
        recent = map(int, reversed(prompt_ids[-_LOOK_BACK:]))
        self._window = next(([i] for i in recent if self._whole_text(i)), [])
        self._settled = bool(self._window)  # the window is one whole token, which is out
        self._given = 0  # if not, the characters of the window that are already out

    def push(self, token_id: int) -> str:
        if new := self._whole_text(token_id):  # all is final, and it is context enough
            if not self._settled:
                self._window.append(token_id)
                new = self._decode()[self._given :]
            self._window, self._settled = [token_id], True
            return new
        if self._settled:
            self._given, self._settled = len(self._decode()), False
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
        if self._settled:
            return ""
        text = self._decode()
        new, self._given = text[self._given :], len(text)
        return new

    def _whole_text(self, token_id: int) -> str:
        """What a token adds after another, or nothing if it can combine with bytes around it."""
        if (text := self._texts.get(token_id)) is None:
            piece, text = self._tokenizer.piece(token_id), self._tokenizer.decode_inner(token_id)
            whole = piece and _REPLACEMENT not in text and not _BYTE_PIECE.match(piece)
            text = self._texts[token_id] = text if whole else ""
        return text

    def _decode(self) -> str:
        return self._tokenizer.decode(self._window, skip_special_tokens=False)
