"""Nuclear norms with error bounds, and their gradients, which are polar factors.

A CPU takes the eigenvalues of ``M @ M.T``. A GPU is slow at ``eigh`` and ``svd``, and iterates on
batched products instead. The matrices are float64, with norms of at most about 1.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from otdist._gaussian.covariances import compute_gram
from otdist._numerics import error_bounds
from otdist._numerics.precision import EPS, TINY
from otdist._runtime.context import ExecutionContext
from otdist._runtime.memory import split_range
from otdist._runtime.progress import ProgressCounter

# The smallest relative singular value that the polar iteration resolves. The first matches the
# accuracy of eigenvalues, and each further factor of 10 takes 2.5 steps.
_DEFAULT_CUTOFF, _GRADIENT_CUTOFF, _HIGH_ACCURACY_CUTOFF = 1e-8, 1e-10, 1e-12
# The iteration ends when the singular values are within a few ulps of 1.
_POLAR_TOLERANCE = 1e-15
# At the limit, sqrt(3), a step would map the largest singular value to 0 and lose its digits.
_MAX_STEP_SCALE = 1.7
# Eigenvalues below this fraction of their norm are typical rounding errors of 0.
_ZERO_EIGENVALUE = 2 * EPS
# Relative singular values whose vectors eigh resolves, that may be ignored, and that svd resolves.
_EIGH_CUTOFF, _NEGLIGIBLE_CUTOFF, _SVD_CUTOFF = 1e-7, 1e-9, 64 * EPS
# Torch's threads busy-wait for milliseconds, so a pool only gains on batches with more entries.
_MIN_THREADED_ENTRIES = 400_000
# Up to this size torch's eigvalsh is faster than NumPy's. Above it, it cannot be held to one core.
_MAX_TORCH_SIZE = 64
# Blocks of this many rows of a triangular factor skip most of its zeros and keep BLAS efficient.
_BLOCK_ROWS = 192
# A thread holds two reordered factors, their product, its Gram matrix and LAPACK's copy of that.
_MATRICES_PER_THREAD = 5

# The limit on BLAS threads is process-wide, so concurrent calls must not interleave its changes.
_BLAS_LIMIT_LOCK = threading.Lock()


def uses_polar_iteration(device: torch.device) -> bool:
    return device.type == "cuda"


def compute_nuclear_norms(matrices: Tensor, high_accuracy: bool) -> tuple[Tensor, Tensor]:
    """Return the sum of singular values of each matrix in a batch, and a bound on its error.

    Args:
        high_accuracy: Take twice the time to resolve singular values below 1e-8 of the largest.
    """
    if matrices.shape[1] > matrices.shape[2]:
        matrices = matrices.mT
    if uses_polar_iteration(matrices.device):
        cutoff = _HIGH_ACCURACY_CUTOFF if high_accuracy else _DEFAULT_CUTOFF
        return _compute_polar_norms(matrices, cutoff)[:2]
    if high_accuracy:
        norms = torch.linalg.svdvals(matrices.mT).sum(1)
        return norms, error_bounds.bound_singular_value_error(norms, matrices.shape[2])
    return _sum_roots(_compute_eigenvalues(compute_gram(matrices.mT)), matrices.shape[2])


def compute_nuclear_norm_gradients(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return nuclear norms, error bounds, and polar factors restricted to each matrix's range.

    Such a polar factor is a finite subgradient at any rank and at repeated singular values.
    """
    if matrices.shape[1] > matrices.shape[2]:
        norms, errors, polar_factors = compute_nuclear_norm_gradients(matrices.mT)
        return norms, errors, polar_factors.mT
    if uses_polar_iteration(matrices.device):
        return _compute_polar_norms(matrices, _GRADIENT_CUTOFF)
    # Rotated by the eigenvectors of M @ M.T, the rows of M have the singular values as their norms.
    eigenvectors = torch.linalg.eigh(compute_gram(matrices.mT)).eigenvectors
    rotated = eigenvectors.mT @ matrices
    row_norms = torch.linalg.vector_norm(rotated, dim=2).numpy()
    norms = torch.from_numpy(row_norms.sum(1))
    errors = error_bounds.bound_root_sum_error(row_norms**2, matrices.shape[2])
    largest = row_norms.max(1, keepdims=True)
    is_resolved = row_norms > _EIGH_CUTOFF * largest + TINY
    reciprocals = torch.from_numpy(is_resolved / np.maximum(row_norms, TINY))
    polar_factors = eigenvectors.mul_(reciprocals[:, None]) @ rotated
    if (needs_svd := (~is_resolved & (row_norms > _NEGLIGIBLE_CUTOFF * largest)).any(1)).any():
        u, singular_values, vh = torch.linalg.svd(matrices[needs_svd], full_matrices=False)
        is_nonzero = singular_values > _SVD_CUTOFF * singular_values[:, :1]
        polar_factors[needs_svd] = (u * is_nonzero[:, None]) @ vh
        norms[needs_svd] = singular_values.sum(1)
    return norms, errors, polar_factors


