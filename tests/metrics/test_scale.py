import numpy as np
import pytest
import torch

import otdist
from benchmarks import reference
from benchmarks.problems import blobs
from benchmarks.reference import Data
from otdist._runtime import progress
from tests.assertions import assert_bounds_contain, assert_close, embed, leaf


def test_samples_are_stratified_seeded_and_reported(rng):
    a = Data(rng.normal(size=(1000, 3)), np.repeat([0, 1, 2], [900, 98, 2]))
    b = blobs(1, 60, 3)
    actual = otdist.otdd(embed(a), embed(b), samples=100, seed=4)
    assert (actual.samples, actual.seed) == ((100, 60), 4)
    mass = actual.plan.to_dense().sum(1).numpy()
    assert np.bincount(a.y[mass > 0]).tolist() == [89, 10, 1]
    assert_close(np.bincount(a.y, mass), [0.9, 0.098, 0.002], 1e-9)
    assert_bounds_contain(actual, reference.otdd(a._replace(w=mass), b))
    again = [float(otdist.otdd(embed(a), embed(b), samples=100, seed=seed)) for seed in (4, 5)]
    assert float(actual) == again[0] != again[1]
    assert otdist.otdd(embed(a), embed(b)).samples is None
    with pytest.raises(ValueError, match="each of the 3 classes"):
        otdist.otdd(embed(a), embed(b), samples=2)


def test_pseudo_labels_recover_clear_classes(device):
    a, b = blobs(0, 300, 5, 6, 10), blobs(1, 200, 5, 6, 10, 0.5)
    assert_bounds_contain(
        otdist.otdd(embed(a), b.x, pseudo_labels=6, device=device), reference.otdd(a, b)
    )
    assert otdist.otdd(embed(a), np.ones((4, 5)), pseudo_labels=9).classes_b == (0,)


def test_insufficient_memory_error_names_the_size(monkeypatch):
    monkeypatch.setattr("otdist._runtime.memory.get_free_bytes", lambda device: 1 << 27)
    x = torch.zeros(100_000, 2)
    with pytest.raises(
        otdist.InsufficientMemoryError,
        match=r"needs 0\.9 GiB of memory, but 0\.1 GiB is free; pass samples=",
    ):
        otdist.wasserstein(x, x)
    with pytest.raises(ValueError, match="a covariance of 100,000 columns needs"):
        otdist.Gaussian.fit(x.T)


def test_long_solve_is_announced_before_it_starts():
    class Listener:
        def announce(self, what, seconds):
            raise KeyboardInterrupt(f"{what}: {seconds > 10}")

    x = torch.zeros(200_000, 4)
    with (
        progress.use_listener(Listener()),
        pytest.raises(KeyboardInterrupt, match=r"200,000 and 200,000 rows.*True"),
    ):
        otdist.wasserstein(x, x)


@pytest.mark.parametrize("solver", [otdist.Certified(1e-7), otdist.Sinkhorn(3.0, rtol=1e-6)])
def test_no_float64_copy_is_needed(solver, monkeypatch, device, route):
    a, b = blobs(0, 700, 12), blobs(1, 600, 12)
    x, results = leaf(a.x, device), []
    for is_stored in (True, False):
        monkeypatch.setattr("otdist._data.measure._should_store_points", lambda *_, x=is_stored: x)
        value = otdist.otdd(otdist.Embeddings(x, a.y), embed(b, device), solver=solver).value
        results.append((value, *torch.autograd.grad(value, x)))
    for pair in zip(*results, strict=True):
        assert_close(*pair, 1e-6, 1e-6)
