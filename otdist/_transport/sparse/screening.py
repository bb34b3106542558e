"""Dense passes, which find the edges that matter and bound the cost of all the others."""

from typing import NamedTuple

import torch
from torch import Tensor

from otdist._numerics.error_bounds import evaluate_dual
from otdist._numerics.precision import TINY
from otdist._numerics.sparse import compute_keys
from otdist._transport.costs.streamed import StreamedCost
from otdist._transport.solver import Potentials
from otdist._transport.sparse.edges import Edges
from otdist._transport.sparse.newton import has_dense_hessian

#: More candidates per point save few passes, and slow down the sparse solve.
CANDIDATE_COUNT = 16
# In a tall problem, each row has few plausible columns.
_TALL_CANDIDATE_COUNT = 6
# Candidates are tied if their spread is below this fraction of the tolerance.
_TIE_FRACTION = 0.05
# A spread is at most this multiple of the range between the candidates of these two ranks.
_MAX_SPREAD_RATIO, _LOW_RANK, _HIGH_RANK = 16, 1, 4


class PassSummary(NamedTuple):
    """Means over the points of the longer side, after a dense pass."""

    dual_value: float  # over all pairs
    rounding_error: float  # of `dual_value`
    violation: float  # how far the kept edges overstated the dual value before the pass
    precision_loss: float  # what the precision of the pass took from the dual value
    spread: float  # the range of the worse half of a point's candidates
    tied_fraction: float  # of points whose candidates are all alike
    excluded_weight: float  # in the entropic plan, of the best excluded entry relative to the best


class Screener:
    """Adds the best entries of each row or column to the kept edges.

    Attributes:
        spreads: The spread of the candidates of each row (False) and each column (True).
    """

    def __init__(self, cost: StreamedCost, epsilon: float) -> None:
        self.spreads: dict[bool, Tensor] = {}
        self.is_wide = cost.shape[0] < cost.shape[1]
        self._cost, self._epsilon, self._seed = cost, epsilon, 0
        self._candidate_count = (
            _TALL_CANDIDATE_COUNT if has_dense_hessian(cost.shape) else CANDIDATE_COUNT
        )

    def run_pass(
        self, edges: Edges, f: Tensor, g: Tensor, jitter: float, tolerance: float
    ) -> tuple[Edges, PassSummary, Potentials]:
        """Screen along the longer side, and in the first pass along the shorter side too.

        Args:
            jitter: The size of the noise that breaks ties.
            tolerance: The acceptable duality gap. Smaller differences count as ties.

        Returns:
            The edges, a summary, and potentials that are feasible for all pairs.
        """
        cost, is_wide = self._cost, self.is_wide
        transposes = (is_wide,) if self.spreads else (is_wide, not is_wide)
        edges, excluded_bounds = self.add_candidates(edges, f, g, jitter, tolerance, transposes)
        if is_wide:
            mass, other_mass, before, other = cost.b, cost.a, g, f
            minima = edges.compute_column_minima(f)
        else:
            mass, other_mass, before, other = cost.a, cost.b, f, g
            minima = edges.compute_row_minima(g)
        spreads = self.spreads[is_wide]
        feasible = minima.minimum(excluded_bounds)
        parts = (
            *evaluate_dual(torch.cat([mass * feasible, other_mass * other])),
            mass @ (before - minima),
            mass @ (minima - excluded_bounds - jitter).clamp_min_(0),
            mass @ spreads,
            mass @ (spreads <= _TIE_FRACTION * tolerance + jitter / 2).double(),
            mass @ ((minima - excluded_bounds).clamp_max_(0) / (self._epsilon + TINY)).exp_(),
        )
        potentials = (other, feasible) if is_wide else (feasible, other)
        return edges, PassSummary(*torch.stack(parts).tolist()), potentials

    def add_candidates(
        self,
        edges: Edges,
        f: Tensor,
        g: Tensor,
        jitter: float,
        tolerance: float,
        transposes: tuple[bool, ...],
    ) -> tuple[Edges, Tensor]:
        """Screen in each direction. Return the edges, and the first one's bounds on the others."""
        m, self._seed = self._cost.shape[1], self._seed + 1
        results = self._cost.screen(f, g, self._candidate_count, transposes, jitter, self._seed)
        keys = []
        for (_, indices, lower_bounds), transpose in zip(results, transposes, strict=True):
            keys.append(compute_keys(indices, m, transpose))
            spreads = _measure_spreads(lower_bounds)
            # Many potentials that are too high inflate a spread, so it may at most double.
            if (previous := self.spreads.get(transpose)) is not None:
                spreads = spreads.minimum(2 * previous + tolerance)
            self.spreads[transpose] = spreads
        return edges.add_keys(torch.cat(keys)), results[0].excluded_lower_bound


def _measure_spreads(values: Tensor) -> Tensor:
    """Return the range of the worse half of each row of ``values``.

    A few potentials that are too high distort the better half. In a small cluster the worse half
    reaches other clusters, so the range is limited to a multiple of that of the first few values.
    """
    values, last = values.sort(1).values, values.shape[1] - 1
    first_few = values[:, min(_HIGH_RANK, last)] - values[:, min(_LOW_RANK, last // 2)]
    return (values[:, last] - values[:, last // 2]).minimum(_MAX_SPREAD_RATIO * first_few)
