"""One case of the kernels' benchmark, as we and the peers both lay it out."""

from dataclasses import dataclass, replace

import numpy as np

HEADS = 8
CHECKED_TOKENS = 48
TOLERANCE = 0.01  # of a head's output, relative to float32 maths

type Lengths = tuple[tuple[int, int], ...]  # (queries, context) of each sequence


@dataclass(frozen=True)
class Work:
    lengths: Lengths
    dim: int
    window: int | None = None
    kv_heads: int = 2
    page: int = 16
    tiny: bool = False

    def __str__(self) -> str:
        runs = [f"{self.lengths.count(s)}x{s[0]}/{s[1]}" for s in dict.fromkeys(self.lengths)]
        window = f" window {self.window}" if self.window else ""
        page = f" page {self.page}" if self.page != 16 else ""
        return f"{'+'.join(runs)} head {self.dim} kv {self.kv_heads}{window}{page}"

    def shrunk(self) -> "Work":
        """The same kind of work, small enough for a CPU."""
        lengths = tuple((96, 96) if q == n else (q, 80) for q, n in self.lengths[-2:])
        return replace(self, lengths=lengths, dim=64, window=self.window and 24, tiny=True)

    @property
    def flops(self) -> int:
        seen = [np.arange(n - q + 1, n + 1).clip(max=self.window).sum() for q, n in self.lengths]
        return 4 * HEADS * self.dim * int(sum(seen))

    @property
    def bytes(self) -> int:
        keys = sum(min(n, (self.window or n) + q - 1) for q, n in self.lengths)
        return 4 * self.dim * (self.kv_heads * keys + HEADS * sum(q for q, _ in self.lengths))

    @property
    def calls(self) -> int:
        """In one lap. They take the layers in turn."""
        if self.tiny or self.flops > 10**12:
            return 2
        return int(np.clip(2**27 // self.bytes, 8 if self.bytes > 2**29 else 32, 128))

    @property
    def laps(self) -> int:
        """Of those calls in one timing, which then takes a Hopper GPU about 50 ms."""
        seconds = max(self.flops / 6e14, self.bytes / 3e12, 6e-6) * self.calls
        return 64 if self.tiny else max(round(0.05 / seconds), 2)

    @property
    def layers(self) -> int:
        """Enough that a layer has left the L2 cache (50 MB) when its turn comes again."""
        return int(np.clip(2**30 // self.bytes, 2, self.calls))

    @property
    def page_table(self) -> np.ndarray:
        width = -(-max(n for _, n in self.lengths) // self.page)
        return np.random.default_rng(0).permutation(len(self.lengths) * width).reshape(-1, width)

    @property
    def checked_tokens(self) -> np.ndarray:
        tokens = sum(q for q, _ in self.lengths)
        return np.linspace(0, tokens - 1, min(tokens, CHECKED_TOKENS)).astype(int)


def prefill(tokens: int) -> Lengths:
    return ((tokens, tokens),)


def decode(batch: int, context: int, queries: int = 1) -> Lengths:
    return ((queries, context),) * batch
