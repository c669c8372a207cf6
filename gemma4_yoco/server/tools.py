"""What a request's tools and `tool_choice` allow the model to call."""

from collections.abc import Sequence

from gemma4_yoco.server.calls import CallReader, PlainNotation, Signature, notation_of
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.grammar import Grammar
from gemma4_yoco.server.protocol import AllowedTools, ChatRequest, Function, NamedTool
from gemma4_yoco.server.schema import enforceable
from gemma4_yoco.server.vocabulary import TokenTable
from gemma4_yoco.text import Tokenizer

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Tools:
    def __init__(
        self, request: ChatRequest, tokenizer: Tokenizer, vocabulary: TokenTable, grammar: Grammar
    ) -> None:
        declared = {tool.function.name: tool.function for tool in request.tools}
        if len(declared) < len(request.tools):
            raise ApiError("two tools have the same name", "tools")
        choice = request.tool_choice
        if isinstance(choice, NamedTool):
            mode, names = "function", [choice.function.name]
        elif isinstance(choice, AllowedTools):
            mode = choice.allowed_tools.mode
            names = [tool.function.name for tool in choice.allowed_tools.tools]
        else:
            mode, names = choice, [] if choice == "none" else list(declared)
        if unknown := [name for name in names if name not in declared]:
            raise ApiError(f"tool_choice names {unknown[0]}, which is not in tools", "tool_choice")

        self.forced = mode in ("required", "function")
        self._functions = [declared[name] for name in dict.fromkeys(names)]
        self._several = request.parallel_tool_calls and mode != "function"
        self._grammar = grammar
        self._notation = notation_of(tokenizer)(tokenizer, vocabulary, grammar)
        if self.forced and not names:
            raise ApiError("tool_choice is required, but there are no tools", "tool_choice")
        if names and not self.forced and isinstance(self._notation, PlainNotation):
            raise ApiError(
                "only Gemma 4, Qwen3.5 and gpt-oss can choose whether to call a tool: set "
                "tool_choice to required, none or a function",
                "tool_choice",
            )
        if names and not self.forced and "tools" not in tokenizer.chat_variables:
            raise ApiError("this model's chat template has no place for tools", "tools")

    def rule(self) -> str | None:
        """The calls, if any are allowed."""
        signatures = [self._signature(function) for function in self._functions]
        return self._notation.rule(signatures, several=self._several) if signatures else None

    def reader(self, prompt: Sequence[int]) -> CallReader | None:
        return self._notation.reader(prompt) if self._functions else None

    def _signature(self, function: Function) -> Signature:
        name, param = function.name, f"tools.{function.name}.parameters"
        if not function.parameters:
            return Signature(name, _NO_PARAMETERS, strict=True)
        if function.parameters.get("type", "object") != "object":
            raise ApiError(f"{param} must describe an object", param)
        schema = function.parameters | {"type": "object", "nullable": False}
        if self.forced or function.strict:
            return Signature(name, enforceable(self._grammar, schema, param), strict=True)
        return Signature(name, schema, strict=False)  # as with OpenAI, it is then only advice
