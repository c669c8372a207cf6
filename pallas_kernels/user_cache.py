"""Where results are kept between runs."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """It may not exist yet, or be writable."""
    try:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError:  # a container's user may have no home, and Docker's for them is "/"
        root = Path("/.cache")
    return root / "gemma4-yoco" / name
