"""From a text file to rows of fields."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jti.support.extras import require

INTEGER = re.compile(r"[+-]?\d{1,9}(\.0*)?", re.ASCII)
NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?(e[+-]?\d+)?", re.IGNORECASE)
_GAPS = ("na", "nan", "n/a", "#n/a", "?", ".", "")
_WORD = re.compile(r'"[^"]*"(?!\S)|\S+')
_ENCODINGS = ["utf-8", "windows-1252"]  # in turn, unless a byte-order mark says otherwise
_SAMPLED_LINES = 20


class Row(NamedTuple):
    line: int
    fields: list[str]

    @property
    def filled(self) -> list[str]:
        return [field for field in self.fields if field]


def is_gap(field: str, codes: Sequence[str] = ()) -> bool:
    return field.lower() in _GAPS or field in codes


def is_text(field: str, codes: Sequence[str] = ()) -> bool:
    return not (NUMBER.fullmatch(field) or is_gap(field, codes))


def read_lines(path: Path) -> list[str]:
    decoder = require("bs4", "structure").UnicodeDammit
    text = decoder(path.read_bytes(), user_encodings=_ENCODINGS).unicode_markup
    if "\0" in text:
        raise ValueError(f"{path} is not text. Unpack it, or save the sheet as CSV in UTF-8.")
    return text.splitlines()


def _split(line: str, separator: str | None) -> list[str]:
    if separator is None:
        return [word.strip('"') for word in _WORD.findall(line)]
    return [field.strip() for field in next(csv.reader([line], delimiter=separator))]


def _ends_in_numbers(field: str, count: int) -> bool:
    words = field.split()
    return len(words) >= count and all(map(NUMBER.fullmatch, words[-count:]))


def _separator(lines: list[str]) -> str | None:
    """The mark between fields, or None if spaces separate some of them too."""
    body = lines[len(lines) // 2 :]
    sample = body[:: len(body) // _SAMPLED_LINES + 1]
    mark = max("\t;,", key=lambda mark: sum(line.strip().count(mark) for line in sample))
    if 2 * sum(mark in line.strip() for line in sample) < len(sample):
        return None
    rows = [_split(line, mark) for line in sample]
    if any(_ends_in_numbers(field, 2) for row in rows for field in row[1:]):
        return None
    labels = {_split(line, mark)[0] for line in body}
    # "cat7 2" is a label and a population, where "cat 7" is one label.
    numbered = all(" " in label and _ends_in_numbers(label, 1) for label in labels)
    if numbered and len({label.split()[0] for label in labels}) == len(labels):
        return None if len({len(line.split()) for line in body}) == 1 else mark
    return mark


def read_rows(path: Path) -> tuple[list[Row], str | None]:
    """The lines that are not blank, less any empty columns at the end, and their separator."""
    lines = {
        number: line for number, line in enumerate(read_lines(path), 1) if line.strip(' \t\xa0,;"')
    }
    if not lines:
        raise ValueError(f"{path} is empty.")
    try:
        separator = _separator(list(lines.values()))
        rows = [Row(number, _split(line, separator)) for number, line in lines.items()]
    except csv.Error as error:
        raise ValueError(f"{path} cannot be split into fields: {error}.") from error
    width = max(len(row.fields) for row in rows)
    while width and not any(any(row.fields[width - 1 :]) for row in rows):
        width -= 1
    return [Row(row.line, row.fields[:width]) for row in rows], separator
