"""The form that `response_format` or `structured_outputs` gives an answer."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

from gemma4_yoco.server.body import parse_object
from gemma4_yoco.server.errors import ApiError, unenforceable
from gemma4_yoco.server.grammar import Grammar, regex
from gemma4_yoco.server.protocol import GenerationRequest, StructuredOutputs
from gemma4_yoco.server.schema import closed, enforceable

MAX_GRAMMAR_PARTS = 512  # llguidance takes time quadratic in a fault's depth to report it

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)


def answer_rule(request: GenerationRequest, grammar: Grammar) -> tuple[str | None, str]:
    """The answer's rule, if it has one, and the field that asks for it."""
    form, outputs = request.response_format, request.structured_outputs or StructuredOutputs()
    param = "structured_outputs"
    forms = ("json_", "json_object", "regex", "choice", "grammar")
    asked = [name for name in forms if getattr(outputs, name) not in (None, False)]
    if form and form.type != "text":
        if asked:
            raise ApiError("give response_format or structured_outputs, not both", param)
        schema = form.json_schema.schema_ if form.json_schema else None
        return _json(grammar, schema, outputs, "response_format"), "response_format"
    if len(asked) > 1:
        raise ApiError(f"{param} takes one of json, json_object, regex, choice and grammar", param)

    if outputs.choice is not None:
        return grammar.one_of(outputs.choice), param
    if outputs.regex is not None:
        return grammar.lexeme(regex(outputs.regex)), param
    if outputs.grammar is not None:
        return grammar.nested(_as_lark(outputs.grammar, param)), param
    given = outputs.json_
    schema = parse_object(given, f"{param}.json") if isinstance(given, str) else given
    return _json(grammar, schema, outputs, param) if asked else None, param


def _json(grammar: Grammar, schema: dict | None, options: StructuredOutputs, param: str) -> str:
    schema = {"type": "object"} if schema is None else schema
    schema = closed(schema) if options.disable_additional_properties else schema
    return grammar.json(enforceable(grammar, schema, param), options.whitespace_pattern)


def _as_lark(source: str, param: str) -> str:
    """A grammar in Lark, or in the GBNF of llama.cpp and xgrammar."""
    rules = sum(":" in line for line in source.split("\n"))
    if rules + sum(map(source.count, "([{")) > MAX_GRAMMAR_PARTS:
        raise ApiError(f"the grammar has over {MAX_GRAMMAR_PARTS} rules and brackets", param)
    if not _GBNF_RULE.search(source):
        return source
    try:
        return gbnf_to_lark(source)
    except Exception as error:  # the converter raises nothing narrower
        raise unenforceable(param, f"it is neither Lark nor GBNF: {error}") from None
