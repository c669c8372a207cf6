"""Generation as the engine does it: a request goes in, and tokens come out one by one."""

import secrets
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Int

from gemma4_yoco.engine.batching import Kind, Output, Step
from gemma4_yoco.engine.core import Rest
from gemma4_yoco.engine.model_runner import Greedy, ModelRunner
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.engine.step_fns import Sampled
from gemma4_yoco.models.decoder import Hidden
from gemma4_yoco.sampling.logits_processors import LogitsProcessors
from gemma4_yoco.sampling.params import GenerationDefaults, SamplingParams
from gemma4_yoco.sampling.validation import stop_ids


class Token(NamedTuple):
    id: int
    logprob: float  # the model's own, before penalties, masks, temperature and filters
    top: dict[int, float]  # by token id, likeliest first
    finish_reason: Literal["stop", "length"] | None = None


class Constraint(Protocol):
    def mask(self) -> Int[np.ndarray, " words"]:
        """A bit for each token that may come next, 32 to a word, the lowest first."""

    def accept(self, token: int) -> None: ...


@dataclass(eq=False)
class Request:
    """Its callbacks run on the engine's thread. One that raises ends this request alone, if it has
    an `on_error`."""

    prompt: Any  # token ids
    params: SamplingParams
    on_token: Callable[[Token], bool | None]  # True ends the request
    on_error: Callable[[BaseException], object] | None = None
    constraint: Constraint | None = None
    prompt_logprobs: bool = False

    # Set by the first token.
    cached_tokens: int = field(default=0, init=False)
    prompt_tokens: list[Token] = field(default_factory=list, init=False)  # from the second on


@dataclass
class _Ticket:
    request: Request
    params: SamplingParams  # with nothing left unset
    stop_ids: tuple[int, ...]
    error: Exception | None = None


class _Values(NamedTuple):
    chosen: Sampled  # by output
    given: Sampled | None = None  # by row: the prompts' own tokens


class GenerateTask:
    def __init__(
        self,
        defaults: GenerationDefaults,
        vocab_size: int,
        max_len: int,
        *,
        ngrams: bool,
        echo: bool,
    ) -> None:
        """`echo` allows requests for their prompts' log-probabilities."""
        self.kind: Hashable = ("generate", echo)
        self._defaults, self._words, self._max_len = defaults, -(-vocab_size // 32), max_len
        self._ngrams, self._echo = ngrams, echo

    def sequence(
        self, request: Request, prompt: Int[np.ndarray, " n"], params: SamplingParams
    ) -> Sequence:
        """`prompt` and `params` are the request's own, checked and resolved."""
        if params.seed is None:  # drawn once, not in each step
            params = replace(params, seed=secrets.randbits(64))
        first_row = 0 if request.prompt_logprobs else len(prompt) - 1
        length = min(len(prompt) + params.max_tokens, self._max_len) - 1  # the last is never fed
        ticket = _Ticket(request, params, stop_ids(params, self._defaults))
        sequence = Sequence(prompt, first_row, length, ticket)
        sequence.has_processors = params.penalised or request.constraint is not None
        sequence.single_step = sequence.has_processors or bool(params.logprobs)
        return sequence

    def launch(self, runner: ModelRunner, step: Step) -> Rest | None:
        if runner.rehearsing:
            runner.remember(0, np.zeros(0, np.int32))
        for sequence in step.admitted:
            if sequence.has_processors or self._ngrams:
                runner.remember(sequence.slot, sequence.tokens)
        params = [output.sequence.owner.params for output in step.outputs]
        if step.shape.kind is Kind.DRAFT:
            values = _Values(runner.speculate(step, params))
            return lambda: values

        def choose(greedy: Greedy) -> Sampled:
            return runner.choose(greedy, params, self._processors(runner, step, len(greedy.slots)))

        if step.shape.kind is Kind.DECODE:
            greedy, by_step = runner.decode(step, params)
            if by_step and step.num_steps > 1:
                return lambda: _Values(by_step)
            return lambda: _Values(choose(greedy))
        if (rows := runner.likeliest(step)) is None:
            return None
        greedy, hidden = rows
        return lambda: _Values(choose(greedy), self._describe(runner, step, hidden))

    def receive(self, output: Output, values: _Values) -> bool:
        ticket: _Ticket = output.sequence.owner
        try:
            if ticket.error:
                raise ticket.error
            return self._deliver(output, ticket, values)
        except Exception as error:
            if ticket.request.on_error is None:
                raise
            ticket.request.on_error(error)
            return True

    def _processors(self, runner: ModelRunner, step: Step, size: int) -> LogitsProcessors | None:
        outputs = [o for o in step.outputs if o.sequence.has_processors and not o.sequence.ended]
        if not (outputs or runner.rehearsing):
            return None
        penalties: Any = np.tile(np.array([[0], [0], [1]], np.float32), size)
        prompt_lens: Any = np.zeros(size, np.int32)
        allowed: Any = np.full((size, self._words), 2**32 - 1, np.uint32)
        for output in outputs:
            i, ticket = output.number, output.sequence.owner
            p, prompt_lens[i] = ticket.params, output.sequence.prompt_len
            penalties[:, i] = p.presence_penalty, p.frequency_penalty, p.repetition_penalty
            if ticket.request.constraint is not None and output.chooses:
                try:
                    allowed[i] = ticket.request.constraint.mask().view(np.uint32)
                except Exception as error:
                    ticket.error = error
        return LogitsProcessors(penalties[0], penalties[1], penalties[2], prompt_lens, allowed)

    def _describe(self, runner: ModelRunner, step: Step, hidden: Hidden) -> Sampled | None:
        outputs = [o for o in step.outputs if o.start < o.sequence.prompt_len - 1]
        if not (outputs or (runner.rehearsing and self._echo)):
            return None
        targets = np.zeros(step.shape.rows, np.int32)
        for output in outputs:
            given = output.sequence.tokens[output.start + 1 : output.stop + 1]
            targets[output.place][: len(given)] = given
        return runner.describe(hidden, targets)

    def _deliver(self, output: Output, ticket: _Ticket, values: _Values) -> bool:
        sequence, request, count = output.sequence, ticket.request, ticket.params.logprobs or 0
        if values.given is not None:
            first, given = output.place.start, min(output.stop, sequence.prompt_len - 1)
            rows = range(first, first + given - output.start)
            request.prompt_tokens += (_token(values.given, row, count) for row in rows)
        if not output.chooses:
            return False
        request.cached_tokens = sequence.cached or 0

        i, accepted = output.number, values.chosen.accepted
        for place in [i] if accepted is None else [(i, j) for j in range(accepted[i] + 1)]:
            token = _token(values.chosen, place, count)
            sequence.append(token.id)
            if token.id in ticket.stop_ids:
                token = token._replace(finish_reason="stop")
            elif sequence.num_tokens > sequence.length:
                token = token._replace(finish_reason="length")
            if request.constraint is not None:
                request.constraint.accept(token.id)
            if request.on_token(token) is True or token.finish_reason:
                return True
        return False


def _token(sampled: Sampled, place: Any, alternatives: int) -> Token:
    top = {}
    if alternatives and sampled.top:
        logprobs, ids = (x[place][:alternatives].tolist() for x in sampled.top)
        top = dict(zip(ids, logprobs, strict=True))
    return Token(int(sampled.tokens[place]), float(sampled.logprobs[place]), top)
