"""Initial potentials, from a subsample or from coarser versions of a problem.

Where two measures overlap, the plan is set by small differences of density, which a random
subsample loses and merged points keep.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from otdist._data.measure import Measure
from otdist._numerics.precision import TINY
from otdist._numerics.sparse import sum_by_group
from otdist._transport import stored_simplex
from otdist._transport.costs.cells import coarsen
from otdist._transport.costs.streamed import StreamedCost
from otdist._transport.solver import Potentials
from otdist._transport.sparse import search as edge_search
from otdist._transport.sparse.newton import has_dense_hessian

# A subsample has this fraction of the rows, within limits that keep its solve a small part of a
# dense pass. Passes are cheaper in few dimensions, so the limit is lower there.
_SAMPLE_FRACTION = 1 / 20
_MIN_SAMPLE_SIZE, _MAX_LOW_DIM_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 128, 1024, 2048
_MAX_LOW_DIM = 32
# The extension to all points may have this allowance, in epsilons. Typical errors are far smaller.
_MAX_ERROR_RATIO = 4
# The nearest few coarse points make up most of a soft minimum.
_NEIGHBOR_COUNT = 8

# Smaller cells give a better start. In many dimensions they also make the dense passes of the
# coarse level and of the extension to all points cost more than that saves, and
# Newton's method on a tall problem needs no better start.
_POINTS_PER_CELL, _POINTS_PER_LARGE_CELL = 4, 8
_MIN_HIGH_DIM = 128
# No measure is merged below this fraction of the larger one's size or below this many points, so a
# tall problem keeps its columns.
_MIN_MERGED_FRACTION, _MIN_MERGED_COUNT = 1 / 64, 16
# Coarse potentials are smoothed over this fraction of the variance that merging has removed, plus
# this fraction of the mean cost in case it removed none.
_SMOOTHING_FRACTION, _MIN_EPSILON_FRACTION = 0.3, 1e-9
# A coarse level differs from the next by more than this anyway.
_COARSE_RTOL = 0.02
_MAX_COARSE_PASSES = 8
# In this many dimensions or fewer, merged points always give the better start.
_MAX_ALWAYS_MERGED_DIM = 3
# Measures overlap if a subsample's cost is under this fraction of the mean cost.
_OVERLAP_FRACTION = 0.35


@dataclass(frozen=True)
class CoarseSolution:
    """Potentials of ``coarse_cost``, a smaller version of ``cost``.

    Attributes:
        epsilon: A regularization that is small, but still smooths over the coarse points.
    """

    cost: StreamedCost
    coarse_cost: StreamedCost
    f: Tensor
    g: Tensor
    epsilon: float

    @classmethod
    def from_subsample(cls, cost: StreamedCost, generator: torch.Generator) -> "CoarseSolution":
        max_size = _MAX_SAMPLE_SIZE if cost.dim > _MAX_LOW_DIM else _MAX_LOW_DIM_SAMPLE_SIZE
        size = min(max(int(_SAMPLE_FRACTION * max(cost.shape)), _MIN_SAMPLE_SIZE), max_size)
        samples = (_draw_sample(measure, size, generator) for measure in (cost.left, cost.right))
        coarse_cost = cost.with_measures(*samples)
        stored = coarse_cost.to_stored()
        g, epsilon = stored_simplex.anneal_potentials(stored)
        return cls(cost, coarse_cost, stored.compute_soft_transform(g, epsilon), g, epsilon)

    @classmethod
    def from_cells(cls, cost: StreamedCost, generator: torch.Generator) -> "CoarseSolution":
        min_count = max(int(_MIN_MERGED_FRACTION * max(cost.shape)), _MIN_MERGED_COUNT)
        prefers_large_cells = cost.dim >= _MIN_HIGH_DIM or has_dense_hessian(cost.shape)
        cell_size = _POINTS_PER_LARGE_CELL if prefers_large_cells else _POINTS_PER_CELL
        left, right = (
            coarsen(measure, max(len(measure) // cell_size, min_count), generator, cost.context)
            for measure in (cost.left, cost.right)
        )
        variances = [
            fine.mass @ fine.squared_norms - merged.mass @ merged.squared_norms
            for fine, merged in ((cost.left, left), (cost.right, right))
        ]
        smoothing = max(float(torch.stack(variances).max()), 0.0) ** (cost.p / 2)
        epsilon = _SMOOTHING_FRACTION * smoothing + _MIN_EPSILON_FRACTION * cost.mean + TINY
        coarse_cost = cost.with_measures(left, right)
        return cls(cost, coarse_cost, *_solve_level(coarse_cost, generator), epsilon)

    def extend(self) -> Potentials:
        """Return potentials for every point, by soft c-transforms against the coarse points."""
        cost, coarse, epsilon = self.cost, self.coarse_cost, self.epsilon
        if coarse.shape == cost.shape:
            return self.f, self.g
        f = _transform(cost.with_measures(cost.left, coarse.right), self.g, epsilon, False)
        return f, _transform(cost.with_measures(coarse.left, cost.right), self.f, epsilon, True)


def estimate_potentials(
    cost: StreamedCost, generator: torch.Generator, sample: CoarseSolution | None = None
) -> tuple[Potentials, bool]:
    """Return rough potentials of the unregularized problem, and whether the measures overlap.

    Args:
        sample: A solved subsample, if the caller has one.
    """
    if cost.dim > _MAX_ALWAYS_MERGED_DIM:
        sample = sample or CoarseSolution.from_subsample(cost, generator)
        value = float(sample.coarse_cost.a @ sample.f + sample.coarse_cost.b @ sample.g)
        if value >= _OVERLAP_FRACTION * cost.mean:
            return sample.extend(), False
    return CoarseSolution.from_cells(cost, generator).extend(), True


def improve_potentials(cost: StreamedCost, start: Potentials) -> Potentials:
    """Return potentials of the unregularized problem, solved loosely from ``start``."""
    search = edge_search.EdgeSearch(cost, start, 0.0, lambda value: _COARSE_RTOL * value)
    for _ in range(_MAX_COARSE_PASSES):
        search.screen()
        if search.lower >= (1 - _COARSE_RTOL) * search.upper:
            break
        search.solve()
    cost.release()
    return search.f, search.g


def _solve_level(cost: StreamedCost, generator: torch.Generator) -> Potentials:
    if math.prod(cost.shape) > stored_simplex.MAX_STORED_PAIRS:
        return improve_potentials(cost, CoarseSolution.from_cells(cost, generator).extend())
    stored = cost.to_stored()
    if cost.a.device.type in edge_search.SIMPLEX_DEVICES:
        iterates = stored_simplex.iterate_simplex(stored)
        for bounds in iterates:
            if bounds.duality_gap <= _COARSE_RTOL * bounds.upper:
                break
        return bounds.potentials
    g, _ = stored_simplex.anneal_potentials(stored)
    return (stored.compute_matrix() - g).amin(1), g


def _transform(cost: StreamedCost, potentials: Tensor, epsilon: float, transpose: bool) -> Tensor:
    """Return the soft c-transform of ``potentials``, to an accuracy near ``epsilon``."""
    cost.limit_entropic_error(epsilon, _MAX_ERROR_RATIO * epsilon)
    if not cost.prunes_columns():
        return cost.compute_soft_transform(potentials, epsilon, transpose)
    f, g = torch.zeros_like(cost.a), torch.zeros_like(cost.b)
    (f if transpose else g).add_(potentials + epsilon * (cost.a if transpose else cost.b).log())
    (nearest,) = cost.screen(f, g, _NEIGHBOR_COUNT, (transpose,))
    return -epsilon * (nearest.lower_bounds / -epsilon).logsumexp(1)


def _draw_sample(measure: Measure, size: int, generator: torch.Generator) -> Measure:
    """Draw rows in proportion to their mass, stratified by class. Each class keeps its mass."""
    if len(measure) <= size:
        return measure
    device, n = measure.mass.device, len(measure)
    order = torch.randperm(n, generator=generator, device="cpu").to(device)
    order = order[measure.class_index[order].argsort(stable=True)]
    quantiles = (torch.arange(size, dtype=torch.float64, device=device) + 0.5) / size
    drawn = torch.searchsorted(measure.mass[order].cumsum(0), quantiles).clamp_max(n - 1)
    drawn, counts = drawn.unique_consecutive(return_counts=True)
    rows, mass = order[drawn], counts.double()
    classes = measure.class_index[rows]
    factors = measure.class_masses / sum_by_group(classes, mass, len(measure.classes))
    return measure.select(rows, mass * factors[classes])
