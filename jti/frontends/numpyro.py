"""NumPyro models, unchanged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from jti.model.definition import Model, Prior
from jti.model.density import is_traced
from jti.model.distributions import constrain, is_normalized, require_proper, unconstrain
from jti.support.errors import ModelError
from jti.support.extras import require

Trace = dict[str, dict[str, Any]]


def _is_latent(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _unmasked(distribution: Any) -> Any:
    if isinstance(distribution, dist.MaskedDistribution | dist.ExpandedDistribution):
        return _unmasked(distribution.base_dist).expand(distribution.batch_shape)
    return distribution


class _Guard(Messenger):
    """Refuses sites that leave no evidence, before NumPyro tries to sample them."""

    def process_message(self, msg: dict[str, Any]) -> None:
        name = msg.get("name", "")
        if msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise ModelError(
                f"The plate {name!r} is subsampled, but the evidence needs all the data."
            )
        if not _is_latent(msg):
            return
        if name.endswith("_unobserved"):  # obs_mask would leave its unused entries with no density
            msg["fn"] = _unmasked(msg["fn"])
        require_proper(repr(name), msg["fn"], continuous=not msg["fn"].support.is_discrete)
        if msg["scale"] is not None and (
            isinstance(msg["scale"], jax.core.Tracer) or np.any(msg["scale"] != 1)
        ):
            raise ModelError(
                f"The latent site {name!r} is scaled, so its prior is not a distribution."
            )
        if msg["fn"].support.is_discrete and not msg["fn"].has_enumerate_support:
            raise ModelError(
                f"The latent site {name!r} is discrete and cannot be enumerated. Sum it out or, "
                "for missing counts, use `.mask(observed)` in place of obs_mask."
            )


def _continuous(trace: Trace) -> Trace:
    return {
        name: site
        for name, site in trace.items()
        if _is_latent(site) and not site["fn"].support.is_discrete
    }


@dataclass(frozen=True)
class _Replay:
    """A NumPyro model as functions of its continuous latents, on unconstrained scales."""

    function: Callable[..., Any]
    bound: tuple[Any, Any] | None = field(default=None, compare=False)

    def call(self, inputs: tuple[Any, Any]) -> Callable[[], Any]:
        args, kwargs = self.bound or inputs
        return _Guard(lambda: self.function(*args, **kwargs))

    def forward(self, key: Any, inputs: tuple[Any, Any]) -> Trace:
        return handlers.trace(handlers.seed(self.call(inputs), key)).get_trace()

    def at(self, free: dict[str, Any], inputs: tuple[Any, Any]) -> Trace:
        # A support can depend on other latents, so each transform is made during the replay.
        def value(site: dict[str, Any]) -> Any:
            if site["type"] == "sample" and site["name"] in free:
                return dist.biject_to(site["fn"].support)(free[site["name"]])
            return None

        model = handlers.substitute(handlers.seed(self.call(inputs), 0), substitute_fn=value)
        return handlers.trace(model).get_trace()

    def sample(self, key: Any, *inputs: Any) -> dict[str, Any]:
        sites = _continuous(self.forward(key, inputs))
        return {name: unconstrain(site["fn"], site["value"]) for name, site in sites.items()}

    def evaluate(self, free: dict[str, Any], *inputs: Any) -> tuple[Any, Any, dict[str, Any]]:
        """The log prior with its Jacobian, the log likelihood, and the draws to report."""
        trace = self.at(free, inputs)
        sites = _continuous(trace)
        log_prior = sum(constrain(site["fn"], free[name])[1] for name, site in sites.items())
        values = {name: site["value"] for name, site in sites.items()}
        if sum(map(_is_latent, trace.values())) > len(sites):
            return log_prior, self._enumerated(values, sites, inputs), values
        observed = [
            site for site in trace.values() if site["type"] == "sample" and site["is_observed"]
        ]
        for name, site in trace.items():
            if site["type"] == "deterministic":
                values[name] = site["value"]
        return log_prior, sum(map(_log_prob, observed), 0.0), values

    def reported_log_prob(self, draw: dict[str, Any], *inputs: Any) -> Any:
        def value(site: dict[str, Any]) -> Any:
            return draw.get(site["name"]) if _is_latent(site) else None

        model = handlers.substitute(handlers.seed(self.call(inputs), 0), substitute_fn=value)
        sites = _continuous(handlers.trace(model).get_trace())
        if missing := sites.keys() - draw.keys():
            raise ModelError(f"The draws have no site {missing.pop()!r}.")
        return sum(
            jnp.where(jnp.all(site["fn"].support(site["value"])), _log_prob(site), -jnp.inf)
            for site in sites.values()
        )

    def log_jacobian(self, free: dict[str, Any], *inputs: Any) -> Any:
        sites = _continuous(self.at(free, inputs))
        return sum(
            constrain(site["fn"], free[name])[1] - _log_prob(site) for name, site in sites.items()
        )

    def _enumerated(self, values: dict[str, Any], sites: Trace, inputs: tuple[Any, Any]) -> Any:
        """The joint density with discrete latents summed out, less the continuous prior."""
        require("funsor", "enumeration")
        from numpyro.contrib.funsor import config_enumerate, enum, log_density

        plates = [
            frame.dim
            for site in self.forward(jax.random.key(0), inputs).values()
            for frame in site.get("cond_indep_stack", ())
        ]
        model = enum(config_enumerate(self.call(inputs)), min(plates, default=0) - 1)
        total, trace = log_density(model, (), {}, values)
        for name, site in sites.items():
            if np.prod(trace[name]["fn"].batch_shape) != np.prod(site["fn"].batch_shape):
                raise ModelError(
                    f"The prior of {name!r} depends on a discrete latent. Write it as a mixture "
                    "distribution instead."
                )
        return total - sum(map(_log_prob, sites.values()))


def _log_prob(site: dict[str, Any]) -> Any:
    scale = 1.0 if site["scale"] is None else site["scale"]
    return jnp.sum(scale * site["fn"].log_prob(site["value"]))


@dataclass(frozen=True)
class _Part:
    """One function of a replay. Those of one NumPyro model are equal, and share compilations."""

    replay: _Replay
    name: str
    function: Callable[..., Any] = field(compare=False)

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def _jit_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jit` with the leaves that are not arrays held static, so one replay serves every term."""

    @jax.jit(static_argnums=(1, 2))
    def flat(arrays: list[Any], others: tuple[Any, ...], structure: Any) -> Any:
        leaves = [other.leaf if other else array for array, other in zip(arrays, others)]
        return function(*structure.unflatten(leaves))

    def call(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        others = tuple(None if isinstance(leaf, jax.Array) else _Static(leaf) for leaf in leaves)
        return flat(
            [None if other else leaf for leaf, other in zip(leaves, others)], others, structure
        )

    return call


@dataclass(frozen=True)
class _Static:
    leaf: Any

    def __hash__(self) -> int:
        return id(self.leaf)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self.leaf is other.leaf


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Model:
    """A `Model` from a NumPyro model and the arguments to call it with.

    Latent sites make the prior. Observed sites and `factor` make the likelihood. Discrete latents
    are summed out. Arrays are traced, unless the model needs their values in Python.
    """
    if not callable(model):
        raise TypeError(f"model must be a NumPyro model function, not {type(model).__name__}.")
    inputs: tuple[Any, ...] = args, kwargs
    try:
        replay = _Replay(model)
        normalized = _survey(replay, inputs)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        replay, inputs = _Replay(model, (args, kwargs)), ()
        try:
            normalized = _survey(replay, inputs)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ModelError(
                f"The model applies NumPy or Python control flow to a latent: {error}"
            ) from error
    evaluate = _jit_arrays(replay.evaluate)
    prior = Prior(
        _Part(replay, "log_prob", lambda *args: evaluate(*args)[0]),
        _Part(replay, "sample", _jit_arrays(replay.sample)),
        normalized=normalized,
        report=_Part(replay, "report", lambda *args: evaluate(*args)[2]),
        reported_log_prob=_Part(replay, "reported_log_prob", replay.reported_log_prob),
        log_jacobian=_Part(replay, "log_jacobian", replay.log_jacobian),
    )
    # Bound data are constants of the trace, so such a model equals no other.
    name = f"log_likelihood {id(replay) if replay.bound else ''}"
    return Model(prior, _Part(replay, name, lambda *args: evaluate(*args)[1]), inputs)


def _survey(replay: _Replay, inputs: tuple[Any, ...]) -> bool:
    """Traces the model once, so that its faults show now; returns whether it is normalised."""
    leaves, structure = jax.tree.flatten(inputs)
    found: list[bool] = []

    def run(key: Any, arrays: dict[int, Any]) -> None:
        given = jax.tree.unflatten(
            structure, [arrays.get(index, leaf) for index, leaf in enumerate(leaves)]
        )
        sites = _continuous(replay.forward(key, given))
        found.extend(is_normalized(site["fn"]) for site in sites.values())

    arrays = {index: np.asarray(leaf) for index, leaf in enumerate(leaves) if is_traced(leaf)}
    jax.eval_shape(run, jax.random.key(0), arrays)
    if not found:
        raise ModelError(
            "The model has no continuous latent site, so there is nothing to integrate."
        )
    return all(found)
