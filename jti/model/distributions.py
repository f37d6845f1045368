"""A pytree of NumPyro distributions as a prior."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

import jax
import jax.numpy as jnp

from jti.model import scoring
from jti.model.coordinates import chart_of
from jti.support.errors import ModelError
from jti.support.families import is_distribution, is_normalized, require_proper


def leaf_names(tree: Any) -> Iterator[tuple[Any, ...]]:
    """A sortable name for each leaf. NumPyro orders fields by hash, which varies by process."""
    for place, node in enumerate(jax.tree.leaves(tree, is_leaf=is_distribution)):
        if not is_distribution(node):
            yield (place,)
            continue
        fields = chain(node.gather_pytree_data_fields(), repeat(""))
        for field, child in zip(fields, node.tree_flatten()[0]):
            yield from ((place, field, *name) for name in leaf_names(child))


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

    def sample(self, key: jax.Array) -> Any:
        draws = [
            chart_of(part).draw(key, part.batch_shape) if self.transformed else part.sample(key)
            for part, key in zip(self.parts, jax.random.split(key, len(self.parts)))
        ]
        return jax.tree.unflatten(self.structure, draws)

    def evaluate(self, params: Any) -> tuple[Any, jax.Array]:
        """The parameters in the user's coordinates, and the log density of `params`."""
        values, total = [], jnp.zeros(())
        for part, leaf in zip(self.parts, self.structure.flatten_up_to(params)):
            if self.transformed:
                chart = chart_of(part)
                values.append(chart.value(leaf))
                total += jnp.sum(chart.log_density(leaf))
            else:
                values.append(leaf)
                total += jnp.sum(scoring.log_prob(part, leaf))
        return jax.tree.unflatten(self.structure, values), total
