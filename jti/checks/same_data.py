"""Refusing to compare models of different data, where the shorter data set would always win."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np

from jti.model.assembly import AssembledModel
from jti.model.definition import Model
from jti.model.density import as_jax
from jti.support.errors import ModelError

# Data that one model holds in float32 and another in float64 are still the same.
_ROUNDING = 1e-6


def require_same_data(models: Mapping[Hashable, Model]) -> None:
    """Compares the observed numbers of those models that show them, in any order or grouping."""
    known = {}
    for name, model in models.items():
        if not isinstance(model, AssembledModel):
            continue
        try:
            data = model.observed(*as_jax(model.args))
        except ModelError:  # which the model's own run reports
            continue
        if data is not None:
            known[name] = data
    names = list(known)
    for name in names[1:]:
        first, data = known[names[0]], known[name]
        if first.shape != data.shape:
            difference = f"{first.size:,} and {data.size:,} observations"
        elif not np.allclose(first, data, rtol=_ROUNDING, atol=0):
            difference = "different observed values"
        else:
            continue
        raise ModelError(
            f"The models {names[0]!r} and {name!r} have {difference}, so their evidences cannot be "
            "compared. Give them the same rows or, if one has a transformed response with its "
            "Jacobian, or some data in a factor, pass check_data=False."
        )
