import numpy as np
import pytest
import torch

import otdist
from tests.assertions import assert_close, leaf


@pytest.mark.parametrize("rank", [0, 1, 5, 12])
def test_roots_of_any_rank(rank, rng, device):
    factors = rng.normal(size=(2, 3, 12, rank))
    roots = factors @ factors.swapaxes(-1, -2)
    actual = otdist.sqrtm(torch.tensor(roots @ roots, device=device))
    assert_close(actual, roots, 0, 1e-6)


def test_real_covariance_in_float32(fashion):
    covariance = torch.tensor(fashion[0].x[:100, 200:500]).T.cov()
    root = otdist.sqrtm(covariance)
    assert root.dtype == torch.float32
    assert_close(root @ root, covariance, 0, 1e-6)


def test_gradient_at_distinct_and_repeated_eigenvalues(rng):
    factor = rng.normal(size=(4, 8))
    assert torch.autograd.gradcheck(otdist.sqrtm, leaf(np.stack([factor @ factor.T, np.eye(4)])))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_gradient_of_a_singular_matrix_is_on_its_range(rng, dtype):
    factor = leaf(rng.normal(size=(6, 2)))
    otdist.sqrtm((factor @ factor.T).to(dtype)).trace().backward()
    u, _, vh = np.linalg.svd(factor.detach().numpy(), full_matrices=False)
    assert_close(factor.grad, u @ vh, 0, 1e-5)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.ones((2, 3)), "must have shape"),
        ([[1, 2], [0, 1]], "not symmetric"),
        ([[1, 2], [2, 1]], "not positive semi-definite"),
        ([[1, 0], [0, np.nan]], "NaN"),
    ],
)
def test_invalid_matrices_are_rejected(matrix, message):
    with pytest.raises(ValueError, match=message):
        otdist.sqrtm(matrix)
