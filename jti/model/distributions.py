"""NumPyro distributions as priors: which are usable, and their unconstrained form."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from jti.support.errors import ModelError


def is_distribution(node: Any) -> bool:
    return isinstance(node, dist.Distribution)


def layers(distribution: Any) -> Iterator[Any]:
    """A distribution, then each that it wraps."""
    while is_distribution(distribution):
        yield distribution
        distribution = getattr(distribution, "base_dist", None)


def leaf_names(tree: Any) -> Iterator[tuple[Any, ...]]:
    """A sortable name for each leaf. NumPyro orders fields by hash, which varies by process."""
    for place, node in enumerate(jax.tree.leaves(tree, is_leaf=is_distribution)):
        if not is_distribution(node):
            yield (place,)
            continue
        fields = chain(node.gather_pytree_data_fields(), repeat(""))
        for field, child in zip(fields, node.tree_flatten()[0]):
            yield from ((place, field, *name) for name in leaf_names(child))


def require_proper(name: str, distribution: Any, *, continuous: bool = True) -> None:
    if not is_distribution(distribution):
        raise ModelError(
            f"The prior of {name} is a {type(distribution).__name__}. Give a NumPyro "
            "distribution, such as dist.Normal(0, 1), or a jti.Prior."
        )
    for layer in layers(distribution):
        if isinstance(layer, dist.ImproperUniform | dist.Unit | dist.MaskedDistribution):
            raise ModelError(
                f"The prior of {name} is improper ({type(layer).__name__}), so the model has no "
                "evidence. Give it a proper distribution."
            )
        if continuous and isinstance(layer, dist.Delta):
            raise ModelError(f"The prior of {name} is a point mass. Pass its value as data.")
    if continuous and distribution.support.is_discrete:
        raise ModelError(
            f"The prior of {name} is discrete. Sum it out in the likelihood, or give the model a "
            "jti.Kernel that can move it."
        )


def is_normalized(distribution: Any) -> bool:
    """NumPyro's own densities integrate to 1; a subclass from elsewhere may not."""
    return all(type(layer).__module__.startswith("numpyro.") for layer in layers(distribution))


def constrain(distribution: Any, free: Any) -> tuple[Any, Any]:
    """The value that `free` stands for, and the log density of `free`."""
    transform = dist.biject_to(distribution.support)
    value = transform(free)
    jacobian = jnp.sum(transform.log_abs_det_jacobian(free, value))
    return value, jnp.sum(distribution.log_prob(value)) + jacobian


def unconstrain(distribution: Any, value: Any) -> Any:
    return dist.biject_to(distribution.support).inv(value)


class IndependentPrior:
    """A pytree of distributions, on unconstrained values or, without `transformed`, their own."""

    def __init__(self, tree: Any, *, transformed: bool) -> None:
        self.structure: Any
        named, self.structure = jax.tree.flatten_with_path(tree, is_leaf=is_distribution)
        if not named:
            raise ModelError("The prior has no parameters.")
        for path, part in named:
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "the parameter"
            require_proper(name, part, continuous=transformed)
        self.parts = [part for _, part in named]
        self.transformed = transformed
        self.normalized = all(map(is_normalized, self.parts))

    def sample(self, key: Any) -> Any:
        keys = jax.random.split(key, len(self.parts))
        values = [part.sample(key) for part, key in zip(self.parts, keys)]
        if self.transformed:
            values = list(map(unconstrain, self.parts, values))
        return jax.tree.unflatten(self.structure, values)

    def evaluate(self, params: Any) -> tuple[Any, Any]:
        """The parameters in the user's coordinates, and the log density of `params`."""
        pairs = [
            constrain(part, leaf) if self.transformed else (leaf, jnp.sum(part.log_prob(leaf)))
            for part, leaf in zip(self.parts, self.structure.flatten_up_to(params))
        ]
        values, densities = zip(*pairs)
        return jax.tree.unflatten(self.structure, values), sum(densities)
