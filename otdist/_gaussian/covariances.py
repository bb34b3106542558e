"""The float64 mean and covariance of each class, computed in batches of similar size."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from otdist._data.measure import Measure
from otdist._numerics.precision import TINY
from otdist._runtime.context import ExecutionContext
from otdist._runtime.memory import allocate, check_free_memory, split_range

# Up to this many padded rows, a second bucket costs more than the padding that it saves.
_SINGLE_BUCKET_ROWS = 256
# Sizes in a bucket differ by up to this ratio, and sizes up to the minimum share a bucket.
_BUCKET_RATIO, _MIN_BUCKET_SIZE = 1.3, 8
# One matrix of more rows than this saturates a CPU, so padding it to join a batch gains little.
_CPU_LARGE_SIZE, _CPU_LARGE_BUCKET_RATIO = 128, 1.04
# Each tile or merge costs dim² operations whatever its length, so it needs this many rows.
MIN_TILE_ROWS = 1024
# A covariance and the temporaries of its factorization are six float64 matrices.
_COVARIANCE_ENTRY_BYTES = 48
# Below these sizes, skipping the upper triangle of a Gram matrix saves less time than it costs.
_TRIANGLE_MIN_ROWS, _TRIANGLE_MIN_COLUMNS, _TRIANGLE_MIN_ENTRIES = 64, 128, 1 << 17
# Strips of about this width keep BLAS efficient. A matrix is split into 4 to 8 of them.
_STRIP_COLUMNS = 160
# The rounding error of BLAS on repeated rows grows linearly with their number, so it is given
# blocks of rows. With this many rows per column, combining the blocks adds little work.
_MIN_BLOCK_ROWS, _BLOCK_ROWS_PER_COLUMN = 64, 4


class ClassBatch:
    """Classes of a measure, padded to one length with rows of weight zero.

    Args:
        class_indices: Shape ``(batch,)``.
        row_indices: Shape ``(batch, row_count)``, or ``None`` if the measure has one class.
        weights: Shape ``(batch, row_count)``, each row's fraction of the mass of its class.

    Attributes:
        means: Shape ``(batch, dim)``, measured from the origin. :meth:`iterate_tiles` sets it.
        divisors: What the weighted covariances are divided by: 1 unless ``correction`` is 1.
    """

    means: Tensor

    def __init__(
        self,
        measure: Measure,
        class_indices: Tensor,
        row_indices: Tensor | None,
        weights: Tensor,
        correction: int,
    ) -> None:
        self.class_indices, self.row_count = class_indices, weights.shape[1]
        self._measure, self._row_indices, self._weights = measure, row_indices, weights
        self._is_uniform = measure.is_uniform and row_indices is None
        self.divisors: Tensor | float = 1 - correction / self.row_count
        if correction and not self._is_uniform:
            self.divisors = compute_unbiased_divisor(weights)

    def iterate_tiles(self, context: ExecutionContext, min_rows: int = 0) -> Iterator[Tensor]:
        """Yield ``(batch, rows, dim)`` tiles whose concatenation is a factor of each covariance.

        Classes of up to ``min_rows`` rows yield one tile, which has no additional rows.
        """
        row_bytes = 8 * len(self._weights) * self._measure.dim
        tile_rows = max(context.chunk_bytes // row_bytes, MIN_TILE_ROWS)
        if self.row_count <= max(tile_rows, min_rows):
            means, tile = self._center_rows(slice(None), self._weights)
            self.means = means.squeeze(1)
            yield tile
            return
        mass_parts, mean_parts = [], []
        for rows in split_range(self.row_count, tile_rows):
            mass = self._weights[:, rows].sum(1, keepdim=True)
            means, tile = self._center_rows(rows, self._weights[:, rows] / mass.clamp_min(TINY))
            mass_parts.append(mass)
            mean_parts.append(means)
            yield tile
        # Each tile is centered on its own mean, so a last tile adds the covariance of those means.
        tile_masses, tile_means = torch.cat(mass_parts, 1), torch.cat(mean_parts, 1)
        self.means = (tile_masses[..., None] * tile_means).sum(1)
        yield (tile_means - self.means[:, None]) * (tile_masses / self.divisors).sqrt()[..., None]

    def compute_covariances(self, context: ExecutionContext) -> Tensor:
        dim = self._measure.dim
        check_free_memory(
            _COVARIANCE_ENTRY_BYTES * len(self._weights) * dim * dim,
            f"a covariance of {dim:,} columns",
            context.device,
            "use an encoder with fewer features, or a smaller size=",
        )
        return functools.reduce(Tensor.add, map(compute_gram, self.iterate_tiles(context)))

    def _center_rows(self, rows: slice, mean_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the means of ``rows``, and the rows centered and scaled into a factor."""
        features = self._measure.features
        if self._row_indices is None:
            tile = features[None, rows].to(torch.float64, copy=True)
        else:
            indices = self._row_indices[:, rows]
            tile = features.index_select(0, indices.flatten()).double().view(*indices.shape, -1)
        tile.sub_(self._measure.origin)
        # The error bound needs torch's blocked sums. A product adds the rows one at a time.
        if self._is_uniform:
            means = tile.mean(1, keepdim=True)
            return means, tile.sub_(means).mul_((self.row_count * self.divisors) ** -0.5)
        means = (mean_weights[..., None] * tile).sum(1, keepdim=True)
        scales = (self._weights[:, rows] / self.divisors).sqrt_()
        return means, tile.sub_(means).mul_(scales[..., None])


