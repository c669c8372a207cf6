"""From text, token ids or messages to a checked `Prompt`. It needs no weights."""

import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Int32

from gemma4_yoco.engine.config import EngineConfig
from gemma4_yoco.errors import PromptError, SettingError
from gemma4_yoco.media import parts
from gemma4_yoco.media.item import MediaSpan
from gemma4_yoco.media.processor import MediaProcessor
from gemma4_yoco.sampling.params import GenerationDefaults, SamplingParams
from gemma4_yoco.sampling.validation import params_for, token_ids
from gemma4_yoco.text import Message, Tokenizer, load_tokenizer

_CONTENTS = ("prompt", "prompt_token_ids")  # the keys of vLLM's two kinds of prompt
_OPTIONS = ("cache_salt", "multi_modal_data", "mm_processor_kwargs")


@dataclass(frozen=True)
class Prompt:
    token_ids: Int32[np.ndarray, " tokens"]
    cache_salt: str | None = None  # only prompts with the same salt share cached pages
    lora: str | None = None  # the name of its adapter
    text: str | None = field(default=None, kw_only=True)  # if it was given as text
    media: tuple[MediaSpan, ...] = field(default=(), kw_only=True)

    def __len__(self) -> int:
        return len(self.token_ids)


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    vocab_size: int
    max_model_len: int
    loras: tuple[str, ...] = ()  # the adapters' names
    media: MediaProcessor = field(default_factory=MediaProcessor)
    changes_towers: Callable[[str], bool] = lambda _: False  # of an adapter, by its name

    @classmethod
    def of(cls, config: EngineConfig, tokenizer: os.PathLike[str] | None = None) -> Self:
        """`tokenizer` is a folder to use in place of the checkpoint's."""
        args, checkpoint, model = config.args, config.checkpoint, config.checkpoint.config
        loaded = load_tokenizer(
            Path(tokenizer) if tokenizer else checkpoint.folder,
            checkpoint.generation.bos_id,
            needs_bos=model.family == "gemma4",
            chat_template=args.chat_template,
            chat_template_kwargs=args.default_chat_template_kwargs,
        )
        length = args.max_model_len or model.max_positions
        defaults = checkpoint.generation.overridden(args.override_generation_config or {})
        return cls(loaded, defaults, model.vocab_size, length).for_engine(config)

    def for_engine(self, config: EngineConfig) -> Self:
        """With that engine's adapters, and what it takes of media."""
        towers, adapters = config.towers, config.adapters.by_name
        return replace(
            self,
            loras=tuple(adapters),
            media=MediaProcessor(
                towers.config, towers.why_not, self.tokenizer, config.media, config.max_batch_tokens
            ),
            changes_towers=cache(lambda name: bool(adapters[name].tower_factors())),
        )

    def prompt(
        self, given: Any, room: int = 0, label: str = "the prompt", mm_processor_kwargs: Any = None
    ) -> Prompt:
        """Text, token ids or a mapping as vLLM takes it, leaving `room` for so many more tokens."""
        salt = lora = None
        unread, media = list[parts.Given](), tuple[MediaSpan, ...]()
        if isinstance(given, Mapping):
            unread = parts.from_data(given.get("multi_modal_data"), label)
            mm_processor_kwargs = given.get("mm_processor_kwargs") or mm_processor_kwargs
            given, salt = _from_mapping(given, label)
        elif isinstance(given, Prompt):
            salt, lora, media = given.cache_salt, self.lora(given.lora), given.media
            given = given.token_ids
        text = given if isinstance(given, str) else None
        if text is not None:
            given = self.need_tokenizer("text prompts").encode(text) if text else []
        ids = token_ids(given, self.vocab_size, label)
        if unread or mm_processor_kwargs is not None:
            expanded, spans = self.media.expand(ids.tolist(), unread, mm_processor_kwargs)
            ids, media = np.array(expanded, np.int32), spans or media
        if len(ids) + room > self.max_model_len:
            answer = f" beside an answer of {room}" if room > 1 else ""
            raise PromptError(
                f"{label} is too long: it has {len(ids)} tokens, and max_model_len "
                f"{self.max_model_len} allows {max(self.max_model_len - room, 0)}{answer}"
            )
        return Prompt(ids, salt, lora, text=text, media=media)

    def prompts(
        self, given: Any, room: int = 0, lora: Any = None, mm_processor_kwargs: Any = None
    ) -> list[Prompt]:
        """One prompt, or any iterable of them. `lora` is an adapter's name, or one for each."""
        each = _each_prompt(given)
        labels = [f"prompt {i}" for i in range(len(each))] if len(each) > 1 else ["the prompt"]
        checked = [self.prompt(p, room, labels[i], mm_processor_kwargs) for i, p in enumerate(each)]
        if lora is None:
            return checked
        names = lora if isinstance(lora, list | tuple) else [lora] * len(each)
        if len(names) != len(each):
            raise SettingError(f"give one lora, or one for each of the {len(each)} prompts")
        checked = [replace(p, lora=self.lora(n)) for p, n in zip(checked, names, strict=True)]
        return list(map(self.check_lora, checked))

    def check_lora(self, prompt: Prompt) -> Prompt:
        if prompt.media and prompt.lora is not None and self.changes_towers(prompt.lora):
            raise PromptError(
                f"the adapter {prompt.lora!r} changes the towers, which all of lora_modules "
                "share; for images and audio, give that adapter as the model"
            )
        return prompt

    def lora(self, name: Any) -> str | None:
        if name is not None and not (isinstance(name, str) and name in self.loras):
            known = ", ".join(map(repr, self.loras)) or "none"
            raise SettingError(
                f"there is no adapter {reprlib.repr(name)}; lora_modules has {known}"
            )
        return name

    def chat(
        self, messages: Sequence[Message], /, mm_processor_kwargs: Any = None, **variables: Any
    ) -> Prompt:
        """A conversation, with room for an answer. `variables` go to the chat template."""
        messages = self.media.with_placeholders(messages)
        ids = self.need_tokenizer("conversations").encode_chat(messages, **variables)
        unread = self.media.in_chat(messages, variables.get("tools"))
        ids, media = self.media.expand(ids, unread, mm_processor_kwargs)
        return self.prompt(Prompt(np.array(ids, np.int32), media=media), room=1)

    def params(
        self, given: Any, prompts: int = 1, *, streamed: bool = False
    ) -> list[SamplingParams]:
        """Each prompt's settings, with the checkpoint's defaults filled in."""
        each = params_for(prompts, given, self.defaults, self.vocab_size)
        if streamed or any(params.stop for params in each):
            self.need_tokenizer("stop strings and streamed text")
        return each

    def up_to(self, max_model_len: int) -> Self:
        return replace(self, max_model_len=max_model_len)

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise PromptError(f"{purpose} need a tokenizer.json, and this checkpoint has none")
        return self.tokenizer


