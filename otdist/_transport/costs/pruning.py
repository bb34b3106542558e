"""Excluding distant columns from a screening pass, for a cell of nearby rows at a time.

In a cell with center ``c``, let ``h`` be the reduced costs ``C - g`` of the point ``c``, and ``z``
the column where they are smallest. For ``p = 2`` and a row ``x = c + u``,

    (C - g)[x, j] = h[j] - 2 <u, y[j] - z> + |x - z|² - |c - z|².

The last two terms do not depend on ``j``, and the inner product is at most the cell's radius times
``|y[j] - z|``. That gives each column an interval which holds for every row of the cell. For
``p = 1`` the interval is ``h[j]`` plus or minus the radius. A column is excluded if its interval
lies above those of ``k`` others.
"""

import math

import torch
from torch import Tensor

from otdist._backends.base import Block
from otdist._data.measure import Measure, get_or_compute
from otdist._numerics.error_bounds import bound_pruning_error
from otdist._numerics.sparse import select_smallest
from otdist._runtime.context import ExecutionContext
from otdist._transport.costs.cells import assign_cells

#: With fewer pairs, finding the blocks takes longer than it saves.
MIN_PRUNED_PAIRS = 1 << 23
# Above this, the products dominate, so it is faster to compute them once for both directions.
_MAX_PRUNED_DIM = 64
# A smaller block takes less time than the overhead of its tensor operations.
_MIN_BLOCK_PAIRS = 1 << 20
# Above this fraction, gathering the remaining columns costs more than it saves.
_MAX_KEPT_FRACTION = 0.8


def is_worthwhile(shape: tuple[int, int], dim: int) -> bool:
    return dim <= _MAX_PRUNED_DIM and math.prod(shape) >= MIN_PRUNED_PAIRS


def select_blocks(
    left: Measure,
    right: Measure,
    table: Tensor | None,
    p: int,
    g: Tensor,
    k: int,
    context: ExecutionContext,
) -> tuple[list[Block], Tensor]:
    """Return blocks that hold the ``k`` smallest entries of each row of ``C - g``.

    Returns:
        The blocks, and for each row a lower bound on its entries outside them.
    """
    cell_count = min(math.isqrt(len(left)), len(left) * len(right) // _MIN_BLOCK_PAIRS + 1)
    cells = get_or_compute(
        left.cache,
        ("cells", cell_count),
        lambda: assign_cells(left, cell_count, torch.Generator().manual_seed(0), context),
    )
    x, y, sizes = left.get_points(), right.get_points(), cells.bincount()
    relative_error = bound_pruning_error(left.dim)
    centers = x.new_zeros(len(sizes), left.dim).index_add_(0, cells, x) / sizes[:, None]
    offsets = (x - centers[cells]).norm(dim=1) + relative_error * left.squared_norms.sqrt()
    radii = offsets.new_zeros(len(sizes)).scatter_reduce_(0, cells, offsets, "amax")[:, None]
    members = cells.argsort(stable=True).split(sizes.tolist())

    def bound_squared_distances(points: Tensor, sign: int) -> Tensor:
        factor = 1 + sign * relative_error
        squared = torch.addmm(factor * right.squared_norms, points, y.T, alpha=-2)
        return squared.add_(points.square().sum(1, keepdim=True), alpha=factor).clamp_min_(0)

    blocks: list[Block] = []
    thresholds, references = x.new_empty(len(sizes)), torch.empty_like(centers)
    for chunk in context.split_chunks(len(sizes), 16 * len(right)):
        reduced = bound_squared_distances(centers[chunk], -1)
        reduced = (reduced if p == 2 else reduced.sqrt_()).sub_(g + relative_error * g.abs())
        table_range: Tensor | float = 0.0
        if table is not None:
            lowest, highest = _bound_table_rows(table, left.class_index, members[chunk])
            reduced += lowest[:, right.class_index] * (1 - relative_error)
            table_range = (highest - lowest)[:, right.class_index]
        references[chunk] = y[select_smallest(reduced, 1)[1][:, 0]]
        margins = radii[chunk]
        if p == 2:
            margins = bound_squared_distances(references[chunk], 1).sqrt_().mul_(2 * margins)
        thresholds[chunk] = select_smallest((reduced + margins).add_(table_range), k)[0].amax(1)
        is_kept = reduced.sub_(margins) <= thresholds[chunk, None]
        for index, mask in enumerate(is_kept, chunk.start):
            columns = mask.nonzero()[:, 0]
            if len(columns) > _MAX_KEPT_FRACTION * len(right):
                thresholds[index] = torch.inf
                blocks.append(Block(members[index], slice(None)))
            else:
                blocks.append(Block(members[index], columns))
    bounds = thresholds[cells]
    if p == 2:
        to_row = (x - references[cells]).square_().sum(1)
        to_center = (centers - references).square_().sum(1)[cells]
        error = relative_error * (to_row + to_center + left.squared_norms)
        bounds += to_row - to_center - error
    return blocks, bounds


def _bound_table_rows(
    table: Tensor, classes: Tensor, members: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor]:
    """Return the minimum and maximum of each column of ``table`` over the classes in each cell."""
    lowest, highest = zip(
        *(table[classes[rows].unique()].aminmax(dim=0) for rows in members), strict=True
    )
    return torch.stack(lowest), torch.stack(highest)
