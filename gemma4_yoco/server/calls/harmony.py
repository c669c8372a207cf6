"""gpt-oss's calls: a message that is addressed to a function, and ends the turn.

<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Paris"}<|call|>

The recipient may also come before the channel, as the chat template writes it.
"""

from collections.abc import Sequence

from gemma4_yoco.server.calls.base import CallDelta, CallReader, Notation, Signature
from gemma4_yoco.server.grammar import SPACE, literal
from gemma4_yoco.server.vocabulary import TokenTable
from gemma4_yoco.text import Tokenizer
from gemma4_yoco.text.channels import HARMONY, Harmony

_CONSTRAIN, _CALL = "<|constrain|>", "<|call|>"
_NAMESPACE = "functions."


class HarmonyNotation(Notation):
    MARKERS = (*HARMONY, _CONSTRAIN, _CALL)

    def rule(self, functions: Sequence[Signature], *, several: bool) -> str:
        return self._grammar.either([self._call(function) for function in functions])

    def _call(self, function: Signature) -> str:
        grammar = self._grammar
        channel, message, constrain, call = map(
            grammar.marker, ("<|channel|>", "<|message|>", _CONSTRAIN, _CALL)
        )
        to, name = literal(f" to={_NAMESPACE}{function.name}"), '("commentary" | "analysis")'
        form = '(" " | " json")?'
        after_channel = f"{channel} {grammar.lexeme(f'{name} {to} {form}')}"
        before_channel = f"{to} {channel} {grammar.lexeme(f'{name} {form}')}"
        header = f'({after_channel} | {before_channel}) ({constrain} "json")? {message}'
        return f"{header} {grammar.json(function.enforced, SPACE)} {call}?"

    def reader(self, prompt: Sequence[int]) -> CallReader:
        return _Reader(self._tokenizer, self._vocabulary, prompt)


class _Reader(CallReader):
    def __init__(self, tokenizer: Tokenizer, vocabulary: TokenTable, prompt: Sequence[int]) -> None:
        super().__init__(vocabulary)
        self._messages, self._call = Harmony(tokenizer, prompt), tokenizer.token_id(_CALL)
        self._called = False

    def push(self, token_id: int) -> list[CallDelta] | None:
        if self._called:
            return [] if token_id == self._call else [CallDelta(arguments=self._text(token_id))]
        addressed = self._messages.recipient  # a prompt's own message is no call of the model's
        self._messages.read(token_id)
        if addressed or not (recipient := self._messages.recipient):
            return None
        self._called = True
        return [self._begin(recipient.removeprefix(_NAMESPACE))]

    def finish(self) -> None:
        self.unfinished = False
