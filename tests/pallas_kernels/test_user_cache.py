import pwd
from pathlib import Path

from pallas_kernels.user_cache import cache_folder


def test_the_folder_follows_xdg_then_the_home_and_needs_neither(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    monkeypatch.setenv("HOME", "/someone")
    assert cache_folder("xla") == Path("/caches/gemma4-yoco/xla")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder("xla") == Path("/someone/.cache/gemma4-yoco/xla")
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert cache_folder("xla") == Path("/.cache/gemma4-yoco/xla")
