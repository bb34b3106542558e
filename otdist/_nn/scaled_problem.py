"""The costs and gradients of a transport loss, with points scaled so that epsilon is 1.

The scaling lets each problem of a batch have its own epsilon.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from otdist._data.measure import Measure
from otdist._numerics.error_bounds import estimate_loss_error
from otdist._numerics.matmul import compute_inner_products
from otdist._runtime.context import ExecutionContext
from otdist._transport.costs.base import Scalars, to_scalars
from otdist._transport.costs.stored import StoredCost
from otdist._transport.costs.streamed import StreamedCost
from otdist._transport.solver import TERMS, Solution

# The gap of a debiased value counts four one-sided allowances, which share the loss's error.
_TERM_ERROR_FRACTION = 0.25
# Below this fraction of a squared norm, a float64 squared distance is rounding error.
_ZERO_DISTANCE_FRACTION = 1e-13


def scale_measure(measure: Measure, origin: Tensor, factor: Tensor, dtype: torch.dtype) -> Measure:
    """Return ``(measure - origin) * factor``, with its squared norms and their mean cached."""
    points = (measure.features.detach().to(dtype) - origin.to(dtype)).mul_(factor.to(dtype))
    mass = measure.mass.to(dtype).expand(points.shape[:-1])
    scaled = replace(measure, features=points, mass=mass)
    norms = scaled.cache["squared_norms"] = torch.linalg.vector_norm(points, dim=-1).square_()
    scaled.cache["spread"] = to_scalars((mass * norms).sum(-1, keepdim=True))
    return scaled


@dataclass(frozen=True)
class ScaledProblem:
    """Two measures from :func:`scale_measure`, and the label table of each of ``TERMS``."""

    measures: list[Measure]
    tables: list[Tensor | None]
    p: int

    @property
    def spread(self) -> Scalars:
        """The sum of the two mean squared norms, which is near the mean squared distance."""
        return self.measures[0].cache["spread"] + self.measures[1].cache["spread"]

    @property
    def rounding_error(self) -> Scalars:
        return estimate_loss_error(self.spread, self.measures[0].dim, self.measures[0].mass.dtype)

    def select(self, index: int) -> "ScaledProblem":
        """Return one problem of the batch."""
        measures = list(self.measures)
        for position, measure in enumerate(self.measures):
            if measure.features.ndim > 2:
                features, mass = measure.features[index], measure.mass[index]
                measures[position] = replace(measure, features=features, mass=mass)
                measures[position].cache["spread"] = measure.cache["spread"][index]
        return replace(self, measures=measures)

    def build_stored_cost(self, term_index: int) -> StoredCost:
        left, right = (self.measures[index] for index in TERMS[term_index])
        row_norms, column_norms = left.cache["squared_norms"], right.cache["squared_norms"]
        products = compute_inner_products(left.features, right.features)
        matrix = torch.add(column_norms.unsqueeze(-2), products, alpha=-2, out=products)
        matrix, distances = matrix.add_(row_norms.unsqueeze(-1)), None
        if self.p == 1:
            is_positive = matrix > _ZERO_DISTANCE_FRACTION * column_norms.unsqueeze(-2)
            matrix = distances = matrix.where(is_positive, 0).sqrt_()
        if (table := self.tables[term_index]) is not None:
            matrix = table[:, right.class_index].index_select(0, left.class_index).add_(matrix)
        b, error = right.mass.expand(*matrix.shape[:-2], -1), self.rounding_error
        return StoredCost(matrix, left.mass, b, 0.0, _TERM_ERROR_FRACTION * error, distances)

    def build_streamed_cost(self, term_index: int, context: ExecutionContext) -> StreamedCost:
        """Return the same for a float64 problem with no batch dimension."""
        left, right = (
            replace(
                measure, origin=torch.zeros_like(measure.origin), stored_points=measure.features
            )
            for measure in (self.measures[index] for index in TERMS[term_index])
        )
        return StreamedCost(left, right, self.p, context, self.tables[term_index])

    def compute_gradients(self, solution: Solution, needs_grad: list[bool]) -> list[Tensor | None]:
        """Return the gradients in the two scaled measures and the three tables."""
        gradients: list[Tensor | None] = [None] * len(needs_grad)
        plans, measures = solution.plans, self.measures
        for index in (0, 1):
            if needs_grad[index]:
                x, y = measures[index].features, measures[1 - index].features
                gradient = plans[0].compute_gradient(x, y, self.p, transpose=index == 1)
                if len(plans) > 1:  # Half of a symmetric term, for both its arguments.
                    gradient -= plans[1 + index].compute_gradient(x, x, self.p)
                gradients[index] = gradient
        for index, (i, j) in enumerate(TERMS):
            if needs_grad[2 + index] and (table := self.tables[index]) is not None:
                classes = measures[i].class_index, measures[j].class_index
                flows = plans[index].sum_by_class(*classes, table)
                gradients[2 + index] = flows / -2 if i == j else flows
        return gradients
