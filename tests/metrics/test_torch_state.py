"""The caller's modes and flags change no result, and no call changes them."""

from contextlib import contextmanager

import pytest
import torch

import otdist
from benchmarks.problems import blobs
from tests.assertions import assert_close, leaf


@contextmanager
def fast_products():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def flags():
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_float32_matmul_precision(),
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.get_rng_state().tolist(),
    )


MODES = {
    "no_grad": lambda device: torch.no_grad(),
    "inference": lambda device: torch.inference_mode(),
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "tf32": lambda device: fast_products(),
    # A tensor made without naming its device lands on this one, and fails.
    "meta": lambda device: torch.device("meta"),
}
SOLVERS = [otdist.Certified(), otdist.Sinkhorn(3.0), otdist.Sinkhorn(0.01), otdist.GeomLoss(0.3)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("solver", SOLVERS)
def test_modes(mode, solver, device, route):
    a, b = blobs(0, 200, 24, dtype="f4"), blobs(1, 170, 24, shift=0.5, dtype="f4")
    x, y = leaf(a.x, device), leaf(b.x, device)

    def run():
        left, right = otdist.Embeddings(x, a.y), otdist.Embeddings(y, b.y)
        actual = otdist.otdd(left, right, solver=solver)
        value = actual.value + otdist.frechet_distance(left, otdist.Gaussian.fit(right))
        if value.requires_grad:
            assert torch.autograd.grad(value, x)[0].isfinite().all()
        return value, actual.plan

    expected, _ = run()
    with MODES[mode](device):
        before = flags()
        value, plan = run()
        assert_close(plan.to_sparse().values().sum(), 1, 1e-3)
        with pytest.raises(ValueError, match="label_distance"):
            otdist.otdd(otdist.Embeddings(x, a.y), otdist.Embeddings(y, b.y), label_distance="")
        assert flags() == before
    assert_close(value, expected, 1e-4)
    assert_close((plan @ torch.ones(170)).sum(), 1, 1e-3)
