"""Genotypes from a text table, whose layout is inferred where the file settles it."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from jti.apps.structure.files import dialects
from jti.apps.structure.files.columns import copies_per_individual, locate_loci
from jti.apps.structure.files.fields import INTEGER, is_gap, read_rows
from jti.apps.structure.files.layout import USUAL_MISSING, Layout, ambiguous
from jti.apps.structure.files.missing_codes import CUSTOMARY, suspect_codes
from jti.apps.structure.files.tables import Table, as_table
from jti.apps.structure.genotypes import ABSENT, MISSING, Genotypes

_JOINED_ALLELES = 10_000  # no fragment is this long, but "120124" is Genepop's way to write two


def read_text(path: Path, layout: Layout) -> Genotypes:
    rows, separator = read_rows(path)
    if genotypes := dialects.read_plink_raw(rows, layout):
        return genotypes
    if found := dialects.genalex_table(rows, layout):
        return _genotypes(*found)
    table = as_table(rows, separator, layout)
    return _genotypes(table, dialects.structure_layout(rows, table, layout))


def _alleles(
    cells: np.ndarray, lines: list[int], missing: tuple[str, ...]
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each cell's index among the alleles, the alleles, and whether `missing[-1]` occurs."""
    fields, inverse = np.unique(cells, return_inverse=True)
    for field in fields:
        if not is_gap(field, missing) and not INTEGER.fullmatch(field):
            line = lines[np.argwhere(cells == field)[0, 0]]
            raise ValueError(
                f"Line {line} has '{field}' where an integer allele belongs. If it means missing, "
                "give --missing; if its column is no locus, --extra-columns."
            )
    values = np.array([float(field) if INTEGER.fullmatch(field) else np.nan for field in fields])
    for code in missing:
        declared = values == float(code) if INTEGER.fullmatch(code) else fields == code
        values[declared] = np.nan
    codes = np.unique(values[~np.isnan(values)])
    indices = np.where(np.isnan(values), MISSING, np.searchsorted(codes, values))
    return indices[inverse].reshape(cells.shape), codes, bool(declared.any())


def _refuse_suspects(alleles: np.ndarray, codes: np.ndarray, layout: Layout) -> None:
    if not (suspects := suspect_codes(alleles, codes)):
        return
    declared = [] if layout.missing is None else list(layout.missing_codes)
    unused = "none" if declared else USUAL_MISSING

    def flag(*more: object) -> str:
        listed = ",".join(map(str, [*declared, *more]))
        return f"--missing{'=' if listed.startswith('-') and ',' in listed else ' '}{listed}"

    if alleles.shape[2] == 1 and codes.tolist() == [0, 1, 2]:
        raise ValueError(
            "Each locus has one column of 0, 1 and 2. If these count a diploid's alleles, give the "
            "data as VCF or as PLINK .bed or .raw. Only if they are haploid alleles, give "
            f"{flag(0)} where 0 means missing, or else {flag(unused)}."
        )
    advice = f"{flag(suspects[0])}, or {flag(unused)} if it is an allele"
    raise ambiguous(f"{suspects[0]} looks like a code for missing data", advice)


def _genotypes(table: Table, layout: Layout) -> Genotypes:
    labels, cells = (
        (table.cells[:, 0], table.cells[:, 1:])
        if layout.labels
        else (np.arange(1, len(table.cells) + 1).astype(str), table.cells)
    )
    if cells.shape[1] == 0:
        raise ValueError("Each line has one field. Separate fields with spaces, tabs or commas.")
    copies = copies_per_individual(labels, cells, layout)
    try:
        extra, each = locate_loci(cells, table.header, copies, layout)
    except ValueError as error:
        last = set(cells[:, cells.shape[1] // 2 :].ravel()) - {USUAL_MISSING}
        if layout.missing is None and (found := sorted(filter(CUSTOMARY.fullmatch, last))):
            hint = f"If {found[0]} means missing, also give --missing {found[0]}."
            raise ValueError(f"{error} {hint}") from None
        raise
    values, codes, used = _alleles(cells[:, extra:], table.lines, layout.missing_codes)
    first = np.cumsum(copies) - copies
    if each > 1:
        alleles = values.reshape(len(values), -1, each)
    else:
        copy = np.arange(copies.max())
        stacked = values[np.minimum(first[:, None] + copy, len(values) - 1)]
        alleles = np.where((copy < copies[:, None])[..., None], stacked, ABSENT).swapaxes(1, 2)
    populations = cells[first, 0].tolist() if extra else ()
    genotypes = Genotypes(alleles, labels[first].tolist(), populations, notes=table.notes)
    if layout.ploidy is None and alleles.shape[2] == 1 and np.median(codes) > _JOINED_ALLELES:
        raise ValueError(
            f"Values such as {codes[-1]:.0f} look like two alleles in one field. Give each its own."
        )
    # Naming only -9, or last a code that the file lacks, says that every other value is an allele.
    if layout.missing is None or (used and layout.missing_codes != (USUAL_MISSING,)):
        _refuse_suspects(alleles, codes, layout)
    return genotypes
