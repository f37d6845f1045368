"""Genotypes in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

MISSING = -1
ABSENT = -2  # pads an individual of lower ploidy


@dataclass(frozen=True, eq=False, repr=False)
class Genotypes:
    """Gene copies, shaped (individuals, loci, ploidy).

    An allele is any integer from 0, a missing copy is -1, and -2 pads a lower ploidy.
    """

    alleles: np.ndarray
    labels: Sequence[str] = ()
    populations: Sequence[str] = ()  # for the output only; the model never sees them
    known_alleles: int = 0  # alleles below this number count at every locus, even if unseen
    notes: Sequence[str] = ()  # what the reader left out or changed

    def __post_init__(self) -> None:
        alleles = np.asarray(self.alleles)
        if alleles.ndim != 3 or alleles.dtype.kind not in "iu" or (alleles < ABSENT).any():
            raise ValueError(
                "alleles must be integers from -2, shaped (individuals, loci, ploidy)."
            )
        if not (alleles >= 0).any():
            raise ValueError("There are no genotypes: every gene copy is missing.")
        object.__setattr__(self, "alleles", alleles.astype(np.int64))
        for name, default in (
            ("labels", range(1, len(alleles) + 1)),
            ("populations", [1] * len(alleles)),
        ):
            values = getattr(self, name)
            if len(values) not in (0, len(alleles)):
                raise ValueError(f"There are {len(alleles)} individuals but {len(values)} {name}.")
            object.__setattr__(self, name, tuple(map(str, values if len(values) else default)))

    @classmethod
    def from_dosages(cls, dosages: Any, ploidy: int = 2, **names: Any) -> Genotypes:
        """From biallelic counts shaped (individuals, loci), with NaN for a missing genotype."""
        dosages = np.asarray(dosages, float)[..., None]
        if not np.all(np.isnan(dosages) | np.isin(dosages, range(ploidy + 1))):
            raise ValueError(f"Dosages must be whole numbers from 0 to {ploidy}, or NaN.")
        return cls(np.where(np.isnan(dosages), MISSING, np.arange(ploidy) < dosages), **names)

    @cached_property
    def numbered(self) -> tuple[np.ndarray, np.ndarray]:
        """Each copy's index among all the alleles seen (-1 if none), and each allele's locus."""
        seen, span = self.alleles >= 0, max(self.alleles.max() + 1, self.known_alleles)
        first = span * np.arange(self.alleles.shape[1])[:, None]
        codes = self.alleles + first
        distinct = np.union1d(codes[seen], first + np.arange(self.known_alleles))
        indices = np.where(seen, np.searchsorted(distinct, codes), -1)
        return indices, distinct // span

    @cached_property
    def counts(self) -> np.ndarray:
        """A row for each individual: its copies of each allele, then its copies at each locus."""
        indices, loci = self.numbered
        by_allele = np.stack([np.bincount(row[row >= 0], minlength=len(loci)) for row in indices])
        return np.hstack([by_allele, (indices >= 0).sum(2)]).astype(np.float32)

    def dirichlet(self, concentration: float) -> tuple[np.ndarray, np.ndarray]:
        """For each column of `counts`, its prior count and the sign of its log-gamma term."""
        loci = self.numbered[1]
        sizes = np.maximum(np.bincount(loci, minlength=self.alleles.shape[1]), 1)
        signs = np.repeat([1.0, -1.0], [len(loci), len(sizes)])
        return concentration * np.append(np.ones(len(loci)), sizes), signs

    @property
    def missing_share(self) -> np.ndarray:
        """By individual."""
        return (self.alleles == MISSING).sum((1, 2)) / np.maximum(
            (self.alleles != ABSENT).sum((1, 2)), 1
        )

    def __repr__(self) -> str:
        individuals, loci, ploidy = self.alleles.shape
        mixed = "up to " if (self.alleles == ABSENT).any() else ""
        missing = (self.alleles == MISSING).sum() / (self.alleles != ABSENT).sum()
        size = f"{individuals} individuals, {loci} loci, ploidy {mixed}{ploidy}"
        return "\n  ".join([f"{size}, {missing:.1%} missing", *self.notes])
