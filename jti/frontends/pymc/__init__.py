"""PyMC models, converted to JAX by PyTensor."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jti.model.assembly import assemble
from jti.model.definition import Model
from jti.support.extras import require


def from_pymc(model: Any) -> Model:
    """A `Model` from a PyMC or Bambi model.

    Free variables make the prior. Observed variables and Potentials make the likelihood. Discrete
    free variables are summed out. A prior that a transform restricts, as `ordered` does, is
    normalised over what remains.

    The result follows `pm.set_data`, until the same model is converted again with other data.
    """
    pymc = require("pymc", "pymc")
    from jti.frontends.pymc.source import source_of

    if type(model).__module__.startswith("bambi."):
        if not model.built:
            model.build()
        model = model.backend.model
    if not isinstance(model, pymc.Model):
        raise TypeError(f"model must be a pymc.Model, not {type(model).__name__}.")
    source = source_of(model)
    converted = assemble(source, source, (), normalized=source.normalized)
    return replace(converted, labels=source.labels, improper=source.converted.improper)
