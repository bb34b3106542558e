"""Squared Wasserstein distances between Gaussians, with bounds and gradients.

The distance is ``|m1 - m2|² + tr(S1) + tr(S2) - 2 tr((S1^½ S2 S1^½)^½)``. For factors
``S = F.T @ F`` the last trace is the nuclear norm of ``F1 @ F2.T``, so no matrix root is needed.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from otdist._gaussian import nuclear_norm
from otdist._gaussian.factors import FactorBatch, GaussianBatch, fit_class_gaussians
from otdist._gaussian.near_equal import compute_procrustes_distances, find_identical_classes
from otdist._numerics import error_bounds
from otdist._numerics.precision import TINY
from otdist._runtime.context import ExecutionContext
from otdist._runtime.memory import split_range
from otdist._runtime.progress import ProgressCounter

# From this rank, a CPU is faster with one pair per thread than with batches of pairs.
_MIN_UNBATCHED_RANK = 160
# Up to this rank, a single pair takes little longer with singular values than with eigenvalues.
_MAX_HIGH_ACCURACY_RANK = 1024
# Polar factors that exceed this many chunks are recomputed in the backward pass, not stored.
_MAX_STORED_CHUNKS = 16
# If more than this fraction of a block is needed, one dense product is faster than gathering.
_MIN_DENSE_FRACTION = 1 / 3


@dataclass(frozen=True)
class LabelTable:
    """Values for pairs of classes, each between two bounds. Only ``values`` has a gradient."""

    values: Tensor
    lower: Tensor
    upper: Tensor


class _PairChunk(NamedTuple):
    """One matrix for each of some pairs, whose factors come from one batch of each operand."""

    batch_indices: tuple[int, int]  # into the two lists of factor batches
    offsets: tuple[Tensor, Tensor]  # into the two factor batches
    entries: tuple[Tensor, Tensor]  # into the table
    matrices: Tensor  # (pairs, left_rank, right_rank)


def compute_gaussian_table(
    a: GaussianBatch, b: GaussianBatch, pair_mask: Tensor, rtol: float, context: ExecutionContext
) -> LabelTable:
    """Return the squared distances of the pairs in ``pair_mask``, and 0 for the others.

    The bounds are within ``rtol`` of each other where float64 allows it.
    """
    center_distances = compute_center_distances(a, b)
    polar_factors: list[_PairChunk] | None = [] if _stores_polar_factors(a, b, context) else None
    with torch.no_grad():
        bures_terms = _compute_bures_terms(a, b, pair_mask, polar_factors, context)
        table = _combine_terms(a, b, center_distances, bures_terms).where(pair_mask, 0)
        values, lower, upper = table
        if (is_inaccurate := lower < (1 - rtol) * upper).any():
            _refine_table(table, a, b, is_inaccurate, context)
    values = attach_gradient(values, center_distances, a, b, context, polar_factors)
    return LabelTable(values, lower, upper)


def compute_center_distances(a: GaussianBatch, b: GaussianBatch) -> Tensor:
    """Return the Euclidean distances between centers, computed from differences."""
    shift = a.origin - b.origin
    if a.centers.shape[1] > len(shift):  # Standard deviations do not depend on the origin.
        shift = torch.cat([shift, torch.zeros_like(shift)])
    mode = "donot_use_mm_for_euclid_dist"
    return torch.cdist(a.centers + shift, b.centers, compute_mode=mode)


def attach_gradient(
    values: Tensor,
    center_distances: Tensor,
    a: GaussianBatch,
    b: GaussianBatch,
    context: ExecutionContext,
    polar_factors: list[_PairChunk] | None = None,
) -> Tensor:
    """Return ``values`` with the gradient of the squared distances, which is 0 where they are 0."""
    factors = [batch.factors for batch in a.factor_batches + b.factor_batches]
    inputs = center_distances, *factors
    return _DistanceGradient.apply(values, a, b, context, polar_factors, *inputs)


def _stores_polar_factors(a: GaussianBatch, b: GaussianBatch, context: ExecutionContext) -> bool:
    batches = a.factor_batches, b.factor_batches
    requires_grad = any(batch.factors.requires_grad for batch in itertools.chain(*batches))
    row_counts = [sum(len(batch.indices) * batch.rank for batch in each) for each in batches]
    is_small = 8 * math.prod(row_counts) <= _MAX_STORED_CHUNKS * context.chunk_bytes
    return requires_grad and torch.is_grad_enabled() and is_small


def _compute_bures_terms(
    a: GaussianBatch,
    b: GaussianBatch,
    pair_mask: Tensor,
    polar_factors: list[_PairChunk] | None,
    context: ExecutionContext,
) -> tuple[Tensor, Tensor] | None:
    """Return squared Bures distances and error bounds, and fill ``polar_factors`` if given."""
    if not a.factor_batches:
        return None
    trace_sums = a.traces[:, None] + b.traces
    # Dividing the products by these keeps their squares within the range of float64.
    scales = trace_sums.clamp_min(TINY)
    norms, errors = torch.zeros_like(scales), torch.zeros_like(scales)
    counter = ProgressCounter("Gaussian distances", int(pair_mask.count_nonzero()))
    rank = min(a.factor_batches[0].rank, b.factor_batches[0].rank)
    high_accuracy = pair_mask.numel() == 1 and rank <= _MAX_HIGH_ACCURACY_RANK
    is_polar = polar_factors is not None or nuclear_norm.uses_polar_iteration(context.device)
    if not (is_polar or high_accuracy):
        (left, is_left_large), (right, is_right_large) = map(_get_large_factors, (a, b))
        if (is_large := pair_mask & is_left_large[:, None] & is_right_large).any():
            pairs = zip(*is_large.nonzero().T.tolist(), scales[is_large].tolist(), strict=True)
            result = nuclear_norm.compute_product_norms(left, right, list(pairs), counter, context)
            norms[is_large], errors[is_large] = result
            pair_mask = pair_mask & ~is_large
    for chunk in _iterate_products(a.factor_batches, b.factor_batches, pair_mask, context):
        products = chunk.matrices.div_(scales[chunk.entries].view(-1, 1, 1))
        if polar_factors is None:
            chunk_norms, chunk_errors = nuclear_norm.compute_nuclear_norms(products, high_accuracy)
        else:
            chunk_norms, chunk_errors, polar = nuclear_norm.compute_nuclear_norm_gradients(products)
            polar_factors.append(chunk._replace(matrices=polar))
        norms[chunk.entries], errors[chunk.entries] = chunk_norms, chunk_errors
        counter.add(len(products))
    trace_errors = error_bounds.bound_trace_error(trace_sums, len(a.origin))
    values = trace_sums.addcmul(scales, norms, value=-2).clamp_min_(0)
    return values, trace_errors.addcmul_(scales, errors, value=2)


def _get_large_factors(gaussians: GaussianBatch) -> tuple[dict[int, np.ndarray], Tensor]:
    """Return the factors whose rank is at least ``_MIN_UNBATCHED_RANK``, and their mask."""
    factors: dict[int, np.ndarray] = {}
    mask = torch.zeros_like(gaussians.traces, dtype=torch.bool)
    for batch in gaussians.factor_batches:
        if batch.rank >= _MIN_UNBATCHED_RANK:
            factors |= zip(batch.indices.tolist(), batch.factors.numpy(force=True), strict=True)
            mask[batch.indices] = True
    return factors, mask


def _combine_terms(
    a: GaussianBatch,
    b: GaussianBatch,
    center_distances: Tensor,
    bures_terms: Iterable[Tensor] | None,
) -> Tensor:
    """Return the ``(3, ka, kb)`` stack of squared distances, lower bounds and upper bounds."""
    values = center_distances * center_distances
    errors = error_bounds.bound_mean_term_error(values, a.centers.shape[1])
    if bures_terms is not None:
        bures_values, bures_errors = bures_terms
        values, errors = values + bures_values, errors + bures_errors
    shift_error = error_bounds.bound_origin_error(a.origin - b.origin)
    radii = (a.error_radii + shift_error)[:, None] + b.error_radii
    return torch.stack([values, *error_bounds.compute_distance_bounds(values, errors, radii)])


def _refine_table(
    table: Tensor, a: GaussianBatch, b: GaussianBatch, pair_mask: Tensor, context: ExecutionContext
) -> None:
    """Overwrite the pairs of ``pair_mask`` in ``table``, by methods that have no cancellation."""
    submask = pair_mask
    if a.measure is not None and b.measure is not None:
        may_be_zero = pair_mask & (table[1] == 0)
        is_identical = find_identical_classes(a.measure, b.measure, may_be_zero, context)
        table.masked_fill_(is_identical, 0)
        pair_mask = pair_mask & ~is_identical
        if not (a.factor_batches and pair_mask.any()):
            return
        rows, columns = pair_mask.any(1), pair_mask.any(0)
        a, b = _refit_by_qr(a, rows, context), _refit_by_qr(b, columns, context)
        submask = pair_mask[rows][:, columns]
    bures_terms = table.new_zeros(2, *submask.shape)
    for left, right in itertools.product(a.factor_batches, b.factor_batches):
        i, j = submask[left.indices[:, None], right.indices].nonzero(as_tuple=True)
        for chunk in context.split_chunks(len(i), 8 * (left.rank + right.rank) * len(a.origin)):
            result = compute_procrustes_distances(left.factors[i[chunk]], right.factors[j[chunk]])
            bures_terms[:, left.indices[i[chunk]], right.indices[j[chunk]]] = torch.stack(result)
    refined = _combine_terms(a, b, compute_center_distances(a, b), bures_terms)
    table[:, pair_mask] = refined[:, submask]


def _refit_by_qr(
    gaussians: GaussianBatch, class_mask: Tensor, context: ExecutionContext
) -> GaussianBatch:
    measure = gaussians.measure
    assert measure is not None
    if not class_mask.all():
        measure = measure.extract(class_mask[measure.class_index].nonzero()[:, 0])
    return fit_class_gaussians(measure, "gaussian", gaussians.correction, context, use_qr=True)


def _iterate_products(
    a: list[FactorBatch], b: list[FactorBatch], pair_mask: Tensor, context: ExecutionContext
) -> Iterator[_PairChunk]:
    """Yield ``F_i @ F_j.T`` for the pairs in ``pair_mask``."""
    is_full_table = len(a) == len(b) == 1
    for (a_index, left), (b_index, right) in itertools.product(enumerate(a), enumerate(b)):
        mask = pair_mask if is_full_table else pair_mask[left.indices[:, None], right.indices]
        for i, j, products in _multiply_factors(left.factors, right.factors, mask, context):
            entries = (i, j) if is_full_table else (left.indices[i], right.indices[j])
            yield _PairChunk((a_index, b_index), (i, j), entries, products)


def _multiply_factors(
    left: Tensor, right: Tensor, pair_mask: Tensor, context: ExecutionContext
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield ``i``, ``j`` and ``left[i] @ right[j].mT`` for chunks of the pairs in ``pair_mask``."""
    (left_count, left_rank, dim), (right_count, right_rank, _) = left.shape, right.shape
    chunk_pairs = context.chunk_bytes // (8 * left_rank * right_rank)
    width = min(right_count, max(math.isqrt(chunk_pairs), chunk_pairs // left_count, 1))
    blocks = split_range(left_count, chunk_pairs // width), split_range(right_count, width)
    for rows, columns in itertools.product(*blocks):
        block_mask = pair_mask[rows, columns]
        block_i, block_j = block_mask.nonzero(as_tuple=True)
        i, j = block_i + rows.start, block_j + columns.start
        if len(i) > _MIN_DENSE_FRACTION * block_mask.numel():
            block = left[rows].flatten(0, 1) @ right[columns].flatten(0, 1).T
            block = block.view(len(block_mask), left_rank, -1, right_rank).transpose(1, 2)
            is_full = len(i) == block_mask.numel()
            yield i, j, block.flatten(0, 1) if is_full else block[block_i, block_j]
        else:
            for chunk in context.split_chunks(len(i), 8 * (left_rank + right_rank) * dim):
                yield i[chunk], j[chunk], left[i[chunk]] @ right[j[chunk]].mT


class _DistanceGradient(torch.autograd.Function):
    """Returns ``values``, differentiable in ``center_distances`` and in the factors."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        a: GaussianBatch,
        b: GaussianBatch,
        context: ExecutionContext,
        polar_factors: list[_PairChunk] | None,
        center_distances: Tensor,
        *factors: Tensor,
    ) -> Tensor:
        ctx.indices = [batch.indices for batch in a.factor_batches + b.factor_batches]
        ctx.left_count, ctx.polar_factors = len(a.factor_batches), polar_factors
        ctx.context = context
        ctx.save_for_backward(values, center_distances, *factors)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # With the factors as arguments, once_differentiable rejects a second derivative in them.
        return _DistanceGradient._compute_gradients(ctx, grad, *ctx.saved_tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def _compute_gradients(
        ctx: Any, grad: Tensor, values: Tensor, center_distances: Tensor, *factors: Tensor
    ) -> tuple[Tensor | None, ...]:
        weights = 2 * grad * values.sign()
        batches = list(map(FactorBatch, ctx.indices, factors))
        a, b = batches[: ctx.left_count], batches[ctx.left_count :]
        factor_grads = ctx.context.retry_on_out_of_memory(
            lambda context: _compute_factor_gradients(weights, a, b, ctx.polar_factors, context)
        )
        return None, None, None, None, None, weights * center_distances, *factor_grads


def _compute_factor_gradients(
    weights: Tensor,
    a: list[FactorBatch],
    b: list[FactorBatch],
    polar_factors: Iterable[_PairChunk] | None,
    context: ExecutionContext,
) -> list[Tensor | None]:
    """Return ``sum_j weights[i, j] (F_i - U_ij @ F_j)`` for each batch that requires a gradient."""
    a_grads = [_scale_factors(batch, weights) for batch in a]
    b_grads = [_scale_factors(batch, weights.T) for batch in b]
    if polar_factors is None:
        polar_factors = (
            chunk._replace(matrices=nuclear_norm.compute_nuclear_norm_gradients(chunk.matrices)[2])
            for chunk in _iterate_products(a, b, weights != 0, context)
        )
    for (a_index, b_index), (i, j), entries, matrices in polar_factors:
        matrices = matrices * weights[entries].view(-1, 1, 1)
        if (total := a_grads[a_index]) is not None:
            _subtract_products(total, i, matrices, b[b_index].factors, j, context)
        if (total := b_grads[b_index]) is not None:
            _subtract_products(total, j, matrices.mT, a[a_index].factors, i, context)
    return a_grads + b_grads


def _scale_factors(batch: FactorBatch, weights: Tensor) -> Tensor | None:
    """Return each factor times the sum of its row of ``weights``, if it requires a gradient."""
    if not batch.factors.requires_grad:
        return None
    return batch.factors * weights[batch.indices].sum(1).view(-1, 1, 1)


def _subtract_products(
    total: Tensor, i: Tensor, left: Tensor, right: Tensor, j: Tensor, context: ExecutionContext
) -> None:
    """Subtract ``left @ right[j]`` from ``total[i]``."""
    pair_bytes = 8 * (total.shape[1] + right.shape[1]) * right.shape[2]
    for chunk in context.split_chunks(len(i), pair_bytes):
        operands = right[0] if len(right) == 1 else right[j[chunk]]
        total.index_add_(0, i[chunk], left[chunk] @ operands, alpha=-1)
