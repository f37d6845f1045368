"""NumPyro models, unchanged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jti.frontends.numpyro.source import NumPyroSource
from jti.model.assembly import assemble
from jti.model.definition import Model
from jti.model.density import is_traced
from jti.support.errors import ModelError
from jti.support.families import UnknownRangeError

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Model:
    """A `Model` from a NumPyro model and the arguments to call it with.

    Latent sites make the prior. Observed sites and `factor` make the likelihood. Discrete latents
    are summed out. Arrays are traced, unless the model needs their values in Python.
    """
    if not callable(model):
        raise TypeError(f"model must be a NumPyro model function, not {type(model).__name__}.")
    try:
        return _convert(model, (args, kwargs))
    except (*_NEEDS_VALUES, UnknownRangeError):
        try:
            return _convert(partial(model, *args, **kwargs), ())
        except _NEEDS_VALUES as error:
            raise ModelError(
                f"The model applies NumPy or Python control flow to a latent: {error}"
            ) from error


def _convert(function: Callable[..., Any], inputs: tuple[Any, ...]) -> Model:
    """Traces the model once, so that its faults show now."""
    source = NumPyroSource(function)
    leaves, structure = jax.tree.flatten(inputs)

    def survey(arrays: dict[int, jax.Array]) -> None:
        source.survey(
            *jax.tree.unflatten(structure, [arrays.get(*pair) for pair in enumerate(leaves)])
        )

    jax.eval_shape(
        survey, {i: np.asarray(leaf) for i, leaf in enumerate(leaves) if is_traced(leaf)}
    )
    converted = assemble(source, function, inputs, normalized=bool(source.normalized))
    return replace(converted, improper=source.improper)
