"""The device's side of a step. Nothing here waits for a result.

For prompts, the self-decoder is compiled by token count and the cross-decoder by row count, apart.
So their sizes add up rather than multiply. A decode step is one program.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gemma4_yoco import sharding
from gemma4_yoco import step as pure
from gemma4_yoco.engine import history
from gemma4_yoco.engine.history import Burst, Choice, History, Logits
from gemma4_yoco.engine.memory import Limits
from gemma4_yoco.engine.parcel import Parcel
from gemma4_yoco.engine.programs import Programs
from gemma4_yoco.engine.shelf import Shelf
from gemma4_yoco.engine.steps import Step, padded
from gemma4_yoco.model import Model
from gemma4_yoco.models.decoder import Hidden
from gemma4_yoco.sampling import Sampling
from gemma4_yoco.sampling_params import SamplingParams
from gemma4_yoco.speculation import Past
from gemma4_yoco.steering import Steering
from kv_layout import Cache, Geometry
from kv_layout.offload import Transfer, make_transfers
from pallas_kernels import Backend


class Outputs(NamedTuple):
    """A step's rows."""

    states: pure.States
    lengths: Int[Array, " wanted"]  # of each output's sequence, exactly

    @property
    def hidden(self) -> Hidden:
        return pure.last(self.states)


class Greedy(NamedTuple):
    """Each output's likeliest next token, which the history has recorded in its slot."""

    logits: Logits
    choice: Choice
    slots: Int[np.ndarray, " wanted"]


class Runner:
    cache: Cache
    _history: History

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
        self.programs = Programs(
            model.mesh, None if model.mesh else Shelf.beside_jax_cache(configs)
        )
        self.rehearsing = False
        self._assistant, self._geometry, self._limits = assistant, geometry, limits
        self._vocabulary = model.decoder.vocabulary
        self._allocate()

    @property
    def lost(self) -> bool:
        """An interrupt can fall between donating the cache and keeping the new one."""
        return any(leaf.is_deleted() for leaf in jax.tree.leaves((self.cache, self._history)))

    def recover(self) -> None:
        del self.cache  # there is no room for two
        self._allocate()

    def understudy(self) -> "Runner":
        """A copy to rehearse on, which asks for every program that any setting would."""
        runner = copy.copy(self)
        runner.rehearsing = True
        return runner

    def transfer(self, transfers: list[Transfer]) -> None:
        if transfers:
            self.cache = make_transfers(self.cache, transfers)

    def remember(self, slot: int, tokens: Int[np.ndarray, " n"]) -> None:
        """Puts a prompt in the history, for penalties and n-grams."""
        row = padded(tokens, self._history.tokens.shape[1])
        self._history = self.programs(
            history.remember, self._history, np.int32(slot), row, donate=("history",)
        )

    def forward(self, step: Step, capture: tuple[int, ...] = ()) -> Outputs | None:
        """A step with prompts: its rows' final hidden states, and those of layers in `capture`."""
        run = self.programs
        static: dict[str, Any] = {"backend": self.backend, "capture": capture}
        batch = run(history.feed, self._history, Parcel.of((step.batch, step.slots)))
        states, self.cache = run(
            pure.self_decoder, self.model, self.cache, batch, donate=("cache",), **static
        )
        if not self.fast_prefill:
            states = run(pure.cross_decoder, self.model, states, self.cache, batch, **static)
        if step.rows is None:
            return None
        states, batch = run(pure.gather, states, batch, step.rows)
        if self.fast_prefill:
            states = run(pure.cross_decoder, self.model, states, self.cache, batch, **static)
        return Outputs(states, batch.context_lens)

    def likeliest(self, step: Step, outputs: Outputs) -> Greedy:
        """The token after each output's last row. It stays on the device for the next step."""
        run, hidden, size = self.programs, outputs.hidden, outputs.lengths.shape[0]
        if not step.shape.single:
            lasts = padded([output.place.stop - 1 for output in step.outputs], size)
            hidden = run(history.picked, hidden, lasts)
        spare = self._limits.max_num_seqs
        slots = padded([o.slot if o.chooses else spare for o in step.outputs], size, spare)
        logits, choice, self._history = run(
            history.likeliest,
            *(self._vocabulary, self._history, hidden, slots, outputs.lengths),
            donate=("history",),
        )
        return Greedy(logits, choice, slots)

    def decode(self, step: Step, params: Sequence[SamplingParams]) -> tuple[Greedy, Choice | None]:
        """A step with no prompts, or a burst of them, which also gives its choices by step."""
        burst, longest = None, self._limits.burst
        if longest > 1:
            steps: Any = np.int32(step.burst)
            burst = Burst(steps, Sampling.of(params if steps > 1 else (), len(step.slots)))
        logits, choice, choices, self._history, self.cache = self.programs(
            history.decoded,
            *(self.model, self.cache, self._history, Parcel.of((step.batch, step.slots, burst))),
            donate=("cache", "history"),
            longest=longest,
            backend=self.backend,
        )
        return Greedy(logits, choice, step.slots), choices

    def choose(
        self, greedy: Greedy, params: Sequence[SamplingParams], steering: Steering | None
    ) -> Choice:
        """The likeliest tokens, unless these settings call for others."""
        run, (logits, choice, slots) = self.programs, greedy
        if self.rehearsing or steering or any(p.temperature for p in params):
            steered = steering and run(history.steered, self._history, logits, steering, slots)
            choice, self._history = run(
                history.redrawn,
                *(self._history, logits, logits if steered is None else steered),
                Parcel.of((Sampling.of(params, len(slots)), slots)),
                donate=("history",),
            )
        return self._with_alternatives(choice, logits, params)

    def speculate(self, step: Step, params: Sequence[SamplingParams]) -> Choice:
        for drawn in (True, False) if self.rehearsing else (any(p.temperature for p in params),):
            sampling = Sampling.of(params, len(step.slots)) if drawn else None
            logits, choice, self._history, self.cache = self.programs(
                history.speculated,
                *(self.model, self._assistant, self.cache, self._history),
                Parcel.of((step.batch, step.slots, sampling)),
                donate=("cache", "history"),
                k=self._limits.draft_tokens,
                backend=self.backend,
            )
        return self._with_alternatives(choice, logits, params)

    def describe(self, hidden: Hidden, targets: Int[np.ndarray, " rows"]) -> Choice:
        return self.programs(history.described, self._vocabulary, hidden, targets)

    def score(self, hidden: Hidden, targets: Int[np.ndarray, " rows"]) -> Float[Array, " rows"]:
        return self.programs(pure.score, self._vocabulary, hidden, targets)

    def predict(
        self, hidden: Hidden, candidates: Int[np.ndarray, " candidates"] | None
    ) -> Float[Array, "rows candidates"]:
        return self.programs(pure.predict, self._vocabulary, hidden, candidates)

    def _with_alternatives(
        self, choice: Choice, logits: Array, params: Sequence[SamplingParams]
    ) -> Choice:
        if self.rehearsing or any(p.logprobs for p in params):
            return choice._replace(top=self.programs(history.alternatives, logits))
        return choice

    def _allocate(self) -> None:
        slots, model = self._limits.max_num_seqs + 1, self.model
        self.cache = sharding.create(
            model.mesh, lambda: Cache.zeros(self._geometry, self._limits.pages)
        )
        hidden = (slots, model.config.hidden_size)
        self._history = Past(
            jnp.zeros((slots, self._limits.max_model_len), jnp.int32),
            jnp.zeros(slots, jnp.int32),
            jnp.zeros(hidden, model.dtype) if self._assistant else None,
        )
