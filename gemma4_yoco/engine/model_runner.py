"""The device's side of a step: its arrays, and which programs run. Nothing waits for a result.

For prompts, the self-decoder is compiled by token count and the cross-decoder by row count, apart.
So their sizes add up rather than multiply. A launch costs the host up to 1 ms, so the self-decoder
also gathers each output's last row, and the cross-decoder of those rows also runs the head.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int32

from gemma4_yoco.engine import step_fns
from gemma4_yoco.engine.batching import Kind, Step, StepShape, padded
from gemma4_yoco.engine.encoder import Encoder
from gemma4_yoco.engine.memory import Limits
from gemma4_yoco.engine.page_tables import BULK, NewPages, PageTables, padded_entries
from gemma4_yoco.engine.programs import Executables, Pipeline, Program, Values
from gemma4_yoco.media.config import TowerConfig
from gemma4_yoco.models.adapters import Stacks, with_adapters
from gemma4_yoco.models.model import Model
from gemma4_yoco.models.towers.tower import Tower
from gemma4_yoco.runtime import sharding
from gemma4_yoco.runtime.buckets import bucket
from gemma4_yoco.runtime.compilation import can_chain
from gemma4_yoco.runtime.device import allocate
from gemma4_yoco.runtime.executable_cache import ExecutableCache
from gemma4_yoco.runtime.packed_inputs import PackedInputs
from gemma4_yoco.sampling.logits_processors import LogitsProcessors
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.speculative.verify import TokenState
from kv_layout import Cache, Geometry, Rows
from kv_layout.offload import Transfer, make_transfers
from pallas_kernels import Backend


class ModelRunner:
    # Programs update these in place.
    cache: Cache
    page_tables: PageTables
    token_state: TokenState
    processors: LogitsProcessors

    encoder: Encoder  # if `add_towers` was called

    def __init__(
        self,
        model: Model,
        assistant: Model | None,
        geometry: Geometry,
        limits: Limits,
        backend: Backend,
        fast_prefill: bool,
        adapters: Stacks = (),
        kept_geometry: Geometry | None = None,
    ) -> None:
        """`kept_geometry` is what pages are lent by, and so sizes the page tables."""
        self._kept_geometry = kept_geometry or geometry
        self.model, self.limits, self.fast_prefill = model, limits, fast_prefill
        self._geometry, self._place = geometry, model.mesh or model.weights[0].sharding
        self.assistant, self._adapters = self._placed((assistant, adapters))
        self._constants = {
            "model": with_adapters(model, self._adapters),
            "assistant": self.assistant,
            "vocabulary": model.decoder.vocabulary,
            "backend": backend,
            "num_drafts": limits.draft_tokens,
            "max_steps": limits.decode_steps,
            "pad_id": 0,
        }
        self._allocate()
        configs = repr((model.config, assistant and assistant.config, jax.tree.structure(adapters)))
        disk = ExecutableCache.beside_jax_cache(self._place, configs)
        self.executables = Executables(self._place, self._constants, disk)
        # An adapter's matmul down and its mask then run while the base's weights are being read.
        self.executables.concurrent = bool(adapters)
        self.executables.chains = backend.is_mosaic and can_chain(self._place)

    def add_towers(self, load: Callable[[TowerConfig], Tower], pad_id: int) -> None:
        """`load` is called when a prompt first needs a tower."""
        self.encoder = Encoder(load, self._placed, self.model, self.limits.max_batch_tokens)
        self._constants["pad_id"] = pad_id

    def encode(self, step: Step) -> None:
        def launch(values: Values) -> Values:
            return self.executables.run(step_fns.encode, self._constants | values)

        self.encoder.run(step.placements, launch)

    def hidden_programs(self, shape: StepShape) -> list[Program]:
        """From a step's `inputs` to the "states" of its rows, if it has any."""
        gather = [step_fns.gather] if shape.rows else []
        if not self.fast_prefill:
            return [step_fns.self_decoder, step_fns.cross_decoder, *gather]
        return [step_fns.self_decoder, *gather, *([step_fns.cross_decoder] if shape.rows else [])]

    def token_programs(self, shape: StepShape) -> list[Program]:
        """From a step's inputs to each output's "logits" and next token."""
        if self.is_fused(shape):
            return [step_fns.spec_decode_step if shape.kind is Kind.DRAFT else step_fns.decode_step]
        if shape.rows and shape.single and (self.fast_prefill or shape.kind is Kind.DECODE):
            return [step_fns.self_decoder, step_fns.cross_decoder_and_head]
        return [*self.hidden_programs(shape), *([step_fns.head] if shape.rows else [])]

    def is_fused(self, shape: StepShape) -> bool:
        """Whether the whole step is one program, which samples too."""
        return shape.kind is Kind.DRAFT or (shape.kind is Kind.DECODE and self.limits.fused_decode)

    def inputs(self, step: Step, capture: tuple[int, ...] = ()) -> Values:
        """What a step starts from, unless it is fused. `capture` names the layers to keep."""
        most = bucket(self.limits.max_num_seqs)  # fixed, so that it adds no shapes
        sequences = padded(step.rows.sequences if step.rows else (), most)
        last_rows = Rows(sequences, padded([1] * len(step.outputs), most), most, 1)
        inputs = step.batch, step.tables, step.slots, last_rows, self.slots_of(step, most)
        packed = PackedInputs.of(inputs)
        rows = {"rows": step.rows, "num_rows": step.shape.rows}
        soft_tokens = self.encoder.soft_tokens if step.shape.media else None
        return rows | {"step_inputs": packed, "soft_tokens": soft_tokens, "capture": capture}

    def slots_of(self, step: Step, size: int) -> Int32[np.ndarray, " size"]:
        """The slot in which each output's next token is recorded."""
        spare = self.limits.max_num_seqs
        return padded([o.slot if o.chooses else spare for o in step.outputs], size, spare)

    def run(self, programs: Sequence[Program], values: Values) -> Values:
        """Launches programs in turn. Returns `values` with their results added."""
        for program in programs:
            values = values | self.executables.run(program, self._resident() | values)
            for name in program.donates:
                setattr(self, name, values.pop(name))
        return values

    def precompile(self, pipelines: Iterable[Pipeline]) -> None:
        resident = self._resident()
        if self.limits.prefix_cache:
            blank = {"new_pages": padded_entries(np.zeros((0, 3), np.int32), BULK)}
            pipelines = chain(pipelines, [Pipeline([step_fns.set_pages], blank)])
        self.executables.precompile(Pipeline(p, resident | values) for p, values in pipelines)

    def update_weights(self, model: Model) -> None:
        """Takes weights of the same shapes, dtypes and places, for the same programs."""
        self.model = model
        self._constants |= {
            "model": with_adapters(model, self._adapters),
            "vocabulary": model.decoder.vocabulary,
        }

    def set_pages(self, new_pages: NewPages) -> None:
        self.run([step_fns.set_pages], {"new_pages": new_pages})

    def transfer(self, transfers: list[Transfer]) -> None:
        if transfers:
            self.cache = make_transfers(self.cache, transfers)

    @property
    def lost(self) -> bool:
        """Whether an interrupted launch has donated an array without keeping its successor."""
        arrays = jax.tree.leaves((self.cache, self.page_tables, self.token_state, self.processors))
        return any(array.is_deleted() for array in arrays)

    def recover(self) -> None:
        del self.cache  # there is no room for two
        self._allocate()

    def _resident(self) -> Values:
        state = {"cache": self.cache, "token_state": self.token_state}
        return (
            self._constants
            | state
            | {"processors": self.processors, "page_tables": self.page_tables}
        )

    def _allocate(self) -> None:
        slots, model = self.limits.max_num_seqs + 1, self.model
        zeros = partial(Cache.zeros, self._geometry, self.limits.pages)
        cache = allocate("the KV cache", lambda: sharding.create(model.mesh, zeros))
        token_state = TokenState(
            jnp.zeros((slots, self.limits.max_model_len), jnp.int32),
            jnp.zeros(slots, jnp.int32),
            jnp.zeros((slots, model.config.hidden_size), model.dtype) if self.assistant else None,
        )
        neutral = LogitsProcessors.of(SamplingParams(), 0, ())
        processors = jax.tree.map(lambda row: jnp.asarray(np.stack([row] * slots)), neutral)
        page_tables = PageTables.empty(self._kept_geometry, self.limits)
        self.cache, self.page_tables, self.token_state, self.processors = self._placed(
            (cache, page_tables, token_state, processors)
        )

    def _placed[T](self, arrays: T) -> T:
        """Committed to the weights' device, as a launch needs. Those there are not copied."""
        return arrays if self.model.mesh else jax.device_put(arrays, self._place)
