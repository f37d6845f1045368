"""The kinds of work that an attempt can do in one round."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from jti.checks import convergence, densities, thresholds
from jti.checks.agreement import fits_hopelessly, unreached
from jti.checks.model import check_near_posterior
from jti.checks.parameters import Parameters
from jti.checks.prior import check_sample_matches_log_prob
from jti.checks.propriety import check_draws_are_bounded, check_tails_fall
from jti.checks.saturation import check_saturation
from jti.engine.given_draws import states_at
from jti.engine.options import Options
from jti.engine.posterior_frame import seams_for
from jti.engine.reference_leg import ReferenceBuilder
from jti.engine.state import MASS, PRIOR, REFERENCE, Attempt
from jti.engine.survey import PRIOR_DRAWS, compile_ahead, survey
from jti.model.definition import Model
from jti.model.density import Data
from jti.modes.exploring import explore
from jti.modes.search import MAX_COPIED_LABELS, merge_copies, widen_search
from jti.references.gaussian import times
from jti.runtime.memory import LARGE_SIZE, USUAL_WIDTH, plan_batch, work_per_draw
from jti.runtime.particles import Particles
from jti.runtime.population import Population
from jti.support.budgets import USUAL_CHAINS
from jti.tempering.laying import retune, start_leg, useful_jumps
from jti.tempering.leg import MAX_WATCHED, Leg, restarted
from jti.tempering.path import Path
from jti.tempering.sampler import PRIOR_PATH, Sampler

FIRST_SWEEPS = 16
FIRST_JUMPS = 32  # sweeps; a shorter leg may fail its checks for no other reason than that
COSTLY_WORK = 1e6  # of a draw; above it, sampling takes longer than another compilation
MAX_REPAIRS = 3
MAX_EXACT_PER_CHAIN_DRAW = 32
MIN_GROWTH, MAX_GROWTH = 1.25, 4
AIM = 0.9  # under the tolerance, which keeps the decision to stop nearly independent of the draws
# With more, under many labels, the prior leg is cheaper. It needs no copies: they have the same
# likelihood, so chains that never switch labels still give the right Z.
FEW_MODES = 4
UNLISTED_NATS = 3.0  # a full list of modes that is this far below the prior leg has missed most


def growth_to_reach(tolerance: float, error: float) -> float:
    """The factor by which to multiply the draws."""
    return float(np.clip((error / (AIM * tolerance)) ** 2, MIN_GROWTH, MAX_GROWTH))


@dataclass(frozen=True)
class Rounds:
    model: Model
    data: Data
    options: Options
    sampler: Sampler
    given_draws: dict[str, np.ndarray]
    attempt: Attempt
    is_first: bool  # whether no other attempt has laid out chains

    @property
    def parameters(self) -> Parameters:
        return Parameters(self.sampler, self.model.exchangeable > 1)

    def survey(self) -> None:
        sampler, attempt = self.sampler, self.attempt
        if self.is_first:
            compile_ahead(sampler, ranking=self.options.path == "both")
        effort = self.options.search * attempt.effort
        found = survey(
            sampler, self.model, PRIOR_DRAWS, effort, improper=bool(self.options.improper)
        )
        if found.atlas and self.is_first:  # it tests the model, which attempts share
            check_sample_matches_log_prob(
                sampler, found.draws.take(slice(PRIOR_DRAWS)), found.atlas.basis
            )
        if found.atlas and self.model.exchangeable > MAX_COPIED_LABELS:
            merge_copies(
                sampler, found.atlas, found.draws.usable().state, int(self.model.exchangeable)
            )
        if found.atlas and self.given_draws:
            start = np.median(found.draws.usable().state, 0)
            attempt.given_states = states_at(sampler, self.given_draws, start)
            explore(sampler, found.atlas, attempt.given_states)
        attempt.prior_draws, attempt.atlas, attempt.failed_draws = found
        if self.is_first:
            self._narrow_if_simple()
            attempt.poor_mode = self._has_poor_mode()

    def _has_poor_mode(self) -> bool:
        """The prior leg would show it too, but in a large model the replicate should not wait."""
        atlas, size = self.attempt.atlas, self.sampler.density.size
        if not (atlas and atlas.modes and size > LARGE_SIZE):
            return False
        mode, noise = atlas.heaviest, self.sampler.rng.standard_normal((USUAL_WIDTH, size))
        draws = self.sampler.evaluate(mode.shape.mean + times(mode.shape.factor, noise)).usable()
        return draws.length > 0 and fits_hopelessly(mode, draws)

    def _narrow_if_simple(self) -> None:
        """Chains are there to find mass and to mix. Where one mode is plain, half of them do."""
        sampler, atlas = self.sampler, self.attempt.atlas
        simple = atlas and atlas.concave and atlas.pieces == 1 and not atlas.optima
        usual = sampler.plan.width == USUAL_WIDTH
        if simple and usual and work_per_draw(sampler.density) > COSTLY_WORK:
            plan, chains = sampler.plan, sampler.population // 2
            sampler.plan = plan_batch(plan.density, self.data, plan.kernel, sampler.devices, chains)

    def start_prior_leg(self) -> None:
        sampler, attempt, draws = self.sampler, self.attempt, self.attempt.prior_draws
        assert draws is not None
        path = Path(attempt.atlas.basis if attempt.atlas else None)
        exact = Population.from_host(sampler.devices, draws)
        leg, ends = start_leg(sampler, path, exact, self._fixed_ladder(PRIOR))
        walked = ends.take(slice(MAX_WATCHED)).on_host(gradients=False)
        self._check_posterior_draws(walked)
        leg.base = draws.log_likelihood[:PRIOR_DRAWS].astype(float)
        leg.extend(sampler, FIRST_SWEEPS)
        if self.model.kernel:  # the walk's chunks were too short to show a fault that builds up
            self._check_posterior_draws(leg.tally.draws.take(slice(None, None, -1)))
        if self.options.path == "both" and attempt.atlas:
            everyone = leg.everyone(sampler)
            some = everyone.take(sampler.rng.permutation(everyone.length)[:MAX_WATCHED])
            tempered = some.on_host(gradients=False).state
            effort = self.options.search * attempt.effort
            widen_search(sampler, attempt.atlas, draws, tempered, effort)
        attempt.legs[PRIOR], attempt.witnesses = leg, walked
        if self.options.path == "both" and self._has_too_many_modes():
            self.abandon_reference("a reference would have to hold too many modes or copies")

    def start_reference_leg(self) -> None:
        assert self.attempt.prior_draws is not None
        self._adopt(
            self._builder(REFERENCE).for_posterior(
                self.attempt.prior_draws, self.attempt.legs.get(PRIOR)
            )
        )

    def start_mass_leg(self) -> None:
        assert self.attempt.prior_draws is not None
        draws = self.attempt.prior_draws.take(slice(PRIOR_DRAWS))
        self._check_saturation(draws, Path(likelihood=False))
        leg = self._builder(MASS).for_prior(draws)
        if leg is None:
            self.abandon_reference("the prior's mass could not be measured")
        else:
            self.attempt.legs[MASS] = leg

    def improve(self, name: str) -> None:
        """Samples a leg again: for longer or, when that has been tried enough, retuned.

        Draws that failed a check may not be in equilibrium, so they become burn-in. A leg that
        passes every other check, and whose round trips have begun, simply goes on.
        """
        leg, ladder = self.attempt.legs[name], self._fixed_ladder(name)
        estimate = leg.estimate()
        mendable = name == REFERENCE and self.attempt.repairs < MAX_REPAIRS and leg.reach == 1
        if mendable and not leg.jumps and leg.sweeps >= 128:
            # Chains with short moves stick where the reference is too thin, so it is refitted.
            stuck = leg.path.integrand(leg.tally.draws.terms) > estimate.value + 5
            self.repair(leg.posterior_draws().take(stuck))
            return
        if sweeps := convergence.sweeps_to_enough_round_trips(leg):
            return leg.extend(self.sampler, sweeps)
        adaptable, uneven = not isinstance(ladder, np.ndarray), convergence.has_uneven_weights(leg)
        seen = estimate.base_variance - leg.unseen_variance / len(leg.base)
        if uneven or seen > max(estimate.chain_variance, self.options.tolerance**2) / 4:
            leg.add_base(self.sampler, len(leg.base))
        gap = adaptable and (uneven or leg.rejection.max() > thresholds.MAX_REJECTION)
        divergent = convergence.has_divergences(leg)
        patience = (32 if gap or divergent else 128 + 16 * len(leg.betas)) * 2**leg.retunings
        if leg.sweeps >= FIRST_JUMPS and self.attempt.atlas and self.attempt.atlas.optima:
            leg = replace(leg, jumps=useful_jumps(self.sampler, leg))
        if leg.sweeps >= patience:
            fewest = 2 * len(leg.betas) if uneven else 1
            fresh = retune(self.sampler, leg, ladder, cautious=divergent, fewest=fewest)
            fresh.extend(self.sampler, leg.sweeps)
        else:
            fresh = restarted(self.sampler, leg)
            fresh.extend(self.sampler, convergence.sweeps_to_try_next(leg))
        self.attempt.legs[name] = fresh

    def repair(self, missed: Particles) -> None:
        """Rebuilds the reference leg to cover the `missed` draws."""
        self._adopt(self._builder(REFERENCE).covering(self.attempt.legs[REFERENCE], missed))
        self.attempt.repairs += 1

    def abandon_reference(self, reason: str) -> None:
        self.attempt.abandoned = reason

    def require_proper_posterior(self) -> None:
        draws = self.attempt.leading.posterior_draws()
        for check in (check_draws_are_bounded, check_tails_fall):
            check(self.sampler, draws, self.options.improper)

    def reduce_error(self, tolerance: float) -> None:
        """Adds exact draws and sweeps in the proportion that reaches `tolerance` soonest."""
        legs = [self.attempt.legs[name] for name in self.attempt.counted]
        estimates = [leg.estimate() for leg in legs]
        variances = np.array([(part.base_variance, part.chain_variance) for part in estimates])
        costs = np.array([(len(leg.base), leg.tally.evaluations) for leg in legs]) + 1
        growth = np.sqrt(variances / costs) * np.sqrt(variances * costs).sum()
        most = growth_to_reach(tolerance, math.sqrt(growth.max()))
        growth = np.maximum(growth * most / growth.max(), 1 if most > MIN_GROWTH else most)
        for leg, (base_growth, chain_growth) in zip(legs, growth):
            exact = len(leg.base) * base_growth
            fewest = exact * np.isfinite(leg.base).mean() / MAX_EXACT_PER_CHAIN_DRAW / leg.ladders
            leg.add_base(self.sampler, math.ceil(exact) - len(leg.base))
            leg.extend(self.sampler, math.ceil(max(leg.sweeps * chain_growth, fewest)) - leg.sweeps)

    def unreached_modes(self) -> int:
        """How many modes would matter, with all their copies, but the prior leg never reaches."""
        attempt, prior = self.attempt, self.attempt.legs[PRIOR]
        if attempt.atlas is None:
            return 0
        log_mass = attempt.log_prior_mass
        symmetry = attempt.atlas.symmetry
        labels = len(symmetry.blocks) if symmetry else self.model.exchangeable
        log_total = prior.estimate().value - math.lgamma(labels + 1)
        log_total += attempt.atlas.log_prior_mass if log_mass is None else log_mass
        return len(unreached(attempt.atlas.significant(), prior.tally.draws, log_total))

    def _has_too_many_modes(self) -> bool:
        """Whether they cannot be listed, and the prior leg gets to the heavy ones by itself."""
        atlas = self.attempt.atlas
        if atlas is None:
            return False
        copied = self.model.exchangeable > MAX_COPIED_LABELS
        # A labelling is compiled for each K, which a short prior leg would not repay.
        short = len(self.attempt.legs[PRIOR].betas) <= thresholds.MAX_PLAIN_RUNGS
        few = 0 < len(atlas.significant()) <= FEW_MODES
        copied = copied and (not few or (short and atlas.symmetry is not None))
        crowded = bool(atlas.modes) and not atlas.listed()
        if atlas.pieces >= atlas.capacity and self.attempt.normalized and not atlas.is_forest:
            crowded |= atlas.log_mass < self.attempt.legs[PRIOR].estimate().value - UNLISTED_NATS
        if crowded and self.attempt.witnesses:  # twelve seams cut one peak into thousands
            crowded = seams_for(self.sampler, self.attempt.witnesses, PRIOR_PATH) is None
        return (copied or crowded) and not self.unreached_modes()

    def _check_saturation(self, draws: Particles, path: Path) -> None:
        def terms_of(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            found = self.sampler.evaluate_raw(states, path)
            return found.log_prior, found.log_likelihood

        check_saturation(draws.state, terms_of, self.sampler.report)

    def _check_posterior_draws(self, draws: Particles) -> None:
        sampler, tolerance = self.sampler, self.options.tolerance
        draws = draws.take(slice(USUAL_CHAINS))
        if self.options.improper:
            check_draws_are_bounded(sampler, draws, self.options.improper)
        if self.model.kernel:
            densities.check_kernel_terms(sampler, draws, tolerance)
        else:
            self._check_saturation(draws.usable(), PRIOR_PATH)
            check_near_posterior(sampler, self.model, draws)
        if self.options.precision == "float32":
            densities.check_rounding(sampler, self.data, draws, tolerance)
        # The chains and the exact draws are evaluated by different programs.
        both = draws, sampler.evaluate(draws.state)
        self.attempt.faults += [
            problem
            for carried in both
            for problem in densities.plain_evaluation_problems(sampler, sampler.data, carried)
        ][:1]

    def _builder(self, name: str) -> ReferenceBuilder:
        attempt = self.attempt
        assert attempt.atlas is not None
        witnesses = attempt.all_witnesses() if name == REFERENCE else None
        return ReferenceBuilder(
            self.sampler,
            attempt.atlas,
            witnesses,
            attempt.given_states,
            self.options.tolerance,
            self._fixed_ladder(name),
        )

    def _adopt(self, leg: Leg | None) -> None:
        if leg is None:
            self.abandon_reference("no draw from the fitted reference had any likelihood")
            return
        self._check_posterior_draws(leg.posterior_draws().take(slice(None, None, -1)))
        self.attempt.legs[REFERENCE] = leg
        if PRIOR in self.attempt.legs and self._prior_leg_is_cheaper():
            self.abandon_reference("the posterior is closer to the prior than to the reference")

    def _prior_leg_is_cheaper(self) -> bool:
        prior, reference = (self.attempt.legs[name] for name in (PRIOR, REFERENCE))
        first, second = prior.estimate(), reference.estimate()
        error = math.hypot(first.std_error, second.std_error)
        agree = abs(first.value - second.value) < thresholds.LEGS_DIFFER * error
        return agree and len(prior.betas) == 1 and first.std_error < second.std_error / 2

    def _fixed_ladder(self, name: str) -> int | np.ndarray | None:
        owner = REFERENCE if self.options.path == "reference" else PRIOR
        return self.options.ladder if name == owner else None
