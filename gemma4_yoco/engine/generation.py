"""Generation as a task of the engine: a request goes in, and tokens come out one by one."""

import math
import secrets
from collections.abc import Hashable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int32

from gemma4_yoco.engine import step_fns
from gemma4_yoco.engine.batching import Kind, Output, Step, padded
from gemma4_yoco.engine.core import Rest
from gemma4_yoco.engine.inputs import Prompt
from gemma4_yoco.engine.masks import Masks, Wanted
from gemma4_yoco.engine.model_runner import ModelRunner
from gemma4_yoco.engine.programs import Pipeline, Program, Values
from gemma4_yoco.engine.requests import Request, Token
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.engine.step_fns import RowSettings, Sampled
from gemma4_yoco.errors import NonFiniteError
from gemma4_yoco.runtime.packed_inputs import PackedInputs
from gemma4_yoco.sampling.logits_processors import LogitsProcessors
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.sampling.sampler import Sampling
from gemma4_yoco.sampling.validation import stop_ids

type Slots = Int32[np.ndarray, " rows"]

_FEW_GRAMMARS = 4


@dataclass
class _Job:
    """The owner of a request's sequence."""

    request: Request
    params: SamplingParams  # with nothing left unset
    stop_ids: tuple[int, ...]
    error: Exception | None = None  # of its grammar, to raise when its output arrives


class _Results(NamedTuple):
    """One step's sampled tokens and log-probabilities, on the host."""

    tokens: list[list[int]]  # by output: one, or with drafts k + 1
    logprobs: list[list[float]]
    accepted: list[int]
    top: Any  # arrays of log-probabilities and ids, which few requests read
    given: Sampled | None  # by row: the prompts' own tokens


