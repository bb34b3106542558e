"""Restarted, reflected Halpern PDHG (Lu and Yang, 2024) on a subproblem, without synchronizing."""

import torch
from torch import Tensor

from otdist._backends.edge_operations import FlowProblem, run_halpern_iterations
from otdist._numerics.precision import TINY
from otdist._transport.sparse.subproblem import Subproblem

_MIN_EPOCH_LENGTH = 128
_MAX_EPOCH_LENGTH = 8192
# Each epoch adds this fraction to the iterations so far, so there are logarithmically many.
_EPOCH_GROWTH = 0.25
# Edges without flow get smaller steps, which leaves larger steps for the dual variables.
_IDLE_WEIGHT = 0.1
# Every edge of an entropic plan has flow. Below this fraction of its capacity it counts as idle.
_IDLE_ENTROPIC_FRACTION = 0.01
# At a step size of 1, a reduced cost equal to an edge's scale empties the edge in one iteration.
_INITIAL_STEP_SIZE = 0.5
# Edges that admit no coupling make the dual drift, which would shrink the step size without end.
_MIN_STEP_SIZE = 0.02
_MAX_STEP_SIZE = 1e12
# One epoch is a noisy estimate of the best step size, so it changes that by at most this factor.
_MAX_STEP_CHANGE = 4
# With two nodes per edge, PDHG converges if the product of the steps is below 1/2.
_STEP_PRODUCT = 0.499


class Pdhg:
    """Keeps the step size and the iteration count from one epoch to the next.

    Steps are diagonal (Pock and Chambolle, 2011). That of an edge is its capacity over its scale,
    so that outliers and tiny weights converge as fast as the other points.
    """

    def __init__(self, epsilon: float, device: torch.device) -> None:
        self.iteration_count, self.has_feasible_edges = 0, False
        self._epsilon = epsilon
        self._step_size = torch.full((), _INITIAL_STEP_SIZE, dtype=torch.float64, device=device)

    def run_epoch(self, subproblem: Subproblem) -> tuple[Tensor, Tensor]:
        """Return the flow on the active edges, and the change in the potentials."""
        edges, epsilon, costs = subproblem.edges, self._epsilon, subproblem.costs
        pairs, capacities = edges.pairs, edges.compute_capacities()
        has_flow = edges.flow > (_IDLE_ENTROPIC_FRACTION * capacities if epsilon else 0)
        weights = capacities / subproblem.scales * (has_flow + _IDLE_WEIGHT)
        degrees = torch.cat([pairs.sum(weights, 1), pairs.sum(weights, 0)])
        problem = FlowProblem(
            pairs.rows.int(),
            (pairs.columns + pairs.shape[0]).int(),
            costs - epsilon * capacities.log() if epsilon else costs,
            weights * self._step_size,
            subproblem.mass,
            _STEP_PRODUCT / (degrees * self._step_size).clamp_min_(TINY),
            subproblem.dual_limits,
            epsilon,
        )
        length = min(
            max(_MIN_EPOCH_LENGTH, int(_EPOCH_GROWTH * self.iteration_count)), _MAX_EPOCH_LENGTH
        )
        flow, shift = run_halpern_iterations(problem, edges.flow, length, edges.cost.context)
        self.iteration_count += length
        # Move halfway, in logarithms, to the step size at which primal and dual moved equally far.
        primal_distance = ((flow - edges.flow).square() / weights.clamp_min(TINY)).sum()
        dual_distance = (shift.square() * degrees).sum() / _STEP_PRODUCT
        ratio = (primal_distance / dual_distance).sqrt() / self._step_size
        factor = ratio.sqrt().nan_to_num(1).clamp(1 / _MAX_STEP_CHANGE, _MAX_STEP_CHANGE)
        minimum = 1 / _MAX_STEP_SIZE if self.has_feasible_edges else _MIN_STEP_SIZE
        self._step_size = (self._step_size * factor).clamp(minimum, _MAX_STEP_SIZE)
        return flow, shift
