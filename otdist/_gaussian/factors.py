"""Gaussians as means and factors ``F`` of covariances, ``S = F.T @ F``, at any rank."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otdist._data.measure import Measure, get_or_compute
from otdist._data.validation import check_semidefinite
from otdist._gaussian.covariances import bucket_by_size, iterate_class_batches, split_row_blocks
from otdist._gaussian.gaussian import Gaussian
from otdist._numerics import error_bounds
from otdist._numerics.precision import safe_sqrt
from otdist._runtime.context import ExecutionContext

# A pivot below this fraction of its variance may be rounding error, which its root would amplify.
_MIN_RELATIVE_PIVOT = 1e-9
# A larger relative residual of F.T @ F shows that the covariance was not semi-definite.
_MAX_RELATIVE_RESIDUAL = 1e-11


@dataclass(frozen=True)
class FactorBatch:
    """Covariance factors of one shape."""

    indices: Tensor  # (batch,) indices into a GaussianBatch, ascending
    factors: Tensor  # (batch, rank, dim)

    @property
    def rank(self) -> int:
        return self.factors.shape[1]


@dataclass(frozen=True)
class GaussianBatch:
    """``k`` Gaussians, in the form that their distances are computed from.

    Attributes:
        origin: Shape ``(dim,)``. The means are measured from this point.
        centers: The ``(k, dim)`` means. For diagonal covariances, ``(k, 2 * dim)`` means and
            standard deviations, whose Euclidean distance is the Wasserstein distance.
        factor_batches: Empty unless the covariances are full.
        traces: Shape ``(k,)``, of the factored covariances. It has no gradient.
        error_radii: Shape ``(k,)``. Bounds the distance that rounding has moved each Gaussian.
        measure: The rows whose classes were fitted, if there are any.
        correction: The covariances of those rows divide by ``n - correction``.
    """

    origin: Tensor
    centers: Tensor
    factor_batches: list[FactorBatch]
    traces: Tensor
    error_radii: Tensor
    measure: Measure | None = None
    correction: int = 0


def get_class_gaussians(
    measure: Measure, method: str, correction: int, context: ExecutionContext
) -> GaussianBatch:
    """Return one Gaussian per class, fitted once per measure and with a reference to it."""
    gaussians = get_or_compute(
        measure.cache,
        (method, correction),
        lambda: fit_class_gaussians(measure, method, correction, context),
    )
    # A cached reference to the measure would be a cycle, which would keep its rows in memory.
    return replace(gaussians, measure=measure, correction=correction)


def fit_class_gaussians(
    measure: Measure,
    method: str,
    correction: int,
    context: ExecutionContext,
    *,
    use_qr: bool = False,
) -> GaussianBatch:
    """Fit one Gaussian per class. A class of at most ``dim`` rows uses them as its factor.

    Args:
        method: ``"gaussian"``, ``"diagonal"`` or ``"means"``.
        use_qr: Factor larger classes by QR, not by Cholesky. It is slower and has no gradient, but
            forms no covariance, so it resolves small variances.
    """
    indices, centers, error_radii, factor_batches, unfactored = [], [], [], [], []
    for batch in iterate_class_batches(measure, correction, context):
        forms_covariance = method == "gaussian" and batch.row_count > measure.dim and not use_qr
        if forms_covariance:
            covariances = batch.compute_covariances(context)
            unfactored.append((batch.class_indices, covariances))
            deviations = covariances.detach().diagonal(dim1=1, dim2=2).sum(1).sqrt_()
        elif method == "gaussian":
            factors = _factor_tiles(batch.iterate_tiles(context, min_rows=measure.dim))
            factor_batches.append(FactorBatch(batch.class_indices, factors))
            deviations = torch.linalg.vector_norm(factors.detach(), dim=(1, 2))
        else:
            tiles = batch.iterate_tiles(context)
            variances = torch.stack([tile.square().sum(1) for tile in tiles]).sum(0)
            deviations = variances.detach().sum(1).sqrt_()
        means, row_count = batch.means, batch.row_count
        radii = error_bounds.bound_fit_error(deviations, means.detach(), batch.divisors, row_count)
        if forms_covariance:
            radii += error_bounds.bound_covariance_error(deviations, row_count, measure.dim)
        indices.append(batch.class_indices)
        error_radii.append(radii)
        centers.append(
            torch.cat([means, safe_sqrt(variances)], 1) if method == "diagonal" else means
        )
    # Factor last: SciPy's threads busy-wait after each call, which slows torch's operations.
    while unfactored:
        class_indices, covariances = unfactored.pop()
        factor_batches += _split_by_rank(class_indices, factor_covariances(covariances))
    return _create_batch(
        measure.origin,
        _concatenate_by_index(indices, centers),
        factor_batches,
        _concatenate_by_index(indices, error_radii),
    )


def factor_gaussian(gaussian: Gaussian, name: str, device: torch.device) -> GaussianBatch:
    """Return ``gaussian`` as a batch of one. Errors refer to it as ``name``."""
    mean, indices = gaussian.mean.to(device), torch.zeros(1, dtype=torch.int64, device=device)
    factors = factor_covariances(gaussian.covariance.to(device)[None], f"the covariance of {name}")
    origin, factor_batches = mean.detach(), list(_split_by_rank(indices, factors))
    return _create_batch(origin, (mean - origin)[None], factor_batches, origin.new_zeros(1))


def factor_covariances(covariances: Tensor, name: str | None = None) -> Tensor:
    """Return Cholesky factors, with no jitter. That of a singular matrix ends in rows of zeros.

    The gradient is valid for functions of ``F.T @ F`` only, and is restricted to its range.

    Args:
        covariances: Shape ``(batch, dim, dim)``, float64.
        name: Given for matrices from the user, which may be indefinite. Errors refer to it.
    """
    return _Cholesky.apply(covariances, name)


def decompose_semidefinite(matrices: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Return eigenvalues, with those within rounding error of 0 set to 0, and eigenvectors."""
    eigenvalues, eigenvectors = torch.linalg.eigh(matrices)
    check_semidefinite(eigenvalues, name)
    threshold = error_bounds.DECOMPOSITION_ERROR * eigenvalues.norm(dim=1, keepdim=True)
    return eigenvalues.where(eigenvalues > threshold, 0), eigenvectors


