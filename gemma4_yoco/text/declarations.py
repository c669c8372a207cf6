"""Declare tools so that a template shows all of their parameters.

Gemma 4's and gpt-oss's templates read `type`, `properties`, `items`, `enum` and a few more
keywords, and skip the rest. So `$ref`, `allOf`, `const` and optional values are rewritten in those
terms. If a name, a description or an allowed value is still lost, as in a recursive schema, the
whole schema is added to the tool's description.
"""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from gemma4_yoco.errors import PromptError
from gemma4_yoco.text.schemas import Schema, resolve, rewritten
from gemma4_yoco.text.template import Template

# References are written out until a schema is this many times its size, or this deep.
_MAX_GROWTH, _MAX_DEPTH = 4, 16
_MAX_INLINED = 2**18  # characters, for all of a conversation's tools
_SCALARS = ("string", "integer", "number", "boolean", "null")
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_SHAPES = {"properties": Mapping} | dict.fromkeys(
    ("required", "enum", "allOf", "anyOf", "oneOf"), list | tuple
)


def adapt_tools(tools: object, template: Template) -> list[Mapping[str, Any]]:
    listed = isinstance(tools, Sequence) and all(isinstance(tool, Mapping) for tool in tools)
    if not (listed and isinstance(tools, Sequence)):
        raise PromptError("tools must be a list of JSON objects, as OpenAI's API takes them")
    if "tools" not in template.variables:
        raise PromptError("this model's chat template has no place for tools")
    if template.reads_whole_schemas:
        return list(tools)
    inliner, adapted = _Inliner(), []
    for index, tool in enumerate(tools):
        try:
            adapted.append(_adapt(tool, template, inliner))
        except (TypeError, AttributeError, ValueError, RecursionError) as error:
            raise PromptError(f"tools[{index}] has no valid JSON schema: {error}") from error
    return adapted


def _adapt(tool: Mapping[str, Any], template: Template, inliner: "_Inliner") -> Mapping[str, Any]:
    function = dict(tool.get("function", tool))
    function["description"] = function.get("description") or ""  # gpt-oss's template needs one
    adapted = {**tool, "function": function} if "function" in tool else function
    if not (schema := function.get("parameters")):
        return adapted

    def words_with(parameters: Schema) -> Counter[str]:
        function["parameters"] = parameters | {"type": "object"}
        return _words(template.declaration(adapted))

    schema = rewritten(schema, _well_formed)
    inlined, flattener = inliner.inlined(schema), _Flattener()
    flat = rewritten(inlined, flattener.flatten)
    complete = inliner.complete and flattener.complete
    complete = complete and _meaning(flat) <= words_with(flat) - words_with({})
    function["parameters"] = flat | {"type": "object"}
    if not complete:
        whole = json.dumps(inlined if inliner.complete else schema, ensure_ascii=False)
        note = f"The parameters' JSON schema is {whole}"
        function["description"] = f"{function['description']} {note}".lstrip()
    return adapted


def _well_formed(schema: Schema) -> Schema:
    """Leaves out an unset keyword, which some clients write as null, or as [] for {}."""
    for keyword, shape in _SHAPES.items():
        if keyword not in schema or isinstance(value := schema[keyword], shape):
            continue
        is_draft_3 = keyword == "required" and value is True and schema.get("type") != "object"
        if not value:
            del schema[keyword]
        elif not is_draft_3:
            kind = "an object" if shape is Mapping else "a list"
            raise ValueError(f"{keyword} must be {kind}, not {reprlib.repr(value)}")
    return schema


def _meaning(schema: Schema) -> Counter[str]:
    """The words of a schema's property names, their descriptions and the allowed values."""
    texts: list[str] = []

    def collect(part: Schema) -> Schema:
        for name, value in (part.get("properties") or {}).items():
            texts.extend([name, str(_as_schema(value).get("description") or "")])
        texts.extend(str(value) for value in part.get("enum", ()) if value is not None)
        return part

    rewritten(schema, collect)
    return _words(" ".join(texts))


def _words(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", text))


class _Inliner:
    """Writes each reference's target in its place, within a budget."""

    def __init__(self) -> None:
        self.complete = True  # whether no reference of the last schema was left out
        self._root: Schema = {}
        self._written, self._limit = 0, 0  # characters
        self._open: list[str] = ["#"]  # the references that are being written out

    def inlined(self, root: Schema) -> Schema:
        self.complete, self._root = True, root
        room = _MAX_GROWTH * len(json.dumps(root)) + 2**13
        self._limit = min(self._written + room, _MAX_INLINED)
        return self._inline(root)

    def _inline(self, schema: Any) -> Any:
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
        if reference in self._open or len(self._open) > _MAX_DEPTH or self._written > self._limit:
            self.complete = False
            return {"type": target.get("type", "object")} | schema
        self._written += len(json.dumps(target))
        self._open.append(reference)
        target = self._inline(target)
        self._open.pop()
        return _merged(target, schema)


class _Flattener:
    """Rewrites one schema, whose parts are flat already, without `allOf`, `anyOf` or `const`."""

    def __init__(self) -> None:
        self.complete = True  # whether no alternative was left out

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
    return schema if isinstance(schema, dict) else {}


def _listed(kinds: Any) -> list[str]:
    return kinds if isinstance(kinds, list) else [kinds] if kinds else []
