"""A model that picks at random among the allowed tokens must still write valid arguments."""

import json

import jsonschema
import numpy as np
import pytest

from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.grammar import Grammar
from gemma4_yoco.server.protocol import ChatRequest
from gemma4_yoco.server.tools import Tools
from gemma4_yoco.server.vocabulary import TokenTable
from tests.gemma4_yoco.server.scripted import EOS, allowed
from tests.gemma4_yoco.text.families import GEMMA, GPT_OSS, QWEN

FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER
TEXT, NUMBER = {"type": "string"}, {"type": "number"}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/t"}}}}


def fields(**properties):
    return {"properties": properties, "required": list(properties)}


def tagged(tag):
    return fields(tag={"const": tag}) | {"type": "object"}


PAIR = {"minItems": 2, "maxItems": 2}
TAGGED = {"oneOf": [{"$ref": f"#/$defs/{tag}"} for tag in "xy"], "discriminator": {}}

# Each schema, and a call that it must admit, with ' for the quote token.
CASES = [
    ({"type": "object"}, "{a:[1.5,'x\n\"{b:',{c:null}],d:true}"),
    ({"properties": {"B": TEXT, "a": NUMBER, "ab": TEXT}, "required": ["ab"]}, "{ab:'',B:'x'}"),
    ({"properties": {"a": TEXT, "b": TEXT}}, "{}"),
    ({"required": ["a"], "additionalProperties": NUMBER}, "{a:1}"),
    ({"additionalProperties": TEXT}, "{x:'y'}"),
    (fields(a={"enum": ["on", "once", "\0\x7f\\🙂"]}, b={"const": 'é"'}), "{a:'once',b:'é\"'}"),
    (fields(a={"enum": [1, "x"]}, b={"enum": [""]}), "{a:'x',b:''}"),
    ({"properties": dict.fromkeys("abcde", NUMBER), "required": ["b", "e"]}, "{b:1,c:2,e:3}"),
    ({"properties": dict.fromkeys("abcde", NUMBER)}, "{a:1,d:2}"),
    (fields(a={"type": ["string", "null"]}, b={"anyOf": [TEXT, NUMBER]}), "{a:null,b:'x'}"),
    (
        fields(a=TEXT | {"minLength": 2, "maxLength": 3}, b=TEXT | {"maxLength": 0}),
        "{a:'éé',b:''}",
    ),
    (fields(a={"type": "integer", "minimum": 3, "maximum": 12}), "{a:12}"),
    (fields(a={"type": "array", "items": TEXT, "minItems": 2, "maxItems": 3}), "{a:['x','y']}"),
    (fields(a={"type": "array", "maxItems": 1}, b={"type": "array"}), "{a:['x'],b:[]}"),
    (fields(a=TEXT | {"pattern": "^,[a-c]:$"}, b=TEXT), "{a:',b:',b:'x'}"),
    (fields(**{"a:b": TEXT}) | {"additionalProperties": False}, '{"a:b": "x"}'),
    (fields(**{"a b": TEXT, "@é[\\]": NUMBER}), "{@é[\\]:1,a b:'x'}"),
    ({"properties": {}, "additionalProperties": NUMBER}, "{城市:1,a b:2,'a:b':3}"),
    (fields(a={"$ref": "#/$defs/t"}) | {"$defs": {"t": TREE}}, "{a:{kids:[{kids:[]},{}]}}"),
    (fields(a={"allOf": [{"$ref": "#/$defs/n"}]}) | {"$defs": {"n": NUMBER}}, "{a:1}"),
    ({"properties": {"a": {"$ref": "#"}}, "additionalProperties": False}, '{"a": {}}'),
    ({"properties": {"a": False, "b": TEXT}}, "{b:'x'}"),
    ({"type": "object"}, "{\n  a : [1, 'x' ],\n  b: { }\n}"),
    (fields(a=TEXT, b={"type": "array", "items": NUMBER}), "{ a: 'x',\n b:[ 1, 2 ] }"),
    (fields(a=TEXT | {"pattern": r"\d/\d", "maxLength": 5}), "{a:'x1/2y'}"),
    (fields(a=TEXT | {"format": "date"}, b=TEXT | {"format": "path"}), "{a:'2028-02-29',b:'/'}"),
    (fields(a={"oneOf": [TEXT, NUMBER | {"minimum": 5}]}), "{a:'x'}"),
    (fields(a=TEXT | {"oneOf": [{"const": "x", "title": "X"}, {"const": "y"}]}), "{a:'y'}"),
    (fields(a={"oneOf": [{"const": 1, "title": "Low"}, {"const": 2}]}), "{a:2}"),
    (fields(a=TEXT | {"nullable": True, "x-order": 1, "deprecated": True}), "{a:'x'}"),
    (fields(a={"type": ["string", "null"], "enum": ["x", None]}), "{a:'x'}"),
    (fields(a={"type": ["string", "integer", "boolean", "array"]}), "{a:['x']}"),
    (fields(a={"allOf": [TEXT, {"maxLength": 2}]}), '{a:"x"}'),
    (fields(a={"type": "array", "prefixItems": [TEXT, NUMBER], **PAIR}), "{a:['x',1]}"),
    (fields(a=TAGGED) | {"$defs": {tag: tagged(tag) for tag in "xy"}}, "{a:{tag:'y'}}"),
]


