import numpy as np
import pytest

import otdist
from benchmarks import reference, soak
from benchmarks.problems import blobs
from benchmarks.reference import Data
from tests.assertions import assert_bounds_contain, assert_close, embed, leaf


@pytest.mark.parametrize("exponent", range(-6, 4))
@pytest.mark.parametrize(
    ("debias", "p", "method"), [(False, 2, None), (True, 2, "gaussian"), (True, 1, None)]
)
def test_any_epsilon_converges(fashion, exponent, debias, p, method, device):
    a, b = (Data(data.x[:n], data.y[:n]) for data, n in zip(fashion, (200, 150), strict=True))
    epsilon = 10.0**exponent * reference.cost_matrix(a, b, p, method).mean()
    actual = soak.solve(a, b, p, method, solver=otdist.Sinkhorn(epsilon, debias), device=device)
    assert_bounds_contain(actual, reference.sinkhorn(a, b, epsilon, debias, p, method))


@pytest.mark.parametrize("epsilon", [0.02, 1.0])
def test_plan_and_gradient(epsilon, storage, device):
    a, b = blobs(0, 260, 8, gap=0.5), blobs(1, 200, 8, gap=0.5)
    x = leaf(a.x, device)
    actual = otdist.wasserstein(x, b.x, solver=otdist.Sinkhorn(epsilon, False, 1e-7))
    masses = reference.clean(a).w, reference.clean(b).w
    value, plan = reference.entropic(reference.cost_matrix(a, b), *masses, epsilon)
    assert_bounds_contain(actual, value, 1e-7)
    assert_close(actual.plan.to_dense(), plan, 0, 1e-6)
    actual.value.backward()
    assert_close(x.grad, 2 * (a.x / 260 - plan @ b.x), 0, 1e-5)


@pytest.mark.parametrize("epsilon", [1e-3, 0.3, 100])
def test_a_set_against_itself_is_at_zero(epsilon, rng):
    a, order = blobs(0, 300, 8), rng.permutation(300)
    shuffled = Data(a.x[order], a.y[order])
    actual = otdist.otdd(embed(a), embed(shuffled), solver=otdist.Sinkhorn(epsilon))
    assert actual.converged
    assert actual.lower <= 0 <= actual.upper
    assert abs(float(actual)) < 1e-4 * epsilon


@pytest.mark.parametrize("seed", range(40))
def test_random_problems(seed):
    description, _, fault = soak.check(seed, 120, entropic=True)
    assert fault is None, description


@pytest.mark.parametrize("epsilon", [0, -1, float("inf"), None])
def test_bad_epsilon(epsilon):
    with pytest.raises(ValueError, match="epsilon must be"):
        otdist.Sinkhorn(epsilon)


@pytest.mark.parametrize("p", [2, 1])
def test_a_plan_that_is_nearly_a_tree_needs_no_dense_iteration(p, monkeypatch, device):
    monkeypatch.setattr("otdist._transport.entropic.CoarseNewtonLoop", None)
    a = blobs(0, 300, 2, 1)
    b = Data(a.x[:-10], a.y[:-10])
    epsilon = 1e-6 * reference.cost_matrix(a, b, p).mean()
    actual = soak.solve(a, b, p, None, solver=otdist.Sinkhorn(epsilon, False), device=device)
    assert_bounds_contain(actual, reference.sinkhorn(a, b, epsilon, False, p))


def test_clusters_in_the_plane_converge(rng, device):
    centers = 10 * rng.normal(size=(20, 2))
    x, y = (centers[rng.integers(20, size=n)] + rng.normal(size=(n, 2)) for n in (1200, 1000))
    result = otdist.wasserstein(x, y, solver=otdist.Sinkhorn(0.05), device=device)
    assert result.converged
    assert result.upper - result.lower <= 1e-3 * float(result)
    cross = otdist.wasserstein(x, y, solver=otdist.Sinkhorn(0.05, False), device=device)
    exact = reference.wasserstein(x, y)
    assert exact <= cross.upper
    assert cross.lower <= exact + 0.05 * np.log(1000)
