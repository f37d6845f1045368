"""Summing out discrete arrays whose elements each bear on one row of the model, such as labels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jti.model.assembly import Values
from jti.model.summing import (
    MAX_ASSIGNMENTS,
    Domain,
    all_assignments,
    count_assignments,
    joint_terms,
    marginal_terms,
)
from jti.support.errors import ModelError

# The elementwise terms of the log prior, and those of the log likelihood.
Terms = Callable[[Values], tuple[list[Array], list[Array]]]
# A term that depends on another row's label shows at almost any point. This many are tried.
_TRIALS = 8


def split_domains(domains: dict[str, Domain]) -> tuple[dict[str, Domain], dict[str, Domain]]:
    """Those to sum over jointly, and the arrays to sum over row by row."""
    if count_assignments(domains) <= MAX_ASSIGNMENTS:
        return domains, {}
    shape = max((domain.shape for domain in domains.values()), key=np.prod)
    rows = {name: domain for name, domain in domains.items() if shape and domain.shape == shape}
    joint = {name: domain for name, domain in domains.items() if name not in rows}
    if count_assignments(joint) * count_assignments(_one_row(rows)) > MAX_ASSIGNMENTS:
        raise _too_many(domains)
    return joint, rows


def _one_row(domains: dict[str, Domain]) -> dict[str, Domain]:
    return {name: Domain(domain.values, ()) for name, domain in domains.items()}


def _too_many(domains: dict[str, Domain]) -> ModelError:
    return ModelError(
        f"The discrete variables {list(domains)} have more than {MAX_ASSIGNMENTS:,} joint values, "
        "and their elements do not each bear on one row alone, so they cannot be summed out."
    )


class Labels:
    """With no `domains`, this only adds up the terms."""

    def __init__(self, domains: dict[str, Domain]) -> None:
        self.domains = domains
        self.shape = next(iter(domains.values())).shape if domains else None

    def _by_row(self, terms: Terms, values: Values, labels: Values) -> tuple[Array, Array]:
        """The log prior and log likelihood of each row, and those of the rest of the model."""
        shape = self.shape or ()
        labels = {name: jnp.broadcast_to(label, shape) for name, label in labels.items()}
        rows, rest = [], []
        for group in terms(values | labels):
            own = [self.shape == jnp.shape(term)[: len(shape)] for term in group]
            parts = [term.reshape(*shape, -1).sum(-1) for term, is_own in zip(group, own) if is_own]
            rows.append(sum(parts, jnp.zeros(shape)))
            rest.append(
                sum((x.sum() for x, is_own in zip(group, own) if not is_own), jnp.zeros(()))
            )
        return jnp.stack(rows), jnp.stack(rest)

    def _tables(self, terms: Terms, values: Values) -> tuple[Array, Array]:
        """As `_by_row`, with a last axis over the labels that a row can have."""
        choices = all_assignments(_one_row(self.domains))
        return jax.vmap(partial(self._by_row, terms, values), out_axes=(-1, None))(choices)

    def sum_out(self, terms: Terms, values: Values) -> tuple[Array, Array]:
        if not self.domains:
            log_prior, log_likelihood = self._by_row(terms, values, {})[1]
            return log_prior, log_likelihood
        rows, rest = self._tables(terms, values)
        log_prior, log_likelihood = marginal_terms(*rows)
        return log_prior.sum() + rest[0], log_likelihood.sum() + rest[1]

    def draw(self, key: Array, terms: Terms, values: Values) -> Values:
        if not self.domains:
            return {}
        chosen = jax.random.categorical(key, joint_terms(*self._tables(terms, values)[0]))
        choices = all_assignments(_one_row(self.domains))
        return {name: choice[chosen] for name, choice in choices.items()}

    def require_separate_rows(self, terms: Terms, examples: dict[str, np.ndarray]) -> None:
        """With labels at random, each row must score as it does when all rows share its label."""
        if not self.domains:
            return

        def agrees(key: Array) -> Array:
            first, *keys = jax.random.split(key, 1 + len(examples))
            values = {
                name: jax.random.normal(key, x.shape) / 2 if x.dtype.kind == "f" else jnp.asarray(x)
                for (name, x), key in zip(examples.items(), keys)
            }
            tables, choices = (
                self._tables(terms, values)[0],
                all_assignments(_one_row(self.domains)),
            )
            chosen = jax.random.randint(first, self.shape or (), 0, tables.shape[-1])
            found = self._by_row(terms, values, {x: choices[x][chosen] for x in choices})[0]
            expected = jnp.take_along_axis(tables, chosen[None, ..., None], -1)[..., 0]
            return jnp.allclose(found, expected, equal_nan=True)

        with jax.core.eval_context():  # new data are converted while the model is traced
            try:
                found = jax.jit(jax.vmap(agrees))(jax.random.split(jax.random.key(0), _TRIALS))
            except ValueError as error:  # a term that is not by row depends on the labels
                raise _too_many(self.domains) from error
            if not found.all():
                raise _too_many(self.domains)
