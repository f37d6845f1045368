"""The evidence for each number K of populations, from genotypes."""

from jti.apps.structure.assumptions import Assumptions
from jti.apps.structure.exact import exact_log_evidence
from jti.apps.structure.files.layout import Layout
from jti.apps.structure.files.readers import read_genotypes
from jti.apps.structure.genotypes import Genotypes
from jti.apps.structure.models import population_model
from jti.apps.structure.outputs import ancestry_plot
from jti.apps.structure.sweep import Sweep, sweep

__all__ = [
    "Assumptions",
    "Genotypes",
    "Layout",
    "Sweep",
    "ancestry_plot",
    "exact_log_evidence",
    "population_model",
    "read_genotypes",
    "sweep",
]
