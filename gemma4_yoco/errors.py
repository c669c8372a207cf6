"""What bad input raises. Each message is one line that names the cause."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self


class InputError(ValueError):
    """Something that the caller gave cannot be used."""


class PromptError(InputError):
    """A prompt or conversation is empty, too long or malformed."""


class SettingError(InputError):
    """An engine or sampling setting has a bad value."""


class CheckpointError(InputError):
    """A checkpoint is missing, damaged or of a kind that is not supported."""


class PrefixFileError(InputError):
    """A saved prefix is missing or damaged, or was made under other settings."""


class TransferError(InputError):
    """Pages cannot be moved from one worker to another."""


class CacheTooSmallError(InputError):
    """The KV cache cannot hold what was asked of it."""


@contextmanager
def writing(target: object) -> Iterator[None]:
    """Turns a failure to write, such as a full disk, into an `InputError` that names `target`."""
    try:
        yield
    except BrokenPipeError:
        raise  # the reader has left, which ends a command quietly
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from error


class NonFiniteError(CheckpointError):
    """The model computed NaN or infinity, so no token of that sequence can be trusted."""

    # From `LLM.generate`: each prompt's completion, or None where it failed.
    completions: Sequence[Any] = ()

    @classmethod
    def at(cls, position: int, label: str | None = None) -> Self:
        return cls(
            f"{f'{label}: ' if label else ''}the model's output at position {position} is not "
            "finite: a weight is NaN or infinite, or an activation overflowed; check the checkpoint"
        )
