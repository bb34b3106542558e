"""Exact bounds for a stored cost, by the network simplex on the host."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from otdist._numerics import error_bounds
from otdist._numerics.precision import TINY
from otdist._numerics.sparse import Pattern, compute_keys
from otdist._transport import simplex
from otdist._transport.costs.couplings import SparseCoupling
from otdist._transport.costs.stored import StoredCost
from otdist._transport.rounding import build_northwest_corner_plan
from otdist._transport.sinkhorn import run_sinkhorn
from otdist._transport.solver import Bounds

#: Up to this many pairs, computing every cost in float64 is faster than a search for edges.
MAX_STORED_PAIRS = 2_500_000
#: Up to this many, the simplex on all pairs is faster than on candidates.
MAX_DENSE_SIMPLEX_PAIRS = 70_000
# The candidates of a point per round. With few columns, they would be a large part of all pairs.
_CANDIDATE_COUNT = 8
_MIN_SCREENED_SIZE = 4 * _CANDIDATE_COUNT + 1
_MAX_ROUNDS = 5

#: Epsilon scaling divides epsilon by the first number after the second number of Sinkhorn steps.
EPSILON_DIVISOR, STEPS_PER_EPSILON = 3, 16
# Float32 cannot resolve a smaller epsilon than that of this stage.
_MAX_STAGES = 12
# Scaling ends once the largest entry of a row has this fraction of the mass that it can have.
_MIN_CONCENTRATION = 0.25
# Keep float32 masses, and the scale of nearly constant costs, away from zero.
_MIN_MASS, _MIN_SCALE_FRACTION = 1e-10, 1e-14


def iterate_simplex(cost: StoredCost) -> Iterator[Bounds]:
    """Yield bounds from the simplex on growing sets of edges, and finally on all pairs.

    A batch is solved on all pairs only, and its plans are stacked vertically.
    """
    matrix, a, b = (part.cpu() for part in (cost.compute_matrix(), cost.a, cost.b))
    is_large = math.prod(cost.shape) > MAX_DENSE_SIMPLEX_PAIRS
    if matrix.ndim == 2 and is_large and min(cost.shape) >= _MIN_SCREENED_SIZE:
        for vertex in _solve_on_candidates(StoredCost(matrix, a, b)):
            yield _certify(cost, matrix, vertex)
    yield _certify(cost, matrix, simplex.solve_dense(a.numpy(), b.numpy(), matrix.numpy()))


def anneal_potentials(cost: StoredCost) -> tuple[Tensor, float]:
    """Return rough column potentials, by float32 epsilon scaling, and the last epsilon."""
    matrix = cost.compute_matrix()
    column_means = cost.a @ matrix
    mean = float(column_means @ cost.b)
    reduced = matrix - column_means.sub_(mean)
    reduced -= reduced.amin(1, keepdim=True)
    scale = float(cost.a @ (reduced @ cost.b)) + _MIN_SCALE_FRACTION * mean + TINY
    a, b = (mass.float().clamp_min(_MIN_MASS) for mass in (cost.a, cost.b))
    scaled_cost, g, epsilon = StoredCost(reduced.div_(scale).float(), a, b), 0 * b, 1.0
    for _ in range(_MAX_STAGES):
        epsilon /= EPSILON_DIVISOR
        kernel = scaled_cost.build_kernel(g, epsilon)
        v = run_sinkhorn(kernel, a, b, STEPS_PER_EPSILON)
        g = g.add(v.log(), alpha=epsilon)
        assert kernel.entries is not None
        concentration = a @ (kernel.multiply(v).reciprocal_() * kernel.entries.mul_(v).amax(1))
        if float(concentration) > _MIN_CONCENTRATION * min(len(a) / len(b), 1):
            break
    return column_means + scale * g.double(), scale * epsilon


def _solve_on_candidates(cost: StoredCost) -> Iterator[simplex.Vertex]:
    """Yield the optimum on a growing set of edges."""
    m, matrix = cost.shape[1], cost.compute_matrix().numpy()
    rows, columns, _ = build_northwest_corner_plan(cost.a, cost.b)  # These admit a coupling.
    keys, g = rows * m + columns, anneal_potentials(cost)[0]
    for _ in range(_MAX_ROUNDS):
        (by_row,) = cost.screen(torch.zeros_like(cost.a), g, _CANDIDATE_COUNT, (False,))
        f = by_row.lower_bounds.amin(1)
        (by_column,) = cost.screen(f, g, _CANDIDATE_COUNT, (True,))
        new_keys = compute_keys(by_row.indices, m, False), compute_keys(by_column.indices, m, True)
        keys = torch.cat([keys, *new_keys]).unique()
        row_indices, column_indices = np.divmod(keys.numpy(), m)
        reduced = matrix.take(keys.numpy()) - g.numpy()[column_indices] - f.numpy()[row_indices]
        vertex = simplex.solve_sparse(cost.a.numpy(), cost.b.numpy(), keys.numpy(), reduced)
        g = g + torch.from_numpy(vertex.g)
        yield vertex._replace(g=g.numpy())


def _certify(cost: StoredCost, matrix: Tensor, vertex: simplex.Vertex) -> Bounds:
    """Return the bounds that ``vertex`` and the c-transform of its potentials prove."""
    (keys, mass, g), (n, m), device = vertex, cost.shape, cost.a.device
    a, b = cost.a.numpy(force=True), cost.b.numpy(force=True)
    f = (matrix - torch.from_numpy(g).unsqueeze(-2)).amin(-1).numpy()
    costs, (rows, columns) = matrix.numpy(), np.divmod(keys, m)
    problems = rows // n
    row_sums = np.bincount(rows, mass, a.size).reshape(a.shape)
    column_sums = np.bincount(problems * m + columns, mass, b.size).reshape(b.shape)
    objective = np.bincount(problems, costs.take(keys) * mass).reshape(a.shape[:-1])
    marginals, targets = np.concatenate([row_sums, column_sums], -1), np.concatenate([a, b], -1)
    objective += error_bounds.bound_repair_cost(marginals, targets, costs.max((-2, -1)))
    upper = error_bounds.compute_upper_bound(objective, n + m, cost.relative_error)
    dual_value, dual_error = error_bounds.evaluate_dual(targets * np.concatenate([f, g], -1))
    lower = error_bounds.compute_lower_bound(dual_value, dual_error, cost.relative_error)
    parts = [torch.from_numpy(part).to(device) for part in (rows, columns, mass, f, g)]
    plan = SparseCoupling(Pattern(parts[0], parts[1], (a.size, m)), parts[2])
    return Bounds(lower, upper, upper, plan, (parts[3], parts[4]))
