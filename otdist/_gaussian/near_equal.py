"""Distances between near-equal Gaussians, where the trace formula loses its digits."""

import torch
from torch import Tensor

from otdist._data.measure import Measure
from otdist._numerics import error_bounds
from otdist._runtime.context import ExecutionContext

# Scaling a column down to this many times the others changes the distance by about 1e-6, and
# leaves a rounding error near 1e-9 of their variance.
_DOMINANCE_RATIO = 1e3
# Normalization changes the ratio of two weights by a few ulps.
_WEIGHT_RTOL = 1e-15


def compute_procrustes_distances(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Return squared Bures distances, with error bounds, as ``min |Q @ left - right|²``.

    Args:
        left: Factors of shape ``(batch, left_rank, dim)``.
        right: Factors of shape ``(batch, right_rank, dim)``.
    """
    values, errors = _solve_procrustes(left, right)
    deviations = torch.linalg.vector_norm(left, dim=1), torch.linalg.vector_norm(right, dim=1)
    sorted_deviations, order = torch.maximum(*deviations).sort(1, descending=True)
    # The limit follows the first column that is far smaller than the one before it.
    candidates = _DOMINANCE_RATIO * sorted_deviations[:, 1:]
    candidates = candidates * (candidates < sorted_deviations[:, :-1])
    limits = torch.nn.functional.pad(candidates, (0, 1)).amax(1, keepdim=True)
    if not limits.any():
        return values, errors
    is_dominant = (sorted_deviations > limits) & (limits > 0)
    scales = (limits / sorted_deviations).where(is_dominant, 1)
    left, right = (
        torch.linalg.qr(factors.take_along_dim(order[:, None], 2), mode="r").R
        for factors in (left, right)
    )
    # With the dominant columns first, only the first rows of a triangular factor are large.
    # Aligning those rows and the others separately is a feasible coupling.
    upper = torch.zeros_like(values)
    for mask in (is_dominant[..., None], ~is_dominant[..., None]):
        blocks = left * mask[:, : left.shape[1]], right * mask[:, : right.shape[1]]
        upper += _solve_procrustes(*blocks)[0]
    # Scaling those columns down splits the cost into two parts, which are minimized separately.
    scaled_values, scaled_errors = _solve_procrustes(
        left * scales[:, None], right * scales[:, None]
    )
    differences = (deviations[0] - deviations[1]).gather(1, order)
    lower = scaled_values - scaled_errors + ((1 - scales.square()) * differences.square()).sum(1)
    split_errors = (upper - lower.clamp_min(0)).abs() + error_bounds.bound_triangular_factor_error(
        upper, sorted_deviations.norm(dim=1), left.shape[1]
    )
    return upper.where(split_errors < errors, values), split_errors.minimum(errors)


def find_identical_classes(
    a: Measure, b: Measure, pair_mask: Tensor, context: ExecutionContext
) -> Tensor:
    """Return the pairs of ``pair_mask`` that have the same rows and weights, in any order."""
    sizes = a.class_sizes
    i, j = (pair_mask & (sizes[:, None] == b.class_sizes)).nonzero(as_tuple=True)
    is_identical = torch.zeros_like(pair_mask)
    if not len(i):
        return is_identical
    pair_indices = torch.repeat_interleave(sizes[i])
    starts = sizes[i].cumsum(0) - sizes[i]
    offsets = torch.arange(len(pair_indices), device=context.device) - starts[pair_indices]
    a_rows, a_weights = _get_canonical_rows(a, i[pair_indices], offsets, context)
    b_rows, b_weights = _get_canonical_rows(b, j[pair_indices], offsets, context)
    differs = ~torch.isclose(a_weights, b_weights, rtol=_WEIGHT_RTOL, atol=0)
    for chunk in context.split_chunks(len(pair_indices), 16 * a.dim):
        is_unequal = a.features[a_rows[chunk]].double() != b.features[b_rows[chunk]].double()
        differs[chunk] |= is_unequal.any(1)
    is_identical[i, j] = pair_indices[differs].bincount(minlength=len(i)) == 0
    return is_identical


def _solve_procrustes(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    if left.shape[1] > right.shape[1]:
        left, right = right, left
    driver = "gesvd" if left.is_cuda else None
    u, singular_values, vh = torch.linalg.svd(left @ right.mT, full_matrices=False, driver=driver)
    rotated_left = u.mT @ left
    values = (vh.mT @ rotated_left - right).square().sum((1, 2))
    return values, error_bounds.bound_procrustes_error(values, singular_values, rotated_left, right)


def _get_canonical_rows(
    measure: Measure, class_indices: Tensor, offsets: Tensor, context: ExecutionContext
) -> tuple[Tensor, Tensor]:
    """Return the row at each offset in each class, sorted by content, and its relative weight."""
    direction = torch.arange(1, measure.dim + 1, dtype=torch.float64, device=context.device).sin()
    chunks = context.split_chunks(len(measure), 8 * measure.dim)
    projections = torch.cat([(measure.features[chunk] * direction).sum(1) for chunk in chunks])
    order = measure.mass.argsort()
    for keys in (projections, measure.class_index):
        order = order[keys[order].argsort(stable=True)]
    sizes = measure.class_sizes
    starts = (sizes.cumsum(0) - sizes)[class_indices]
    rows = order[starts + offsets]
    return rows, measure.mass[rows] / measure.mass[order[starts]]