class Calling:
    """One function's grammar and reader, in a family's notation."""

    def __init__(self, family, schema, tool_choice="required"):
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        asked = {"tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": False}
        request = ChatRequest.parse({"messages": [{"role": "user"}], **asked})
        grammar, vocabulary = Grammar(family), TokenTable(family, 300, [EOS])
        self.family, self.tools = family, Tools(request, family, vocabulary, grammar)
        self.start = vocabulary.constraint(grammar.source(self.tools.rule()), "tools")

    def read(self, ids):
        reader = self.tools.reader(self.family.encode_rendered("<|start|>assistant"))
        deltas = [delta for token in ids for delta in reader.push(token) or ()]
        assert [delta.name for delta in deltas if delta.name] == ["f"]
        return json.loads("".join(delta.arguments for delta in deltas))

    def accepted(self, text):
        """The arguments of a call that the masks must allow."""
        constraint, ids = self.start.copy(), self.family.encode_rendered(text)
        for at, token in enumerate([*ids, EOS]):
            assert token in allowed(constraint.mask()), self.family.decode(ids[: at + 1])
            constraint.accept(token)
        return self.read(ids)

    def draws(self, count):
        """The arguments of those random calls that end soon enough."""
        rng = np.random.default_rng(0)
        telling = self.family.encode_rendered('<|"|>"\\{}[],:1a')  # drawn more often
        phrases = ["\n</parameter>\n", "\n</parameter>\n</function>", "None", "</function>"]
        for _ in range(count):
            constraint, ids, plan = self.start.copy(), [], []
            while len(ids) < 400 and EOS not in (options := allowed(constraint.mask())):
                if self.family is QWEN and not plan and rng.random() < 0.3:
                    plan = QWEN.encode_rendered(rng.choice(phrases))
                if not (plan and plan[0] in options):
                    weights = np.where(np.isin(options, telling), 40, 1)
                    plan = [int(rng.choice(options, p=weights / weights.sum()))]
                ids.append(plan.pop(0))
                constraint.accept(ids[-1])
            constraint.check()
            if len(ids) < 400:
                yield self.read(ids)


def gemma_call(arguments):
    return f"<|tool_call>call:f{arguments}<tool_call|>".replace("'", '<|"|>')


def qwen_call(**arguments):
    lines = (f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in arguments.items())
    return f"<tool_call>\n<function=f>\n{''.join(lines)}</function>\n</tool_call>"


def validate(arguments, schema):
    standard = json.dumps(schema).replace('"string", "nullable": true', '["string", "null"]')
    jsonschema.validate(arguments, json.loads(standard), format_checker=FORMATS)


@pytest.mark.parametrize("family", [GEMMA, QWEN], ids=["gemma", "qwen"])
@pytest.mark.parametrize(("schema", "example"), CASES)
def test_whatever_the_masks_allow_is_valid(family, schema, example):
    drawn = list(Calling(family, schema).draws(20))
    assert len(drawn) >= 5
    for arguments in drawn:
        validate(arguments, schema)


