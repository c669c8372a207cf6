"""One checkpoint under several settings, which share its weights."""

from copy import copy
from dataclasses import asdict, dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

import jax

from gemma4_yoco.checkpoint import Checkpoint
from gemma4_yoco.checkpoint.converted import MANIFEST
from gemma4_yoco.engine.config import EngineArgs, resolve
from gemma4_yoco.engine.inputs import InputProcessor
from gemma4_yoco.errors import CheckpointError, PromptError
from gemma4_yoco.llm import LLM
from gemma4_yoco.models.registry import packed_specs
from gemma4_yoco.models.weight_formats import FP8Format
from gemma4_yoco.text import Tokenizer


@dataclass(frozen=True)
class Setting:
    """The arguments of `LLM` that must change no answer."""

    kv_layout: str
    fast_prefill: bool
    attention: str

    def __str__(self) -> str:
        prefill = "fast" if self.fast_prefill else "full"
        return f"{self.kv_layout}, {prefill} prefill, {self.attention}"


class Engines:
    """Reads only small files until `load`, so that bad input is refused before the weights come."""

    def __init__(self, arguments: dict[str, Any], tokenizer: Path | None = None) -> None:
        """`arguments` are `LLM`'s. A `tokenizer` folder stands in for the checkpoint's own."""
        self.config = config = resolve(args := EngineArgs(**arguments))
        self.checkpoint, self.dtype = config.checkpoint, config.dtype
        self.arguments: dict[str, Any] = arguments | {"dtype": self.dtype.name}
        self.inputs = InputProcessor.of(config, tokenizer)
        self.chosen = Setting(args.kv_layout, args.fast_prefill, config.backend.value)
        self._tokenizer_folder = tokenizer or self.checkpoint.folder

    @property
    def tokenizer(self) -> Tokenizer:
        if self.inputs.tokenizer is None:
            raise CheckpointError(f"{self._tokenizer_folder} has no tokenizer.json to read text")
        return self.inputs.tokenizer

    def encode(self, where: str, prompt: Any, room: int) -> list[int]:
        """Text or token ids, as checked ids that leave `room` for an answer. None is ever cut."""
        try:
            return self.inputs.prompt(prompt, room).token_ids.tolist()
        except PromptError as error:
            raise PromptError(f"{where}: {error}") from error

    def load(self, settings: list[Setting], longest: int, **changes: Any) -> dict[Setting, LLM]:
        """An engine for each setting, with pools for sequences of up to `longest` tokens."""
        # Rounded up, so that similar runs find their programs in the compilation cache.
        length = min(longest + -longest % 256, self.inputs.max_model_len)
        arguments: dict[str, Any] = self.arguments | {"max_model_len": length} | changes
        config = resolve(EngineArgs(**arguments | asdict(settings[0]), progress=True))
        if not (config.args.kv_cache_bytes or config.device.is_cpu):
            # Left alone, the first engine would take all of an accelerator's memory.
            arguments["kv_cache_bytes"] = config.kv_cache_bytes // len(settings)
            config = replace(config, kv_cache_bytes=arguments["kv_cache_bytes"])
        first = arguments["model"] = LLM.of(config, self.inputs)
        others = [LLM(**arguments | asdict(each)) for each in settings[1:]]
        return dict(zip(settings, [first, *others], strict=True))

    @property
    def rounds_to_fp8(self) -> bool:
        """Whether activations, or keys and values, are rounded to FP8."""
        rounded = {"all", self.dtype.name} & self._fp8_activations()
        return bool(rounded) or self.config.geometry.kv_dtype is not None

    def unrounded(self) -> Self:
        """The same weights, with engines that round nothing to FP8 in float32."""
        twin, has_w8a8 = copy(self), "all" in self._fp8_activations()
        twin.arguments = self.arguments | {"kv_dtype": None}
        twin.arguments |= {"quantization": "fp8"} if has_w8a8 else {}
        return twin

    def _fp8_activations(self) -> set[str]:
        formats = (spec.format for spec in packed_specs(self.config.model))
        return {own.activations for own in formats if isinstance(own, FP8Format)}

    def provenance(self) -> dict[str, Any]:
        """What else decides the results, for the record."""
        first = jax.devices()[0]
        return {
            "model": self.checkpoint.name,
            "weights": _weights(self.checkpoint),
            "engine": {name: value for name, value in self.arguments.items() if name != "model"},
            "versions": {name: _version(name) for name in ("gemma4-yoco", "jax", "jaxlib", "flax")},
            "hardware": {"platform": first.platform, "device": first.device_kind},
        }


def _weights(checkpoint: Checkpoint) -> Any:
    """Identifies the weights by their commit, or by file sizes and dates, without reading them."""
    if checkpoint.merges:
        base, adapter = checkpoint.merges
        return {"base": _weights(base), "adapter": adapter.fingerprinter()()}
    if (folder := checkpoint.folder) is None:
        return "random"
    if checkpoint.on_hub:
        return {"commit": checkpoint.commit}
    files = sorted([*folder.glob("*.safetensors"), *folder.glob(MANIFEST)])
    files = checkpoint.gguf.files if checkpoint.gguf else files
    stats = {file.name: file.stat() for file in files}
    return {name: {"bytes": s.st_size, "modified": s.st_mtime} for name, s in stats.items()}


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # run from a checkout
        return None
