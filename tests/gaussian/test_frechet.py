import numpy as np
import pytest
import scipy.linalg
import torch

import otdist
from benchmarks import reference
from benchmarks.problems import blobs
from otdist._gaussian import bures
from tests.assertions import assert_close, embed, leaf


def test_matches_matrix_root_formula(device):
    x, y = blobs(0, 200, 6).x, blobs(1, 150, 6, shift=1).x
    s, t = np.cov(x.T), np.cov(y.T)
    expected = np.square(x.mean(0) - y.mean(0)).sum() + np.trace(
        s + t - 2 * scipy.linalg.sqrtm(s @ t)
    )
    statistics = otdist.Gaussian(x.mean(0), s), otdist.Gaussian(y.mean(0), t)
    for a, b in ((x, y), statistics, (x, statistics[1]), (statistics[0], otdist.Embeddings(y))):
        assert_close(otdist.frechet_distance(a, b, device=device), expected, 1e-10)
    assert_close(reference.frechet(x, y), expected, 1e-10)


GENERATORS = {
    "wide": lambda rng: rng.normal(size=(100, 2048)),
    "constant columns": lambda rng: np.c_[rng.normal(size=(300, 20)), np.full((300, 5), 0.1)],
    "rank one, tall": lambda rng: rng.normal(size=(300, 1)) * rng.normal(size=40),
    "rank one, wide": lambda rng: rng.normal(size=(30, 1)) * rng.normal(size=400),
    "relu": lambda rng: (rng.normal(size=(900, 30)) @ rng.normal(size=(30, 400)) - 12).clip(0),
    "mixed scales": lambda rng: rng.normal(size=(200, 12)) * np.geomspace(1e-6, 1e3, 12),
    "one column": lambda rng: rng.normal(size=(50, 1)),
    "large offset": lambda rng: (rng.normal(size=(200, 16)) + 1e4).astype("f4"),
    "small scale": lambda rng: (rng.normal(size=(200, 16)) * 1e-6).astype("f4"),
    "large scale": lambda rng: (rng.normal(size=(200, 16)) * 1e6).astype("f4"),
}


@pytest.mark.parametrize("case", GENERATORS)
def test_ill_conditioned_inputs_match_reference(case, rng, device):
    x, y = GENERATORS[case](rng), GENERATORS[case](rng)
    assert_close(otdist.frechet_distance(x, y, device=device), reference.frechet(x, y), 1e-8)
    fitted = otdist.Gaussian.fit(x, device=device), otdist.Gaussian.fit(y, device=device)
    assert_close(otdist.frechet_distance(*fitted), reference.frechet(x, y), 1e-7)


def test_real_images_with_weights(fashion, rng, storage, device):
    a, b = (data._replace(x=data.x[:, :300], w=rng.random(500).round(1)) for data in fashion)
    actual = otdist.frechet_distance(embed(a, device), embed(b, device))
    assert_close(actual, reference.frechet(a._replace(y=None), b._replace(y=None)), 1e-8)


@pytest.mark.parametrize("columns", [100, 784])
def test_near_equal_inputs_have_no_cancellation(fashion, rng, columns, device):
    x = fashion[0].x[:, :columns].astype(float)
    assert otdist.frechet_distance(x, rng.permutation(x), device=device) == 0
    y = x + 1e-5 * rng.normal(size=x.shape)
    assert_close(otdist.frechet_distance(x, y, device=device), reference.frechet(x, y), 1e-5)
    fitted = otdist.Gaussian.fit(x, device=device)
    assert 0 <= otdist.frechet_distance(fitted, fitted) < 1e-16


def test_singular_statistics_rounded_to_float32(fashion):
    statistics = [
        (x.mean(0), np.cov(x.T).astype("f4")) for x in (s.x[:100, 300:500] for s in fashion)
    ]
    expected = reference.frechet_from_statistics(*(v.astype(float) for s in statistics for v in s))
    assert_close(
        otdist.frechet_distance(*(otdist.Gaussian(*s) for s in statistics)), expected, 1e-6
    )


