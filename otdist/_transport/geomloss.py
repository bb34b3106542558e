"""The GeomLoss library's fixed annealing schedule, run on our reductions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from otdist._data.validation import check_between
from otdist._runtime import progress
from otdist._runtime.imports import import_quietly
from otdist._transport.costs.couplings import GibbsCoupling
from otdist._transport.costs.streamed import StreamedCost
from otdist._transport.solver import Solution, Solver

# The solver has no tolerance of its own, and its schedule's error is far above this.
_TABLE_RTOL = 1e-4


@dataclass(frozen=True)
class GeomLoss(Solver):
    """What ``geomloss.SamplesLoss("sinkhorn")`` gives on our cost, which is never halved.

    It exists to reproduce published numbers. The schedule is fixed, so there are no bounds, and
    the value can be several percent from the converged one.

    Args:
        blur: The schedule ends at ``epsilon = blur ** p``.
        scaling: The ratio of one blur to the one before, starting from the features' diameter.
        debias: Subtract half of each set's value against itself.
    """

    blur: float
    scaling: float = 0.5
    debias: bool = True

    def __post_init__(self) -> None:
        check_between(self.blur, "blur", 0, torch.inf)
        check_between(self.scaling, "scaling", 0, 1)

    @property
    def needs_self_costs(self) -> bool:
        return self.debias

    @property
    def table_rtol(self) -> float:
        return _TABLE_RTOL

    def solve(self, cost: StreamedCost, self_costs: Sequence[StreamedCost]) -> Solution:
        library = import_quietly("geomloss._legacy.sinkhorn_divergence")
        diameter = _compute_diameter(cost) or self.blur
        schedule = library.epsilon_schedule(cost.p, diameter, self.blur, self.scaling)
        epsilon = float(schedule[-1])
        for each in (cost, *self_costs):
            each.require_precision(torch.float32)
            each.limit_entropic_error(epsilon, epsilon)
        counter = progress.ProgressCounter("GeomLoss", (2 + len(self_costs)) * (len(schedule) + 2))

        def softmin(epsilon: float, view: tuple[StreamedCost, bool], exponents: Tensor) -> Tensor:
            counter.add()
            return view[0].softmin(epsilon * exponents, float(epsilon), view[1])

        self_views: list[Any] = (
            [(each, False) for each in self_costs] if self_costs else [None, None]
        )
        with torch.no_grad():  # The library's loop enables gradients as it ends.
            f_self, g_self, g, f = library.sinkhorn_loop(
                softmin,
                *(cost.a.log(), cost.b.log(), *self_views, (cost, False), (cost, True)),
                *(schedule, None),
                debias=self.debias,
                last_extrapolation=False,
            )
        # One more half step in each direction gives both the value and the library's gradient.
        potentials = [
            cost.compute_soft_transform(g, epsilon),
            cost.compute_soft_transform(f, epsilon, True),
        ]
        plans = [GibbsCoupling(cost, potentials[0], g, epsilon)]
        reverse_plan = GibbsCoupling(cost, f, potentials[1], epsilon)
        for index, (each, previous) in enumerate(zip(self_costs, (f_self, g_self), strict=False)):
            latest = each.compute_soft_transform(previous, epsilon)
            potentials[index] = potentials[index] - latest
            plans.append(GibbsCoupling(each, latest, previous, epsilon))
        for each in (cost, *self_costs):
            each.release()
        f, g = potentials
        value = float(cost.a @ f + cost.b @ g)
        return Solution(value, None, None, None, plans, (f, g), reverse_plan)


def _compute_diameter(cost: StreamedCost) -> float:
    """Return the diagonal of the bounding box of both measures."""
    ranges = [measure.features.aminmax(dim=0) for measure in (cost.left, cost.right)]
    ends = torch.stack([end.double() for pair in ranges for end in pair])
    return float((ends.amax(0) - ends.amin(0)).norm())
