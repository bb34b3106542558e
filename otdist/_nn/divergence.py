"""The value and the gradients of a transport loss, computed in one call.

The Sinkhorn solver runs on stored float32 costs, on stored float64 costs, or on streamed costs: the
first of these that converges.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from otdist._data.measure import Measure, get_or_compute
from otdist._nn.scaled_problem import ScaledProblem, scale_measure
from otdist._numerics.matmul import create_vector_product
from otdist._numerics.precision import has_ieee_float32_matmul
from otdist._runtime.context import ExecutionContext
from otdist._runtime.errors import ConvergenceWarning
from otdist._transport.costs.base import Scalars
from otdist._transport.costs.couplings import DenseCoupling
from otdist._transport.costs.stored import StoredCost
from otdist._transport.entropic import MIN_VALUE_FRACTION, Sinkhorn, TermSolver
from otdist._transport.gradient import attach_backward
from otdist._transport.sinkhorn import SinkhornLoop
from otdist._transport.solver import TERMS, Bounds, Solution, Tolerance

# Float32 is tried down to this rtol, and up to this rounding error in units of epsilon.
_MIN_FLOAT32_RTOL, _MAX_FLOAT32_ERROR = 1e-4, 0.01
# Up to this many entries are stored without querying the device's free memory.
_ALWAYS_STORED_ENTRIES = 1 << 24
# Self terms converge in a few steps, so they are solved as if the value were this fraction of the
# mean cost. That of a reference is solved once, for any value.
_ASSUMED_VALUE_FRACTION, _REFERENCE_VALUE_FRACTION = 0.005, 0.02 * MIN_VALUE_FRACTION
# A warm start takes between these numbers of steps before its first check. It takes an eighth fewer
# next time if that check finds the gap below this fraction of the tolerance.
_MIN_FIRST_STEPS, _MAX_FIRST_STEPS, _SPARE_GAP_FRACTION = 2, 64, 0.2

#: The weighted label tables of the cross term and of the two self terms.
Tables = tuple[Tensor | None, Tensor | None, Tensor | None]
# The values on the host, and the gradients in the two measures and the three tables.
_Outputs = tuple[Scalars, list[Tensor | None]]


@dataclass
class WarmStartState:
    """What one term keeps for the next step. It changes the speed, and not the stopping rule."""

    keeps_potentials: bool
    first_step_count: int = _MIN_FIRST_STEPS
    g: Tensor | None = None  # less the column means of the cost
    has_stalled: bool = False

    def create_solver(self, cost: StoredCost, is_symmetric: bool) -> TermSolver:
        matrix = cost.compute_matrix()
        g = means = 0 * cost.b if is_symmetric else create_vector_product(matrix.mT)(cost.a)
        if self.g is not None and self.g.shape == g.shape:
            g = means + self.g.to(g.dtype)
        first_count = self.first_step_count
        loop = SinkhornLoop(cost, 1.0, g, is_symmetric=is_symmetric, first_step_count=first_count)

        def solve(tolerance: Tolerance) -> Bounds:
            bounds = loop.solve(tolerance)
            step_count, self.has_stalled = loop.step_count, loop.has_stalled
            error = 2 * cost.estimate_entropic_error(1.0)
            spare_gap = _SPARE_GAP_FRACTION * (tolerance(bounds.value) - error)
            if step_count == first_count and (bounds.duality_gap - error < spare_gap).all():
                step_count -= 1 + step_count // 8
            self.first_step_count = min(max(step_count, _MIN_FIRST_STEPS), _MAX_FIRST_STEPS)
            if self.keeps_potentials:
                change = bounds.potentials[1] - means
                self.g = change - (cost.b * change).sum(-1, keepdim=True)
            return bounds

        return solve


class Divergence:
    """Computes what ``Sinkhorn(epsilon, debias, rtol)`` gives, for measures with batch dimensions.

    Args:
        epsilon: If None, ``relative_epsilon`` times the typical cost within the right measure.
        has_reference: Whether the right measure is the same object in every call.
    """

    def __init__(
        self,
        epsilon: float | None,
        relative_epsilon: float,
        p: int,
        debias: bool,
        rtol: float,
        has_reference: bool,
    ) -> None:
        self._epsilon, self._relative_epsilon, self._p = epsilon, relative_epsilon, p
        self._solver, self._has_reference = Sinkhorn(1.0, debias, rtol), has_reference
        self._reference_term: Bounds | None = None
        self._reset_warm_starts()

    def compute(
        self, left: Measure, right: Measure, tables: Tables, check_finite: Callable[[], None]
    ) -> Tensor:
        """Return one value per problem. ``check_finite`` is called if a norm is not finite."""
        inputs = left.features, right.features, *tables
        needs_grad = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in inputs]
        value, gradients = self._compute_value_and_gradients(
            left, right, tables, needs_grad, check_finite
        )
        return attach_backward(value, inputs, gradients, _scale_gradients)

    @torch.no_grad()
    def _compute_value_and_gradients(
        self,
        left: Measure,
        right: Measure,
        tables: Tables,
        needs_grad: list[bool],
        check_finite: Callable[[], None],
    ) -> tuple[Tensor, list[Tensor | None]]:
        context = ExecutionContext(left.mass.device)
        origin, epsilon = get_or_compute(right.cache, "scale", lambda: self._find_scale(right))
        factor = epsilon ** (-1 / self._p)

        def scale_problem(dtype: torch.dtype) -> ScaledProblem:
            scale = partial(scale_measure, origin=origin, factor=factor, dtype=dtype)
            measures = [scale(left), get_or_compute(right.cache, dtype, partial(scale, right))]
            scaled_tables = [
                None if each is None else (each / epsilon).to(dtype) for each in tables
            ]
            problem = ScaledProblem(measures, scaled_tables, self._p)
            if not np.isfinite(problem.spread).all():
                check_finite()
            return problem

        if self._has_reference and self._solver.debias and self._reference_term is None:
            self._reference_term = self._solve_reference(scale_problem(torch.float64), context)
        result = None
        for dtype in self._list_stored_dtypes(left, right, context):
            result = self._solve_stored(scale_problem(dtype), needs_grad)
            if result is not None or any(state.has_stalled for state in self._warm_starts):
                break
        if result is None:
            self._reset_warm_starts()
            result = self._solve_streamed(scale_problem(torch.float64), needs_grad, context)
        value, gradients = result
        for gradient in gradients[:2]:
            if gradient is not None:
                gradient *= (epsilon * factor).to(gradient.dtype)
        return epsilon.new_tensor(value) * epsilon[..., 0, 0], gradients

    def _reset_warm_starts(self) -> None:
        self._warm_starts = [WarmStartState(self._has_reference and i != j) for i, j in TERMS]

    def _find_scale(self, measure: Measure) -> tuple[Tensor, Tensor]:
        """Return the ``(..., 1, d)`` mean of ``measure``, and ``(..., 1, 1)`` epsilon."""
        y = measure.features.detach()
        y = y if y.dtype == torch.float64 else y.float()
        # Measured from a row, a set of one repeated point has a variance of exactly 0.
        offsets, mass = y - y[..., :1, :], measure.mass[None]
        mean = mass.to(y.dtype) @ offsets
        if self._epsilon is None:
            norms = torch.linalg.vector_norm(offsets.sub_(mean), dim=-1, keepdim=True).double()
            epsilon = self._relative_epsilon * (2 * mass @ norms.square()) ** (self._p / 2)
        else:
            epsilon = mass.new_full((*y.shape[:-2], 1, 1), self._epsilon)
        # Against one repeated point there is only one coupling, and any epsilon gives its cost.
        return y[..., :1, :] + mean, epsilon.where(epsilon > 0, 1)

    def _list_stored_dtypes(
        self, left: Measure, right: Measure, context: ExecutionContext
    ) -> list[torch.dtype]:
        n, m = len(left), len(right)
        entries = n * m + self._solver.debias * (n * n + (not self._has_reference) * m * m)
        entries *= math.prod(left.features.shape[:-2])
        allows_float32 = (
            torch.float64 not in (left.features.dtype, right.features.dtype)
            and self._p == 2
            and self._solver.rtol >= _MIN_FLOAT32_RTOL
            and has_ieee_float32_matmul(context.device)
        )
        dtypes = [torch.float32, torch.float64] if allows_float32 else [torch.float64]
        return [dtype for dtype in dtypes if _fits_storage(entries, dtype, context)]

    def _solve_stored(self, problem: ScaledProblem, needs_grad: list[bool]) -> _Outputs | None:
        """Return None if the solve does not converge in the problem's dtype."""
        is_float32 = problem.measures[0].mass.dtype == torch.float32
        if is_float32 and not (problem.rounding_error < _MAX_FLOAT32_ERROR).all():
            return None
        solution = self._solve_terms(
            problem,
            lambda i: self._warm_starts[i].create_solver(problem.build_stored_cost(i), i > 0),
        )
        if not solution.converged:
            return None
        return solution.value, problem.compute_gradients(solution, needs_grad)

    def _solve_streamed(
        self, problem: ScaledProblem, needs_grad: list[bool], context: ExecutionContext
    ) -> _Outputs:
        if np.ndim(problem.spread):
            problems = map(problem.select, range(len(problem.spread)))
            results = [self._solve_streamed(each, needs_grad, context) for each in problems]
            values, gradients = zip(*results, strict=True)
            by_input = zip(*gradients, strict=True)
            return values, [None if each[0] is None else torch.stack(each) for each in by_input]
        solution = self._solve_terms(
            problem, partial(self._create_streamed_solver, problem, context)
        )
        if not solution.converged:
            message = f"the loss is not within rtol={self._solver.rtol:g}; raise epsilon or rtol"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return solution.value, problem.compute_gradients(solution, needs_grad)

    def _solve_reference(self, problem: ScaledProblem, context: ExecutionContext) -> Bounds:
        """Return bounds on the reference's self term that suffice for any batch, with no plan."""
        reference, bounds = problem.measures[1], None
        problem = replace(problem, measures=[reference, reference])
        assumed_value = _REFERENCE_VALUE_FRACTION * problem.spread ** (self._p / 2)
        gap = self._solver.rtol * assumed_value + problem.rounding_error
        if _fits_storage(len(reference) ** 2, torch.float64, context):
            solve = WarmStartState(False).create_solver(problem.build_stored_cost(2), True)
            bounds = solve(lambda _: gap)
        if bounds is None or bounds.duality_gap > gap:
            bounds = self._create_streamed_solver(problem, context, 2)(lambda _: gap)
        return replace(bounds, plan=DenseCoupling(*reference.mass.new_empty(3, 0)))

    def _solve_terms(
        self, problem: ScaledProblem, create_solver: Callable[[int], TermSolver]
    ) -> Solution:
        self_terms: list[TermSolver] = []
        if self._solver.debias:
            known = self._reference_term
            self_terms = [create_solver(1), create_solver(2) if known is None else lambda _: known]
        assumed_value = _ASSUMED_VALUE_FRACTION * problem.spread ** (self._p / 2)
        return self._solver.solve_terms(create_solver(0), self_terms, assumed_value)

    def _create_streamed_solver(
        self, problem: ScaledProblem, context: ExecutionContext, term_index: int
    ) -> TermSolver:
        cost = problem.build_streamed_cost(term_index, context)
        return self._solver.create_term_solver(cost, is_symmetric=term_index > 0)


def _scale_gradients(
    grad: Tensor, _: Sequence[bool], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    return [None if each is None else each * grad[..., None, None].to(each) for each in gradients]


def _fits_storage(entry_count: int, dtype: torch.dtype, context: ExecutionContext) -> bool:
    size = entry_count * dtype.itemsize
    return entry_count < _ALWAYS_STORED_ENTRIES or size <= context.get_storage_bytes()
