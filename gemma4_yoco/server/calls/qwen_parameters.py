"""A grammar for the parameters of Qwen3.5's calls, and the types with which to read them."""

from typing import Any, NoReturn

from gemma4_yoco.server.calls import values
from gemma4_yoco.server.calls.base import Signature
from gemma4_yoco.server.errors import unenforceable
from gemma4_yoco.server.grammar import Grammar, literal, regex
from gemma4_yoco.text.schemas import Schema, resolve

type Kinds = frozenset[str]  # JSON's types. With "string" among them, text is written bare

END = "\n</parameter>"
WORDS = {  # the chat template writes Python's spellings
    "boolean": {"true": "true", "True": "true", "false": "false", "False": "false"},
    "null": {"null": "null", "None": "null"},
}

_ANY = frozenset(values.KINDS)
_JSON = _ANY - {"string"}
_MAX_OPTIONS = 256  # of one value
_KEY = r"/[^>\n]+/"
_WITHOUT_END = rf"/(?s:.*)/ & ~{regex(f'(?s:.*){END}(?s:.*)')}"
_STARTS = {"object": r"\{", "array": r"\[", "number": "[-0-9]", "integer": "[-0-9]"}
_STARTS |= {"boolean": "[tfTF]"}


class Parameters:
    def __init__(self, grammar: Grammar, function: Signature) -> None:
        self._grammar, self._function, self._root = grammar, function, function.parameters
        self._kinds: dict[str, Kinds] = {}
        self._other_kinds = _ANY  # of a parameter that is not declared

    def kinds(self, key: str) -> Kinds:
        """Known once `rule` has been written."""
        return self._kinds.get(key, self._other_kinds)

    def rule(self) -> str:
        roots = self._options(self._root)
        root = roots[0] if len(roots) == 1 else {}
        return self._strict(root) if self._function.strict else self._loose(root)

    def _loose(self, root: Schema) -> str:
        """Any parameters in any order. One that cannot be a string must be JSON."""
        grammar, declared = self._grammar, root.get("properties")
        for key, schema in declared.items() if isinstance(declared, dict) else ():
            kinds = [values.kind_of(option) for option in self._options(schema)]
            known = frozenset(filter(None, kinds)) if kinds and all(kinds) else _ANY
            self._kinds[key] = known if "string" in known else _JSON
        text = self._ended(grammar.lexeme(_WITHOUT_END))
        typed = [key for key, kinds in self._kinds.items() if kinds == _JSON and _fits(key)]
        if not typed:
            return f"({self._tag(_KEY)} {text})*"
        keys, words = grammar.one_of(typed), [word for each in WORDS.values() for word in each]
        python = grammar.one_of([word for word in words if word.istitle()])
        as_json = f"{self._tag(keys)} ({grammar.json({})} | {python}) {literal(END + '\n')}"
        return f"({as_json} | {self._tag(f'({_KEY} & ~{keys})')} {text})*"

    def _strict(self, root: Schema) -> str:
        """The declared parameters in the schema's order or, if none are, any."""
        if not root or root.keys() - {"type", "properties", "required", "additionalProperties"}:
            self._refuse("its parameters must be a plain object")
        required, others = set(root.get("required", [])), root.get("additionalProperties", True)
        declared = root.get("properties", {})
        properties = declared | dict.fromkeys(sorted(required - declared.keys()), others)
        is_map = "properties" not in root or "additionalProperties" in root
        if is_map and not properties and others is not False:
            value, self._other_kinds = self._value(others)
            return f"({self._tag(_KEY)} {value})*"
        members = []
        for key, schema in properties.items():
            if not _fits(key):
                self._refuse(f"the name {key!r} cannot be written")
            if schema is not False:
                value, self._kinds[key] = self._value(schema)
                members.append(f"({self._tag(literal(key))} {value}){'?' * (key not in required)}")
        return " ".join(members)

    def _value(self, schema: Any) -> tuple[str, Kinds]:
        """A value with its closing tag, and its types."""
        grammar, options = self._grammar, self._options(schema)
        if not (options and all(map(values.is_plain, options))):  # then a string is quoted too
            whole = values.as_json(grammar, values.assertions(schema), self._root)
            return f"{whole} {literal(END + '\n')}", _JSON

        # The lexer never goes back, so text must part at once from a value that it could begin.
        bound = (each for each in options if len(each) > 1 or each["type"] in ("object", "array"))
        starts = [_STARTS[each["type"]] for each in bound if each["type"] in _STARTS]
        apart = "".join(f" & ~/{start}(?s:.*)/" for start in dict.fromkeys(starts))
        rules = []
        for option in options:
            if option["type"] == "string":
                text = values.string_lexeme(grammar, option)
                rules.append(self._ended(grammar.lexeme(f"{text} & {_WITHOUT_END}{apart}")))
            elif option["type"] in WORDS:
                allowed = option.get("enum", [True, False, None])
                spellings = {str(value).lower() for value in allowed} | {"null"}
                words = [word for word, json in WORDS[option["type"]].items() if json in spellings]
                rules.append(self._ended(grammar.one_of(words)))
            else:
                rules.append(f"{values.as_json(grammar, option, self._root)} {literal(END + '\n')}")
        return grammar.either(rules), frozenset(option["type"] for option in options)

    def _options(self, schema: Any) -> list[Schema]:
        """The schemas that are no union, of which this is the union. None if they are too many."""
        found, unread = [], [schema]
        for _ in range(_MAX_OPTIONS):
            rules = values.assertions(unread.pop())
            target = resolve(self._root, rules.get("$ref"))
            if target is not None and rules.keys() <= {"$ref", "type"}:
                unread.append(target)
            elif options := values.options_of(rules):
                unread += reversed(options[:_MAX_OPTIONS])
            else:
                found.append(rules)
            if not unread:
                return found
        return []

    def _tag(self, key: str) -> str:
        return self._grammar.lexeme(f'"<parameter=" {key} ">\\n"')

    def _ended(self, text: str) -> str:
        return self._grammar.lexeme(f"{text} {literal(END + '\n')}")

    def _refuse(self, cause: str) -> NoReturn:
        raise unenforceable(f"tools.{self._function.name}.parameters", f"for this model, {cause}")


def _fits(key: str) -> bool:
    return bool(key) and ">" not in key and "\n" not in key
