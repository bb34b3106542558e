"""The Sinkhorn loop for a streamed cost, with Newton steps on groups of columns.

When a little mass must cross between distant clusters, the potential of a whole cluster has to move
by many times epsilon, and Sinkhorn moves it by a fraction of epsilon per step.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from otdist._numerics.precision import TINY
from otdist._runtime import progress
from otdist._transport.costs.cells import assign_cells
from otdist._transport.costs.couplings import GibbsCoupling
from otdist._transport.costs.streamed import StreamedCost
from otdist._transport.rounding import couple_in_order
from otdist._transport.sinkhorn import SinkhornLoop
from otdist._transport.solver import Bounds, Tolerance
from otdist._transport.sparse.newton import MIN_GAIN_FRACTION

# From this many steps, a solve is long enough to repay Newton steps, a stored kernel on a GPU, and
# the dense pass that orders the deficits.
_MIN_ACCELERATED_STEPS = 120
# The groups of a Newton step: normally, and after a stall. Up to the second number of columns, each
# column is a group.
_GROUP_COUNT, _MAX_GROUP_COUNT = 128, 768
# The Hessian's ridge is relative to the marginal violation, and adapts within these limits.
_INITIAL_DAMPING, _MIN_DAMPING, _MAX_DAMPING = 0.1, 1e-9, 1e6
_DAMPING_DECREASE, _DAMPING_INCREASE = 8, 5
_MAX_DAMPING_ATTEMPTS = 12
# Relative rounding errors of the Hessian and of the dual value, which no step can resolve.
_MIN_RIDGE, _VALUE_ERROR = 1e-14, 1e-15
# After a stall, epsilon decreases by this factor per level. Each level gets the first number of
# rounds, and the last level the second. Rounds are short where each Newton step is exact.
_EPSILON_DIVISOR = 4
_LEVEL_ROUND_COUNT, _LAST_LEVEL_ROUND_COUNT = 12, 100
_EXACT_ROUND_LENGTH, _GROUPED_ROUND_LENGTH = 16, 192


class CoarseNewtonLoop(SinkhornLoop):
    cost: StreamedCost
    max_step_count = 1500
    _damping, _seed, _is_restarted = _INITIAL_DAMPING, 0, False

    def solve(self, tolerance: Tolerance) -> Bounds:
        bounds = super().solve(tolerance)
        if self.has_stalled and not self.is_symmetric:
            bounds = bounds.intersect(self._restart(tolerance(bounds.value), tolerance))
        self.cost.release()
        return bounds

    def _restart(self, level_gap: float, tolerance: Tolerance) -> Bounds:
        """Solve in float64 at decreasing epsilon, with a Newton step after every round."""
        cost, epsilon, self._is_restarted = self.cost, self.epsilon, True
        cost.require_precision(torch.float64)
        is_exact = cost.shape[1] <= _MAX_GROUP_COUNT
        self._first_step_count = _EXACT_ROUND_LENGTH if is_exact else _GROUPED_ROUND_LENGTH
        self.max_step_count = _LEVEL_ROUND_COUNT * self._first_step_count
        level_count = math.ceil(math.log(cost.mean / epsilon + 1, _EPSILON_DIVISOR))
        for level in range(level_count - 1, 0, -1):
            self.epsilon = epsilon * _EPSILON_DIVISOR**level
            super().solve(lambda _: level_gap)
        self.epsilon = epsilon
        self.max_step_count = _LAST_LEVEL_ROUND_COUNT * self._first_step_count
        return super().solve(tolerance)

    @property
    def _is_accelerated(self) -> bool:
        return self._is_restarted or self.step_count >= _MIN_ACCELERATED_STEPS

    def _accelerate(self) -> bool:
        progress.report(f"Sinkhorn, step {self.step_count}")
        if not self._is_accelerated:
            return False
        if self.cost.switch_to_stored_kernel() or not self.is_symmetric:
            self.discard_kernel()
        if not self.is_symmetric:
            self._g = self._take_newton_step(self._g)
        return not self.is_symmetric

    def _bound_repair_cost(self, a: Tensor, b: Tensor) -> Tensor:
        product_cost = super()._bound_repair_cost(a, b)
        if not self._is_accelerated:
            return product_cost
        rows, columns, mass = couple_in_order(a, b, self._row_positions, self.cost.column_positions)
        max_information = math.log(min(self.cost.shape))
        ordered_cost = mass @ self.cost.compute_pair_costs(rows, columns)
        return product_cost.minimum(ordered_cost + self.epsilon * max_information)

    @cached_property
    def _row_positions(self) -> Tensor:
        """For each row, the position of the column with the smallest reduced cost."""
        (nearest,) = self.cost.screen(torch.zeros_like(self.cost.a), self._g, 1, (False,))
        return self.cost.column_positions[nearest.indices[:, 0]]

    def _take_newton_step(self, g: Tensor) -> Tensor:
        """Ascend the semi-dual over changes of ``g`` that are constant on groups of neighbors."""
        cost, epsilon, members = self.cost, self.epsilon, self._draw_groups()
        f, value = self._evaluate_semi_dual(g)
        flows = GibbsCoupling(cost, f, g, epsilon).multiply(members)
        fractions = flows / flows.sum(1, keepdim=True).clamp_min(TINY)
        group_masses = cost.b @ members
        gradient = group_masses - cost.a @ fractions
        # The Hessian is a graph Laplacian. Its diagonal comes from the links, so nothing cancels.
        links = ((fractions.T * cost.a) @ fractions).fill_diagonal_(0)
        hessian, violation = torch.diag(links.sum(1)) - links, float(gradient.abs().sum())
        for _ in range(_MAX_DAMPING_ATTEMPTS):
            ridge = (_MIN_RIDGE + self._damping * violation) * group_masses + TINY
            step = epsilon * torch.linalg.solve_ex(hessian + ridge.diag(), gradient).result
            gain = self._evaluate_semi_dual(g + members @ step)[1] - value
            if gain >= MIN_GAIN_FRACTION * float(step @ gradient) - _VALUE_ERROR * abs(value):
                self._damping = max(self._damping / _DAMPING_DECREASE, _MIN_DAMPING)
                return g + members @ step
            self._damping = min(self._damping * _DAMPING_INCREASE, _MAX_DAMPING)
        return g

    def _evaluate_semi_dual(self, g: Tensor) -> tuple[Tensor, float]:
        f = self.cost.compute_soft_transform(g, self.epsilon)
        return f, float(self.cost.a @ f + self.cost.b @ g)

    def _draw_groups(self) -> Tensor:
        """Return the ``(m, group_count)`` membership matrix of new random cells."""
        cost, self._seed = self.cost, self._seed + 1
        if cost.shape[1] <= _MAX_GROUP_COUNT:
            return torch.eye(cost.shape[1], dtype=torch.float64, device=cost.a.device)
        group_count = _MAX_GROUP_COUNT if self._is_restarted else _GROUP_COUNT
        generator = torch.Generator().manual_seed(self._seed)
        cells = assign_cells(cost.right, group_count, generator, cost.context)
        return torch.nn.functional.one_hot(cells).double()
