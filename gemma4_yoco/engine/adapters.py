"""The adapters that an engine serves on its base model, by name."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gemma4_yoco.checkpoint import Checkpoint
from gemma4_yoco.checkpoint.adapter import Adapter
from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.opening import open_adapter
from gemma4_yoco.errors import CheckpointError, SettingError
from gemma4_yoco.models.adapters import Stacks, stack, stack_bytes
from gemma4_yoco.models.config import ModelConfig

logger = logging.getLogger("gemma4_yoco")

_FORMAT_SUFFIX = re.compile(
    r"(-(unsloth|bnb|[48]bit|fp8|bf16|dynamic|block|awq|nvfp4|gguf))+(:.*)?$"
)


@dataclass(frozen=True)
class Adapters:
    by_name: Mapping[str, Adapter]
    model: ModelConfig
    loaded: ModelConfig  # the part of it that the engine has

    def weight_bytes(self, dtype: np.dtype) -> int:
        ranks = [adapter.ranks(self.model) for adapter in self.by_name.values()]
        return stack_bytes(self.loaded, ranks, dtype)

    def read(self, dtype: np.dtype) -> Stacks:
        return stack(self.loaded, [own.read(self.model) for own in self.by_name.values()], dtype)


def plan_adapters(
    lora_modules: Any, base: Checkpoint, devices: int, loaded: ModelConfig | None = None
) -> Adapters:
    modules = {} if lora_modules is None else lora_modules
    if not isinstance(modules, Mapping) or not all(
        name and isinstance(name, str) and isinstance(path, str | os.PathLike)
        for name, path in modules.items()
    ):
        raise SettingError("lora_modules must map each name to an adapter's folder or hub id")
    if modules and devices > 1:
        raise SettingError(
            "lora_modules needs tensor_parallel=1; to split an adapter of an unquantised base, "
            "give it as the model"
        )
    adapters = {name: open_adapter(path) for name, path in modules.items()}
    for adapter in adapters.values():
        _check_base(adapter, base)
        _check_tokenizer(adapter, base)
    return Adapters(adapters, base.config, loaded or base.config)


def _check_base(adapter: Adapter, base: Checkpoint) -> None:
    """Shapes cannot tell a model from its instruction-tuned twin. A folder may have any name."""
    if adapter.base is None or _model_name(adapter.base) == _model_name(base.name):
        return
    mismatch = f"{adapter.name} was trained on {adapter.base}, but the model is {base.name}"
    if base.on_hub and re.fullmatch(r"\w[\w.-]*/[\w.-]+", adapter.base):
        raise CheckpointError(
            f"{mismatch}; if that is meant, change base_model_name_or_path in {adapter.fields.file}"
        )
    logger.warning(mismatch)


def _check_tokenizer(adapter: Adapter, base: Checkpoint) -> None:
    """Trainers save one with an adapter. Saving changes its bytes, but seldom its meaning."""
    if base.folder is None:
        return
    remedy = "lora_modules uses the model's tokenizer, so give this adapter as the model"
    if (own := _added_tokens(adapter.folder)) and (added := own - _added_tokens(base.folder)):
        raise CheckpointError(f"{adapter.name} has added tokens, such as {min(added)!r}; {remedy}")
    if _template(adapter.folder) not in (None, _template(base.folder)):
        logger.warning(f"{adapter.name} has its own chat template; {remedy} to use it")


def _added_tokens(folder: Path) -> set[str]:
    file = folder / "tokenizer.json"
    tokens = Fields.read(file).get("added_tokens") if file.exists() else None
    listed = tokens if isinstance(tokens, list) else []
    return {str(token.get("content")) for token in listed if isinstance(token, dict)}


def _template(folder: Path) -> Any:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text("utf-8-sig", errors="replace")
    file = folder / "tokenizer_config.json"
    return Fields.read(file).get("chat_template") if file.exists() else None


def _model_name(name: str) -> str:
    """Without its owner or folder, and without the suffix of a copy in another format."""
    return _FORMAT_SUFFIX.sub("", name.rstrip("/").rpartition("/")[2].lower())
