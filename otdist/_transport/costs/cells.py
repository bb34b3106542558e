"""Grouping the points of a measure with their neighbors: Voronoi cells, and k-d tree order."""

import math

import torch
from torch import Tensor

from otdist._data.measure import Measure
from otdist._numerics.matmul import compute_inner_products
from otdist._numerics.precision import TINY
from otdist._numerics.sparse import sum_by_group
from otdist._runtime.context import ExecutionContext

# A class gets cells of its own only if the mean class is this many times the size of a cell.
_MIN_CELLS_PER_CLASS = 2
# Exceeds any squared distance between normalized points.
_CLASS_PENALTY = 8.0
# The fraction of a coarse measure that is single outliers. They are found in rounds, since one
# outlier moves the center of its cell away from all the other points.
_OUTLIER_FRACTION = 0.4
_OUTLIER_ROUNDS = 2
# Up to this many times sqrt(n) cells are found in one level.
_MAX_SINGLE_LEVEL_RATIO = 4
# From this dimension, the products dominate, and float32 resolves the distances.
_MIN_FLOAT32_DIM = 128
# The k-d tree uses only the coordinates with the widest ranges, since it splits on few others.
_COORDINATE_COUNT = 16


def assign_cells(
    measure: Measure, cell_count: int, generator: torch.Generator, context: ExecutionContext
) -> Tensor:
    """Return the cell of each point, for about ``cell_count`` Voronoi cells of random seeds.

    Small cells are found in two levels, so the time is proportional to ``n^1.5``.
    """
    n, device = len(measure), measure.mass.device
    order = torch.randperm(n, generator=generator, device="cpu").to(device, non_blocking=True)
    class_count = len(measure.classes)
    classes = measure.class_index * (_MIN_CELLS_PER_CLASS * class_count <= cell_count)
    seed_count = (
        cell_count if cell_count <= _MAX_SINGLE_LEVEL_RATIO * math.isqrt(n) else math.isqrt(n)
    )
    seeds, nearest = order[:seed_count], torch.empty_like(order)
    seed_points = _normalize(measure, seeds)
    for chunk in context.split_chunks(n, 8 * (seed_count + measure.dim)):
        scores = _score_seeds(_normalize(measure, chunk), seed_points)
        if class_count > 1:
            scores.sub_((classes[chunk, None] != classes[seeds]).to(scores), alpha=_CLASS_PENALTY)
        nearest[chunk] = scores.max(1).indices
    cells = classes * seed_count + nearest
    if seed_count < cell_count:
        cells = _subdivide(measure, cells, order, max(round(n / cell_count), 1), context)
    return cells.unique(return_inverse=True)[1]


def _subdivide(
    measure: Measure, parents: Tensor, order: Tensor, cell_size: int, context: ExecutionContext
) -> Tensor:
    """Return keys that split the cells ``parents`` into cells of about ``cell_size`` points.

    Points are sorted by parent and cut into windows of equal length, which are searched as one
    batch. Every ``cell_size``-th point of a window is a seed.
    """
    n = len(measure)
    seed_count = max(2 * math.isqrt(n) // cell_size, 1)
    window_length = seed_count * cell_size
    order = order[parents[order].argsort(stable=True)]
    windows = torch.cat([order, order[-1:].expand(-n % window_length)]).view(-1, window_length)
    nearest = torch.empty_like(windows)
    for chunk in context.split_chunks(len(windows), 8 * window_length * (seed_count + measure.dim)):
        points, parent = _normalize(measure, windows[chunk]), parents[windows[chunk]]
        scores = _score_seeds(points, points[:, ::cell_size])
        is_foreign = parent[:, :, None] != parent[:, None, ::cell_size]
        nearest[chunk] = scores.sub_(is_foreign.to(scores), alpha=_CLASS_PENALTY).max(2).indices
    seeds = windows.gather(1, nearest * cell_size).flatten()[:n]
    return parents * n + torch.empty_like(order).index_copy_(0, order, seeds)


def _normalize(measure: Measure, rows: slice | Tensor) -> Tensor:
    points = measure.get_points(rows) / (measure.squared_norms.max().sqrt() + TINY)
    return points.float() if measure.dim >= _MIN_FLOAT32_DIM else points


def _score_seeds(points: Tensor, seeds: Tensor) -> Tensor:
    """Return scores that are highest for the seed nearest each point."""
    return compute_inner_products(points, seeds).sub_(
        seeds.square().sum(-1).unsqueeze(-2), alpha=0.5
    )


def coarsen(
    measure: Measure, point_count: int, generator: torch.Generator, context: ExecutionContext
) -> Measure:
    """Return about ``point_count`` points, each at the center of a cell and with its mass.

    The points that are furthest from their centers get cells of their own. Outliers are few, but
    can account for most of the cost.
    """
    if point_count >= len(measure):
        return measure
    outlier_count = int(_OUTLIER_FRACTION * point_count)
    cells = assign_cells(measure, point_count - outlier_count, generator, context)
    for _ in range(_OUTLIER_ROUNDS):
        merged = _merge(measure, cells, context)
        distances = measure.squared_norms.new_empty(len(measure))
        for chunk in context.split_chunks(len(measure), 16 * measure.dim):
            distances[chunk] = (measure.get_points(chunk) - merged.get_points(cells[chunk])).norm(
                dim=1
            )
        outliers = distances.topk(outlier_count // _OUTLIER_ROUNDS, sorted=False).indices
        cells = cells.index_copy(0, outliers, outliers + len(merged)).unique(return_inverse=True)[1]
    return _merge(measure, cells, context)


def _merge(measure: Measure, cells: Tensor, context: ExecutionContext) -> Measure:
    mass = sum_by_group(cells, measure.mass, int(cells.max()) + 1)
    fractions, points = measure.mass / mass[cells], mass.new_zeros(len(mass), measure.dim)
    for chunk in context.split_chunks(len(measure), 8 * measure.dim):
        points.index_add_(0, cells[chunk], measure.get_points(chunk) * fractions[chunk, None])
    classes = cells.new_zeros(len(mass)).scatter_reduce_(0, cells, measure.class_index, "amax")
    origin = measure.origin
    return Measure(points + origin, mass, classes, measure.classes, origin, stored_points=points)


def compute_spatial_positions(measure: Measure, class_coordinates: Tensor | None) -> Tensor:
    """Return the position of each point among the leaves of a k-d tree that splits at means.

    Args:
        class_coordinates: ``(class_count, any)`` further coordinates of the points of each class.
    """
    n, device = len(measure), measure.mass.device
    lowest, highest = (end.double() for end in measure.features.aminmax(dim=0))
    widest = (highest - lowest).topk(min(_COORDINATE_COUNT, measure.dim)).indices
    points = measure.features.index_select(1, widest).double()
    if class_coordinates is not None:
        points = torch.cat([points, class_coordinates[measure.class_index, :_COORDINATE_COUNT]], 1)
    nodes, ones = torch.zeros(n, dtype=torch.int64, device=device), points.new_ones(n, 1)

    def sum_by_node(values: Tensor, level: int) -> Tensor:
        return values.new_zeros(1 << level, values.shape[1]).index_add_(0, nodes, values)

    for level in range(n.bit_length() - 2):
        points -= (sum_by_node(points, level) / sum_by_node(ones, level)).index_select(0, nodes)
        axes = sum_by_node(points.square(), level).argmax(1, keepdim=True)
        nodes = 2 * nodes + (points.gather(1, axes.index_select(0, nodes))[:, 0] > 0)
    return nodes.argsort(stable=True).argsort()
