"""The commands' prompts, with what `--system` and `--thinking` add to them."""

from typing import Any

from gemma4_yoco.cli.options import EngineOptions, TemplateOptions
from gemma4_yoco.engine.inputs import Prompt
from gemma4_yoco.errors import SettingError
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.text.chat import check_messages


class Encoder:
    def __init__(self, engine: EngineOptions, template: TemplateOptions) -> None:
        self._inputs, self._template = engine.inputs, template

    def raw(self, prompt: Any) -> Prompt:
        """Text, or token ids."""
        if prompt and self._template != TemplateOptions():
            raise SettingError("--system and --thinking need a conversation: add --chat, with text")
        return self._inputs.prompt(prompt, room=1)

    def chat(self, messages: Any) -> Prompt:
        """A conversation, which gets `--system` unless it opens with a system message."""
        check_messages(messages)
        system = self._template.system
        if system is not None and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": system}, *messages]
        variables = {"enable_thinking": True} if self._template.thinking else {}
        return self._inputs.chat(messages, **variables)

    def checked(self, params: SamplingParams, *, streamed: bool) -> SamplingParams:
        return self._inputs.params(params, streamed=streamed)[0]
