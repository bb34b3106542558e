"""The torch backend: tiles of matrix products, on any device."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from otdist._backends.base import Backend, Block, Candidates, Jitter, Operand, Operands
from otdist._numerics.error_bounds import bound_bfloat16_product_error
from otdist._numerics.matmul import compute_inner_products
from otdist._numerics.sparse import select_smallest
from otdist._runtime import progress
from otdist._runtime.context import ExecutionContext
from otdist._runtime.memory import allocate, split_range

_LOG2E = math.log2(math.e)
# Exponents stay above this fraction of the dtype's smallest, where exp2 and its products are fast.
_EXPONENT_RANGE_FRACTION = 0.68
# Prevents overflow for potentials that are far from converged.
_MAX_EXPONENT = 40
# A chunk of a transposed tile has at least this many rows, so that it reads complete cache lines.
_MIN_TRANSPOSED_CHUNK_ROWS = 128


class TorchBackend(Backend):
    """Stores the matrix if it fits the storage budget, and otherwise recomputes it tile by tile."""

    name = "torch"

    def __init__(self, operands: Operands, context: ExecutionContext) -> None:
        super().__init__(operands, context)
        points = operands.left.points
        self._dtype, self._device = points.dtype, points.device
        self._shape = len(points), len(operands.right.points)
        self._storage_size = context.get_storage_bytes() // self._dtype.itemsize
        self._stored_matrix: Tensor | None = None
        self._buffers: dict[str, Tensor] = {}
        self._min_exponent = _EXPONENT_RANGE_FRACTION * math.log2(torch.finfo(self._dtype).tiny)

    def screen(
        self, f: Tensor, g: Tensor, k: int, jitter: Jitter | None, transposes: tuple[bool, ...]
    ) -> list[Candidates]:
        results: dict[bool, dict[int, tuple[Tensor, Tensor]]] = {t: {} for t in transposes}
        for rows, columns, tile in self._iterate_tiles(False):
            views = ((tile, rows, columns, g), (tile.T, columns, rows, f))
            for transpose, by_start in results.items():
                view, lines, entries, shift = views[transpose]
                parts = []
                for chunk, costs, scratch in self._iterate_chunks(view):
                    reduced = torch.sub(costs, shift[entries], out=scratch)
                    if jitter is not None:
                        size, left, right = jitter.orient(transpose)
                        _add_jitter(reduced, Jitter(size, left[lines][chunk], right[entries]))
                    parts.append(select_smallest(reduced, k))
                values, indices = (torch.cat(part) for part in zip(*parts, strict=True))
                indices += entries.start
                if (previous := by_start.get(lines.start)) is not None:
                    values, selected = select_smallest(torch.cat([previous[0], values], 1), k)
                    indices = torch.cat([previous[1], indices], 1).gather(1, selected)
                by_start[lines.start] = values, indices
        return [
            _join_candidates(by_start.values(), self._shape[not transpose])
            for transpose, by_start in results.items()
        ]

    def screen_blocks(
        self, blocks: Sequence[Block], g: Tensor, k: int, jitter: Jitter | None, transpose: bool
    ) -> Candidates:
        """Return the ``k`` smallest entries of each row of ``C - g`` within its block.

        ``blocks`` partition the rows, and each has at least ``k`` columns, or all of them. Nothing
        is stored, so each chunk is selected from while it is still in the cache.
        """
        operands, parts = self.operands.orient(transpose), []
        for index, (rows, columns) in enumerate(blocks):
            progress.report("Dense pass", index / len(blocks))
            right, shift = operands.right.select(columns), -g[columns]
            classes = operands.left.class_index[rows]
            has_one_class = bool((classes == classes[0]).all())
            if operands.table is not None and has_one_class:
                shift += operands.table[classes[0], right.class_index]
            for chunk in self.context.split_chunks(len(rows), len(shift) * self._dtype.itemsize):
                left = operands.left.select(rows[chunk])
                reduced = self._compute_shifted_ground(left, right, shift)
                if operands.table is not None and not has_one_class:
                    reduced += operands.table[left.class_index][:, right.class_index]
                if jitter is not None:
                    size, row_factors, column_factors = jitter.orient(transpose)
                    factors = row_factors[rows[chunk]], column_factors[columns]
                    _add_jitter(reduced, Jitter(size, *factors))
                values, indices = select_smallest(reduced, k)
                parts.append((values, indices if isinstance(columns, slice) else columns[indices]))
        order = torch.cat([block.rows for block in blocks]).argsort()
        return Candidates(*(part[order] for part in _join_candidates(parts, len(g))))

    def _compute_shifted_ground(self, left: Operand, right: Operand, shift: Tensor) -> Tensor:
        if self.operands.p == 1:
            return self._compute_ground(left, right).add_(shift)
        output = self._get_buffer("chunk", (len(left.points), len(shift)))
        return torch.addmm(shift, left.points, right.points.T, alpha=-2, out=output)

    def softmin(self, g: Tensor, epsilon: float, transpose: bool) -> Tensor:
        minima = g.new_full((self._shape[transpose],), torch.inf)
        totals = torch.zeros_like(minima)
        for rows, columns, tile in self._iterate_tiles(transpose):
            for chunk, costs, scratch in self._iterate_chunks(tile):
                reduced = torch.sub(costs, g[columns], out=scratch)
                previous_minima, totals_chunk = minima[rows][chunk], totals[rows][chunk]
                new_minima = reduced.amin(1).minimum(previous_minima)
                terms = self._exponentiate(reduced.sub_(new_minima[:, None]), epsilon)
                totals_chunk.mul_(((new_minima - previous_minima) / epsilon).exp()).add_(
                    terms.sum(1)
                )
                previous_minima.copy_(new_minima)
        return minima - epsilon * totals.log()

    def apply_kernel(
        self,
        f: Tensor,
        g: Tensor,
        epsilon: float,
        matrix: Tensor,
        transpose: bool,
        divide_by_distance: bool,
    ) -> Tensor:
        product = matrix.new_zeros(len(f), matrix.shape[1])
        operands = self.operands.orient(transpose)
        for rows, columns, tile in self._iterate_tiles(transpose):
            for chunk, costs, scratch in self._iterate_chunks(tile):
                reduced = torch.sub(costs, g[columns], out=scratch).sub_(f[rows][chunk, None])
                kernel = self._exponentiate(reduced, epsilon)
                if divide_by_distance:
                    ground = costs
                    if operands.table is not None:
                        table = operands.table[operands.left.class_index[rows][chunk]]
                        ground = costs - table[:, operands.right.class_index[columns]]
                    kernel.div_(ground).masked_fill_(ground <= 0, 0)
                product[rows][chunk].addmm_(kernel, matrix[columns])
        return product

    def store_kernel(self, f: Tensor, g: Tensor, epsilon: float) -> Tensor | None:
        if math.prod(self._shape) > self._storage_size:
            return None
        kernel = self._get_buffer("kernel", self._shape)
        ((_, _, tile),) = self._iterate_tiles(False)
        for chunk, costs, _ in self._iterate_chunks(tile):
            self._exponentiate(torch.sub(costs, g, out=kernel[chunk]).sub_(f[chunk, None]), epsilon)
        return kernel

    def _exponentiate(self, reduced: Tensor, epsilon: float) -> Tensor:
        """Compute ``exp(-reduced / epsilon)``, in place."""
        return reduced.mul_(-_LOG2E / epsilon).clamp_(self._min_exponent, _MAX_EXPONENT).exp2_()

    def _iterate_tiles(self, transpose: bool) -> Iterator[tuple[slice, slice, Tensor]]:
        for rows, columns, tile in self._iterate_row_major_tiles():
            yield (columns, rows, tile.T) if transpose else (rows, columns, tile)

    def _iterate_row_major_tiles(self) -> Iterator[tuple[slice, slice, Tensor]]:
        n, m = self._shape
        if n * m <= self._storage_size:
            if self._stored_matrix is None:
                self._stored_matrix = self._compute_tile(slice(0, n), slice(0, m))
            yield slice(0, n), slice(0, m), self._stored_matrix
            return
        area = self._storage_size // 2
        width = min(m, max(math.isqrt(area), area // n))
        for rows in split_range(n, area // width):
            for columns in split_range(m, width):
                done = rows.start * m + (rows.stop - rows.start) * columns.start
                progress.report("Dense pass", done / (n * m))
                yield rows, columns, self._compute_tile(rows, columns)

    def _compute_tile(self, rows: slice, columns: slice) -> Tensor:
        (left, right), table = self._product_operands, self.operands.table
        n, m = rows.stop - rows.start, columns.stop - columns.start
        tile = self._get_buffer("tile", (n, m))
        area = self.context.chunk_bytes // self._dtype.itemsize
        width = min(m, max(2 * math.isqrt(area), area // n))
        for tile_columns in split_range(m, width):
            block_columns = slice(
                columns.start + tile_columns.start, columns.start + tile_columns.stop
            )
            by_class = None if table is None else table[:, right.class_index[block_columns]]
            for tile_rows in split_range(n, area // width):
                block_rows = slice(rows.start + tile_rows.start, rows.start + tile_rows.stop)
                block = self._compute_ground(left.select(block_rows), right.select(block_columns))
                if by_class is None:
                    tile[tile_rows, tile_columns] = block
                else:
                    labels = self._get_buffer("chunk", (len(block), block.shape[1]))
                    torch.index_select(by_class, 0, left.class_index[block_rows], out=labels)
                    torch.add(labels, block, out=tile[tile_rows, tile_columns])
        return tile

    @cached_property
    def _product_operands(self) -> tuple[Operand, Operand]:
        return self.operands.left, self.operands.right

    def _compute_ground(self, left: Operand, right: Operand) -> Tensor:
        block = compute_inner_products(-2 * left.points, right.points)
        if self.operands.p == 2:
            return block
        block = block.to(self._dtype).add_(left.squared_norms[:, None])
        return block.add_(right.squared_norms).clamp_min_(0).sqrt_()

    def _iterate_chunks(self, tile: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield chunks of rows, each with a scratch tensor of the same shape and layout."""
        n, m = tile.shape
        is_transposed = tile.stride(1) != 1
        chunk_rows = self.context.chunk_bytes // (m * tile.element_size())
        for chunk in split_range(n, max(chunk_rows, is_transposed * _MIN_TRANSPOSED_CHUNK_ROWS)):
            row_count = chunk.stop - chunk.start
            scratch = self._get_buffer("chunk", (m, row_count) if is_transposed else (row_count, m))
            yield chunk, tile[chunk], scratch.T if is_transposed else scratch

    def _get_buffer(self, name: str, shape: tuple[int, int]) -> Tensor:
        size = math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            self._buffers[name] = allocate((size + sum(shape),), self._dtype, self._device)
        return self._buffers[name][:size].view(shape)


