"""Prepare a client's JSON schema for llguidance, or refuse one that no mask can enforce."""

import json

from gemma4_yoco.server.errors import ApiError, unenforceable
from gemma4_yoco.server.grammar import Grammar
from gemma4_yoco.text.schemas import Schema, rewritten

MAX_SCHEMA_BYTES = 2**16

_DEFINED_FORMATS = (  # by JSON Schema. Any other, such as Pydantic's `path`, is an annotation
    *("date", "time", "date-time", "duration", "email", "idn-email", "hostname", "idn-hostname"),
    *("ipv4", "ipv6", "uri", "uri-reference", "uri-template", "iri", "iri-reference", "uuid"),
    *("json-pointer", "relative-json-pointer", "regex"),
)


def enforceable(grammar: Grammar, schema: Schema, param: str) -> Schema:
    """`schema` in the terms that llguidance knows. `param` is the field that it came from."""
    if len(json.dumps(schema, ensure_ascii=False).encode()) > MAX_SCHEMA_BYTES:
        raise ApiError(f"{param} is over the limit of {MAX_SCHEMA_BYTES:,} bytes", param)
    schema = rewritten(schema, _standard)
    if fault := grammar.fault_of(schema):
        raise unenforceable(param, fault)
    return schema


def closed(schema: Schema) -> Schema:
    """`schema`, in which an object that declares properties has no others unless it says so."""
    shut = {"additionalProperties": False}
    return rewritten(schema, lambda each: shut | each if "properties" in each else each)


def _standard(schema: Schema) -> Schema:
    schema.pop("x-guidance", None)
    if schema.get("format") not in _DEFINED_FORMATS:
        schema.pop("format", None)
    if "oneOf" in schema and "anyOf" not in schema and _options_are_apart(schema):
        schema["anyOf"] = schema.pop("oneOf")
    return _or_null(schema) if schema.get("nullable") is True else schema


def _options_are_apart(schema: Schema) -> bool:
    """Whether a `oneOf` has a tag, or lists different constants. llguidance sees neither."""
    options = schema["oneOf"] if isinstance(schema["oneOf"], list) else [{}]
    constants = [each.get("const") for each in options if isinstance(each, dict)]
    distinct = {each for each in constants if isinstance(each, str | int | float)}
    return "discriminator" in schema or len(distinct) == len(options)


def _or_null(schema: Schema) -> Schema:
    """OpenAPI's `nullable`, which Google's SDKs write and Gemma 4's template reads."""
    null = {"type": "null"}
    if "$ref" in schema and "anyOf" not in schema:
        schema["anyOf"] = [{"$ref": schema.pop("$ref")}]
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    for keyword, value in (("type", "null"), ("enum", None), ("anyOf", null), ("oneOf", null)):
        if isinstance(options := schema.get(keyword), list) and value not in options:
            schema[keyword] = [*options, value]
    return schema
