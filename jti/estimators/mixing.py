"""Whether chains agree on every parameter. Draws have shape (draws, chains, parameters)."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri, stdtr

from jti.support.trees import in_blocks

# A discrete value this rare has too few visits to judge, and too little mass to matter.
_RARE = 0.02
_STEADY_CHANCE = 1e-3  # of a false alarm, which only lengthens a warm-up


def normal_scores(draws: np.ndarray) -> np.ndarray:
    """Ranks as normal deviates, stacked with those of distances from the median.

    A parameter that is all but constant gets zeros.
    """
    columns = draws.reshape(-1, draws.shape[-1]).T
    shares = (np.arange(2 * columns.shape[1] - 1) + 1) / (2 * columns.shape[1])
    tables = ndtri([shares, np.abs(2 * shares - 1) * 0.998 + 0.001]).astype(np.float32)
    doubled, varied = in_blocks(_doubled_ranks, columns)
    return (tables[:, doubled.T] * varied).reshape(2, *draws.shape)


def _doubled_ranks(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Also whether each parameter varies."""
    flat = np.ascontiguousarray(columns)
    count, order = flat.shape[1], np.argsort(flat, 1)
    ordered = np.take_along_axis(flat, order, 1)
    # Ties share the mean of their first and last places. SciPy's rankdata is five times slower.
    places, steps = np.arange(count, dtype=np.int32), ordered[:, 1:] != ordered[:, :-1]
    first = np.maximum.accumulate(np.pad(steps, ((0, 0), (1, 0))) * places, 1)
    from_end = np.maximum.accumulate(np.pad(steps[:, ::-1], ((0, 0), (1, 0))) * places, 1)
    doubled = np.empty_like(first)
    np.put_along_axis(doubled, order, first + count - 1 - from_end[:, ::-1], 1)
    return doubled, (ordered != ordered[:, count // 2, None]).mean(1) > _RARE


def r_hat(scores: np.ndarray) -> np.ndarray:
    """Rank-normalised R-hat by parameter (Vehtari et al. 2021), from `normal_scores`.

    With all the draws of an independent run as one chain, it is the nested R-hat of Margossian
    et al. (2022).
    """
    between, within = scores.mean(1).var(1, ddof=1), scores.var(1, ddof=1).mean(1)
    ratio = np.where(between > 1e-12, between / np.maximum(within, 1e-12), 0)
    return np.sqrt(1 - 1 / scores.shape[1] + ratio).max(0)


def r_hat_and_drift(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`r_hat` and `chance_of_drift`, without holding every parameter's scores at once."""

    def judged(by_parameter: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = normal_scores(np.moveaxis(by_parameter, 0, -1))
        return r_hat(scores), chance_of_drift(scores)

    return in_blocks(judged, np.moveaxis(draws, -1, 0))


def chance_of_drift(scores: np.ndarray) -> np.ndarray:
    """By parameter, the chance that steady chains would shift so far between their halves."""
    half, chains = scores.shape[1] // 2, scores.shape[2]
    shifts = scores[:, -half:].mean(1) - scores[:, :half].mean(1)
    error = np.sqrt(shifts.var(1, ddof=1) / chains + 1e-12)
    return 2 * stdtr(chains - 1, -np.abs(shifts.mean(1) / error).max(0))


def is_steady(scores: np.ndarray) -> bool:
    """Whether a warm-up may end, since no parameter drifts."""
    return bool(chance_of_drift(scores).min() > _STEADY_CHANCE / scores.shape[-1])
