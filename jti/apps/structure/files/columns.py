"""Which rows of a table make an individual, and which columns a locus."""

from __future__ import annotations

import itertools
import re

import numpy as np
from scipy.special import gammaln, pdtr

from jti.apps.structure.files.fields import INTEGER, is_gap
from jti.apps.structure.files.layout import USUAL_MISSING, Layout, ambiguous

_METADATA_NAME = re.compile(
    r"pop(ulation)?[ _.]?(id|data|flag|name)?|ploidy|flag|locdata|phenotype|sex|site|region|year"
    r"|age|lat(itude)?|long?(itude)?",
    re.IGNORECASE,
)
_COPY_SUFFIX = re.compile(r"[ ._-]?[1-8a-h]$", re.IGNORECASE)
_PLOIDIES = (2, 1, 3, 4, 6)
_MAX_UNNAMED_EXTRA = 4  # STRUCTURE's own: population, flag, location and phenotype
_SURPRISE = 7  # nats, a chance of about one in 1,000
_BEYOND_CHANCE = 3  # standard errors, for the columns to overrule a header
_BOTH_FLAGS = "--extra-columns and --ploidy"


def copies_per_individual(labels: np.ndarray, cells: np.ndarray, layout: Layout) -> np.ndarray:
    """How many rows each individual has."""
    if layout.rows == "individual":
        return np.ones(len(cells), int)
    runs = np.array([len(list(group)) for _, group in itertools.groupby(labels)])
    if (
        layout.labels
        and any(np.array_equal(column, np.repeat(runs, runs).astype(str)) for column in cells.T[:2])
        and runs.max() > 1
    ):
        return runs  # MavericK's ploidy column, which may vary
    if layout.rows == "copy" and (layout.ploidy or not layout.labels):
        ploidy = layout.ploidy or 2
        if len(cells) % ploidy or (runs.max() > 1 and (runs % ploidy).any()):
            raise ValueError(f"The rows do not come in groups of {ploidy}, one for each gene copy.")
        return np.full(len(cells) // ploidy, ploidy)
    if (
        np.ptp(runs)
        or len(set(labels)) < len(runs)
        or runs[0] not in (1, layout.ploidy or min(runs[0], 8))
    ):
        odd = labels[np.cumsum(runs)[np.argmax(runs != np.median(runs))] - 1]
        raise ambiguous(
            f"labels such as '{odd}' do not repeat once for each gene copy", "--rows and --ploidy"
        )
    return runs


def _extra_by_heterozygosity(
    cells: np.ndarray, copies: np.ndarray, known: int, missing: tuple[str, ...]
) -> int:
    """With a row per copy, a locus differs within some individual and a population never does."""
    first = np.cumsum(copies) - copies
    # A flag or a population may well be 0, so only other codes suggest a locus.
    marks = [code for code in missing if not code.isdecimal()] + [USUAL_MISSING]
    scored = ~np.isin(cells, [field for field in np.unique(cells) if is_gap(field, marks)])
    leading = np.repeat(first, copies)
    mixed = ((cells != cells[leading]) & scored & scored[leading]).sum(0)
    counts = [np.unique(one[on], return_counts=True)[1] for one, on in zip(cells.T, scored.T)]
    diversity = np.array([(n.sum() ** 2 - n @ n) / max(int(n.sum()), 1) ** 2 for n in counts])
    for extra in range(known, cells.shape[1] - 1):
        column, rest = cells[first, extra][scored[first, extra]], slice(extra + 1, None)
        whole = scored[:, extra].all()
        if diversity[extra] == 0:
            if (known and whole) or (not whole and any(cells[:, extra])):
                return extra  # as a locus it adds nothing to the evidence
            continue
        expected = diversity[extra] * mixed[rest].sum() / max(diversity[rest].sum(), 1e-9)
        expected *= scored[:, extra].mean() / max(scored[:, rest].mean(), 1e-9)
        too_few = mixed[extra] <= 1 and pdtr(mixed[extra], expected) < np.exp(-_SURPRISE)
        unlike_a_locus = too_few or (mixed[extra] == 0 and _in_blocks(column))
        spotless = whole and mixed[extra] == 0
        if not unlike_a_locus and (known or not spotless):
            return extra
        if not (unlike_a_locus and spotless):
            raise ambiguous(
                f"column {extra + 2} could be a population or a locus", "--extra-columns"
            )
    return max(known, cells.shape[1] - 1)


def _in_blocks(column: np.ndarray) -> bool:
    """Whether values come in unbroken runs, as a locus would by chance under one time in 1,000."""
    _, sizes = np.unique(column, return_counts=True)
    runs = 1 + np.count_nonzero(column[1:] != column[:-1])
    chance = gammaln(len(sizes) + 1) + gammaln(sizes + 1).sum() - gammaln(len(column) + 1)
    return bool(runs == len(sizes) and chance < -_SURPRISE)


def _overlaps(cells: np.ndarray) -> np.ndarray:
    """The share of their values that each two neighbouring columns have in common."""
    sets = [set(column) for column in cells.T]
    return np.array(
        [len(one & other) / len(one | other) for one, other in itertools.pairwise(sets)]
    )


def _come_in_groups(cells: np.ndarray, ploidy: int, errors: float = 0) -> bool:
    """Whether each `ploidy` columns share their alleles, by over `errors` standard errors."""
    overlap = _overlaps(cells)
    within = np.arange(len(overlap)) % ploidy < ploidy - 1
    if cells.shape[1] % ploidy or within.all() or not within.any():
        return False
    inside, between = overlap[within], overlap[~within]
    chance = np.sqrt(inside.var() / len(inside) + between.var() / len(between))
    return bool(
        overlap[0] > 0.6 * np.median(inside)
        and inside.mean() - between.mean() > max(0.15, errors * chance)
    )


def _require_groups(cells: np.ndarray, ploidy: int, titled: bool) -> None:
    # The columns of a tetraploid pair up too.
    wider = [count for count in _PLOIDIES if count > ploidy and count % ploidy == 0]
    # Columns that each have a name of their own may each be a haploid locus.
    if not _come_in_groups(cells, ploidy, _BEYOND_CHANCE * titled) or any(
        _only_in_groups(cells, n) for n in wider
    ):
        raise ambiguous(
            "nothing shows where the loci begin, or how many columns each has", _BOTH_FLAGS
        )


def _only_in_groups(cells: np.ndarray, ploidy: int) -> bool:
    """Whether columns come in groups of `ploidy`, with no break inside them."""
    if not _come_in_groups(cells, ploidy, _BEYOND_CHANCE):
        return False
    overlap = _overlaps(cells)
    *inside, between = (overlap[place::ploidy].mean() for place in range(ploidy))
    return bool(min(inside) > (max(inside) + between) / 2 + 0.1)


def _extra_by_pairing(cells: np.ndarray, known: int, ploidy: int, titled: bool) -> int:
    """With a row per individual and no locus names, a locus's columns share their alleles."""
    extra = known
    while extra < cells.shape[1] - 1 and _in_blocks(cells[:, extra]):
        extra += 1
    extra += (cells.shape[1] - extra) % ploidy == 1 and len(set(cells[:, extra])) == 1
    _require_groups(cells[:, extra:], ploidy, titled)
    return extra


def _name_one_locus_each(titles: list[str], each: int) -> bool:
    """Whether titles run "A, , B, ", "A, A, B, B", "A, A.1, B, B.1" or "Aa, Ab, Ba, Bb"."""
    endings, stems = set(), []
    for start in range(0, len(titles), each):
        first, *rest = titles[start : start + each]
        stem = first if all(name.startswith(first) for name in rest if name) else None
        stem = stem or _COPY_SUFFIX.sub("", first)
        if not stem or any(
            name and stem not in (name, _COPY_SUFFIX.sub("", name)) for name in rest
        ):
            return False
        stems.append(stem)
        endings.add(tuple(name.removeprefix(stem) for name in (first, *rest)))
    numbered = any(endings.copy().pop())  # "L1, L2" alone could as well be two loci
    return len(endings) == 1 and len(set(stems)) == len(stems) > numbered


def _by_titles(titles: list[str], known: int, ploidy: int | None) -> tuple[int, int] | None:
    """The extra columns and the ploidy, if a header over every column marks out the loci."""
    for extra in range(known, min(known + _MAX_UNNAMED_EXTRA + 1, len(titles))):
        for each in [ploidy] if ploidy else sorted(_PLOIDIES, reverse=True):
            whole = each > 1 and (len(titles) - extra) % each == 0
            if whole and _name_one_locus_each(titles[extra:], each):
                return extra, each
    return None


def _by_count(cells: np.ndarray, names: list[str], each: int | None) -> tuple[int, int]:
    """The extra columns and the columns for each locus, from the number of locus names."""
    width = cells.shape[1]
    if each != 1 and (found := _by_titles(names, 0, each)) and found[0] == 0:
        return width - len(names), found[1]
    names = [name for name, _ in itertools.groupby(names)]
    fitting = [
        count
        for count in ([each] if each else _PLOIDIES)
        if 0 <= width - count * len(names) <= _MAX_UNNAMED_EXTRA
    ]
    if len(fitting) != 1:
        raise ambiguous(
            f"the header's {len(names)} names do not settle the {width} columns", _BOTH_FLAGS
        )
    return width - fitting[0] * len(names), fitting[0]


def _look_like_loci(names: list[str]) -> bool:
    """Most locus names have a digit, and most words of a title have none."""
    return 2 * sum(any(map(str.isdigit, name)) for name in names) >= len(names)


def _refuse_lost_loci(extras: np.ndarray, copies: np.ndarray, names: list[str]) -> None:
    """The words of a title can pass for too few locus names, which would leave loci out."""
    if copies.max() > 1:
        lost = (extras != np.repeat(extras[np.cumsum(copies) - copies], copies, 0)).any()
    else:
        varied = np.array([len(set(one)) > 1 and not _in_blocks(one) for one in extras.T], bool)
        differ = (extras[:, 1:] != extras[:, :-1]).any(0)
        lost = (varied[1:] & varied[:-1] & differ & (_overlaps(extras) > 0.5)).any()
        lost |= varied.any() and not _look_like_loci(names)
    if lost:
        raise ambiguous("the header names fewer loci than the columns seem to hold", _BOTH_FLAGS)


def _refuse_other_ploidy(loci: np.ndarray, each: int, names: list[str]) -> None:
    """A ploidy that comes from counting names must not contradict the columns."""
    if each > 1 and _only_in_groups(loci, each):
        return
    if each > 2 and not _look_like_loci(names):
        raise ambiguous(f"the header may be a title, or name loci of ploidy {each}", _BOTH_FLAGS)
    for count in _PLOIDIES:
        if count not in (1, each) and _only_in_groups(loci, count):
            raise ambiguous(
                f"the header implies a ploidy of {each}, but the columns come in {count}s",
                _BOTH_FLAGS,
            )


def _leading_text(cells: np.ndarray, missing: tuple[str, ...]) -> int:
    """How many columns at the start hold something, but no allele."""
    for count, column in enumerate(cells.T):
        fields = [field for field in set(column) if not is_gap(field, missing)]
        if not fields or any(map(INTEGER.fullmatch, fields)):
            return count
    return cells.shape[1]


def locate_loci(
    cells: np.ndarray, header: list[str], copies: np.ndarray, layout: Layout
) -> tuple[int, int]:
    """The number of extra columns, and the number of columns for each locus."""
    width, by_copy = cells.shape[1], copies.max() > 1 or layout.rows == "copy"
    extra, each = layout.extra_columns, 1 if by_copy else layout.ploidy
    known, names = _leading_text(cells, layout.missing_codes), [name for name in header if name]
    titles: list[str] = []
    if len(names) >= width:  # the header names every column
        titles, names = names[-width:], []
    elif not by_copy and len(header) >= width and not all(header[2:]):  # or each locus's first
        titles = [*header, ""][layout.labels : width + layout.labels]
    while known < len(titles) and _METADATA_NAME.fullmatch(titles[known]):
        known += 1
    if names and header[0] and len(names) > 1 and _METADATA_NAME.fullmatch(names[1]):
        names = names[1:]  # the label's title
    names = list(itertools.dropwhile(_METADATA_NAME.fullmatch, names))
    marked = None if by_copy else _by_titles(titles, extra or known, each)
    if marked and extra in (None, marked[0]):
        _refuse_lost_loci(cells[:, extra or known : marked[0]], copies, [])
        extra, each = marked
    elif extra is None and names:
        counted, columns = _by_count(cells, names, each)
        _refuse_lost_loci(cells[:, known:counted], copies, names)
        known = max(known, counted)
        if each is None:
            _refuse_other_ploidy(cells[:, known:], columns, names)
        extra, each = known if known or not by_copy else None, columns
    elif extra is not None and each is None:
        count = len(list(itertools.groupby(names)))
        if count and (width - extra) % count == 0 and extra < width:
            each = (width - extra) // count
            _refuse_other_ploidy(cells[:, extra:], each, names)
        else:
            _require_groups(cells[:, extra:], 2, bool(titles))
    if extra is None and copies.max() > 1:
        extra = _extra_by_heterozygosity(cells, copies, known, layout.missing_codes)
    elif extra is None:
        extra = _extra_by_pairing(cells, known, each or 2, bool(titles))
    if extra >= width or (width - extra) % (each or 2):
        raise ValueError(
            f"{width - extra} columns after the label and {extra} more cannot hold loci of "
            f"{each or 2} columns each. Alleles must be whole numbers, one in each field."
        )
    if layout.extra_columns is None and (
        stray := next(filter(_METADATA_NAME.fullmatch, titles[extra:]), None)
    ):
        raise ambiguous(f"the column '{stray}' lies among the loci", "--extra-columns, or move it")
    return extra, each or 2
