import numpy as np
import pytest

import otdist
from tests.assertions import assert_close


@pytest.mark.parametrize("weighted", [False, True])
def test_merged_moments_match_concatenated_rows(weighted, rng):
    x = (rng.normal(size=(300, 7)) + 1e6).astype("f4")
    w = rng.random(300).round(1) + 0.1 if weighted else None
    first, second = otdist.Moments(), otdist.Moments()
    for target, rows in ((first, slice(1)), (first, slice(1, 90)), (second, slice(90, 300))):
        target.update(otdist.Embeddings(x[rows], weights=None if w is None else w[rows]))
    first.update(x[:0])
    before = second.gaussian().covariance
    merged = otdist.Moments().merge(second).merge(otdist.Moments()).merge(first)
    assert merged.count == 300
    assert_close(merged.gaussian().mean, np.average(x.astype(float), 0, w), 1e-14)
    assert_close(merged.gaussian().covariance, np.cov(x.T.astype(float), aweights=w), 0, 1e-9)
    assert second.gaussian().covariance.equal(before)


def test_rejected_batch_leaves_state_unchanged(rng):
    x = rng.normal(size=(9, 3))
    moments = otdist.Moments()
    with pytest.raises(ValueError, match="two rows"):
        moments.gaussian()
    moments.update(x)
    with pytest.raises(ValueError, match="batch has 4 columns but the earlier data has 3"):
        moments.update(np.ones((2, 4)))
    with pytest.raises(ValueError, match="batch has NaN in row 0"):
        moments.update(x * np.nan)
    assert_close(moments.gaussian().covariance, np.cov(x.T), 1e-12)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_integers_that_float64_would_round_are_rejected(dtype):
    rows = np.array([[2**60], [2**60 + 1024], [2**60 + 1]], dtype)
    message = "has an integer in row 2 that float64 cannot hold exactly"
    with pytest.raises(ValueError, match=f"data {message}"):
        otdist.Gaussian.fit(rows)
    moments = otdist.Moments().update(rows[:2])
    with pytest.raises(ValueError, match=f"batch {message}"):
        moments.update(rows)
    for gaussian in (otdist.Gaussian.fit(rows[:2]), moments.gaussian()):
        assert gaussian.count == 2
        assert_close(gaussian.covariance, [[2 * 512**2]], 1e-15)
