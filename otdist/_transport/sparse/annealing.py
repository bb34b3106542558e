"""Sinkhorn's iteration with epsilon scaling on the kept edges."""

from dataclasses import replace

import torch
from torch import Tensor

from otdist._numerics.precision import TINY
from otdist._numerics.sparse import MIN_EXPONENT
from otdist._transport.costs.base import Kernel
from otdist._transport.sinkhorn import run_sinkhorn
from otdist._transport.solver import Tolerance
from otdist._transport.sparse.edges import Edges

# The first pass has rough candidates, so it gets two short stages. A later one tries these run
# lengths at each epsilon, until one stage fails to balance the mass.
_FIRST_STAGE_COUNT, _STAGE_COUNT = 2, 12
_SHORT_RUN, _RUNS = (64,), (32, 96, 256)
# A kernel entry beyond this many times epsilon is negligible.
_WINDOW = 20
# Epsilon is divided by the first number in the first pass, and by the second later.
_FIRST_DIVISOR, _DIVISOR = 2.5, 2
# Float64 cannot resolve an epsilon below this fraction of the mean cost.
_MIN_EPSILON_FRACTION = 1e-15
# The kept edges get this fraction of the tolerance, and smoothing this fraction of that.
_TARGET_FRACTION, _SMOOTHING_FRACTION = 0.5, 0.7


def anneal_edges(
    edges: Edges,
    g: Tensor,
    start: float,
    epsilon: float,
    tolerance: Tolerance,
    is_first_pass: bool,
) -> tuple[Edges, Tensor, float]:
    """Lower the regularization from ``start`` until it is ``epsilon`` or no longer matters.

    Returns:
        ``edges`` with the flow, the column potentials, and the last regularization.
    """
    cost = edges.cost
    min_epsilon = max(epsilon, _MIN_EPSILON_FRACTION * cost.mean, TINY)
    current_epsilon = max(start, min_epsilon)
    stage_count = _FIRST_STAGE_COUNT if is_first_pass else _STAGE_COUNT
    runs: tuple[int, ...] = _SHORT_RUN if is_first_pass else _RUNS
    indices = torch.arange(len(edges.costs), device=g.device)
    for stage in range(stage_count):
        active = edges.select(indices)
        for step_count in runs:
            flow, g = _iterate_on_edges(active, g, current_epsilon, step_count)
            reduced_costs, f = active.compute_reduced_costs(g)
            excess = (active.pairs.sum(flow, 0) - cost.b).clamp_min(0).sum()
            parts = cost.a @ f + cost.b @ g, flow @ reduced_costs, excess
            dual_value, smoothing_gap, excess_mass = torch.stack(parts).tolist()
            target = _TARGET_FRACTION * tolerance(dual_value + smoothing_gap)
            smoothing_gap *= current_epsilon > min_epsilon
            # At worst, the excess mass ends up on edges of the mean cost.
            repair_cost = excess_mass * abs(cost.mean - dual_value)
            if repair_cost <= max(smoothing_gap / 2, target - smoothing_gap):
                break
        else:
            runs = _SHORT_RUN
        if smoothing_gap <= _SMOOTHING_FRACTION * target or stage == stage_count - 1:
            break
        current_epsilon = max(
            current_epsilon / (_FIRST_DIVISOR if is_first_pass else _DIVISOR), min_epsilon
        )
        reduced_costs, _ = edges.compute_reduced_costs(g)
        reduced_costs -= edges.pairs.amin(reduced_costs, 0).index_select(0, edges.pairs.columns)
        indices = (reduced_costs <= _WINDOW * current_epsilon).nonzero()[:, 0]
    flow = torch.zeros_like(edges.flow).index_copy_(0, indices, flow)
    return replace(edges, flow=flow), g, current_epsilon


def _iterate_on_edges(
    edges: Edges, g: Tensor, epsilon: float, step_count: int
) -> tuple[Tensor, Tensor]:
    """Iterate from ``g``. Return a flow whose row sums are exact, and the new potentials."""
    pairs, a, b = edges.pairs, edges.cost.a, edges.cost.b
    reduced_costs, f = edges.compute_reduced_costs(g)
    exponents = reduced_costs.div_(-epsilon)
    # Raise the potential of any column whose kernel entries would all be negligible.
    increase = (pairs.amin(-exponents, 0) - _WINDOW).clamp_min_(0)
    exponents += (increase + b.log()).index_select(0, pairs.columns)
    entries = exponents.clamp_min_(MIN_EXPONENT).exp_()
    row_sums = pairs.sum(entries, 1)
    entries /= row_sums.index_select(0, pairs.rows)
    transposed, order = pairs.transposed
    matrices = pairs.build_matrix(entries), transposed.build_matrix(entries.index_select(0, order))
    f, g = f.sub(row_sums.log(), alpha=epsilon), g.add(increase, alpha=epsilon)
    kernel = Kernel(f, g, epsilon, matrices[0].mv, matrices[1].mv)
    v = run_sinkhorn(kernel, a, b, step_count)
    u = a / kernel.multiply(v).clamp_min(TINY)
    flow = entries * u.index_select(0, pairs.rows) * v.index_select(0, pairs.columns)
    return flow, g.add(v.log(), alpha=epsilon)
