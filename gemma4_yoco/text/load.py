"""Read a tokenizer and its chat template from a checkpoint's files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gemma4_yoco.errors import CheckpointError, SettingError
from gemma4_yoco.text import builtin
from gemma4_yoco.text.chat import PER_CONVERSATION, ChatTemplate
from gemma4_yoco.text.tokenizer import Tokenizer


def load_tokenizer(
    folder: Path | None,
    bos_id: int | None,
    *,
    needs_bos: bool = False,
    chat_template: str | os.PathLike[str] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Tokenizer | None:
    """The folder's tokenizer if it has one or, with no folder, the built-in one.

    `needs_bos` is for Gemma, which degrades without a BOS although its tokenizer.json adds none.
    `chat_template`, a file or Jinja text, replaces the checkpoint's. `chat_template_kwargs` are
    template variables that a conversation's own override.
    """
    source = None if chat_template is None else _given_template(chat_template)
    defaults = _given_variables(chat_template_kwargs)
    if folder is None:
        return builtin.byte_tokenizer(source, defaults)
    path = folder / "tokenizer.json"
    if (spec := _read(path)) is None:
        return None
    if needs_bos and bos_id is None:
        raise CheckpointError(f"{folder}: this model needs a BOS, but no config has bos_token_id")
    template = load_chat_template(folder, source, defaults)
    try:
        return Tokenizer(spec, template, bos_id=bos_id, needs_bos=needs_bos)
    except Exception as error:  # before 1.0, `tokenizers` raises nothing narrower
        raise _damaged(path, error) from error


def load_chat_template(
    folder: Path, source: str | None = None, defaults: Mapping[str, Any] | None = None
) -> ChatTemplate | None:
    """The folder's templates, or `source` in their place, with the folder's special tokens."""
    settings = _read_object(folder / "special_tokens_map.json")
    settings |= _read_object(folder / "tokenizer_config.json")
    named = {"default": source} if source else _saved_templates(folder, settings)
    if (source := named.get("default") or named.get("tool_use")) is None:
        return None
    tokens = {
        name: token.get("content", "") if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    return ChatTemplate(source, {**tokens, **(defaults or {})}, named.get("tool_use"))


def _saved_templates(folder: Path, settings: Mapping[str, Any]) -> dict[Any, Any]:
    """By name. As in transformers, files of their own replace those in tokenizer_config.json."""
    files = {
        "default": "chat_template.jinja",
        "tool_use": "additional_chat_templates/tool_use.jinja",
    }
    if named := {name: text for name, file in files.items() if (text := _read(folder / file))}:
        return named
    saved = settings.get("chat_template")
    if isinstance(saved, list):
        return {each.get("name"): each.get("template") for each in saved if isinstance(each, dict)}
    return saved if isinstance(saved, dict) else {"default": saved}


def _given_template(given: object) -> str:
    """The text of a user's template, which is compiled now so that a mistake shows at once."""
    if not isinstance(given, str | os.PathLike):
        raise SettingError(f"chat_template must be a path or Jinja text, not {given!r}")
    source = os.fspath(given)
    if "{{" not in source and "{%" not in source:
        try:
            source = Path(source).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise SettingError(f"cannot read the chat template {source!r}: {cause}") from error
    if "messages" not in ChatTemplate(source, {}).variables:
        raise SettingError("the chat template never reads `messages`")
    return source


def _given_variables(given: object) -> dict[str, Any]:
    if given is None:
        return {}
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise SettingError(f"chat_template_kwargs must map names to values, not {given!r}")
    if reserved := sorted(PER_CONVERSATION & given.keys()):
        raise SettingError(f"chat_template_kwargs cannot hold {reserved[0]}: each request sets it")
    return dict(given)


def _read_object(path: Path) -> dict[str, Any]:
    text = _read(path)
    try:
        settings = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, error) from error
    if not isinstance(settings, dict):
        raise _damaged(path, "it is not a JSON object")
    return settings


def _read(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return None
    except (OSError, UnicodeDecodeError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"cannot read {path}: {' '.join(str(cause).split())}")
