"""Tool calls: the grammar that `tool_choice` asks for, and the calls that a completion then holds.

Gemma 4 writes `<|tool_call>call:name{arguments}<tool_call|>`. A model of another family can only
be made to call, and then its whole answer is `{"name": ..., "arguments": ...}`.
"""

from typing import NamedTuple

from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.grammar import Grammar, checked, literal
from gemma4_yoco.server.notation import QUOTE, Notation, to_json
from gemma4_yoco.server.protocol import ChatRequest, Function, NamedTool, Schema
from gemma4_yoco.server.vocabulary import TokenTable
from gemma4_yoco.text import Tokenizer

_OPEN, _CLOSE = "<|tool_call>", "<tool_call|>"
_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


class Tools:
    """What one request's tools and `tool_choice` allow."""

    def __init__(self, request: ChatRequest, tokenizer: Tokenizer) -> None:
        choice = request.tool_choice
        self._functions = {tool.function.name: tool.function for tool in request.tools}
        if len(self._functions) < len(request.tools):
            raise ApiError("two tools have the same name", "tools")
        if isinstance(choice, NamedTool):
            if (name := choice.function.name) not in self._functions:
                raise ApiError(f"tool_choice names {name}, which is not in tools", "tool_choice")
            self._functions = {name: self._functions[name]}
        elif choice == "none":
            self._functions = {}

        self.forced = choice not in ("none", "auto")
        self.native = all(tokenizer.token_id(piece) is not None for piece in (_OPEN, _CLOSE, QUOTE))
        self._several = request.parallel_tool_calls and not isinstance(choice, NamedTool)
        if self.forced and not self._functions:
            raise ApiError("tool_choice is required, but there are no tools", "tool_choice")
        if self._functions and not self.forced and not self.native:
            raise ApiError(
                "only Gemma 4 can choose whether to call a tool: set tool_choice to required, "
                "none or a function",
                "tool_choice",
            )

    def rule(self, grammar: Grammar, json_answer: str | None) -> str:
        """Calls or, if they are not forced, the answer: `json_answer`, or else any text."""
        if not self._functions:
            return json_answer or "TEXT?"
        call = grammar.either([self._call(grammar, each) for each in self._functions.values()])
        calls = f"{call}+" if self._several and self.native else call
        if self.forced:
            return calls
        return grammar.either([json_answer, calls]) if json_answer else f"TEXT? ({calls})?"

    def _call(self, grammar: Grammar, function: Function) -> str:
        schema = self._schema(function)
        if not self.native:
            head = literal(_NAME + function.name + _ARGUMENTS)
            return f'{head} {grammar.json(schema)} "}}"'
        head, arguments = literal(f"call:{function.name}"), Notation(grammar, schema).arguments()
        return f"{grammar.marker(_OPEN)} {head} {arguments} {grammar.marker(_CLOSE)}"

    def _schema(self, function: Function) -> Schema:
        param = f"tools.{function.name}.parameters"
        if not function.parameters:
            return {"type": "object", "properties": {}, "additionalProperties": False}
        if function.parameters.get("type", "object") != "object":
            raise ApiError(f"{param} must describe an object", param)
        if not (self.forced or function.strict):  # as with OpenAI, the schema is then only advice
            return {"type": "object"}
        return checked(function.parameters | {"type": "object"}, param)


class CallReader:
    """Takes Gemma 4's calls out of a completion. The grammar has made them well formed."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: TokenTable) -> None:
        self._vocabulary = vocabulary
        self._open, self._close, self._quote = map(tokenizer.token_id, (_OPEN, _CLOSE, QUOTE))
        self._segments: list[list[int]] = []  # of the open call, split at each quote token

    def takes(self, token_id: int) -> bool:
        return bool(self._segments) or token_id == self._open

    def push(self, token_id: int) -> Call | None:
        if token_id in (self._open, self._quote):
            self._segments.append([])
        elif token_id != self._close:
            self._segments[-1].append(token_id)
        else:
            first, *rest = (self._vocabulary.bytes_of(*ids).decode() for ids in self._segments)
            name, brace, first = first.removeprefix("call:").partition("{")
            self._segments = []
            return Call(name, to_json([brace + first, *rest]))
        return None


def json_call(answer: str) -> Call:
    """The call of a model with no notation of its own."""
    name, _, arguments = answer.removeprefix(_NAME).removesuffix("}").partition(_ARGUMENTS)
    return Call(name, arguments)
