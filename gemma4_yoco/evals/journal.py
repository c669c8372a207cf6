"""A run on disk as JSON Lines: a header that says what ran, then a line for each question."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from gemma4_yoco.errors import InputError, SettingError, writing

type Line = dict[str, Any]


class Journal:
    """The answered questions. With a file, they outlive the process."""

    def __init__(self, lines: list[Line], file: BinaryIO | None) -> None:
        self.lines, self._file = lines, file

    def extend(self, lines: list[Line]) -> None:
        self.lines += lines
        if self._file is not None:
            _write(self._file, lines)


@contextmanager
def open_journal(path: Path | None, header: Line, ids: list[str]) -> Iterator[Journal]:
    """Starts the run that `header` describes, or resumes it. `ids` are its questions, in order."""
    if path is None:
        yield Journal([], None)
        return
    with writing(path):
        if path.exists() and not path.is_file():  # a device or a pipe cannot be read back
            raise InputError(f"cannot write {path}: it is not a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    try:
        with writing(path):
            _lock(file, path)
            lines = _resume(file, path, header, ids)
        yield Journal(lines, file)
    finally:
        with writing(path):  # closing tries again to write what a full disk refused
            file.close()


def _lock(file: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another run is writing {path}") from None


def _resume(file: BinaryIO, path: Path, header: Line, ids: list[str]) -> list[Line]:
    file.seek(0)
    *whole, torn = file.read().split(b"\n")  # a kill can fall in the middle of a line
    if not whole and _encode(header).startswith(torn):
        file.truncate(0)
        _write(file, [header])
        return []

    stored, *lines = (_parse(path, n, text) for n, text in enumerate(whole or [b""], 1))
    if stored.get("format") != header["format"]:
        raise InputError(f"{path} is not the record of a run; give --output a new file")
    if change := _first_change(stored, json.loads(_encode(header))):
        raise SettingError(f"cannot resume {path}: {change}; give --output a new file")
    for number, line in enumerate(lines):
        answers = line.get("answers")
        complete = isinstance(answers, dict) and list(answers) == header["settings"]
        if not complete or [line.get("id")] != ids[number : number + 1]:
            raise InputError(f"{path}:{number + 2}: this is not the run's question {number + 1}")
    file.truncate(file.tell() - len(torn))
    return lines


def _parse(path: Path, number: int, text: bytes) -> Line:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        line = None
    if not isinstance(line, dict):
        raise InputError(f"{path}:{number}: this is not a line of a run's record")
    return line


def _first_change(stored: Line, wanted: Line, prefix: str = "") -> str | None:
    for key in wanted | stored:
        old, new = stored.get(key), wanted.get(key)
        is_new_and_off = key not in stored and not new  # a flag that an earlier release lacked
        if old != new and not is_new_and_off:
            if isinstance(old, dict) and isinstance(new, dict):
                return _first_change(old, new, f"{prefix}{key}.")
            return f"its {prefix}{key} is {json.dumps(old)}, and this run's is {json.dumps(new)}"
    return None


def _encode(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _write(file: BinaryIO, lines: list[Line]) -> None:
    with writing(file.name):
        file.write(b"".join(map(_encode, lines)))
        file.flush()
        os.fsync(file.fileno())
