"""Newton's method for entropic transport on the kept edges.

It maximizes the semi-dual over the potentials of the shorter side. The Hessian is a graph
Laplacian, which is cheap to factor in two cases. If that side has few points, it is a small dense
matrix on the device. At a small epsilon the plan is nearly a tree, and a sparse factorization on
the host has little fill-in.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from otdist._numerics.precision import TINY
from otdist._numerics.sparse import MIN_EXPONENT, Pattern
from otdist._transport.sparse.edges import Edges

# The dense Hessian is used up to this size of the shorter side, and from this ratio of sizes. With
# fewer points each, the potentials have too few ties for a quadratic model.
_MAX_DENSE_SIZE = 2048
_MIN_DENSE_RATIO = 32
# Beyond this dimension, cycles fill in the sparse factors. The limits after it bound the first
# factorization and the later ones.
_MAX_PLANAR_DIM = 3
_MAX_CYCLES = 5000
_MAX_FILL_PER_POINT = 150
#: The fraction of the predicted gain that a step must achieve (Armijo's rule).
MIN_GAIN_FRACTION = 0.1
_MAX_HALVINGS = 30
# The Hessian's ridge is relative to the marginal violation, and adapts within these limits.
_INITIAL_DAMPING, _MIN_DAMPING, _MAX_DAMPING = 0.01, 1e-6, 1e3
# Relative rounding errors of the Hessian and of the dual value, which no step can resolve.
_MIN_RIDGE, _VALUE_ERROR = 1e-12, 1e-15
# Below this fraction of its capacity, an edge is left out of the sparse Hessian.
_MIN_LINK_FRACTION = 1e-8
# This relative increase keeps the last pivot of a separate component from cancelling to zero.
_PIVOT_MARGIN = 1e-14


def has_dense_hessian(shape: tuple[int, int]) -> bool:
    """Return True if Newton's method runs on the device for a cost of this shape."""
    return min(shape) <= _MAX_DENSE_SIZE and max(shape) >= _MIN_DENSE_RATIO * min(shape)


