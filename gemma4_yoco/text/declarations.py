"""Declare tools so that a template shows all of their parameters.

Gemma 4's and gpt-oss's templates read `type`, `properties`, `items`, `enum` and a few more
keywords, and skip the rest. So `$ref`, `allOf`, `const` and optional values are rewritten in those
terms. A schema that cannot be, such as a recursive one, is also added whole to the description.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gemma4_yoco.errors import PromptError
from gemma4_yoco.text.schemas import Schema, resolve, rewritten
from gemma4_yoco.text.template import Template

# References are written out until a schema is this many times its size, or this deep.
_MAX_GROWTH, _MAX_DEPTH = 4, 16
_SCALARS = ("string", "integer", "number", "boolean", "null")
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def adapt_tools(tools: object, template: Template) -> list[Mapping[str, Any]]:
    listed = isinstance(tools, Sequence) and all(isinstance(tool, Mapping) for tool in tools)
    if not (listed and isinstance(tools, Sequence)):
        raise PromptError("tools must be a list of JSON objects, as OpenAI's API takes them")
    if "tools" not in template.variables:
        raise PromptError("this model's chat template has no place for tools")
    try:
        return [tool if template.reads_whole_schemas else _adapt(tool, template) for tool in tools]
    except (TypeError, AttributeError, ValueError, RecursionError) as error:
        raise PromptError(f"a tool's parameters are not a valid JSON schema: {error}") from error


def _adapt(tool: Mapping[str, Any], template: Template) -> Mapping[str, Any]:
    function = dict(tool.get("function", tool))
    function["description"] = function.get("description") or ""  # gpt-oss's template needs one
    adapted = {**tool, "function": function} if "function" in tool else function
    if not (schema := function.get("parameters")):
        return adapted

    inliner = _Inliner(schema)
    inlined = inliner.inline(schema)
    flattener = _Flattener()
    function["parameters"] = rewritten(inlined, flattener.flatten) | {"type": "object"}
    shown = set(re.findall(r"\w+", template.declaration(adapted)))
    if not (inliner.complete and flattener.complete and flattener.words <= shown):
        whole = json.dumps(inlined if inliner.complete else schema, ensure_ascii=False)
        note = f"The parameters' JSON schema is {whole}"
        function["description"] = f"{function['description']} {note}".lstrip()
    return adapted


class _Inliner:
    """Writes each reference's target in its place, within a budget."""

    def __init__(self, root: Schema) -> None:
        self.complete = True  # whether no reference was left out
        self._root = root
        self._room = _MAX_GROWTH * len(json.dumps(root)) + 2**13  # characters
        self._open: list[str] = ["#"]  # the references that are being written out

    def inline(self, schema: Any) -> Any:
        if isinstance(schema, Mapping):
            schema = {k: v for k, v in schema.items() if k not in ("$defs", "definitions")}
        return rewritten(schema, self._replace)

    def _replace(self, schema: Schema) -> Schema:
        if (reference := schema.pop("$ref", None)) is None:
            return schema
        target = resolve(self._root, reference)
        if not isinstance(target, Mapping):
            self.complete = False
            return schema
        if reference in self._open or len(self._open) > _MAX_DEPTH or self._room < 0:
            self.complete = False
            return {"type": target.get("type", "object")} | schema
        self._room -= len(json.dumps(target))
        self._open.append(reference)
        target = self.inline(target)
        self._open.pop()
        return _merged(target, schema)


class _Flattener:
    """Rewrites one schema, whose parts are flat already, without `allOf`, `anyOf` or `const`."""

    def __init__(self) -> None:
        self.complete = True  # whether no alternative was left out
        self.words: set[str] = set()  # in the names of properties

    def flatten(self, schema: Schema) -> Schema:
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        for part in schema.pop("allOf", ()):
            schema = _merged(_as_schema(part), schema)
        for keyword in schema.keys() & ("anyOf", "oneOf"):
            schema = _merged(self._union(list(map(_as_schema, schema.pop(keyword)))), schema)
        if "type" not in schema and (kind := _implied_type(schema)):
            schema["type"] = kind
        kinds = schema.get("type")
        if isinstance(kinds, list) and schema.keys() & ("properties", "items", "enum"):
            # Templates read these keywords only beside a single type.
            schema |= self._union([{"type": kind} for kind in kinds])
        if "enum" in schema and not isinstance(schema.get("default", ""), str):
            del schema["default"]  # gpt-oss's template fails on it
        for name in schema.get("properties") or ():
            self.words.update(re.findall(r"\w+", name))
        return schema

    def _union(self, options: list[Schema]) -> Schema:
        values = [option for option in options if option.get("type") != "null"]
        nullable = len(values) < len(options) or any(each.get("nullable") for each in values)
        union: Schema = {"nullable": True} if nullable else {}
        if len(values) <= 1:
            return values[0] | union if values else {"type": "null"}
        kinds = [kind for option in values for kind in _listed(option.get("type"))]
        if kinds := list(dict.fromkeys(kinds)):
            union["type"] = kinds if len(kinds) > 1 else kinds[0]
        if kinds == ["string"] and all("enum" in option for option in values):
            return union | {"enum": [word for option in values for word in option["enum"]]}
        self.complete &= all(v.get("type") in _SCALARS and "enum" not in v for v in values)
        return union


def _merged(base: Schema, own: Schema) -> Schema:
    """Both schemas' keywords and properties. Where both have one, `own`'s is kept."""
    merged = base | own
    if "properties" in base and "properties" in own:
        merged["properties"] = base["properties"] | own["properties"]
    if "required" in base and "required" in own:
        merged["required"] = list(dict.fromkeys([*base["required"], *own["required"]]))
    return merged


def _implied_type(schema: Schema) -> str | list[str] | None:
    if kinds := list(dict.fromkeys(_TYPES.get(type(v), "object") for v in schema.get("enum", ()))):
        return kinds if len(kinds) > 1 else kinds[0]
    return "object" if "properties" in schema else "array" if "items" in schema else None


def _as_schema(schema: Any) -> Schema:
    return {} if isinstance(schema, bool) else schema


def _listed(kinds: Any) -> list[str]:
    return kinds if isinstance(kinds, list) else [kinds] if kinds else []
