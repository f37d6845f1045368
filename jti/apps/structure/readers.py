"""Genotypes from a file of any supported kind."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from jti.apps.structure.genotypes import ABSENT, Genotypes
from jti.apps.structure.text_files import Layout, read_text
from jti.support.extras import require


def read_genotypes(path: str | os.PathLike[str], layout: Layout | None = None) -> Genotypes:
    """Reads VCF or PLINK bed, by the file's ending, and otherwise STRUCTURE or MavericK text."""
    path, layout = Path(path), layout or Layout()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    name = path.name.lower()
    if not name.endswith((".vcf", ".vcf.gz", ".vcf.bgz", ".bcf", ".bed")):
        return read_text(path, layout)
    if layout != Layout():
        raise ValueError(f"Layout settings apply only to text files, not to {path.name}.")
    return _read_bed(path) if name.endswith(".bed") else _read_vcf(path)


def _read_vcf(path: Path) -> Genotypes:
    cyvcf2 = require("cyvcf2", "structure")
    try:
        reader = cyvcf2.VCF(str(path))
        # cyvcf2 codes missing and absent copies as we do; its last column is the phasing.
        loci = (
            [variant.genotype.array()[:, :-1].copy() for variant in reader]
            if reader.samples
            else []
        )
    except Exception as error:  # cyvcf2 raises bare Exceptions
        raise ValueError(f"Cannot read {path} as VCF with genotypes: {error}") from error
    if not loci:
        raise ValueError(f"{path} has no genotypes.")
    alleles = np.full(
        (len(reader.samples), len(loci), max(locus.shape[1] for locus in loci)), ABSENT
    )
    for index, locus in enumerate(loci):
        alleles[:, index, : locus.shape[1]] = locus
    return Genotypes(alleles, reader.samples)


def _read_bed(path: Path) -> Genotypes:
    with require("bed_reader", "structure").open_bed(path) as bed:
        return Genotypes.from_dosages(
            bed.read(), labels=bed.iid.tolist(), populations=bed.fid.tolist()
        )