@dataclass(frozen=True)
class _SemiDual:
    """The problem, transposed if necessary so that the columns are the shorter side."""

    pairs: Pattern
    costs: Tensor
    a: Tensor
    b: Tensor
    epsilon: float

    def evaluate(self, g: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row potentials, and the flow, whose row sums are exact."""
        pairs, epsilon = self.pairs, self.epsilon
        reduced = self.costs - (g + epsilon * self.b.log()).index_select(0, pairs.columns)
        f = pairs.softmin(reduced, epsilon, 1)
        kernel = (
            reduced.sub_(f.index_select(0, pairs.rows))
            .div_(-epsilon)
            .clamp_min_(MIN_EXPONENT)
            .exp_()
        )
        return f, kernel.mul_((self.a / pairs.sum(kernel, 1)).index_select(0, pairs.rows))


def run_newton(
    edges: Edges, dual: Tensor, epsilon: float, tolerance: float, max_steps: int
) -> tuple[Edges, Tensor, float]:
    """Take damped steps until the marginal violation is at most ``tolerance``.

    Returns:
        ``edges`` with the flow, the potentials of rows and columns, and the marginal violation.
    """
    cost, pairs = edges.cost, edges.pairs
    is_wide = cost.shape[0] < cost.shape[1]
    g = dual.split(cost.shape)[not is_wide]
    a, b = (cost.b, cost.a) if is_wide else (cost.a, cost.b)
    if is_wide:
        pairs = Pattern(pairs.columns, pairs.rows, (len(a), len(b)))
    problem, damping = _SemiDual(pairs, edges.costs, a, b, epsilon), _INITIAL_DAMPING
    sparse_solver = _SparseStepSolver(problem, cost.dim)
    f, flow = problem.evaluate(g)
    gradient = b - pairs.sum(flow, 0)
    violation = float(gradient.abs().sum())
    for _ in range(max_steps):
        if violation <= tolerance:
            break
        ridge = (_MIN_RIDGE + damping * violation) * b
        direction: Tensor | None
        if has_dense_hessian(cost.shape):
            direction = _solve_dense(problem, flow, ridge, gradient)
        elif (direction := sparse_solver.solve(flow, ridge, gradient)) is None:
            break
        for halving_count in range(_MAX_HALVINGS):
            step = epsilon / 2**halving_count * direction
            new_f, new_flow = problem.evaluate(g + step)
            new_gradient = b - pairs.sum(new_flow, 0)
            gain = a @ (new_f - f) + b @ step + _VALUE_ERROR * (a @ f.abs())
            surplus = gain - MIN_GAIN_FRACTION * (step @ gradient)
            surplus, new_violation = torch.stack([surplus, new_gradient.abs().sum()]).tolist()
            if surplus >= 0:
                break
        else:
            break
        f, g, flow, gradient, violation = new_f, g + step, new_flow, new_gradient, new_violation
        damping = min(max(damping * 2.0 ** (halving_count - 2), _MIN_DAMPING), _MAX_DAMPING)
    return replace(edges, flow=flow), torch.cat([g, f] if is_wide else [f, g]), violation


def _solve_dense(problem: _SemiDual, flow: Tensor, ridge: Tensor, gradient: Tensor) -> Tensor:
    """Return the Newton direction, for a Hessian that is exact on rows with two edges in use.

    Each row links only its main column with its other columns.
    """
    pairs, size = problem.pairs, len(gradient)
    largest = -pairs.amin(-flow, 1).index_select(0, pairs.rows)
    main_columns = pairs.rows.new_zeros(pairs.shape[0]).scatter_reduce_(
        0, pairs.rows, pairs.columns * (flow == largest), "amax"
    )
    keys = main_columns.index_select(0, pairs.rows) * size + pairs.columns
    weights = flow * largest / problem.a.index_select(0, pairs.rows)
    links = flow.new_zeros(size * size).scatter_add_(0, keys, weights).view(size, size)
    links = (links + links.T).fill_diagonal_(0)
    return torch.linalg.solve_ex((links.sum(1) + ridge).diag() - links, gradient).result


class _SparseStepSolver:
    """Factors the Laplacian of the plan on the host, for as long as the fill-in stays small."""

    def __init__(self, problem: _SemiDual, dim: int) -> None:
        self._problem, self._dim, self._factor_size = problem, dim, 0

    def solve(self, flow: Tensor, ridge: Tensor, gradient: Tensor) -> Tensor | None:
        from scipy.sparse import coo_matrix, diags
        from scipy.sparse.linalg import splu

        pairs, a, b = self._problem.pairs, self._problem.a, self._problem.b
        n, point_count = pairs.shape[0], sum(pairs.shape)
        used = flow > _MIN_LINK_FRACTION * a[pairs.rows].minimum(b[pairs.columns])
        links, flow = Pattern(pairs.rows[used], pairs.columns[used], pairs.shape), flow[used]
        cycle_count = min(len(links) - point_count, point_count)
        if self._dim > _MAX_PLANAR_DIM and cycle_count > _MAX_CYCLES:
            return None
        if self._factor_size > _MAX_FILL_PER_POINT * point_count:
            return None
        index = links.rows.cpu().numpy(), links.columns.cpu().numpy() + n
        graph = coo_matrix((flow.cpu().numpy(), index), (point_count, point_count))
        degrees = torch.cat([links.sum(flow, 1), links.sum(flow, 0) + ridge])
        diagonal = diags(degrees.cpu().numpy() * (1 + _PIVOT_MARGIN) + TINY)
        laplacian = (diagonal - graph - graph.T).tocsc()
        factors = splu(laplacian, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        self._factor_size = factors.nnz
        direction = factors.solve(np.concatenate([np.zeros(n), gradient.cpu().numpy()]))
        return torch.from_numpy(direction[n:]).to(flow.device)
