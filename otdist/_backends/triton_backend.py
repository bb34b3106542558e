"""The Triton backend: tensor-core products, with nothing of size ``n x m`` ever stored."""

import contextlib
import importlib
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from otdist._backends.base import (
    Backend,
    BackendUnavailableError,
    Candidates,
    Jitter,
    Operand,
    Operands,
)
from otdist._numerics import error_bounds
from otdist._runtime.context import ExecutionContext

#: Rows and columns of a tile, warps and pipeline stages, by kernel and by ``STEP``: the number of
#: coordinates in one step of the product. Each fits the 99 KiB of shared memory of sm_89.
TILES = {
    ("screen", 16): (128, 128, 8, 2),
    ("screen", 64): (128, 128, 8, 3),
    ("softmin", 16): (128, 128, 8, 2),
    ("softmin", 64): (128, 128, 8, 3),
    ("apply", 16): (64, 128, 4, 2),
    ("apply", 64): (128, 128, 8, 2),
}
#: Compute capabilities, by major version, with 227 KiB of shared memory per multiprocessor.
LARGE_MEMORY_CAPABILITIES = 9, 10

_PADDING_MULTIPLE = 128  # Every tile dimension divides it.
_OPERAND_SCALE = 2.0**14  # Moves values of up to 1 to the top of float16's range.
_PADDING_POTENTIAL = -1e30
_MIN_PROGRAM_COUNT = 1024  # Fills any GPU several times.
# With 8 splits, the rows that running programs read fit in the L2 cache, and a row has 64 lanes.
_MIN_SPLIT_COUNT = 8
# From this mean class size, padding each class to complete tiles costs less than a table lookup
# for each entry, and a class is spread over every split.
_MIN_ALIGNED_CLASS_SIZE = _MIN_SPLIT_COUNT * _PADDING_MULTIPLE


