"""Tell a model's thinking from its answer, by the marker tokens that its family writes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from gemma4_yoco.text.tokenizer import Tokenizer


class Channel(Enum):
    ANSWER = auto()
    THOUGHT = auto()
    MARKUP = auto()  # shown in neither


@dataclass(frozen=True)
class Brackets:
    """A thought is `open`, `header`, its text, `close` and `gap`, all within one turn."""

    open: str
    header: str
    close: str
    gap: str
    bounds: tuple[str, ...]  # the markers after which the model begins to write


_GEMMA = Brackets("<|channel>", "thought\n", "<channel|>", "", ("<|turn>", "<tool_response|>"))
_QWEN = Brackets("<think>", "\n", "</think>", "\n\n", ("<|im_start|>",))
HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")


class Channels:
    """Follows a completion token by token. This base is for a model that only answers."""

    current = Channel.ANSWER
    lead = ""  # text that may open the current channel, and is no part of it

    def read(self, token_id: int) -> Channel:
        """Where this token belongs."""
        return self.current

    @property
    def thought_end(self) -> int | None:
        """The token that would end the thought, if the model is in one."""
        return None


class Bracketed(Channels):
    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], style: Brackets) -> None:
        self.style = style
        self._open, self._close = tokenizer.token_id(style.open), tokenizer.token_id(style.close)
        at = _last(prompt_ids, {self._open, self._close, *map(tokenizer.token_id, style.bounds)})
        if at is not None and prompt_ids[at] == self._open:
            self.current, begun = Channel.THOUGHT, tokenizer.decode(prompt_ids[at + 1 :])
            self.lead = style.header[len(begun) :] if style.header.startswith(begun) else ""

    def read(self, token_id: int) -> Channel:
        if token_id == self._open:
            self.current, self.lead = Channel.THOUGHT, self.style.header
        elif token_id == self._close and self.current is Channel.THOUGHT:
            self.current, self.lead = Channel.ANSWER, self.style.gap
        else:
            return self.current
        return Channel.MARKUP

    @property
    def thought_end(self) -> int | None:
        return self._close if self.current is Channel.THOUGHT else None


class Harmony(Channels):
    """gpt-oss writes messages: `<|start|>assistant<|channel|>analysis<|message|>...<|end|>`."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        start, channel, self._message, self._end = map(tokenizer.token_id, HARMONY)
        self._to_header = {start, channel, self._end}
        self._header: tuple[int, ...] = ()  # immutable, so that a shallow copy is independent
        self.recipient: str | None = None  # of the current message, as in `functions.weather`
        if (at := _last(prompt_ids, self._to_header)) is not None:
            for token_id in prompt_ids[at:]:
                self.read(int(token_id))

    def read(self, token_id: int) -> Channel:
        if token_id in self._to_header:
            self.current, self.recipient = Channel.MARKUP, None
            self._header += (token_id,)
        elif self.current is not Channel.MARKUP:
            return self.current
        elif token_id != self._message:
            self._header += (token_id,)
        else:
            header = self._tokenizer.decode(self._header, skip_special_tokens=False)
            addressed = re.search(r"to=([^\s<]*)", header)
            self._header, self.recipient = (), addressed[1] if addressed else None
            # Commentary is meant for the user, unless it is addressed to a tool.
            private = "analysis" in header or addressed
            self.current = Channel.THOUGHT if private else Channel.ANSWER
        return Channel.MARKUP

    @property
    def thought_end(self) -> int | None:
        return self._end if self.current is Channel.THOUGHT and not self.recipient else None


def channels_after(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> Channels:
    """The reader for this tokenizer's family, in the channel where the prompt ends."""

    def has(*pieces: str) -> bool:
        return all(tokenizer.token_id(piece) is not None for piece in pieces)

    if has(*HARMONY):
        return Harmony(tokenizer, prompt_ids)
    for style in (_GEMMA, _QWEN):
        if has(style.open, style.close):
            return Bracketed(tokenizer, prompt_ids, style)
    return Channels()


def _last(ids: Sequence[int], wanted: set[int | None]) -> int | None:
    return next((at for at in reversed(range(len(ids))) if int(ids[at]) in wanted), None)
