"""The device's side of a step. Nothing here waits for a result.

For prompts, the self-decoder is compiled by token count and the cross-decoder by row count, apart.
So their sizes add up rather than multiply. A launch costs the host up to 1 ms, so the self-decoder
also gathers each output's last row, and the cross-decoder of those rows also runs the head.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gemma4_yoco.engine import step_fns
from gemma4_yoco.engine.batching import Step, padded
from gemma4_yoco.engine.memory import Limits
from gemma4_yoco.engine.programs import Programs
from gemma4_yoco.engine.step_fns import LastRows, Logits, MultiStep, Sampled
from gemma4_yoco.models import forward
from gemma4_yoco.models.decoder import Hidden
from gemma4_yoco.models.model import Model
from gemma4_yoco.runtime import sharding
from gemma4_yoco.runtime.buckets import bucket
from gemma4_yoco.runtime.executable_cache import ExecutableCache
from gemma4_yoco.runtime.packed_inputs import PackedInputs
from gemma4_yoco.sampling.logits_processors import LogitsProcessors
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.sampling.sampler import Sampling
from gemma4_yoco.speculative.verify import TokenState
from kv_layout import Batch, Cache, Geometry, Rows
from kv_layout.offload import Transfer, make_transfers
from pallas_kernels import Backend


class Greedy(NamedTuple):
    """Each output's likeliest next token, which the history has recorded in its slot."""

    logits: Logits
    sampled: Sampled
    slots: Int[np.ndarray, " wanted"]


