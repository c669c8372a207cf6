"""What the host knows of one sequence. The device is up to two steps, or bursts, further on."""

from typing import Any, Self

import numpy as np
from jaxtyping import Int


class Sequence:
    def __init__(
        self, prompt: Int[np.ndarray, " n"], first_row: int, length: int, owner: Any = None
    ) -> None:
        self.owner = owner  # whatever its task knows it by
        self.length = length  # the most tokens that it will be fed: the prompt, then its own
        self.next_row = first_row  # the first position whose output is still wanted
        self.prompt_len = self.num_tokens = len(prompt)
        self._tokens = np.zeros(length + 1, np.int32)
        self._tokens[: len(prompt)] = prompt

        self.slot = -1  # where the device keeps its history
        self.num_computed = 0  # in the steps planned so far, unconfirmed drafts aside
        self.prefill_to = self.num_tokens  # from there on, its tokens come from the device
        self.drafts = 0  # in flight: so many more tokens may turn out to have been fed
        self.draft_steps = self.accepted = 0  # received so far
        self.in_flight = 0  # steps whose output it has yet to receive
        self.cached: int | None = None  # prompt tokens found in the prefix cache when it started
        self.has_processors = (
            False  # each token's distribution depends on the one before: no drafts
        )
        self.single_step = False  # each step's logits are needed: no bursts
        self.spent = False  # it has been fed to its length, and has left the scheduler
        self.ended = False  # it takes no more output

    @property
    def tokens(self) -> Int[np.ndarray, " known"]:
        return self._tokens[: self.num_tokens]

    @property
    def num_uncomputed(self) -> int:
        return max(self.prefill_to - self.num_computed, 0)

    def reach(self, count: int) -> int:
        """The most tokens that it can have been fed after `count` more."""
        return min(self.num_computed + self.drafts + count, self.length)

    def append(self, token: int) -> None:
        self._tokens[self.num_tokens] = token
        self.next_row, self.num_tokens = self.num_tokens, self.num_tokens + 1

    def remainder(self) -> Self:
        """A new sequence whose steps have the shapes that are left of this one's."""
        done = min(self.num_computed, self.length - 1)
        prompt = np.zeros(max(self.prefill_to - done, 1), np.int32)
        return type(self)(prompt, max(self.next_row - done, 0), self.length - done)
