"""A completion's text as its tokens arrive: reasoning apart from the answer, cut at stops."""

from collections.abc import Sequence
from typing import NamedTuple

from gemma4_yoco.text.channels import Channel, Channels, channels_after
from gemma4_yoco.text.detokenizer import Detokenizer
from gemma4_yoco.text.tokenizer import Tokenizer


class Delta(NamedTuple):
    """Output that is new and final."""

    text: str = ""
    reasoning: str = ""


class TextStream:
    """Push each token, then flush once. The deltas add up to `text` and `reasoning`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: tuple[str, ...] = (),
        skip_special_tokens: bool = True,
        *,
        split_reasoning: bool = True,
        min_tokens: int = 0,
        include_stop: bool = False,
    ) -> None:
        """A stop string that ends within the first `min_tokens` tokens is ordinary text."""
        self.stop_string: str | None = None  # the one that ended the answer; reasoning has none
        self._stop, self._min_tokens, self._include_stop = stop, min_tokens, include_stop
        self._num_tokens = 0
        self._channels = channels_after(tokenizer, prompt_ids) if split_reasoning else Channels()
        self._answer = Detokenizer(tokenizer, prompt_ids, skip_special_tokens)
        self._thought = Detokenizer(tokenizer, prompt_ids, skip_special_tokens)
        # Strings alone: an object for each token would soon set off a full garbage collection.
        self._texts, self._thoughts = list[str](), list[str]()
        self._maybe_stop = ""  # the answer's end, while it could grow into a stop string
        self._lead = _Lead(self._channels.lead)

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def reasoning(self) -> str:
        return "".join(self._thoughts)

    def push(self, token_id: int) -> Delta:
        token_id = int(token_id)
        if self.stopped:
            return Delta()
        self._num_tokens += 1
        before = self._channels.current
        match self._channels.read(token_id):
            case Channel.ANSWER:
                delta = Delta(text=self._before_stop(self._lead.skip(self._answer.push(token_id))))
            case Channel.THOUGHT:
                delta = Delta(reasoning=self._lead.skip(self._thought.push(token_id)))
            case Channel.MARKUP:
                delta = self._end(before)
                self._lead = _Lead(self._channels.lead)
        return self._record(delta)

    def flush(self) -> Delta:
        """What was held back in case more came. This too may meet a stop string."""
        if self.stopped:
            return Delta()
        text, reasoning = self._end(self._channels.current)
        delta = Delta(text + self._maybe_stop, reasoning)
        self._maybe_stop = ""
        return self._record(delta)

    def _record(self, delta: Delta) -> Delta:
        self._texts.append(delta.text)
        self._thoughts.append(delta.reasoning)
        return delta

    def _before_stop(self, new: str) -> str:
        if not self._stop:
            return new
        text = self._maybe_stop + new
        stops = self._stop if self._num_tokens > self._min_tokens else ()
        places = ((text.find(s, max(len(self._maybe_stop) - len(s) + 1, 0)), s) for s in stops)
        if found := [(at, stop) for at, stop in places if at >= 0]:
            (at, stop), self._maybe_stop = min(found), ""
            self.stop_string = stop
            return text[: at + len(stop) if self._include_stop else at]
        starts = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stop))
        safe = next(starts, len(text))
        self._maybe_stop = text[safe:]
        return text[:safe]

    def _end(self, channel: Channel) -> Delta:
        if channel is Channel.THOUGHT:
            return Delta(reasoning=self._lead.skip(self._thought.flush()))
        return Delta(text=self._before_stop(self._lead.skip(self._answer.flush())))


class _Lead:
    """Drops a fixed text from the start of a channel, if it is there."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._held = ""  # the channel's start, while it could grow into that text

    def skip(self, new: str) -> str:
        if not self._text:
            return new
        seen = self._held + new
        if self._text.startswith(seen) and seen != self._text:
            self._held = seen
            return ""
        rest, self._text, self._held = seen.removeprefix(self._text), "", ""
        return rest
