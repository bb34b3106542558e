"""The pairs that screening has kept, with their exact costs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from otdist._numerics.sparse import Pattern
from otdist._transport.costs.streamed import StreamedCost
from otdist._transport.rounding import Flow


@dataclass(frozen=True)
class Edges:
    """Distinct pairs in sorted order. ``flow`` is the latest estimate of the plan on them."""

    cost: StreamedCost
    pairs: Pattern
    costs: Tensor
    flow: Tensor

    @classmethod
    def create_empty(cls, cost: StreamedCost) -> "Edges":
        keys, values = cost.a.new_empty(0, dtype=torch.int64), cost.a.new_empty(0)
        return cls(cost, Pattern.from_keys(keys, cost.shape), values, values)

    def add_keys(self, keys: Tensor) -> "Edges":
        """Return these edges and those with the given keys. Only new costs are computed."""
        merged, inverse = torch.cat([self.pairs.keys, keys]).unique(return_inverse=True)
        existing = inverse[: len(self.costs)]
        costs = self.costs.new_full((len(merged),), -1).index_copy_(0, existing, self.costs)
        flow = torch.zeros_like(costs).index_copy_(0, existing, self.flow)
        new = (costs < 0).nonzero()[:, 0]
        costs[new] = self.cost.compute_pattern_costs(
            Pattern.from_keys(merged[new], self.cost.shape)
        )
        return Edges(self.cost, Pattern.from_keys(merged, self.cost.shape), costs, flow)

    def select(self, indices: Tensor) -> "Edges":
        """Return the edges at the sorted ``indices``."""
        rows, columns, flow, costs = (part.index_select(0, indices) for part in self.as_flow())
        return Edges(self.cost, Pattern(rows, columns, self.pairs.shape), costs, flow)

    def as_flow(self) -> Flow:
        return Flow(self.pairs.rows, self.pairs.columns, self.flow, self.costs)

    def compute_row_minima(self, g: Tensor) -> Tensor:
        """Return the c-transform of ``g`` over these edges."""
        return self.pairs.amin(self.costs - g.index_select(0, self.pairs.columns), 1)

    def compute_column_minima(self, f: Tensor) -> Tensor:
        return self.pairs.amin(self.costs - f.index_select(0, self.pairs.rows), 0)

    def compute_reduced_costs(self, g: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``C - f - g`` for each edge, and ``f``, which is the c-transform of ``g``."""
        reduced = self.costs - g.index_select(0, self.pairs.columns)
        f = self.pairs.amin(reduced, 1)
        return reduced.sub_(f.index_select(0, self.pairs.rows)), f

    def compute_capacities(self) -> Tensor:
        """Return the most mass that each edge can carry."""
        return self.cost.a[self.pairs.rows].minimum(self.cost.b[self.pairs.columns])
