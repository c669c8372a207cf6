"""One checkpoint under several settings, which share its weights."""

from dataclasses import asdict, dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.checkpoint.converted import MANIFEST
from gemma4_yoco.checkpoint.loader import resolve_dtype
from gemma4_yoco.engine import memory
from gemma4_yoco.errors import CheckpointError, PromptError
from gemma4_yoco.llm import LLM, tokenizer_of
from gemma4_yoco.models.registry import weight_bytes
from gemma4_yoco.runtime import device
from gemma4_yoco.sampling.validation import token_ids
from gemma4_yoco.text import Tokenizer
from pallas_kernels import choose_backend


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
        self.checkpoint = open_checkpoint(
            arguments["model"], quantization=arguments.get("quantization")
        )
        self.dtype = resolve_dtype(arguments.get("dtype", "auto"), self.checkpoint)
        self.arguments: dict[str, Any] = arguments | {"dtype": self.dtype.name}
        self._tokenizer_folder = tokenizer or self.checkpoint.folder
        self._tokenizer = tokenizer_of(replace(self.checkpoint, folder=self._tokenizer_folder))
        self.chosen = Setting(
            arguments.get("kv_layout", "page-major"),
            arguments.get("fast_prefill", True),
            choose_backend(
                arguments.get("attention", "auto"),
                self.checkpoint.config.cache_groups,
                self.dtype,
                arguments.get("page_size", 16) if arguments.get("kv_dtype") else None,
            ).value,
        )

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise CheckpointError(f"{self._tokenizer_folder} has no tokenizer.json to read text")
        return self._tokenizer

    @property
    def reads_text(self) -> bool:
        return self._tokenizer is not None

    @property
    def max_num_seqs(self) -> int:
        return self.arguments.get("max_num_seqs") or device.default_num_seqs()

    @property
    def max_batch_tokens(self) -> int:
        return self.arguments.get("max_batch_tokens") or device.default_batch_tokens()

    @property
    def max_model_len(self) -> int:
        return self.arguments.get("max_model_len") or self.checkpoint.config.max_positions

    def encode(self, where: str, prompt: Any, room: int) -> list[int]:
        """Text or token ids, as checked ids that leave `room` for an answer."""
        try:
            ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            ids = token_ids(ids, self.checkpoint.config.vocab_size).tolist()
        except PromptError as error:
            raise PromptError(f"{where}: {error}") from error
        if len(ids) + room > self.max_model_len:
            answer = f" and needs {room} more for its answer" if room else ""
            raise PromptError(
                f"{where}: the prompt does not fit, and is never cut: it has {len(ids)} "
                f"tokens{answer}, but max_model_len is {self.max_model_len}"
            )
        return ids

    def load(self, settings: list[Setting], longest: int, **changes: Any) -> dict[Setting, LLM]:
        """An engine for each setting, with pools for sequences of up to `longest` tokens."""
        # Rounded up, so that similar runs find their programs in the compilation cache.
        length = min(longest + -longest % 256, self.max_model_len)
        arguments: dict[str, Any] = self.arguments | {"max_model_len": length} | changes
        if not arguments.get("kv_cache_bytes") and jax.default_backend() != "cpu":
            # Left alone, the first engine would take all of an accelerator's memory.
            weights = weight_bytes(self.checkpoint.config, jnp.dtype(arguments["dtype"]))
            arguments["kv_cache_bytes"] = memory.default_cache_bytes(weights) // len(settings)
        first = LLM(**arguments | asdict(settings[0]), progress=True)
        first._tokenizer = self._tokenizer
        arguments["model"] = first
        others = [LLM(**arguments | asdict(each)) for each in settings[1:]]
        return dict(zip(settings, [first, *others], strict=True))

    def provenance(self) -> dict[str, Any]:
        """What else decides the results, for the record."""
        first = jax.devices()[0]
        return {
            "model": self.checkpoint.name,
            "weights": self._weights(),
            "engine": {name: value for name, value in self.arguments.items() if name != "model"},
            "versions": {name: _version(name) for name in ("gemma4-yoco", "jax", "jaxlib", "flax")},
            "hardware": {"platform": first.platform, "device": first.device_kind},
        }

    def _weights(self) -> Any:
        """Enough to notice other weights under the same name, without reading gigabytes."""
        if (folder := self.checkpoint.folder) is None:
            return "random"
        if self.checkpoint.on_hub:
            return {"commit": folder.name}
        files = sorted([*folder.glob("*.safetensors"), *folder.glob(MANIFEST)])
        stats = {file.name: file.stat() for file in files}
        return {name: {"bytes": s.st_size, "modified": s.st_mtime} for name, s in stats.items()}


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # run from a checkout
        return None
