"""Genotypes from VCF and BCF."""

from __future__ import annotations

import gzip
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from jti.apps.structure.genotypes import ABSENT, Genotypes
from jti.support.extras import require

_ALLOWS_LEADING_PHASE = re.compile(rb"##fileformat=VCFv4\.[4-9]")
_LEADING_PHASE = re.compile(rb"\t[|/](?=[\d.])")
_GZIP = b"\x1f\x8b"


@contextmanager
def _for_htslib(path: Path) -> Iterator[Path]:
    """The file, or a copy without the phase marks that VCF 4.4 allows before a first allele."""
    with open(path, "rb") as file:
        opener = gzip.open if file.read(len(_GZIP)) == _GZIP else open
    with opener(path, "rb") as file:
        if not _ALLOWS_LEADING_PHASE.match(first := file.readline(100)):
            yield path
            return
        with tempfile.TemporaryDirectory() as folder:
            with open(copy := Path(folder) / "calls.vcf", "wb") as plain:
                plain.write(first)
                plain.writelines(_LEADING_PHASE.sub(b"\t", line) for line in file)
            yield copy


def read_vcf(path: Path) -> Genotypes:
    cyvcf2 = require("cyvcf2", "structure")
    loci: list[np.ndarray] = []
    skipped: Counter[str] = Counter()
    try:
        with _for_htslib(path) as readable, closing(cyvcf2.VCF(str(readable))) as reader:
            samples = reader.samples
            for variant in reader if samples else ():
                if variant.FILTER:  # None for PASS, and where no filter was applied
                    skipped["failed FILTER"] += 1
                elif "GT" not in variant.FORMAT:
                    skipped["had no GT"] += 1
                else:
                    # cyvcf2 codes missing and absent copies as we do; its last column is the phase.
                    loci.append(variant.genotype.array()[:, :-1].copy())
    except Exception as error:  # cyvcf2 raises bare Exceptions
        place = f" after {done} records" if (done := len(loci) + skipped.total()) else ""
        raise ValueError(f"Cannot read {path} as VCF with genotypes{place}: {error}") from error
    notes = [f"Records left out because they {why}: {count:,}." for why, count in skipped.items()]
    if not loci:
        raise ValueError(" ".join([f"{path} has no genotypes.", *notes]))
    alleles = np.full((len(samples), len(loci), max(locus.shape[1] for locus in loci)), ABSENT)
    for index, locus in enumerate(loci):
        alleles[:, index, : locus.shape[1]] = locus
    return Genotypes(alleles, samples, notes=notes)
