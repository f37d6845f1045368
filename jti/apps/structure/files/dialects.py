"""Text formats that state their own layout: GenAlEx, Stacks and PLINK's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from jti.apps.structure.files.fields import Row, is_gap, is_text
from jti.apps.structure.files.layout import Layout
from jti.apps.structure.files.tables import Table, is_map, rectangle, without_summaries
from jti.apps.structure.genotypes import Genotypes

_RAW_COLUMNS = ["FID", "IID", "PAT", "MAT", "SEX", "PHENOTYPE"]
_TITLE_ROWS = 5  # that may have been typed above a format's own first row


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
    starts = [
        [name.lstrip("#").upper() for name in row.fields[:lead]] for row in rows[:_TITLE_ROWS]
    ]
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


def _is_genalex(rows: list[Row]) -> bool:
    """It counts loci, samples and populations, and then has a title and a header."""
    counts = rows[0].fields[:3]
    return (
        len(rows) > 2
        and len(counts) == 3
        and all(field.isdecimal() and int(field) > 0 for field in counts)
        and any(sum(map(is_text, row.fields[:3])) == 3 for row in rows[1:3])
    )


def genalex_table(rows: list[Row], layout: Layout) -> tuple[Table, Layout] | None:
    """The labels, populations and loci of a GenAlEx sheet, or None for any other file."""
    starts = [at for at in range(min(_TITLE_ROWS, len(rows))) if _is_genalex(rows[at : at + 3])]
    if not starts:
        return None
    counts, *rows = rows[starts[0] :]
    loci, samples = map(int, counts.fields[:2])
    header, *body = rows[1:] if sum(map(is_text, rows[1].fields[:3])) == 3 else rows
    body, notes = without_summaries(body) if body else ([], [])
    if len(body) != samples:
        raise ValueError(f"The GenAlEx header counts {samples} samples, but there are {len(body)}.")
    cells = rectangle(body)
    named = [place for place, name in enumerate(header.fields[2:]) if name]
    # Coordinates and other data follow the loci, after an empty column.
    empty = [*np.flatnonzero((cells[:, 2:] == "").all(0)), cells.shape[1] - 2]
    span = next(place for place in empty if place >= loci or place == empty[-1])
    ploidy = named[1] if len(named) >= loci > 1 and named[1] > 1 else span // loci
    if named[:loci] != list(range(0, loci * ploidy, max(ploidy, 1))) and span != loci * ploidy:
        ploidy = 0
    if not 0 < loci * ploidy <= cells.shape[1] - 2 or span >= (loci + 1) * ploidy > loci + 1:
        raise ValueError(
            f"The GenAlEx header counts {loci} loci, which do not fill {span} columns."
        )
    cells = cells[:, : 2 + loci * ploidy]
    binary = ploidy == 1 and np.isin(cells[:, 2:], ["0", "1", "-1", ""]).all()
    missing = ["-1"] if binary else ["0", "-1"]
    layout = _settled(layout, "GenAlEx", missing, rows="individual", ploidy=ploidy, extra_columns=1)
    return Table([], cells, [row.line for row in body], notes), layout


def structure_layout(rows: list[Row], table: Table, layout: Layout) -> Layout:
    """`layout`, with what is known of the STRUCTURE files that Stacks and PLINK write."""
    if any(" ".join(row.fields).startswith("# Stacks v") for row in rows[:_TITLE_ROWS]):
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
