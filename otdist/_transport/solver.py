"""The solver interface, and what solvers return."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from otdist._transport.costs.base import Scalars
from otdist._transport.costs.couplings import Coupling
from otdist._transport.costs.streamed import StreamedCost

#: The part of a solver's ``rtol`` that the label table may use.
TABLE_RTOL_FRACTION = 0.1

#: The indices of the two measures in the cross term and in the two self terms of a divergence.
TERMS = (0, 1), (0, 0), (1, 1)

#: Returns the duality gap that is acceptable at an objective value.
Tolerance = Callable[[Scalars], Scalars]
#: The dual variables ``f`` of the rows and ``g`` of the columns.
Potentials = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Bounds:
    """Bounds on one transport problem: ``plan`` proves the upper and ``potentials`` the lower."""

    lower: Scalars
    upper: Scalars
    value: Scalars
    plan: Coupling
    potentials: Potentials

    @property
    def duality_gap(self) -> Scalars:
        return self.upper - self.lower

    def intersect(self, other: "Bounds") -> "Bounds":
        """Return the better of each bound of one problem, which has no batch dimensions."""
        dual = self if self.lower > other.lower else other
        primal = self if self.upper < other.upper else other
        value = min(max(self.value, other.value, dual.lower), primal.upper)
        return Bounds(dual.lower, primal.upper, value, primal.plan, dual.potentials)


@dataclass(frozen=True)
class Solution:
    """The result of :meth:`Solver.solve`.

    Attributes:
        plans: One for each cost.
        potentials: The gradient of ``value`` in the masses.
        reverse_plan: The plan for the gradient in the right points, if not ``plans[0]``.
    """

    value: Scalars
    lower: Scalars | None
    upper: Scalars | None
    converged: bool | None
    plans: Sequence[Coupling]
    potentials: Potentials
    reverse_plan: Coupling | None = None


class Solver(ABC):
    """The base class of the ``solver`` option."""

    #: Whether the bounds include the label table's error. If not, its best estimate is used.
    bounds_table_error = False

    @property
    def needs_self_costs(self) -> bool:
        return False

    @property
    @abstractmethod
    def table_rtol(self) -> float:
        """The relative accuracy that this solver needs of a label table."""

    @abstractmethod
    def solve(self, cost: StreamedCost, self_costs: Sequence[StreamedCost]) -> Solution:
        """Return the value of ``cost``, less half that of each of ``self_costs``."""
