import pytest
import torch

import otdist
from benchmarks.problems import blobs
from tests.assertions import assert_close, leaf


@pytest.mark.parametrize("p", [2, 1])
@pytest.mark.parametrize("debias", [True, False])
@pytest.mark.parametrize(("blur", "scaling"), [(0.5, 0.5), (0.1, 0.8)])
def test_value_and_gradient_match_the_library(p, debias, blur, scaling, storage):
    geomloss = pytest.importorskip("geomloss")
    x, y = leaf(blobs(0, 220, 5).x), leaf(blobs(1, 190, 5, shift=1).x)

    def cost(u, v):
        return torch.cdist(u, v, compute_mode="donot_use_mm_for_euclid_dist") ** p

    library = geomloss.SamplesLoss("sinkhorn", p, blur, scaling=scaling, cost=cost, debias=debias)
    expected = library(x, y)
    actual = otdist.wasserstein(x, y, p=p, solver=otdist.GeomLoss(blur, scaling, debias))
    assert (actual.lower, actual.upper, actual.converged) == (None, None, None)
    assert_close(actual.value, expected, 1e-5)
    for ours, theirs in zip(
        *(torch.autograd.grad(v, (x, y)) for v in (actual.value, expected)), strict=True
    ):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()
