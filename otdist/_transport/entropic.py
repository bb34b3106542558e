"""The entropic solver: debiasing, and the choice of a method for each term."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from otdist._data.validation import check_between
from otdist._runtime import progress
from otdist._transport.coarse_newton import CoarseNewtonLoop
from otdist._transport.costs.base import Scalars
from otdist._transport.costs.streamed import StreamedCost
from otdist._transport.solver import TABLE_RTOL_FRACTION, Bounds, Solution, Solver, Tolerance
from otdist._transport.sparse.search import MAX_PASSES, EdgeSearch
from otdist._transport.stored_simplex import EPSILON_DIVISOR, STEPS_PER_EPSILON
from otdist._transport.warm_start import (
    CoarseSolution,
    estimate_potentials,
    improve_potentials,
)

#: For its tolerance, a debiased value counts as at least this fraction of the cross term.
MIN_VALUE_FRACTION = 1e-3
# The tolerance for a value of zero, relative to epsilon. It is above the rounding of the entropy.
_ABSOLUTE_TOLERANCE = 1e-12
# A debiased value is rarely below both epsilon and this fraction of the mean cost.
_ASSUMED_VALUE_FRACTION = 0.05
# The cross term gets at least this fraction of the tolerance, and the self terms what it leaves.
_MIN_CROSS_FRACTION = 0.7
# Self terms that exceed their part are solved again, to this fraction of it, at most this often.
_RESOLVE_FRACTION, _MAX_RESOLVE_COUNT = 0.8, 2

# A precision is skipped or left if its rounding takes about this fraction of the tolerance.
_MAX_ERROR_FRACTION = 0.3
# Above this fraction of the mean cost, Sinkhorn converges in a few steps from zero potentials.
_LARGE_EPSILON_FRACTION = 1 / 30
# Below this fraction of the subsample's epsilon, the plan may be sparse.
_SMALL_EPSILON_FRACTION = 1 / 8
# The search ends if two passes leave this fraction of the gap, and violations explain under the
# second fraction of it: what is missing is then the mass beyond the candidates.
_SLOW_GAP_RATIO, _MIN_VIOLATION_FRACTION = 0.7, 0.1

#: Solves one term of a divergence. It may be called again with a smaller tolerance.
TermSolver = Callable[[Tolerance], Bounds]


@dataclass(frozen=True)
class Sinkhorn(Solver):
    """``min <P, C> + epsilon * KL(P, a⊗b)``, which is smooth and so suits losses.

    Args:
        epsilon: In the units of the cost.
        debias: Return ``OT(a, b) - OT(a, a) / 2 - OT(b, b) / 2`` (Feydy et al., 2019).
        rtol: Stop once ``upper - lower ≤ rtol * |value|``. A debiased value can be 0, so there
            ``|value|`` counts as at least a thousandth of ``OT(a, b)``.
    """

    epsilon: float
    debias: bool = True
    rtol: float = 1e-3

    def __post_init__(self) -> None:
        check_between(self.epsilon, "epsilon", 0, torch.inf)
        check_between(self.rtol, "rtol", 0, 1)

    @property
    def needs_self_costs(self) -> bool:
        return self.debias

    @property
    def table_rtol(self) -> float:
        return TABLE_RTOL_FRACTION * self.rtol

    def solve(self, cost: StreamedCost, self_costs: Sequence[StreamedCost]) -> Solution:
        cross_term = self.create_term_solver(cost, is_symmetric=False)
        self_terms = [self.create_term_solver(each, is_symmetric=True) for each in self_costs]
        assumed_value = min(_ASSUMED_VALUE_FRACTION * cost.mean, float(self.epsilon))
        return self.solve_terms(cross_term, self_terms, assumed_value)

    def create_term_solver(self, cost: StreamedCost, *, is_symmetric: bool) -> TermSolver:
        epsilon = float(self.epsilon)
        if cost.a.is_cpu:  # There, iterations at a precision that cannot converge save no time.
            cost.limit_entropic_error(epsilon, _MAX_ERROR_FRACTION * self.rtol * cost.mean)
        if is_symmetric:
            return CoarseNewtonLoop(
                cost, epsilon, torch.zeros_like(cost.b), is_symmetric=True
            ).solve
        return partial(_solve_cross_term, cost, epsilon)

    def solve_terms(
        self, cross_term: TermSolver, self_terms: Sequence[TermSolver], assumed_value: Scalars
    ) -> Solution:
        """Divide the tolerance among the terms, and combine their bounds.

        The self terms are solved first, to the tolerance of ``assumed_value``.
        """
        absolute_tolerance = _ABSOLUTE_TOLERANCE * float(self.epsilon)

        def solve_self_terms(gap: Scalars) -> list[Bounds]:
            return [solve(lambda _: gap) for solve in self_terms]

        def average(name: str) -> Scalars:
            return sum(getattr(bounds, name) for bounds in self_bounds) / 2

        def get_tolerance(cross_value: Scalars) -> Scalars:
            magnitude = abs(cross_value - average("value"))
            magnitude = np.maximum(magnitude, MIN_VALUE_FRACTION * abs(cross_value))
            return self.rtol * magnitude + absolute_tolerance

        def get_cross_tolerance(cross_value: Scalars) -> Scalars:
            tolerance = get_tolerance(cross_value)
            return np.maximum(tolerance - average("duality_gap"), _MIN_CROSS_FRACTION * tolerance)

        self_bounds = solve_self_terms(self.rtol * assumed_value + absolute_tolerance)
        cross = cross_term(get_cross_tolerance)
        for _ in range(_MAX_RESOLVE_COUNT):
            tolerance = get_tolerance(cross.value)
            remainder = np.maximum(
                tolerance - cross.duality_gap, (1 - _MIN_CROSS_FRACTION) * tolerance
            )
            if np.all(average("duality_gap") <= remainder):
                break
            self_bounds = solve_self_terms(_RESOLVE_FRACTION * remainder)
        lower, upper = cross.lower - average("upper"), cross.upper - average("lower")
        converged = bool(np.all(upper - lower <= get_tolerance(cross.value)))
        f, g = cross.potentials
        if self_bounds:
            f, g = f - self_bounds[0].potentials[0], g - self_bounds[1].potentials[0]
        plans = [bounds.plan for bounds in (cross, *self_bounds)]
        return Solution(cross.value - average("value"), lower, upper, converged, plans, (f, g))


def _solve_cross_term(cost: StreamedCost, epsilon: float, tolerance: Tolerance) -> Bounds:
    """Run the Sinkhorn loop from a start that suits ``epsilon``, or solve on sparse edges."""
    progress.report("Sinkhorn")
    if epsilon > _LARGE_EPSILON_FRACTION * cost.mean:
        return CoarseNewtonLoop(cost, epsilon, torch.zeros_like(cost.b)).solve(tolerance)
    generator = torch.Generator().manual_seed(0)
    sample = CoarseSolution.from_subsample(cost, generator)
    if epsilon > _SMALL_EPSILON_FRACTION * sample.epsilon:
        loop = CoarseNewtonLoop(cost, sample.epsilon, sample.extend()[1])
        while loop.epsilon > EPSILON_DIVISOR * epsilon:
            loop.iterate(STEPS_PER_EPSILON)
            loop.discard_kernel()
            loop.epsilon /= EPSILON_DIVISOR
        loop.epsilon = epsilon
        return loop.solve(tolerance)
    start, _ = estimate_potentials(cost, generator, sample)
    search = EdgeSearch(cost, start, epsilon, tolerance)
    search.screen()
    if epsilon * search.excluded_mass > tolerance(max(search.lower, epsilon)):
        # The plan needs more edges than screening keeps. The unregularized potentials still
        # balance the mass between clusters, which takes Sinkhorn longest.
        return CoarseNewtonLoop(cost, epsilon, improve_potentials(cost, start)[1]).solve(tolerance)
    bounds = _solve_on_edges(search, epsilon, tolerance)
    if bounds.duality_gap > tolerance(bounds.value):
        return bounds.intersect(CoarseNewtonLoop(cost, epsilon, search.g).solve(tolerance))
    cost.release()
    return bounds


def _solve_on_edges(search: EdgeSearch, epsilon: float, tolerance: Tolerance) -> Bounds:
    """Continue ``search``, with the entropic dual value over all pairs as the lower bound."""
    cost, gaps = search.cost, []
    search.solve()
    while True:
        search.screen()
        search.solve()
        cost.require_precision(torch.float32)
        f = cost.compute_soft_transform(search.g, epsilon)
        value = float(cost.a @ f + cost.b @ search.g)
        error = cost.estimate_entropic_error(epsilon, value)
        lower = max(value - error, search.lower)  # The entropy only adds to the cost.
        assert search.plan is not None
        estimate = min(max(value, lower), search.upper)
        bounds = Bounds(lower, search.upper, estimate, search.plan, (f, search.g))
        if bounds.duality_gap <= tolerance(estimate) or search.pass_count >= MAX_PASSES:
            return bounds
        if error > _MAX_ERROR_FRACTION * tolerance(value) and cost.increase_precision():
            continue
        gaps.append(bounds.duality_gap)
        is_slow = len(gaps) > 2 and gaps[-1] > _SLOW_GAP_RATIO * gaps[-3]
        if is_slow and search.violation < _MIN_VIOLATION_FRACTION * gaps[-1]:
            return bounds
