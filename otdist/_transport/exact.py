"""The exact solver: one loop over methods, each of which yields proven bounds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from otdist._backends.dispatch import requires_backend
from otdist._data.validation import check_between
from otdist._numerics import error_bounds
from otdist._runtime import progress
from otdist._transport.costs.base import Cost, Scalars
from otdist._transport.costs.stored import StoredCost
from otdist._transport.costs.streamed import StreamedCost
from otdist._transport.duplicates import MergedProblem
from otdist._transport.rounding import Flow, certify_flow, couple_in_order
from otdist._transport.solver import TABLE_RTOL_FRACTION, Bounds, Solution, Solver
from otdist._transport.sparse import search as edge_search
from otdist._transport.stored_simplex import MAX_STORED_PAIRS, iterate_simplex
from otdist._transport.warm_start import estimate_potentials

# Bounds that differ only by the label table's error count as closed below this fraction of the
# mean cost, if the plan moves no point at all.
_ZERO_FRACTION = 1e-12
# No dense pass can reduce a gap that is within this factor of the label table's error.
_TABLE_ERROR_RATIO = 1.01


@dataclass(frozen=True)
class Certified(Solver):
    """The unregularized cost, with ``lower ≤ true cost ≤ upper`` whatever the rounding.

    The value is ``upper``, the cost of the feasible plan that is returned.

    Args:
        rtol: Stop once ``upper - lower ≤ rtol * upper``.
    """

    rtol: float = 1e-3
    bounds_table_error = True

    def __post_init__(self) -> None:
        check_between(self.rtol, "rtol", 0, 1)

    @property
    def table_rtol(self) -> float:
        return TABLE_RTOL_FRACTION * self.rtol

    def solve(self, cost: StreamedCost, self_costs: Sequence[StreamedCost] = ()) -> Solution:
        bounds, is_closed = self.compute_bounds(cost)
        lower, upper = bounds.lower, bounds.upper
        return Solution(upper, lower, upper, bool(is_closed), [bounds.plan], bounds.potentials)

    def compute_bounds(
        self, cost: StoredCost | StreamedCost, *, may_use_host: bool = True
    ) -> tuple[Bounds, Scalars]:
        """Return the first bounds that are closed, or else the last, and whether they are closed.

        Args:
            may_use_host: Whether a small problem may be copied to the host for the simplex.
        """
        for bounds in self._iterate_bounds(cost, may_use_host):
            if np.all(is_closed := self._is_closed(cost, bounds)):
                break
        cost.release()
        return bounds, is_closed

    def _iterate_bounds(
        self, cost: StoredCost | StreamedCost, may_use_host: bool
    ) -> Iterator[Bounds]:
        """Yield bounds from the fast path that applies, if any, and then from the edge search."""
        if isinstance(cost, StoredCost):
            yield from iterate_simplex(cost)
            return
        is_small = math.prod(cost.shape) <= MAX_STORED_PAIRS
        if _is_on_line(cost):
            yield _solve_on_line(cost)
        elif requires_backend(cost.context):
            pass
        elif (merged := MergedProblem.find(cost)) is not None:
            may_use_host = is_small or cost.a.device.type in edge_search.SIMPLEX_DEVICES
            yield merged.expand(self.compute_bounds(merged.cost, may_use_host=may_use_host)[0])
        elif is_small and may_use_host:
            for bounds in iterate_simplex(cost.to_stored()):
                upper = bounds.upper + float(cost.bound_table_error(bounds.plan.to_sparse()))
                yield replace(bounds, upper=upper, value=upper)
        yield from self._search_edges(cost)

    def _search_edges(self, cost: StreamedCost) -> Iterator[Bounds]:
        progress.report("Transport")
        start, overlaps = estimate_potentials(cost, torch.Generator().manual_seed(0))
        search = edge_search.EdgeSearch(
            cost, start, 0.0, lambda value: self.rtol * value, overlaps=overlaps
        )
        for step in [search.screen, search.solve] * edge_search.MAX_PASSES:
            step()
            if search.plan is not None:
                lower, upper = search.lower, search.upper
                yield Bounds(lower, upper, upper, search.plan, search.feasible_potentials)
                if upper - lower < _TABLE_ERROR_RATIO * float(cost.bound_table_error(search.plan)):
                    return
                progress.report(f"Transport, bounds {1 - lower / upper:.2%} apart")

    def _is_closed(self, cost: Cost, bounds: Bounds) -> Scalars:
        is_closed = (bounds.duality_gap <= self.rtol * bounds.upper) & (bounds.upper < math.inf)
        if not isinstance(cost, StreamedCost) or cost.table_error is None or is_closed:
            return is_closed
        if bounds.upper > _ZERO_FRACTION * cost.mean:
            return False
        pairs = bounds.plan.to_sparse().pairs
        return not cost.compute_pair_costs(pairs.rows, pairs.columns).any()


def _is_on_line(cost: StreamedCost) -> bool:
    return cost.dim == 1 and (cost.table is None or not cost.table.any())


def _solve_on_line(cost: StreamedCost) -> Bounds:
    """On a line, the monotone plan is optimal, and so are the potentials that make it tight."""
    x, y = (measure.features[:, 0].double() for measure in (cost.left, cost.right))
    rows, columns, mass = couple_in_order(cost.a, cost.b, x, y)
    costs = cost.compute_pair_costs(rows, columns)
    plan, upper = certify_flow(cost, Flow(rows, columns, mass, costs))
    error = error_bounds.bound_monotone_error(float(costs.sum()))
    relative_error = error_bounds.compute_upper_bound(1.0, len(mass), cost.relative_error) - 1
    lower = error_bounds.compute_lower_bound(float(mass @ costs), error, relative_error)
    # Each step advances either the row or the column, whose potential takes the change in cost.
    row_changes = costs.diff() * (rows.diff() != 0)
    step_f = torch.nn.functional.pad(row_changes.cumsum(0), (1, 0))
    f = torch.empty_like(cost.a).scatter_(0, rows, step_f)
    g = torch.empty_like(cost.b).scatter_(0, columns, costs - step_f)
    return Bounds(lower, upper + error, upper + error, plan, (f, g))
