"""Host work that is shared among the cores gives what one pass would."""

import numpy as np
import pytest

from jti.references.gaussian import robust_scale
from jti.support import trees


@pytest.mark.parametrize("seed", range(8))
def test_blocks_within_blocks_keep_the_order_of_rows(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(trees, "_BLOCK_NUMBERS", int(rng.integers(1, 200)))
    rows = rng.normal(size=rng.integers(1, 40, 3))

    def summary(block):
        return block.max((1, 2)), trees.in_blocks(np.sort, block.swapaxes(0, 1)).swapaxes(0, 1)

    highest, ordered = trees.in_blocks(summary, rows)
    np.testing.assert_array_equal(highest, rows.max((1, 2)))
    np.testing.assert_array_equal(ordered, np.sort(rows))


def test_blocks_follow_the_callers_floating_point_rules():
    zeros = np.zeros((1024, 1024))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        trees.in_blocks(np.log, zeros)


def test_robust_scales_of_many_columns():
    scales = np.geomspace(1e-3, 1e3, 400)
    points = scales * (5 + np.random.default_rng(0).normal(size=(4000, 400)))
    before = points.copy()
    middle, scale = robust_scale(points)
    np.testing.assert_allclose([middle / 5, scale], [scales, scales], rtol=0.08)
    np.testing.assert_array_equal(points, before)
