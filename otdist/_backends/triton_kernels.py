"""Fused reductions over cost tiles that exist only in registers.

An operand is the tuple ``(points, norms, table_offsets)``. Points are float16 rows of length
``depth``, multiplied by ``2^14``. Both operands are padded to complete tiles, and padding has a
potential that excludes it from every result, so no load is masked.

Each program reduces one block of rows over every ``split_count``-th tile of columns.
"""

import triton
import triton.language as tl

_LOG2E = tl.constexpr(1.4426950408889634)
_OPERAND_SCALE = tl.constexpr(2.0**14)
_PRODUCT_SCALE = tl.constexpr(2.0**-28)
_LARGE = tl.constexpr(3e38)


@triton.jit
def _get_row_block(split_count, ROWS: tl.constexpr):
    """Return the program's first row and its split.

    Adjacent programs share a row block, so the rows in use at one time fit the L2 cache.
    """
    return (tl.program_id(0) // split_count) * ROWS, tl.program_id(0) % split_count


@triton.jit
def _compute_ground(
    left,
    right,
    first_row,
    first_column,
    depth,
    P: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Return the ground term of one tile."""
    rows, columns, offsets = tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.arange(0, STEP)
    x = left[0] + tl.cast(first_row, tl.int64) * depth
    y = right[0] + tl.cast(first_column, tl.int64) * depth
    x_offsets = rows[:, None] * depth + offsets[None, :]
    y_offsets = columns[None, :] * depth + offsets[:, None]
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, STEP):
        products = tl.dot(tl.load(x + start + x_offsets), tl.load(y + start + y_offsets), products)
    tile = products * (-2 * _PRODUCT_SCALE)
    if P == 1:
        row_norms = tl.load(left[1] + first_row + rows)
        tile += row_norms[:, None] + tl.load(right[1] + first_column + columns)[None, :]
        tile = tl.sqrt_rn(tl.maximum(tile, 0.0))
    return tile


@triton.jit
def _reduce_costs(ground, left, right, table, g, first_row, first_column, LABELS: tl.constexpr):
    """Return ``C - g`` for one tile, given its ground term.

    ``LABELS`` is "none", "tile" if each tile has one pair of classes, or "entry".
    """
    columns = first_column + tl.arange(0, ground.shape[1])
    shift = tl.load(g + columns)
    if LABELS == "tile":
        shift -= tl.load(table + tl.load(left[2] + first_row) + tl.load(right[2] + first_column))
    if LABELS == "entry":
        row_offsets = tl.load(left[2] + first_row + tl.arange(0, ground.shape[0]))
        ground += tl.load(table + (row_offsets[:, None] + tl.load(right[2] + columns)[None, :]))
    return ground - shift[None, :]


@triton.jit(do_not_specialize=["tile_count", "split_count"])
def screen(
    left,
    right,
    table,
    depth,
    tile_count,
    split_count,
    f,
    g,
    jitter_factors,  # one vector for the rows and one for the columns
    jitter_size,
    minima,  # (n, split_count, LANES)
    indices,  # (n, split_count, LANES) int32
    excluded_minima,  # (n, split_count)
    LANES: tl.constexpr,
    JITTER: tl.constexpr,
    P: tl.constexpr,
    LABELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Find the minimum of ``C - f - g`` in each lane of each row, and that of all other entries.

    A lane is the columns of one split whose index is the same modulo ``LANES``. Tensor cores leave
    such columns in one thread, so the loop needs no communication between threads.
    """
    LANE_SIZE: tl.constexpr = COLUMNS // LANES
    first_row, split = _get_row_block(split_count, ROWS)
    rows = first_row + tl.arange(0, ROWS)
    row_potentials = tl.load(f + rows)[:, None]
    index_in_lane = (tl.arange(0, COLUMNS) // LANES)[None, :]
    best = tl.full((ROWS, LANES), _LARGE, tl.float32)
    second = tl.full((ROWS, LANES), _LARGE, tl.float32)
    best_tile = tl.zeros((ROWS, LANES), tl.int32)
    for tile_index in range(split, tile_count, split_count):
        first_column = tile_index * COLUMNS
        tile = _compute_ground(left, right, first_row, first_column, depth, P, ROWS, COLUMNS, STEP)
        tile = _reduce_costs(tile, left, right, table, g, first_row, first_column, LABELS)
        tile -= row_potentials
        if JITTER:
            column_factors = tl.load(jitter_factors[1] + first_column + tl.arange(0, COLUMNS))
            noise = tl.load(jitter_factors[0] + rows)[:, None] * column_factors[None, :]
            tile += jitter_size * (noise - tl.floor(noise))
        # The index replaces the lowest mantissa bits, so a minimum also identifies its column.
        bits = (tile.to(tl.int32, bitcast=True) & -LANE_SIZE) | index_in_lane
        keys = tl.reshape(bits.to(tl.float32, bitcast=True), (ROWS, LANE_SIZE, LANES))
        tile_best = tl.min(keys, 1)
        tile_second = tl.min(tl.where(keys == tile_best[:, None, :], _LARGE, keys), 1)
        second = tl.minimum(tl.minimum(second, tile_second), tl.maximum(best, tile_best))
        best_tile = tl.where(tile_best < best, tile_index, best_tile)
        best = tl.minimum(best, tile_best)
    lanes = tl.arange(0, LANES)[None, :]
    slots = rows.to(tl.int64) * split_count + split
    column_in_tile = (best.to(tl.int32, bitcast=True) & (LANE_SIZE - 1)) * LANES + lanes
    tl.store(minima + slots[:, None] * LANES + lanes, best)
    tl.store(indices + slots[:, None] * LANES + lanes, best_tile * COLUMNS + column_in_tile)
    tl.store(excluded_minima + slots, tl.min(second, 1))


@triton.jit(do_not_specialize=["tile_count", "split_count"])
def softmin(
    left,
    right,
    table,
    depth,
    tile_count,
    split_count,
    g,
    inverse_epsilon,
    partial_results,  # (n, split_count)
    P: tl.constexpr,
    LABELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Compute ``-epsilon * log(sum(exp((g - C) / epsilon)))`` over each split of each row."""
    first_row, split = _get_row_block(split_count, ROWS)
    minimum = tl.full((ROWS,), _LARGE, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    rate = inverse_epsilon * _LOG2E
    for tile_index in range(split, tile_count, split_count):
        first_column = tile_index * COLUMNS
        tile = _compute_ground(left, right, first_row, first_column, depth, P, ROWS, COLUMNS, STEP)
        tile = _reduce_costs(tile, left, right, table, g, first_row, first_column, LABELS)
        new_minimum = tl.minimum(minimum, tl.min(tile, 1))
        total *= tl.exp2((new_minimum - minimum) * rate)
        total += tl.sum(tl.exp2((new_minimum[:, None] - tile) * rate), 1)
        minimum = new_minimum
    slots = (first_row + tl.arange(0, ROWS)).to(tl.int64) * split_count + split
    tl.store(partial_results + slots, minimum - tl.log2(total) / rate)


@triton.jit(do_not_specialize=["tile_count", "split_count"])
def apply(
    left,
    right,
    table,
    depth,
    tile_count,
    split_count,
    f,
    g,
    inverse_epsilon,
    matrix,  # float16 high and low parts, each (m, width) and multiplied by 2^14
    product,  # (n, width) zeros
    width,  # a multiple of STRIP
    STRIP: tl.constexpr,
    SLOPES: tl.constexpr,
    P: tl.constexpr,
    LABELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Add ``exp((f + g - C) / epsilon) @ matrix`` to ``product``."""
    first_row, split = _get_row_block(split_count, ROWS)
    rows, strip = tl.arange(0, ROWS), tl.arange(0, STRIP)[None, :]
    row_potentials = tl.load(f + first_row + rows)[:, None]
    output = product + tl.cast(first_row, tl.int64) * width
    matrix_offsets = tl.arange(0, COLUMNS)[:, None] * width + strip
    for tile_index in range(split, tile_count, split_count):
        first_column = tile_index * COLUMNS
        ground = _compute_ground(
            left, right, first_row, first_column, depth, P, ROWS, COLUMNS, STEP
        )
        tile = _reduce_costs(ground, left, right, table, g, first_row, first_column, LABELS)
        plan = tl.exp2(tl.minimum((row_potentials - tile) * (inverse_epsilon * _LOG2E), 40.0))
        if SLOPES:
            plan = tl.where(ground > 0, plan / tl.maximum(ground, 1e-20), 0.0)
        # Each row is scaled into float16's range, then split like the other operands.
        row_maxima = tl.maximum(tl.max(plan, 1), 1e-25)[:, None]
        plan *= _OPERAND_SCALE / row_maxima
        plan_high = plan.to(tl.float16)
        plan_low = (plan - plan_high.to(tl.float32)).to(tl.float16)
        for start in range(0, width, STRIP):
            base = tl.cast(first_column, tl.int64) * width + start
            matrix_high = tl.load(matrix[0] + base + matrix_offsets)
            part = tl.dot(plan_high, tl.load(matrix[1] + base + matrix_offsets))
            part = tl.dot(plan_low, matrix_high, part)
            part = tl.dot(plan_high, matrix_high, part)
            pointers = output + start + (rows[:, None] * width + strip)
            tl.atomic_add(pointers, part * (row_maxima * _PRODUCT_SCALE), sem="relaxed")
