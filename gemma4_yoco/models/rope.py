"""How fast each pair of a head's channels turns with position."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float32

type Frequencies = Float32[np.ndarray, " pairs"]  # radians per position


@dataclass(frozen=True)
class Scaling:
    """Stretches a model to longer contexts, by turning every pair `factor` times more slowly."""

    factor: float

    def slowed(self, frequencies: Frequencies, theta: float) -> Frequencies:
        """For each pair, from 0 (as trained) to 1 (slower by the whole factor)."""
        return np.ones_like(frequencies)


@dataclass(frozen=True)
class Llama3Scaling(Scaling):
    """Slows the pairs that made few turns within the trained context, and keeps the fast ones."""

    trained_positions: int
    few_turns: float
    many_turns: float

    def slowed(self, frequencies: Frequencies, theta: float) -> Frequencies:
        turns = frequencies * self.trained_positions / math.tau
        return np.clip((self.many_turns - turns) / (self.many_turns - self.few_turns), 0, 1)


@dataclass(frozen=True)
class YarnScaling(Llama3Scaling):
    """The same, but the ramp is linear in the pair's index and not in its turns."""

    whole_pairs: bool  # the ramp's ends are rounded outwards

    def slowed(self, frequencies: Frequencies, theta: float) -> Frequencies:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.trained_positions / (turns * math.tau), theta)
            for turns in (self.many_turns, self.few_turns)
        )
        if self.whole_pairs:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)


@dataclass(frozen=True)
class Rope:
    theta: float
    fraction: float = 1.0  # of the pairs that turn; the others stand still
    # Those that turn are the head's first channels, paired among themselves, and have the
    # frequencies of a whole head of that size (Qwen). Otherwise the slowest pairs stop (Gemma).
    leading: bool = False
    scaling: Scaling | None = None
    magnitude: float = 1.0  # of the channels that turn, after turning

    def turning(self, head_dim: int) -> int:
        return int(self.fraction * (head_dim // 2))

    def frequencies(self, head_dim: int) -> Frequencies:
        """Of the pairs `(i, i + head_dim / 2)`, with the channels in `channel_order`."""
        turning = self.turning(head_dim)
        spread = turning if self.leading else head_dim // 2
        own = 1 / self.theta ** (np.arange(spread, dtype=np.float32) / spread)
        if self.scaling is not None:
            slowed = self.scaling.slowed(own, self.theta)
            own = own * (1 - slowed) + own / self.scaling.factor * slowed
        return np.pad(own[:turning], (0, head_dim // 2 - turning))

    def magnitudes(self, head_dim: int) -> Float32[np.ndarray, " pairs"]:
        turns = np.arange(head_dim // 2) < self.turning(head_dim)
        return np.where(turns, self.magnitude, 1).astype(np.float32)

    def channel_order(self, head_dim: int) -> list[range]:
        """The order of a checkpoint's channels that puts each half a head from its partner.

        The kernels know that pairing only. Scores don't change when Q and K are reordered alike.
        """
        half, n = head_dim // 2, self.turning(head_dim)
        if not self.leading or n == half:
            return [range(head_dim)]
        return [range(n), range(2 * n, half + n), range(n, 2 * n), range(half + n, head_dim)]
