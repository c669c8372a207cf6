"""What a caller gives the engine to generate from, and what it gets back."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Int

from gemma4_yoco.sampling.params import SamplingParams


class Token(NamedTuple):
    id: int
    logprob: float  # the model's own, before penalties, masks, temperature and filters
    top: dict[int, float]  # by token id, likeliest first
    finish_reason: Literal["stop", "length"] | None = None


class Constraint(Protocol):
    """Its class may have a `fill_masks([(constraint, row), ...], masks)`, to do many at once."""

    def mask(self) -> Int[np.ndarray, " words"]:
        """A bit for each token that may come next, 32 to a word, the lowest first."""

    def accept(self, token: int) -> None: ...

    def copy(self) -> Self:
        """One that goes on from here by itself, to follow drafts."""

    @property
    def failed(self) -> bool:
        """Whether its masks no longer mean what was asked for."""


@dataclass(eq=False)
class Request:
    """One sequence to generate. Its callbacks run on the engine's thread.

    With an `on_error`, a failure ends this request alone, even if its own callback raised it.
    """

    prompt: Any  # as `InputProcessor.prompt` takes it
    params: SamplingParams
    on_token: Callable[[Token], bool | None]  # True ends the request
    on_error: Callable[[BaseException], object] | None = None
    constraint: Constraint | None = None
    client: Hashable = None  # requests with the same one leave some of the slots to others
    transfer: Any = None  # for a prefill or a decode worker, as each describes it

    # Set by the first token.
    cached_tokens: int = field(default=0, init=False)
    prompt_tokens: list[Token] = field(default_factory=list, init=False)  # from the second on
