"""Genotypes from PLINK's .bed, which stores a haploid call as a homozygote."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from jti.apps.structure.genotypes import ABSENT, MISSING, Genotypes
from jti.support.extras import require

_MALE, _FEMALE = 1, 2
_HUMAN_NUMBERS = {"23": "X", "24": "Y", "25": "XY", "26": "MT"}
_HAPLOID_HETEROZYGOSITY = 0.5  # share of a diploid's, which errors and the X's tips stay under


def _copies(chromosomes: np.ndarray, sexes: np.ndarray) -> np.ndarray:
    """By individual and locus."""
    male, female = (sexes == _MALE)[:, None], (sexes == _FEMALE)[:, None]
    on_x, on_y = chromosomes == "X", chromosomes == "Y"
    single = (on_x & male) | on_y | np.isin(chromosomes, ["M", "MT"])
    return np.where(on_y & female, 0, np.where(single, 1, 2))


def _named(chromosomes: np.ndarray, sexes: np.ndarray, dosages: np.ndarray) -> np.ndarray:
    """With names for PLINK's human numbers, except where they are another species' autosomes."""
    given = np.char.replace(np.char.upper(chromosomes), "CHR", "")
    if any(name.isdecimal() and int(name) > 26 for name in set(given)) or "X" in given:
        return given
    names = np.array([_HUMAN_NUMBERS.get(name, name) for name in given])
    for number in _HUMAN_NUMBERS:
        calls = np.ma.masked_invalid(dosages[:, given == number])
        single = (_copies(names[given == number], sexes) < 2) & ~np.ma.getmaskarray(calls)
        if single.any():
            shares = calls.mean(0).filled(0) / 2
            if_diploid = single.sum(0) @ (2 * shares * (1 - shares))
            if (calls.data[single] == 1).sum() > _HAPLOID_HETEROZYGOSITY * if_diploid + 1:
                return given
    return names


def read_bed(path: Path) -> Genotypes:
    with require("bed_reader", "structure").open_bed(path) as bed:
        try:
            dosages, sexes, chromosomes = bed.read(), bed.sex, bed.chromosome
        except ValueError as error:
            raise ValueError(f"Cannot read {path} with its .bim and .fam: {error}") from error
        genotypes = Genotypes.from_dosages(
            dosages, labels=bed.iid.tolist(), populations=bed.fid.tolist()
        )
    chromosomes = _named(chromosomes, sexes, dosages)
    copies, alleles, notes = _copies(chromosomes, sexes), genotypes.alleles, []
    impossible = (copies == 1) & (dosages == 1)
    alleles[impossible] = MISSING
    alleles[np.arange(2) >= copies[..., None]] = ABSENT
    if (copies < 2).any():
        notes.append(
            f"Calls on a male's X, on Y and on MT count once, at {(copies < 2).any(0).sum():,} "
            f"loci. Heterozygous ones taken as missing: {impossible.sum():,}."
        )
    if "X" in chromosomes and (unsexed := (~np.isin(sexes, [_MALE, _FEMALE])).sum()):
        notes.append(f"Individuals with no sex in the .fam file, and so two X copies: {unsexed:,}.")
    return replace(genotypes, alleles=alleles, notes=notes)
