"""A data file's rows, from CSV, JSON Lines or Parquet. Only blank lines and headings give none."""

import csv
import logging
import reprlib
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from gemma4_yoco.errors import InputError
from gemma4_yoco.text.records import read_lines, read_records

logger = logging.getLogger("gemma4_yoco")

SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet")


class Row(NamedTuple):
    where: str  # file and line, for messages
    fields: dict[str, Any]  # by lower-case name

    def text(self, name: str) -> str:
        if name not in self.fields:
            raise self.error(f"there is no {name!r} among {reprlib.repr(list(self.fields))}")
        value = self.fields[name]
        if not isinstance(value, str) or not value.strip():
            raise self.error(f"{name!r} must be some text, not {reprlib.repr(value)}")
        return value

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")


def read_rows(path: Path, columns: Sequence[str]) -> list[Row]:
    """`columns` name the cells of a CSV file that has no header."""
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise InputError(f"{path}: a data file's name must end in {', '.join(SUFFIXES)}")
    if suffix in (".csv", ".tsv"):
        rows = list(_csv_rows(path, columns))
    else:
        records = _parquet_records(path) if suffix == ".parquet" else read_records(path)
        rows = [_row(where, value) for where, value in records]
    if not rows:
        raise InputError(f"{path} has no rows")
    return rows


def _row(where: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise InputError(f"{where}: expected a JSON object, not {reprlib.repr(value)}")
    return Row(where, {_name(key): field for key, field in value.items()})


def _name(heading: str) -> str:
    name = heading.strip().lower().replace(" ", "_")
    return name.removeprefix("choice_").removeprefix("option_")


def _parquet_records(path: Path) -> list[tuple[str, Any]]:
    try:
        arrow, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
    except ImportError:
        raise InputError(f"{path}: Parquet needs pyarrow: install the extra `eval`") from None
    try:
        records = parquet.read_table(path).to_pylist()
    except (OSError, arrow.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error
    return [(f"{path}, row {number}", record) for number, record in enumerate(records, 1)]


def _csv_rows(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    lines = list(read_lines(path))
    delimiter = max(",;\t|", key=_count_full_rows(lines, len(columns)))
    names, started = list(columns), False
    for where, cells in _cells(path, lines, delimiter):
        headings = [_name(cell) for cell in cells]
        if "question" in headings and "answer" in headings:
            if missing := [name for name in columns if headings.count(name) != 1]:
                raise InputError(f"{where}: the header needs exactly one column {missing[0]!r}")
            names = headings
        elif len(cells) == 1 and not started:
            logger.warning(
                "%s: taken as a title, not a question: %s", where, reprlib.repr(cells[0])
            )
        elif len(cells) > len(names) or (len(cells) < len(names) and names == list(columns)):
            raise InputError(
                f"{where}: expected {len(names)} cells ({', '.join(names)}), not {len(cells)}"
            )
        else:
            started = True
            yield Row(where, dict(zip(names, cells, strict=False)))


def _count_full_rows(lines: list[str], width: int) -> Callable[[str], int]:
    """`csv.Sniffer` is misled by prose, but here the width of a row is known."""

    def count(delimiter: str) -> int:
        try:
            return sum(len(cells) >= width for cells in csv.reader(lines, delimiter=delimiter))
        except csv.Error:
            return 0

    return count


def _cells(path: Path, lines: list[str], delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """Each row that isn't blank, without the empty cells that spreadsheets pad it with."""
    reader, line = csv.reader(lines, delimiter=delimiter, strict=True), 1
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield f"{path}:{line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line}: not valid CSV: {error}") from error
