"""A batch of prompts, completed in the caller's thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from gemma4_yoco.engine.core import Engine
from gemma4_yoco.engine.generation import GenerateTask
from gemma4_yoco.engine.inputs import Prompt
from gemma4_yoco.engine.output import Collector, Completion
from gemma4_yoco.engine.requests import Request, Token
from gemma4_yoco.errors import NonFiniteError, SettingError
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.text import Delta, Tokenizer

type OnText = Callable[[int, Delta], None]


def complete(
    engine: Engine,
    task: GenerateTask,
    prompts: list[Prompt],
    params: list[SamplingParams],
    tokenizer: Tokenizer | None,
    on_text: OnText | None,
) -> list[Completion]:
    """Each prompt's first choice, which holds any others.

    Logits that are not finite end their own sequence alone, and raise once the rest have finished.
    """
    if on_text and any(own.n > 1 for own in params):
        raise SettingError("on_text streams one answer for each prompt, so n must be 1")
    choices = [(i, own.choice(number)) for i, own in enumerate(params) for number in range(own.n)]
    failures: dict[int, NonFiniteError] = {}

    @cache
    def collector(choice: int) -> Collector:
        """It reads its whole prompt in Python, so it is not made before that prompt's launch."""
        i, own = choices[choice]
        ids = prompts[i].token_ids.tolist()
        return Collector(ids, own, tokenizer, on_text and partial(on_text, i))

    def make_first_collectors() -> None:
        for choice, sequence in enumerate(sequences):
            if sequence.num_computed:
                collector(choice)

    def on_token(choice: int, token: Token) -> bool:
        if done := collector(choice)(token):
            advance()
        return done

    def on_error(index: int, error: BaseException) -> None:
        if not isinstance(error, NonFiniteError):
            raise error
        failures[index] = error

    requests = [
        Request(prompts[i], own, partial(on_token, choice), partial(on_error, i))
        for choice, (i, own) in enumerate(choices)
    ]
    sequences = [task.sequence(request, request.prompt, request.params) for request in requests]
    with _progress_bar(None if on_text else engine.console, len(choices)) as advance:
        engine.run(sequences, task, meanwhile=make_first_collectors)

    firsts: dict[int, Completion] = {}
    for choice, (i, _) in enumerate(choices):
        completion = collector(choice).finished(requests[choice], sequences[choice])
        completion.prompt = prompts[i].text
        if firsts.setdefault(i, completion) is not completion:
            firsts[i].other_choices.append(completion)
    if failures:
        error = NonFiniteError(f"prompt {min(failures)}: {failures[min(failures)]}")
        error.completions = [None if i in failures else own for i, own in firsts.items()]
        raise error
    return list(firsts.values())


@contextmanager
def _progress_bar(console: Console | None, total: int) -> Iterator[Callable[[], None]]:
    """Gives a function that counts one answer. It shows only a batch, and only on a terminal."""
    if console is None or total < 2 or not console.is_terminal:
        yield lambda: None
        return
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True) as bar:
        yield partial(bar.advance, bar.add_task("Generating", total=total))
