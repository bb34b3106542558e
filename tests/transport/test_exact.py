import numpy as np
import pytest

import otdist
from benchmarks import reference, soak
from benchmarks.problems import blobs
from benchmarks.reference import Data
from tests.assertions import assert_bounds_contain, assert_close, embed


def minus_ten(rng):
    a = blobs(0, 1200, 30, 10)
    return a, Data(a.x[:-10], a.y[:-10])


def noisy_copy(rng):
    a = blobs(0, 1000, 200, 10, dtype="f4")
    return a, a._replace(x=a.x + 1e-4 * rng.normal(size=a.x.shape).astype("f4"))


def duplicates(rng):
    pool = blobs(0, 12, 16)
    return [Data(pool.x[rows], pool.y[rows]) for rows in rng.integers(12, size=(2, 1200))]


def transformed(scale, offset):
    datasets = blobs(0, 800, 20), blobs(1, 700, 20)
    return [data._replace(x=(data.x * scale + offset).astype("f4")) for data in datasets]


HARD = {
    "minus ten rows": minus_ten,
    "noisy copy": noisy_copy,
    "far classes": lambda rng: (blobs(0, 1500, 16, 100, 100), blobs(1, 1300, 16, 100, 100)),
    "duplicates": duplicates,
    "4000 against 40": lambda rng: (blobs(0, 4000, 16), blobs(1, 40, 16)),
    "one dimension": lambda rng: (blobs(0, 900, 1), blobs(1, 800, 1)),
    "two dimensions": lambda rng: (blobs(0, 1200, 2), blobs(1, 1200, 2, shift=1)),
    "heavy tails": lambda rng: [blobs(i, 900, 16)._replace(w=rng.pareto(0.5, 900)) for i in (0, 1)],
    "moved": lambda rng: transformed(1, 1e4),
    "tiny": lambda rng: transformed(1e-6, 0),
    "huge": lambda rng: transformed(1e6, 0),
}


@pytest.mark.parametrize("case", HARD)
@pytest.mark.parametrize(("method", "p"), [(None, 2), (None, 1), ("gaussian", 2), ("gaussian", 1)])
def test_hard_inputs_close_around_the_exact_value(case, method, p, rng, device, route):
    a, b = HARD[case](rng)
    assert_bounds_contain(
        soak.solve(a, b, p, method, device=device), reference.otdd(a, b, p, method)
    )


@pytest.mark.parametrize(
    ("method", "p", "rows"),
    [(method, 2, 10_500) for method in (None, "gaussian", "diagonal", "means", "empirical")]
    + [(method, 1, 1000) for method in (None, "gaussian", "diagonal", "means", "empirical")],
)
def test_a_shuffled_copy_is_at_zero(method, p, rows, rng, device, searched):
    a, order = blobs(0, rows, 12, 5, dtype="f4"), rng.permutation(rows)
    actual = soak.solve(a, Data(a.x[order], a.y[order]), p, method, device=device)
    assert actual.converged
    assert actual.lower == 0 <= actual.upper < 1e-12 * a.x.var(0).sum()
    plan = actual.plan.to_sparse().cpu()
    assert (order[plan.indices()[1, plan.values() > 1e-9]] == np.arange(rows)).all()


@pytest.mark.parametrize("seed", range(60))
def test_random_problems(seed, route):
    description, _, fault = soak.check(seed, 300)
    assert fault is None, description


@pytest.mark.parametrize("p", [2, 1])
@pytest.mark.parametrize("method", [None, "means"])
def test_overlapping_sets_converge_from_coarse_levels(p, method, searched, device, monkeypatch):
    monkeypatch.setattr("otdist._transport.sparse.search.MAX_PASSES", 4)
    monkeypatch.setattr("otdist._transport.stored_simplex.MAX_STORED_PAIRS", 1000)
    a, b = blobs(0, 1500, 2), blobs(1, 1300, 2, shift=0.05)
    assert_bounds_contain(
        soak.solve(a, b, p, method, device=device), reference.otdd(a, b, p, method)
    )


@pytest.mark.parametrize("seed", range(4))
def test_duplicates_are_merged_and_keep_their_marginals(seed, device, monkeypatch):
    monkeypatch.setattr("otdist.Certified._search_edges", None)
    monkeypatch.setattr("otdist._transport.exact.MAX_STORED_PAIRS", 40_000)
    rng = np.random.default_rng(seed)
    a, b = (
        Data(np.repeat(pool, 30, 0), rng.integers(2, size=600), rng.lognormal(0, seed, 600))
        for pool in (rng.normal(size=(20, 3)), rng.normal(size=(20, 3)))
    )
    actual = soak.solve(a, b, 2, "gaussian", device=device)
    assert_bounds_contain(actual, reference.otdd(a, b))
    plan = actual.plan.to_dense()
    assert_close(plan.sum(1), a.w / a.w.sum(), 1e-9, 1e-15)
    assert_close(plan.sum(0), b.w / b.w.sum(), 1e-9, 1e-15)


def test_distinct_rows_of_equal_norm_are_not_merged():
    signs = np.random.default_rng(0).choice([-1.0, 1.0], size=(2, 128, 12))
    a, b = (np.concatenate([data, -data]) for data in signs)
    assert_bounds_contain(otdist.wasserstein(a, b), reference.wasserstein(a, b))


def test_tied_candidates_give_zero_initial_epsilon(route):
    description, _, fault = soak.check(1942, 1100)
    assert fault is None, description


@pytest.mark.parametrize("rtol", [0.1, 1e-6, 1e-9])
def test_other_tolerances(rtol, storage, route):
    a, b = blobs(0, 900, 10), blobs(1, 800, 10)
    actual = otdist.otdd(embed(a), embed(b), solver=otdist.Certified(rtol))
    assert_bounds_contain(actual, reference.otdd(a, b), rtol)


def test_an_unfinished_solve_warns_and_its_bounds_still_hold(monkeypatch, searched):
    monkeypatch.setattr("otdist._transport.sparse.search.MAX_PASSES", 1)
    a, b = blobs(0, 900, 10), blobs(1, 800, 10)
    with pytest.warns(otdist.ConvergenceWarning, match="the value lies in"):
        actual = otdist.wasserstein(a.x, b.x)
    assert not actual.converged
    assert actual.lower < reference.wasserstein(a, b) < actual.upper


@pytest.mark.parametrize("rtol", [0, 1, float("nan"), "tight"])
def test_bad_tolerance(rtol):
    with pytest.raises(ValueError, match="rtol must be"):
        otdist.Certified(rtol)
