"""What a transport distance returns, indexed like the rows of the two datasets."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from otdist._data.measure import Measure
from otdist._data.validation import ClassNames, as_real_tensor
from otdist._numerics.precision import disable_autocast
from otdist._numerics.sparse import ignore_sparse_warnings
from otdist._runtime.context import ExecutionContext
from otdist._runtime.memory import check_free_memory
from otdist._transport.costs.couplings import Coupling
from otdist._transport.solver import Solution


class Plan:
    """An ``(n, m)`` coupling of total mass 1, which is dense only on request.

    It is a constant: no gradient flows through it or its products.
    """

    def __init__(
        self,
        coupling: Coupling,
        shape: tuple[int, int],
        indices: tuple[Tensor | None, Tensor | None],
        context: ExecutionContext,
    ) -> None:
        self.shape = shape
        self._coupling, self._context = coupling, context
        self._indices = indices  # of the rows and columns that have mass, if some have none

    def __repr__(self) -> str:
        return f"Plan({self.shape[0]} x {self.shape[1]})"

    def __matmul__(self, matrix: Any) -> Tensor:
        """Return the product with an ``(m,)`` or ``(m, k)`` operand, in its floating dtype."""
        matrix = as_real_tensor(matrix, "matrix").detach()
        if matrix.ndim not in (1, 2) or len(matrix) != self.shape[1]:
            raise ValueError(
                f"matrix has shape {tuple(matrix.shape)} but the plan has {self.shape[1]} columns"
            )
        (rows, columns), device = self._indices, self._context.device
        operand = matrix.reshape(len(matrix), -1).to(device, torch.float64)
        operand = operand if columns is None else operand[columns]
        with disable_autocast(device):
            product = self._context.retry_on_out_of_memory(
                lambda context: self._coupling.with_context(context).multiply(operand)
            )
        if rows is not None:
            product = product.new_zeros(self.shape[0], product.shape[1]).index_copy_(
                0, rows, product
            )
        dtype = matrix.dtype if matrix.is_floating_point() else torch.float64
        return product.reshape(-1, *matrix.shape[1:]).to(dtype)

    def to_sparse(self) -> Tensor:
        """Return a coalesced float64 COO tensor. An entropic plan drops under 1e-12 of its mass."""
        plan = self._coupling.to_sparse()
        index = [
            local if indices is None else indices[local]
            for local, indices in zip(
                (plan.pairs.rows, plan.pairs.columns), self._indices, strict=True
            )
        ]
        options: Any = {"device": plan.mass.device, "check_invariants": False, "is_coalesced": True}
        with ignore_sparse_warnings():
            return torch.sparse_coo_tensor(
                torch.stack(index), plan.mass.clone(), self.shape, **options
            )

    def to_dense(self) -> Tensor:
        """Return the full float64 matrix."""
        size = 8 * self.shape[0] * self.shape[1]
        check_free_memory(size, "the dense plan", self._context.device, "use to_sparse() or @")
        return self.to_sparse().to_dense()


@dataclass(frozen=True, eq=False)
class Result:
    """A transport distance. ``float(result)`` is its value.

    Attributes:
        value: A float64 0-d tensor, differentiable in the features.
        lower: A lower bound on the exact value, or ``None`` if the solver gives none.
        upper: An upper bound, or ``None``.
        converged: Whether the bounds are within ``rtol``, or ``None`` if there are none.
        backend: The backend that ran the dense passes.
        plan: The coupling of the rows of ``a`` with those of ``b``.
        potentials: The float64 dual variables ``f`` of the rows of ``a`` and ``g`` of those of
            ``b``. A row without mass has minus the largest potential of the other dataset.
        label_table: ``D^p`` for each pair of classes, before ``label_weight``, or ``None``.
        classes_a: The labels of the table's rows, sorted.
        classes_b: The labels of its columns.
        samples: The numbers of rows used from ``a`` and ``b``, if ``samples`` was given.
        seed: The seed that drew them.
    """

    value: Tensor
    lower: float | None
    upper: float | None
    converged: bool | None
    backend: str
    plan: Plan = field(repr=False)
    potentials: tuple[Tensor, Tensor] = field(repr=False)
    label_table: Tensor | None = field(repr=False)
    classes_a: ClassNames | None = field(repr=False)
    classes_b: ClassNames | None = field(repr=False)
    samples: tuple[int, int] | None = None
    seed: int | None = None

    @classmethod
    def from_solution(
        cls,
        solution: Solution,
        value: Tensor,
        backend: str,
        measures: tuple[Measure, Measure],
        shape: tuple[int, int],
        label_table: Tensor | None,
        context: ExecutionContext,
    ) -> "Result":
        """Index ``solution`` by the rows of the datasets, whose counts are ``shape``."""
        indices = measures[0].row_indices, measures[1].row_indices
        potentials = list(solution.potentials)
        for axis, rows in enumerate(indices):
            if rows is not None:  # Costs are non-negative, so this value is feasible.
                filled = solution.potentials[1 - axis].max().neg().repeat(shape[axis])
                potentials[axis] = filled.index_copy_(0, rows, potentials[axis])
        bounds = solution.lower, solution.upper
        lower, upper = (None if bound is None else float(bound) for bound in bounds)
        plan = Plan(solution.plans[0], shape, indices, context.without_ranks())
        classes = (None if label_table is None else measure.classes for measure in measures)
        fields = plan, (potentials[0], potentials[1]), label_table, next(classes), next(classes)
        return cls(value, lower, upper, solution.converged, backend, *fields)

    def __float__(self) -> float:
        return self.value.item()
