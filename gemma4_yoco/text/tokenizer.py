"""Encode prompts and conversations, and decode token ids."""

from collections.abc import Iterable, Sequence
from typing import Any

import tokenizers

from gemma4_yoco.errors import PromptError
from gemma4_yoco.text.chat import ChatTemplate, Message


class Tokenizer:
    def __init__(
        self, spec: str, template: ChatTemplate | None, *, bos_id: int | None, needs_bos: bool
    ) -> None:
        """`spec` is the text of a tokenizer.json; `needs_bos` adds a BOS where that doesn't."""
        self.spec = spec
        self._backend, self.special_ids = _compile(spec)
        self._template = template
        self._word = self._backend.encode("a", add_special_tokens=False).ids
        self._word_length = len(self.decode(self._word))
        adds_bos = self._backend.encode("a").ids[:1] == [bos_id]
        self.bos_id = bos_id if needs_bos or adds_bos else None

    def encode(self, text: str) -> list[int]:
        """A raw prompt's ids, after exactly one BOS if the model was trained with one."""
        if not text:
            raise PromptError("the prompt is empty")
        ids = self._encode(text, add_special_tokens=True)
        if self.bos_id is None:
            return ids
        start = next((i for i, token in enumerate(ids) if token != self.bos_id), len(ids))
        return [self.bos_id, *ids[start:]]

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """The conversation as the model reads it. `variables` go to the template.

        It ends by opening the assistant's turn or, with `continue_final_message`, within the last
        message.
        """
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        return self.chat_template.render(
            messages,
            variables,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )

    def encode_chat(self, messages: Sequence[Message], **options: Any) -> list[int]:
        """The ids of `render_chat(messages, **options)`."""
        return self.encode_rendered(self.render_chat(messages, **options))

    def encode_rendered(self, text: str) -> list[int]:
        """The ids of what `render_chat` gave, in which the template wrote its own BOS."""
        return self._encode(text, add_special_tokens=False)

    @property
    def chat_template(self) -> ChatTemplate:
        if self._template is None:
            raise PromptError("this checkpoint has no chat template: give it a raw prompt")
        return self._template

    @property
    def chat_variables(self) -> frozenset[str]:
        """The names that the chat template reads."""
        return self.chat_template.variables

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """Unknown ids give no text: a model's vocabulary may be padded beyond the tokenizer's."""
        known = [int(i) for i in ids if self.piece(int(i)) is not None]
        return self._backend.decode(known, skip_special_tokens=skip_special_tokens)

    def decode_inner(self, token_id: int) -> str:
        """A token's text as it reads after a word, where no leading space is stripped."""
        return self.decode([*self._word, token_id])[self._word_length :]

    def piece(self, token_id: int) -> str | None:
        """A token as the vocabulary spells it, if it is there."""
        return self._backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None

    def token_id(self, piece: str) -> int | None:
        return self._backend.token_to_id(piece)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(
                f"the prompt is not valid Unicode: it has a lone surrogate, {text[error.start]!a}"
            ) from None
        # Before 1.0, only the batch form lets other threads run meanwhile.
        return self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids


def _compile(spec: str) -> tuple[Any, frozenset[int]]:
    """A `tokenizers` object that neither truncates nor pads, and its special ids."""
    backend: Any = tokenizers.Tokenizer.from_str(spec)
    if hasattr(backend, "compile"):  # from 1.0, a tokenizer is edited, then compiled for use
        backend.truncation = backend.padding = None
        backend = backend.compile()
        added = backend.added_tokens
    else:
        backend.no_truncation()
        backend.no_padding()
        added = backend.get_added_tokens_decoder()
    return backend, frozenset(i for i, token in added.items() if token.special)
