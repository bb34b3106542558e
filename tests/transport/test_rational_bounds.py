"""The bounds against exact rational arithmetic on the stored inputs, with no tolerance."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import otdist
from benchmarks import soak
from benchmarks.reference import Data
from otdist._backends.torch_backend import BfloatBackend, DifferenceBackend, TorchBackend
from otdist._backends.triton_backend import HalfTritonBackend, TritonBackend
from otdist._numerics.error_bounds import sum_accurately
from otdist._numerics.precision import EPS
from tests.assertions import create_cost, use_only_backend

to_fractions = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])


def solve_exactly(costs, a, b):
    """Return the transport cost by successive shortest paths, with Bellman-Ford."""
    (n, m), supply, demand = costs.shape, list(a), list(b)
    flow = np.full((n, m), Fraction(0))
    while any(supply):
        distances = [0 if left else None for left in supply] + [None] * m
        parents, is_changed = {}, True
        while is_changed:
            is_changed = False
            for i, j in itertools.product(range(n), range(m)):
                arcs = [(i, n + j, costs[i, j])] + [(n + j, i, -costs[i, j])] * bool(flow[i, j])
                for start, end, cost in arcs:
                    if distances[start] is None:
                        continue
                    if distances[end] is None or distances[start] + cost < distances[end]:
                        distances[end], parents[end], is_changed = (
                            distances[start] + cost,
                            start,
                            True,
                        )
        path = [min((n + j for j in range(m) if demand[j]), key=distances.__getitem__)]
        while path[-1] in parents:
            path.append(parents[path[-1]])
        forward = [(i, j - n) for j, i in zip(path[::2], path[1::2], strict=True)]
        backward = [(i, j - n) for i, j in zip(path[1::2], path[2::2], strict=False)]
        amount = min(supply[path[-1]], demand[path[0] - n], *(flow[edge] for edge in backward))
        for edges, sign in ((forward, 1), (backward, -1)):
            for edge in edges:
                flow[edge] += sign * amount
        supply[path[-1]] -= amount
        demand[path[0] - n] -= amount
    return (flow * costs).sum()


def compute_ground(x, y, p, rounding):
    """At p = 1, roots are rounded down (0) or up (1) at the 200th bit."""
    squared = ((x[:, None] - y) ** 2).sum(2)
    if p == 2:
        return squared
    roots = [math.isqrt(int(value * 4**200)) + rounding * bool(value) for value in squared.flat]
    return np.reshape([Fraction(root, 2**200) for root in roots], squared.shape)


def compute_costs(a, b, p, method, rounding):
    """Return the exact cost matrix and masses."""
    points = [to_fractions(data.x) for data in (a, b)]
    masses = [to_fractions(data.w) / to_fractions(data.w).sum() for data in (a, b)]
    costs = compute_ground(*points, p, rounding)
    for i, j in itertools.product(set(a.y), set(b.y)) if method else ():
        rows, columns = a.y == i, b.y == j
        (x, u), (y, v) = (
            (each[mask], mass[mask] / mass[mask].sum())
            for each, mass, mask in zip(points, masses, (rows, columns), strict=True)
        )
        if method == "means":
            distance = compute_ground((u @ x)[None], (v @ y)[None], p, rounding)[0, 0]
        else:
            distance = solve_exactly(compute_ground(x, y, p, rounding), u, v)
        costs[np.ix_(rows, columns)] += distance
    return costs, *masses


def draw_problem(seed):
    rng = np.random.default_rng(seed)
    dim, dtype = rng.choice([1, 2, 3, 12]), rng.choice(["f4", "f8"])
    scale, offset = rng.choice([1, 1e-6, 1e6]), rng.choice([0, 0, 1e4])
    datasets = []
    for n in rng.integers(1, 8, size=2):
        x = rng.normal(size=(n, dim)) * rng.choice([1, 1, 30], size=(n, 1))
        weights = [np.ones(n), rng.integers(1, 9, size=n), rng.lognormal(0, 3, n)][seed % 3]
        datasets.append(
            Data(((x + offset) * scale).astype(dtype), rng.integers(2, size=n), weights)
        )
    if seed % 5 == 0:
        x = datasets[0].x
        datasets[1] = datasets[0]._replace(
            x=(x + 1e-3 * scale * rng.normal(size=x.shape)).astype(dtype)
        )
    return *datasets, 1 + bool(seed % 4), [None, None, "means", "empirical"][seed // 4 % 4]


@pytest.mark.parametrize("route", ["default", "searched", "device"])
@pytest.mark.parametrize("seed", range(48))
def test_bounds_contain_the_exact_value(seed, route, device):
    a, b, p, method = draw_problem(seed)
    with soak.force_route(route):
        rtol = 1e-3 if route == "device" else 1e-7
        result = soak.solve(a, b, p, method, solver=otdist.Certified(rtol), device=device)
    assert result.converged
    low = solve_exactly(*compute_costs(a, b, p, method, 0))
    high = low if p == 2 else solve_exactly(*compute_costs(a, b, p, method, 1))
    assert Fraction(result.lower) <= low <= high <= Fraction(result.upper)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize(
    "backend_class",
    [TorchBackend, DifferenceBackend, BfloatBackend, TritonBackend, HalfTritonBackend],
)
@pytest.mark.parametrize("seed", range(8))
def test_screening_bounds_are_below_the_exact_entries(seed, backend_class, monkeypatch):
    use_only_backend(backend_class, monkeypatch)
    a, b, p, _ = draw_problem(seed)
    cost = create_cost(a, b, p, device="cuda" if torch.cuda.is_available() else "cpu")
    g = cost.compute_matrix()[0]  # Then the first row's entries cancel completely.
    exact = compute_costs(a, b, p, None, 0)[0] - to_fractions(g.tolist())
    ((excluded_bounds, indices, bounds),) = cost.screen(0 * cost.a, g, 2, (False,))
    for row, excluded_bound, columns, row_bounds in zip(
        exact, excluded_bounds.tolist(), indices.tolist(), bounds.tolist(), strict=True
    ):
        assert all(
            bound <= row[j] for j, bound in zip(columns, row_bounds, strict=True) if bound < 1e29
        )
        assert all(excluded_bound <= row[j] for j in set(range(len(row))) - set(columns))


@pytest.mark.parametrize("seed", range(5))
def test_pair_costs_are_within_their_relative_error(seed):
    a, b, _, _ = draw_problem(5 * seed)
    cost, exact = create_cost(a, b), compute_costs(a, b, 2, None, 0)[0]
    errors = abs(to_fractions(cost.compute_matrix().numpy()) - exact)
    assert (errors <= Fraction(cost.relative_error) * exact).all()


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_accurate_sum(convert, rng):
    for values in (
        np.full(30_000, 0.1),
        rng.normal(size=5000) * 10.0 ** rng.integers(12, size=5000),
    ):
        exact = to_fractions(values)
        error = abs(Fraction(float(sum_accurately(convert(values)))) - exact.sum())
        assert error <= Fraction(EPS) * abs(exact).sum()
