"""Transport in a few dense passes: screen for edges, solve on those alone, and repeat."""

import math

import torch
from torch import Tensor

from otdist._numerics.error_bounds import compute_lower_bound
from otdist._transport.costs.couplings import SparseCoupling
from otdist._transport.costs.streamed import StreamedCost
from otdist._transport.rounding import Flow, certify_flow
from otdist._transport.solver import Potentials, Tolerance
from otdist._transport.sparse.newton import has_dense_hessian
from otdist._transport.sparse.screening import CANDIDATE_COUNT, PassSummary, Screener
from otdist._transport.sparse.solver import Iterate, SparseSolver

#: A solve that converges takes under ten passes, or a few dozen at extreme scales.
MAX_PASSES = 100
#: Devices on which the simplex finishes a solve sooner than PDHG. Elsewhere it is only a fallback.
SIMPLEX_DEVICES: tuple[str, ...] = ("cpu",)

# Violations are relative to the spread of the candidates. Above the first, the shorter side is
# screened too. Below the second, the kept edges are good enough to solve accurately.
_TWO_SIDED_VIOLATION = 0.02
_SETTLED_VIOLATION = 0.05
# Above this fraction of points whose candidates are all alike, passes add jitter.
_MAX_TIED_FRACTION = 0.01

# Jitter, rounding error and scales below this fraction of the gap or spread have no effect on it.
_NEGLIGIBLE_FRACTION = 0.1
# Passes move to a higher precision once theirs costs this fraction of the next gap.
_MAX_PRECISION_LOSS_FRACTION = 0.25
# The sparse solve stops at the first fraction of the tolerance, which leaves room for the label
# table's error, or at the second on the kept edges alone, which leaves room for unseen violations.
_CLOSED_FRACTION, _SOLVED_FRACTION = 0.85, 0.5
# A solve has stalled once two passes leave more than this fraction of the gap.
_STALLED_GAP_RATIO = 0.5

# PDHG iterations after the first pass and after each later one, where the simplex follows.
_HOST_ITERATIONS = 256, 128
# On a GPU, PDHG gets this many iterations per pass, or these multiples of its iterations so far
# before and after the edges have settled.
_MIN_DEVICE_ITERATIONS = 384
_ITERATION_GROWTH = 0.5, 2
# On a GPU, PDHG gets at least one iteration per this many multiplications of a point in a dense
# pass. That is about a fifth of the pass's time, and saves passes on large problems.
_MULTIPLICATIONS_PER_ITERATION = 400_000
# Beyond either of these, a device falls back to the simplex.
_MAX_DEVICE_PASSES = 30
_MAX_DEVICE_ITERATIONS = 100_000
# Sinkhorn and Newton, where they apply, get this many passes before PDHG takes over.
_MAX_SMOOTH_PASSES = 4
# The simplex runs once the edges have settled or after the first number of passes. It takes all
# kept edges after the second, or if there are so few points that this is as fast.
_MAX_PASSES_BEFORE_SIMPLEX = 6
_MAX_TRUST_REGION_PASSES = 12
_MAX_SMALL_POINTS = 20_000

# Potentials are discarded if their dual value is below minus this many times that of zeros.
_MAX_START_DEFICIT = 100
# The rows that estimate the dual value of zeros, which is needed only to an order of magnitude.
_NEAREST_COST_SAMPLE_SIZE = 64
# Potentials too large for float64 are reset at most this often, and this many passes apart.
_MAX_RESETS = 2
_PASSES_BETWEEN_RESETS = 4