def _add_jitter(reduced: Tensor, jitter: Jitter) -> None:
    reduced.add_((jitter.left[:, None] * jitter.right).frac_(), alpha=jitter.size)


def _join_candidates(parts: Iterable[tuple[Tensor, Tensor]], column_count: int) -> Candidates:
    """Concatenate the values and indices of the smallest entries of consecutive rows."""
    values, indices = (torch.cat(part) for part in zip(*parts, strict=True))
    return Candidates.from_smallest(values, indices, column_count)


class BfloatBackend(TorchBackend):
    """Products in bfloat16, which recent processors run four times as fast."""

    is_low_precision = has_biased_error = True

    @classmethod
    def bound_product_error(cls, dim: int, dtype: torch.dtype) -> float:
        return bound_bfloat16_product_error(dim)

    @cached_property
    def _product_operands(self) -> tuple[Operand, Operand]:
        left, right = (
            replace(operand, points=operand.points.bfloat16())
            for operand in (self.operands.left, self.operands.right)
        )
        return left, right


class DifferenceBackend(TorchBackend):
    """The most accurate backend: the ground term is ``|x - y|^p`` itself, from differences."""

    def _compute_ground(self, left: Operand, right: Operand) -> Tensor:
        mode = "donot_use_mm_for_euclid_dist"
        return torch.cdist(left.points, right.points, compute_mode=mode).pow_(self.operands.p)

    def _compute_shifted_ground(self, left: Operand, right: Operand, shift: Tensor) -> Tensor:
        return self._compute_ground(left, right).add_(shift)
