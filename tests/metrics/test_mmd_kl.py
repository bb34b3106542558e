import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, pdist

import otdist
from benchmarks.problems import blobs
from tests.assertions import assert_close, embed, leaf


@pytest.mark.parametrize("kernel", ["gaussian", "cubic"])
def test_mmd_is_the_u_statistic(kernel, storage, device):
    x, y = blobs(0, 150, 5).x, blobs(1, 131, 5, shift=0.5).x
    bandwidth = np.median(pdist(np.r_[x, y]))

    def compute_mean(u, v):
        values = (
            (u @ v.T / 5 + 1) ** 3
            if kernel == "cubic"
            else np.exp(-(cdist(u, v) ** 2) / (2 * bandwidth**2))
        )
        return (
            values.mean()
            if u is not v
            else (values.sum() - values.trace()) / (len(u) * (len(u) - 1))
        )

    expected = compute_mean(x, x) + compute_mean(y, y) - 2 * compute_mean(x, y)
    assert_close(otdist.mmd(x, y, kernel=kernel, device=device), expected, 1e-9)
    padded = otdist.Embeddings(np.r_[x, 100 * y], weights=[3] * 150 + [0] * 131)
    assert_close(otdist.mmd(y, padded, kernel=kernel, device=device), expected, 1e-9)


def test_mmd_is_unbiased_and_scale_invariant(rng):
    samples = rng.normal(size=(300, 2, 8, 2))
    values = np.array([float(otdist.mmd(*pair, bandwidth=1.0)) for pair in samples])
    assert abs(values.mean()) < 3 * values.std() / 300**0.5
    assert_close(otdist.mmd(*(1e6 * samples[0] + 1e9)), otdist.mmd(*samples[0]), 1e-6)
    assert otdist.mmd(np.ones((3, 2)), np.ones((4, 2))).abs() < 1e-15
    with pytest.raises(ValueError, match="needs two rows"):
        otdist.mmd(np.ones((1, 2)), np.ones((4, 2)))


@pytest.mark.parametrize(("row_count", "shrinkage"), [(50, 0), (50, 0.01), (4, 0.2)])
def test_kl_matches_torch_distributions(row_count, shrinkage, device):
    a, b = blobs(0, row_count, 6), blobs(1, row_count + 1, 6, shift=1)

    def fit_normal(x):
        covariance = np.cov(x.T)
        shrunk = (1 - shrinkage) * covariance + shrinkage * covariance.trace() / 6 * np.eye(6)
        return torch.distributions.MultivariateNormal(torch.tensor(x.mean(0)), torch.tensor(shrunk))

    expected = torch.distributions.kl_divergence(fit_normal(a.x), fit_normal(b.x))
    actual = otdist.kl_divergence(
        embed(a), otdist.Gaussian.fit(b.x), shrinkage=shrinkage, device=device
    )
    assert_close(actual, expected, 1e-9)


def test_singular_covariance_requires_shrinkage():
    with pytest.raises(ValueError, match=r"covariance of b is singular.*raise shrinkage"):
        otdist.kl_divergence(blobs(0, 50, 6).x, blobs(1, 4, 6).x, shrinkage=0)


@pytest.mark.parametrize(
    "distance", [otdist.kl_divergence, lambda x, y: otdist.mmd(x, y, bandwidth=2.0)]
)
def test_gradcheck(distance):
    assert torch.autograd.gradcheck(distance, (leaf(blobs(0, 6, 3).x), leaf(blobs(1, 7, 3).x)))
