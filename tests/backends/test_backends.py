"""The worst-case rounding of each backend, and complete solves on it."""

import numpy as np
import pytest
import torch

import otdist
from benchmarks import reference
from benchmarks.problems import blobs
from benchmarks.reference import Data
from otdist._backends.torch_backend import BfloatBackend, TorchBackend
from otdist._backends.triton_backend import HalfTritonBackend, TritonBackend
from tests.assertions import (
    assert_bounds_contain,
    assert_close,
    create_cost,
    embed,
    leaf,
    skip_without_backend,
    use_only_backend,
)

# Triton's interpreter computes with NumPy, which warns about the padding's infinities.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")


@pytest.mark.parametrize("backend_class", [HalfTritonBackend, TritonBackend])
@pytest.mark.parametrize("d", [64, 1024, 8192])
def test_entropic_allowance_covers_truncated_accumulation(backend_class, d, monkeypatch, rng):
    """Each step of 16 products truncates the sum, as on tensor cores."""
    use_only_backend(backend_class, monkeypatch)
    x = (1 + 0.3 * rng.random((8, d))) * np.resize([1, -1], (8, 1))
    cost = create_cost(Data(x), Data(x))
    squares, total = cost.left.get_points().numpy() ** 2, np.zeros(8)
    for step in np.split(squares, d // 16, 1):
        mantissa, exponent = np.frexp(total + step.sum(1))
        total = np.ldexp(np.floor(mantissa * 2**23), exponent - 23)
    assert 0 < 2 * (squares.sum(1) - total).mean() < cost.estimate_entropic_error(1e-9)


@pytest.mark.parametrize(
    "backend_class", [BfloatBackend, HalfTritonBackend, TritonBackend, TorchBackend]
)
@pytest.mark.parametrize("bits", [8, 11, 22])
def test_error_bound_covers_biased_rounding(backend_class, bits, device, monkeypatch):
    use_only_backend(backend_class, monkeypatch)
    x = np.full((300, 256), 1 + 0.99 * 2.0**-bits) * np.resize([1, -1], (300, 1))
    cost = create_cost(Data(x), Data(x), device=device)
    for candidates in cost.screen(0 * cost.a, 0 * cost.b, 16, (False, True)):
        assert (candidates.excluded_lower_bound <= 0).all()  # Duplicates are excluded at cost 0.


@pytest.fixture(params=["torch", "triton", "keops"])
def backend(request):
    skip_without_backend(request.param)
    return request.param


@pytest.mark.parametrize("p", [2, 1])
def test_certified_value_and_gradient(backend, p, device):
    d = 3 if backend == "keops" else 19
    a, b = blobs(0, 270, d), blobs(1, 140, d, shift=0.5)
    x, options = leaf(a.x, device), {"p": p, "solver": otdist.Certified(1e-8)}
    actual = otdist.otdd(otdist.Embeddings(x, a.y), embed(b, device), backend=backend, **options)
    assert actual.backend == backend
    assert_bounds_contain(actual, reference.otdd(a, b, p), 1e-8)
    direction = np.random.default_rng(0).normal(size=a.x.shape)
    ends = [reference.otdd(a._replace(x=a.x + h * direction), b, p) for h in (1e-6, -1e-6)]
    (gradient,) = torch.autograd.grad(actual.value, x)
    assert_close((gradient.cpu().numpy() * direction).sum(), (ends[0] - ends[1]) / 2e-6, 1e-3)


def test_entropic_value_and_gradients(backend, device):
    a, b = blobs(0, 131, 3, gap=0.5), blobs(1, 70, 3, gap=0.5)
    x, y = leaf(a.x, device), leaf(b.x, device)
    actual = otdist.wasserstein(x, y, solver=otdist.Sinkhorn(1.0, False, 1e-4), backend=backend)
    masses = reference.clean(a).w, reference.clean(b).w
    value, plan = reference.entropic(reference.cost_matrix(a, b), *masses, 1.0)
    assert actual.backend == backend
    assert_bounds_contain(actual, value, 1e-4)
    actual.value.backward()
    assert_close(x.grad, 2 * (a.x / 131 - plan @ b.x), 0, 2e-5)
    assert_close(y.grad, 2 * (b.x / 70 - plan.T @ a.x), 0, 2e-5)


def test_triton_closes_on_real_images_sorted_by_class(fashion, device):
    skip_without_backend("triton")
    a, b = (type(s)(s.x[s.y.argsort()], np.sort(s.y)) for s in fashion)
    actual = otdist.otdd(embed(a, device), embed(b, device), backend="triton")
    assert_bounds_contain(actual, reference.otdd(a, b))
