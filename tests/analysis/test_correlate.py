import math

import numpy as np
import pytest
from scipy import stats

import otdist
from benchmarks.problems import blobs
from tests.assertions import assert_close


def test_coefficients_line_and_interval_match_references(rng):
    x = rng.integers(0, 12, 29).astype(float)
    y, targets = 3 - x + rng.normal(size=29), np.arange(29) % 2
    result = otdist.correlate(x, y, targets=targets)
    assert_close(
        [result.pearson, result.spearman],
        [stats.pearsonr(x, y)[0], stats.spearmanr(x, y)[0]],
        1e-12,
    )
    assert_close(result.per_target[1].pearson, stats.pearsonr(x[1::2], y[1::2])[0], 1e-12)
    assert_close([result.slope, result.intercept], np.polyfit(x, y, 1), 1e-9)
    lines = [np.poly1d(np.polyfit(np.delete(x, i), np.delete(y, i), 1)) for i in range(29)]
    predictions, residuals = np.array(
        [(line(20), abs(y[i] - line(x[i]))) for i, line in enumerate(lines)]
    ).T
    assert_close(
        result.predict(20)[1:],
        [np.sort(predictions - residuals)[2], np.sort(predictions + residuals)[26]],
        1e-9,
    )
    assert result.predict(20, 0.99).high == math.inf


def test_square_matrix_excludes_its_diagonal():
    matrix = otdist.pairwise({k: blobs(k, 30, 2, shift=k).x for k in range(4)}, metric="frechet")
    scores = (9 - 2 * matrix.values).fill_diagonal_(math.nan)
    keyed = {(i, j): float(scores[i, j]) for j in range(4) for i in range(4) if i != j}
    for score_input in (scores, keyed):
        result = otdist.correlate(matrix, score_input)
        assert_close([result.slope, result.mean_pearson, len(result.scores)], [-2, -1, 12], 1e-9)


@pytest.mark.parametrize(
    ("distances", "scores", "message"),
    [
        ([1, 2, 3], [1, 2], "shape"),
        ([1, 1, 1], [1, 2, 3], "vary"),
        ([1, 2, 3], [1, math.nan, 3], "scores has NaN in row 1"),
        ({"a": 1}, {"b": 1}, "no distance"),
    ],
)
def test_bad_input_is_rejected(distances, scores, message):
    with pytest.raises(ValueError, match=message):
        otdist.correlate(distances, scores)
