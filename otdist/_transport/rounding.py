"""Rounding a nearly feasible sparse flow to a feasible plan, and the upper bound that it proves."""

from typing import NamedTuple

import torch
from torch import Tensor

from otdist._numerics.error_bounds import MARGINAL_ERROR, TOTAL_MASS_ERROR, compute_upper_bound
from otdist._numerics.precision import TINY
from otdist._numerics.sparse import Pattern, sum_by_group
from otdist._transport.costs.couplings import SparseCoupling
from otdist._transport.costs.streamed import StreamedCost

# A flow counts as rounding error only if it is below this fraction of the mass at both its ends.
_MAX_ERROR_FRACTION = 2.0**-10
# Cumulative sums are exact in this many leading bits. The offset keeps their unit a normal number.
_EXACT_BITS, _MIN_TOTAL = 40, 1e-290


class Flow(NamedTuple):
    """Masses on edges that are in any order and may repeat, with the cost of each edge."""

    rows: Tensor
    columns: Tensor
    mass: Tensor
    costs: Tensor

    def compute_objective(self, cost: StreamedCost, epsilon: float) -> Tensor:
        """Return ``<P, C> + epsilon * KL(P, a⊗b)``, treating repeated edges as distinct."""
        total = (self.mass * self.costs).sum()
        if epsilon:
            log_products = cost.a.log()[self.rows] + cost.b.log()[self.columns]
            total += epsilon * (self.mass.xlogy(self.mass) - self.mass * log_products).sum()
        return total


