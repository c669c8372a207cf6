"""What a request asks of the sampler, under vLLM's names."""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, NoReturn, Self

import numpy as np

from gemma4_yoco.aliases import SAMPLING, also_takes
from gemma4_yoco.errors import SettingError

MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_CHOICES = 128
_INT32_MAX = 2**31 - 1
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


@dataclass(frozen=True)
class GenerationDefaults:
    """What a checkpoint's authors chose. A setting is None where they chose nothing."""

    bos_id: int | None = None
    stop_ids: tuple[int, ...] = ()
    suppress_ids: tuple[int, ...] = ()  # never drawn
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    def overridden(self, settings: Mapping[str, Any]) -> Self:
        """These defaults with a user's sampling settings in place. None unsets one."""
        if unknown := [name for name in settings if name not in _NEUTRAL]:
            _refuse("a key of override_generation_config", " or ".join(_NEUTRAL), unknown[0])
        checked = SamplingParams(**settings)
        return replace(self, **{name: getattr(checked, name) for name in settings})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose one request's tokens, and when to stop.

    `temperature`, `top_k`, `top_p` and `min_p` apply in that order, after the penalties. Left as
    None, each comes from the checkpoint's generation config or, failing that, has no effect.
    """

    max_tokens: int = 256
    temperature: float | None = None  # 0 takes the likeliest token
    top_k: int | None = None  # 0 or -1 keeps every token
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0  # off the logit of each token generated so far
    frequency_penalty: float = 0.0  # the same, for each time that it was
    repetition_penalty: float = 1.0  # above 1, weakens every token seen, in the prompt too
    seed: int | None = None
    stop: str | Sequence[str] = ()  # kept as a tuple; the text is cut before the first of them
    stop_token_ids: Sequence[int] = ()  # kept as a tuple; beside the checkpoint's own
    ignore_eos: bool = False  # go on past the checkpoint's stop ids
    logprobs: int | None = None  # report log-probabilities, with this many alternatives
    skip_special_tokens: bool = True
    n: int = 1  # answers to draw
    min_tokens: int = 0  # before which no stop id is drawn, and no stop string counts
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)  # by token id
    prompt_logprobs: int | None = None  # as `logprobs`, of the prompt's own tokens

    def __post_init__(self) -> None:
        def keep(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        keep("max_tokens", _integer("max_tokens", self.max_tokens, 1, _INT32_MAX))
        keep("min_tokens", _integer("min_tokens", self.min_tokens, 0, self.max_tokens))
        keep("n", _integer("n", self.n, 1, MAX_CHOICES))
        keep("logit_bias", _biases(self.logit_bias))
        for name, check, low, high in (
            ("temperature", _number, 0, 10**6),
            ("top_k", _integer, -1, _INT32_MAX),
            ("top_p", _number, 0, 1),
            ("min_p", _number, 0, 1),
            ("seed", _integer, 0, 2**64 - 1),
            ("logprobs", _integer, 0, MAX_LOGPROBS),
            ("prompt_logprobs", _integer, 0, MAX_LOGPROBS),
        ):
            if (value := getattr(self, name)) is not None:
                keep(name, check(name, value, low, high))
        for name, least, most in (
            ("presence_penalty", -2, 2),
            ("frequency_penalty", -2, 2),
            ("repetition_penalty", 0.01, 100),
        ):
            keep(name, _number(name, getattr(self, name), least, most))
        if self.top_p == 0:
            _refuse("top_p", "above 0 (1 keeps every token)", self.top_p)

        stop = (self.stop,) if isinstance(self.stop, str) else _items("stop", self.stop)
        if not all(isinstance(string, str) and string for string in stop):
            _refuse("stop", "one or more non-empty strings", self.stop)
        keep("stop", stop)

        ids = _items("stop_token_ids", self.stop_token_ids)
        keep("stop_token_ids", tuple(_integer("a stop token id", i, 0, _INT32_MAX) for i in ids))
        if self.min_tokens and len(ids) > MAX_LOGIT_BIASES // 2:
            _refuse("stop_token_ids", f"at most {MAX_LOGIT_BIASES // 2} beside min_tokens", ids)

        for name in ("ignore_eos", "skip_special_tokens"):
            if not isinstance(flag := getattr(self, name), bool | np.bool_):
                _refuse(name, "true or false", flag)
            keep(name, bool(flag))

    @property
    def penalised(self) -> bool:
        return (self.presence_penalty, self.frequency_penalty, self.repetition_penalty) != (0, 0, 1)

    @property
    def has_processors(self) -> bool:
        """Whether anything changes the logits before temperature and the filters do."""
        return self.penalised or bool(self.logit_bias or self.min_tokens)

    def choice(self, number: int) -> Self:
        """The settings of one of the `n` answers, which draws with `seed + number`."""
        if self.n == 1:
            return self
        return replace(self, n=1, seed=None if self.seed is None else (self.seed + number) % 2**64)

    def resolved(self, defaults: GenerationDefaults) -> Self:
        """These settings with no filter left unset: ours, else `defaults`', else neutral."""
        filters: dict[str, Any] = {}
        for name, neutral in _NEUTRAL.items():
            choices = (getattr(self, name), getattr(defaults, name), neutral)
            filters[name] = next(choice for choice in choices if choice is not None)
        return replace(self, **filters)


SamplingParams.__init__ = also_takes(SAMPLING)(SamplingParams.__init__)  # type: ignore[method-assign]


def _integer(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        value = int(value)  # pandas writes an integer column with an empty cell as floats
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        _refuse(name, f"an integer from {low} to {high}", value)
    return int(value)


def _number(name: str, value: Any, low: float, high: float) -> float:
    plain: Any = value.item() if isinstance(value, np.generic) else value
    is_number = isinstance(plain, Real) and not isinstance(plain, bool)
    if not (is_number and low <= plain <= high):  # NaN fails the comparison too
        _refuse(name, f"a number from {low} to {high}", value)
    return float(plain)


def _biases(value: Any) -> dict[int, float] | None:
    """A checked `logit_bias`. A token id may be a string, as JSON's keys are."""
    if value is None:
        return None
    if not isinstance(value, Mapping) or len(value) > MAX_LOGIT_BIASES:
        _refuse("logit_bias", f"a mapping of at most {MAX_LOGIT_BIASES} token ids", value)
    ids = (
        int(key) if isinstance(key, str) and re.fullmatch("[0-9]{1,10}", key) else key
        for key in value
    )
    return {
        _integer("a token id of logit_bias", token, 0, _INT32_MAX): _number(
            "a bias", bias, -100, 100
        )
        for token, bias in zip(ids, value.values(), strict=True)
    }


def _items(name: str, value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        _refuse(name, "a list", value)
    return tuple(value)


def _refuse(name: str, expected: str, value: object) -> NoReturn:
    # Python itself refuses to print an integer of thousands of digits.
    huge = isinstance(value, int) and value.bit_length() > 256
    shown = "a huge integer" if huge else " ".join(reprlib.repr(value).split())
    raise SettingError(f"{name} must be {expected}, not {shown}")
