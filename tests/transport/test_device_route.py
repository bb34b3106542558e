"""The route that large problems take on a GPU. Without one, it runs as tensor operations."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import otdist
from benchmarks import reference, soak
from benchmarks.problems import OVERLAPPING_SHAPES, blobs, draw_overlapping_pair
from tests.assertions import assert_bounds_contain, assert_close

SYNCHRONIZING = {"item", "tolist", "__float__", "__int__", "__bool__", "nonzero", "unique"}


class CallCounter(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        return function(*args, **(kwargs or {}))


@pytest.fixture
def device_route(monkeypatch):
    monkeypatch.setattr("otdist._transport.simplex._run_network_simplex", None)
    with soak.force_route("device"):
        yield


@pytest.mark.parametrize("name", OVERLAPPING_SHAPES)
def test_overlapping_samples_close_without_the_host(name, device, device_route):
    x, y = draw_overlapping_pair(name, scale=0.02, seed=3)
    with CallCounter() as counter:
        result = otdist.wasserstein(x, y, device=device)
    assert_bounds_contain(result, reference.wasserstein(x, y))
    assert counter.counts["numpy"] == 0
    assert 0 < sum(counter.counts[name] for name in SYNCHRONIZING) <= 300
    plan = result.plan.to_dense()
    assert_close(plan.sum(1), 1 / len(x), 1e-11)
    assert_close(plan.sum(0), 1 / len(y), 1e-11)


def test_wide_problem_matches_its_transpose(device, device_route):
    x, y = draw_overlapping_pair("tall", scale=0.02)
    assert_bounds_contain(otdist.wasserstein(y, x, device=device), reference.wasserstein(x, y))


@pytest.mark.parametrize("rtol", [1e-3, 1e-8])
def test_real_images_close_at_any_tolerance(rtol, fashion, device, device_route):
    result = soak.solve(*fashion, 2, "means", solver=otdist.Certified(rtol), device=device)
    assert_bounds_contain(result, reference.otdd(*fashion, 2, "means"), rtol)


def test_entropic_plan_that_is_nearly_a_tree_closes_by_pdhg(device, device_route, monkeypatch):
    monkeypatch.setattr("otdist._transport.entropic.CoarseNewtonLoop", None)
    a, b = blobs(0, 200, 2, 1), blobs(1, 170, 2, 1)
    result = soak.solve(a, b, 2, None, solver=otdist.Sinkhorn(1e-4, False), device=device)
    assert_bounds_contain(result, reference.sinkhorn(a, b, 1e-4, False))


@pytest.mark.parametrize("seed", range(12))
def test_random_problems(seed, device):
    with soak.force_route("device"):
        description, _, fault = soak.check(seed, 150, device=device)
    assert fault is None, description


def test_simplex_closes_the_bounds_after_max_pdhg_iterations(device, monkeypatch):
    monkeypatch.setattr("otdist._transport.sparse.search._MAX_DEVICE_ITERATIONS", 0)
    x, y = draw_overlapping_pair("clusters", scale=0.01)
    with soak.force_route("device"), CallCounter() as counter:
        result = otdist.wasserstein(x, y, solver=otdist.Certified(1e-9), device=device)
    assert counter.counts["numpy"] > 0
    assert_bounds_contain(result, reference.wasserstein(x, y), 1e-9)


@pytest.mark.parametrize("is_stored", [False, True])
def test_boolean_features(is_stored, rng, device, route, monkeypatch):
    monkeypatch.setattr("otdist._data.measure._should_store_points", lambda *_: is_stored)
    x, y = rng.random((2, 120, 12)) < 0.3
    result = otdist.wasserstein(torch.tensor(x), torch.tensor(y), device=device)
    assert_bounds_contain(result, reference.wasserstein(x.astype(np.float64), y.astype(np.float64)))
