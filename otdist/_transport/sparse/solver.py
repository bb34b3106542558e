"""Transport on the kept edges, in epochs that each choose the active edges again.

The kept edges are chosen for nearby potentials and need not admit a coupling. So each epoch moves
the potentials only within a trust region, whose radius follows the progress of the dual value.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from otdist._numerics.precision import TINY
from otdist._numerics.sparse import sum_by_group
from otdist._transport import simplex
from otdist._transport.costs.streamed import StreamedCost
from otdist._transport.rounding import Flow, round_flow
from otdist._transport.solver import Tolerance
from otdist._transport.sparse.annealing import anneal_edges
from otdist._transport.sparse.edges import Edges
from otdist._transport.sparse.newton import run_newton
from otdist._transport.sparse.pdhg import Pdhg
from otdist._transport.sparse.subproblem import build_subproblem, tighten_potentials

# The radius is in units of a node's scale.
_INITIAL_RADIUS = 4.0
_MIN_RADIUS = 0.01
_RADIUS_GROWTH = 1.7
_RADIUS_SHRINKAGE = 0.3
# Only a dense pass can confirm a large move, so this bounds the growth between two passes.
_RADIUS_GROWTH_PER_PASS = 4.0
# PDHG is not monotone. A relative decrease of the dual value up to this does not shrink the radius.
_TOLERATED_DECREASE = 1e-3
# Rounding is not worth evaluating before this many PDHG iterations.
_MIN_EVALUATED_ITERATIONS = 384
_MAX_SIMPLEX_EPOCHS = 4
# The fractions of the way to a solution of the simplex at which the dual value is tried.
_SIMPLEX_STEP_FRACTIONS = 1.0, 0.3
# Less unmatched mass than this is rounding error of the simplex.
_NEGLIGIBLE_MASS = 1e-13
# Newton's method divides epsilon by this each time the marginal violation is below the threshold.
_EPSILON_DIVISOR = 4
_ANNEALING_VIOLATION = 3e-3
_MAX_STEPS_PER_EPSILON = 10
# Edges beyond this many times epsilon stay negligible while the potentials move at one epsilon.
_NEWTON_WINDOW = 30
# After this many PDHG iterations, every edge that the trust region lets become tight is active.
_MAX_NARROW_ITERATIONS = 20_000
# Sinkhorn and Newton start at an epsilon of these fractions of the candidates' reduced costs.
_SINKHORN_START_FRACTION, _NEWTON_START_FRACTION = 1 / 8, 1 / 16
# Their flows below these fractions of an edge's capacity are set to zero.
_MIN_SINKHORN_FLOW, _MIN_NEWTON_FLOW = 1e-3, 1e-9
# Newton's method may use these fractions of the tolerance for smoothing and for unmatched mass.
_SMOOTHING_FRACTION, _VIOLATION_FRACTION = 0.2, 0.1
# With epsilon below this fraction of the value, too few edges are tied for a quadratic model.
_MIN_NEWTON_EPSILON_FRACTION = 1e-4
# From a vertex, Newton's method converges quadratically, so it runs to rounding error.
_FINAL_VIOLATION, _MAX_FINAL_STEPS = 1e-11, 60
# Edges are missing if an epoch leaves this fraction of the unmatched mass, or this much mass.
_SLOW_UNMATCHED_RATIO, _MAX_UNMATCHED_MASS = 0.7, 5e-3
# The simplex resolves costs to `EPS * node_count` of the largest. Up to this many times the gap per
# node, that is a negligible part of the gap, and so is the mass on any edge that costs more.
_MAX_COST_RATIO = 1e10


class Iterate(NamedTuple):
    """A feasible flow, its objective, and the dual value on the kept edges."""

    flow: Flow
    objective: float
    dual_value: float


#: Returns True if an iterate needs no further work on the kept edges.
StoppingRule = Callable[[Iterate], bool]


class SparseSolver:
    """Improves a flow and potentials. Call :meth:`restart` after each change to ``edges``.

    Attributes:
        edges: The kept edges.
        dual: The potentials of the rows followed by those of the columns.
    """

    _scales: Tensor
    _reduced_costs: Tensor
    _max_radius: Tensor

    def __init__(self, cost: StreamedCost, f: Tensor, g: Tensor, epsilon: float) -> None:
        self.edges, self.dual = Edges.create_empty(cost), torch.cat([f, g])
        self.pdhg = Pdhg(epsilon, f.device)
        self._cost, self._epsilon, self._mass = cost, epsilon, torch.cat([cost.a, cost.b])
        self._radius = f.new_full((), _INITIAL_RADIUS)
        self._previous_dual: Tensor | None = None
        self._newton_epsilon = math.inf
        self._sinkhorn_epsilon: float | None = None

    def restart(self, scales: Tensor) -> None:
        """Go on from the current potentials, unless the new edges show the previous to be better.

        Args:
            scales: The typical reduced cost of the edges at each node.
        """
        self._scales = scales
        dual, reduced_costs = self._tighten_potentials(self.dual)
        if self._previous_dual is None:
            # The two sides of new potentials need not agree, so `g` alone may do better.
            g = self.dual[self._cost.shape[0] :]
            other, shrinkage = torch.cat([self.edges.compute_row_minima(g), g]), 1.0
        else:
            other, shrinkage = self._previous_dual, _RADIUS_SHRINKAGE
        other, other_costs = self._tighten_potentials(other)
        is_worse = self._is_worse(dual, other)
        dual, reduced_costs = (
            other.where(is_worse, dual),
            other_costs.where(is_worse, reduced_costs),
        )
        self._radius = self._radius * torch.where(is_worse, shrinkage, 1)
        self.dual = self._previous_dual = dual
        self._reduced_costs = reduced_costs
        self._max_radius = self._radius * _RADIUS_GROWTH_PER_PASS

    def restart_from_flow(self, scales: Tensor, flow: Flow) -> None:
        """Go on from a feasible ``flow``, with a radius that lets its edges become tight.

        This is for potentials that must move by many times their scale, as when a little mass has
        to cross between distant clusters. The edges of ``flow`` stop them from drifting further.
        """
        keys = flow.rows * self._cost.shape[1] + flow.columns
        edges = self.edges.add_keys(keys)
        mass = sum_by_group(torch.searchsorted(edges.pairs.keys, keys), flow.mass, len(edges.costs))
        self.edges, self._previous_dual = replace(edges, flow=mass), None
        self.restart(scales)
        gaps = mass * self._reduced_costs
        distance = gaps @ self._reduced_costs / gaps.sum().clamp_min(TINY)
        self._radius = (distance / scales.median()).clamp_min(_INITIAL_RADIUS)
        self._max_radius = self._radius * _RADIUS_GROWTH_PER_PASS
        self.pdhg.has_feasible_edges = True

    def reset_potentials(self) -> None:
        self.dual, self._previous_dual = torch.zeros_like(self.dual), None

    def center_potentials(self) -> Tensor:
        """Shift the column potentials to a mean of zero, and return them."""
        f, g = self.dual.split(self._cost.shape)
        mean = self._cost.b @ g
        self.dual = torch.cat([f + mean, g - mean])
        return g - mean

    def run_sinkhorn(self, g: Tensor, violation: float, tolerance: Tolerance) -> Iterate:
        """Anneal from ``g``, whose dual value the last pass found overstated by ``violation``."""
        is_first = self._sinkhorn_epsilon is None
        if self._sinkhorn_epsilon is None:
            reduced_costs, _ = self.edges.compute_reduced_costs(g)
            start = (
                float(self._cost.a @ self.edges.pairs.amin(-reduced_costs, 1))
                * -_SINKHORN_START_FRACTION
            )
        else:
            start = max(violation / 2, self._sinkhorn_epsilon)
        self.edges, g, self._sinkhorn_epsilon = anneal_edges(
            self.edges, g, start, self._epsilon, tolerance, is_first
        )
        reduced_costs = self.edges.costs - g.index_select(0, self.edges.pairs.columns)
        if self._epsilon:
            reduced_costs -= (self._epsilon * self._cost.b.log())[self.edges.pairs.columns]
            f = self.edges.pairs.softmin(reduced_costs, self._epsilon, 1)
        else:
            f = self.edges.pairs.amin(reduced_costs, 1)
        self.dual = torch.cat([f, g])
        iterate = self._round_and_evaluate(self._epsilon)
        # The other methods take every edge with flow to be active.
        flow = self.edges.flow * (
            self.edges.flow > _MIN_SINKHORN_FLOW * self.edges.compute_capacities()
        )
        self.edges, self._previous_dual = replace(self.edges, flow=flow), None
        return iterate

    def run_pdhg(self, iteration_count: int, is_solved: StoppingRule) -> Iterate:
        """Run epochs on the device until ``is_solved``, or for ``iteration_count`` iterations."""
        stop = self.pdhg.iteration_count + iteration_count
        while True:
            required = None
            if self.pdhg.has_feasible_edges or self.pdhg.iteration_count > _MAX_NARROW_ITERATIONS:
                limits = (self._radius * self._scales).split(self._cost.shape)
                required = self._reduced_costs <= self.edges.pairs.add_outer(*limits)
            subproblem = build_subproblem(
                self.edges, self._reduced_costs, self._scales, self._radius, self._epsilon, required
            )
            flow, shift = self.pdhg.run_epoch(subproblem)
            self.edges = replace(self.edges, flow=subproblem.expand_flow(flow))
            previous = self.dual
            self.dual, self._reduced_costs = self._tighten_potentials(previous + shift)
            is_worse = self._is_worse(self.dual, previous)
            self._scale_radius(torch.where(is_worse, _RADIUS_SHRINKAGE, _RADIUS_GROWTH))
            if self.pdhg.iteration_count >= min(stop, _MIN_EVALUATED_ITERATIONS):
                iterate = self._round_and_evaluate(self._epsilon)
                if is_solved(iterate) or self.pdhg.iteration_count >= stop:
                    return iterate

    def run_annealed_newton(self, tolerance: Tolerance) -> tuple[Iterate, bool]:
        """Run Newton's method at decreasing epsilon, for a cost with a dense Hessian.

        Returns:
            The iterate, and whether the kept edges sufficed to balance the mass.
        """
        cost, edges = self._cost, self.edges
        epsilon = min(
            self._newton_epsilon, float(self._mass @ self._scales) * _NEWTON_START_FRACTION
        )
        while True:
            epsilon = self._newton_epsilon = max(epsilon, self._epsilon)
            indices = (self._reduced_costs <= _NEWTON_WINDOW * epsilon).nonzero()[:, 0]
            active, dual, violation = run_newton(
                edges.select(indices),
                *(self.dual, epsilon, _ANNEALING_VIOLATION, _MAX_STEPS_PER_EPSILON),
            )
            reduced_costs, _ = active.compute_reduced_costs(dual[cost.shape[0] :])
            gap, value = (torch.stack([reduced_costs, active.costs]) @ active.flow).tolist()
            is_balanced = violation <= _ANNEALING_VIOLATION
            min_epsilon = max(self._epsilon, _MIN_NEWTON_EPSILON_FRACTION * value)
            is_last = gap <= _SMOOTHING_FRACTION * tolerance(value) or epsilon <= min_epsilon
            if is_last and is_balanced:
                max_violation = _VIOLATION_FRACTION * tolerance(value) / cost.mean
                active, dual, _ = run_newton(
                    active, dual, epsilon, max_violation, _MAX_STEPS_PER_EPSILON
                )
            self.dual, self._reduced_costs = self._tighten_potentials(dual)
            if is_last or not is_balanced:
                break
            epsilon /= _EPSILON_DIVISOR
        flow = active.flow * (active.flow > _MIN_NEWTON_FLOW * active.compute_capacities())
        self.edges = replace(edges, flow=torch.zeros_like(edges.flow).index_copy_(0, indices, flow))
        return self._round_and_evaluate(self._epsilon), is_balanced

    def run_simplex(self, is_solved: StoppingRule) -> Iterate:
        """Solve active edges exactly on the host, adding those that each solution violates."""
        self.dual, reduced_costs = tighten_potentials(self.edges, self.dual, self._scales, 0.0)
        required, unmatched = torch.zeros_like(reduced_costs, dtype=torch.bool), 1.0
        iterate: Iterate | None = None
        for _ in range(_MAX_SIMPLEX_EPOCHS):
            subproblem = build_subproblem(
                self.edges, reduced_costs, self._scales, self._radius, 0.0, required
            )
            flow, shift = simplex.solve_subproblem(subproblem)
            self.edges = replace(self.edges, flow=subproblem.expand_flow(flow))
            required[subproblem.indices] = True
            required |= reduced_costs < self.edges.pairs.add_outer(*shift.split(self._cost.shape))
            # A vertex can violate inactive edges by far more than the potentials it started from.
            for fraction in _SIMPLEX_STEP_FRACTIONS:
                dual = self.dual.add(shift, alpha=fraction)
                dual, new_costs = tighten_potentials(self.edges, dual, self._scales, 0.0)
                if is_better := bool(self._mass @ (dual - self.dual) >= 0):
                    self.dual, reduced_costs = dual, new_costs
                    break
            latest = self._round_and_evaluate(0.0)
            if iterate is None or latest.objective < iterate.objective:
                iterate = latest
            iterate = iterate._replace(dual_value=latest.dual_value)
            previous_unmatched, unmatched = unmatched, 1 - float(self.edges.flow.sum())
            is_matched, is_accepted = unmatched <= _NEGLIGIBLE_MASS, is_better and fraction == 1
            if is_accepted != is_matched:
                self._scale_radius(_RADIUS_GROWTH**2 if is_accepted else _RADIUS_SHRINKAGE**2)
            max_unmatched = min(_SLOW_UNMATCHED_RATIO * previous_unmatched, _MAX_UNMATCHED_MASS)
            lacks_edges = is_accepted and unmatched > max_unmatched
            if is_solved(iterate) or (lacks_edges and not is_matched):
                break
        assert iterate is not None
        return self._regularize(iterate)

    def run_simplex_on_all_edges(self, flow: Flow, gap: float) -> Iterate:
        """Solve the kept edges and those of a feasible ``flow`` exactly, with no trust region.

        This is plain column generation: it is slower, but certain to end.
        """
        self.edges = edges = self.edges.add_keys(flow.rows * self._cost.shape[1] + flow.columns)
        self.dual, reduced_costs = tighten_potentials(edges, self.dual, self._scales, 0.0)
        limit = self._mass.new_full((), gap * _MAX_COST_RATIO / len(self._mass))
        required = torch.ones_like(reduced_costs, dtype=torch.bool)
        ones = torch.ones_like(self._mass)
        subproblem = build_subproblem(edges, reduced_costs, ones, limit, 0.0, required)
        active_flow, shift = simplex.solve_subproblem(subproblem)
        self.edges = replace(edges, flow=subproblem.expand_flow(active_flow))
        self.dual, _ = tighten_potentials(edges, self.dual + shift, self._scales, 0.0)
        self._previous_dual = None
        return self._regularize(self._round_and_evaluate(0.0))

    def _regularize(self, iterate: Iterate) -> Iterate:
        """Go from the unregularized optimum to the entropic one."""
        if not self._epsilon:
            return iterate
        self.edges, self.dual, _ = run_newton(
            self.edges, self.dual, self._epsilon, _FINAL_VIOLATION, _MAX_FINAL_STEPS
        )
        return self._round_and_evaluate(self._epsilon)

    def _tighten_potentials(self, dual: Tensor) -> tuple[Tensor, Tensor]:
        return tighten_potentials(self.edges, dual, self._scales, self._epsilon)

    def _is_worse(self, dual: Tensor, previous: Tensor) -> Tensor:
        value = self._mass @ previous
        return self._mass @ dual < value - _TOLERATED_DECREASE * value.abs()

    def _scale_radius(self, factor: Tensor | float) -> None:
        self._radius = (self._radius * factor).minimum(self._max_radius).clamp_min(_MIN_RADIUS)

    def _round_and_evaluate(self, epsilon: float) -> Iterate:
        cost, edges = self._cost, self.edges
        flow = round_flow(cost, edges.select(edges.flow.nonzero()[:, 0]).as_flow())
        values = torch.stack([flow.compute_objective(cost, epsilon), self._mass @ self.dual])
        return Iterate(flow, *values.tolist())