class EdgeSearch:
    """Alternates :meth:`screen`, which raises ``lower``, and :meth:`solve`, which cuts ``upper``.

    Args:
        potentials: Where to start.
        epsilon: The entropic regularization of the problem, or 0.
        overlaps: Whether the value is small beside the mean cost. If not, unmatched mass costs
            little, and on a CPU Sinkhorn closes the gap sooner than PDHG.

    Attributes:
        lower: A bound on the unregularized cost.
        feasible_potentials: Those whose dual value gives ``lower``.
        upper: The objective of ``plan``, which is feasible.
        violation: How far the last pass found the kept edges to overstate the dual value.
        excluded_mass: A rough estimate of the entropic plan's mass beyond the last candidates.
    """

    _summary: PassSummary
    _flow: Flow

    def __init__(
        self,
        cost: StreamedCost,
        potentials: Potentials,
        epsilon: float,
        tolerance: Tolerance,
        *,
        overlaps: bool = True,
    ) -> None:
        self.cost, self._epsilon, self._tolerance = cost, epsilon, tolerance
        self.lower, self.upper, self.violation = 0.0, math.inf, math.inf
        self.plan: SparseCoupling | None = None
        self.pass_count = 0
        self.feasible_potentials = torch.zeros_like(cost.a), torch.zeros_like(cost.b)
        self._gaps: list[float] = []  # before each solve
        self._reset_passes = [0]
        self._is_stalled = False
        is_fast = cost.a.device.type in SIMPLEX_DEVICES and not overlaps
        self._is_annealing = (epsilon > 0 or is_fast) and not has_dense_hessian(cost.shape)
        self._simplex_pass_count = 0
        self._start_from(*potentials)

    def _start_from(self, f: Tensor, g: Tensor) -> None:
        self.f, self.g = f, g
        self._screener = Screener(self.cost, self._epsilon)
        self._solver = SparseSolver(self.cost, f, g, self._epsilon)

    @property
    def excluded_mass(self) -> float:
        return CANDIDATE_COUNT * self._summary.excluded_weight

    def screen(self) -> None:
        """Keep each point's best edges, and bound the cost of all the others."""
        self.pass_count += 1
        if self.pass_count == 1:
            self._screen_start()
            return
        solver, screener, target, jitter = self._solver, self._screener, self._get_target(), 0.0
        if self._summary.tied_fraction > _MAX_TIED_FRACTION:  # Others like them were left out.
            jitter = _NEGLIGIBLE_FRACTION * max(
                target, min(self.upper - self.lower, self.violation)
            )
        summary = self._run_pass(jitter)
        self.violation = max(summary.violation, 0.0)
        is_open = self.upper - self.lower > target
        if is_open and (self._is_annealing or not self._has_violation_below(_TWO_SIDED_VIOLATION)):
            solver.edges, _ = screener.add_candidates(
                *(solver.edges, self.f, self.g, jitter),
                *(self._tolerance(self.lower), (not screener.is_wide,)),
            )
        next_gap = max(target, _NEGLIGIBLE_FRACTION * (self.upper - self.lower))
        needs_higher_precision = summary.precision_loss > _MAX_PRECISION_LOSS_FRACTION * next_gap
        if needs_higher_precision:
            lacks_precision = not self.cost.increase_precision()
        else:
            lacks_precision = summary.rounding_error > _NEGLIGIBLE_FRACTION * target
        # Between groups that exchange no mass, potentials can be far larger than they need be.
        is_due = self.pass_count >= self._reset_passes[-1] + _PASSES_BETWEEN_RESETS
        if lacks_precision and is_due and len(self._reset_passes) <= _MAX_RESETS:
            self._reset_passes.append(self.pass_count)
            solver.reset_potentials()

    def _screen_start(self) -> None:
        """Run the first pass, again if its precision or the potentials prove to be useless."""
        is_zero_start = False
        while True:
            summary = self._run_pass(0.0)
            value = summary.dual_value + summary.precision_loss
            if not is_zero_start and self._is_worse_than_zeros(value, summary.rounding_error):
                is_zero_start = True
                self._start_from(torch.zeros_like(self.f), torch.zeros_like(self.g))
            elif summary.precision_loss > abs(value) > 0 and self.cost.increase_precision():
                self._start_from(self.f, self.g)
            else:
                return

    def _is_worse_than_zeros(self, dual_value: float, rounding_error: float) -> bool:
        """Return True if the potentials' errors or magnitudes dwarf the value to be found.

        That happens if the value is far below the mean cost: for a noisy copy, or for distant
        groups with the same mass on both sides.
        """
        if dual_value > 0:
            return rounding_error > _NEGLIGIBLE_FRACTION * self._tolerance(dual_value)
        cost = self.cost
        step = max(cost.shape[0] // _NEAREST_COST_SAMPLE_SIZE, 1)
        sample = cost.left.select(slice(None, None, step))
        sample_costs = cost.with_measures(sample, cost.right).compute_matrix()
        nearest_cost = float(sample.mass @ sample_costs.amin(1))
        is_too_large = rounding_error > _NEGLIGIBLE_FRACTION * self._tolerance(nearest_cost)
        return is_too_large or dual_value < -_MAX_START_DEFICIT * nearest_cost

    def _run_pass(self, jitter: float) -> PassSummary:
        self._solver.edges, summary, potentials = self._screener.run_pass(
            self._solver.edges, self.f, self.g, jitter, self._tolerance(self.lower)
        )
        lower = compute_lower_bound(
            summary.dual_value, summary.rounding_error, self.cost.relative_error
        )
        if lower > self.lower:
            self.lower, self.feasible_potentials = float(lower), potentials
        self._summary = summary
        return summary

    def solve(self) -> None:
        """Improve the plan and the potentials on the kept edges."""
        cost, solver, gaps = self.cost, self._solver, self._gaps
        gaps.append(self.upper - self.lower)
        iterate = self._anneal()
        if iterate is None:
            self._is_stalled |= len(gaps) > 3 and gaps[-1] > _STALLED_GAP_RATIO * gaps[-3]
            if self._is_stalled:
                solver.restart_from_flow(self._compute_scales() + gaps[-1], self._flow)
            else:
                solver.restart(self._compute_scales())
            iterate = self._solve_edges()
        self._flow = iterate.flow
        plan, objective = certify_flow(cost, self._flow, self._epsilon)
        if objective < self.upper:
            self.plan, self.upper = plan, objective
        self.g = solver.center_potentials()
        self.f = solver.edges.compute_row_minima(self.g)

    def _anneal(self) -> Iterate | None:
        """Run Sinkhorn where it tends to succeed. Return None if another method must follow."""
        if not self._is_annealing:
            return None
        iterate = self._solver.run_sinkhorn(self.g, self.violation, self._tolerance)
        if self.pass_count == 1 or self._is_solved(iterate):
            return iterate
        # The other methods are slow on an entropic problem, so that gets more passes.
        self._is_annealing = self._epsilon > 0 and self.pass_count < _MAX_SMOOTH_PASSES
        return iterate if self._is_annealing else None

    def _solve_edges(self) -> Iterate:
        """Run the methods that suit the shape and the device, until one succeeds."""
        cost, solver = self.cost, self._solver
        uses_simplex = cost.a.device.type in SIMPLEX_DEVICES
        if self.pass_count <= _MAX_SMOOTH_PASSES and has_dense_hessian(cost.shape):
            iterate, is_balanced = solver.run_annealed_newton(self._tolerance)
            if self._is_solved(iterate) or not is_balanced:
                return iterate
        iteration_count = solver.pdhg.iteration_count
        has_budget = (
            self.pass_count <= _MAX_DEVICE_PASSES and iteration_count <= _MAX_DEVICE_ITERATIONS
        )
        if has_budget and not uses_simplex:
            count = max(
                _MIN_DEVICE_ITERATIONS,
                min(cost.shape) * cost.dim // _MULTIPLICATIONS_PER_ITERATION,
                int(
                    iteration_count
                    * _ITERATION_GROWTH[self._has_violation_below(_SETTLED_VIOLATION)]
                ),
            )
            remaining = _MAX_DEVICE_ITERATIONS + 1 - iteration_count
            return solver.run_pdhg(min(count, remaining), self._is_solved)
        return self._solve_on_host()

    def _solve_on_host(self) -> Iterate:
        solver = self._solver
        self._simplex_pass_count += 1
        iterate = solver.run_pdhg(_HOST_ITERATIONS[self.pass_count > 1], self._is_solved)
        if self._is_solved(iterate):
            return iterate
        pass_count, is_small = self._simplex_pass_count, sum(self.cost.shape) <= _MAX_SMALL_POINTS
        is_due = self._has_violation_below(_SETTLED_VIOLATION) or self._is_stalled
        if not is_due and pass_count <= _MAX_PASSES_BEFORE_SIMPLEX:
            return iterate
        if is_small or pass_count > _MAX_TRUST_REGION_PASSES:
            gap = min(self.upper, iterate.objective) - self.lower
            exact = solver.run_simplex_on_all_edges(iterate.flow, gap)
        else:
            exact = solver.run_simplex(self._is_solved)
        return min(exact, iterate, key=lambda each: each.objective)

    def _is_solved(self, iterate: Iterate) -> bool:
        """Return True if the gap is closed already, or leaves room for unseen violations."""
        objective = min(iterate.objective, self.upper)
        tolerance = self._tolerance(objective)
        is_closed = objective - self.lower <= _CLOSED_FRACTION * tolerance
        return is_closed or objective - iterate.dual_value <= _SOLVED_FRACTION * tolerance

    def _has_violation_below(self, fraction: float) -> bool:
        return self.violation <= max(fraction * self._summary.spread, self._get_target())

    def _compute_scales(self) -> Tensor:
        """Return the typical reduced cost of the edges at each row and column."""
        spreads = torch.cat([self._screener.spreads[False], self._screener.spreads[True]])
        min_scale = _NEGLIGIBLE_FRACTION * spreads.median() + (
            self._tolerance(self.lower) + self._epsilon
        )
        fallback = self._tolerance(min(self.upper, self.cost.mean)) or 1.0
        return spreads + min_scale.where(min_scale > 0, fallback)

    def _get_target(self) -> float:
        return self._tolerance(self.upper if self.plan is not None else self.lower)
