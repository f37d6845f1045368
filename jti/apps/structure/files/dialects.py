"""Text formats that state their own layout: GenAlEx, Stacks and PLINK's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from jti.apps.structure.files.fields import Row, is_gap, is_text
from jti.apps.structure.files.layout import Layout
from jti.apps.structure.files.tables import TITLE_ROWS, Table, is_map, rectangle, without_summaries
from jti.apps.structure.genotypes import Genotypes

_RAW_COLUMNS = ["FID", "IID", "PAT", "MAT", "SEX", "PHENOTYPE"]


def _settled(layout: Layout, program: str, missing: list[str], **facts: Any) -> Layout:
    """`layout` with what a format states, which no flag may contradict."""
    for name, value in facts.items():
        if getattr(layout, name) not in (None, value):
            raise ValueError(
                f"This is a {program} file with {name.replace('_', ' ')} {value}, not "
                f"{getattr(layout, name)}. It needs no layout flags."
            )
    codes = [*missing, *layout.missing_codes]
    return replace(layout, missing=",".join(codes), **facts)


def read_plink_raw(rows: list[Row], layout: Layout) -> Genotypes | None:
    """The counts of one allele from `--recode A` or `AD`, or None for any other file."""
    lead = len(_RAW_COLUMNS)
    starts = [[name.lstrip("#").upper() for name in row.fields[:lead]] for row in rows[:TITLE_ROWS]]
    if _RAW_COLUMNS not in starts:
        return None
    header, *body = rows[starts.index(_RAW_COLUMNS) :]
    layout = _settled(layout, "PLINK .raw", [], rows="individual", ploidy=2, extra_columns=lead - 1)
    if not body:
        raise ValueError("The file has a header but no individuals.")
    body, notes = without_summaries(body)
    table = rectangle([*body, header])[:-1]
    additive = [not name.endswith("_HET") for name in header.fields[lead:]]
    cells = table[:, lead:][:, additive]
    fields, inverse = np.unique(cells, return_inverse=True)
    gaps = [is_gap(field, layout.missing_codes) for field in fields]
    for field, gap in zip(fields, gaps):
        if not gap and field.removesuffix(".0") not in ("0", "1", "2"):
            line = body[np.argwhere(cells == field)[0, 0]].line
            raise ValueError(
                f"Line {line} has '{field}' where a count of 0, 1 or 2 belongs. Export hard calls."
            )
    dosages = np.where(gaps, "nan", fields).astype(float)[inverse].reshape(cells.shape)
    names = {"labels": table[:, 1].tolist(), "populations": table[:, 0].tolist()}
    return Genotypes.from_dosages(dosages, notes=notes, **names)


def _genalex_rows(rows: list[Row]) -> tuple[Row, Row, list[Row]] | None:
    """The counts of loci, samples and populations; the header below a title; and the samples."""
    for start, counts in enumerate(rows[:TITLE_ROWS]):
        if sum(field.isdecimal() and int(field) > 0 for field in counts.fields[:3]) == 3:
            below = rows[start + 1 :]
            for place, row in reversed(list(enumerate(below[:TITLE_ROWS]))):
                if sum(map(is_text, row.fields[:3])) == 3:
                    return counts, row, below[place + 1 :]
    return None


def _genalex_ploidy(loci: int, titles: list[str], cells: np.ndarray) -> int:
    """From the spacing of the locus names, or else from the number of columns."""
    named = [place for place, title in enumerate(titles) if title]
    # Coordinates and other data follow the loci, after an empty column.
    empty = np.flatnonzero((cells == "").all(0))
    span = min([cells.shape[1], *empty[empty >= loci]])
    spaced = len(named) >= loci > 1 and named[1] > 1
    ploidy = named[1] if spaced else span // loci
    if spaced:
        more_loci = span >= (loci + 1) * ploidy and (loci * ploidy + 1) not in named
        fits = named[:loci] == list(range(0, loci * ploidy, ploidy)) and not more_loci
    else:
        fits = span == loci * ploidy
    if not (fits and 0 < loci * ploidy <= cells.shape[1]):
        raise ValueError(f"The GenAlEx header counts {loci} loci, but they have {span} columns.")
    return int(ploidy)


def genalex_table(rows: list[Row], layout: Layout) -> tuple[Table, Layout] | None:
    """The labels, populations and loci of a GenAlEx sheet, or None for any other file."""
    if not (parts := _genalex_rows(rows)):
        return None
    counts, header, body = parts
    loci, samples = map(int, counts.fields[:2])
    body, notes = without_summaries(body) if body else ([], [])
    if len(body) != samples:
        raise ValueError(f"The GenAlEx header counts {samples} samples, but there are {len(body)}.")
    cells = rectangle(body)
    ploidy = _genalex_ploidy(loci, header.fields[2:], cells[:, 2:])
    cells = cells[:, : 2 + loci * ploidy]
    binary = ploidy == 1 and np.isin(cells[:, 2:], ["0", "1", "-1", ""]).all()
    missing = ["-1"] if binary else ["0", "-1"]
    layout = _settled(layout, "GenAlEx", missing, rows="individual", ploidy=ploidy, extra_columns=1)
    return Table([], cells, [row.line for row in body], notes), layout


def structure_layout(rows: list[Row], table: Table, layout: Layout) -> Layout:
    """`layout`, with what is known of the STRUCTURE files that Stacks and PLINK write."""
    if any(" ".join(row.fields).startswith("# Stacks v") for row in rows[:TITLE_ROWS]):
        return _settled(layout, "Stacks", ["0"])
    above = [row for row in rows if row.line < table.lines[0]]
    if len(above) < 2 or not is_map(above[-1], above[-2]):
        return layout
    # Other programs write map distances too, but not with these columns and codes.
    loci = table.cells[:, 2:]
    if loci.shape[1] != 2 * len(above[-1].filled) or not np.isin(loci, ["0", "1", "2"]).all():
        return layout
    zeros = loci == "0"
    if len(set(table.cells[:, 0])) <= len(loci) / 2 or (zeros[:, ::2] != zeros[:, 1::2]).any():
        return layout
    if not (loci == "2").any():
        return layout
    return _settled(layout, "PLINK", ["0"], rows="individual", ploidy=2, extra_columns=1)
