"""One image, frame or clip that is ready for its tower, and its place in a prompt."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jaxtyping import Shaped

from gemma4_yoco.media.config import IMAGE_BUDGETS, Modality, TowerConfig
from kv_layout.prefix import Span


@dataclass(frozen=True, eq=False)
class Item:
    tower: TowerConfig
    rows: Shaped[np.ndarray, "tokens width"]  # each soft token's pixels, mel frames or samples
    extent: int  # an image's width in tokens, or a clip's length in frames or samples
    padded: Shaped[np.ndarray, "budget width"] = field(init=False)  # `rows`, and then zeros

    def __post_init__(self) -> None:
        """Pads it here, and not on the engine's thread. Clips take the images' sizes too."""
        budget = next(size for size in IMAGE_BUDGETS if size >= len(self))
        object.__setattr__(self, "padded", np.pad(self.rows, ((0, budget - len(self)), (0, 0))))
        object.__setattr__(self, "rows", self.padded[: len(self)])

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def digest(self) -> bytes:
        """Of all that the tower reads."""
        digest = hashlib.sha256(f"{self.rows.dtype} {self.rows.shape} {self.extent}".encode())
        digest.update(self.rows.data)
        return digest.digest()


@dataclass(frozen=True)
class MediaSpan(Span):
    item: Item
    modality: Modality
