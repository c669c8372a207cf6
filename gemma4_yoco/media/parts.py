"""Find the media in what a caller gives: chat's content parts, or vLLM's `multi_modal_data`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gemma4_yoco.errors import PromptError
from gemma4_yoco.media.config import Modality

_MODALITIES: tuple[Modality, ...] = ("image", "audio", "video")
_DETAILS = {"low": 70, "high": 1120, "original": 1120, "auto": None, None: None}  # OpenAI's
_FRAMES_URL = "data:video/jpeg;base64,"  # vLLM's: JPEG files with commas between them


class Given(NamedTuple):
    """One image, clip or video, not yet read."""

    modality: Modality
    source: Any  # of a video, a list of them
    where: str
    budget: int | None = None
    fps: Any = None


def modality_of(part: Any) -> Modality | None:
    """None for a content part that holds no media."""
    if not isinstance(part, Mapping):
        return None
    kinds = [part["type"]] if "type" in part else list(part)
    return next((m for m in _MODALITIES for kind in kinds if kind in _names(m)), None)


def from_part(part: Mapping[str, Any], modality: Modality, where: str) -> Given:
    """A content part in OpenAI's, Anthropic's, vLLM's or transformers' form."""
    inner = (part.get(key) for key in (*_names(modality), "source"))
    fields = {**part, **next((each for each in inner if isinstance(each, Mapping)), {})}
    values = (fields.get(key) for key in (*_names(modality), "url", "path", "array"))
    source = next((v for v in values if v is not None and not isinstance(v, Mapping)), None)
    if source is None and isinstance(data := fields.get("data", fields.get("base64")), str):
        is_url = data.startswith(("data:", "http://", "https://", "file://"))
        source = data if is_url else f"data:;base64,{data}"
    if source is None:
        raise PromptError(f"{where} has no {modality}: give its url or its data")
    if not isinstance(detail := fields.get("detail"), str | None) or detail not in _DETAILS:
        raise PromptError(f"{where} must have the detail auto, low or high")
    if modality != "image" and _DETAILS[detail]:
        raise PromptError(f"{where} has a detail, which only an image takes")
    if modality == "video":
        source = _frames(source, where)
    elif modality == "audio" and "sampling_rate" in fields and hasattr(source, "__array__"):
        source = source, fields["sampling_rate"]
    return Given(modality, source, where, _DETAILS[detail], fields.get("fps"))


def from_data(data: Any, label: str) -> list[Given]:
    """Each modality has one item, or a list of them."""
    if data is None:
        return []
    if not isinstance(data, Mapping) or data.keys() - set(_MODALITIES):
        raise PromptError(f"the multi_modal_data of {label} may have image, audio and video")
    found = []
    for modality, value in data.items():
        for number, source in enumerate(_each(modality, value)):
            where, fps = f"{modality} {number} of {label}", None
            if modality == "video":
                if _has_metadata(source):
                    source, fps = source[0], source[1].get("fps")
                source = _frames(source, where)
            found.append(Given(modality, source, where, fps=fps))
    return found


def _names(modality: Modality) -> tuple[str, ...]:
    return modality, f"{modality}_url", f"input_{modality}", f"{modality}_pil"


def _each(modality: Modality, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [] if value is None else [value]
    if modality == "audio" and value and isinstance(value[-1], int | float | np.number):
        return [value]  # samples, or samples and their rate
    if modality == "video" and value and (_has_metadata(value) or not _is_video(value[0])):
        return [value]
    return list(value)


def _has_metadata(video: Any) -> bool:
    return isinstance(video, list | tuple) and len(video) == 2 and isinstance(video[1], Mapping)


def _is_video(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 4


def _frames(video: Any, where: str) -> list[Any]:
    if isinstance(video, str) and video.startswith(_FRAMES_URL):
        return [_FRAMES_URL + frame for frame in video.removeprefix(_FRAMES_URL).split(",", 1024)]
    if not (_is_video(video) and len(video)):
        raise PromptError(f"{where} must be a list of frames; video files are not decoded")
    return list(video)