def _from_mapping(fields: Mapping[str, Any], label: str) -> tuple[Any, str | None]:
    """A prompt's text or token ids, and its cache salt."""
    if len(keys := fields.keys() - set(_OPTIONS)) != 1 or (key := keys.pop()) not in _CONTENTS:
        raise PromptError(
            f"{label} must have one of {' and '.join(_CONTENTS)}, "
            f"and may have {', '.join(_OPTIONS)}"
        )
    if not isinstance(salt := fields.get("cache_salt"), str | None):
        raise PromptError(f"the cache_salt of {label} must be a string")
    return fields[key], salt


def _each_prompt(prompts: Any) -> list[Any]:
    """Tells one prompt from many, without a Python call for each token."""
    if isinstance(prompts, jax.Array):
        prompts = np.asarray(prompts)
    if isinstance(prompts, str | bytes | Mapping) or not np.iterable(prompts):
        return [prompts]
    if isinstance(prompts, np.ndarray) and prompts.ndim == 1 and prompts.dtype.kind in "iu":
        return [prompts] if prompts.size else []
    each = list(prompts)
    # If items between these two are no tokens, this one prompt is refused.
    ends = each[:1] + each[-1:]
    is_one = each and not any(np.iterable(end) or isinstance(end, Prompt) for end in ends)
    return [each] if is_one else each
