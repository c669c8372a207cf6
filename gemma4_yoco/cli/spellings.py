"""Rewrite a command line of vLLM's or SGLang's into our own flags, before Typer reads it."""

import json
import re
from collections import deque
from contextlib import suppress
from dataclasses import fields
from typing import Any

from typer.core import TyperCommand

from gemma4_yoco.aliases import ENGINE, Settings, translate
from gemma4_yoco.cli.options import EngineOptions
from gemma4_yoco.cli.output import note
from gemma4_yoco.errors import SettingError

_ENGINE_OPTIONS = {field.name for field in fields(EngineOptions)}
_ADAPTERS = ("lora_modules", "lora_paths")  # each takes one entry or several


class EngineCommand(TyperCommand):
    """Takes the flags of `aliases.ENGINE`, underscores for dashes, and `--flag.key value`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given, others = self._split(deque(args))
        settings = translate(given, ENGINE, note, _flag)
        if "lora_modules" in settings and not isinstance(self, ServeCommand):
            raise SettingError("--lora-modules is for serve; here, give the adapter as --model")
        flags = [self._written(key, value) for key, value in settings.items() if value is not None]
        return super().parse_args(ctx, [*filter(None, flags), *others])

    def _split(self, args: deque[str]) -> tuple[Settings, list[str]]:
        """The engine's settings by name, and the arguments that are left."""
        options = {flag: p for p in self.params for flag in (*p.opts, *p.secondary_opts)}
        given: Settings = {}
        others: list[str] = []
        while args and args[0] != "--":
            if not (arg := args.popleft()).startswith("-"):
                others += self._positional(arg, given, others, args)
                continue
            head, equals, value = arg.partition("=")
            flag, _, key = head.partition(".")
            flag = flag.replace("_", "-")
            option: Any = options.get(flag)
            name = option.name if option else _name(flag)
            if option and option.name not in _ENGINE_OPTIONS:  # as `generate --seed` is
                needs_value = not (option.is_flag or equals)
                others.append(flag + arg[len(flag) :])
                others += [args.popleft()] if needs_value and args else []
                continue
            rule, is_on = ENGINE.get(name), not flag.startswith("--no-")
            switch = option.is_flag if option else rule and rule.is_switch
            if not (option or rule) or (equals if switch else not is_on):
                others.append(arg)  # Typer says what is wrong with it
            elif switch:
                given[name] = is_on
            elif not (equals or args):
                raise SettingError(f"{head} needs a value")
            elif name in _ADAPTERS:
                if key:
                    raise SettingError(f"{flag} takes name=path, and has no keys")
                given.setdefault(name, []).append(value if equals else args.popleft())
                while args and re.match(r"[^-].*=|\s*{", args[0]):
                    given[name].append(args.popleft())
            elif name == "allowed_media_domains":  # for serve, as in vLLM, it takes several
                hosts = [given.get(name, ""), value if equals else args.popleft()]
                while isinstance(self, ServeCommand) and args and re.match(r"[^-][^/]*$", args[0]):
                    hosts.append(args.popleft())
                given[name] = " ".join(hosts).strip()
            else:
                value = value if equals else args.popleft()
                given[name] = _with_key(given.get(name), key, value) if key else value
        return given, [*others, *args]

    def _positional(
        self, arg: str, given: Settings, before: list[str], after: deque[str]
    ) -> list[str]:
        return [arg]

    def _written(self, name: str, value: Any) -> str:
        """The flag for one of our settings. It is empty for a switch that is off by default."""
        option: Any = next((param for param in self.params if param.name == name), None)
        if option and option.is_flag:
            return next(iter(option.opts if value else option.secondary_opts), "")
        return f"{_flag(name)}={json.dumps(value) if isinstance(value, dict) else value}"


class ServeCommand(EngineCommand):
    """Takes the model as an argument, and several names after `--served-model-name`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[MODEL]", *super().collect_usage_pieces(ctx)]

    def _positional(
        self, arg: str, given: Settings, before: list[str], after: deque[str]
    ) -> list[str]:
        flags = {each.partition("=")[0].replace("_", "-") for each in after}
        if "model" not in given and not flags & {"--model", "--model-path"}:
            given["model"] = arg
            return []
        if before[-2:-1] == ["--served-model-name"]:
            return ["--served-model-name", arg]
        return [arg]


def _name(flag: str) -> str:
    return flag.removeprefix("--no-").lstrip("-").replace("-", "_")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _with_key(before: Any, key: str, text: str) -> Settings:
    """`--flag.key value` sets one key of the flag's JSON object."""
    value: Any = text
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
    with suppress(ValueError, RecursionError):
        before = json.loads(before) if isinstance(before, str) else before
    if not isinstance(before, dict | None):
        raise SettingError(f"the key {key} cannot be set in {before!r}, which is no JSON object")
    return (before or {}) | {key: value}
