import pickle

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

import otdist
from benchmarks import reference
from benchmarks.problems import blobs
from benchmarks.reference import Data
from tests.assertions import assert_bounds_contain, assert_close, embed, leaf

METHODS = ["gaussian", "diagonal", "means", "empirical"]
SOLVERS = [otdist.Certified(), otdist.Sinkhorn(2.0), otdist.GeomLoss(0.5)]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("p", [2, 1])
def test_real_images(fashion, method, p, route, device):
    a, b = (Data(data.x[:n], data.y[:n]) for data, n in zip(fashion, (260, 200), strict=True))
    actual = otdist.otdd(
        embed(a, device), embed(b, device), label_distance=method, p=p, label_weight=0.5
    )
    cost = reference.cost_matrix(a, b, p, method, 0.5)
    assert_bounds_contain(actual, reference.otdd(a, b, p, method, 0.5))
    plan = actual.plan.to_dense().cpu().numpy()
    assert plan.min() >= 0
    assert_close(plan.sum(1), 1 / 260, 1e-12)
    assert_close(plan.sum(0), 1 / 200, 1e-12)
    assert_close(actual.value, np.vdot(plan, cost), 1e-4 if method == "empirical" else 1e-6)
    assert actual.value == actual.upper
    assert_close(actual.label_table, reference.label_table(a, b, method, p), 1e-4)
    assert actual.classes_a == actual.classes_b == tuple(sorted(set(a.y)))


def test_an_assignment_problem(fashion, route, storage):
    cost = reference.cost_matrix(*fashion)
    exact = cost[linear_sum_assignment(cost)].mean()
    assert_close(reference.wasserstein(*fashion), exact, 1e-12)
    assert_bounds_contain(otdist.wasserstein(*map(embed, fashion)), exact)


@pytest.mark.parametrize("solver", SOLVERS)
def test_zero_weights_exclude_rows(solver, rng):
    a, b = blobs(0, 50, 4), blobs(1, 40, 4)
    w, v = rng.random(50) * (a.y != 1), rng.random(40).round()
    full = otdist.otdd(embed(a._replace(w=w)), embed(b._replace(w=v)), solver=solver)
    subsets = (embed(Data(s.x[u > 0], s.y[u > 0], u[u > 0])) for s, u in ((a, w), (b, v)))
    part = otdist.otdd(*subsets, solver=solver)
    assert_close(full.value, part.value, 1e-9)
    assert full.classes_a == (0, 2)
    dense = full.plan.to_dense()
    assert dense.shape == (50, 40)
    assert_close(dense[w > 0][:, v > 0], part.plan.to_dense(), 1e-5, 1e-12)
    assert_close(full.plan @ b.x, dense.numpy() @ b.x, 1e-4, 1e-6)
    assert_close(full.plan @ torch.ones(40), w / w.sum(), 1e-4)


