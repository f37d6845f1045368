"""Running a NumPyro model with a hand on each latent site, also inside `scan` and `cond`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.primitives import Messenger

from jti.support.errors import ModelError
from jti.support.families import layers, require_proper

Site = dict[str, Any]
Trace = dict[str, Site]
# Where a site lies in each enclosing scan, which is where its value lies in the stacked values.
Position = tuple[Array, ...]
Visit = Callable[[Site, Position], Array | None]

_NOTE = "note"


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_discrete(site: Site) -> bool:
    return bool(site["fn"].support.is_discrete)


def is_stacked(site: Site) -> bool:
    """Whether this is the record that `scan` or `cond` makes of a site that has already run."""
    return site.get("_control_flow_done", False)


def note(site: Site, value: Array) -> None:
    """Keeps a value with a site, in a field that any enclosing scan stacks."""
    site["intermediates"] = {_NOTE: value}


def notes(trace: Trace) -> dict[str, Array]:
    kept = {name: site.get("intermediates") for name, site in trace.items()}
    return {name: field[_NOTE] for name, field in kept.items() if isinstance(field, dict)}


class _Positions(Messenger):
    """Keeps `position` up to date."""

    def __init__(self, fn: Callable[..., Any], position: list[Array]) -> None:
        self.position = position
        super().__init__(fn)

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "control_flow":
            return
        if msg["fn"] is not scan_wrapper:
            condition, *branches, operand = msg["args"]
            branches = [_Positions(branch, self.position) for branch in branches]
            msg["args"] = condition, *branches, operand
            return
        body, start, xs, length, reverse = msg["args"]

        def step(carry: Any, pair: tuple[Array, Any]) -> Any:
            self.position.append(pair[0])
            try:
                return _Positions(body, self.position)(carry, pair[1])
            finally:
                self.position.pop()

        # A reverse scan stacks its sites in the order of its steps.
        places = jnp.arange(len(jax.tree.leaves(xs)[0]) if length is None else length)
        msg["args"] = step, start, (places[::-1] if reverse else places, xs), length, reverse

    def postprocess_message(self, msg: Site) -> None:
        if (tilt := msg.pop("tilt", None)) is not None and not is_stacked(msg):
            chosen = msg["value"][..., None] == jnp.arange(tilt.shape[-1])
            # A `factor` would lose its axes in an enumerated scan.
            added = jnp.where(chosen, tilt, 0).sum(-1)
            term = dist.Delta(jnp.zeros_like(added), added, validate_args=False)
            numpyro.sample(f"tilt of {msg['name']}", term, obs=jnp.zeros(()))
        # By now the trace has recorded an enumerated site's index. The model gets its value.
        if (values := msg.pop("values_by_index", None)) is not None:
            msg["value"] = jnp.asarray(values)[msg["value"]]


class _Guard(Messenger):
    """Refuses sites that leave no evidence. It sees the handlers outside a scan, too."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise ModelError(
                f"The plate {msg['name']!r} is subsampled, but the evidence needs all the data."
            )
        if is_latent(msg):
            _require_distribution(msg)


def _unmasked(distribution: dist.Distribution) -> dist.Distribution:
    if isinstance(distribution, dist.MaskedDistribution | dist.ExpandedDistribution):
        return _unmasked(distribution.base_dist).expand(distribution.batch_shape)
    return distribution


def _require_distribution(site: Site) -> None:
    name, scale = site["name"], site["scale"]
    if name.endswith("_unobserved"):  # obs_mask would leave its unused entries with no density
        site["fn"] = _unmasked(site["fn"])
    masked = any(isinstance(layer, dist.MaskedDistribution) for layer in layers(site["fn"]))
    if masked and is_discrete(site):
        raise ModelError(
            f"The discrete latent {name!r} is masked, so its probabilities do not sum to 1. Mask "
            "only the observations or, to impute missing data, observe them with obs_mask."
        )
    require_proper(repr(name), site["fn"], continuous=not is_discrete(site))
    if scale is not None and (isinstance(scale, jax.core.Tracer) or np.any(scale != 1)):
        raise ModelError(f"The latent site {name!r} is scaled, so its prior is not a distribution.")
    if is_discrete(site) and not site["fn"].has_enumerate_support:
        raise ModelError(
            f"The latent site {name!r} is discrete and cannot be enumerated. Sum it out or, "
            "for missing counts, use `.mask(observed)` in place of obs_mask."
        )


def visited(model: Callable[[], Any], visit: Visit, key: Array | None = None) -> Callable[[], Any]:
    """The model with `visit` called on each latent site. What it returns is the site's value."""
    position: list[Array] = []

    def substitute(site: Site) -> Array | None:
        if not is_latent(site):
            return None
        _require_distribution(site)
        if shape := site["kwargs"]["sample_shape"]:
            site["fn"], site["kwargs"]["sample_shape"] = site["fn"].expand_by(shape), ()
        return visit(site, tuple(position))

    seeded = handlers.seed(_Positions(model, position), 0 if key is None else key)
    return handlers.substitute(seeded, substitute_fn=substitute)


def replay(model: Callable[[], Any], visit: Visit, key: Array | None = None) -> Trace:
    return handlers.trace(_Guard(visited(model, visit, key))).get_trace()
