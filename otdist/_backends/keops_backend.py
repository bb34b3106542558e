"""The KeOps backend: one compiled loop over the pairs, which suits few dimensions."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from otdist._backends.base import Backend, BackendUnavailableError, Candidates, Jitter

_MAX_POINT_COUNT = 1 << 24
# Sizes are padded to these multiples, because each new size takes seconds to compile.
_DIM_MULTIPLE, _CLASS_MULTIPLE, _STRIP_WIDTH = 4, 8, 16


@contextlib.contextmanager
def _import_lazy_tensor() -> Iterator[Any]:
    """Yield KeOps's ``LazyTensor`` class, and discard what KeOps prints as it compiles."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            from pykeops.torch import LazyTensor

            yield LazyTensor
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The compiler and the loader raise different types.
        raise BackendUnavailableError(f"{type(error).__name__}: {error}") from error


class KeopsBackend(Backend):
    name = "keops"

    def screen(
        self, f: Tensor, g: Tensor, k: int, jitter: Jitter | None, transposes: tuple[bool, ...]
    ) -> list[Candidates]:
        if max(len(f), len(g)) > _MAX_POINT_COUNT:
            raise BackendUnavailableError(
                "KeOps indices are float32, which is exact only up to 2^24"
            )
        jitter = jitter or Jitter(0.0, f, g)
        results = []
        for transpose in transposes:
            shift = f if transpose else g
            size, row_factors, column_factors = jitter.orient(transpose)
            with _import_lazy_tensor() as lazy:
                jitter_values = (
                    lazy(row_factors[:, None], axis=0) * lazy(column_factors[:, None], axis=1)
                ).mod(1)
                reduced = (
                    self._build_formulas(lazy, shift, transpose)[0]
                    + lazy(f.new_full((1,), size)) * jitter_values
                )
                values, indices = reduced.Kmin_argKmin(k, axis=1)
            candidate_count = min(k, len(shift))
            excluded_lower_bound = (
                values[:, -1]
                if candidate_count < len(shift)
                else torch.full_like(row_factors, torch.inf)
            )
            results.append(
                Candidates(
                    excluded_lower_bound,
                    indices[:, :candidate_count].long(),
                    values[:, :candidate_count],
                )
            )
        return results

    def softmin(self, g: Tensor, epsilon: float, transpose: bool) -> Tensor:
        with _import_lazy_tensor() as lazy:
            exponents = self._build_formulas(lazy, g, transpose)[0] * lazy(
                g.new_full((1,), -1 / epsilon)
            )
            return -epsilon * exponents.logsumexp(axis=1)[:, 0]

    def apply_kernel(
        self,
        f: Tensor,
        g: Tensor,
        epsilon: float,
        matrix: Tensor,
        transpose: bool,
        divide_by_distance: bool,
    ) -> Tensor:
        with _import_lazy_tensor() as lazy:
            reduced, ground = self._build_formulas(lazy, g, transpose)
            kernel = (
                (lazy(f[:, None], axis=0) - reduced) * lazy(g.new_full((1,), 1 / epsilon))
            ).exp()
            if divide_by_distance:
                kernel = (-ground).ifelse(0, kernel / ground)
            parts = [
                (kernel * lazy(_pad_columns(strip, _STRIP_WIDTH), axis=1)).sum(axis=1)
                for strip in matrix.split(_STRIP_WIDTH, 1)
            ]
        return torch.cat(parts, 1)[:, : matrix.shape[1]]

    def _build_formulas(self, lazy: Any, g: Tensor, transpose: bool) -> tuple[Any, Any]:
        """Return formulas for ``C - g`` and for the ground term."""
        operands = self.operands.orient(transpose)
        left, right = operands.left, operands.right
        ground = lazy(_pad_columns(-2 * left.points, _DIM_MULTIPLE), axis=0) | lazy(
            _pad_columns(right.points, _DIM_MULTIPLE), axis=1
        )
        if operands.p == 1:
            norms = lazy(left.squared_norms[:, None], axis=0) + lazy(
                right.squared_norms[:, None], axis=1
            )
            ground = (ground + norms).relu().sqrt()
        cost = ground
        if operands.table is not None:
            table = _pad_columns(operands.table, _CLASS_MULTIPLE)
            classes = lazy(right.class_index.to(g.dtype)[:, None], axis=1).one_hot(table.shape[1])
            cost = cost + (lazy(table[left.class_index], axis=0) | classes)
        return cost - lazy(g[:, None], axis=1), ground


def _pad_columns(matrix: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % multiple)).contiguous()
