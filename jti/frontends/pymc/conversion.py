"""A PyMC model with fixed data, as JAX functions of its transformed continuous variables."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
from jax import Array
from pytensor.graph import Variable, ancestors
from pytensor.tensor import TensorVariable

from jti.frontends.pymc import families
from jti.frontends.pymc.discrete import domain_of, has_dependents
from jti.frontends.pymc.exact import Clipped, exact_chart, is_exact
from jti.frontends.pymc.graphs import SharedData, static_shape, to_jax, view_of
from jti.frontends.pymc.labels import Labels, Terms, split_domains
from jti.frontends.pymc.sampling import Draw, sampler, transform_name
from jti.model.assembly import Values
from jti.model.charts import Chart
from jti.model.clipping import is_clipped
from jti.model.improper import form, unconstrained_stand_in
from jti.model.summing import draw_assignment, key_of, sum_out
from jti.support.errors import ModelError

MAX_REJECTIONS = 100_000


class Conversion:
    def __init__(self, model: pm.Model, data: SharedData) -> None:
        self.data = data
        self.continuous = [rv for rv in model.free_RVs if not families.is_discrete(rv)]
        discrete = [rv for rv in model.free_RVs if families.is_discrete(rv)]
        self.summed = [rv for rv in discrete if has_dependents(model, rv)]
        self.ranges = {rv.name: domain_of(rv, data) for rv in self.summed}
        self.domains, by_row = split_domains(self.ranges)
        self.labels = Labels(by_row)
        self.restricted = not all(families.has_default_transform(model, x) for x in self.continuous)
        exact = [rv for rv in self.continuous if is_exact(model, rv)]
        clipped = {rv: Clipped(model.rvs_to_transforms[rv]) for rv in exact}
        self.model = view_of(model, rvs_to_transforms=model.rvs_to_transforms | clipped)
        self.inputs = {rv.name: model.rvs_to_values[rv] for rv in model.free_RVs}
        self.flat = [rv for rv in self.continuous if families.family(rv) in families.FLAT_SUPPORTS]
        self.shapes = {rv: static_shape(rv, data) for rv in exact + self.flat}
        self.improper = {
            rv.name: form(families.FLAT_SUPPORTS[families.family(rv)], self.shapes[rv])
            for rv in self.flat
        }
        self.charts = {rv: self._chart(rv) for rv in exact}
        self._terms = cache(self._convert_terms)
        self._terms(True)  # first, so that a density that cannot be converted is named
        self.draws, examples = self._samplers()
        self.labels.require_separate_rows(self._terms(True), examples)
        reported = model.free_RVs + model.deterministics
        self.reported = [variable.name for variable in reported]
        self.values = self._to_jax(self.model.replace_rvs_by_values(reported))

    def _to_jax(self, outputs: list[Variable]) -> Callable[[Values], list[Array]]:
        return to_jax(self.inputs, outputs, self.data)

    def _chart(self, variable: TensorVariable) -> Callable[[Values], Chart]:
        parameters = list(variable.owner.op.dist_params(variable.owner))
        function = self._to_jax(self.model.replace_rvs_by_values(parameters))
        return lambda values: exact_chart(variable, self.shapes[variable], function(values))

    def _convert_terms(self, jacobian: bool) -> Terms:
        model, charts = self.model, self.charts if jacobian else {}
        prior = [rv for rv in self.continuous + self.summed if rv not in [*charts, *self.flat]]
        variables = prior + self.flat + model.observed_RVs + model.potentials
        function = self._log_probs(variables, jacobian)
        # PyMC leaves an angle on the whole line, where its periodic density has no finite mass.
        angles = [rv.name for rv in prior if transform_name(model, rv) == "circular"]

        def terms(values: Values) -> tuple[list[Array], list[Array]]:
            found = function(values)
            own = [chart(values).log_density(values[rv.name]) for rv, chart in charts.items()]
            own += [jnp.where(jnp.abs(values[name]) > math.pi, -jnp.inf, 0) for name in angles]
            stand_ins = [
                unconstrained_stand_in().log_prob(values[rv.name]).sum() for rv in self.flat
            ]
            likelihood = found[len(prior) :] + [-term for term in stand_ins]
            return found[: len(prior)] + own + stand_ins, likelihood

        return terms

    def _log_probs(
        self, variables: list[TensorVariable], jacobian: bool
    ) -> Callable[[Values], list[Array]]:
        try:
            terms = self.model.logp(variables, jacobian=jacobian, sum=False)
        except NotImplementedError as error:
            raise ModelError(f"PyMC has no density for this model: {error}") from error
        try:
            return self._to_jax(terms)
        except ModelError:
            for variable, term in zip(variables, terms):
                try:
                    self._to_jax([term])
                except ModelError as error:
                    raise ModelError(f"The density of {variable.name!r}: {error}") from error
            raise

    def _samplers(self) -> tuple[dict[str, Draw], dict[str, np.ndarray]]:
        """In an order that puts parents first. A discrete variable is drawn only if it must be."""
        parents = set(ancestors(self.continuous))
        draws, examples = dict[str, Draw](), dict[str, np.ndarray]()
        for rv in self.model.free_RVs:
            if rv in self.charts or rv in self.flat:
                draws[rv.name] = partial(self._draw_exactly, rv)
                shape = jax.eval_shape(draws[rv.name], jax.random.key(0), examples).shape
                examples[rv.name] = np.zeros(shape, rv.dtype)
            elif rv in self.summed and rv not in parents:
                domain = self.ranges[rv.name]
                examples[rv.name] = np.full(domain.shape, domain.values[0])
            else:
                found = sampler(self.model, rv, self.inputs, examples, self.data)
                draws[rv.name], examples[rv.name] = found
        return draws, examples

    def _draw_exactly(self, variable: TensorVariable, key: Array, values: Values) -> Array:
        shape = self.shapes[variable]
        if variable in self.flat:
            return unconstrained_stand_in().sample(key, shape)
        batch = shape[: len(shape) - variable.owner.op.ndim_supp]
        return self.charts[variable](values).draw(key, batch)

    def _drawn(self, key: Array, names: list[str], values: Values) -> Values:
        for name, own_key in zip(names, jax.random.split(key, len(names))):
            values = values | {name: self.draws[name](own_key, values)}
        return values

    def sample(self, key: Array) -> Values:
        """Ancestral draws, made again until each transform accepts its value."""
        wanted = {rv.name for rv in self.continuous + self.summed}

        def attempt(count: Array | int) -> Values:
            names = [name for name in self.draws if name in wanted]
            values = self._drawn(jax.random.fold_in(key, count), names, {})
            return {rv.name: values[rv.name] for rv in self.continuous}

        def rejected(carry: tuple[Any, Values]) -> Array:
            invalid = jnp.array([jnp.isnan(value).any() for value in carry[1].values()]).any()
            return invalid & (carry[0] < MAX_REJECTIONS)

        if not self.restricted:
            return attempt(0)
        start = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), jax.eval_shape(attempt, 0))
        return jax.lax.while_loop(rejected, lambda c: (c[0] + 1, attempt(c[0])), (0, start))[1]

    def terms(self, free: Values, jacobian: bool) -> tuple[Array, Array]:
        return sum_out(partial(self._joint, free, jacobian), self.domains)

    def _joint(self, free: Values, jacobian: bool, assignment: Values) -> tuple[Array, Array]:
        return self.labels.sum_out(self._terms(jacobian), free | assignment)

    def potentials(self, free: Values) -> Values:
        """Those that depend on no discrete variable."""
        discrete = set(self.model.free_RVs) - set(self.continuous)
        own = [term for term in self.model.potentials if discrete.isdisjoint(ancestors([term]))]
        found = self._to_jax(self.model.replace_rvs_by_values(own))(free) if own else []
        return {term.name: jnp.sum(value) for term, value in zip(own, found)}

    def report(self, free: Values) -> Values:
        keys = jax.random.split(key_of(free), 3)
        values = free | draw_assignment(keys[0], partial(self._joint, free, True), self.domains)
        values |= self.labels.draw(keys[1], self._terms(True), values)
        values = self._drawn(keys[2], [x for x in self.inputs if x not in values], values)
        return dict(zip(self.reported, self.values(values)))

    @cached_property
    def _untransformed_prior(self) -> Callable[[Values], list[Array]]:
        variables = self.model.free_RVs
        inputs = {rv.name: rv.type(rv.name) for rv in variables}
        model = view_of(
            self.model,
            rvs_to_values=self.model.rvs_to_values | {rv: inputs[rv.name] for rv in variables},
            rvs_to_transforms=dict.fromkeys(self.model.rvs_to_transforms),
        )
        return to_jax(inputs, model.logp(self.continuous + self.summed, sum=False), self.data)

    def reported_log_prob(self, draw: Values) -> Array:
        if missing := self.inputs.keys() - draw.keys():
            raise ModelError(f"The draws have no variable {missing.pop()!r}.")
        lost = jnp.array([is_clipped(draw[rv.name]).any() for rv in self.charts], bool).any()
        return jnp.where(lost, jnp.nan, sum(map(jnp.sum, self._untransformed_prior(draw))))