def launch_kernel(
    name: str, program_count: int, device: torch.device, *arguments: Any, **options: Any
) -> None:
    """Launch the kernel ``name``, given as ``module.function`` within this package.

    Raises:
        BackendUnavailableError: If the kernel cannot be compiled or launched.
    """
    module, function = name.split(".")
    try:
        kernel = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            kernel[(program_count,)](*arguments, **options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The compiler, the assembler and the driver raise different types.
        raise BackendUnavailableError(f"{type(error).__name__}: {error}") from error


def is_interpreted() -> bool:
    """Return True if kernels run in Triton's interpreter, which runs one program at a time."""
    from triton import knobs

    return bool(knobs.runtime.interpret)


@dataclass(frozen=True)
class _PackedOperand:
    """An operand in the kernels' layout.

    Screening keeps one entry per lane, so the points are shuffled: in sorted data, the neighbors
    of a row would share a few lanes.
    """

    positions: Tensor  # (n,) the position of each point
    indices: Tensor  # (padded,) the point at each position, or 0 for padding
    fields: tuple[Tensor, Tensor, Tensor]  # points, norms, table offsets

    @classmethod
    def build(
        cls,
        operand: Operand,
        parts: str,
        table_stride: int,
        aligned_class_count: int,
        context: ExecutionContext,
    ) -> "_PackedOperand":
        """Convert ``operand`` to float16.

        Args:
            parts: The layout of a row: ``h`` is the float16 value and ``l`` its rounding error.
            aligned_class_count: If nonzero, each of this many classes starts a new tile.
        """
        (n, d), device = operand.points.shape, operand.points.device
        positions, padded_count = _assign_positions(operand.class_index, aligned_class_count)
        indices = positions.new_zeros(padded_count)
        indices[positions] = torch.arange(n, device=device)
        depth = len(parts) * d
        depth += -depth % _choose_step(depth)
        points = torch.zeros(padded_count, depth, dtype=torch.float16, device=device)
        for chunk in context.split_chunks(padded_count, 16 * d):
            split = dict(
                zip("hl", _split(operand.points[indices[chunk]], "l" in parts), strict=False)
            )
            for index, part in enumerate(parts):
                points[chunk, index * d : (index + 1) * d] = split[part]
        table_offsets = (operand.class_index[indices] * table_stride).int()
        return cls(positions, indices, (points, operand.squared_norms[indices], table_offsets))

    def pack(self, values: Tensor, padding: float = _PADDING_POTENTIAL) -> Tensor:
        packed = values.new_full((len(self.indices), *values.shape[1:]), padding)
        return packed.index_copy_(0, self.positions, values)

    def unpack(self, packed: Tensor) -> Tensor:
        return packed.index_select(0, self.positions)


def _assign_positions(classes: Tensor, aligned_class_count: int) -> tuple[Tensor, int]:
    """Return a random position for each point, and the number of positions with padding."""
    n, device = len(classes), classes.device
    order = torch.randperm(n, generator=torch.Generator(device).manual_seed(n), device=device)
    if not aligned_class_count:
        return order, n + -n % _PADDING_MULTIPLE
    sorted_classes, by_class = classes[order].sort(stable=True)
    boundaries = torch.arange(aligned_class_count + 1, device=device)
    padding = -torch.searchsorted(sorted_classes, boundaries).diff() % _PADDING_MULTIPLE
    positions = torch.arange(n, device=device) + (padding.cumsum(0) - padding)[sorted_classes]
    return torch.empty_like(order).index_copy_(0, order[by_class], positions), n + int(
        padding.sum()
    )


def _split(values: Tensor, needs_low_part: bool = True) -> tuple[Tensor, ...]:
    """Scale float32 ``values``, and return them in float16, then their rounding errors."""
    scaled = values * _OPERAND_SCALE
    high = scaled.half()
    return (high, scaled.sub_(high).half()) if needs_low_part else (high,)


def _choose_step(depth: int) -> int:
    return 64 if depth > 48 else 16


def get_kernel_options(kernel: str, p: int, labels: str, step: int, major: int) -> dict[str, Any]:
    """Return the compile-time options of a kernel on compute capability ``major``."""
    tile = zip(("ROWS", "COLUMNS", "num_warps", "num_stages"), TILES[kernel, step], strict=True)
    options: dict[str, Any] = {"P": p, "LABELS": labels, "STEP": step, **dict(tile)}
    has_large_memory = major in LARGE_MEMORY_CAPABILITIES
    if kernel == "apply":
        options["STRIP"] = 32
        if has_large_memory and step == 64:
            options |= {"STRIP": 64, "num_stages": 3}
    elif labels == "entry":  # The table lookups would spill registers at the full width.
        options["COLUMNS"] //= 2
    elif has_large_memory and p == 2:
        # Two programs then share a multiprocessor, so one multiplies while the other reduces.
        options["maxnreg"] = 128
    return options


class TritonBackend(Backend):
    """Float32 accuracy from three float16 products: low by high, high by low, and high by high."""

    name = "triton"
    has_biased_error = True
    underflow_error = error_bounds.FLOAT16_UNDERFLOW_ERROR
    # The small terms come first, because tensor cores truncate as they accumulate.
    _PARTS: ClassVar[tuple[str, str]] = "lhh", "hlh"

    def __init__(self, operands: Operands, context: ExecutionContext) -> None:
        super().__init__(operands, context)
        left, right, table = operands.left, operands.right, operands.table
        labels, class_counts = "none", (0, 0)
        if table is not None:
            mean_class_size = min(len(left.points) / len(table), len(right.points) / table.shape[1])
            labels = "tile" if mean_class_size >= _MIN_ALIGNED_CLASS_SIZE else "entry"
            if labels == "tile":
                class_counts = len(table), table.shape[1]
        table_stride = 0 if table is None else table.shape[1]
        self._packed = (
            _PackedOperand.build(left, self._PARTS[0], table_stride, class_counts[0], context),
            _PackedOperand.build(right, self._PARTS[1], 1, class_counts[1], context),
        )
        self._table = left.squared_norms if table is None else table.contiguous()
        self._depth = self._packed[0].fields[0].shape[1]
        device, step = left.points.device, _choose_step(self._depth)
        major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
        self._options = {
            kernel: get_kernel_options(kernel, operands.p, labels, step, major)
            for kernel in ("screen", "softmin", "apply")
        }

    @classmethod
    def bound_product_error(cls, dim: int, dtype: torch.dtype) -> float:
        return error_bounds.bound_split_product_error(dim)

    def screen(
        self, f: Tensor, g: Tensor, k: int, jitter: Jitter | None, transposes: tuple[bool, ...]
    ) -> list[Candidates]:
        return [
            self._screen(g, f, k, jitter and jitter.orient(True), True)
            if transpose
            else self._screen(f, g, k, jitter, False)
            for transpose in transposes
        ]

    def _screen(
        self, f: Tensor, g: Tensor, k: int, jitter: Jitter | None, transpose: bool
    ) -> Candidates:
        rows, columns = self._packed[transpose], self._packed[not transpose]
        split_count = self._count_splits("screen", transpose)
        lane_count = 8 if split_count >= _MIN_SPLIT_COUNT else 64
        minima = f.new_empty(len(rows.indices), split_count * lane_count)
        positions = torch.empty_like(minima, dtype=torch.int32)
        excluded_minima = f.new_empty(len(minima), split_count)
        potentials = rows.pack(f, 0), columns.pack(g)
        jitter_factors = potentials
        if jitter is not None:
            jitter_factors = rows.pack(jitter.left, 0), columns.pack(jitter.right, 0)
        self._launch(
            "screen",
            transpose,
            *potentials,
            jitter_factors,
            0.0 if jitter is None else float(jitter.size),
            *(minima, positions, excluded_minima),
            LANES=lane_count,
            JITTER=jitter is not None,
        )
        best = Candidates(excluded_minima.amin(1), positions, minima).keep_smallest(min(k, len(g)))
        reduced = rows.unpack(torch.cat([best.excluded_lower_bound[:, None], best.lower_bounds], 1))
        error = error_bounds.bound_screening_key_error(reduced, f[:, None])
        bounds = reduced + f[:, None] - error
        return Candidates(bounds[:, 0], columns.indices[rows.unpack(best.indices)], bounds[:, 1:])

    def softmin(self, g: Tensor, epsilon: float, transpose: bool) -> Tensor:
        rows, columns = self._packed[transpose], self._packed[not transpose]
        parts = g.new_empty(len(rows.indices), self._count_splits("softmin", transpose))
        self._launch("softmin", transpose, columns.pack(g), 1 / epsilon, parts)
        minima = parts.amin(1)
        totals = parts.sub_(minima[:, None]).div_(-epsilon).exp_().sum(1)
        return rows.unpack(minima.sub_(totals.log_(), alpha=epsilon))

    def apply_kernel(
        self,
        f: Tensor,
        g: Tensor,
        epsilon: float,
        matrix: Tensor,
        transpose: bool,
        divide_by_distance: bool,
    ) -> Tensor:
        rows, columns = self._packed[transpose], self._packed[not transpose]
        column_count, strip = matrix.shape[1], self._options["apply"]["STRIP"]
        padded = torch.nn.functional.pad(columns.pack(matrix, 0), (0, -column_count % strip))
        product = padded.new_zeros(len(rows.indices), padded.shape[1])
        self._launch(
            "apply",
            transpose,
            *(rows.pack(f), columns.pack(g), 1 / epsilon),
            *(_split(padded), product, padded.shape[1]),
            SLOPES=divide_by_distance,
        )
        return rows.unpack(product[:, :column_count])

    def _count_tiles(self, kernel: str, transpose: bool) -> tuple[int, int]:
        """Return the number of tiles along the rows and along the columns."""
        row_count, column_count = (self._options[kernel][name] for name in ("ROWS", "COLUMNS"))
        return (
            len(self._packed[transpose].indices) // row_count,
            len(self._packed[not transpose].indices) // column_count,
        )

    def _count_splits(self, kernel: str, transpose: bool) -> int:
        block_count, tile_count = self._count_tiles(kernel, transpose)
        return min(max(-(-_MIN_PROGRAM_COUNT // block_count), _MIN_SPLIT_COUNT), tile_count)

    def _launch(self, kernel: str, transpose: bool, *arguments: Any, **options: Any) -> None:
        block_count, tile_count = self._count_tiles(kernel, transpose)
        split_count = self._count_splits(kernel, transpose)
        launch_kernel(
            f"triton_kernels.{kernel}",
            block_count * split_count,
            self._table.device,
            *(self._packed[transpose].fields, self._packed[not transpose].fields),
            *(self._table, self._depth, tile_count, split_count, *arguments),
            **self._options[kernel],
            **options,
        )


class HalfTritonBackend(TritonBackend):
    """A single float16 product."""

    is_low_precision = True
    _PARTS = "h", "h"

    @classmethod
    def bound_product_error(cls, dim: int, dtype: torch.dtype) -> float:
        return error_bounds.bound_float16_product_error(dim)
