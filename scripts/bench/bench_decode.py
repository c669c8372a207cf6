"""Times decode steps against the speed of the GPU's memory, and in both layouts."""

import argparse
from collections.abc import Callable, Iterator
from typing import NamedTuple

from steps import CONTEXT, Row, Work, main, name_of, ratio

SHARES = {"E4B": 0.76, "E2B": 0.65, "26B-A4B": 0.62, "gpt-oss-20b": 0.55}  # on an H200


class LeastTime(NamedTuple):
    size: str

    def measure(self, args: argparse.Namespace, wait_for_turn: Callable[[], None]) -> float:
        """Seconds to read, at the ceiling, the bytes that a step at batch 1 cannot avoid."""
        from gemma4_yoco.bench.ceilings import measure_ceilings
        from gemma4_yoco.checkpoint import open_checkpoint
        from gemma4_yoco.models import cost
        from kv_layout import Geometry

        config = open_checkpoint(name_of(self.size, args)).config
        needed = cost.decode_bytes(config, Geometry(config.cache_groups), batch=1, context=CONTEXT)
        wait_for_turn()
        return needed / measure_ceilings(side=128 if args.tiny else 8192).bytes


def rows() -> Iterator[tuple[str, Row]]:
    for size, least in SHARES.items():
        yield f"share-{size}", ratio(LeastTime(size), Work(size, 1), least=least)
    others = *(Work("E4B", batch) for batch in (0, 32, 128)), Work("E4B", 1, "int4")
    for work in (*(Work(size, 1) for size in SHARES), *others):
        step = f"batch{work.batch}" if work.batch else "prefill"
        row = ratio(work, work._replace(layout="layer-major"), most=1.02)
        yield f"layouts-{work.size}-{work.format}-{step}", row


if __name__ == "__main__":
    main(__doc__, dict(rows()))
