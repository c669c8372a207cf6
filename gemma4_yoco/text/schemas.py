"""Walk a JSON schema, and follow the references within it."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

type Schema = dict[str, Any]

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_SCHEMA_VALUES = (  # each holds a schema, or a list of them
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)


def resolve(root: Mapping[str, Any], reference: object) -> Any:
    """The part of `root` that a `$ref` points to, or None. Nothing is ever fetched."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    at: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(at, list):
            at = {str(index): item for index, item in enumerate(at)}
        if not isinstance(at, Mapping):
            return None
        at = at.get(step.replace("~1", "/").replace("~0", "~"))
    return at


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy with `change` made to every schema in it, the innermost first."""
    if isinstance(schema, list):
        return [rewritten(each, change) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for key in copy.keys() & _SCHEMA_VALUES:
        copy[key] = rewritten(copy[key], change)
    for key in copy.keys() & _SCHEMA_MAPS:
        if isinstance(copy[key], Mapping):
            copy[key] = {name: rewritten(each, change) for name, each in copy[key].items()}
    return change(copy)
