"""Read text and JSON records as people save them, or say where and why that fails."""

import io
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from gemma4_yoco.errors import InputError

STDIN = Path("-")
MAX_CHARACTERS = 2**28
MAX_DEPTH = 64

_UNDECODED = re.compile("[\udc80-\udcff\0]")  # how "surrogateescape" marks a bad byte, or a NUL
_BLANK = re.compile(r"[\s\ufeff]*")  # files joined by `cat` keep their byte-order marks


class Record(NamedTuple):
    where: str  # file and line, for messages
    value: Any


def read_lines(path: Path) -> Iterator[str]:
    """Lines of UTF-8, UTF-16 or UTF-32 as they arrive, without a BOM and ending in a plain \\n."""
    try:
        with nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as stream:
            yield from _decode(stream, _name(path))
    except OSError as error:
        raise InputError(f"cannot read {_name(path)}: {error.strerror}") from error


def read_records(path: Path) -> list[Record]:
    """The values of a JSON Lines file, or the items of a file that is one JSON array.

    An array of integers is one record: a prompt's token ids.
    """
    text, name = "".join(read_lines(path)), _name(path)
    values = list(_values(text, name, start=0, end=len(text), between="\n"))
    if len(values) == 1 and _holds_records(values[0].value):
        inside = {"start": text.index("[") + 1, "end": text.rindex("]")}
        values = list(_values(text, name, **inside, between=","))  # again, for the items' lines
    if not values:
        raise InputError(f"{name} has no records")
    return values


def _holds_records(value: Any) -> bool:
    return isinstance(value, list) and {type(item) for item in value} != {int}


def _name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def _decode(stream: Any, name: str) -> Iterator[str]:
    encoding = json.detect_encoding(stream.peek(4)[:4])
    reader = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    number, room = 0, MAX_CHARACTERS
    try:
        while line := reader.readline(room + 1):
            number, room = number + 1, room - len(line)
            if room < 0:
                raise InputError(f"{name} is over the limit of {MAX_CHARACTERS:,} characters")
            if _UNDECODED.search(line):
                raise InputError(f"{name}:{number}: this is not UTF-8 text; save it as UTF-8")
            yield line
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not valid {encoding.upper()}: {error.reason}") from error
    finally:
        reader.detach()  # or it would close standard input


def _values(text: str, name: str, *, start: int, end: int, between: str) -> Iterator[Record]:
    """Each JSON value in `text[start:end]`. One may span lines, as `jq` prints it."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
    at, line, counted = _skip_blank(text, start), 1, 0
    while at < end:
        line, counted = line + text.count("\n", counted, at), at
        where = f"{name}:{line}"
        try:
            value, stop = decoder.raw_decode(text, at)
            _check_depth(value, MAX_DEPTH)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise InputError(f"{where}: not valid JSON: {cause}") from error
        except RecursionError:
            raise InputError(f"{where}: nested more than {MAX_DEPTH} levels deep") from None
        except ValueError as error:
            raise InputError(f"{where}: {error}") from error
        yield Record(where, value)

        at = _skip_blank(text, stop)
        if between == "," and at < end:
            at = _skip_blank(text, at + 1)
        if at < end and between not in text[stop:at]:
            raise InputError(f"{where}: {text[at]!r} follows the JSON value; put one on each line")


def _skip_blank(text: str, at: int) -> int:
    return blank.end() if (blank := _BLANK.match(text, at)) else at


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears more than once")
    return fields


def _check_depth(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if levels == 0:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, levels - 1)
