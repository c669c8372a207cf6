"""For a model with no notation that we know: its answer is `{"name": ..., "arguments": ...}`."""

from collections.abc import Sequence

from gemma4_yoco.server.calls.base import CallDelta, CallReader, Notation, Signature
from gemma4_yoco.server.grammar import literal
from gemma4_yoco.server.vocabulary import TokenTable
from gemma4_yoco.text.channels import Channel, Channels, channels_after

_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '


class PlainNotation(Notation):
    """Nothing tells such a call from text, so it is only for calls that are forced."""

    def rule(self, functions: Sequence[Signature], *, several: bool) -> str:
        grammar = self._grammar
        calls = [
            f'{literal(_NAME + function.name + _ARGUMENTS)} {grammar.json(function.enforced)} "}}"'
            for function in functions
        ]
        return grammar.either(calls)

    def reader(self, prompt: Sequence[int]) -> CallReader:
        return _Reader(self._vocabulary, channels_after(self._tokenizer, prompt))


class _Reader(CallReader):
    def __init__(self, vocabulary: TokenTable, channels: Channels) -> None:
        super().__init__(vocabulary)
        self._channels = channels
        self._held = ""  # the head until it is whole, then the last character, which may end it all

    def push(self, token_id: int) -> list[CallDelta] | None:
        if self._channels.read(token_id) is not Channel.ANSWER:
            return None
        self._held += self._text(token_id)
        begun = []
        if not self.unfinished:
            head, found, rest = self._held.partition(_ARGUMENTS)
            if not found:
                return []
            begun, self._held = [self._begin(head.partition(_NAME)[2])], rest
        arguments, self._held = self._held[:-1], self._held[-1:]
        return [*begun, CallDelta(arguments=arguments)]

    def finish(self) -> None:
        self.unfinished = False
