"""Turn prompts into checked token ids before any weight loads, which can take minutes."""

from typing import Any

from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.cli.options import EngineOptions, TemplateOptions
from gemma4_yoco.errors import PromptError, SettingError
from gemma4_yoco.llm import tokenizer_of
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.sampling.validation import params_for, token_ids
from gemma4_yoco.text import Tokenizer
from gemma4_yoco.text.chat import check_messages


class Encoder:
    def __init__(self, engine: EngineOptions, template: TemplateOptions) -> None:
        checkpoint = open_checkpoint(engine.model)
        self._config, self._defaults = checkpoint.config, checkpoint.generation
        self._max_model_len = engine.max_model_len or self._config.max_positions
        self._template = template
        self._tokenizer = tokenizer_of(checkpoint)

    def raw(self, prompt: Any) -> list[int]:
        """Text, or token ids."""
        if prompt and self._template != TemplateOptions():
            raise SettingError("--system and --thinking need a conversation: add --chat, with text")
        if isinstance(prompt, str):
            prompt = self._need_tokenizer("text prompts").encode(prompt)
        return self._fitting(prompt)

    def chat(self, messages: Any) -> list[int]:
        """A conversation, which gets `--system` unless it opens with a system message."""
        check_messages(messages)
        system = self._template.system
        if system is not None and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": system}, *messages]
        variables = {"enable_thinking": True} if self._template.thinking else {}
        return self._fitting(
            self._need_tokenizer("conversations").encode_chat(messages, **variables)
        )

    def checked(self, params: SamplingParams, *, streamed: bool) -> SamplingParams:
        if streamed or params.stop:
            self._need_tokenizer("stop strings and streamed text")
        return params_for(1, params, self._defaults, self._config.vocab_size)[0]

    def _fitting(self, prompt: Any) -> list[int]:
        ids = token_ids(prompt, self._config.vocab_size)
        if len(ids) >= self._max_model_len:
            raise PromptError(
                f"the prompt is too long: it has {len(ids)} tokens, and max_model_len "
                f"{self._max_model_len} allows {self._max_model_len - 1}"
            )
        return ids.tolist()

    def _need_tokenizer(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise PromptError(f"{purpose} need a tokenizer.json, and this checkpoint has none")
        return self._tokenizer
