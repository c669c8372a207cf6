"""The prompts to check: the user's, or ones whose lengths fall around the engine's boundaries."""

import random
import reprlib
from pathlib import Path
from typing import Any

from gemma4_yoco.engine.inputs import Prompt
from gemma4_yoco.errors import PromptError
from gemma4_yoco.evals.engines import Engines
from gemma4_yoco.text.records import read_lines, read_records

type Prompts = dict[str, Prompt]  # by name

_TRADES = ("baker", "pilot", "judge", "farmer", "nurse", "tailor", "chemist", "sailor")
_TOWNS = ("Lyon", "Osaka", "Quito", "Accra", "Perth", "Bergen", "Pune", "Tulsa")
_GOODS = ("maps", "lamps", "goats", "clocks", "barrels", "violins", "ladders", "pears")


def builtin_prompts(engines: Engines, steps: int) -> Prompts:
    page, chunk = engines.config.geometry.page_size, engines.config.max_batch_tokens
    windows = [group.window for group in engines.checkpoint.config.cache_groups if group.window]
    lengths = {1, page + 1, chunk, chunk + 1, 2 * chunk + 3}
    for window in windows:  # the first leaves its window while it decodes
        lengths |= {max(window - steps // 2, 1), window, window + 1, 3 * window + 5}
    longest = max(engines.inputs.max_model_len - steps, 1)
    prompts: Prompts = {}
    for length in sorted({min(length, longest) for length in lengths}):
        name = f"built-in {len(prompts) + 1}"
        prompts[name] = _checked(name, _filler(engines, length), engines, steps)
    return prompts


def read_prompts(path: Path, engines: Engines, steps: int) -> Prompts:
    """A prompt on each line of a .txt file, or in each record of JSON Lines."""
    records: list[tuple[str, Any]]
    if path.suffix.lower() == ".txt":
        lines = enumerate(read_lines(path), 1)
        records = [(f"{path}:{n}", line.removesuffix("\n")) for n, line in lines if line.strip()]
    else:
        records = list(read_records(path))
    if not records:
        raise PromptError(f"{path} has no prompts")
    prompts: Prompts = {}
    for number, (where, value) in enumerate(records, 1):
        name = f"{where}, item {number}" if where in prompts else where  # an array on one line
        prompts[name] = _checked(name, value, engines, steps)
    return prompts


def _checked(where: str, value: Any, engines: Engines, steps: int) -> Prompt:
    try:
        return engines.inputs.prompt(_prompt(value, engines), steps)
    except PromptError as error:
        raise PromptError(f"{where}: {error}") from error


def _prompt(value: Any, engines: Engines) -> Any:
    if not isinstance(value, dict):
        return value
    if ("prompt" in value) == ("messages" in value):
        keys = reprlib.repr(list(value))
        raise PromptError(f'give exactly one of "prompt" and "messages", not {keys}')
    if "messages" in value:
        return engines.inputs.chat(value["messages"])
    if "multi_modal_data" in value:
        return {key: value[key] for key in ("prompt", "multi_modal_data")}
    return value["prompt"]


def _filler(engines: Engines, length: int) -> list[int]:
    """Text that never repeats, since a repeat could hide a read of the wrong place."""
    rng = random.Random(length)
    if engines.inputs.tokenizer is None:
        return rng.choices(range(engines.checkpoint.config.vocab_size), k=length)
    sentences = (
        f"In {rng.randrange(1500, 2000)} a {rng.choice(_TRADES)} from {rng.choice(_TOWNS)} "
        f"sold {rng.randrange(2, 100)} {rng.choice(_GOODS)}."
        for _ in range(length // 8 + 1)  # each has at least that many words
    )
    return engines.tokenizer.encode(" ".join(sentences))[:length]
