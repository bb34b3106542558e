"""Exact solves by POT's network simplex, on the host.

The callers prove bounds from the plan and the potentials, so POT's status is not needed.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from otdist._numerics.precision import TINY
from otdist._runtime.imports import import_quietly
from otdist._transport.rounding import compute_row_positions
from otdist._transport.sparse.subproblem import Subproblem


class Vertex(NamedTuple):
    """A plan with no cycle, and the column potentials that make its edges tight."""

    keys: np.ndarray  # sorted values of row * m + column
    mass: np.ndarray
    g: np.ndarray


def solve_dense(a: np.ndarray, b: np.ndarray, costs: np.ndarray) -> Vertex:
    """Solve each ``(n, m)`` matrix of a batch. Trailing rows and columns of mass zero are padding.

    The keys are indices into the flattened batch.
    """
    scales = costs.max((-2, -1))[..., None] + TINY
    plans, g = np.zeros_like(costs), np.empty_like(b)
    for index in np.ndindex(costs.shape[:-2]):
        n, m = np.count_nonzero(a[index]), np.count_nonzero(b[index])
        plans[index][:n, :m], g[index][:m] = _run_network_simplex(
            a[index][:n], b[index][:m], costs[index][:n, :m] / scales[index]
        )
        if m < b.shape[-1]:  # With these potentials, no padding attains a row's minimum.
            g[index][m:] = g[index][0] - 1
    keys = np.flatnonzero(plans > 0)
    return Vertex(keys, plans.take(keys), g * scales)


def solve_sparse(a: np.ndarray, b: np.ndarray, keys: np.ndarray, costs: np.ndarray) -> Vertex:
    """Solve on the given edges, which must admit a coupling.

    Subtracting good potentials from the costs changes no optimal plan, and makes this up to 20
    times faster.
    """
    from scipy.sparse import coo_array

    scale, shape = costs.max() + TINY, (len(a), len(b))
    plan, g = _run_network_simplex(a, b, coo_array((costs / scale, np.divmod(keys, len(b))), shape))
    keys = plan.row.astype(np.int64) * len(b) + plan.col
    order = keys.argsort()
    return Vertex(keys[order], plan.data[order].clip(0), g * scale)


def solve_subproblem(subproblem: Subproblem) -> tuple[Tensor, Tensor]:
    """Return the optimal flow on the active edges, and the change in the potentials.

    An extra row and an extra column accept the mass of any node at the cost of its dual limit.
    """
    edges, device = subproblem.edges, subproblem.mass.device
    n = edges.cost.shape[0]
    # Numbering neighbors consecutively makes the simplex about three times faster.
    positions = torch.cat(
        [compute_row_positions(edges.cost, edges.as_flow()), edges.cost.column_positions]
    )
    parts = subproblem.mass, subproblem.dual_limits, positions, subproblem.costs
    mass, limits, order, costs = (part.cpu().numpy() for part in parts)
    order = np.concatenate([order[:n].argsort(kind="stable"), n + order[n:].argsort()])
    order = order[mass[order] > 0]
    row_nodes, column_nodes = order[order < n], order[order >= n]
    row_count, column_count = len(row_nodes), len(column_nodes)
    numbers = np.empty(len(mass), np.int64)
    numbers[row_nodes], numbers[column_nodes] = np.arange(row_count), np.arange(column_count)
    rows, columns = edges.pairs.rows.cpu().numpy(), edges.pairs.columns.cpu().numpy() + n
    width = column_count + 1
    keys = np.concatenate(
        [
            numbers[rows] * width + numbers[columns],
            np.arange(row_count) * width + column_count,
            row_count * width + np.arange(width),
        ]
    )
    # An edge that costs more than leaving both its ends unmatched is never used.
    costs = np.minimum(costs, 2 * (limits[rows] + limits[columns]))
    costs = np.concatenate([costs, limits[row_nodes], limits[column_nodes], [0.0]])
    a, b = mass[row_nodes], mass[column_nodes]
    by_key = keys.argsort()
    vertex = solve_sparse(np.append(a, b.sum()), np.append(b, a.sum()), keys[by_key], costs[by_key])
    flow = np.zeros(len(keys))
    flow[by_key[keys[by_key].searchsorted(vertex.keys)]] = vertex.mass
    column_shift = np.zeros(len(mass))
    column_shift[column_nodes] = vertex.g[:-1] - np.average(vertex.g[:-1], weights=b)
    shift = torch.from_numpy(column_shift).to(device)
    row_shift = edges.pairs.amin(subproblem.costs - shift[n + edges.pairs.columns], 1)
    shift[:n] = row_shift.nan_to_num_(posinf=0)
    return torch.from_numpy(flow[: len(rows)]).to(device), shift


def _run_network_simplex(a: np.ndarray, b: np.ndarray, costs: Any) -> tuple[Any, np.ndarray]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plan, log = import_quietly("ot").emd(
            a, b, costs, numItermax=2**31 - 1, log=True, center_dual=False, check_marginals=False
        )
    return plan, log["v"] - b @ log["v"]
