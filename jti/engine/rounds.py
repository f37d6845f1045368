"""The kinds of work that a run can do in one round."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from jti.checks import convergence as diagnostics
from jti.checks import model as model_checks
from jti.engine.options import Options
from jti.engine.reference_leg import build_reference_leg, first_reference, improved_reference
from jti.engine.state import MASS, PRIOR, REFERENCE, State
from jti.model.definition import Model
from jti.model.density import Data
from jti.modes.search import begin_search, widen_search
from jti.runtime.particles import Particles
from jti.support.trees import concatenate
from jti.tempering.leg import restarted, retune, start_leg
from jti.tempering.path import Path
from jti.tempering.sampler import PRIOR_PATH, Sampler

PRIOR_DRAWS = 2048
FIRST_SWEEPS = 16
MAX_REPAIRS = 3
MAX_EXACT_PER_CHAIN_DRAW = 32
MAX_GROWTH = 4


@dataclass
class Rounds:
    model: Model
    data: Data
    options: Options
    sampler: Sampler
    state: State

    def survey(self) -> None:
        """Checks the model on prior draws, and makes the first climbs."""
        sampler, state = self.sampler, self.state
        sampler.compile_ahead(sifting=self.options.path == "both")
        count = max(PRIOR_DRAWS, sampler.population)
        draws, overflowed = model_checks.checked_prior_draws(sampler, self.model, count)
        if sampler.density.continuous:
            state.atlas = begin_search(sampler, draws, self.options.search)
            if not state.normalized:
                model_checks.check_sample_matches_log_prob(sampler, draws.take(slice(count)))
        if overflowed:
            note = f"{overflowed} of {count} prior draws overflowed, and count as zero likelihood."
            state.notes.append(note)
        state.prior_draws = draws

    def start_prior_leg(self) -> None:
        sampler, state, draws = self.sampler, self.state, self.state.prior_draws
        assert draws is not None
        leg, state.witnesses = start_leg(sampler, PRIOR_PATH, draws, self._fixed_ladder(PRIOR))
        self._check_posterior_draws(state.witnesses)
        leg.base = draws.terms[:PRIOR_DRAWS, 1].astype(float)
        leg.extend(sampler, FIRST_SWEEPS)
        if self.model.kernel:  # the scout's chunks were too short to show a fault that builds up
            self._check_posterior_draws(leg.tally.draws.take(slice(None, None, -1)))
        if self.options.path == "both" and state.atlas:
            tempered = concatenate([chain.particles for chain in leg.chains])
            widen_search(sampler, state.atlas, tempered.state, self.options.search)
        state.legs[PRIOR] = leg

    def start_reference_leg(self) -> None:
        state, prior = self.state, self.state.legs.get(PRIOR)
        assert state.atlas is not None
        draws = state.all_witnesses() or state.usable_prior_draws()
        total = prior.estimate(controlled=True).value if prior else -np.inf
        reference = first_reference(self.sampler, state.atlas.significant(), draws, total)
        self._build(REFERENCE, Path(reference))
        if not prior and REFERENCE in state.legs:
            self._check_posterior_draws(state.legs[REFERENCE].tally.draws)

    def start_mass_leg(self) -> None:
        assert self.state.prior_draws is not None
        draws = self.state.prior_draws.take(slice(PRIOR_DRAWS))
        self._build(MASS, Path(first_reference(self.sampler, [], draws), likelihood=False))

    def improve(self, name: str) -> None:
        """Samples a leg again: for twice as long or, when that has been tried enough, retuned.

        Draws that failed a check may not be in equilibrium, so they become burn-in.
        """
        leg, ladder = self.state.legs[name], self._fixed_ladder(name)
        estimate = leg.estimate()
        if name == REFERENCE and leg.sweeps >= 128 and self.state.repairs < MAX_REPAIRS:
            # Chains stick where the reference is too thin, so it is refitted there.
            draws = leg.tally.draws
            self.repair(draws.take(leg.path.integrand(draws.terms) > estimate.value + 5))
            return
        if estimate.base_variance > estimate.chain_variance / 4:
            leg.add_base(self.sampler, len(leg.base))
        gap = leg.rejection.max() > diagnostics.MAX_REJECTION and not isinstance(ladder, np.ndarray)
        divergent = diagnostics.has_divergences(leg)
        patience = (32 if gap or divergent else 128 + 16 * len(leg.betas)) * 2**leg.retunings
        if leg.sweeps >= patience:
            fresh, sweeps = retune(self.sampler, leg, ladder, cautious=divergent), leg.sweeps
        else:
            fresh, sweeps = restarted(self.sampler, leg), 2 * leg.sweeps
        fresh.extend(self.sampler, sweeps)
        if fresh.sweeps >= leg.sweeps:  # unless the budget cut it short
            self.state.legs[name] = fresh

    def repair(self, missed: Particles) -> None:
        """Rebuilds the reference leg to cover the `missed` draws."""
        leg, atlas = self.state.legs[REFERENCE], self.state.atlas
        self._build(REFERENCE, Path(improved_reference(self.sampler, leg, missed, atlas)))
        self.state.repairs += 1

    def abandon_reference(self, reason: str) -> None:
        self.state.abandoned = reason

    def reduce_error(self) -> None:
        """Adds exact draws and sweeps in the proportion that reaches the tolerance soonest."""
        legs = [self.state.legs[name] for name in self.state.counted]
        estimates = [leg.estimate() for leg in legs]
        variances = np.array([(part.base_variance, part.chain_variance) for part in estimates])
        costs = np.array([(len(leg.base), leg.tally.evaluations) for leg in legs]) + 1
        # Aiming under the tolerance keeps the decision to stop nearly independent of the draws.
        target = (0.9 * self.options.tolerance) ** 2
        growth = np.sqrt(variances / costs) * np.sqrt(variances * costs).sum() / target
        growth = np.maximum(growth * min(1, MAX_GROWTH / growth.max()), 1)
        if growth.max() < 1.25:
            growth[:] = 1.25
        for leg, (base_growth, chain_growth) in zip(legs, growth):
            exact = len(leg.base) * base_growth
            fewest = exact * np.isfinite(leg.base).mean() / MAX_EXACT_PER_CHAIN_DRAW / leg.ladders
            leg.add_base(self.sampler, math.ceil(exact) - len(leg.base))
            leg.extend(self.sampler, math.ceil(max(leg.sweeps * chain_growth, fewest)) - leg.sweeps)

    def _check_posterior_draws(self, draws: Particles) -> None:
        draws = draws.take(slice(self.sampler.population))
        if self.model.kernel:
            model_checks.check_kernel_terms(self.sampler, draws, self.options.tolerance)
        else:
            model_checks.check_near_posterior(self.sampler, self.model, draws)
        if self.options.precision == "float32":
            model_checks.check_rounding(self.sampler, self.data, draws, self.options.tolerance)

    def _build(self, name: str, path: Path) -> None:
        state, tolerance = self.state, self.options.tolerance
        witnesses = state.all_witnesses() if name == REFERENCE else None
        ladder = self._fixed_ladder(name)
        leg = build_reference_leg(self.sampler, path, witnesses, state.atlas, tolerance, ladder)
        if leg is None:
            self.abandon_reference("no draw from the fitted reference had any likelihood")
            return
        state.legs[name] = leg
        if witnesses and self._prior_leg_is_cheaper():
            self.abandon_reference("the posterior is closer to the prior than to the reference")

    def _prior_leg_is_cheaper(self) -> bool:
        prior, reference = (self.state.legs[name] for name in (PRIOR, REFERENCE))
        first, second = prior.estimate(), reference.estimate()
        agree = abs(first.value - second.value) < 3 * math.hypot(first.std_error, second.std_error)
        return agree and len(prior.betas) == 1 and first.std_error < second.std_error / 2

    def _fixed_ladder(self, name: str) -> int | np.ndarray | None:
        owner = REFERENCE if self.options.path == "reference" else PRIOR
        return self.options.ladder if name == owner else None