def compute_product_norms(
    left: Mapping[int, np.ndarray],
    right: Mapping[int, np.ndarray],
    pairs: list[tuple[int, int, float]],
    counter: ProgressCounter,
    context: ExecutionContext,
) -> Tensor:
    """Return the nuclear norms of ``left[i] @ right[j].T / scale``, stacked on error bounds.

    This is the fastest method for large matrices on a CPU: each thread takes one ``(i, j, scale)``.
    A Cholesky factor is a triangle with permuted columns, whose zeros the product skips.
    """
    factor_bytes = max(factor.nbytes for factor in (*left.values(), *right.values()))
    max_threads = context.get_storage_bytes() // (_MATRICES_PER_THREAD * factor_bytes)
    thread_count = min(torch.get_num_threads(), len(pairs), max_threads)
    get_triangle = functools.lru_cache(thread_count + 1)(lambda i: _sort_columns(left[i]))

    def compute_norm(pair: tuple[int, int, float]) -> Tensor:
        i, j, scale = pair
        triangle, order, starts = get_triangle(i)
        other = right[j].T[order]
        product = np.empty((len(triangle), other.shape[1]))
        for rows in split_range(len(triangle), _BLOCK_ROWS if starts[-1] else len(triangle)):
            start = starts[rows.start]
            np.matmul(triangle[rows, start:], other[start:], out=product[rows])
        product /= scale
        product = product if len(product) < product.shape[1] else product.T
        eigenvalues = np.linalg.eigvalsh(product @ product.T)
        return torch.cat(_sum_roots(eigenvalues[None], product.shape[1]))

    results = []
    with _open_thread_map(thread_count) as thread_map:
        for result in thread_map(compute_norm, pairs):
            results.append(result)
            counter.add()
    return torch.stack(results, 1)


def compute_polar_factors(matrices: Tensor, cutoff: float) -> Tensor:
    """Return ``U`` in ``M = U H``, by a scaled Newton-Schulz iteration (Chen and Chow, 2014).

    Singular values above ``cutoff`` times the Frobenius norm converge to 1. Those far below it stay
    near 0, so the polar factor of a singular matrix is restricted to its range. The number of steps
    depends on ``cutoff`` only, so the iteration never synchronizes with the device.
    """
    factors = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(TINY)
    smallest = cutoff
    while 1 - smallest > _POLAR_TOLERANCE:
        # This scale maps [smallest, 1] into the narrowest interval below 1.
        scale = min(math.sqrt(3 / (1 + smallest + smallest * smallest)), _MAX_STEP_SCALE)
        smallest = scale * smallest * (3 - (scale * smallest) ** 2) / 2
        gram = factors @ factors.mT
        factors = torch.baddbmm(factors, gram, factors, beta=1.5 * scale, alpha=-0.5 * scale**3)
    return factors


def _compute_polar_norms(matrices: Tensor, cutoff: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the nuclear norms ``<U, M>`` of wide matrices, their error bounds, and ``U``."""
    factors = compute_polar_factors(matrices, cutoff)
    norms = (factors * matrices).sum((1, 2))
    residuals = torch.baddbmm(matrices, factors @ factors.mT, matrices, alpha=-1)
    return norms, error_bounds.bound_polar_error(norms, residuals), factors


def _sum_roots(eigenvalues: np.ndarray, length: int) -> tuple[Tensor, Tensor]:
    """Return nuclear norms and error bounds from the eigenvalues of ``M @ M.T``.

    This uses NumPy because torch would start its threads while those of BLAS still busy-wait.
    """
    threshold = _ZERO_EIGENVALUE * np.linalg.norm(eigenvalues, axis=1, keepdims=True)
    norms = np.sqrt(np.where(eigenvalues > threshold, eigenvalues, 0)).sum(1)
    return torch.from_numpy(norms), error_bounds.bound_root_sum_error(eigenvalues, length)


def _compute_eigenvalues(matrices: Tensor) -> np.ndarray:
    """Split a batch of symmetric matrices among threads. Torch would process it on one core."""
    thread_count = min(torch.get_num_threads(), len(matrices))
    if thread_count == 1 or matrices.numel() < _MIN_THREADED_ENTRIES:
        return torch.linalg.eigvalsh(matrices).numpy()
    linalg = torch.linalg if matrices.shape[1] <= _MAX_TORCH_SIZE else np.linalg
    with _open_thread_map(thread_count) as thread_map:
        return np.concatenate(list(thread_map(linalg.eigvalsh, matrices.chunk(thread_count))))


def _sort_columns(factor: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice, np.ndarray]:
    """Sort the nonzero columns by their last nonzero row.

    Returns the sorted factor, the order of its columns, and each row's first nonzero column.
    """
    is_nonzero = factor != 0
    heights = np.where(is_nonzero.any(0), len(factor) - is_nonzero[::-1].argmax(0), 0)
    order = heights.argsort(kind="stable")[np.count_nonzero(heights == 0) :]
    starts = heights[order].searchsorted(np.arange(len(factor)), "right")
    if np.array_equal(order, np.arange(factor.shape[1])):
        return factor, slice(None), starts
    return factor.T[order].T, order, starts


@contextmanager
def _open_thread_map(thread_count: int) -> Iterator[Callable[[Any, Iterable[Any]], Iterator[Any]]]:
    """Yield a parallel ``map`` with single-threaded BLAS. Exiting cancels its pending tasks."""
    if thread_count <= 1:
        yield map
        return
    with _BLAS_LIMIT_LOCK, _get_blas_controller().limit(limits=1):
        pool = ThreadPoolExecutor(thread_count)
        try:
            yield pool.map
        finally:
            pool.shutdown(cancel_futures=True)


@functools.cache
def _get_blas_controller() -> Any:
    return ThreadpoolController().select(user_api="blas")
