"""Square roots of positive semi-definite matrices."""

from typing import Any

import torch
from torch import Tensor

from otdist._data.validation import as_real_tensor, check_finite, symmetrize
from otdist._gaussian import nuclear_norm
from otdist._gaussian.covariances import compute_gram
from otdist._gaussian.factors import decompose_semidefinite, factor_covariances
from otdist._runtime.context import choose_device

# Smaller relative singular values of a Cholesky factor are below its rounding error.
_POLAR_CUTOFF = 1e-9
# A polar iteration that converged leaves a relative residual near 1e-15.
_MAX_RELATIVE_RESIDUAL = 1e-12


def sqrtm(matrices: Any) -> Tensor:
    """Return the symmetric root of each ``(..., d, d)`` positive semi-definite matri.

    It is computed in float64 and returned in the input's floating dtype. The matrix may have any
    rank. The gradient is finite at repeated eigenvalues, and is restricted to the matrix's range.
    """
    input_device = matrices.device if isinstance(matrices, Tensor) else None
    matrices = as_real_tensor(matrices, "matrices").to(choose_device(None, input_device))
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        raise ValueError(f"matrices must have shape (..., d, d), not {tuple(matrices.shape)}")
    dtype = matrices.dtype if matrices.is_floating_point() else torch.float64
    if not matrices.numel():
        return matrices.to(dtype)
    check_finite(matrices, "matrices")
    batch = matrices.double().reshape(-1, *matrices.shape[-2:])
    roots = _MatrixRoot.apply(symmetrize(batch, "matrices"), torch.finfo(dtype).eps)
    return roots.view(matrices.shape).to(dtype)


class _MatrixRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrices: Tensor, input_eps: float) -> Tensor:
        ctx.input_eps = input_eps
        if nuclear_norm.uses_polar_iteration(matrices.device):
            roots = _compute_polar_roots(matrices)
            ctx.save_for_backward(matrices)
            return roots
        eigenvalues, eigenvectors = decompose_semidefinite(matrices, "matrices")
        ctx.save_for_backward(eigenvalues, eigenvectors)
        return _compute_eigh_roots(eigenvalues, eigenvectors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        saved = ctx.saved_tensors
        eigenvalues, eigenvectors = (
            saved if len(saved) == 2 else decompose_semidefinite(saved[0], "matrices")
        )
        # Rounding the entries to the input's dtype perturbs zero eigenvalues by about this much.
        roots = eigenvalues.where(eigenvalues > ctx.input_eps * eigenvalues[:, -1:], 0).sqrt()
        sums = roots[:, :, None] + roots[:, None]
        rotated_grad = (eigenvectors.mT @ grad @ eigenvectors / sums).where(sums > 0, 0)
        return eigenvectors @ rotated_grad @ eigenvectors.mT, None


def _compute_eigh_roots(eigenvalues: Tensor, eigenvectors: Tensor) -> Tensor:
    return compute_gram(eigenvectors.mT * eigenvalues[..., None] ** 0.25)


def _compute_polar_roots(matrices: Tensor) -> Tensor:
    """For ``S = Fᵀ F`` and ``F = U H``, the root is ``H``. A large residual selects ``eigh``."""
    factors = factor_covariances(matrices, "matrices")
    roots = nuclear_norm.compute_polar_factors(factors, _POLAR_CUTOFF).mT @ factors
    roots = (roots + roots.mT) / 2
    residuals = torch.linalg.matrix_norm(roots @ roots - factors.mT @ factors)
    failed = ~(residuals <= _MAX_RELATIVE_RESIDUAL * torch.linalg.matrix_norm(matrices))
    if failed.any():
        roots[failed] = _compute_eigh_roots(*decompose_semidefinite(matrices[failed], "matrices"))
    return roots
