import itertools

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from benchmarks.problems import MissingData, read
from jti.apps import mixtures

GALAXY_PRIORS = {"mean": dist.Normal(20, 10), "variance": dist.InverseGamma(3.0, 20.0)}


@pytest.mark.parametrize(
    ("shared", "values"), [(True, {2: -239.764, 3: -226.803}), (False, {3: -226.791})]
)
def test_the_galaxies_published_values(shared, values, key, assert_right):
    try:
        velocities = read("galaxies.csv") / 1000
    except MissingData as reason:
        pytest.skip(str(reason))
    found = mixtures.sweep(key, velocities, values, shared_variance=shared, **GALAXY_PRIORS)
    for k, value in values.items():
        assert_right(found.results[k], value, 0.01)


def enumerated(points, k):
    """Means ~ N(0, 3) and each variance ~ InverseGamma(3, 2), integrated on a grid."""
    log_variance = np.linspace(-6, 8, 300)
    log_prior = (
        stats.invgamma.logpdf(np.exp(log_variance), 3, scale=2) + log_variance + np.log(14 / 299)
    )
    clusters = {(): 0.0}
    for size in range(1, len(points) + 1):
        for rows in itertools.combinations(range(len(points)), size):
            covariances = [9 + np.exp(value) * np.eye(size) for value in log_variance]
            densities = np.array(
                [
                    stats.multivariate_normal.logpdf(points[list(rows)].T, np.zeros(size), c)
                    for c in covariances
                ]
            )
            clusters[rows] = special.logsumexp(densities + log_prior[:, None], 0).sum()
    terms = []
    for labels in map(np.array, itertools.product(range(k), repeat=len(points))):
        groups = [tuple(np.flatnonzero(labels == label)) for label in range(k)]
        terms.append(sum(clusters[rows] + special.gammaln(1 + len(rows)) for rows in groups))
    return special.logsumexp(terms) + special.gammaln(k) - special.gammaln(k + len(points))


@pytest.mark.slow
def test_two_dimensions_match_enumeration_and_share_a_compilation(key, assert_right, compilations):
    points = np.array([[-4.0, 1], [-3.5, 1.5], [4, -2], [0, 5]])
    priors = {"mean": dist.Normal(0, 3), "variance": dist.InverseGamma(3.0, 2.0)}
    mixtures.sweep(key, points, [4], **priors)
    compilations()
    found = mixtures.sweep(key, points, [5, 6], **priors)
    assert compilations() == 0
    for k in (5, 6):
        assert_right(found.results[k], enumerated(points, k))
