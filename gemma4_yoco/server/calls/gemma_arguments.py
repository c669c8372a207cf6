"""A grammar for Gemma 4's notation of a call's arguments: `{city:<|"|>Paris<|"|>,days:3}`.

It is JSON with bare keys, and with strings unescaped between two marker tokens. A value whose
schema only llguidance's own compiler can follow, such as an `allOf` of several, is in plain JSON.
"""

import json
import re
from typing import Any

from gemma4_yoco.server.calls import values
from gemma4_yoco.server.grammar import Grammar, literal
from gemma4_yoco.text.schemas import Schema, resolve

QUOTE = '<|"|>'

_KEY = r'[^\x00-\x20"{},:]([^\x00-\x1f"{},:]*[^\x00-\x20"{},:])?'  # reads back without quotes
_DEFINITION = re.compile(r"#/(\$defs|definitions)/[^/]+")


class Arguments:
    """Rules for the values of one schema, which llguidance has already found well formed."""

    def __init__(self, grammar: Grammar, root: Schema) -> None:
        self._grammar, self._root = grammar, root
        self._quote = grammar.marker(QUOTE)
        self._named: dict[str, str] = {}
        self._unwritten: list[tuple[str, Any]] = []

    def rule(self) -> str:
        references = re.findall(r'"\$ref": "([^"]*)"', json.dumps(self._root))
        if not all(map(_DEFINITION.fullmatch, references)):  # the others need the whole schema
            return self._grammar.json(self._root)
        start = self._value(self._root)
        while self._unwritten:
            name, schema = self._unwritten.pop()
            self._grammar.define(name, self._value(schema))
        return start

    def _value(self, schema: Any) -> str:
        rules = values.assertions(schema)
        if not rules:
            return self._once("any", {"type": list(values.KINDS)})
        if "$ref" in rules and (target := resolve(self._root, rules["$ref"])) is not None:
            if rules.keys() <= {"$ref", "type"} and _has_type(target, rules.get("type")):
                return self._once(rules["$ref"], target)
        elif options := values.options_of(rules):
            return self._grammar.either([self._value(option) for option in options])
        return self._plain(rules) or values.as_json(self._grammar, rules, self._root)

    def _once(self, key: str, schema: Any) -> str:
        if key not in self._named:
            self._named[key] = self._grammar.declare()
            self._unwritten.append((self._named[key], schema))
        return self._named[key]

    def _plain(self, rules: Schema) -> str | None:
        """Nothing for numbers, booleans and null, which read as in JSON."""
        kind, keywords = rules.get("type"), rules.keys() - {"type"}
        if not values.is_plain(rules):
            return None
        if kind == "string" and rules.get("enum") != []:
            return self._string(rules)
        if kind == "array" and keywords <= {"items", "prefixItems", "minItems", "maxItems"}:
            return self._array(rules)
        if kind == "object" and keywords <= {"properties", "required", "additionalProperties"}:
            return self._object(rules)
        return None

    def _string(self, rules: Schema) -> str:
        text = values.string_lexeme(self._grammar, rules)
        return self._grammar.rule(f"{self._quote} {text} {self._quote}")

    def _array(self, rules: Schema) -> str | None:
        least, most = int(rules.get("minItems", 0)), rules.get("maxItems")
        items, first = rules.get("items", True), rules.get("prefixItems")
        if first and least == len(first) == most:  # a tuple
            return self._enclosed("[]", " comma ".join(map(self._value, first)), required=True)
        if first or most == 0 or items is False or isinstance(items, list):
            return None
        item = self._value(items)
        count = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        more = "" if most == 1 else f"(comma {item}){count}"
        return self._enclosed("[]", f"{item} {more}", required=least > 0)

    def _object(self, rules: Schema) -> str | None:
        grammar, others = self._grammar, rules.get("additionalProperties", True)
        required = set(rules.get("required", []))
        is_map = "properties" not in rules or "additionalProperties" in rules
        if is_map and not (rules.get("properties") or required or others is False):
            key = f'(/{_KEY} ?:/ | {self._string({})} ":") space'
            member = grammar.rule(f"{key} {self._value(others)}")
            return self._enclosed("{}", f"{member} (comma {member})*", required=False)

        properties = dict.fromkeys(sorted(required), others) | rules.get("properties", {})
        if not all(re.fullmatch(_KEY, key) for key in properties):
            return None
        members = [
            (f"{literal(key + ':')} space {self._value(properties[key])}", key in required)
            for key in sorted(properties, key=str.lower)  # as the chat template writes them
            if properties[key] is not False
        ]
        if not members:
            return grammar.rule('"{" space "}"')
        return self._enclosed("{}", self._some(members), required=bool(required))

    def _some(self, members: list[tuple[str, bool]]) -> str:
        """One or more of these in order, with all that are required. Halving keeps it shallow."""
        if len(members) == 1:
            return self._grammar.rule(members[0][0])
        halves = members[: len(members) // 2], members[len(members) // 2 :]
        left, right = map(self._some, halves)
        needs_left, needs_right = (any(needed for _, needed in half) for half in halves)
        both = f"{left} (comma {right}){'' if needs_right else '?'}"
        return self._grammar.either([both] if needs_left else [both, right])

    def _enclosed(self, brackets: str, inside: str, *, required: bool) -> str:
        optional = "" if required else "?"
        return self._grammar.rule(
            f'"{brackets[0]}" space ({inside} space){optional} "{brackets[1]}"'
        )


def _has_type(schema: Any, kind: Any) -> bool:
    return kind is None or (isinstance(schema, dict) and schema.get("type") == kind)