def build_northwest_corner_plan(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Couple ``a`` with ``b`` monotonically, without synchronizing.

    Returns:
        The rows, columns and masses of ``n + m`` steps. They visit every row and column, so some
        have no mass.
    """
    row_totals, column_totals = _accumulate_mass(a), _accumulate_mass(b)
    ends, order = torch.cat([row_totals, column_totals]).sort(stable=True)
    ends_row = (order < len(a)).long()
    rows = ends_row.cumsum(0) - ends_row
    columns = torch.arange(len(ends), device=a.device) - rows
    ends = ends.minimum(row_totals[-1].minimum(column_totals[-1]))
    mass = ends.diff(prepend=ends.new_zeros(1))
    return rows.clamp_max_(len(a) - 1), columns.clamp_max_(len(b) - 1), mass


def couple_in_order(
    a: Tensor, b: Tensor, row_positions: Tensor, column_positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the northwest corner plan after sorting the rows and columns by position."""
    row_order, column_order = (v.argsort(stable=True) for v in (row_positions, column_positions))
    rows, columns, mass = build_northwest_corner_plan(a[row_order], b[column_order])
    return row_order[rows], column_order[columns], mass


def _accumulate_mass(mass: Tensor) -> Tensor:
    """Return a monotone cumulative sum whose rounding error does not grow with the length."""
    grid = 2.0 ** ((mass.sum() + _MIN_TOTAL).log2().ceil() - _EXACT_BITS)
    multiples = (mass / grid).floor()
    # The remainders are summed as integers too: a parallel float scan need not be monotone.
    remainder_scale = 2.0 ** (62 - len(mass).bit_length())
    remainders = ((mass / grid - multiples) * remainder_scale).round().long()
    totals = multiples.long().cumsum(0).double() + remainders.cumsum(0).double() / remainder_scale
    return totals * grid


def round_flow(cost: StreamedCost, flow: Flow) -> Flow:
    """Return a flow with the marginals of ``cost``.

    Flow that exceeds a marginal is scaled down (Altschuler, Weed and Rigollet, 2017). The deficits
    are then coupled with nearby deficits.
    """
    a, b = cost.a, cost.b
    rows, columns, mass, _ = flow
    for target, index in ((a, rows), (b, columns)):
        totals = sum_by_group(index, mass, len(target)).clamp_min_(TINY)
        mass = mass * (target / totals).clamp_max_(1)[index]
    deficits = a - sum_by_group(rows, mass, len(a)), b - sum_by_group(columns, mass, len(b))
    repair = _couple_deficits(cost, *deficits, compute_row_positions(cost, flow))
    flow = Flow(*map(torch.cat, zip(flow._replace(mass=mass), repair, strict=True)))
    return _discount_rounding_errors(cost, flow)


def compute_row_positions(cost: StreamedCost, flow: Flow) -> Tensor:
    """Return for each row the position of the column that receives most of its flow."""
    rows, columns, mass, _ = flow
    maxima = torch.zeros_like(cost.a).scatter_reduce_(0, rows, mass, "amax")
    positions = cost.column_positions[columns] * (mass == maxima[rows])
    return rows.new_zeros(len(maxima)).scatter_reduce_(0, rows, positions, "amax")


def _couple_deficits(
    cost: StreamedCost, row_deficits: Tensor, column_deficits: Tensor, row_positions: Tensor
) -> Flow:
    a, b, m = cost.a, cost.b, cost.shape[1]
    row_deficits, column_deficits = (
        _drop_rounding_errors(row_deficits, a),
        _drop_rounding_errors(column_deficits, b),
    )
    rows, columns, mass = couple_in_order(
        row_deficits, column_deficits, row_positions, cost.column_positions
    )
    # A cumulative sum absorbs a tiny mass, whose cost may still be large. Such a remainder is
    # coupled with the heaviest point of the other side, for which it is rounding error.
    row_remainders = _drop_rounding_errors(row_deficits - sum_by_group(rows, mass, len(a)), a)
    column_remainders = _drop_rounding_errors(
        column_deficits - sum_by_group(columns, mass, len(b)), b
    )
    keys = torch.cat(
        [
            rows * m + columns,
            torch.arange(len(a), device=a.device) * m + b.argmax(),
            a.argmax() * m + torch.arange(m, device=a.device),
        ]
    )
    mass = torch.cat([mass, row_remainders, column_remainders])
    used = mass.nonzero()[:, 0]
    keys, order = keys[used].sort()
    pairs = Pattern.from_keys(keys, cost.shape)
    return Flow(pairs.rows, pairs.columns, mass[used[order]], cost.compute_pattern_costs(pairs))


def _drop_rounding_errors(deficits: Tensor, mass: Tensor) -> Tensor:
    """Ignore marginal deficits up to ``MARGINAL_ERROR * mass``: they are rounding error."""
    return deficits * (deficits > MARGINAL_ERROR * mass)


def _discount_rounding_errors(cost: StreamedCost, flow: Flow) -> Flow:
    """Limit the cost of flows that exist only because the masses are rounded.

    Between groups of equal mass that are far apart, such a flow can cost more than all others. It
    is reduced until it costs no more per unit than any flow at its end points could. The total
    reduction is at most ``TOTAL_MASS_ERROR``.
    """
    end_mass = cost.a[flow.rows].minimum(cost.b[flow.columns])
    is_error = flow.mass <= (_MAX_ERROR_FRACTION * end_mass).clamp_max(TOTAL_MASS_ERROR)
    cost_limits = (flow.mass * flow.costs * ~is_error).sum() / end_mass
    factors = (cost_limits / flow.costs).where(is_error & (flow.costs > cost_limits), 1)
    removed_mass = (flow.mass * (1 - factors)).sum()
    kept_fraction = (1 - TOTAL_MASS_ERROR / removed_mass.clamp_min(TINY)).clamp_min(0)
    return flow._replace(mass=flow.mass * (factors + kept_fraction * (1 - factors)))


def certify_flow(
    cost: StreamedCost, flow: Flow, epsilon: float = 0.0
) -> tuple[SparseCoupling, float]:
    """Return a feasible ``flow`` as a plan, and an upper bound on its objective.

    The bound covers the rounding of the costs and the error of the label table.
    """
    used = flow.mass.nonzero()[:, 0]
    keys = flow.rows[used] * cost.shape[1] + flow.columns[used]
    keys, inverse = keys.unique(return_inverse=True)
    mass = sum_by_group(inverse, flow.mass[used], len(keys))
    costs = torch.empty_like(mass).scatter_(0, inverse, flow.costs[used])
    plan = SparseCoupling(Pattern.from_keys(keys, cost.shape), mass)
    objective = Flow(plan.pairs.rows, plan.pairs.columns, mass, costs).compute_objective(
        cost, epsilon
    )
    total = float(objective + cost.bound_table_error(plan))
    return plan, compute_upper_bound(total, len(keys), cost.relative_error)