def iterate_class_batches(
    measure: Measure, correction: int, context: ExecutionContext
) -> Iterator[ClassBatch]:
    """Yield batches that contain each class of ``measure`` once."""
    if len(measure.classes) == 1:
        yield ClassBatch(measure, measure.class_index[:1], None, measure.mass[None], correction)
        return
    sizes, batches = measure.class_sizes.tolist(), []
    for bucket in bucket_by_size(sizes, context.device):
        row_count = max(sizes[index] for index in bucket)
        # A batch may fill two chunks with float64 rows, which are then read in tiles.
        chunks = context.split_chunks(len(bucket), 4 * row_count * measure.dim)
        batches += [(bucket[chunk], row_count) for chunk in chunks]
    for class_indices, row_indices, mass in measure.pad_classes(batches):
        weights = mass / mass.sum(1, keepdim=True)
        yield ClassBatch(measure, class_indices, row_indices, weights, correction)


def bucket_by_size(sizes: Sequence[int], device: torch.device) -> list[list[int]]:
    """Group the indices of ``sizes`` so that padding a group to its maximum adds little work."""
    if len(sizes) * max(sizes) <= _SINGLE_BUCKET_ROWS:
        return [list(range(len(sizes)))]
    buckets: dict[float, list[int]] = defaultdict(list)
    for index, size in enumerate(sizes):
        is_large = size > _CPU_LARGE_SIZE and device.type == "cpu"
        ratio = _CPU_LARGE_BUCKET_RATIO if is_large else _BUCKET_RATIO
        buckets[ratio ** math.ceil(math.log(max(size, _MIN_BUCKET_SIZE), ratio))].append(index)
    return list(buckets.values())


def compute_mean_and_covariance(
    measure: Measure, correction: int, context: ExecutionContext
) -> tuple[Tensor, Tensor]:
    """Return the mean and covariance of a measure that has one class."""
    (batch,) = iterate_class_batches(measure, correction, context)
    covariances = context.retry_on_out_of_memory(batch.compute_covariances)
    return batch.means[0] + measure.origin, covariances[0]


def compute_unbiased_divisor(weights: Tensor) -> Tensor:
    """Return ``1 - sum(weights²)`` without cancellation: ``(n - 1) / n`` for equal weights."""
    largest, index = weights.max(-1, keepdim=True)
    # This is sum(w (1 - w)), where 1 - largest is the sum of the other weights.
    others = weights.scatter(-1, index, 0)
    return (others * (1 - others + largest)).sum(-1, keepdim=True)


def split_row_blocks(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Split ``(batch, row_count, dim)`` into ``(batch, blocks, rows, dim)`` and a remainder."""
    block_count = _count_row_blocks(rows)
    stop = rows.shape[1] // block_count * block_count
    return rows[:, :stop].unflatten(1, (block_count, -1)), rows[:, stop:]


def compute_gram(rows: Tensor) -> Tensor:
    """Return ``rows.mT @ rows`` for ``(batch, row_count, dim)`` rows."""
    _, row_count, dim = rows.shape
    is_thin = row_count < _TRIANGLE_MIN_ROWS or dim < _TRIANGLE_MIN_COLUMNS
    if is_thin or row_count * dim < _TRIANGLE_MIN_ENTRIES or rows.is_cuda:
        return rows.mT @ rows if _count_row_blocks(rows) == 1 else _BlockedGram.apply(rows, dim)
    return _BlockedGram.apply(rows, max(min(dim // 4, _STRIP_COLUMNS), dim // 8))


def _count_row_blocks(rows: Tensor) -> int:
    return max(rows.shape[1] // max(_MIN_BLOCK_ROWS, _BLOCK_ROWS_PER_COLUMN * rows.shape[2]), 1)


class _BlockedGram(torch.autograd.Function):
    """Computes strips of the lower triangle and mirrors them, because torch has no ``syrk``."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, strip_columns: int) -> Tensor:
        ctx.save_for_backward(rows)
        batch_size, _, dim = rows.shape
        blocks, remainder = split_row_blocks(rows)
        gram = allocate((batch_size, dim, dim), rows.dtype, rows.device)
        for columns in split_range(dim, strip_columns):
            strips = blocks[..., columns].mT @ blocks[..., : columns.stop]
            strip = strips[:, 0] if blocks.shape[1] == 1 else strips.sum(1)
            gram[:, columns, : columns.stop] = strip
            gram[:, : columns.start, columns] = strip[..., : columns.start].mT
        return gram.baddbmm_(remainder.mT, remainder) if remainder.shape[1] else gram

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (rows,) = ctx.saved_tensors
        return rows @ (grad + grad.mT), None