class GenerateTask:
    def __init__(self, runner: ModelRunner, *, prompt_logprobs: bool = False) -> None:
        """`prompt_logprobs` compiles their programs and grammars' ahead, not on first use."""
        self.kind: Hashable = "generate", prompt_logprobs
        self._limits, self._defaults = runner.limits, runner.model.generation
        self._words = -(-runner.model.config.vocab_size // 32)
        self._drafts_ngrams = runner.limits.draft_tokens > 0 and runner.assistant is None
        self._expects_all = prompt_logprobs
        self._spare = runner.limits.max_num_seqs  # the slot of padding, which stays greedy
        flags: Any = np.zeros((3, self._spare + 1), np.int32)
        sampling = Sampling.of((), self._spare + 1, self._defaults.suppress_ids)
        self._settings = RowSettings(sampling, *flags)  # by slot

    def sequence(self, request: Request, prompt: Prompt, params: SamplingParams) -> Sequence:
        """`prompt` and `params` are the request's own, checked and resolved."""
        if params.seed is None:  # drawn once, so that pre-emption changes no token
            params = replace(params, seed=secrets.randbits(64))
        first_row = len(prompt) - 1 if params.prompt_logprobs is None else 0
        # Its last token is sampled, but never computed.
        length = min(len(prompt) + params.max_tokens, self._limits.max_model_len) - 1
        job = _Job(request, params, stop_ids(params, self._defaults))
        sequence = Sequence(prompt.token_ids, first_row, length, job)
        sequence.cache_salt, sequence.lora = prompt.cache_salt, prompt.lora
        sequence.media = prompt.media
        sequence.client, sequence.has_grammar = request.client, request.constraint is not None
        return sequence

    def pipeline(self, runner: ModelRunner, step: Step) -> Pipeline:
        programs = [step_fns.fill_slot, *runner.token_programs(step.shape)]
        values = self._slot_inputs(None) | self._step_inputs(runner, step)
        if not step.rows or (runner.is_fused(step.shape) and not self._expects_all):
            return Pipeline(programs, values)
        if step.shape.kind is Kind.DRAFT:
            programs.append(step_fns.draft_tokens)
        slots = runner.slots_of(step, len(step.rows.counts))
        masking, inputs, _ = self._masking(step, 0)
        programs += masking
        values |= inputs
        sampler, inputs = self._sampler(step, slots, np.zeros_like(slots))
        programs.append(sampler)
        values |= inputs
        if self._expects_all and step.shape.has_prompts:
            programs.append(step_fns.prompt_logprobs)
            values |= _targets(step, [])
        return Pipeline(programs, values)

    def launch(self, runner: ModelRunner, step: Step) -> Rest:
        for sequence in step.admitted:
            self._admit(runner, sequence)
        values = self._step_inputs(runner, step)
        if step.shape.kind is Kind.DRAFT and self._settings.has_grammar[step.slots].any():
            values = runner.run([step_fns.draft_tokens], values)
            values["drafts"].copy_to_host_async()
        values = runner.run(runner.token_programs(step.shape), values)
        if step.rows:
            return lambda: self._sample(runner, step, values)
        # With nothing to wait for, all of a long prompt would be queued ahead of any new request.
        return lambda: values["last_rows"].slots

    def by_step(self, step: Step, arrays: dict[str, Sampled]) -> list[_Results]:
        """Gives every array the axes `[steps, outputs, tokens]`, and then splits it by step."""
        steps, drafted = arrays.get("by_step"), step.shape.kind is Kind.DRAFT
        if (sampled := arrays.get("sampled")) is not None:
            own = jax.tree.map(itemgetter(None), sampled)
            steps = own if steps is None else _with_masked_rows(steps, own, step)
        assert steps is not None
        if not drafted:
            steps = jax.tree.map(itemgetter(np.s_[:, :, None]), steps)
        return [
            _Results(
                steps.tokens[i].tolist(),
                steps.logprobs[i].tolist(),
                [0] * len(step.outputs) if steps.accepted is None else steps.accepted[i].tolist(),
                steps.top and tuple(x[i] for x in steps.top),
                arrays.get("given"),
            )
            for i in range(step.num_steps)
        ]

    def receive(self, output: Output, values: _Results) -> bool:
        job: _Job = output.sequence.owner
        try:
            if job.error:
                raise job.error
            if values.given is not None:
                _deliver_prompt(output, job, values.given)
            return output.chooses and _deliver(output, job, values)
        except Exception as error:
            if job.request.on_error is None:
                raise
            job.request.on_error(error)
            return True

    def _admit(self, runner: ModelRunner, sequence: Sequence) -> None:
        params: SamplingParams = sequence.owner.params
        flags: Any = np.array(
            [[params.has_processors], [sequence.has_grammar], [bool(params.logprobs)]]
        )
        own = RowSettings(Sampling.of([params], 1), *flags)
        for column, row in zip(*map(jax.tree.leaves, (self._settings, own)), strict=True):
            column[sequence.slot] = row[0]
        if params.has_processors or self._drafts_ngrams:
            runner.run([step_fns.fill_slot], self._slot_inputs(sequence))

    def _sample(self, runner: ModelRunner, step: Step, values: Values) -> dict[str, Sampled]:
        """Launches what follows the logits, as far as this step's requests need it."""
        assert step.rows
        programs, slots = list[Program](), runner.slots_of(step, len(step.rows.counts))
        wants_top, is_fused = self._settings.wants_top[slots].any(), runner.is_fused(step.shape)
        masked = [o for o in step.outputs if o.sequence.has_grammar and o.chooses]
        if masked or (not is_fused and self._needs_sampler(slots)):
            programs, inputs, masks = self._masking(step, len(masked))
            self._fill(masks, step, masked, values.get("drafts"))
            most = (masks.index.reshape(len(slots), -1)[:, 1:] >= 0).sum(axis=1, dtype=np.int32)
            if is_fused:  # it has sampled all rows, without their masks
                slots = np.where(self._settings.has_grammar[slots], slots, np.int32(self._spare))
            sampler, settings = self._sampler(step, slots, most)
            programs.append(sampler)
            values |= inputs | settings
        if scored := [o for o in step.outputs if o.start < o.sequence.prompt_len - 1]:
            programs.append(step_fns.prompt_logprobs)
            values |= _targets(step, scored)
        values = runner.run(programs, values)

        # Each array is a copy of its own to the host, so only those that will be read go.
        names = ("sampled",) if len(masked) == len(step.outputs) else ("by_step", "sampled")
        results = {name: values[name] for name in names if name in values}
        results = {n: own if wants_top else own._replace(top=None) for n, own in results.items()}
        return results | ({"given": values["given"]} if scored else {})

    def _needs_sampler(self, slots: Slots) -> bool:
        """Whether any request needs more than the greedy token that the head has found."""
        sampling, has_processors, _, wants_top = self._settings
        columns = sampling.temperature, has_processors, wants_top
        return bool(sampling.suppressed) or any(column[slots].any() for column in columns)

    def _step_inputs(self, runner: ModelRunner, step: Step) -> Values:
        if not runner.is_fused(step.shape):
            return runner.inputs(step)
        settings = self._settings_of(step.slots)
        inputs = step.batch, step.tables, step.slots, settings, np.int32(step.num_steps)
        return {"decode_inputs": PackedInputs.of(inputs)}

    def _sampler(self, step: Step, slots: Slots, most: Slots) -> tuple[Program, Values]:
        """The program that draws for these slots, and its input. It accepts `most` drafts."""
        inputs = slots, self._settings_of(slots)
        if step.shape.kind is Kind.DRAFT:
            return step_fns.verify_masked, {"verify_inputs": PackedInputs.of((*inputs, most))}
        return step_fns.sample_tokens, {"sampler_inputs": PackedInputs.of(inputs)}

    def _settings_of(self, slots: Slots) -> RowSettings:
        return jax.tree.map(itemgetter(slots), self._settings)

    def _slot_inputs(self, sequence: Sequence | None) -> Values:
        """The inputs of `fill_slot`. With no sequence they are placeholders, to precompile."""
        slot, tokens = self._spare, np.zeros(0, np.int32)
        processors = LogitsProcessors.of(SamplingParams(), 0, ())
        if sequence is not None:
            slot, tokens, job = sequence.slot, sequence.tokens, sequence.owner
            processors = LogitsProcessors.of(job.params, sequence.prompt_len, job.stop_ids)
        inputs = np.int32(slot), padded(tokens, self._limits.max_model_len), processors
        return {"slot_inputs": PackedInputs.of(inputs)}

    def _width(self, step: Step) -> int:
        """The rows of logits that each output has."""
        return 1 + self._limits.draft_tokens if step.shape.kind is Kind.DRAFT else 1

    def _masking(self, step: Step, count: int) -> tuple[list[Program], Values, Masks]:
        """What gives the sampler the masks of so many outputs: programs, inputs and blank masks."""
        assert step.rows
        width = self._width(step)
        few, rows = _FEW_GRAMMARS * width, len(step.rows.counts) * width
        masks = Masks(few if count * width <= few < rows else rows, self._words, rows)
        if len(masks.allowed) == rows:
            return [], {"masks": masks.packed}, masks
        inputs = {"few_masks": masks.packed, "masks_size": masks.full_length}
        return [step_fns.widen_masks], inputs, masks

    def _fill(self, masks: Masks, step: Step, outputs: list[Output], drafts: Any) -> None:
        """Computes these outputs' masks. It waits for the step's `drafts`, if it has any."""
        guesses = [[]] * len(step.outputs) if drafts is None else np.asarray(drafts).tolist()
        width, wanted = self._width(step), []
        for sequence, _, number, *_ in outputs:
            if not sequence.ended:
                own = guesses[number][: sequence.length - sequence.num_tokens]
                wanted.append(Wanted(sequence.owner.request.constraint, number * width, own))
        for row, error in masks.fill(wanted).items():
            step.outputs[row // width].sequence.owner.error = error


def _targets(step: Step, outputs: list[Output]) -> Values:
    """The prompt's token that follows each row of these outputs."""
    targets = np.zeros(step.shape.rows, np.int32)
    for output in outputs:
        given = output.sequence.tokens[output.start + 1 : output.stop + 1]
        targets[output.place][: len(given)] = given
    return {"targets": targets}


def _with_masked_rows(steps: Sampled, resampled: Sampled, step: Step) -> Sampled:
    """Puts the tokens that grammars allowed in place of those that a fused step drew."""
    rows = [output.number for output in step.outputs if output.sequence.has_grammar]

    def replaced(drawn: np.ndarray, masked: np.ndarray) -> np.ndarray:
        drawn = drawn.copy()
        drawn[0, rows] = masked[0, rows]
        return drawn

    return jax.tree.map(replaced, steps, resampled)


def _deliver_prompt(output: Output, job: _Job, given: Sampled) -> None:
    positions = range(output.start, min(output.stop, output.sequence.prompt_len - 1))
    for row, position in enumerate(positions, output.place.start):
        if not math.isfinite(logprob := float(given.logprobs[row])):
            raise NonFiniteError.at(position)
        top = _top(given.top, row, job.params.prompt_logprobs)
        job.request.prompt_tokens.append(Token(int(given.tokens[row]), logprob, top))


def _deliver(output: Output, job: _Job, results: _Results) -> bool:
    """Hands on a step's tokens, and says whether the request has ended."""
    sequence, request, row = output.sequence, job.request, output.number
    request.cached_tokens = sequence.num_cached or 0
    for i in range(results.accepted[row] + 1):
        token_id, logprob, reason = results.tokens[row][i], results.logprobs[row][i], None
        if not math.isfinite(logprob):
            raise NonFiniteError.at(sequence.num_tokens - 1)
        sequence.append(token_id)
        if token_id in job.stop_ids:
            reason = "stop"
        elif sequence.num_tokens > sequence.length:
            reason = "length"
        if request.constraint is not None:
            request.constraint.accept(token_id)
        top = _top(results.top, (row, i), job.params.logprobs)
        if request.on_token(Token(token_id, logprob, top, reason)) is True or reason:  # type: ignore[arg-type]
            return True
    return False


def _top(top: Any, place: Any, count: int | None) -> dict[int, float]:
    if not count:
        return {}
    logprobs, ids = (x[place][:count].tolist() for x in top)
    return dict(zip(ids, logprobs, strict=True))
