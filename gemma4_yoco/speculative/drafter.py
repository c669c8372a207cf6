"""Which drafters go with which models."""

import os
from dataclasses import dataclass, replace
from typing import Any

from jax.typing import DTypeLike

from gemma4_yoco.checkpoint import Checkpoint, open_checkpoint
from gemma4_yoco.errors import CheckpointError, SettingError
from gemma4_yoco.models import partition
from gemma4_yoco.models.assistant import LOOK_BACK, widened
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.model import Model, check_loaded
from gemma4_yoco.models.registry import weight_bytes
from gemma4_yoco.runtime import sharding
from gemma4_yoco.sampling.validation import integer
from kv_layout import Geometry, Group

MAX_DRAFT_TOKENS = 16


@dataclass(frozen=True)
class Drafting:
    """What is known of a drafter before any weight is read."""

    tokens: int  # in a step; 0 without a drafter
    assistant: Checkpoint | None = None  # None for n-grams

    def weight_bytes(self, dtype: DTypeLike, devices: int) -> int:
        return weight_bytes(self.assistant.config, dtype, devices) if self.assistant else 0

    def kept(self, geometry: Geometry) -> Geometry:
        """The geometry to lend pages by: an assistant needs windows to be kept a little longer."""
        if self.assistant is None:
            return geometry
        return replace(geometry, groups=tuple(widened(g, LOOK_BACK) for g in geometry.kv_groups))

    def check_weights(self) -> None:
        """Refuses a damaged assistant before its target's far larger weights load."""
        if self.assistant is not None:
            self.assistant.weights()

    def load(self, target: Model) -> Model | None:
        if (checkpoint := self.assistant) is None:
            return None
        weights = checkpoint.load(target.dtype, target.mesh)
        return Model.of(weights, checkpoint.generation, target.mesh)


def load_draft(source: str | os.PathLike[str], target: Model) -> Model:
    """Puts an assistant beside `target`, for `generate` to draft its tokens with."""
    check_loaded(target)
    drafting = plan_drafts(target.config, source, 1, sharding.size_of(target.mesh), progress=False)
    if (assistant := drafting.load(target)) is None:
        raise SettingError(f"there is nothing to load for {source!r}: give it to generate as it is")
    return assistant


def plan_drafts(
    target: ModelConfig, draft: Any, tokens: Any, devices: int, progress: bool
) -> Drafting:
    if draft is None:
        return Drafting(0)
    if not isinstance(draft, str | os.PathLike):
        raise SettingError('draft must be "ngram", or an assistant\'s hub id, folder or preset')
    if draft == "ngram":
        return Drafting(check_draft(target, None, tokens))
    assistant = open_checkpoint(draft, progress=progress, assistant=True)
    drafting = Drafting(check_draft(target, assistant.config, tokens), assistant)
    partition.check_divides(assistant.config, devices)
    return drafting


def check_draft(target: ModelConfig, assistant: ModelConfig | None, tokens: Any) -> int:
    """Returns the number of draft tokens. No assistant means n-grams."""
    if (k := integer("num_draft_tokens", tokens)) > MAX_DRAFT_TOKENS:
        raise SettingError(f"num_draft_tokens must be at most {MAX_DRAFT_TOKENS}, not {k}")
    if not all(isinstance(group, Group) for group in target.cache_groups):
        raise SettingError(
            "drafts need an attention-only model: a recurrent state cannot forget a rejected token"
        )
    if assistant is not None:
        _check_match(target, assistant)
    return k


def _check_match(target: ModelConfig, assistant: ModelConfig) -> None:
    if assistant.assistant is None:
        raise CheckpointError("the draft is no assistant")
    pairs: dict[str, tuple[object, object]] = {
        "family": (assistant.family, target.family),
        "hidden size": (assistant.assistant.target_size, target.hidden_size),
        "vocabulary": (assistant.vocab_size, target.vocab_size),
    }
    groups = {group.name: group for group in target.cache_groups}
    for layer in assistant.layers:
        name = layer.attention.group
        for what, field in (
            ("head size", "head_dim"),
            ("KV heads", "kv_heads"),
            ("window", "window"),
        ):
            wanted, found = getattr(layer.attention, field), getattr(groups.get(name), field, None)
            pairs[f"{name} {what}"] = wanted, found
    for what, (wanted, found) in pairs.items():
        if wanted != found:
            raise CheckpointError(
                f"the assistant is for another model: it needs {what} {wanted}, "
                f"and this one has {found}"
            )
