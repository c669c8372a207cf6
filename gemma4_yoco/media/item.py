"""One image, frame or clip that is ready for its tower, and its place in a prompt."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Shaped

from gemma4_yoco.media.config import Modality, TowerConfig
from kv_layout.prefix import Span


@dataclass(frozen=True, eq=False)
class Item:
    tower: TowerConfig
    rows: Shaped[np.ndarray, "tokens width"]  # each soft token's pixels, mel frames or samples
    extent: int  # an image's width in tokens, or a clip's length in frames or samples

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