def test_label_names_and_row_order_do_not_matter():
    a, b = blobs(0, 60, 4, 4), blobs(1, 50, 4, 3)
    order = np.argsort(a.y)
    renamed = Data(a.x[order], np.array(["z", "<b>", "7", "é"])[a.y[order]])
    assert_close(otdist.otdd(embed(renamed), embed(b)).value, reference.otdd(a, b), 1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("p", [2, 1])
@pytest.mark.parametrize(("rows", "step"), [(1, 3.0), (30, 0.0), (30, 3.0)])
def test_point_masses(solver, p, rows, step, route):
    x = leaf(np.ones((rows, 2)))
    a, b = (otdist.Embeddings(v, [0] * rows) for v in (x, x.detach() + torch.tensor([step, 0])))
    actual = otdist.otdd(a, b, p=p, solver=solver)
    assert_close(actual.value, 2 * step**p, 1e-4, 1e-5)
    actual.value.backward()
    assert_close(x.grad.sum(0), [-2 * p * step ** (p - 1) if step else 0, 0], 1e-4, 1e-5)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("p", [2, 1])
def test_symmetry_and_triangle_inequality(seed, p, route):
    a, b, c = (embed(blobs([seed, i], 40 + 9 * i, 6, 2 + i)) for i in range(3))
    ab, ba, bc, ac = (otdist.otdd(*pair, p=p) for pair in ((a, b), (b, a), (b, c), (a, c)))
    assert max(ab.lower, ba.lower) <= min(ab.upper, ba.upper)
    assert ac.lower ** (1 / p) <= ab.upper ** (1 / p) + bc.upper ** (1 / p)


@pytest.mark.parametrize("solver", [otdist.Certified(1e-9), otdist.Sinkhorn(1.5, rtol=1e-10)])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("p", [2, 1])
def test_gradients_flow_through_plan_and_table(solver, method, p, device):
    a, b = blobs(0, 9, 3, 2, gap=0.5), blobs(1, 7, 3, 3, gap=0.5)
    if p == 1 and isinstance(solver, otdist.Sinkhorn):
        solver = otdist.Sinkhorn(1.5, rtol=1e-9)

    def value(x, y):
        datasets = otdist.Embeddings(x, a.y, np.arange(1, 10)), otdist.Embeddings(y, b.y)
        return otdist.otdd(
            *datasets, label_distance=method, label_weight=0.7, p=p, solver=solver
        ).value

    inputs = leaf(a.x, device), leaf(b.x, device)
    assert torch.autograd.gradcheck(value, inputs, eps=1e-5, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"p": 3}, "p must be one of 2, 1"),
        ({"label_distance": "exact"}, "label_distance must be one of"),
        ({"label_weight": -1}, "label_weight must be a finite number at least 0"),
        ({"correction": 2}, "correction must be"),
        ({"backend": "jax"}, "backend must be"),
        ({"solver": "sinkhorn"}, "solver must be"),
    ],
)
def test_bad_options(options, message):
    a = embed(blobs(0, 9, 3))
    with pytest.raises(ValueError, match=message):
        otdist.otdd(a, a, **options)


def test_missing_labels_or_rows():
    a = embed(blobs(0, 9, 3))
    with pytest.raises(ValueError, match="b has no labels"):
        otdist.otdd(a, a.features)
    with pytest.raises(ValueError, match="a holds only a mean and covariance"):
        otdist.wasserstein(otdist.Gaussian.fit(a), a)


@pytest.mark.parametrize("case", ["line", "duplicates", "zero weights", "tall", "wide"])
def test_exact_potentials_are_feasible_and_give_the_lower_bound(case, route, rng, device):
    n, m = {"wide": (40, 300), "duplicates": (300, 300)}.get(case, (300, 40))
    a, b = (blobs(seed, size, 1 if case == "line" else 4) for seed, size in enumerate((n, m)))
    if case == "duplicates":
        a, b = (Data(data.x[np.arange(300) % 20]) for data in (a, b))
    a, b = (
        data._replace(w=rng.integers(case != "zero weights", 4, len(data.x))) for data in (a, b)
    )
    result = otdist.wasserstein(embed(a), embed(b), device=device)
    f, g = (potential.cpu().numpy() for potential in result.potentials)
    assert (f.shape, g.shape, f.dtype) == ((n,), (m,), np.float64)
    assert (f[:, None] + g <= reference.cost_matrix(a.x, b.x) + 1e-9).all()
    assert_close(np.average(f, weights=a.w) + np.average(g, weights=b.w), result.lower, 1e-9)


@pytest.mark.parametrize("epsilon", [0.01, 2.0])
def test_entropic_potentials_are_the_gradient_in_the_masses(epsilon, rng):
    a, b = blobs(0, 30, 3), blobs(1, 20, 3)
    direction, solver = rng.normal(size=30), otdist.Sinkhorn(epsilon, rtol=1e-10)
    direction -= direction.mean()
    results = [
        otdist.wasserstein(embed(a._replace(w=1 / 30 + step * direction)), b.x, solver=solver)
        for step in (0, 1e-5, -1e-5)
    ]
    f, g = results[0].potentials
    assert_close(f.mean() + g.mean(), float(results[0]), 1e-8)
    assert_close(f.numpy() @ direction, (float(results[1]) - float(results[2])) / 2e-5, 1e-2)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_result_keeps_no_float64_copy_and_ignores_later_changes(solver, route):
    x, y = (torch.tensor(blobs(seed, 200, 301, dtype="f4").x) for seed in (0, 1))
    result = otdist.wasserstein(x, y, solver=solver)
    expected = result.plan @ torch.arange(200.0)
    x.zero_()
    assert_close(result.plan @ torch.arange(200.0), expected, 0)
    max_bytes = 50_000 + (0 if isinstance(solver, otdist.Certified) else x.nbytes + y.nbytes)
    assert len(pickle.dumps(result)) < max_bytes
