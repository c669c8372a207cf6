"""Generation as a task of the engine: a request goes in, and tokens come out one by one."""

import math
import os
import secrets
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int32

from gemma4_yoco.engine import step_fns
from gemma4_yoco.engine.batching import Output, Step, padded
from gemma4_yoco.engine.core import Rest
from gemma4_yoco.engine.inputs import Prompt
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

_FEW_MASKS = 4
_MASKS_PER_THREAD = 2
_MASK_THREADS = min(os.cpu_count() or 1, 8)
_mask_pool = ThreadPoolExecutor(_MASK_THREADS, thread_name_prefix="masks")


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
        """`prompt_logprobs` compiles their programs ahead too, rather than on first use."""
        self.kind: Hashable = "generate", prompt_logprobs
        self._limits, self._defaults = runner.limits, runner.model.generation
        self._words = -(-runner.model.config.vocab_size // 32)
        self._drafts_ngrams = runner.limits.draft_tokens > 0 and runner.assistant is None
        self._expects_prompt_logprobs = prompt_logprobs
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
        if step.rows:
            slots = runner.slots_of(step, len(step.rows.counts))
            for count in (1, len(slots)):
                masking, name, size = _masking(count, len(slots))
                programs.append(masking)
                values[name] = self._masks([], len(slots), size)
            programs.append(step_fns.sample_tokens)
            values |= self._sampler_inputs(slots)
            if self._expects_prompt_logprobs and step.shape.has_prompts:
                programs.append(step_fns.prompt_logprobs)
                values |= _targets(step, [])
        return Pipeline(programs, values)

    def launch(self, runner: ModelRunner, step: Step) -> Rest:
        for sequence in step.admitted:
            self._admit(runner, sequence)
        values = runner.run(runner.token_programs(step.shape), self._step_inputs(runner, step))
        return lambda: self._sample(runner, step, values) if step.rows else None

    def by_step(self, step: Step, arrays: dict[str, Sampled]) -> list[_Results]:
        """Gives every array the axes `[steps, outputs, tokens]`, and then splits it by step."""
        sampled = arrays.get("sampled")
        if (steps := arrays.get("by_step")) is None:
            steps = jax.tree.map(lambda x: x[None, :, None], sampled)
        elif steps.accepted is None:
            steps = jax.tree.map(lambda x: x[:, :, None], steps)
        if sampled is not None and "by_step" in arrays:
            steps = _with_masked_rows(steps, sampled, step)
        accepted = (
            np.zeros(steps.tokens.shape[:2], int) if steps.accepted is None else steps.accepted
        )
        return [
            _Results(
                steps.tokens[i].tolist(),
                steps.logprobs[i].tolist(),
                accepted[i].tolist(),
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
        programs, slots = [], runner.slots_of(step, len(values["logits"]))
        masked = [o for o in step.outputs if o.sequence.has_grammar and o.chooses]
        if masked:
            masking, name, size = _masking(len(masked), len(slots))
            programs.append(masking)
            values[name] = self._masks(masked, len(slots), size)
        if runner.is_fused(step.shape):  # it has sampled all rows, without their masks
            slots = np.where(self._settings.has_grammar[slots], slots, np.int32(self._spare))
        if masked or (not runner.is_fused(step.shape) and self._needs_sampler(slots)):
            programs.append(step_fns.sample_tokens)
            values |= {"masked": values["logits"]} | self._sampler_inputs(slots)
        if scored := [o for o in step.outputs if o.start < o.sequence.prompt_len - 1]:
            programs.append(step_fns.prompt_logprobs)
            values |= _targets(step, scored)
        values = runner.run(programs, values)
        return {name: values[name] for name in ("by_step", "sampled", "given") if name in values}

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

    def _sampler_inputs(self, slots: Slots) -> Values:
        return {"sampler_inputs": PackedInputs.of((slots, self._settings_of(slots)))}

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

    def _masks(self, outputs: list[Output], rows: int, size: int) -> step_fns.Masks:
        """`size` bitmasks, of which the first are these outputs'."""
        allowed, index = np.empty((size, self._words), np.uint32), np.full(rows, -1, np.int32)
        live = [output for output in outputs if not output.sequence.ended]

        def compute(places: range) -> None:
            for place in places:
                job = live[place].sequence.owner
                try:
                    allowed[place] = job.request.constraint.mask().view(np.uint32)
                    index[live[place].number] = place
                except Exception as error:
                    job.error = error

        # A grammar's mask is computed without the interpreter lock. This thread takes a share too.
        threads = min(-(-len(live) // _MASKS_PER_THREAD), _MASK_THREADS) or 1
        ours, *shares = (range(first, len(live), threads) for first in range(threads))
        others = [_mask_pool.submit(compute, share) for share in shares]
        compute(ours)
        wait(others)
        return PackedInputs.of((allowed, index))  # type: ignore[arg-type]


def _masking(count: int, rows: int) -> tuple[Program, str, int]:
    """The program that masks so many of the rows, its input, and the bitmasks that it takes."""
    if count <= _FEW_MASKS < rows:
        return step_fns.mask_few_logits, "few_masks", _FEW_MASKS
    return step_fns.mask_logits, "masks", rows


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
        drawn[0, rows, 0] = masked[rows]
        return drawn

    merged = jax.tree.map(replaced, steps._replace(accepted=None), resampled)
    return merged._replace(accepted=steps.accepted)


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
