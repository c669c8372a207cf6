"""Read a value's schema for a notation that writes strings bare, which `%json` cannot do."""

import json
from typing import Any

from gemma4_yoco.server.grammar import Grammar, regex
from gemma4_yoco.text.schemas import Schema

KINDS = ("string", "array", "object", "number", "boolean", "null")

_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS_OF = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"minProperties", "maxProperties"},
    "number": _NUMERIC,
    "integer": _NUMERIC,
    "boolean": set(),
    "null": set(),
}
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf"}
_GENERAL = {"type", "enum", *_COMBINING}
_ASSERTIONS = _GENERAL.union(*_KEYWORDS_OF.values())  # llguidance refuses the others that exist
_KINDS_OF = {str: ["string"], list: ["array"], dict: ["object"], bool: ["boolean"]}
_KINDS_OF |= {int: ["number", "integer"], float: ["number"], type(None): ["null"]}

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = rf"([1-9]\d{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_URI_TEXT = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_SHORT_IPV6 = (  # `::` stands for at least one of the eight groups
    f"({_GROUP}:){{{n}}}{'' if n else ':'}:({_GROUP}(:{_GROUP}){{0,{6 - n}}})?" for n in range(7)
)
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([f"({_GROUP}:){{7}}{_GROUP}", *_SHORT_IPV6]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}


def assertions(schema: Any) -> Schema:
    """The keywords that restrict a value, without annotations and those for other types."""
    if not isinstance(schema, dict):
        return {"enum": []} if schema is False else {}
    kind = kind_of(schema)
    wanted = _GENERAL | _KEYWORDS_OF[kind] if kind else _ASSERTIONS
    rules = {key: value for key, value in schema.items() if key in wanted}
    if "const" in schema:
        rules["enum"] = [schema["const"]]
    if kind and isinstance(rules.get("enum"), list):
        rules["enum"] = [value for value in rules["enum"] if kind in _KINDS_OF[type(value)]]
    return rules


def kind_of(schema: Schema) -> str | None:
    """Its type, if it has just one."""
    kind = schema.get("type")
    return kind if isinstance(kind, str) and kind in _KEYWORDS_OF else None


def is_plain(rules: Schema) -> bool:
    """Whether it has one type, and is not made of other schemas."""
    return bool(kind_of(rules)) and not rules.keys() & _COMBINING


def options_of(rules: Schema) -> list[Any]:
    """The schemas of which `rules` is the union, if it is one.

    llguidance takes a `oneOf` only if its options cannot overlap, and then it is an `anyOf`.
    """
    kinds = rules.get("type", list(KINDS))
    if not rules.keys() & _COMBINING:
        each = [assertions(rules | {"type": k}) for k in kinds] if isinstance(kinds, list) else []
        return [option for option in each if option.get("enum") != []]
    [keyword, *others] = rules.keys() - {"type"}
    options = rules[keyword]
    if others or not isinstance(options, list) or (keyword == "allOf" and len(options) > 1):
        return []
    if "type" not in rules:
        return options
    agree = all(isinstance(each, dict) and each.get("type", kinds) == kinds for each in options)
    return [each | {"type": kinds} for each in options] if agree else []


def string_lexeme(grammar: Grammar, rules: Schema) -> str:
    """The unescaped text of a string that follows `rules`."""
    least, most = int(rules.get("minLength", 0)), rules.get("maxLength")
    parts = [f"/(?s:.){{{least},{'' if most is None else int(most)}}}/"]
    if "enum" in rules:
        parts.append(grammar.one_of(rules["enum"]))
    if "format" in rules:
        parts.append(regex(_FORMATS[rules["format"]]))
    if pattern := rules.get("pattern"):  # it may match anywhere, unless it is anchored
        before = "" if "^" in pattern.replace("[^", "") else "/(?s:.*)/"
        after = "" if "$" in pattern else "/(?s:.*)/"
        parts.append(f"({before} {regex(pattern)} {after})")
    return grammar.lexeme(" & ".join(parts))


def as_json(grammar: Grammar, schema: Schema, root: Schema) -> str:
    """A value in plain JSON. Its references are to the definitions of `root`."""
    sections = root.keys() & ("$defs", "definitions") if '"$ref"' in json.dumps(schema) else ()
    return grammar.json(schema | {section: root[section] for section in sorted(sections)})