def test_invalid_statistics_are_rejected():
    valid = otdist.Gaussian(np.zeros(2), np.eye(2))
    with pytest.raises(ValueError, match="covariance is not symmetric"):
        otdist.Gaussian(np.zeros(2), [[1, 1], [0, 1]])
    with pytest.raises(ValueError, match=r"not \(3,\) and \(2, 2\)"):
        otdist.Gaussian(np.zeros(3), np.eye(2))
    with pytest.raises(ValueError, match="covariance of b is not positive semi-definite"):
        otdist.frechet_distance(valid, otdist.Gaussian(np.zeros(2), [[1, 2], [2, 1]]))
    with pytest.raises(ValueError, match=r"a has 1 row .* two rows"):
        otdist.frechet_distance(np.ones((1, 2)), valid)


@pytest.mark.parametrize(("n", "m", "d"), [(12, 9, 4), (4, 5, 7), (3, 12, 5)])
def test_gradients_with_respect_to_rows(n, m, d, rng, device):
    x, y = leaf(rng.normal(size=(n, d)), device), leaf(rng.normal(size=(m, d)), device)
    assert torch.autograd.gradcheck(otdist.frechet_distance, (x, y), nondet_tol=1e-12)


def test_gradient_through_a_singular_covariance(rng):
    mixing, y = torch.tensor(rng.normal(size=(2, 5))), torch.tensor(rng.normal(size=(20, 5)))
    x = leaf(rng.normal(size=(15, 2)))
    assert torch.autograd.gradcheck(lambda x: otdist.frechet_distance(x @ mixing, y), x)


def test_gradient_at_identity_covariances():
    def distance(mean, covariance):
        other = otdist.Gaussian(torch.ones(3), 2 * torch.eye(3))
        return otdist.frechet_distance(otdist.Gaussian(mean, covariance), other)

    assert torch.autograd.gradcheck(distance, (leaf(np.zeros(3)), leaf(np.eye(3))))


@pytest.mark.parametrize("x", [np.ones((6, 3)), np.eye(4, 9), np.eye(9, 4)])
def test_identical_sets_have_zero_gradient(x):
    x = leaf(x)
    otdist.frechet_distance(x, x.detach()).backward()
    assert not x.grad.any()


@pytest.mark.parametrize("seed", range(5))
def test_symmetry_and_triangle_inequality(seed):
    x, y, z = (blobs([seed, i], 10 + 15 * i, 20, shift=i / 9).x for i in range(3))
    distance = otdist.frechet_distance
    assert_close(distance(x, y), distance(y, x), 1e-11)
    assert distance(x, z).sqrt() <= distance(x, y).sqrt() + distance(y, z).sqrt()


def test_gradient_of_square_input_larger_than_a_tile(rng):
    x, y = leaf(rng.normal(size=(1030, 1030))), rng.normal(size=(5, 1030))
    otdist.frechet_distance(x, y).backward()
    step, rows = 1e-4 * rng.normal(size=x.shape), x.detach().numpy()
    expected = (reference.frechet(rows + step, y) - reference.frechet(rows - step, y)) / 2
    assert_close((x.grad.numpy() * step).sum(), expected, 1e-5)


@pytest.mark.parametrize("row_count", [3, 20])
def test_second_derivative_is_rejected(row_count, rng):
    x, y = leaf(rng.normal(size=(row_count, 4))), rng.normal(size=(9, 4))
    (gradient,) = torch.autograd.grad(otdist.frechet_distance(x, y), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"differentiate twice|derivative .* is not implemented"):
        gradient.square().sum().backward()


def test_backward_pass_retries_after_out_of_memory(rng, monkeypatch):
    x, y = leaf(rng.normal(size=(20, 4))), rng.normal(size=(9, 4))
    (expected,) = torch.autograd.grad(otdist.frechet_distance(x, y), x)
    subtract_products, divisors = bures._subtract_products, []

    def fail_at_full_budget(*arguments):
        subtract_products(*arguments)
        divisors.append(arguments[-1].memory_divisor)
        if divisors[-1] == 1:
            raise torch.OutOfMemoryError("simulated")

    monkeypatch.setattr(bures, "_subtract_products", fail_at_full_budget)
    assert_close(torch.autograd.grad(otdist.frechet_distance(x, y), x)[0], expected, 1e-12)
    assert divisors == [1, 8]
