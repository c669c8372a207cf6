"""The commands' prompts, with what `--system` and `--thinking` add to them."""

import re
from collections.abc import Sequence
from typing import Any

from gemma4_yoco.cli.options import EngineOptions, TemplateOptions
from gemma4_yoco.engine.inputs import Prompt
from gemma4_yoco.errors import PromptError, SettingError
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.text.chat import check_messages


class Encoder:
    def __init__(self, engine: EngineOptions, template: TemplateOptions) -> None:
        self._inputs, self._template = engine.inputs, template

    def raw(self, prompt: Any, multi_modal_data: Any = None) -> Prompt:
        """Text, or token ids."""
        if prompt and self._template != TemplateOptions():
            raise SettingError("--system and --thinking need a conversation: add --chat, with text")
        if multi_modal_data is not None:
            prompt = {"prompt": prompt, "multi_modal_data": multi_modal_data}
        return self._inputs.prompt(prompt, room=1)

    def turn(self, text: str, media: Sequence[tuple[str, Any]] = ()) -> dict[str, Any]:
        """A user's message. `media` are modalities and sources, which go before the text."""
        parts = [{"type": modality, modality: source} for modality, source in media]
        return {
            "role": "user",
            "content": [*parts, {"type": "text", "text": text}] if media else text,
        }

    def read(self, modality: str, source: str) -> tuple[str, Any]:
        """A file's bytes, for `turn`. It refuses at once what the model could not take."""
        try:
            media = modality, self._inputs.media.settings.sources.read(source)
            self.chat([self.turn("", [media])])
        except PromptError as error:
            cause = re.sub(r"^messages\S* ", "", str(error))
            raise PromptError(f"the {modality} {source[:200]!r} {cause}") from error
        return media

    def chat(self, messages: Any) -> Prompt:
        """A conversation, which gets `--system` unless it opens with a system message."""
        check_messages(messages := self._inputs.media.with_placeholders(messages))
        system = self._template.system
        if system is not None and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": system}, *messages]
        variables = {"enable_thinking": True} if self._template.thinking else {}
        return self._inputs.chat(messages, **variables)

    def checked(self, params: SamplingParams, *, streamed: bool) -> SamplingParams:
        return self._inputs.params(params, streamed=streamed)[0]
