"""The label table's bounds against exact rational arithmetic, with no tolerance."""

import math
from fractions import Fraction

import numpy as np
import pytest
import scipy.linalg
import torch

import otdist
from benchmarks.reference import Data
from otdist._gaussian.factors import _factor_tiles
from otdist._metrics.inputs import prepare_measures
from otdist._metrics.label_distances import compute_label_table
from otdist._numerics.error_bounds import bound_fit_error
from otdist._runtime.context import ExecutionContext

SQRT_BITS = 300
# A table with rtol = 1 keeps the trace formula, and one with rtol = 0 is all recomputed.
RTOLS = [1.0, 1e-4, 0.0]

to_fractions = np.vectorize(Fraction, otypes=[object])


def enclose_sqrt(value):
    """Return rational lower and upper bounds of the root, which are equal if it is rational."""
    scaled = value.numerator * value.denominator << 2 * SQRT_BITS
    root, denominator = math.isqrt(scaled), value.denominator << SQRT_BITS
    return np.array([Fraction(root, denominator), Fraction(root + (root**2 < scaled), denominator)])


def compute_exact_moments(data, correction):
    """Yield the rational mean and covariance of each class."""
    for label in np.unique(data.y):
        rows = to_fractions(data.x[data.y == label])
        weights = to_fractions(np.ones(len(rows)) if data.w is None else data.w[data.y == label])
        weights /= weights.sum()
        centered = rows - weights @ rows
        divisor = 1 - correction * (weights @ weights)
        yield weights @ rows, (centered.T * weights) @ centered / divisor


def enclose_distance(left, right, method):
    """Return rational bounds of D². For "gaussian", one covariance must have rank 2 or less."""
    (left_mean, left_covariance), (right_mean, right_covariance) = left, right
    total = ((left_mean - right_mean) ** 2).sum()
    if method == "means":
        return total, total
    if method == "diagonal":
        cross_term = sum(
            map(enclose_sqrt, left_covariance.diagonal() * right_covariance.diagonal())
        )
    else:
        # With two nonzero eigenvalues, sqrt(u) + sqrt(v) = sqrt(u + v + 2 sqrt(u v)).
        product = left_covariance @ right_covariance
        eigenvalue_product = (product.trace() ** 2 - (product * product.T).sum()) / 2
        low, high = product.trace() + 2 * enclose_sqrt(eigenvalue_product)
        cross_term = enclose_sqrt(low)[0], enclose_sqrt(high)[1]
    total += left_covariance.trace() + right_covariance.trace()
    return total - 2 * cross_term[1], total - 2 * cross_term[0]


def enclose_table(a, b, method, correction):
    left, right = (list(compute_exact_moments(data, correction)) for data in (a, b))
    return np.array([[enclose_distance(u, v, method) for v in right] for u in left])


