"""The backend interface: three reductions over a cost matrix that need never be stored."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from otdist._numerics.error_bounds import bound_product_error
from otdist._runtime.context import ExecutionContext


@dataclass(frozen=True)
class Operand:
    """The points of the rows or of the columns, in a backend's dtype."""

    points: Tensor  # (n, d)
    squared_norms: Tensor  # (n,)
    class_index: Tensor  # (n,) indices into the label table

    def select(self, indices: Tensor | slice) -> "Operand":
        return Operand(self.points[indices], self.squared_norms[indices], self.class_index[indices])


@dataclass(frozen=True)
class Operands:
    """The matrix ``C[i, j] = ground(x_i, y_j) + table[class_i, class_j]``.

    For ``p = 2`` the ground term is ``-2 <x, y>``: the caller adds the norms to its potentials.
    For ``p = 1`` it is ``sqrt(max(|x|² + |y|² - 2 <x, y>, 0))``.
    All floating-point tensors share one dtype, and no point has a norm above 1.
    """

    left: Operand
    right: Operand
    table: Tensor | None
    p: int

    def orient(self, transpose: bool) -> "Operands":
        if not transpose:
            return self
        return Operands(self.right, self.left, None if self.table is None else self.table.T, self.p)


class Candidates(NamedTuple):
    """Small entries of each row, in any order. They include the smallest."""

    excluded_lower_bound: Tensor  # (n,) on every other entry of the row
    indices: Tensor  # (n, at most k) int64, possibly with repeats
    lower_bounds: Tensor  # (n, at most k) on the entries at `indices`

    @classmethod
    def from_smallest(cls, values: Tensor, indices: Tensor, column_count: int) -> "Candidates":
        """Create candidates from exactly the smallest entries of each row."""
        excludes_entries = values.shape[-1] < column_count
        return cls(values.amax(-1) + (0 if excludes_entries else torch.inf), indices, values)

    def keep_smallest(self, k: int) -> "Candidates":
        if self.lower_bounds.shape[1] <= k:
            return self
        bounds, selected = self.lower_bounds.topk(k + 1, largest=False)
        indices = self.indices.gather(1, selected[:, :k])
        return Candidates(self.excluded_lower_bound.minimum(bounds[:, k]), indices, bounds[:, :k])


class Block(NamedTuple):
    """A submatrix, as the indices of its rows and columns."""

    rows: Tensor
    columns: Tensor | slice


class Jitter(NamedTuple):
    """Adds ``size * frac(left_i * right_j)`` to each entry, to break ties."""

    size: float
    left: Tensor
    right: Tensor

    def orient(self, transpose: bool) -> "Jitter":
        return Jitter(self.size, self.right, self.left) if transpose else self


class BackendUnavailableError(RuntimeError):
    """A backend's code could not be compiled or launched on this machine."""


class Backend(ABC):
    """Reductions along the rows of ``C``, or along its columns if ``transpose`` is set."""

    name: ClassVar[str]
    #: Whether the products have less than float32 accuracy, which is too little for gradients.
    is_low_precision: ClassVar[bool] = False
    #: Whether rounding errors can share a sign, and so do not cancel in a mean over rows.
    has_biased_error: ClassVar[bool] = False
    #: The absolute error that underflow adds to an entry, per coordinate of each of its points.
    underflow_error: ClassVar[float] = 0.0

    def __init__(self, operands: Operands, context: ExecutionContext) -> None:
        self.operands, self.context = operands, context

    @classmethod
    def bound_product_error(cls, dim: int, dtype: torch.dtype) -> float:
        """Return the error of ``<x, y>``, relative to ``|x| |y|``."""
        return bound_product_error(dim, dtype)

    @abstractmethod
    def screen(
        self, f: Tensor, g: Tensor, k: int, jitter: Jitter | None, transposes: tuple[bool, ...]
    ) -> list[Candidates]:
        """Return up to ``k`` small entries of each row or column, for each of ``transposes``.

        False selects the rows of ``C - g``, and True the columns of ``C - f``.
        """

    @abstractmethod
    def softmin(self, g: Tensor, epsilon: float, transpose: bool) -> Tensor:
        """Return ``-epsilon * log(sum_j exp((g_j - C_ij) / epsilon))``."""

    @abstractmethod
    def apply_kernel(
        self,
        f: Tensor,
        g: Tensor,
        epsilon: float,
        matrix: Tensor,
        transpose: bool,
        divide_by_distance: bool,
    ) -> Tensor:
        """Return ``K @ matrix`` for ``K = exp((f + g - C) / epsilon)``.

        Args:
            divide_by_distance: For ``p = 1``, divide each entry of ``K`` by its ground term. The
                entry is 0 where that term is 0.
        """

    def store_kernel(self, f: Tensor, g: Tensor, epsilon: float) -> Tensor | None:
        """Return ``K`` if it fits the storage budget. The next call may overwrite it."""
        return None
