"""A `Model` whose tree of priors is empty, or has discrete members to sum out."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jti.model import scoring
from jti.model.assembly import Values, assemble
from jti.model.coordinates import chart_of
from jti.model.definition import Model, Prior, scalar
from jti.model.summing import (
    MAX_ASSIGNMENTS,
    Domain,
    count_assignments,
    draw_assignment,
    key_of,
    sum_out,
)
from jti.support.errors import ModelError
from jti.support.families import is_distribution, is_normalized, require_proper, values_of


def with_continuous_state(model: Model) -> Model:
    """The model itself, unless the built-in kernels would have nothing that they can move."""
    if model.kernel or isinstance(model.prior, Prior):
        return model
    parts = jax.tree.leaves(model.prior, is_leaf=is_distribution)
    if parts and not any(map(_is_discrete, parts)):
        return model
    source = _SummedPrior(model)
    normalized = all(map(is_normalized, source.continuous.values()))
    # The priors are constants of the trace, so only models without any can be equal.
    identity = source if parts else (id(model.log_likelihood), source.structure)
    return assemble(source, identity, model.args, normalized=normalized)


def _is_discrete(part: Any) -> bool:
    return is_distribution(part) and part.support is not None and part.support.is_discrete


class _SummedPrior:
    def __init__(self, model: Model) -> None:
        self.log_likelihood = model.log_likelihood
        self.structure: Any
        named, self.structure = jax.tree.flatten_with_path(model.prior, is_leaf=is_distribution)
        self.parts = {f"params{jax.tree_util.keystr(path)}": part for path, part in named}
        self.continuous, self.domains = {}, {}
        for (key, part), (path, _) in zip(self.parts.items(), named):
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "the parameter"
            summable = _is_discrete(part) and part.has_enumerate_support
            require_proper(name, part, continuous=not summable)
            if summable:
                self.domains[key] = Domain(values_of(name, part), part.shape())
            else:
                self.continuous[key] = part
            if count_assignments(self.domains) > MAX_ASSIGNMENTS:
                raise ModelError(
                    f"The prior of {name} is discrete, with more than {MAX_ASSIGNMENTS:,} joint "
                    "values to sum over. Give the model a jti.Kernel that can move it."
                )

    def _params(self, free: Values, assignment: Values) -> Any:
        values = {name: chart_of(part).value(free[name]) for name, part in self.continuous.items()}
        return self.structure.unflatten(map((values | assignment).get, self.parts))

    def _joint(
        self, free: Values, args: tuple[Any, ...], jacobian: bool, assignment: Values
    ) -> tuple[Array, Array]:
        terms = [scoring.log_prob(self.parts[name], value) for name, value in assignment.items()]
        for name, part in self.continuous.items():
            chart, point = chart_of(part), free[name]
            terms.append(
                chart.log_density(point) if jacobian else part.log_prob(chart.value(point))
            )
        log_likelihood = self.log_likelihood(self._params(free, assignment), *args)
        log_prior = sum(map(jnp.sum, terms), jnp.zeros(()))
        return log_prior, scalar("log_likelihood", log_likelihood, log_prior.dtype)

    def sample(self, key: Array, *_: Any) -> Values:
        keys = jax.random.split(key, len(self.continuous))
        pairs = zip(self.continuous.items(), keys)
        return {name: chart_of(part).draw(key, part.batch_shape) for (name, part), key in pairs}

    def terms(self, free: Values, *args: Any, jacobian: bool = True) -> tuple[Array, Array]:
        return sum_out(partial(self._joint, free, args, jacobian), self.domains)

    def report(self, free: Values, *args: Any) -> Any:
        joint = partial(self._joint, free, args, True)
        return self._params(free, draw_assignment(key_of(free), joint, self.domains))

    def reported_log_prob(self, draw: Any, *_: Any) -> Array:
        leaves = self.structure.flatten_up_to(draw)
        return sum(map(scoring.log_prob_of_draw, self.parts.values(), leaves), jnp.zeros(()))

    def factors(self, free: Values, *args: Any) -> Values:
        return {}

    def observed(self, *_: Any) -> None:
        return None
