"""What the host knows of one sequence. The device is up to two launches further on."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from jaxtyping import Int

from gemma4_yoco.media.item import MediaSpan


class Sequence:
    def __init__(
        self, prompt: Int[np.ndarray, " n"], first_row: int, length: int, owner: Any = None
    ) -> None:
        self.owner = owner  # whatever its task knows it by
        self.length = length  # the most tokens that will be computed: the prompt's, then its own
        self.next_row = first_row  # the first position whose output is still wanted
        self.prompt_len = self.num_tokens = len(prompt)
        self._tokens = np.zeros(length + 1, np.int32)
        self._tokens[: len(prompt)] = prompt

        self.cache_salt: str | None = None
        self.lora: str | None = None  # its adapter's name
        self.media: tuple[MediaSpan, ...] = ()
        self.client: Hashable = None  # sequences with the same one share a limit on slots
        self.has_grammar = False  # the host must see each token before the next is drawn
        # If set, the sequence keeps its pages once it is computed, until `Scheduler.finish`.
        self.on_parked: Callable[[], None] | None = None

        self.slot = -1  # its row of the device's token state
        self.num_computed = 0  # by the steps planned so far, unconfirmed drafts aside
        self.prefill_to = self.num_tokens  # from there on, its tokens come from the device
        self.room = 0  # the tokens that its pages are known to hold
        self.next_upkeep = 0  # until it has computed so many, no page is to be published or freed
        self.drafts = 0  # in flight: so many more tokens may turn out to have been computed
        self.draft_steps = self.accepted = 0  # received so far
        self.in_flight = 0  # launches whose output it has yet to receive
        self.num_cached: int | None = None  # prompt tokens that the prefix cache had
        self.stalled = False  # the last step had no room for its next image or clip
        self.retired = False  # all its steps have been launched, and it has left the scheduler
        self.ended = False  # it takes no more output

    @property
    def tokens(self) -> Int[np.ndarray, " num_tokens"]:
        return self._tokens[: self.num_tokens]

    @property
    def num_uncomputed(self) -> int:
        """How many tokens are left of its prefill."""
        return max(self.prefill_to - self.num_computed, 0)

    def length_after(self, count: int) -> int:
        """The most tokens that can have been computed after `count` more."""
        return min(self.num_computed + self.drafts + count, self.length)

    def media_in(self, start: int, stop: int) -> list[MediaSpan]:
        """The images and clips that have tokens among these."""
        return [span for span in self.media if span.start < stop and start < span.stop]

    def append(self, token: int) -> None:
        self._tokens[self.num_tokens] = token
        self.next_row, self.num_tokens = self.num_tokens, self.num_tokens + 1

    def remainder(self) -> Self:
        """A placeholder sequence with this one's remaining lengths, to preview step shapes."""
        done = min(self.num_computed, self.length - 1)
        prompt = np.zeros(max(self.prefill_to - done, 1), np.int32)
        rest = type(self)(prompt, max(self.next_row - done, 0), self.length - done)
        rest.client, rest.has_grammar = self.client, self.has_grammar
        rest.media = tuple(
            replace(span, start=max(span.start - done, 0), stop=span.stop - done)
            for span in self.media_in(done, self.length)
        )
        return rest
