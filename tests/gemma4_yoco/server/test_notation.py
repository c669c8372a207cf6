"""A model that picks at random among the allowed tokens must still write valid arguments."""

import json

import jsonschema
import numpy as np
import pytest

from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.grammar import Grammar
from gemma4_yoco.server.protocol import ChatRequest
from gemma4_yoco.server.tools import CallReader, Tools
from gemma4_yoco.server.vocabulary import TokenTable
from tests.gemma4_yoco.server.scripted import EOS, allowed
from tests.gemma4_yoco.text.families import GEMMA

VOCABULARY = TokenTable(GEMMA, 300, [EOS])
TELLING = GEMMA.encode_rendered('<|"|>"\\{}[],:1a')  # drawn more often than the other tokens
TEXT, NUMBER = {"type": "string"}, {"type": "number"}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/t"}}}}


def fields(**properties):
    return {"properties": properties, "required": list(properties)}


# Each schema, and a call that it must admit, with ' for the quote token.
CASES = [
    ({"type": "object"}, "{a:[1.5,'x\n\"{b:',{c:null}],d:true}"),
    ({"properties": {"B": TEXT, "a": NUMBER, "ab": TEXT}, "required": ["ab"]}, "{ab:'',B:'x'}"),
    ({"properties": {"a": TEXT, "b": TEXT}}, "{}"),
    ({"required": ["a"], "additionalProperties": NUMBER}, "{a:1}"),
    ({"additionalProperties": TEXT}, "{x:'y'}"),
    (fields(a={"enum": ["on", "once", "\0\x7f\\🙂"]}, b={"const": 'é"'}), "{a:'once',b:'é\"'}"),
    (fields(a={"enum": [1, "x"]}, b={"enum": [""]}), '{a:"x",b:""}'),
    ({"properties": dict.fromkeys("abcde", NUMBER), "required": ["b", "e"]}, "{b:1,c:2,e:3}"),
    ({"properties": dict.fromkeys("abcde", NUMBER)}, "{a:1,d:2}"),
    (fields(a={"type": ["string", "null"]}, b={"anyOf": [TEXT, NUMBER]}), "{a:null,b:'x'}"),
    (
        fields(a=TEXT | {"minLength": 2, "maxLength": 3}, b=TEXT | {"maxLength": 0}),
        "{a:'éé',b:\"\"}",
    ),
    (fields(a={"type": "integer", "minimum": 3, "maximum": 12}), "{a:12}"),
    (fields(a={"type": "array", "items": TEXT, "minItems": 2, "maxItems": 3}), "{a:['x','y']}"),
    (fields(a={"type": "array", "maxItems": 1}, b={"type": "array"}), '{a:["x"],b:[]}'),
    (fields(a=TEXT | {"pattern": "^,[a-c]:$"}, b=TEXT), "{a:\",b:\",b:'x'}"),
    (fields(**{"a:b": TEXT}) | {"additionalProperties": False}, '{"a:b": "x"}'),
    (fields(**{"a b": TEXT, "@é[\\]": NUMBER}), "{@é[\\]:1,a b:'x'}"),
    ({"properties": {}, "additionalProperties": NUMBER}, "{城市:1,a b:2,'a:b':3}"),
    (fields(a={"$ref": "#/$defs/t"}) | {"$defs": {"t": TREE}}, "{a:{kids:[{kids:[]},{}]}}"),
    (fields(a={"allOf": [{"$ref": "#/$defs/n"}]}) | {"$defs": {"n": NUMBER}}, "{a:1}"),
    ({"properties": {"a": {"$ref": "#"}}, "additionalProperties": False}, '{"a": {}}'),
    ({"properties": {"a": False, "b": TEXT}}, "{b:'x'}"),
]


def constraint_for(schema):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    asked = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    request = ChatRequest.parse({"messages": [{"role": "user"}], **asked})
    grammar = Grammar(GEMMA)
    return VOCABULARY.constraint(grammar.lark(Tools(request, GEMMA).rule(grammar, None)), "tools")


def arguments(ids):
    [call] = filter(None, map(CallReader(GEMMA, VOCABULARY).push, ids))
    return json.loads(call.arguments)


@pytest.mark.parametrize(("schema", "example"), CASES)
def test_whatever_the_masks_allow_is_valid(schema, example):
    start, rng, finished = constraint_for(schema), np.random.default_rng(0), 0
    for _ in range(30):
        constraint, ids = start.copy(), []
        while len(ids) < 300 and EOS not in (options := allowed(constraint.mask())):
            weights = np.where(np.isin(options, TELLING), 40, 1)
            ids.append(int(rng.choice(options, p=weights / weights.sum())))
            constraint.accept(ids[-1])
        constraint.check()
        if len(ids) < 300:
            jsonschema.validate(arguments(ids), schema)
            finished += 1
    assert finished >= 10


@pytest.mark.parametrize(("schema", "example"), CASES)
def test_the_masks_allow_what_gemma_would_write(schema, example):
    constraint = constraint_for(schema)
    ids = GEMMA.encode_rendered(f"<|tool_call>call:f{example}<tool_call|>".replace("'", '<|"|>'))
    for at, token in enumerate([*ids, EOS]):
        assert token in allowed(constraint.mask()), GEMMA.decode(ids[: at + 1])
        constraint.accept(token)
    jsonschema.validate(arguments(ids), schema)


def test_the_quote_tokens_spelling_is_only_text():
    head, tail = '<|tool_call>call:f{a:<|"|><', '|"|><|"|>}<tool_call|>'
    assert arguments(GEMMA.encode_rendered(head) + GEMMA.encode_rendered(tail)) == {"a": '<|"|>'}


@pytest.mark.parametrize("nothing", [{"type": []}, {"anyOf": []}])
def test_a_choice_among_no_values_is_refused(nothing):
    with pytest.raises(ApiError, match="cannot be enforced"):
        constraint_for({"properties": {"a": nothing}})