class _Cholesky(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, covariances: Tensor, name: str | None) -> Tensor:
        variances = covariances.diagonal(dim1=1, dim2=2)
        if (variances > 0).all():
            lower, status = torch.linalg.cholesky_ex(covariances)
            factors = lower.mT
            pivots = factors.diagonal(dim1=1, dim2=2).square()
            is_singular = (status != 0) | (pivots < _MIN_RELATIVE_PIVOT * variances).any(1)
        else:
            factors = torch.empty_like(covariances)
            is_singular = covariances.new_ones(len(covariances), dtype=torch.bool)
        ctx.is_triangular = not is_singular.any()
        if not ctx.is_triangular:
            pivoted = list(map(_compute_pivoted_cholesky, covariances[is_singular].cpu().numpy()))
            factors[is_singular] = torch.from_numpy(np.stack(pivoted)).to(factors.device)
            # Cholesky is unstable on an indefinite matrix, such as a singular one kept in float32.
            if name is not None and (failed := _find_failed_factors(factors, covariances)).any():
                eigenvalues, eigenvectors = decompose_semidefinite(covariances[failed], name)
                factors[failed] = (eigenvectors * eigenvalues.sqrt()[:, None]).mT.flip(1)
        ctx.save_for_backward(factors)
        return factors

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Solve 2 F G = grad for the symmetric G that is zero on the null space of F.
        (factors,) = ctx.saved_tensors
        if ctx.is_triangular:
            solution = torch.linalg.solve_triangular(factors, grad, upper=True)
            return (solution + solution.mT) / 4, None
        basis, triangle = torch.linalg.qr(factors.mT)
        is_nonzero = factors.any(2)
        basis = basis * is_nonzero[:, None]
        triangle = triangle + torch.diag_embed(~is_nonzero)
        solution = basis @ torch.linalg.solve_triangular(triangle.mT, grad, upper=False)
        return (solution + solution.mT - solution @ basis @ basis.mT) / 2, None


