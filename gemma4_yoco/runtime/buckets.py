"""Sizes are padded to powers of two, so that a few programs serve every input."""

MIN_TOKENS = 16


def bucket(size: int, least: int = 1) -> int:
    return max(1 << (size - 1).bit_length(), least)
