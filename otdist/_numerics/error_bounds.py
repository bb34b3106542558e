"""Every allowance for floating-point error, in the order in which docs/bounds.md derives them.

``EPS`` is twice the unit roundoff of float64. Array arguments may be tensors or NumPy arrays.
"""

import math
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from otdist._numerics.precision import EPS, TINY

_Array = TypeVar("_Array", Tensor, np.ndarray)

# Sums and masses

#: A marginal within this relative error of its target counts as equal to it.
MARGINAL_ERROR = 4 * EPS
#: Two groups of rows with equal weight can differ by this much mass after normalization.
TOTAL_MASS_ERROR = 8 * EPS
#: The same as ``MARGINAL_ERROR`` for an entropic plan, whose marginals are matrix products.
ENTROPIC_MARGINAL_ERROR = 16 * EPS


def sum_accurately(values: _Array) -> _Array:
    """Sum the last axis with an error of at most ``EPS * sum(abs(values))``, in any order.

    The high parts are multiples of one power of two, so their sum is exact (Rump, Ogita and Oishi,
    2008). The bound holds for up to 40 million terms.
    """
    offset = 4 * abs(values).sum(-1)[..., None]
    high = (values + offset) - offset
    return high.sum(-1) + (values - high).sum(-1)


# Costs of chosen pairs

#: A squared distance below the sum of squared norms over this is recomputed from differences.
MAX_CANCELLATION = 64


def bound_cost_error(dim: int) -> float:
    """Return the relative error of a float64 cost."""
    return MAX_CANCELLATION * (dim + 8) * EPS


# The lower and the upper bound


def evaluate_dual(terms: _Array) -> tuple[_Array, _Array]:
    """Return the sum of the concatenated ``a * f`` and ``b * g``, and a bound on its error."""
    return sum_accurately(terms), 5 * EPS * abs(terms).sum(-1)


def compute_lower_bound(dual_value: Any, dual_error: Any, cost_error: float) -> Any:
    """Return a lower bound on the transport cost, from the dual value of feasible potentials."""
    return np.maximum((dual_value - dual_error) * (1 - cost_error), 0.0)


def compute_upper_bound(objective: Any, entry_count: int, cost_error: float) -> Any:
    """Return an upper bound on the transport cost, from the objective of a feasible plan."""
    return objective * (1 + cost_error + (entry_count / 2 + 32) * EPS)


def bound_repair_cost(marginals: np.ndarray, targets: np.ndarray, max_cost: Any) -> Any:
    """Return the most that correcting a plan's marginals, rows then columns, adds to its cost."""
    violations = np.maximum(abs(marginals - targets) - MARGINAL_ERROR * targets, 0)
    return 2 * violations.sum(-1) * max_cost


def bound_monotone_error(total_step_cost: float) -> float:
    """Return the error that rounded cumulative masses cause in the monotone plan on a line."""
    return 6 * EPS * total_step_cost


def bound_merging_error(point_count: int, mean_cost: float) -> float:
    """Return the error that rounded sums of the masses of duplicate points cause in the cost."""
    return 4 * point_count * EPS * mean_cost


# Dense passes. Errors of products are relative to |x| |y|.

#: What float16 underflow adds to a squared distance, per coordinate of a point of norm at most 1.
FLOAT16_UNDERFLOW_ERROR = 2.0**-55


def bound_product_error(dim: int, dtype: torch.dtype) -> float:
    return 1.01 * dim * torch.finfo(dtype).eps / 2


def bound_bfloat16_product_error(dim: int) -> float:
    """Both operands are rounded to bfloat16, and so is their float32 sum."""
    return 3.02 * 2.0**-8 + bound_product_error(dim, torch.float32)


def bound_split_product_error(dim: int) -> float:
    """Three float16 products of high and low parts, summed in float32 with truncation."""
    return 3.6 * 2.0**-22 + 1.1 * (dim + 4) * 2.0**-23


def bound_float16_product_error(dim: int) -> float:
    return 2.01 * 2.0**-11 + bound_split_product_error(dim)


def bound_ground_error(product_error: float, dim: int, dtype: torch.dtype) -> float:
    """Return the error of a squared distance in a dense pass, relative to ``|x|² + |y|²``."""
    return product_error + 8 * torch.finfo(dtype).eps + (dim + 4) * EPS


def bound_shift_error(dim: int, dtype: torch.dtype, *, is_accumulated: bool) -> float:
    """Return the relative error of adding the label table and a potential to a ground term.

    Args:
        is_accumulated: Whether they are added inside the sum over coordinates.
    """
    return (dim + 8 if is_accumulated else 4) * torch.finfo(dtype).eps


def bound_screening_key_error(reduced_costs: Tensor, f: Tensor) -> Tensor:
    """Return the error of Triton's screening, which overwrites 5 bits and subtracts ``f``."""
    info = torch.finfo(torch.float32)
    return info.eps * (36 * reduced_costs.abs() + 2 * f.abs()) + info.tiny


def bound_pruning_error(dim: int) -> float:
    """Return the error of the float64 distances that prune columns, relative to squared norms."""
    return 4 * (dim + 8) * EPS


# Entropic values


def estimate_mean_ground_error(dim: int, dtype: torch.dtype) -> float:
    """Return the same as :func:`bound_ground_error` for a mean over rows, if errors are random."""
    return (8 + dim**0.5) * torch.finfo(dtype).eps


def estimate_entropic_error(
    ground_error: Any, value: Any, epsilon: float, dtype: torch.dtype
) -> Any:
    """Return the error of an entropic value, given the mean error of the ground terms."""
    return ground_error + torch.finfo(dtype).eps * (8 * abs(value) + 64 * epsilon)


