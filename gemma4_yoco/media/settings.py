"""What a user lets prompts hold, and where their files may come from."""

import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from gemma4_yoco.errors import SettingError
from gemma4_yoco.media.config import IMAGE_BUDGETS, MediaConfig, Modality, TowerConfig
from gemma4_yoco.media.sources import Sources

MAX_ITEMS: dict[Modality, int] = {"image": 32, "audio": 16, "video": 2}  # in a prompt, by default
MAX_FRAMES = 32  # of a video

_HOST = re.compile(r"[\w-]+(\.[\w-]+)*\.?|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*")


@dataclass(frozen=True)
class MediaSettings:
    limits: Mapping[Modality, int] = field(default_factory=lambda: MAX_ITEMS)
    budget: int | None = None  # of an image. None is the checkpoint's
    sources: Sources = field(default_factory=Sources)

    @classmethod
    def of(
        cls,
        limit_mm_per_prompt: Any,
        mm_processor_kwargs: Any,
        allowed_media_domains: Any,
        allowed_local_media_path: Any,
    ) -> Self:
        sources = Sources(_hosts(allowed_media_domains), _folder(allowed_local_media_path))
        return cls(_limits(limit_mm_per_prompt), budget_in(mm_processor_kwargs), sources)

    def towers_in_use(self, config: MediaConfig | None) -> list[TowerConfig]:
        """Those that the limits let a prompt reach."""
        sees, hears = self.limits["image"] or self.limits["video"], self.limits["audio"]
        towers = [(config.vision, sees), (config.audio, hears)] if config else []
        return [tower for tower, is_allowed in towers if tower and is_allowed]


def budget_in(mm_processor_kwargs: Any) -> int | None:
    given = {} if mm_processor_kwargs is None else mm_processor_kwargs
    if not isinstance(given, Mapping) or given.keys() - {"max_soft_tokens"}:
        raise SettingError(
            f"mm_processor_kwargs takes max_soft_tokens alone, not {reprlib.repr(given)}"
        )
    if (budget := given.get("max_soft_tokens")) is None:
        return None
    if budget not in IMAGE_BUDGETS:
        budgets = ", ".join(map(str, IMAGE_BUDGETS))
        raise SettingError(f"max_soft_tokens must be one of {budgets}, not {reprlib.repr(budget)}")
    return int(budget)


def _limits(given: Any) -> dict[Modality, int]:
    if not isinstance(given, Mapping | None) or (given or {}).keys() - MAX_ITEMS.keys():
        raise SettingError("limit_mm_per_prompt must give counts for image, audio or video")
    limits = dict(MAX_ITEMS)
    for modality, value in (given or {}).items():
        # vLLM's longer form adds sizes, with which it measures its memory.
        count = value.get("count", limits[modality]) if isinstance(value, Mapping) else value
        if type(count) is not int or count < 0:
            raise SettingError(f"limit_mm_per_prompt needs a count for {modality}, not {value!r}")
        limits[modality] = count
    return limits


def _hosts(given: Any) -> frozenset[str]:
    names = given.replace(",", " ").split() if isinstance(given, str) else given or ()
    if not isinstance(names, list | tuple | set | frozenset):
        raise SettingError("allowed_media_domains must be a list of hosts")
    for name in names:
        if not (isinstance(name, str) and _HOST.fullmatch(name.lower())):
            raise SettingError(f"allowed_media_domains takes hosts such as a.org, not {name!r}")
    return frozenset(name.lower() for name in names)


def _folder(given: Any) -> Path | None:
    if given is None or given == "":
        return None
    if not (isinstance(given, str | os.PathLike) and os.path.isdir(given)):  # noqa: PTH112
        raise SettingError(f"allowed_local_media_path must be a folder, not {given!r}")
    return Path(given).resolve()
