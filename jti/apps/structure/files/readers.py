"""Genotypes from a file of any supported kind."""

from __future__ import annotations

import os
from pathlib import Path

from jti.apps.structure.files.bed import read_bed
from jti.apps.structure.files.layout import Layout
from jti.apps.structure.files.text import read_text
from jti.apps.structure.files.vcf import read_vcf
from jti.apps.structure.genotypes import Genotypes


def read_genotypes(path: str | os.PathLike[str], layout: Layout | None = None) -> Genotypes:
    """Reads VCF or PLINK bed, by the file's ending, and otherwise a text table."""
    path, layout = Path(path), layout or Layout()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    name = path.name.lower()
    if not name.endswith((".vcf", ".vcf.gz", ".vcf.bgz", ".bcf", ".bed")):
        return read_text(path, layout)
    if layout != Layout():
        raise ValueError(f"Layout settings apply only to text files, not to {path.name}.")
    return read_bed(path) if name.endswith(".bed") else read_vcf(path)
