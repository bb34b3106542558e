"""The three representations of a transport plan ``P``, and the gradient of ``<P, C>``."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from otdist._numerics.matmul import compute_inner_products
from otdist._numerics.sparse import Pattern
from otdist._runtime.context import ExecutionContext

if TYPE_CHECKING:
    from otdist._transport.costs.streamed import StreamedCost

# A sparse copy of an entropic plan drops at most this fraction of each row's mass.
_MAX_DROPPED_FRACTION = 1e-12


class Coupling(ABC):
    @abstractmethod
    def multiply(self, matrix: Tensor, transpose: bool = False) -> Tensor:
        """Return ``P @ matrix``, or ``P.T @ matrix``."""

    @abstractmethod
    def to_sparse(self) -> "SparseCoupling": ...

    @abstractmethod
    def _sum_neighbors(
        self, x: Tensor, y: Tensor, p: int, transpose: bool
    ) -> tuple[Tensor, Tensor]:
        """Return ``W @ y`` and the row sums of ``W = P * |x - y|^(p - 2)``, or of its transpose."""

    def with_context(self, context: ExecutionContext) -> "Coupling":
        """Return this plan for one operation, whose temporaries are freed with the result."""
        return self

    def compute_gradient(self, x: Tensor, y: Tensor, p: int, transpose: bool = False) -> Tensor:
        """Return the gradient in the points ``x`` of the rows, or with ``transpose`` the columns.

        It is 0 where two points coincide.
        """
        weighted_sums, totals = self._sum_neighbors(x, y, p, transpose)
        return weighted_sums.mul(-p).addcmul_(x, totals, value=p)

    def sum_by_class(self, row_classes: Tensor, column_classes: Tensor, table: Tensor) -> Tensor:
        """Return the mass between each pair of classes, which is the gradient in ``table``."""
        members = torch.nn.functional.one_hot(column_classes, table.shape[1]).to(table)
        return torch.zeros_like(table).index_add_(0, row_classes, self.multiply(members))


@dataclass(frozen=True)
class SparseCoupling(Coupling):
    pairs: Pattern
    mass: Tensor

    def multiply(self, matrix: Tensor, transpose: bool = False) -> Tensor:
        if not transpose:
            return self.pairs.build_matrix(self.mass) @ matrix
        pairs, order = self.pairs.transposed
        return pairs.build_matrix(self.mass[order]) @ matrix

    def to_sparse(self) -> "SparseCoupling":
        return self

    def sum_by_class(self, row_classes: Tensor, column_classes: Tensor, table: Tensor) -> Tensor:
        index = row_classes[self.pairs.rows], column_classes[self.pairs.columns]
        return torch.zeros_like(table).index_put_(index, self.mass, accumulate=True)

    def _sum_neighbors(
        self, x: Tensor, y: Tensor, p: int, transpose: bool
    ) -> tuple[Tensor, Tensor]:
        pairs, weights = self.pairs, self.mass
        if p == 1:
            left, right = (y, x) if transpose else (x, y)
            chunks = zip(pairs.rows.split(len(x)), pairs.columns.split(len(x)), strict=True)
            distances = torch.cat([(left[i] - right[j]).norm(dim=1) for i, j in chunks])
            weights = (weights / distances).where(distances > 0, 0)
        totals = pairs.sum(weights, int(not transpose))
        return SparseCoupling(pairs, weights).multiply(y, transpose), totals[:, None]


@dataclass(frozen=True)
class DenseCoupling(Coupling):
    """``P = diag(u) K diag(v)`` for a stored ``(..., n, m)`` kernel, which it overwrites.

    ``distances`` is needed for the gradient at ``p = 1``.
    """

    kernel: Tensor
    u: Tensor
    v: Tensor
    distances: Tensor | None = None

    @cached_property
    def matrix(self) -> Tensor:
        return self.kernel.mul_(self.u.unsqueeze(-1)).mul_(self.v.unsqueeze(-2))

    def multiply(self, matrix: Tensor, transpose: bool = False) -> Tensor:
        return compute_inner_products(self.matrix.mT if transpose else self.matrix, matrix.mT)

    def sum_by_class(self, row_classes: Tensor, column_classes: Tensor, table: Tensor) -> Tensor:
        by_row = table.new_zeros(len(table), self.matrix.shape[1])
        by_row.index_add_(0, row_classes, self.matrix)
        return torch.zeros_like(table).index_add_(1, column_classes, by_row)

    def to_sparse(self) -> SparseCoupling:
        """Return the nonzero entries. The matrices of a batch are stacked vertically."""
        matrix = self.matrix.flatten(0, -2)
        rows, columns = matrix.nonzero(as_tuple=True)
        pairs = Pattern(rows, columns, (len(matrix), matrix.shape[1]))
        return SparseCoupling(pairs, matrix[rows, columns])

    def _sum_neighbors(
        self, x: Tensor, y: Tensor, p: int, transpose: bool
    ) -> tuple[Tensor, Tensor]:
        weights = self.matrix
        if p == 1:
            assert self.distances is not None
            weights = (weights / self.distances).where(self.distances > 0, 0)
        weights = weights.mT if transpose else weights
        return compute_inner_products(weights, y.mT), weights.sum(-1, keepdim=True)


@dataclass(frozen=True)
class GibbsCoupling(Coupling):
    """``P = a bᵀ exp((f + g - C) / epsilon)``, which each operation recomputes from the cost."""

    cost: "StreamedCost"
    f: Tensor
    g: Tensor
    epsilon: float

    def with_context(self, context: ExecutionContext) -> "GibbsCoupling":
        return replace(self, cost=self.cost.copy(context))

    def multiply(
        self, matrix: Tensor, transpose: bool = False, divide_by_distance: bool = False
    ) -> Tensor:
        cost, epsilon = self.cost, self.epsilon
        mass, other_mass = (cost.b, cost.a) if transpose else (cost.a, cost.b)
        f, g = (self.g, self.f) if transpose else (self.f, self.g)
        g = g + epsilon * other_mass.log()
        product = cost.apply_kernel(f, g, epsilon, matrix, transpose, divide_by_distance)
        return mass[:, None] * product

    def to_sparse(self) -> SparseCoupling:
        cost, (n, m) = self.cost, self.cost.shape
        right, keys, masses = replace(cost.right, stored_points=cost.right.get_points()), [], []
        for rows in cost.context.split_chunks(n, 8 * m):
            costs = cost.with_measures(cost.left.select(rows), right).compute_matrix()
            fractions = (self.f[rows, None] + self.g - costs).div_(self.epsilon).exp_().mul_(cost.b)
            i, j = (fractions > _MAX_DROPPED_FRACTION / m).nonzero(as_tuple=True)
            keys.append((i + rows.start) * m + j)
            masses.append(fractions[i, j] * cost.a[rows][i])
        return SparseCoupling(Pattern.from_keys(torch.cat(keys), (n, m)), torch.cat(masses))

    def _sum_neighbors(
        self, x: Tensor, y: Tensor, p: int, transpose: bool
    ) -> tuple[Tensor, Tensor]:
        product = self.multiply(torch.nn.functional.pad(y, (0, 1), value=1), transpose, p == 1)
        return product[:, :-1], product[:, -1:]
