"""Finding values that may stand for missing data, so that none is silently an allele."""

from __future__ import annotations

import re

import numpy as np

from jti.apps.structure.genotypes import MISSING

CUSTOMARY = re.compile(r"-\d+|0|9+")
APART = 4  # times a locus's widest gap between alleles, beyond which a customary code is none
FAR = 2  # times a locus's range of alleles, beyond which any other value is none
FAR_SHARE = 0.25  # and as a share of their size, for fragment lengths
SEVERAL_LOCI = 3  # a stray allele belongs to one locus, and a code to any
ENOUGH_HETEROZYGOTES = 4  # expected of an allele, for their absence to mean something
TOO_FEW = 0.3  # share of those expected; structure alone seldom takes so many away
MOST = 0.9  # of SNPs have two alleles
SNP_SHARE = 0.25  # of SNPs hold any one nucleotide, at the least


class _Values:
    """Where each of a file's values occurs. `alleles` index the sorted `codes`."""

    def __init__(self, alleles: np.ndarray, codes: np.ndarray) -> None:
        self.alleles, self.codes = alleles, codes
        places = alleles + len(codes) * np.arange(alleles.shape[1])[:, None]
        counts = np.bincount(places[alleles >= 0], minlength=alleles.shape[1] * len(codes))
        self.counts = counts.reshape(-1, len(codes))  # by locus and value
        self.sizes = (self.counts > 0).sum(1)  # values by locus

    def distances(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """By locus, whether the value lies apart from the others there, and whether far apart."""
        others = np.where(self.counts > 0, self.codes, np.nan)
        others[:, index] = np.nan
        rising = np.fmax.accumulate(others, 1)
        low, high = np.fmin.reduce(others, 1), rising[:, -1]
        widest = np.fmax.reduce(np.diff(rising, axis=1), 1, initial=0)
        gap = np.maximum(low - self.codes[index], self.codes[index] - high)
        # With one other allele to go by, the file's own spacing sets the scale.
        usual = np.median(widest[widest > 0]) if (widest > 0).any() else 1
        apart = gap > APART * np.where(widest > 0, np.minimum(widest, 2 * usual), usual)
        far = gap > np.maximum(FAR * (high - low), FAR_SHARE * np.abs(high))
        return apart, apart & far

    def heterozygotes(self, index: int) -> tuple[int, bool]:
        """How many hold the value, and whether far more would if it mixed as the others do."""
        holds = self.counts[:, index] > 0
        alleles, counts = self.alleles[:, holds], self.counts[holds]
        ploidy = alleles.shape[2]
        carries, scored = (alleles == index).any(2), alleles >= 0
        mixed = ((alleles != alleles[..., :1]) & scored).any(2) & scored[..., 0]
        whole = scored.all(2)
        share = counts[:, index] / counts.sum(1)
        expected = whole.sum(0) @ (1 - share**ploidy - (1 - share) ** ploidy)
        others = np.delete(counts, index, 1)
        rest = others / np.maximum(others.sum(1, keepdims=True), 1)
        possible = (whole & ~carries).sum(0) @ (1 - (rest**ploidy).sum(1))
        outbreeding = min((mixed & ~carries).sum() / possible, 1) if possible > 1e-9 else 0
        seen, expected = int((mixed & carries).sum()), expected * outbreeding
        return seen, bool(expected >= ENOUGH_HETEROZYGOTES and seen < TOO_FEW * expected)

    def only_pads(self, index: int) -> bool:
        """Whether, in mixed genotypes, the value always comes after the others."""
        is_it, is_other = self.alleles == index, (self.alleles != index) & (self.alleles >= 0)
        before, after = is_it[..., :-1] & is_other[..., 1:], is_other[..., :-1] & is_it[..., 1:]
        return bool(after.any() and not before.any())

    def is_remote(self, index: int) -> bool:
        """Whether the value is on another scale than all the rest of the file."""
        code, others = self.codes[index], np.delete(self.codes, index)
        above, below = code > FAR * (others.max() + 1), 0 < FAR * (code + APART) < others.min()
        return len(others) > 1 and bool(above or below)

    def is_suspect(self, index: int, has_gaps: bool) -> bool:
        if not (self.sizes[self.counts[:, index] > 0] > 1).any():
            return False  # alone at its loci, it adds nothing to the evidence either way
        if CUSTOMARY.fullmatch(f"{self.codes[index]:.0f}"):
            return self.is_remote(index) or self._fails_as_allele(index, has_gaps)
        return self.is_remote(index) or self._behaves_as_code(index, has_gaps)

    def _behaves_as_code(self, index: int, has_gaps: bool) -> bool:
        """An unusual value is an allele, unless the file shows otherwise."""
        holds, sizes = self.counts[:, index] > 0, self.sizes
        far = self.distances(index)[1][holds]
        if not (far.any() or index in (0, len(self.codes) - 1)):
            return False
        seen, unmixed = self.heterozygotes(index)
        if far.mean() > 0.5:
            return bool(far.sum() >= SEVERAL_LOCI or (seen == 0 and (sizes[holds] > 2).any()))
        return bool(unmixed and seen == 0 and holds.sum() >= SEVERAL_LOCI and not has_gaps)

    def _fails_as_allele(self, index: int, has_gaps: bool) -> bool:
        """A customary code is no allele, unless the file shows otherwise."""
        holds, sizes = self.counts[:, index] > 0, self.sizes
        code, (apart, far) = self.codes[index], self.distances(index)
        seen, unmixed = self.heterozygotes(index)
        company = holds & (sizes > 1)
        if unmixed or 2 * apart[company].sum() > company.sum() or (far[holds].any() and not seen):
            return True
        if 0 < index < len(self.codes) - 1:
            return False
        if code > 9 and 2 * apart[~holds].sum() > (~holds).sum():
            return False  # a fragment length, found only at the loci where it could be one
        common = holds.mean() >= SNP_SHARE or (has_gaps and code == 0)
        if (sizes[holds] <= 2).mean() >= MOST and common:
            return False  # one of the two alleles of SNPs
        mixes = seen >= 2 and not self.only_pads(index)
        if (sizes - holds).max() <= 2:  # a third value among SNPs
            return not (has_gaps and mixes)
        # It may begin or end a numbering of the alleles. One from 0 has a 0 at most loci.
        return not (has_gaps or (mixes and (code != 0 or holds.mean() >= 0.5)))


def suspect_codes(alleles: np.ndarray, codes: np.ndarray) -> list[int]:
    """The values that the file does not show to be alleles."""
    values, has_gaps = _Values(alleles, codes), bool((alleles == MISSING).any())
    return [int(code) for index, code in enumerate(codes) if values.is_suspect(index, has_gaps)]
