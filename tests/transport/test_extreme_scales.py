"""Values far below the mean cost, and inputs at the limits of float64."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import otdist
from benchmarks import reference, soak
from benchmarks.problems import SHARED_COLUMNS, add_shared_column, blobs
from benchmarks.reference import Data
from otdist._transport.rounding import Flow, round_flow
from tests.assertions import assert_bounds_contain, assert_close, create_cost


def solve_groups_separately(a, b, kind, p):
    """The expected value, when no mass moves between the values of the shared column."""
    groups = np.unique(SHARED_COLUMNS[kind], return_inverse=True)[1]
    total = 0.0
    for group in np.unique(groups):
        x, y = (data.x[groups[np.arange(len(data.x)) % 5] == group] for data in (a, b))
        total += len(x) / len(a.x) * reference.wasserstein(x, y, p)
    return total


@pytest.mark.parametrize("route", ["default", "searched", "device"])
@pytest.mark.parametrize("kind", SHARED_COLUMNS)
@pytest.mark.parametrize(("n", "m", "p"), [(300, 300, 2), (300, 215, 2), (130, 300, 1)])
def test_bounds_meet_with_a_large_shared_column(n, m, p, kind, route, device):
    a, b = blobs(0, n, 3, 1), blobs(1, m, 3, 1)
    x, y = (add_shared_column(data, kind).x for data in (a, b))
    with soak.force_route(route):
        result = otdist.wasserstein(x, y, p=p, device=device)
    assert_bounds_contain(result, solve_groups_separately(a, b, kind, p))


def test_bounds_meet_with_a_timestamp_beyond_the_stored_size(device):
    a, b = blobs(0, 2000, 3, 1), blobs(1, 2000, 3, 1)
    x, y = (add_shared_column(data, "timestamp").x for data in (a, b))
    assert_bounds_contain(
        otdist.wasserstein(x, y, device=device), solve_groups_separately(a, b, "timestamp", 2)
    )


@pytest.mark.parametrize("dim", [3, 40])
def test_gaussian_labels_resolve_features_beside_a_timestamp(dim, rng, device):
    """The reference needs a smaller column, which changes the value by about 1e-6."""
    labels, datasets = np.arange(200) % 2, rng.normal(size=(2, 200, dim))
    a, b = (add_shared_column(Data(x, labels), "timestamp") for x in datasets)
    scaled = [
        data._replace(x=np.c_[1000.0 * (np.arange(200) % 5), data.x[:, 1:]]) for data in (a, b)
    ]
    result = soak.solve(a, b, 2, "gaussian", device=device)
    assert result.converged
    assert result.upper - result.lower <= 1e-3 * result.upper
    assert_close(result.label_table, reference.label_table(*scaled), 1e-4)
    assert result.lower <= reference.otdd(*scaled) * (1 + 1e-5) <= result.upper * (1 + 2e-5)


@pytest.mark.parametrize("epsilon", [0.003, 0.3])
def test_sinkhorn_converged_means_that_the_bounds_met(epsilon, device):
    a, b = blobs(0, 100, 3, 1), blobs(1, 100, 3, 1)
    x, y = (add_shared_column(data, "timestamp").x for data in (a, b))
    groups = [reference.sinkhorn(a.x[k::5], b.x[k::5], epsilon, False) for k in range(5)]
    result = otdist.wasserstein(x, y, solver=otdist.Sinkhorn(epsilon, False), device=device)
    assert_bounds_contain(result, np.mean(groups) + epsilon * np.log(5))


@pytest.mark.parametrize("dim", [1, 3])
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("weight", "position"), [(1e-16, 1e8), (1e-30, 1e15), (1e-12, -1e6)])
def test_bounds_include_a_far_row_of_tiny_weight(weight, position, transpose, dim, device, route):
    x, y = (np.pad(np.c_[v], [(0, 0), (0, dim - 1)]) for v in ([0, 1, position], [0.5, 1.5]))
    datasets = [otdist.Embeddings(x, weights=[0.5, 0.5, weight]), y]
    result = otdist.wasserstein(*datasets[:: -1 if transpose else 1], device=device)
    assert_bounds_contain(result, 0.25 + weight * (abs(position - 1) - 0.5) ** 2)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_integers_above_2_to_the_53_are_exact(dtype, device):
    nanoseconds = (1_700_000_000_000_000_000 + 1_024_000 * np.arange(50)[:, None]).astype(dtype)
    later = nanoseconds + dtype(100)
    assert_bounds_contain(otdist.wasserstein(nanoseconds, later, device=device), 100**2)
    assert_close(otdist.frechet_distance(nanoseconds, later, device=device), 100**2, 1e-6)


def test_integers_that_float64_would_round_are_rejected():
    x = torch.tensor([[0], [2**62 + 1], [-(2**62)]])
    with pytest.raises(ValueError, match=r"a has an integer in row \d that float64 cannot hold"):
        otdist.wasserstein(x, x + 1)
    with pytest.raises(ValueError, match="b has an integer in row 1"):
        otdist.wasserstein(x.double(), x)
    with pytest.raises(ValueError, match=r"over the limit of 2\^63 - 1"):
        otdist.Embeddings(np.array([[2**63 + 1]], np.uint64))


@pytest.mark.parametrize("seed", range(10))
def test_bounds_contain_the_rational_value_on_a_line(seed):
    rng = np.random.default_rng(seed)
    x, y = (
        np.sort(rng.normal(size=6) * 10.0 ** rng.integers(8, size=6)),
        np.sort(rng.normal(size=4)),
    )
    pairs = zip(np.repeat(x, 4), np.repeat(y, 6), strict=True)
    expected = sum((Fraction(u) - Fraction(v)) ** 2 for u, v in pairs) / 24
    result = otdist.wasserstein(x[:, None], y[:, None])
    assert result.converged
    assert Fraction(result.lower) <= expected <= Fraction(result.upper)


def test_rounding_keeps_many_tiny_flows_between_distant_groups():
    """Each flow alone could be rounding error of the masses, but their sum cannot."""
    n, tiny = 200, 1e-15
    data = Data(np.repeat([[0.0, 0.0], [1e6, 0.0]], n // 2, 0))
    cost, indices = create_cost(data, data), torch.arange(n)
    rows, columns = indices.repeat(2), torch.cat([indices, indices.roll(n // 2)])
    mass = torch.cat([cost.a - tiny, torch.full_like(cost.a, tiny)])
    rounded = round_flow(cost, Flow(rows, columns, mass, cost.compute_pair_costs(rows, columns)))
    assert_close(rounded.mass[rounded.costs > 0].sum(), n * tiny, 0.02)
