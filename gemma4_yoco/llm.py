"""`LLM`: a checkpoint, a cache and an engine behind a few calls."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from gemma4_yoco.checkpoint import Checkpoint, open_checkpoint
from gemma4_yoco.checkpoint.loader import resolve_dtype
from gemma4_yoco.engine import memory, sequence
from gemma4_yoco.engine.core import Engine, Task
from gemma4_yoco.engine.kv_transfer import export_prefix, import_prefix
from gemma4_yoco.engine.model_runner import ModelRunner
from gemma4_yoco.engine.output import Collector, Completion
from gemma4_yoco.engine.prefix_file import Identity, read_prefix, write_prefix
from gemma4_yoco.engine.requests import GenerateTask, Request, Token
from gemma4_yoco.engine.tasks import CaptureTask, PredictTask, ScoreTask
from gemma4_yoco.errors import PromptError, SettingError
from gemma4_yoco.models import partition
from gemma4_yoco.models.model import Model
from gemma4_yoco.models.registry import weight_bytes
from gemma4_yoco.runtime import device, sharding
from gemma4_yoco.runtime.compilation import use_persistent_cache
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.sampling.validation import integer, params_for, token_ids
from gemma4_yoco.speculative.drafter import plan_drafts
from gemma4_yoco.text import Delta, Message, Tokenizer, load_tokenizer
from kv_layout import Geometry, Layout
from pallas_kernels import choose_backend

type Prompt = str | Sequence[int] | Int[np.ndarray, " n"]
type Prompts = Prompt | Iterable[Prompt]
type OnText = Callable[[int, Delta], None]
type Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model ready to run. docs/python.md describes each argument."""

    def __init__(
        self,
        model: "str | os.PathLike[str] | LLM",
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
        tensor_parallel: int | Mesh = 1,
        progress: bool = False,
    ) -> None:
        for name, flag in (("fast_prefill", fast_prefill), ("prefix_cache", prefix_cache)):
            if not isinstance(flag, bool | np.bool_):
                raise SettingError(f"{name} must be True or False, not {flag!r}")
        if integer("host_cache_bytes", host_cache_bytes, least=0) and not prefix_cache:
            raise SettingError("host_cache_bytes needs the prefix cache, whose pages it keeps")
        integer("num_draft_tokens", num_draft_tokens)

        # All that can be refused is refused before any weight is downloaded or read.
        shared: Model | None = None
        if isinstance(model, LLM):
            checkpoint, shared = model._checkpoint, model._model
            if dtype != "auto" and resolve_dtype(dtype, checkpoint) != shared.dtype:
                raise SettingError(f"the other LLM's weights are {shared.dtype}, not {dtype}")
            if quantization not in (None, shared.config.quantization):
                raise SettingError(f"the other LLM's weights are not quantised to {quantization}")
            dtype, mesh = shared.dtype, shared.mesh
            if tensor_parallel != 1 and partition.mesh_for(shared.config, tensor_parallel) != mesh:
                raise SettingError("the other LLM's weights are on other devices")
        else:
            checkpoint = open_checkpoint(model, quantization=quantization, progress=progress)
            mesh = partition.mesh_for(checkpoint.config, tensor_parallel)
        config, dtype = checkpoint.config, resolve_dtype(dtype, checkpoint)
        devices, layout = sharding.size_of(mesh), Layout.parse(kv_layout)
        geometry = Geometry(config.device_groups(devices), layout, page_size, dtype, kv_dtype)
        drafting = plan_drafts(config, draft, num_draft_tokens, devices, progress)
        weights = 0 if shared else weight_bytes(config, dtype, devices)
        weights += drafting.weight_bytes(dtype, devices)
        limits = memory.fit(
            kept := drafting.kept(geometry),
            _size("kv_cache_bytes", kv_cache_bytes) or memory.default_cache_bytes(weights, mesh),
            config.max_positions,
            max_model_len=_size("max_model_len", max_model_len),
            max_num_seqs=_size("max_num_seqs", max_num_seqs) or device.default_num_seqs(),
            max_batch_tokens=_size("max_batch_tokens", max_batch_tokens)
            or device.default_batch_tokens(),
            prefix_cache=bool(prefix_cache),
            host_cache_bytes=int(host_cache_bytes),
            draft_tokens=drafting.tokens,
            decode_steps=memory.default_decode_steps(config, geometry, devices),
        )
        device.bytes_left(weights, memory.pool_bytes(geometry, limits.pages), mesh)
        memory.check_host_tier(geometry, limits.host_cache_bytes, devices)
        backend = choose_backend(attention, geometry.groups, dtype, page_size if kv_dtype else None)
        self._checkpoint: Checkpoint = checkpoint
        self._tokenizer: Tokenizer | None = (
            model._tokenizer if isinstance(model, LLM) else tokenizer_of(checkpoint)
        )
        drafting.check_weights()

        use_persistent_cache()
        with jax.set_mesh(None):  # `tensor_parallel` alone says which devices to use
            self._model: Model = shared or Model.of(
                checkpoint.load(dtype, mesh), checkpoint.generation, mesh
            )
            assistant = drafting.load(self._model)
            runner = ModelRunner(self._model, assistant, geometry, limits, backend, fast_prefill)
        self._fingerprint: Callable[[], str] = (
            model._fingerprint if isinstance(model, LLM) else checkpoint.fingerprinter()
        )
        self._ngrams = draft == "ngram"
        self._engine = Engine(runner, kept, limits, progress)

    @property
    def max_model_len(self) -> int:
        """The most tokens in a sequence, prompt and completion together."""
        return self._engine.limits.max_model_len

    @property
    def attention(self) -> str:
        """The backend that runs."""
        return self._engine.runner.backend.value

    def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, on_text: OnText | None = None
    ) -> list[Completion]:
        """A completion for each prompt, in order. `on_text(index, delta)` gets text as it comes.

        A completion ends at `max_tokens` or `max_model_len`, whichever comes first.
        """
        ids = self._encode(prompts, room=1)
        defaults = self._model.generation
        params = params_for(len(ids), sampling_params, defaults, self._model.config.vocab_size)
        if on_text is not None and not callable(on_text):
            raise SettingError("on_text must be a function of a prompt's index and a delta")
        if on_text or any(p.stop for p in params):
            self._need_tokenizer("stop strings and streamed text")
        task, collectors = self._generate_task(echo=False), list[Collector]()

        def make_collectors() -> None:
            """Each reads its whole prompt in Python, which the device need not wait for."""
            for i, (prompt, p) in enumerate(zip(ids, params, strict=True)):
                own = on_text and partial(on_text, i)
                collectors.append(Collector(prompt.tolist(), p, self._tokenizer, own))

        def collect(index: int, token: Token) -> bool:
            return collectors[index](token)

        sequences = [
            task.sequence(Request(prompt, p, partial(collect, i)), prompt, p)
            for i, (prompt, p) in enumerate(zip(ids, params, strict=True))
        ]
        self._engine.run(sequences, task, meanwhile=make_collectors)
        completions = [collector.completion for collector in collectors]
        for completion, ran in zip(completions, sequences, strict=True):
            completion.cached_tokens = ran.cached or 0
            if ran.draft_steps:
                completion.accepted_length = 1 + ran.accepted / ran.draft_steps
        return completions

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        on_text: OnText | None = None,
        **template_variables: Any,
    ) -> list[Completion]:
        """The answer to one conversation, or to each of a list of them."""
        tokenizer = self._need_tokenizer("conversations")
        several = isinstance(messages, list | tuple) and any(
            isinstance(item, list | tuple) for item in messages
        )
        conversations: Any = messages if several else [messages]
        prompts = [tokenizer.encode_chat(each, **template_variables) for each in conversations]
        return self.generate(prompts, sampling_params, on_text=on_text)

    def score(self, prompts: Prompts, start: int | Sequence[int] = 1) -> list[list[float]]:
        """For each prompt, `log p(token[i] | tokens[:i])` for every `i` from its `start` on."""
        ids = self._encode(prompts)
        task, starts = ScoreTask(ids), _starts(start, ids, least=1)
        self._run_rows([prompt[:-1] for prompt in ids], [first - 1 for first in starts], task)
        return task.logprobs

    def next_logprobs(
        self, prompts: Prompts, candidates: Sequence[int] | None = None, last: int = 1
    ) -> list[Float[np.ndarray, "rows candidates"]]:
        """For each prompt, the log-probabilities of what follows each of its `last` tokens.

        They are of the `candidates` (token ids), or of the whole vocabulary.
        """
        ids, vocab = self._encode(prompts), self._model.config.vocab_size
        columns = None if candidates is None else token_ids(candidates, vocab, "candidates")
        task = PredictTask(len(ids), columns)
        firsts = [max(len(prompt) - integer("last", last), 0) for prompt in ids]
        self._run_rows(ids, firsts, task, vocab if columns is None else len(columns))
        return [np.concatenate(chunks) for chunks in task.chunks]

    def hidden_states(
        self, prompts: Prompts, layers: Sequence[int], start: int | Sequence[int] = 0
    ) -> list[Float[np.ndarray, "layers tokens hidden"]]:
        """For each prompt, these layers' outputs for its tokens from `start` on."""
        ids, config = self._encode(prompts), self._model.config
        count, starts = len(config.layers), _starts(start, ids, least=0)
        each: Any = layers if np.iterable(layers) else [layers]
        wanted = [integer("a layer", layer, -count) for layer in each]
        if not wanted or max(wanted) >= count:
            raise SettingError(f"layers must name some of the layers 0 to {count - 1}")
        task = CaptureTask(len(ids), [layer % count for layer in wanted])
        self._run_rows(ids, starts, task, len(wanted) * config.hidden_size)
        none = np.zeros((len(wanted), 0, config.hidden_size), np.float32)
        return [np.concatenate([none, *chunks], axis=1) for chunks in task.chunks]

    def save_prefix(self, prompt: Prompt, path: str | os.PathLike[str]) -> int:
        """Writes a prompt's pages to a file. Returns how many tokens they hold."""
        ids, size = self._encode_one(prompt, "the prompt", room=0), self._engine.geometry.page_size
        # A prompt's last token is always computed, for its logits.
        if not (count := (len(ids) - 1) // size * size):
            raise PromptError(f"a prefix to save needs more than a page's {size} tokens")
        file, identity = _path(path), self._identity()
        write_prefix(file, export_prefix(self._engine, ids[:count]), identity)
        return count

    def load_prefix(self, path: str | os.PathLike[str]) -> int:
        """Puts a saved prefix in the prefix cache. Returns how many tokens it holds."""
        if not self._engine.limits.prefix_cache:
            raise SettingError("load_prefix needs the prefix cache")
        prefix = read_prefix(_path(path), self._identity())
        import_prefix(self._engine, prefix)
        return len(prefix.tokens)

    def _identity(self) -> Identity:
        geometry = self._engine.geometry
        return {
            "model": self._fingerprint(),
            "dtype": geometry.dtype.name,
            "quantization": self._model.config.quantization,
            "kv_dtype": geometry.kv_dtype,
            "page_size": geometry.page_size,
        }

    def _run_rows(
        self, prompts: list[Int[np.ndarray, " n"]], firsts: list[int], task: Task, width: int = 1
    ) -> None:
        """Feeds each prompt whole, and hands `task` its rows from its first on, if it has any.

        `width` is how many numbers the task makes of a row.
        """
        sequences = (sequence.Sequence(p, firsts[i], len(p), i) for i, p in enumerate(prompts))
        max_rows = max(memory.STEP_OUTPUT_BYTES // (4 * width), 1)
        self._engine.run((s for s in sequences if s.next_row < s.length), task, max_rows=max_rows)

    def _generate_task(self, *, echo: bool) -> GenerateTask:
        sizes = self._model.config.vocab_size, self.max_model_len
        return GenerateTask(self._model.generation, *sizes, ngrams=self._ngrams, echo=echo)

    def _need_tokenizer(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise PromptError(f"{purpose} need a tokenizer.json, and this checkpoint has none")
        return self._tokenizer

    def _encode(self, prompts: Any, room: int = 0) -> list[Int[np.ndarray, " n"]]:
        """One prompt or many, as checked token ids that leave `room` for more."""
        each = _each_prompt(prompts)
        return [
            self._encode_one(prompt, f"prompt {i}" if len(each) > 1 else "the prompt", room)
            for i, prompt in enumerate(each)
        ]

    def _encode_one(self, prompt: Any, label: str, room: int) -> Int[np.ndarray, " n"]:
        if isinstance(prompt, str):
            prompt = self._need_tokenizer("text prompts").encode(prompt) if prompt else []
        ids = token_ids(prompt, self._model.config.vocab_size, label)
        if len(ids) + room > self.max_model_len:
            raise PromptError(
                f"{label} is too long: it has {len(ids)} tokens, and max_model_len "
                f"{self.max_model_len} allows {self.max_model_len - room}"
            )
        return ids


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer | None:
    needs_bos = checkpoint.config.family == "gemma4"
    return load_tokenizer(checkpoint.folder, checkpoint.generation.bos_id, needs_bos=needs_bos)


def _each_prompt(prompts: Any) -> list[Any]:
    """Tells one prompt from many, without a Python call for each token."""
    if isinstance(prompts, jax.Array):
        prompts = np.asarray(prompts)
    if isinstance(prompts, str | bytes | Mapping) or not np.iterable(prompts):
        return [prompts]
    if isinstance(prompts, np.ndarray) and prompts.ndim == 1 and prompts.dtype.kind in "iu":
        return [prompts] if prompts.size else []
    each = list(prompts)
    # If items between these two are no tokens, this one prompt is refused.
    return [each] if each and not (np.iterable(each[0]) or np.iterable(each[-1])) else each


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or Path(path).is_dir():
        raise SettingError(f"a prefix needs the path of a file, not {path!r}")
    return Path(path)


def _size(name: str, value: int | None) -> int | None:
    return None if value is None else integer(name, value)


def _starts(start: Any, prompts: list[Int[np.ndarray, " n"]], least: int) -> list[int]:
    each = start if np.iterable(start) else [start] * len(prompts)
    starts = [integer("start", first, least) for first in each]
    if len(starts) != len(prompts):
        raise SettingError(f"give one start, or one for each of the {len(prompts)} prompts")
    for first, prompt in zip(starts, prompts, strict=True):
        if first > len(prompt):
            raise SettingError(f"start is {first}, but its prompt has {len(prompt)} tokens")
    return starts
