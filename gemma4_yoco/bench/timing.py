"""Times candidates in alternating order, so that none gains by its place."""

import statistics
import time
from collections.abc import Callable, Mapping

_LONGEST_REST = 0.1  # seconds


def interleaved_medians[Name](
    measures: Mapping[Name, Callable[[], float]],
    laps: int,
    *,
    seconds: float = 0,
    rest: bool = False,
) -> dict[Name, float]:
    """The median of what each one returns, over at least so many laps and seconds.

    A turn depends on the one before, through the host's caches and the GPU's clock, so every other
    lap runs backwards. A GPU at its power limit lowers that clock. With `rest`, it idles after each
    turn, for twice as long as the turn took, or 0.1 s.
    """
    results: dict[Name, list[float]] = {name: [] for name in measures}
    first, *others = measures
    lap, end = 0, time.perf_counter() + seconds
    while lap < laps or time.perf_counter() < end:
        for name in (first, *(reversed(others) if lap % 2 else others)):
            start = time.perf_counter()
            results[name].append(measures[name]())
            if rest:
                time.sleep(min(2 * (time.perf_counter() - start), _LONGEST_REST))
        lap += 1
    return {name: statistics.median(own) for name, own in results.items()}
