"""Telling a text file's individuals from its titles, headers, comments and totals."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from jti.apps.structure.files.fields import INTEGER, NUMBER, Row, is_text
from jti.apps.structure.files.layout import Layout

_LABEL_TITLE = re.compile(
    r"#? ?(sample|ind|indiv|individual|label|name|id)s?[ _.]?(id|name)?", re.I
)
_SUMMARY = re.compile(r"\b((sub)?totals?|sums?|mean|average|count)\b", re.I)
TITLE_ROWS = 6  # that may have been typed above a header
_ONE_LOCUS = 4  # columns: a label, a population and two alleles
_LEAST_SUMMED = 4  # rows; the sum of fewer can equal an individual by chance


class Table(NamedTuple):
    header: list[str]  # the row that names the loci, if any
    cells: np.ndarray
    lines: list[int]
    notes: list[str]


def _width(rows: list[Row]) -> int:
    """That of most rows, and in a tie, of the later ones."""
    return Counter(len(row.fields) for row in reversed(rows)).most_common(1)[0][0]


def _is_comment(row: Row, width: int) -> bool:
    """A label or a header can start with # too, but then it has a field for each column."""
    return row.fields[0].startswith("#") and not (
        len(row.fields) == width and len(row.filled) > width / 2
    )


def _names_loci(row: Row, width: int, layout: Layout) -> bool:
    # An individual may have text in its first columns, so the later ones decide.
    later = [field for field in row.fields[len(row.fields) // 2 :] if field]
    texts = [is_text(field, layout.missing_codes) for field in later]
    return (
        2 * sum(texts) > len(texts)
        or bool(layout.labels and _LABEL_TITLE.fullmatch(row.fields[0]))
        or (len(row.fields) > 2 and row.fields[:2] == ["", ""] and layout.labels)
        or (len(row.fields) < width and row.fields == [str(n + 1) for n in range(len(row.fields))])
    )


def is_map(row: Row, names: Row) -> bool:
    """Whether `row` holds STRUCTURE's distances between the loci in `names`."""
    distances = row.filled
    return (
        len(distances) == len(names.filled)
        and all(map(NUMBER.fullmatch, distances))
        and float(distances[0].replace(",", ".")) == -1
    )


def _count_header_rows(rows: list[Row], width: int, layout: Layout) -> int:
    # Whatever lies above a row that runs "Sample, L1, ..." is no individual.
    titled = [
        place
        for place, row in enumerate(rows[:TITLE_ROWS])
        if _LABEL_TITLE.fullmatch(row.fields[0]) and sum(map(is_text, row.fields)) > 2
    ]
    for count, row in list(enumerate(rows))[min(titled, default=0) :]:
        follows_names = count and _names_loci(rows[count - 1], width, layout)
        # Below the names, a lone label is an individual with nothing scored.
        is_title = len(row.filled) == 1 < width and not (follows_names and len(row.fields) == width)
        if not (
            _is_comment(row, width)
            or _names_loci(row, width, layout)
            or (is_title and is_text(row.filled[0]))
            or (follows_names and len(row.filled) < width and is_map(row, rows[count - 1]))
        ):
            return count
    return len(rows)


def _take_header(rows: list[Row], layout: Layout) -> tuple[list[str], list[Row]]:
    """The names of the loci, and the rows below the header."""
    width = _width(rows)
    count = _count_header_rows(rows, width, layout)
    if layout.header_rows is not None:  # which may or may not count the comments
        comments = sum(_is_comment(row, width) for row in rows[:count])
        count = count if layout.header_rows + comments == count else layout.header_rows
    if count >= len(rows):
        raise ValueError(
            "The file has a header but no individuals. Alleles must be whole numbers, one in each "
            "field."
        )
    above = [row for row in rows[:count] if not _is_comment(row, width) and row.filled]
    above = [row for row in above if len(row.filled) > 1 or width <= _ONE_LOCUS]  # no titles
    named = [row for row in above if _names_loci(row, width, layout)]
    titled = [row for row in named if _LABEL_TITLE.fullmatch(row.fields[0])]
    named = titled or named or above[: bool(layout.header_rows)]
    return named[-1].fields if named else [], rows[count:]


def _is_summary(row: Row, others: list[Row]) -> bool:
    """Whether a row is named or adds up as a total does, and is unlike the individuals."""
    columns = [
        (field, [other.fields[place] for other in others if place < len(other.fields)])
        for place, field in list(enumerate(row.fields))[1:]
        if field
    ]
    if 2 * sum(field in column for field, column in columns) >= max(len(columns), 1):
        return False
    sums = [
        float(field) == sum(float(cell) for cell in column if INTEGER.fullmatch(cell))
        for field, column in columns
        if INTEGER.fullmatch(field)
    ]
    adds_up = len(others) >= _LEAST_SUMMED and 2 * sum(sums) > len(sums)
    return adds_up or bool(_SUMMARY.search(row.fields[0]))


def without_summaries(rows: list[Row]) -> tuple[list[Row], list[str]]:
    """The rows of individuals, and a note on each of the others."""
    width, suspects = _width(rows), {rows[0].line, rows[-1].line}
    suspects |= {row.line for row in rows if _SUMMARY.search(row.fields[0])}
    unnamed = [row for row in rows if not _SUMMARY.search(row.fields[0])]
    dropped = {row.line: "a comment" for row in rows if _is_comment(row, width)}
    for row in rows:
        others = [other for other in unnamed if other is not row] if row.line in suspects else []
        if others and _is_summary(row, others):
            dropped[row.line] = "a row of totals"
    if len(dropped) == len(rows):
        raise ValueError("The file has no individuals.")
    notes = [f"Line {line} is {kind}, and is left out." for line, kind in dropped.items()]
    return [row for row in rows if row.line not in dropped], notes


def _tabs_only_align(header: list[str], rows: list[Row]) -> bool:
    """Whether runs of tabs merely space the fields out, so that no empty cell is a gap."""
    if len({len(row.filled) for row in rows}) > 1:
        return False
    if len({tuple(map(bool, row.fields)) for row in rows}) > 1:
        # As many gaps in every row is possible, but then the rows are equally long.
        return len({len(row.fields) for row in rows}) > 1
    named = len(header) >= len(rows[0].fields) - 1
    return not (named and any(name and not cell for name, cell in zip(header, rows[0].fields)))


def rectangle(rows: list[Row]) -> np.ndarray:
    width = _width(rows)
    for row in rows:
        if len(row.fields) != width:
            advice = "Give --header-rows if it is no individual." if row is rows[0] else ""
            raise ValueError(
                f"Line {row.line} has {len(row.fields)} fields, but most lines have {width}. Empty "
                f"cells and labels with spaces need tabs or commas between fields. {advice}".strip()
            )
    return np.array([row.fields for row in rows])


def as_table(rows: list[Row], separator: str | None, layout: Layout) -> Table:
    header, body = _take_header(rows, layout)
    body, notes = without_summaries(body)
    if separator == "\t" and _tabs_only_align(header, body):
        if not all(body[0].fields):
            header = [name for name in header if name]
        body = [Row(row.line, row.filled) for row in body]
    return Table(header, rectangle(body), [row.line for row in body], notes)