class ModelRunner:
    cache: Cache
    _token_state: TokenState

    def __init__(
        self,
        model: Model,
        assistant: Model | None,
        geometry: Geometry,
        limits: Limits,
        backend: Backend,
        fast_prefill: bool,
    ) -> None:
        self.model, self.backend, self.fast_prefill = model, backend, fast_prefill
        configs = repr((model.config, assistant and assistant.config))
        self._place = model.mesh or model.weights[0].sharding
        self.programs = Programs(
            self._place, ExecutableCache.beside_jax_cache(self._place, configs)
        )
        self.rehearsing = False
        self._assistant, self._geometry, self._limits = self._placed(assistant), geometry, limits
        self._vocabulary = model.decoder.vocabulary
        self._allocate()

    @property
    def lost(self) -> bool:
        """An interrupt can fall between donating the cache and keeping the new one."""
        return any(leaf.is_deleted() for leaf in jax.tree.leaves((self.cache, self._token_state)))

    def recover(self) -> None:
        del self.cache  # there is no room for two
        self._allocate()

    def understudy(self) -> "ModelRunner":
        """A copy to rehearse on, which asks for every program that any setting would."""
        runner = copy.copy(self)
        runner.rehearsing = True
        return runner

    def transfer(self, transfers: list[Transfer]) -> None:
        if transfers:
            self.cache = make_transfers(self.cache, transfers)

    def remember(self, slot: int, tokens: Int[np.ndarray, " n"]) -> None:
        """Puts a prompt in the history, for penalties and n-grams."""
        row = padded(tokens, self._token_state.tokens.shape[1])
        self._token_state = self.programs(
            step_fns.remember, self._token_state, np.int32(slot), row, donate=("token_state",)
        )

    def hidden_states(self, step: Step, capture: tuple[int, ...] = ()) -> forward.States | None:
        """A step with prompts: its rows' final hidden states, and those of layers in `capture`."""
        states, batch, _ = self._self_decoder(step, capture)
        rows = self._cross_decoder(step, states, batch, capture)
        return rows[0] if rows else None

    def likeliest(self, step: Step) -> tuple[Greedy, Hidden] | None:
        """A step with prompts: the token after each output's last row, and every row's state."""
        states, batch, last_rows = self._self_decoder(step)
        if step.rows and step.shape.single and self.fast_prefill:
            return self._finish(step, last_rows)
        if (rows := self._cross_decoder(step, states, batch)) is None:
            return None
        hidden, batch = forward.last(rows[0]), rows[1]
        logits, sampled, self._token_state = self.programs(
            step_fns.likeliest,
            *(self._vocabulary, self._token_state, hidden, batch, last_rows),
            donate=("token_state",),
        )
        return Greedy(logits, sampled, self._slots(step, batch.num_seqs)), hidden

    def decode(self, step: Step, params: Sequence[SamplingParams]) -> tuple[Greedy, Sampled | None]:
        """A step with no prompts, or a burst of them, which also gives its choices by step."""
        if not self._limits.fused_decode:
            _, _, last_rows = self._self_decoder(step)
            return self._finish(step, last_rows)[0], None
        multi_step, longest = None, self._limits.decode_steps
        if longest > 1:
            steps: Any = np.int32(step.num_steps)
            multi_step = MultiStep(steps, Sampling.of(params if steps > 1 else (), len(step.slots)))
        logits, sampled, by_step, self._token_state, self.cache = self.programs(
            step_fns.decode_step,
            *(
                self.model,
                self.cache,
                self._token_state,
                PackedInputs.of((step.batch, step.slots, multi_step)),
            ),
            donate=("cache", "token_state"),
            longest=longest,
            backend=self.backend,
        )
        return Greedy(logits, sampled, step.slots), by_step

    def choose(
        self, greedy: Greedy, params: Sequence[SamplingParams], processors: LogitsProcessors | None
    ) -> Sampled:
        """The likeliest tokens, unless these settings call for others."""
        run, (logits, sampled, slots) = self.programs, greedy
        if self.rehearsing or processors or any(p.temperature for p in params):
            steered = processors and run(
                step_fns.steered, self._token_state, logits, processors, slots
            )
            sampled, self._token_state = run(
                step_fns.sample_tokens,
                *(self._token_state, logits, logits if steered is None else steered),
                PackedInputs.of((Sampling.of(params, len(slots)), slots)),
                donate=("token_state",),
            )
        return self._with_alternatives(sampled, logits, params)

    def speculate(self, step: Step, params: Sequence[SamplingParams]) -> Sampled:
        """A step with drafts, or a burst of them, whose choices are by step."""
        steps: Any = np.int32(step.num_steps)
        multi_step = MultiStep(steps, Sampling.of(params, len(step.slots)))
        logits, sampled, by_step, self._token_state, self.cache = self.programs(
            step_fns.spec_decode_step,
            *(self.model, self._assistant, self.cache, self._token_state),
            PackedInputs.of((step.batch, step.slots, multi_step)),
            donate=("cache", "token_state"),
            k=self._limits.draft_tokens,
            longest=self._limits.decode_steps,
            backend=self.backend,
        )
        return by_step if step.num_steps > 1 else self._with_alternatives(sampled, logits, params)

    def describe(self, hidden: Hidden, targets: Int[np.ndarray, " rows"]) -> Sampled:
        return self.programs(step_fns.prompt_logprobs, self._vocabulary, hidden, targets)

    def score(self, hidden: Hidden, targets: Int[np.ndarray, " rows"]) -> Float[Array, " rows"]:
        return self.programs(forward.score, self._vocabulary, hidden, targets)

    def predict(
        self, hidden: Hidden, candidates: Int[np.ndarray, " candidates"] | None
    ) -> Float[Array, "rows candidates"]:
        return self.programs(forward.predict, self._vocabulary, hidden, candidates)

    def _self_decoder(
        self, step: Step, capture: tuple[int, ...] = ()
    ) -> tuple[forward.States, Batch, LastRows]:
        most = bucket(self._limits.max_num_seqs)  # fixed, so that it adds no shapes
        sequences = padded(step.rows.sequences if step.rows else (), most)
        rows = Rows(sequences, padded([1] * len(step.outputs), most), most, 1)
        states, batch, last_rows, self.cache = self.programs(
            step_fns.self_decoder,
            *(self.model, self.cache, self._token_state),
            PackedInputs.of((step.batch, step.slots, rows, self._slots(step, most))),
            donate=("cache",),
            backend=self.backend,
            capture=capture,
        )
        return states, batch, last_rows

    def _cross_decoder(
        self, step: Step, states: forward.States, batch: Batch, capture: tuple[int, ...] = ()
    ) -> tuple[forward.States, Batch] | None:
        """The step's rows, if it has any, and the batch that has them as its queries."""
        run = self.programs
        static: dict[str, Any] = {"backend": self.backend, "capture": capture}
        if not self.fast_prefill:
            states = run(forward.cross_decoder, self.model, states, self.cache, batch, **static)
        if step.rows is None:
            return None
        states, batch = run(forward.gather, states, batch, step.rows)
        if self.fast_prefill:
            states = run(forward.cross_decoder, self.model, states, self.cache, batch, **static)
        return states, batch

    def _finish(self, step: Step, last_rows: LastRows) -> tuple[Greedy, Hidden]:
        """The rest of a step that has one row for each output."""
        hidden, logits, sampled, self._token_state = self.programs(
            step_fns.finished,
            *(self.model, self.cache, self._token_state, last_rows),
            donate=("token_state",),
            rows=step.shape.rows,
            backend=self.backend,
        )
        return Greedy(logits, sampled, self._slots(step, step.shape.rows)), hidden

    def _slots(self, step: Step, size: int) -> Int[np.ndarray, " size"]:
        """Where each output's next token is recorded."""
        spare = self._limits.max_num_seqs
        return padded([o.slot if o.chooses else spare for o in step.outputs], size, spare)

    def _with_alternatives(
        self, sampled: Sampled, logits: Array, params: Sequence[SamplingParams]
    ) -> Sampled:
        if self.rehearsing or any(p.logprobs for p in params):
            return sampled._replace(top=self.programs(step_fns.alternatives, logits))
        return sampled

    def _allocate(self) -> None:
        slots, model = self._limits.max_num_seqs + 1, self.model
        self.cache = sharding.create(
            model.mesh, lambda: Cache.zeros(self._geometry, self._limits.pages)
        )
        hidden = (slots, model.config.hidden_size)
        self._token_state = TokenState(
            jnp.zeros((slots, self._limits.max_model_len), jnp.int32),
            jnp.zeros(slots, jnp.int32),
            jnp.zeros(hidden, model.dtype) if self._assistant else None,
        )
        self.cache, self._token_state = self._placed((self.cache, self._token_state))

    def _placed[T](self, arrays: T) -> T:
        """Committed to the weights' device, as a launch needs. Those there are not copied."""
        return arrays if self.model.mesh else jax.device_put(arrays, self._place)
