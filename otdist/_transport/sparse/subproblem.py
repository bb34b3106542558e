"""The part of a sparse transport problem that one epoch of a solver works on."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from otdist._transport.sparse.edges import Edges

# The active edges per point of the longer side, and in addition per point of the shorter side.
_EDGES_PER_LONG_POINT = 1.2
_EDGES_PER_SHORT_POINT = 4.0
# An entropic plan has under exp(-10) of an edge's capacity beyond this many times epsilon.
_ENTROPIC_WINDOW = 10.0
# From this ratio of sizes, most points of the longer side send all their mass along one edge.
_MIN_FIXING_RATIO = 4
# A point of the shorter side counts as filled within this fraction of its mass.
_FILL_MARGIN = 1e-6
# Keeps the ratio of two loads finite and positive.
_MAX_LOAD = 1e30
# Estimates the number of active edges to a few percent, without sorting all scores.
_QUANTILE_SAMPLE_SIZE = 8192


@dataclass(frozen=True)
class Subproblem:
    """The active edges, with costs and dual variables measured from the current potentials.

    Nodes are the rows followed by the columns. The dual variable of a node may move by at most its
    limit, so the subproblem has a solution even if its edges admit no coupling.
    """

    edges: Edges
    indices: Tensor  # (edges,) their positions among all the kept edges
    costs: Tensor  # (edges,) reduced costs
    scales: Tensor  # (edges,) the typical reduced cost of the edges nearby
    mass: Tensor  # (nodes,) less what `fixed_flow` carries
    dual_limits: Tensor  # (nodes,)
    fixed_flow: Tensor  # on all the kept edges; zero at `indices`

    def expand_flow(self, flow: Tensor) -> Tensor:
        """Return the flow on all the kept edges, given that on the active ones."""
        return self.fixed_flow.index_copy(0, self.indices, flow)


def build_subproblem(
    edges: Edges,
    reduced_costs: Tensor,
    scales: Tensor,
    radius: Tensor,
    epsilon: float,
    required: Tensor | None = None,
) -> Subproblem:
    """Select the edges that have flow or small reduced costs.

    Args:
        reduced_costs: From :func:`tighten_potentials`, so that each node has one near zero.
        scales: The typical reduced cost of the edges at each node.
        radius: The dual limits, in units of ``scales``.
        required: A mask of further edges to select.
    """
    cost, pairs = edges.cost, edges.pairs
    n, m = cost.shape
    edge_scales = pairs.add_outer(scales[:n], scales[n:])
    scores = (reduced_costs - _ENTROPIC_WINDOW * epsilon).div_(edge_scales)
    if not epsilon:
        scores.masked_fill_(edges.flow > 0, 0)
    count = _EDGES_PER_LONG_POINT * max(n, m) + _EDGES_PER_SHORT_POINT * min(n, m)
    is_active = scores <= _estimate_quantile(scores, count / len(scores)).clamp_min(0)
    if required is not None:
        is_active |= required

    mass, fixed_flow = torch.cat([cost.a, cost.b]), torch.zeros_like(scores)
    if max(n, m) >= _MIN_FIXING_RATIO * min(n, m):
        fixed_flow = _fix_leaves(edges, is_active)
        is_active &= fixed_flow == 0
        mass = mass - torch.cat([pairs.sum(fixed_flow, 1), pairs.sum(fixed_flow, 0)])
    indices = is_active.nonzero()[:, 0]
    active = edges.select(indices)
    active = replace(active, flow=active.flow.minimum(active.compute_capacities()))
    parts = reduced_costs[indices], edge_scales[indices], mass, radius * scales, fixed_flow
    return Subproblem(active, indices, *parts)


def tighten_potentials(
    edges: Edges, dual: Tensor, scales: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Return feasible potentials near ``dual`` that none can be raised from, and reduced costs.

    The two ends of a violated edge are lowered in proportion to their scales, and to the mass
    behind their violated edges relative to their own. One potential that is too high then hardly
    affects its many or heavy neighbors.
    """
    cost, pairs, costs, n = edges.cost, edges.pairs, edges.costs, edges.cost.shape[0]
    if epsilon:  # With these costs, a reduced cost of zero means that an edge is at capacity.
        costs = costs - epsilon * cost.a[pairs.rows].maximum(cost.b[pairs.columns]).log()
    reduced = costs - pairs.add_outer(dual[:n], dual[n:])
    is_violated = reduced < 0
    row_loads = pairs.sum(cost.b.index_select(0, pairs.columns).mul_(is_violated), 1) / cost.a
    column_loads = pairs.sum(cost.a.index_select(0, pairs.rows).mul_(is_violated), 0) / cost.b
    weights = scales * torch.cat([row_loads, column_loads]).clamp_(1 / _MAX_LOAD, _MAX_LOAD)
    fractions = reduced.div_(pairs.add_outer(weights[:n], weights[n:]))
    g = dual[n:].addcmul(weights[n:], pairs.amin(fractions, 0).clamp_max_(0))
    if epsilon:  # One Sinkhorn iteration takes the place of the two c-transforms.
        reduced = edges.costs - (g + epsilon * cost.b.log()).index_select(0, pairs.columns)
        f = pairs.softmin(reduced, epsilon, 1)
        reduced = edges.costs - (f + epsilon * cost.a.log()).index_select(0, pairs.rows)
        g = pairs.softmin(reduced, epsilon, 0)
        return torch.cat([f, g]), costs - pairs.add_outer(f, g)
    reduced = costs - g.index_select(0, pairs.columns)
    f = pairs.amin(reduced, 1)
    increase = pairs.amin(reduced.sub_(f.index_select(0, pairs.rows)), 0)
    return torch.cat([f, g + increase]), reduced.sub_(increase.index_select(0, pairs.columns))


def _estimate_quantile(values: Tensor, fraction: float) -> Tensor:
    if fraction >= 1:
        return values.max()
    # A golden-ratio sequence cannot alias with the number of edges per row, as a stride can.
    steps = torch.arange(_QUANTILE_SAMPLE_SIZE, dtype=torch.float64, device=values.device)
    sample = values[(steps.mul_((5**0.5 - 1) / 2).frac_() * len(values)).long()]
    return sample.sort().values[int(fraction * _QUANTILE_SAMPLE_SIZE)]


def _fix_leaves(edges: Edges, is_active: Tensor) -> Tensor:
    """Return the flow that the longer side's points with a single active edge must send.

    They are left free at any point of the shorter side that they would fill.
    """
    cost, pairs = edges.cost, edges.pairs
    is_tall = cost.shape[0] >= cost.shape[1]
    long_index, short_index = (
        (pairs.rows, pairs.columns) if is_tall else (pairs.columns, pairs.rows)
    )
    long_mass, short_mass = (cost.a, cost.b) if is_tall else (cost.b, cost.a)
    degrees = pairs.sum(is_active.double(), int(is_tall))
    flow = long_mass[long_index] * (is_active & (degrees == 1)[long_index])
    return flow * (pairs.sum(flow, int(not is_tall)) < (1 - _FILL_MARGIN) * short_mass)[short_index]
