"""Making a `Model` from what a front end, or another source, can compute."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array
from jax.scipy.stats import norm

from jti.model.definition import Model, Prior
from jti.model.tracing import traced_once

Values = dict[str, Array]
# A model with no continuous variable gets this standard normal one, which the likelihood ignores.
_SPARE = ""


class Source(Protocol):
    """A model in another form. `free` holds its continuous variables, unconstrained."""

    def sample(self, key: Array, *args: Any) -> Values: ...

    def terms(self, free: Values, *args: Any, jacobian: bool = True) -> tuple[Array, Array]:
        """The log prior and the log likelihood, with the discrete variables summed out."""

    def report(self, free: Values, *args: Any) -> Any: ...

    def reported_log_prob(self, draw: Any, *args: Any) -> Array: ...

    def factors(self, free: Values, *args: Any) -> Values:
        """The terms that are added to the log density by hand."""

    def observed(self, *args: Any) -> np.ndarray | None:
        """All the observed numbers in increasing order, or None if they cannot be told."""


@dataclass(frozen=True, eq=False, kw_only=True)
class AssembledModel(Model):
    """A model that also knows its data and, as `to_arviz` takes them, the labels of its axes."""

    observed: Callable[..., np.ndarray | None]
    factors: Callable[..., Values]
    labels: Callable[[], dict[str, Any]] = dict
    improper: dict[str, str] = field(default_factory=dict)  # forms of priors that have stand-ins


def labels_of(model: Model) -> dict[str, Any]:
    return model.labels() if isinstance(model, AssembledModel) else {}


@dataclass(frozen=True)
class _Part:
    """One function of a source. Those with one identity are equal, and share compilations."""

    identity: Hashable
    name: str
    function: Callable[..., Any] = field(compare=False)

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def assemble(
    source: Source, identity: Hashable, args: tuple[Any, ...], *, normalized: bool
) -> AssembledModel:
    def sample(key: Array, *args: Any) -> Values:
        return source.sample(key, *args) or {_SPARE: jax.random.normal(key)}

    def log_prob(free: Values, *args: Any) -> Array:
        spare = norm.logpdf(free[_SPARE]) if _SPARE in free else 0
        return traced_once(source.terms, free, *args)[0] + spare

    def log_likelihood(free: Values, *args: Any) -> Array:
        return traced_once(source.terms, free, *args)[1]

    def log_jacobian(free: Values, *args: Any) -> Array:
        without = source.terms(free, *args, jacobian=False)[0]
        return traced_once(source.terms, free, *args)[0] - without

    def part(function: Callable[..., Any]) -> _Part:
        return _Part(identity, function.__name__, function)

    prior = Prior(
        part(log_prob),
        part(sample),
        normalized=normalized,
        report=part(source.report),
        reported_log_prob=part(source.reported_log_prob),
        log_jacobian=part(log_jacobian),
    )
    return AssembledModel(
        prior, part(log_likelihood), args, observed=source.observed, factors=source.factors
    )