def estimate_loss_error(mean_squared_norms: Any, dim: int, dtype: torch.dtype) -> Any:
    """Return the error of a loss at an epsilon of 1. The constant covers the logarithms."""
    return estimate_mean_ground_error(dim, dtype) * (mean_squared_norms + 8)


# The label table

#: The backward error assumed of a product and its LAPACK decomposition, relative to their norm.
DECOMPOSITION_ERROR = 8 * EPS


def bound_fit_error(
    deviations: Tensor, means: Tensor, divisors: Tensor | float, row_count: int
) -> Tensor:
    """Bound the Wasserstein distance that rounding moves each Gaussian fitted to rows.

    Args:
        deviations: Shape ``(batch,)``, the square roots of the covariances' traces.
        means: Shape ``(batch, dim)``, measured from the origin.
        divisors: Shape ``(batch, 1)``, the numbers that the covariances were divided by.
    """
    divisors = divisors.clamp_min(EPS) if isinstance(divisors, Tensor) else divisors
    offsets = torch.linalg.vector_norm(means * divisors**-0.5, dim=1)
    return (4 + math.sqrt(row_count + means.shape[1])) * EPS * (deviations + offsets)


def get_pivot_tolerance(dim: int) -> float:
    """Return the fraction of a variance that a pivoted Cholesky factorization may discard."""
    return (dim + 32) * EPS


def bound_covariance_error(deviations: Tensor, row_count: int, dim: int) -> Tensor:
    """Bound the further distance that forming and factoring its covariance moves a Gaussian."""
    return math.sqrt(get_pivot_tolerance(dim) + math.sqrt(row_count) * EPS) * deviations


def bound_origin_error(shift: Tensor) -> Tensor:
    """Bound the distance that a change of origin by ``shift`` moves a mean through rounding."""
    return 4 * EPS * torch.linalg.vector_norm(shift)


def bound_mean_term_error(squared_distances: Tensor, dim: int) -> Tensor:
    """Bound the error of squared Euclidean distances that were computed from differences."""
    return (dim + 4) * EPS * squared_distances


def bound_trace_error(trace_sums: Tensor, dim: int) -> Tensor:
    """Bound the error of a squared Bures distance from its traces and its product of factors."""
    return (2 * dim + 64) * EPS * trace_sums


def bound_singular_value_error(nuclear_norms: Tensor, length: int) -> Tensor:
    """Bound the error of nuclear norms from an SVD of matrices whose longer side is ``length``."""
    return (length + 16) * EPS * nuclear_norms


def bound_root_sum_error(eigenvalues: np.ndarray, length: int) -> Tensor:
    """Bound the error of nuclear norms from the ``(batch, rank)`` eigenvalues of ``M @ M.T``."""
    perturbations = DECOMPOSITION_ERROR * np.linalg.norm(eigenvalues, axis=1, keepdims=True)
    upper = np.sqrt(abs(eigenvalues) + perturbations).sum(1)
    lower = np.sqrt(np.maximum(eigenvalues - perturbations, 0)).sum(1)
    return torch.from_numpy(upper - lower + (length + 16) * EPS * upper)


def bound_polar_error(nuclear_norms: Tensor, residuals: Tensor) -> Tensor:
    """Bound the error of ``<U, M>`` as a nuclear norm, given ``residuals = M - U @ U.T @ M``."""
    rank, length = residuals.shape[1:]
    convergence_errors = math.sqrt(rank) * torch.linalg.matrix_norm(residuals)
    return convergence_errors + (length + 64) * EPS * nuclear_norms


def bound_procrustes_error(
    values: Tensor, singular_values: Tensor, rotated_left: Tensor, right: Tensor
) -> Tensor:
    """Bound the error of squared Bures distances computed as ``|V @ U.T @ left - right|²``.

    Args:
        singular_values: Shape ``(batch, left_rank)``, of ``left @ right.T = U @ diag(s) @ V.T``.
        rotated_left: Shape ``(batch, left_rank, dim)``, equal to ``U.T @ left``.
        right: Shape ``(batch, right_rank, dim)``, where ``right_rank >= left_rank``.
    """
    scales = torch.linalg.matrix_norm(rotated_left) * torch.linalg.matrix_norm(right)
    perturbations = (DECOMPOSITION_ERROR * scales).clamp_min(TINY)[:, None]
    is_unresolved = singular_values < perturbations
    angles = perturbations / singular_values.maximum(perturbations)
    resolved_errors = (perturbations * angles * ~is_unresolved).sum(1)
    unresolved_norms = (rotated_left.square().sum(2) * is_unresolved).sum(1).sqrt()
    unresolved_errors = torch.minimum(
        (perturbations * is_unresolved).sum(1),
        unresolved_norms * (unresolved_norms + values.sqrt()),
    )
    residual_errors = (right.shape[1] + 16) * EPS * (values.sqrt() * scales.sqrt() + values)
    return 4 * (resolved_errors + unresolved_errors) + residual_errors


def bound_triangular_factor_error(values: Tensor, factor_norms: Tensor, rank: int) -> Tensor:
    """Bound the error that a QR decomposition of both factors adds to squared Bures distances."""
    return 4 * (rank + 16) * EPS * (values.sqrt() * factor_norms + values)


def compute_distance_bounds(values: Tensor, errors: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
    """Return lower and upper bounds on squared distances between the exact Gaussians.

    Args:
        errors: Bounds on the errors of ``values``, as squared distances of the computed Gaussians.
        radii: Bounds on the total distance of both computed Gaussians from the exact ones.
    """
    # The second term covers the operations below, and the square root that p = 1 takes.
    errors = errors.add(values, alpha=8 * EPS)
    lower = (values - errors).clamp_min_(0).sqrt_().sub_(radii).clamp_min_(0).square_()
    return lower, (values + errors).sqrt_().add_(radii).square_()
