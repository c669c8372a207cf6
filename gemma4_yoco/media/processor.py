"""Put media into a prompt, as transformers' Gemma4Processor does. It needs no weights.

A template writes one placeholder for each image, clip or video. Here it becomes the item's soft
tokens between two markers, and a `MediaSpan` says which item those stand for.
"""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from gemma4_yoco.errors import PromptError
from gemma4_yoco.media import parts
from gemma4_yoco.media.config import MediaConfig, Modality
from gemma4_yoco.media.item import Item, MediaSpan
from gemma4_yoco.media.parts import Given
from gemma4_yoco.media.settings import MAX_FRAMES, MediaSettings, budget_in
from gemma4_yoco.text import Message, Tokenizer
from gemma4_yoco.text.messages import Placeholder

_DEFAULT_FPS = 24  # transformers', for frames that come without a rate

type Expanded = tuple[list[int], tuple[MediaSpan, ...]]


@dataclass(frozen=True)
class MediaProcessor:
    config: MediaConfig | None = None
    why_not: str = "this model is text-only"  # if there is no config
    tokenizer: Tokenizer | None = None
    settings: MediaSettings = field(default_factory=MediaSettings)
    max_two_way: int | None = None  # tokens of an image that must be computed in one step

    def for_clients(self) -> Self:
        """For a server's requests, which may read no file but under the named folder."""
        sources = replace(self.settings.sources, any_file=False)
        return replace(self, settings=replace(self.settings, sources=sources))

    def with_placeholders(self, messages: Any) -> Any:
        """The conversation with a `Placeholder` for each part that holds media. It reads none."""
        if not isinstance(messages, list | tuple):
            return messages
        return [self._message(each, f"messages[{at}]") for at, each in enumerate(messages)]

    def in_chat(self, messages: Sequence[Message], tools: Any = None) -> list[Given]:
        """What the placeholders stand for, in the order in which the template writes them."""
        if self.tokenizer is None or self.config is None:
            return []
        return [part.given for part in self.tokenizer.chat_template.placeholders(messages, tools)]

    def expand(self, ids: list[int], media: list[Given], mm_processor_kwargs: Any) -> Expanded:
        """Reads the media. All that can be refused without reading any is refused first."""
        budget = budget_in(mm_processor_kwargs)
        if not media:
            return ids, ()
        self._check_counts(ids, media)
        assert self.config is not None
        markers = self.config.markers
        queues = {m.soft: deque(g for g in media if g.modality == k) for k, m in markers.items()}
        expanded, spans = list[int](), list[MediaSpan]()
        for token in ids:
            if token not in queues:
                expanded.append(token)
                continue
            given = queues[token].popleft()
            begin, soft, end = markers[given.modality]
            two_way = self.config.two_way and given.modality != "audio"
            for caption, item in self._items(given, budget):
                if two_way and len(item) > (self.max_two_way or len(item)):
                    raise PromptError(
                        f"{given.where} has {len(item)} tokens, which this model needs in one "
                        f"step; lower max_soft_tokens, or raise max_batch_tokens from "
                        f"{self.max_two_way}"
                    )
                start = len(expanded) + len(caption) + 1
                stop = start + len(item)
                spans.append(MediaSpan(start, stop, item.digest, two_way, item, given.modality))
                expanded += [*caption, begin, *[soft] * len(item), end]
        return expanded, tuple(spans)

    def _message(self, message: Any, where: str) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, list | tuple):
            return message
        each = (self._part(part, f"{where}.content[{at}]") for at, part in enumerate(content))
        return {**message, "content": list(each)}

    def _part(self, part: Any, where: str) -> Any:
        if isinstance(part, Placeholder) or (modality := parts.modality_of(part)) is None:
            return part
        piece = self._piece(self._soft_id(modality, where))
        return Placeholder(modality, piece, parts.from_part(part, modality, where))

    def _soft_id(self, modality: Modality, where: str) -> int:
        if self.config is None:
            raise PromptError(f"{where} holds {modality} content, but {self.why_not}")
        if modality not in self.config.markers:
            takes = " and ".join(self.config.markers)
            raise PromptError(f"{where} holds {modality} content, but this model takes {takes}")
        return self.config.markers[modality].soft

    def _piece(self, token: int) -> str:
        return (self.tokenizer and self.tokenizer.piece(token)) or f"<id {token}>"

    def _check_counts(self, ids: list[int], media: list[Given]) -> None:
        for given in media:
            self._soft_id(given.modality, given.where)
            if given.modality == "video" and len(given.source) > MAX_FRAMES:
                raise PromptError(f"{given.where} has more than the limit of {MAX_FRAMES} frames")
        assert self.config is not None
        counts = Counter(given.modality for given in media)
        for modality, markers in self.config.markers.items():
            if (count := counts[modality]) > (most := self.settings.limits[modality]):
                raise PromptError(
                    f"the prompt has {count} {modality} item(s), and limit_mm_per_prompt "
                    f"allows {most}"
                )
            if (places := ids.count(markers.soft)) != count:
                raise PromptError(
                    f"the prompt has {count} {modality} item(s), but {places} of the placeholder "
                    f"{self._piece(markers.soft)!r}; it needs one for each"
                )

    def _items(self, given: Given, budget: int | None) -> Iterator[tuple[list[int], Item]]:
        """An image, a clip or a video's frames, each after the ids of its caption."""
        from gemma4_yoco.media.audio import audio_item
        from gemma4_yoco.media.images import image_item  # a text-only user never imports Pillow

        config: Any = self.config
        read = self.settings.sources.read
        with _located(given.where):
            if given.modality == "audio":
                yield [], audio_item(read(given.source), config.audio)
            elif given.modality == "image":
                budget = given.budget or budget or self.settings.budget or config.image_budget
                yield [], image_item(read(given.source), config.vision, budget)
            else:
                for caption, frame in zip(self._timestamps(given), given.source, strict=True):
                    yield caption, image_item(read(frame), config.vision, config.frame_budget)

    def _timestamps(self, video: Given) -> list[list[int]]:
        fps: Any = _DEFAULT_FPS if video.fps is None else video.fps
        if not (isinstance(fps, int | float | np.number) and 1e-3 <= fps <= 1e6):
            raise PromptError("must have an fps from 0.001 to 1,000,000")
        if self.tokenizer is None:
            raise PromptError("needs a tokenizer.json for its timestamps")
        times = (divmod(int(frame / float(fps)), 60) for frame in range(len(video.source)))
        texts = (f"{' ' if i else ''}{m:02d}:{s:02d} " for i, (m, s) in enumerate(times))
        return [self.tokenizer.encode_rendered(text) for text in texts]


@contextmanager
def _located(where: str) -> Iterator[None]:
    """The readers' errors say what is wrong, and leave out with what."""
    try:
        yield
    except PromptError as error:
        raise PromptError(f"{where} {error}") from error
