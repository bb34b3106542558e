"""The cost between the points of two measures, and its exact float64 entries."""

from functools import cached_property

import torch
from torch import Tensor

from otdist._backends.edge_operations import compute_squared_distances
from otdist._data.measure import Measure
from otdist._numerics.error_bounds import MAX_CANCELLATION, bound_cost_error
from otdist._numerics.sparse import Pattern, sum_by_group
from otdist._runtime.context import ExecutionContext
from otdist._transport.costs.base import Cost
from otdist._transport.costs.cells import compute_spatial_positions
from otdist._transport.costs.couplings import SparseCoupling
from otdist._transport.costs.stored import StoredCost

# Up to this dimension, differences of chosen pairs are faster than their inner products.
_MAX_DIFFERENCE_DIM = 8


class PointCost(Cost):
    """``C[i, j] = |x_i - y_j|^p + table[class_i, class_j]``. Subclasses add the reductions.

    Args:
        left: With ``right``, measures that have the same origin.
        table: ``(ka, kb)`` non-negative float64.
        table_error: How far above ``table`` the true table may lie.
    """

    def __init__(
        self,
        left: Measure,
        right: Measure,
        p: int,
        context: ExecutionContext,
        table: Tensor | None = None,
        table_error: Tensor | None = None,
    ) -> None:
        super().__init__(left.mass, right.mass, bound_cost_error(left.dim))
        self.left, self.right, self.p, self.dim = left, right, p, left.dim
        self.context, self.table, self.table_error = context, table, table_error

    @cached_property
    def column_positions(self) -> Tensor:
        """The position of each column in an order that keeps similar columns together."""
        class_coordinates = None if self.table is None else self.table.T ** (1 / self.p)
        return compute_spatial_positions(self.right, class_coordinates)

    def bound_product_cost(self, a: Tensor, b: Tensor) -> Tensor:
        """The bound is exact for ``p = 2``, and follows from Jensen's inequality for ``p = 1``."""
        left, right = self.left, self.right
        cross_term = left.compute_weighted_sum(a) @ right.compute_weighted_sum(b)
        squared = a @ left.squared_norms + b @ right.squared_norms - 2 * cross_term
        total = squared.clamp_min(0) ** (self.p / 2)
        if self.table is not None:
            row_masses = sum_by_group(left.class_index, a, len(self.table))
            column_masses = sum_by_group(right.class_index, b, self.table.shape[1])
            total += row_masses @ self.table @ column_masses
        return total[None]

    def bound_table_error(self, plan: SparseCoupling) -> Tensor | float:
        """Return the most that the table's error adds to the cost of ``plan``."""
        if self.table_error is None:
            return 0.0
        return plan.mass @ self._look_up(self.table_error, plan.pairs.rows, plan.pairs.columns)

    def compute_pair_costs(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the cost of each pair, for pairs in any order."""
        return self._add_table(self._subtract_points(rows, columns), rows, columns)

    def compute_pattern_costs(self, pairs: Pattern) -> Tensor:
        """Return the same for sorted pairs, which a CPU computes faster from inner products."""
        x, y, rows, columns = (
            self.left.stored_points,
            self.right.stored_points,
            pairs.rows,
            pairs.columns,
        )
        is_valid_matrix = 0 < len(pairs) <= self.shape[0] * self.shape[1]  # Pairs may repeat.
        uses_products = self.dim > _MAX_DIFFERENCE_DIM and is_valid_matrix and self.a.is_cpu
        if not uses_products or x is None or y is None:
            return self.compute_pair_costs(rows, columns)
        mask = pairs.build_matrix(self.a.new_zeros(len(pairs)))
        products = torch.sparse.sampled_addmm(mask, x, y.T).values()
        return self._convert_products(products, rows, columns)

    def compute_matrix(self) -> Tensor:
        rows, columns = (torch.arange(size, device=self.a.device) for size in self.shape)
        products = self.left.get_points() @ self.right.get_points().T
        return self._convert_products(products, rows[:, None], columns)

    def to_stored(self) -> StoredCost:
        return StoredCost(self.compute_matrix(), self.a, self.b, self.relative_error)

    def _convert_products(self, products: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Return costs from inner products, or from differences where the products cancel."""
        norms = self.left.squared_norms[rows] + self.right.squared_norms[columns]
        squared = torch.add(norms, products, alpha=-2, out=products)
        cancelled = (squared < norms.div_(MAX_CANCELLATION)).nonzero(as_tuple=True)
        if cancelled[0].numel():
            all_rows, all_columns = torch.broadcast_tensors(rows, columns)
            squared[cancelled] = self._subtract_points(all_rows[cancelled], all_columns[cancelled])
        return self._add_table(squared, rows, columns)

    def _subtract_points(self, rows: Tensor, columns: Tensor) -> Tensor:
        x, y = self.left.features, self.right.features
        return compute_squared_distances(x, y, rows, columns, self.context)

    def _add_table(self, squared: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        costs = squared if self.p == 2 else squared.sqrt_()
        return costs if self.table is None else costs.add_(self._look_up(self.table, rows, columns))

    def _look_up(self, table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        return table[self.left.class_index[rows], self.right.class_index[columns]]