def _compute_pivoted_cholesky(covariance: np.ndarray) -> np.ndarray:
    """Return a ``(dim, dim)`` factor that ends in rows of zeros, 10 times faster than ``eigh``."""
    from scipy.linalg.lapack import dpstrf

    factor = np.zeros_like(covariance)
    columns = np.flatnonzero(covariance.diagonal() > 0)
    if len(columns):
        # With a unit diagonal, one tolerance suits columns of any scale.
        deviations = np.sqrt(covariance.diagonal()[columns])
        correlation = covariance.take(columns, 0).take(columns, 1)
        correlation /= deviations
        correlation /= deviations[:, None]
        tolerance = error_bounds.get_pivot_tolerance(len(columns))
        lower, pivots, rank, _ = dpstrf(correlation.T, tolerance, lower=True, overwrite_a=True)
        factor[:rank, columns[pivots - 1]] = np.triu(lower.T[:rank]) * deviations[pivots - 1]
    return factor


def _find_failed_factors(factors: Tensor, covariances: Tensor) -> Tensor:
    """Return the mask of factors whose ``F.T @ F`` differs from the covariance on a test vector."""
    vector = torch.arange(1, factors.shape[2] + 1, device=factors.device).double().sin()[:, None]
    residuals = torch.linalg.matrix_norm(factors.mT @ (factors @ vector) - covariances @ vector)
    return ~(residuals <= _MAX_RELATIVE_RESIDUAL * torch.linalg.matrix_norm(covariances))


def _factor_tiles(tiles: Iterable[Tensor]) -> Tensor:
    """Reduce concatenated ``(batch, rows, dim)`` tiles to at most ``dim`` rows by blocked QR."""
    factors = None
    for tile in tiles:
        factors = tile if factors is None else torch.cat([factors, tile], 1)
        while factors.shape[1] > factors.shape[2]:
            blocks, remainder = split_row_blocks(_rotate_row_pairs(factors))
            factors = torch.cat([torch.linalg.qr(blocks, mode="r").R.flatten(1, 2), remainder], 1)
    assert factors is not None
    return factors


def _rotate_row_pairs(rows: Tensor) -> Tensor:
    """Return another factor of the same matrix, with no equal rows to correlate rounding errors."""
    pair_count = rows.shape[1] // 2
    first, second, last = rows.tensor_split([pair_count, 2 * pair_count], 1)
    angles = torch.arange(pair_count, dtype=rows.dtype, device=rows.device)[:, None]
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos * first + sin * second, cos * second - sin * first, last], 1)


def _split_by_rank(indices: Tensor, factors: Tensor) -> Iterator[FactorBatch]:
    """Remove the trailing rows of zeros from ``factors``, in batches of similar rank."""
    if factors[:, -1].any(1).all():
        yield FactorBatch(indices, factors)
        return
    ranks = (torch.linalg.vector_norm(factors.detach(), dim=2) > 0).sum(1).clamp_min(1).tolist()
    for bucket in bucket_by_size(ranks, factors.device):
        selected = slice(None) if len(bucket) == len(ranks) else indices.new_tensor(bucket)
        yield FactorBatch(indices[selected], factors[selected, : max(ranks[i] for i in bucket)])


def _create_batch(
    origin: Tensor, centers: Tensor, factor_batches: list[FactorBatch], error_radii: Tensor
) -> GaussianBatch:
    if not factor_batches:
        return GaussianBatch(origin, centers, [], torch.zeros_like(error_radii), error_radii)
    row_norms = [torch.linalg.vector_norm(each.factors.detach(), dim=2) for each in factor_batches]
    indices = [batch.indices for batch in factor_batches]
    traces = _concatenate_by_index(indices, [norms.square().sum(1) for norms in row_norms])
    return GaussianBatch(origin, centers, factor_batches, traces, error_radii)


def _concatenate_by_index(indices: list[Tensor], parts: list[Tensor]) -> Tensor:
    """Concatenate ``parts`` in the order of ``indices``, each of which is ascending."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)[torch.cat(indices).argsort()]