@pytest.mark.parametrize("family", [GEMMA, QWEN, GPT_OSS], ids=["gemma", "qwen", "gpt-oss"])
@pytest.mark.parametrize(
    "schema",
    [
        fields(a=TEXT, b=NUMBER, c={"type": ["object", "string"]}),
        {"properties": {"a": {"type": [{}]}, "b": {"anyOf": 3}, "c": {"$ref": "#/properties/c"}}},
        {"properties": {"": NUMBER, ">": NUMBER, "a": {"enum": 1}, "b": {"allOf": []}}},
        {"properties": [1], "$ref": []},
    ],
)
def test_a_schema_that_is_only_advice_still_gives_an_object(family, schema):
    drawn = list(Calling(family, schema, "auto").draws(20))
    assert len(drawn) >= 5 and all(isinstance(arguments, dict) for arguments in drawn)


@pytest.mark.parametrize(("schema", "example"), CASES)
def test_the_masks_allow_what_gemma_would_write(schema, example):
    validate(Calling(GEMMA, schema).accepted(gemma_call(example)), schema)


@pytest.mark.parametrize(("schema", "example"), CASES)
def test_the_masks_allow_the_same_arguments_as_qwens_template_writes_them(schema, example):
    arguments = Calling(GEMMA, schema).accepted(gemma_call(example))
    written = {
        key: json.dumps(value) if isinstance(value, dict | list) else value
        for key in [*schema.get("properties", ()), *arguments]
        if (value := arguments.get(key, ...)) is not ...
    }
    if "allOf" in str(schema) and "maxLength" in str(schema):  # JSON's quotes, in either notation
        written = {"a": '"x"'}
    assert Calling(QWEN, schema).accepted(qwen_call(**written)) == arguments


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (TEXT, "3", "3"),
        (TEXT, "None", "None"),
        (TEXT, '\n"a"\\\n</param\n', '\n"a"\\\n</param\n'),
        (NUMBER, "3", 3),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"anyOf": [TEXT, {"type": "null"}]}, "None", None),
        ({"anyOf": [TEXT, {"type": "null"}]}, "Nonesuch", "Nonesuch"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "12 Main St", "12 Main St"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": "array"}, '["</parameter>", 1]', ["</parameter>", 1]),
        ({}, '{"b": null}', {"b": None}),
    ],
)
def test_qwens_values_take_the_declared_type(schema, text, value, tool_choice):
    assert Calling(QWEN, fields(a=schema), tool_choice).accepted(qwen_call(a=text)) == {"a": value}


@pytest.mark.parametrize(
    ("name", "example"),
    [
        ("date-time", "2026-12-31T23:59:00.5+01:00"),
        ("time", "08:30:00Z"),
        ("duration", "P1DT2H30M"),
        ("email", "a.b+c@mail.example"),
        ("hostname", "a-1.example"),
        ("ipv4", "192.0.2.255"),
        ("ipv6", "2001:db8::1"),
        ("ipv6", "::1"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000"),
        ("uri", "https://a.example/b?c=%20#d"),
    ],
)
def test_a_string_with_a_format_is_in_gemmas_quotes(name, example):
    """llguidance's own rule for each format judges what ours allows."""
    schema = fields(a=TEXT | {"format": name})
    calling, as_json = Calling(GEMMA, schema), Calling(GPT_OSS, schema)
    assert calling.accepted(gemma_call(f"{{a:'{example}'}}")) == {"a": example}
    drawn = list(calling.draws(10))
    assert drawn
    for arguments in drawn:
        validate(arguments, schema)
        if name != "uri":  # ours leaves an authority's form unchecked
            as_json.accepted(
                f" to=functions.f<|channel|>commentary<|message|>{json.dumps(arguments)}"
            )


def test_the_quote_tokens_spelling_is_only_text():
    head, tail = '<|tool_call>call:f{a:<|"|><', '|"|><|"|>}<tool_call|>'
    ids = GEMMA.encode_rendered(head) + GEMMA.encode_rendered(tail)
    assert Calling(GEMMA, fields(a=TEXT)).read(ids) == {"a": '<|"|>'}


@pytest.mark.parametrize("family", [GEMMA, QWEN], ids=["gemma", "qwen"])
@pytest.mark.parametrize("nothing", [{"type": []}, {"anyOf": []}])
def test_a_choice_among_no_values_is_refused(family, nothing):
    with pytest.raises(ApiError, match="cannot be enforced"):
        Calling(family, {"properties": {"a": nothing}})
