"""Merging duplicate points, which would otherwise all select the same few edges."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from otdist._data.measure import Measure
from otdist._numerics.error_bounds import bound_merging_error
from otdist._numerics.sparse import sum_by_group
from otdist._runtime.context import ExecutionContext
from otdist._transport.costs.streamed import StreamedCost
from otdist._transport.rounding import Flow, certify_flow, couple_in_order, round_flow
from otdist._transport.solver import Bounds

# With fewer pairs, looking for duplicates takes longer than it can save.
_MIN_PAIRS = 40_000
# Merging must leave at most this fraction of the pairs, and at most this many, because the merged
# problem is not sharded.
_MAX_REMAINING_FRACTION = 1 / 3
MAX_MERGED_PAIRS = 1_000_000_000


@dataclass(frozen=True)
class MergedProblem:
    """``cost`` is ``original_cost`` with each distinct point once.

    Attributes:
        merged_indices: For each original row, then column, its index in ``cost``.
    """

    original_cost: StreamedCost
    cost: StreamedCost
    merged_indices: tuple[Tensor, Tensor]

    @classmethod
    def find(cls, cost: StreamedCost) -> "MergedProblem | None":
        """Return the merged problem, or None if it would not be much smaller."""
        pair_count, measures = math.prod(cost.shape), (cost.left, cost.right)
        if pair_count < _MIN_PAIRS:
            return None
        max_pair_count = min(_MAX_REMAINING_FRACTION * pair_count, MAX_MERGED_PAIRS)
        norms = [measure.squared_norms.unique(return_inverse=True) for measure in measures]
        if len(norms[0][0]) * len(norms[1][0]) > max_pair_count:
            return None
        (left, rows), (right, columns) = (
            _merge_duplicates(measure, norm_index, cost.context)
            for measure, (_, norm_index) in zip(measures, norms, strict=True)
        )
        if len(left) * len(right) > max_pair_count:
            return None
        return cls(cost, cost.with_measures(left, right), (rows, columns))

    def expand(self, bounds: Bounds) -> Bounds:
        """Return bounds on the original problem, dividing each edge among the duplicates."""
        cost, merged_plan = self.original_cost, bounds.plan.to_sparse()
        ends, mass = [merged_plan.pairs.rows, merged_plan.pairs.columns], merged_plan.mass
        for axis, marginal in enumerate((cost.a, cost.b)):
            indices = self.merged_indices[axis]
            points, edges, mass = couple_in_order(marginal, mass, indices, ends[axis])
            # Rounding leaves tiny steps that overlap the edges of the next point.
            kept = ((indices[points] == ends[axis][edges]) & (mass > 0)).nonzero()[:, 0]
            ends[axis], ends[1 - axis], mass = points[kept], ends[1 - axis][edges[kept]], mass[kept]
        flow = Flow(ends[0], ends[1], mass, cost.compute_pair_costs(*ends))
        plan, upper = certify_flow(cost, round_flow(cost, flow))
        lower = max(bounds.lower - bound_merging_error(sum(cost.shape), cost.mean), 0.0)
        (f, g), (rows, columns) = bounds.potentials, self.merged_indices
        return Bounds(lower, upper, upper, plan, (f[rows], g[columns]))


def _merge_duplicates(
    measure: Measure, norm_index: Tensor, context: ExecutionContext
) -> tuple[Measure, Tensor]:
    """Merge each row into the first row with its norm and class, if their features are equal."""
    n, rows = len(measure), torch.arange(len(measure), device=context.device)
    groups = (norm_index * len(measure.classes) + measure.class_index).unique(return_inverse=True)[
        1
    ]
    first = torch.full_like(rows, n).scatter_reduce_(0, groups, rows, "amin")[groups]
    for chunk in context.split_chunks(n, 8 * measure.dim):
        is_equal = (measure.features[chunk] == measure.features[first[chunk]]).all(1)
        first[chunk] = first[chunk].where(is_equal, rows[chunk])
    kept, indices = first.unique(return_inverse=True)
    return measure.select(kept, sum_by_group(indices, measure.mass, len(kept))), indices