def assert_tables_enclose(a, b, expected, method, correction, device, requires_grad=False):
    """Check each power and tolerance against the ``(ka, kb, 2)`` rational bounds of D²."""
    inputs = [otdist.Embeddings(*data).to(device) for data in (a, b)]
    inputs[0].features.requires_grad_(requires_grad)
    left, right = prepare_measures(*inputs, device, use_labels=True)
    context = ExecutionContext(left.mass.device)
    for rtol in RTOLS:
        for p in (2, 1):
            table = compute_label_table(left, right, method, p, correction, rtol, context)
            lower, upper = (to_fractions(part.cpu().numpy()) for part in (table.lower, table.upper))
            assert (lower ** (2 // p) <= expected[..., 0]).all(), (rtol, p)
            assert (expected[..., 1] <= upper ** (2 // p)).all(), (rtol, p)
            assert ((table.lower <= table.values) & (table.values <= table.upper)).all()


def create_datasets(case, class_sizes, dim, rng):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    x, y = rng.normal(size=(2, len(labels), dim))
    weights = None
    if case == "near_equal":
        y = x + 10.0 ** rng.integers(-15, -4) * y
    elif case == "identical":
        y = x
    elif case == "common_offset":
        x, y = x + 1e9, x + 1e9 + 1e-3 * y
    elif case == "class_offsets":
        x = x + 1e8 * labels[:, None]
        y = x + 1e-3 * y
    elif case == "dominant_column":
        x[:, 0] = y[:, 0] = 1e9 * x[:, 0]
    elif case == "near_singular":
        x, y = (rows[:, :1] * rng.normal(size=dim) + 1e-8 * rows for rows in (x, y))
    elif case == "weights":
        weights = 10.0 ** rng.uniform(-6, 0, len(labels))
    elif case == "dominant_weight":
        x = x + 1e6 * labels[:, None]
        y, weights = x + y, 10.0 ** rng.uniform(-15, -10, len(labels))
        weights[np.cumsum(class_sizes) - 1] = 1
    else:
        assert case == "independent"
    return Data(x, labels, weights), Data(y, labels, weights)


CASES = [
    "independent",
    "near_equal",
    "identical",
    "common_offset",
    "class_offsets",
    "dominant_column",
    "near_singular",
    "weights",
    "dominant_weight",
]
# Class sizes and dimension. In each, every covariance has rank 2 or less.
SHAPES = [((2, 5, 30), 1), ((2, 3, 30), 2), ((2, 3, 3), 6), ((12,), 2)]


@pytest.mark.parametrize("method", ["gaussian", "diagonal", "means"])
@pytest.mark.parametrize("correction", [0, 1])
@pytest.mark.parametrize("case", CASES)
def test_bounds_enclose_exact_distances(case, correction, method, rng, device):
    for class_sizes, dim in SHAPES:
        a, b = create_datasets(case, class_sizes, dim, rng)
        expected = enclose_table(a, b, method, correction)
        assert_tables_enclose(a, b, expected, method, correction, device)
        if method == "gaussian":
            assert_tables_enclose(a, b, expected, method, correction, device, requires_grad=True)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("spectrum", ["flat", "decaying", "singular", "near_equal"])
@pytest.mark.parametrize("dim", [16, 256])
def test_bounds_enclose_commuting_covariances(dim, spectrum, requires_grad, rng, device):
    """For a Hadamard matrix H, the rows ``±s[k] * H[k]`` have the eigenvalues ``s²``."""
    scales = rng.integers(1 << 29, 1 << 30, size=(2, 2, dim))
    if spectrum == "decaying":
        scales >>= np.arange(dim) * 29 // dim
    elif spectrum == "singular":
        scales *= rng.random(scales.shape) < 0.8
    elif spectrum == "near_equal":
        scales[1] = scales[0] + rng.integers(-1, 2, size=(2, dim))
    rows = scales[..., None] * scipy.linalg.hadamard(dim)
    features = np.concatenate([rows, -rows], 2).reshape(2, -1, dim) + 2.0**35
    a, b = (Data(x, np.repeat([0, 1], 2 * dim)) for x in features)
    exact = ((scales[0, :, None] - scales[1]).astype(object) ** 2).sum(2)
    expected = np.stack([exact, exact], 2)
    assert_tables_enclose(a, b, expected, "gaussian", 0, device, requires_grad)


@pytest.mark.parametrize("row_count", [1_000, 100_003])
@pytest.mark.parametrize("dim", [1, 3])
def test_bounds_enclose_classes_of_one_repeated_row(dim, row_count, rng, device):
    """The rounding errors in a sum of equal terms are correlated, so they do not cancel."""
    points = rng.normal(size=(2, 4, dim))
    points[1] = points[0] + 1e-9 * points[1]
    labels = np.repeat(np.arange(4), [1, row_count, row_count, row_count])
    a, b = Data(points[0, labels], labels), Data(points[1], np.arange(4))
    exact = ((to_fractions(points[0, :, None]) - to_fractions(points[1])) ** 2).sum(2)
    assert_tables_enclose(a, b, np.stack([exact, exact], 2), "means", 0, device)


@pytest.mark.parametrize("correction", [0, 1])
@pytest.mark.parametrize("dim", [3, 8])
def test_bounds_enclose_classes_of_two_repeated_rows(dim, correction, rng, device):
    """Correlated rounding errors would add variance in the null space of the covariance."""
    labels = np.repeat([0, 1], 20_000)
    directions = rng.normal(size=(2, dim))
    x = np.resize([1, -1], len(labels))[:, None] * directions[labels]
    y = np.concatenate([rng.normal(size=(20, dim)), directions[:1], -directions[:1]])
    a, b = Data(x, labels), Data(y, np.repeat([0, 1], [20, 2]))
    scale = Fraction(20_000, 20_000 - correction)
    left = [(0 * row, scale * np.outer(row, row)) for row in to_fractions(directions)]
    right = list(compute_exact_moments(b, correction))
    expected = np.array([[enclose_distance(u, v, "gaussian") for v in right] for u in left])
    assert_tables_enclose(a, b, expected, "gaussian", correction, device)


@pytest.mark.parametrize("dim", [64, 200])
def test_qr_of_repeated_rows_stays_within_the_fit_error(dim, rng, device):
    """The exact factor has rank one, so any part of the computed one beside that row is error."""
    row = torch.tensor(rng.normal(size=(1, dim)), device=device)
    (factor,) = _factor_tiles([torch.cat([row, -row]).repeat(500, 1)[None] / 1000**0.5])
    error = (factor - factor @ row.T @ row / row.square().sum()).norm()
    assert error <= bound_fit_error(row.norm(dim=1), 0 * row, 1.0, 1000)
