"""Flat and Jeffreys priors, which the user must declare.

Each is replaced by a proper stand-in, and the ratio of the two joins the likelihood. The integral
is the same, and the engine still has a prior to draw from and every check that rests on that.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution

from jti.model.assembly import AssembledModel
from jti.model.definition import Model, Prior
from jti.model.density import as_jax
from jti.support.errors import ModelError
from jti.support.families import is_distribution, layers
from jti.support.trees import dotted_name

# Of the stand-in on each unconstrained coordinate. Its tails reach a posterior at any scale, and
# are light enough that the exponential of a draw seldom overflows.
STAND_IN_DOF, STAND_IN_SCALE = 3.0, 3.0
REAL, POSITIVE = "the real line", "positive values"


def unconstrained_stand_in() -> Distribution:
    return dist.StudentT(STAND_IN_DOF, 0.0, STAND_IN_SCALE)


def form(support: str, shape: tuple[int, ...], transforms: Collection[str] = ()) -> str:
    """What two models must share for an improper prior's constant to cancel."""
    through = f" before {', '.join(transforms)}" if transforms else ""
    return f"flat on {support}{through}, shaped {tuple(shape)}"


def is_improper(distribution: object) -> bool:
    """Whether it is NumPyro's flat density, or made from it or from one masked throughout."""
    return isinstance(distribution, Distribution) and any(
        isinstance(layer, dist.ImproperUniform)
        or (isinstance(layer, dist.MaskedDistribution) and layer._mask is False)
        for layer in layers(distribution)
    )


def form_of(distribution: Distribution) -> str:
    parts = list(layers(distribution))
    support = parts[-1].support
    while isinstance(support, dist.constraints.independent):
        support = support.base_constraint
    names = {type(dist.constraints.real): REAL, type(dist.constraints.positive): POSITIVE}
    name = names.get(type(support), type(support).__name__.strip("_"))
    steps = [type(step).__name__ for part in parts for step in getattr(part, "transforms", ())]
    return form(name, distribution.shape(), steps)


def stand_in_for(distribution: Distribution) -> Distribution:
    onto = dist.biject_to(distribution.support)
    shape = onto.inverse_shape(distribution.shape())
    base = unconstrained_stand_in().expand(shape)
    return dist.TransformedDistribution(
        base.to_event(len(shape) - len(distribution.batch_shape)), onto
    )


def log_ratio(distribution: Distribution, value: Array) -> Array:
    """Of an improper density to its stand-in's."""
    return distribution.log_prob(value) - stand_in_for(distribution).log_prob(value)


def improper_forms(model: Model) -> dict[str, str]:
    """The form of each improper prior, by its parameter's name."""
    if isinstance(model, AssembledModel):
        return model.improper
    return {name: form_of(part) for name, part in _named_parts(model).items() if is_improper(part)}


def with_stand_ins(model: Model, declared: Collection[str]) -> Model:
    """A model with a proper prior and the same integral, if `declared` names what it should."""
    forms = improper_forms(model)
    if undeclared := [name for name in forms if name not in declared]:
        name = repr(undeclared[0]) if isinstance(model, AssembledModel) else undeclared[0]
        raise ModelError(
            f"The prior of {name} is improper, so the model has no evidence. Give it a proper "
            f"distribution or, if every model compared shares it, pass improper={list(forms)} to "
            "evidence or compare. To impute missing data in NumPyro, observe them with obs_mask."
        )
    if unknown := [name for name in declared if name not in forms]:
        raise ModelError(
            f"improper names {unknown[0]!r}, but the model's improper priors are {list(forms)}. "
            "Write one as NumPyro's ImproperUniform, or PyMC's Flat or HalfFlat."
        )
    if not forms or isinstance(model, AssembledModel):
        return model
    if model.kernel:
        raise ModelError("A model with its own kernel cannot have an improper prior.")
    prior = jax.tree.map(
        lambda part: stand_in_for(part) if is_improper(part) else part,
        model.prior,
        is_leaf=is_distribution,
    )
    return replace(
        model, prior=prior, log_likelihood=_WithRatios(model.log_likelihood, model.prior)
    )


def require_same_forms(models: Mapping[Any, Model], declared: Collection[str]) -> None:
    first, *others = models
    if not declared:
        return
    forms = {name: _forms_with_powers(model) for name, model in models.items()}
    for parameter in declared:
        for name in [first, *others]:
            here, there = (
                forms[model].get(parameter, "proper or absent") for model in (first, name)
            )
            if here != there or parameter not in forms[name]:
                raise ModelError(
                    f"Every model must share the improper prior of {parameter!r}, or its constant "
                    f"does not cancel. In {first!r} it is {here}; in {name!r} it is {there}."
                )


def _forms_with_powers(model: Model) -> dict[str, str]:
    """A factor that is a power of a positive parameter, as Jeffreys' is, belongs to its prior."""
    forms = dict(improper_forms(model))
    for name in forms:
        if not isinstance(model, AssembledModel) or POSITIVE not in forms[name]:
            continue
        if power := round(_power_in_factors(model, name), 4):
            forms[name] += f", times its power {power:g}"
    return forms


def _power_in_factors(model: AssembledModel, name: str) -> float:
    """Such a factor has one slope in the parameter's log, wherever it and the others are."""
    args = as_jax(model.args)

    def slopes(key: Array, log_value: Array) -> list[Array]:
        free = model.prior.sample(key, *args)
        at, step = jnp.full_like(free[name], log_value), jnp.ones_like(free[name])
        low, high = (model.factors(free | {name: x}, *args) for x in (at, at + step))
        return [(high[factor] - low[factor]) / step.size for factor in low]

    found = jax.jit(jax.vmap(slopes))(
        jax.random.split(jax.random.key(0), 3), jnp.array([-2.0, 0, 2])
    )
    return float(sum(each[0] for each in map(np.asarray, found) if np.ptp(each) < 1e-5))


def _named_parts(model: Model) -> dict[str, Distribution]:
    tree = None if isinstance(model.prior, Prior) else model.prior
    return {
        dotted_name(path): part
        for path, part in jax.tree.leaves_with_path(tree, is_leaf=is_distribution)
    }


@dataclass(frozen=True)
class _WithRatios:
    log_likelihood: Callable[..., Any]
    prior: Any = field(compare=False)

    def __call__(self, params: Any, *args: Any) -> Array:
        structure: Any
        parts, structure = jax.tree.flatten(self.prior, is_leaf=is_distribution)
        pairs = zip(parts, structure.flatten_up_to(params))
        ratios = [jnp.sum(log_ratio(part, value)) for part, value in pairs if is_improper(part)]
        return self.log_likelihood(params, *args) + sum(ratios)
