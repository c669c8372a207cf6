"""`LLM`: a checkpoint, a cache and an engine behind a few calls."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from gemma4_yoco import aliases
from gemma4_yoco.checkpoint.fingerprint import digest, fingerprint_of_arrays
from gemma4_yoco.checkpoint.loader import checkpoint_of, model_of
from gemma4_yoco.engine import kv_transfer, memory, sequence
from gemma4_yoco.engine.config import EngineArgs, EngineConfig, resolve
from gemma4_yoco.engine.core import Engine
from gemma4_yoco.engine.generation import GenerateTask
from gemma4_yoco.engine.inputs import InputProcessor, Prompt
from gemma4_yoco.engine.model_runner import ModelRunner
from gemma4_yoco.engine.offline import OnText, complete
from gemma4_yoco.engine.output import Completion
from gemma4_yoco.engine.prefix_file import Identity, read_prefix, write_prefix
from gemma4_yoco.engine.tasks import CaptureTask, PredictTask, RowsTask, ScoreTask
from gemma4_yoco.errors import PromptError, SettingError
from gemma4_yoco.media.config import TowerConfig
from gemma4_yoco.models.model import Model, check_loaded
from gemma4_yoco.models.partition import as_loaded
from gemma4_yoco.models.towers.tower import Tower
from gemma4_yoco.runtime.compilation import use_persistent_cache
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.sampling.validation import integer, token_ids
from gemma4_yoco.text import Message
from kv_layout.prefix import whole_pages

type OnePrompt = str | Sequence[int] | Int[np.ndarray, " n"] | Mapping[str, Any] | Prompt
type Prompts = OnePrompt | Iterable[OnePrompt]
type Params = SamplingParams | Sequence[SamplingParams] | None
type Loras = str | Sequence[str | None] | None  # a name in `lora_modules`, or one for each prompt


class LLM:
    """A model ready to run. docs/python.md describes each argument.

    `config`, `inputs`, `model` and `engine` are for this project's own front ends, and may change.
    """

    config: EngineConfig
    inputs: InputProcessor
    model: Model
    engine: Engine

    @aliases.also_takes(aliases.ENGINE)
    def __init__(
        self,
        model: "str | os.PathLike[str] | LLM | Model",
        *,
        dtype: DTypeLike = "auto",
        kv_layout: str = "page-major",
        page_size: int = 16,
        fast_prefill: bool = True,
        attention: str = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_batch_tokens: int | None = None,
        kv_cache_bytes: int | None = None,
        prefix_cache: bool = True,
        host_cache_bytes: int = 0,
        draft: str | os.PathLike[str] | None = None,
        num_draft_tokens: int = 4,
        kv_dtype: str | None = None,
        quantization: str | None = None,
        embedding_quantization: str | None = None,
        tensor_parallel: int | Mesh = 1,
        progress: bool = False,
        gpu_memory_utilization: float | None = None,
        revision: str | None = None,
        chat_template: str | None = None,
        default_chat_template_kwargs: Mapping[str, Any] | None = None,
        override_generation_config: Mapping[str, Any] | None = None,
        lora_modules: Mapping[str, str | os.PathLike[str]] | None = None,
        language_model_only: bool = False,
        limit_mm_per_prompt: Mapping[str, int] | None = None,
        mm_processor_kwargs: Mapping[str, int] | None = None,
        allowed_media_domains: Sequence[str] | None = None,
        allowed_local_media_path: str | os.PathLike[str] | None = None,
    ) -> None:
        settings = {
            name: value for name, value in locals().items() if name not in ("self", "model")
        }
        if isinstance(model, LLM):
            config = resolve(EngineArgs(model.config.args.model, **settings), sharing=model.model)
            own = (chat_template, default_chat_template_kwargs, override_generation_config)
            inputs = model.inputs if all(x is None for x in own) else InputProcessor.of(config)
            self._start(config, inputs, model.model, model._fingerprint, model._load_tower)
        elif isinstance(model, Model):
            config = resolve(EngineArgs(checkpoint_of(model).name, **settings), sharing=model)
            with jax.set_mesh(None):
                model = as_loaded(model)
            self._start(config, InputProcessor.of(config), model, _fingerprinter(model, config))
        else:
            config = resolve(EngineArgs(model, **settings))
            self._load(config, InputProcessor.of(config))

    @classmethod
    def of(cls, config: EngineConfig, inputs: InputProcessor) -> Self:
        """For a front end that has checked its input before it loads any weight."""
        llm = cls.__new__(cls)
        llm._load(config, inputs)
        return llm

    @property
    def max_model_len(self) -> int:
        """The most tokens in a sequence, prompt and completion together."""
        return self.config.limits.max_model_len

    @property
    def attention(self) -> str:
        """The backend that runs."""
        return self.config.backend.value

    @aliases.also_takes(aliases.GENERATE)
    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        on_text: OnText | None = None,
        lora: Loras = None,
        mm_processor_kwargs: Mapping[str, int] | None = None,
    ) -> list[Completion]:
        """A completion for each prompt, in order. `on_text(index, delta)` gets text as it comes.

        A completion ends at `max_tokens` or `max_model_len`, whichever comes first.
        """
        checked = self.inputs.prompts(prompts, 1, lora, mm_processor_kwargs)
        if on_text is not None and not callable(on_text):
            raise SettingError("on_text must be a function of a prompt's index and a delta")
        params = self.inputs.params(sampling_params, len(checked), streamed=on_text is not None)
        return complete(self.engine, self._task, checked, params, self.inputs.tokenizer, on_text)

    @aliases.also_takes(aliases.CHAT)
    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        on_text: OnText | None = None,
        lora: Loras = None,
        mm_processor_kwargs: Mapping[str, int] | None = None,
        **template_variables: Any,
    ) -> list[Completion]:
        """The answer to one conversation, or to each of a list of them."""
        several = isinstance(messages, list | tuple) and any(
            isinstance(item, list | tuple) for item in messages
        )
        conversations: Any = messages if several else [messages]
        prompt_of = partial(self.inputs.chat, mm_processor_kwargs=mm_processor_kwargs)
        prompts = [prompt_of(each, **template_variables) for each in conversations]
        return self.generate(prompts, sampling_params, on_text=on_text, lora=lora)

    def score(
        self, prompts: Prompts, start: int | Sequence[int] = 1, *, lora: Loras = None
    ) -> list[list[float]]:
        """For each prompt, `log p(token[i] | tokens[:i])` for every `i` from its `start` on."""
        checked = self.inputs.prompts(prompts, lora=lora)
        task = ScoreTask([prompt.token_ids for prompt in checked])
        contexts = [replace(prompt, token_ids=prompt.token_ids[:-1]) for prompt in checked]
        firsts = [first - 1 for first in _starts(start, checked, least=1)]
        return [rows.tolist() for rows in self._rows(contexts, firsts, task, ())]

    def next_logprobs(
        self,
        prompts: Prompts,
        candidates: Sequence[int] | None = None,
        last: int = 1,
        *,
        lora: Loras = None,
    ) -> list[Float[np.ndarray, "rows candidates"]]:
        """For each prompt, the log-probabilities of what follows each of its `last` tokens.

        They are of the `candidates` (token ids), or of the whole vocabulary.
        """
        checked, vocab = self.inputs.prompts(prompts, lora=lora), self.inputs.vocab_size
        columns = None if candidates is None else token_ids(candidates, vocab, "candidates")
        firsts = [max(len(prompt) - integer("last", last), 0) for prompt in checked]
        width = vocab if columns is None else len(columns)
        return self._rows(checked, firsts, PredictTask(len(checked), columns), (width,))

    def hidden_states(
        self,
        prompts: Prompts,
        layers: Sequence[int],
        start: int | Sequence[int] = 0,
        *,
        lora: Loras = None,
    ) -> list[Float[np.ndarray, "layers tokens hidden"]]:
        """For each prompt, these layers' outputs for its tokens from `start` on."""
        checked, config = self.inputs.prompts(prompts, lora=lora), self.model.config
        count, starts = len(config.layers), _starts(start, checked, least=0)
        each: Any = layers if np.iterable(layers) else [layers]
        wanted = [integer("a layer", layer, -count) for layer in each]
        if not wanted or max(wanted) >= count:
            raise SettingError(f"layers must name some of the layers 0 to {count - 1}")
        task = CaptureTask(len(checked), [layer % count for layer in wanted])
        by_row = self._rows(checked, starts, task, (len(wanted), config.hidden_size))
        return [np.ascontiguousarray(rows.swapaxes(0, 1)) for rows in by_row]

    def update_weights(self, model: Model) -> None:
        """Runs on these weights from now on, and empties the prefix cache. Nothing compiles."""
        check_loaded(model)
        if (model.config, model.mesh) != (self.model.config, self.model.mesh):
            raise SettingError(
                "update_weights needs a model with this one's shape, quantization and devices"
            )
        with self.engine.exclusive():
            ours = replace(self.model, weights=model.weights)
            self.model = as_loaded(ours, self.model.weights[0].sharding)
            self._fingerprint = _fingerprinter(self.model, self.config)
            self.engine.runner.update_weights(self.model)
            self.engine.scheduler.reset()

    def save_prefix(
        self, prompt: OnePrompt, path: str | os.PathLike[str], *, lora: str | None = None
    ) -> int:
        """Writes a prompt's pages to a file. Returns how many tokens they hold."""
        [checked] = self.inputs.prompts([self.inputs.prompt(prompt)], lora=lora)
        size = self.config.geometry.page_size
        if checked.cache_salt is not None:
            raise PromptError("a saved prefix is for every prompt, and so takes no cache_salt")
        # A prompt's last token is always computed, for its logits.
        if not (count := whole_pages(len(checked) - 1, size, checked.media)):
            after = ", after any image" if checked.media else ""
            raise PromptError(f"a prefix to save needs more than a page's {size} tokens{after}")
        file, identity = _path(path), self.page_identity(lora)
        prefix = kv_transfer.export_prefix(
            self.engine, checked.token_ids[:count], lora, checked.media
        )
        write_prefix(file, prefix, identity)
        return count

    def load_prefix(self, path: str | os.PathLike[str], *, lora: str | None = None) -> int:
        """Puts a saved prefix in the prefix cache. Returns how many tokens it holds."""
        if not self.config.limits.prefix_cache:
            raise SettingError("load_prefix needs the prefix cache")
        prefix = read_prefix(_path(path), self.page_identity(lora))
        kv_transfer.import_prefix(self.engine, prefix, lora)
        return len(prefix.tokens)

    def _load(self, config: EngineConfig, inputs: InputProcessor) -> None:
        """Loads the weights. All that can be refused comes first."""
        config.check()
        use_persistent_cache()
        with jax.set_mesh(None):  # `tensor_parallel` alone says which devices to use
            model = model_of(config.checkpoint, config.dtype, config.mesh, config.model)
        self._start(config, inputs, model, config.checkpoint.fingerprinter())

    def _start(
        self,
        config: EngineConfig,
        inputs: InputProcessor,
        model: Model,
        fingerprint: Callable[[], str],
        load_tower: Callable[[TowerConfig], Tower] | None = None,
    ) -> None:
        config.check()
        use_persistent_cache()
        drafting, limits, adapters = config.drafting, config.limits, config.adapters
        with jax.set_mesh(None):
            parts = model, drafting.load(model), config.geometry, limits, config.backend
            stacks = adapters.read(config.dtype)
            runner = ModelRunner(*parts, config.args.fast_prefill, stacks, config.kept_geometry)
        self.model, self._fingerprint, self._load_tower = model, fingerprint, load_tower
        if media := config.towers.config:
            load = partial(config.towers.load, dtype=config.dtype, mesh=config.mesh)
            self._load_tower = load_tower or cache(load)
            runner.add_towers(self._load_tower, media.pad_id)
        self._lora_fingerprints = {n: own.fingerprinter() for n, own in adapters.by_name.items()}
        self.config = config
        self.inputs = inputs.up_to(limits.max_model_len).for_engine(config)
        self.engine = Engine(runner, config.kept_geometry, limits, config.args.progress)
        self._task = GenerateTask(runner)

    def page_identity(self, lora: str | None) -> Identity:
        """All that decides what a page holds, for this project's own front ends."""
        geometry, name, model = self.config.geometry, self.inputs.lora(lora), self._fingerprint()
        own, tables = self.model.config, self.model.config.embedding_quantization
        return {
            "model": model if name is None else digest([model, self._lora_fingerprints[name]()]),
            "dtype": geometry.dtype.name,
            "quantization": f"{own.quantization}, tables {tables}" if tables else own.quantization,
            "kv_dtype": geometry.kv_dtype,
            "page_size": geometry.page_size,
        }

    def _rows(
        self, prompts: list[Prompt], firsts: list[int], task: RowsTask, row_shape: tuple[int, ...]
    ) -> list[Float[np.ndarray, "rows ..."]]:
        """What `task` makes of each prompt's rows, from that prompt's first on."""
        sequences = []
        for index, (prompt, first) in enumerate(zip(prompts, firsts, strict=True)):
            if first < len(prompt):
                sequences.append(sequence.Sequence(prompt.token_ids, first, len(prompt), index))
                sequences[-1].cache_salt, sequences[-1].lora = prompt.cache_salt, prompt.lora
                sequences[-1].media = prompt.media
        none = np.zeros((0, *row_shape), np.float32)
        max_rows = max(memory.STEP_OUTPUT_BYTES // (4 * int(np.prod(row_shape))), 1)
        self.engine.run(sequences, task, max_rows=max_rows)
        return [np.concatenate([none, *chunks]) for chunks in task.chunks]


def _fingerprinter(model: Model, config: EngineConfig) -> Callable[[], str]:
    """For a caller's weights, which may no longer be those of their checkpoint."""
    return cache(partial(fingerprint_of_arrays, model.weights, config.checkpoint.config_json))


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or Path(path).is_dir():
        raise SettingError(f"a prefix needs the path of a file, not {path!r}")
    return Path(path)


def _starts(start: Any, prompts: list[Prompt], least: int) -> list[int]:
    each = start if np.iterable(start) else [start] * len(prompts)
    starts = [integer("start", first, least) for first in each]
    if len(starts) != len(prompts):
        raise SettingError(f"give one start, or one for each of the {len(prompts)} prompts")
    for first, prompt in zip(starts, prompts, strict=True):
        if first > len(prompt):
            raise SettingError(f"start is {first}, but its prompt has {len(prompt)} tokens")
    return starts
