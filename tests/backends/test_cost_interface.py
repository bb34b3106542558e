"""One suite that every implementation of Cost passes, against NumPy."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import logsumexp

from benchmarks import reference
from benchmarks.problems import blobs
from otdist._backends.keops_backend import KeopsBackend
from otdist._backends.torch_backend import BfloatBackend, DifferenceBackend, TorchBackend
from otdist._backends.triton_backend import HalfTritonBackend, TritonBackend
from otdist._runtime.distributed import Ranks
from otdist._transport.costs import sharded
from otdist._transport.costs.stored import StoredCost
from otdist._transport.costs.streamed import StreamedCost
from otdist._transport.sinkhorn import SinkhornLoop
from tests.assertions import assert_close, create_cost, use_only_backend

# Triton's interpreter computes with NumPy, which warns about the padding's infinities.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")

ACCURATE = ["stored", "sharded", TorchBackend, DifferenceBackend, TritonBackend, KeopsBackend]
ALL = [*ACCURATE, BfloatBackend, HalfTritonBackend]
SHAPES = [(1, 1, 1), (5, 300, 3), (259, 130, 2), (129, 70, 17), (33, 140, 785), (3, 2, 8192)]


def shard_in_process(cost, rank_count=3):
    """Return a ShardedCost whose requests run on each shard in turn."""
    shards = []
    for rank in range(rank_count):
        ranks = Ranks()
        ranks.rank, ranks.size = rank, rank_count
        context = replace(cost.context, ranks=ranks)
        shards.append(
            sharded._CostShard(StreamedCost(cost.left, cost.right, cost.p, context, cost.table))
        )
    return sharded.ShardedCost(cost, 0, lambda request: [shard.run(request) for shard in shards])


@pytest.fixture(params=SHAPES, ids=str)
def shape(request):
    return request.param


@pytest.fixture(params=[(2, None), (2, "means"), (1, "means")], ids=str)
def problem(request, implementation, shape, device, monkeypatch):
    """A cost, with its matrix and its points from the reference."""
    (n, m, dim), (p, method) = shape, request.param
    backend_class = TorchBackend if isinstance(implementation, str) else implementation
    use_only_backend(backend_class, monkeypatch)
    if implementation is KeopsBackend and dim > 4:
        pytest.skip("KeOps compiles again for each dimension, and is only used for few")
    a, b = blobs(0, n, dim, 3, 0.5), blobs(1, m, dim, 5, 0.5)
    table = method and torch.tensor(reference.label_table(a, b, method, p), device=device)
    cost = create_cost(a, b, p, table, device)
    if implementation == "stored":
        distances = torch.tensor(reference.cost_matrix(a, b, 1), device=device)
        cost = StoredCost(
            cost.compute_matrix(), cost.a, cost.b, cost.relative_error, None, distances
        )
    elif implementation == "sharded":
        cost = shard_in_process(cost)
    error = 8 * backend_class.bound_product_error(dim, torch.float32) + 1e-4
    matrix = reference.cost_matrix(a, b, p, method)
    return SimpleNamespace(cost=cost, matrix=matrix, a=a, b=b, p=p, error=error ** (p / 2))


@pytest.mark.parametrize("implementation", ["stored", "sharded", TorchBackend])
def test_matrix_and_product_cost(problem, rng):
    cost, expected = problem.cost, problem.matrix
    assert cost.shape == expected.shape
    assert_close(cost.compute_matrix(), expected, 1e-11)
    a, b = (rng.dirichlet(np.ones(size)) for size in expected.shape)
    bound = cost.bound_product_cost(cost.a.new_tensor(a), cost.a.new_tensor(b)).item()
    assert 1 - 1e-11 <= bound / (a @ expected @ b) <= (1 + 1e-11 if problem.p == 2 else 1.5)
    assert 1 - 1e-11 <= cost.mean / expected.mean() <= (1 + 1e-11 if problem.p == 2 else 1.5)


@pytest.mark.parametrize("jitter", [0, 0.01])
@pytest.mark.parametrize("implementation", ALL)
def test_screening_bounds_the_excluded_entries(problem, jitter, rng):
    cost, matrix = problem.cost, problem.matrix
    f, g = (matrix.std() * rng.normal(size=size) for size in matrix.shape)
    results = cost.screen(cost.a.new_tensor(f), cost.a.new_tensor(g), 16, (False, True), jitter)
    if isinstance(cost, StoredCost):  # Its bounds hold for its own matrix.
        matrix = cost.compute_matrix().cpu().numpy()
    tolerance = jitter + problem.error * matrix.max()
    for candidates, reduced in zip(results, (matrix - g, matrix.T - f), strict=True):
        excluded_bounds, indices, bounds = (part.cpu().numpy() for part in candidates)
        minima, selected = reduced.min(1), np.take_along_axis(reduced, indices, 1)
        is_entry = bounds < 1e20  # Triton may fill a lane with padding.
        assert (bounds <= selected)[is_entry].all()
        assert (selected.min(1) <= minima + tolerance).all()
        np.put_along_axis(reduced, indices, np.inf, 1)
        assert (minima - tolerance <= excluded_bounds).all()
        assert (excluded_bounds <= reduced.min(1)).all()


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("implementation", ACCURATE)
def test_softmin(problem, transpose, rng):
    cost, matrix = problem.cost, problem.matrix.T if transpose else problem.matrix
    g = rng.normal(size=matrix.shape[1])
    tolerance = 2e-5 if problem.p == 2 else 2e-3  # At p = 1 the root magnifies rounding near 0.
    for ratio in (1e-6, 10, 0.1):
        epsilon = ratio * matrix.mean()
        expected = -epsilon * logsumexp((g - matrix) / epsilon, axis=1)
        actual = cost.softmin(cost.a.new_tensor(g), epsilon, transpose)
        assert_close(actual, expected, 1e-6, tolerance * matrix.max())


@pytest.mark.parametrize("implementation", ACCURATE)
def test_kernel_plan_and_gradient(problem, rng):
    cost, matrix, p, (n, m) = problem.cost, problem.matrix, problem.p, problem.matrix.shape
    tensor, epsilon, g = cost.a.new_tensor, 0.1 * matrix.mean(), rng.normal(size=m)
    f = -epsilon * logsumexp((g - matrix) / epsilon, axis=1, b=1 / m)
    entries = np.exp((f[:, None] + g - matrix) / epsilon) / m

    def check(actual, expected):
        assert_close(actual, expected, 0, (4e-4 if p == 2 else 4e-2) * np.abs(expected).max())

    kernel, u, v = cost.build_kernel(tensor(g), epsilon), rng.random(n), rng.random(m)
    check(kernel.multiply(tensor(v)), entries @ v)
    check(kernel.multiply_transposed(tensor(u)), entries.T @ u)
    plan = cost.build_plan(kernel, tensor(f), tensor(g))
    weights = entries / n * reference.cost_matrix(problem.a, problem.b, 1) ** (p - 2)
    for transpose, (x, y) in enumerate([(problem.a.x, problem.b.x), (problem.b.x, problem.a.x)]):
        operand = rng.normal(size=(len(y), 37))
        expected = (entries.T if transpose else entries) / n @ operand
        check(plan.multiply(tensor(operand), bool(transpose)), expected)
        if x.shape[1] < 100:
            oriented = weights.T if transpose else weights
            expected = p * (x * oriented.sum(1, keepdims=True) - oriented @ y)
            check(plan.compute_gradient(tensor(x), tensor(y), p, bool(transpose)), expected)
    check(plan.to_sparse().multiply(tensor(np.eye(m))), entries / n)


@pytest.mark.parametrize("shape", [(40, 30, 3)], ids=str)
@pytest.mark.parametrize("implementation", ALL)
def test_sinkhorn_loop_bounds_the_entropic_value(problem):
    cost, epsilon = problem.cost, 0.2 * problem.matrix.mean()
    expected, _ = reference.entropic(
        problem.matrix, np.full(40, 1 / 40), np.full(30, 1 / 30), epsilon
    )
    bounds = SinkhornLoop(cost, epsilon, 0 * cost.b).solve(lambda value: 1e-4 * value)
    assert bounds.lower <= expected * (1 + 1e-9) <= bounds.upper * (1 + 2e-9)
    assert bounds.duality_gap <= max(
        1e-4 * expected, 3 * cost.estimate_entropic_error(epsilon, expected)
    )


def test_a_stored_batch_equals_its_problems(rng, device):
    matrices, f, g = (
        torch.tensor(rng.random(s), device=device) for s in ((4, 70, 90), (4, 70), (4, 90))
    )
    a, b = f / f.sum(1, keepdim=True), g / g.sum(1, keepdim=True)

    def reduce(cost, f, g):
        candidates = cost.screen(f, g, 3, (False, True))
        bounds = SinkhornLoop(cost, 0.1, g, first_step_count=64).solve(lambda value: 1e-9 * value)
        minima = [each.excluded_lower_bound for each in candidates]
        return [*minima, cost.softmin(f, 0.1, True), cost.mean, bounds.value, bounds.plan.matrix]

    batched = reduce(StoredCost(matrices, a, b), f, g)
    for index in range(4):
        alone = reduce(StoredCost(matrices[index], a[index], b[index]), f[index], g[index])
        for actual, expected in zip(batched, alone, strict=True):
            assert_close(actual[index], expected, 1e-9)


@pytest.mark.parametrize("implementation", [TritonBackend, HalfTritonBackend])
@pytest.mark.parametrize("shape", [(20, 100, 20), (300, 1100, 3)], ids=str)
def test_triton_returns_enough_distinct_candidates(problem):
    cost = problem.cost
    results = cost.screen(0 * cost.a, 0 * cost.b, 16, (False, True))
    for (_, indices, _), matrix in zip(results, (problem.matrix, problem.matrix.T), strict=True):
        assert all(len(set(row)) == 16 for row in indices.tolist())
        values = np.take_along_axis(matrix, indices.cpu().numpy(), 1)
        assert (matrix < values.max(1, keepdims=True)).sum(1).mean() < 24


@pytest.mark.parametrize("implementation", [TritonBackend])
@pytest.mark.parametrize("shape", [(259, 330, 5)], ids=str)
def test_triton_with_classes_aligned_to_tiles(problem, monkeypatch, rng):
    monkeypatch.setattr("otdist._backends.triton_backend._MIN_ALIGNED_CLASS_SIZE", 10)
    test_screening_bounds_the_excluded_entries(problem, 0, rng)
    test_softmin(problem, True, rng)
    test_kernel_plan_and_gradient(problem, rng)


@pytest.mark.parametrize("jitter", [0, 0.01])
@pytest.mark.parametrize("implementation", [TorchBackend, DifferenceBackend])
@pytest.mark.parametrize("shape", [(700, 900, 2), (900, 40, 5), (3, 300, 17)], ids=str)
@pytest.mark.parametrize("device", ["cpu"])
def test_pruned_screening_bounds_the_skipped_columns(problem, jitter, monkeypatch, rng):
    monkeypatch.setattr("otdist._transport.costs.pruning.MIN_PRUNED_PAIRS", 0)
    monkeypatch.setattr("otdist._transport.costs.pruning._MIN_BLOCK_PAIRS", 1000)
    test_screening_bounds_the_excluded_entries(problem, jitter, rng)
    cost = problem.cost
    if cost.dim == 2:
        blocks, _ = cost._select_blocks(0 * cost.b, 16, False)
        assert sum(len(rows) * len(cost.b[columns]) for rows, columns in blocks) < 0.7 * 700 * 900
