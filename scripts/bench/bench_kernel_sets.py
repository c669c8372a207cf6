"""Times E4B and E2B on the sm80 kernels and on the XLA backend, against the Hopper kernels.

It needs a Hopper GPU. `bench_kernels.py --attention mosaic-sm80` times the attention kernels alone.
"""

from collections.abc import Iterator

from steps import Row, Work, main, ratio


def rows() -> Iterator[tuple[str, Row]]:
    for hopper in (Work(size, batch) for size in ("E4B", "E2B") for batch in (0, 1, 32)):
        name = f"{hopper.size}-" + (f"batch{hopper.batch}" if hopper.batch else "prefill")
        sm80, xla = (hopper._replace(attention=own) for own in ("mosaic-sm80", "xla"))
        yield f"{name}-sm80", ratio(sm80, hopper, most=1.25 if hopper.batch else 1.35)
        yield f"{name}-layouts", ratio(sm80, sm80._replace(layout="layer-major"), most=1.03)
        yield f"{name}-xla", ratio(xla, hopper, most=1.8 if hopper.batch else 2.5)


if __name__ == "__main__":
    main(__doc__, dict(rows()))
