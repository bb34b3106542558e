"""The operations over edges, as tensor operations and as Triton kernels, against NumPy."""

import numpy as np
import pytest
import torch
from scipy.special import wrightomega

from otdist._backends import edge_operations
from otdist._backends.edge_operations import FlowProblem
from otdist._runtime.context import ExecutionContext
from tests.assertions import assert_close

pytestmark = pytest.mark.parametrize("backend", ["torch", "triton"])


def iterate_in_numpy(problem, anchor, iteration_count):
    sources, targets, costs, steps, mass, dual_steps, limits, epsilon = problem
    flow, dual = anchor, np.zeros(len(mass))
    for iteration in range(iteration_count):
        new_flow = flow - steps * (costs - dual[sources] - dual[targets])
        if epsilon:
            new_flow = (
                steps * epsilon * wrightomega(new_flow / steps / epsilon - np.log(steps * epsilon))
            )
        new_flow = new_flow.clip(0)
        reflected = 2 * new_flow - flow
        marginals = sum(np.bincount(ends, reflected, len(mass)) for ends in (sources, targets))
        new_dual = (dual + dual_steps * (mass - marginals)).clip(-limits, limits)
        weight = 1 / (iteration + 2)
        flow, dual = (
            (1 - weight) * reflected + weight * anchor,
            (1 - weight) * (2 * new_dual - dual),
        )
    return new_flow, new_dual


@pytest.mark.parametrize(("epsilon", "tolerance"), [(0.0, 1e-12), (0.05, 1e-3)])
@pytest.mark.parametrize("edge_count", [1, 37, 5000])
def test_halpern_iterations(backend, edge_count, epsilon, tolerance, rng, device, monkeypatch):
    monkeypatch.setattr(edge_operations, "_MAX_EDGE_UPDATES_PER_LAUNCH", 7 * edge_count)
    n = edge_count // 4 + 1
    sources, targets = rng.integers(n, size=(2, edge_count), dtype=np.int32) + np.int32([[0], [n]])
    costs, steps, anchor = rng.random((3, edge_count)) + 0.01
    degrees = np.bincount(np.r_[sources, targets], np.r_[steps, steps], 2 * n)
    arrays = (
        sources,
        targets,
        costs,
        steps,
        np.ones(2 * n),
        0.499 / (degrees + 0.1),
        rng.random(2 * n),
    )
    problem = FlowProblem(*(torch.tensor(array, device=device) for array in arrays), epsilon)
    flow = torch.tensor(anchor, device=device)
    actual = edge_operations.run_halpern_iterations(
        problem, flow, 20, ExecutionContext(torch.device(device), backend)
    )
    for pair in zip(actual, iterate_in_numpy((*arrays, epsilon), anchor, 20), strict=True):
        assert_close(*pair, 0, tolerance)


@pytest.mark.parametrize("dim", [1, 9, 131])
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64]
)
def test_squared_distances_of_strided_features(backend, dtype, dim, rng, device):
    x = torch.tensor(rng.integers(3, size=(dim, 20)), device=device).to(dtype).T
    y = (
        torch.tensor(rng.normal(size=(30, 2 * dim)), device=device).to(dtype).abs()[:, ::2]
        if dtype.is_floating_point
        else x.flip(0)
    )
    rows, columns = torch.tensor(rng.integers(20, size=(2, 300)), device=device)
    actual = edge_operations.compute_squared_distances(
        x, y, rows, columns, ExecutionContext(torch.device(device), backend)
    )
    differences = x.double()[rows].cpu().numpy() - y.double()[columns].cpu().numpy()
    assert_close(actual, np.square(differences).sum(1), 1e-14)
