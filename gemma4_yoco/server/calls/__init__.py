"""Each family's notation for tool calls: a grammar that holds a model to it, and a reader of it."""

from gemma4_yoco.server.calls.base import CallDelta, CallReader, Notation, Signature
from gemma4_yoco.server.calls.gemma import GemmaNotation
from gemma4_yoco.server.calls.harmony import HarmonyNotation
from gemma4_yoco.server.calls.plain import PlainNotation
from gemma4_yoco.server.calls.qwen import QwenNotation
from gemma4_yoco.text import Tokenizer

__all__ = ["CallDelta", "CallReader", "Notation", "PlainNotation", "Signature", "notation_of"]


def notation_of(tokenizer: Tokenizer) -> type[Notation]:
    trained: tuple[type[Notation], ...] = (GemmaNotation, HarmonyNotation, QwenNotation)
    return next((notation for notation in trained if notation.fits(tokenizer)), PlainNotation)
