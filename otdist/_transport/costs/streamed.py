"""A cost whose dense reductions run on a backend, in memory that is linear in the points.

Backends work in low precision on scaled operands. This module converts to and from the cost's own
units, and subtracts the rounding error from every bound.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor

from otdist._backends import dispatch
from otdist._backends.base import (
    Backend,
    BackendUnavailableError,
    Block,
    Candidates,
    Jitter,
    Operand,
    Operands,
)
from otdist._backends.torch_backend import DifferenceBackend, TorchBackend
from otdist._data.measure import Measure
from otdist._numerics import error_bounds
from otdist._numerics.matmul import create_vector_product
from otdist._numerics.precision import TINY
from otdist._runtime.context import ExecutionContext
from otdist._runtime.memory import allocate
from otdist._transport.costs import pruning
from otdist._transport.costs.base import Kernel, Scalars
from otdist._transport.costs.couplings import GibbsCoupling
from otdist._transport.costs.point import PointCost

_T = TypeVar("_T")

# In fewer dimensions, tensor cores recompute a kernel entry faster than a GPU can read it.
_MIN_STORED_KERNEL_DIM = 128
# Products of two factors in [32, 64) have nearly uniform fractional parts, even in float32.
_JITTER_FACTOR = 32
# Keeps the sums of a recomputed kernel finite and positive in float64.
_MAX_LOG_SUM = 600


@dataclass(frozen=True)
class _LoadedBackend:
    """A backend with its operands. Each pair of tensors is for the rows, then the columns."""

    backend: Backend
    offsets: tuple[Tensor, Tensor]  # the part of the cost that the backend omits
    errors: tuple[Tensor, Tensor]  # the error of an entry is at most their sum
    shift_error: float  # the relative error of adding the table and a potential


class StreamedCost(PointCost):
    """Starts at the fastest precision level, and moves to a finer one when a solver asks.

    Attributes:
        backend_name: The first backend other than torch that ran a reduction, or ``"torch"``.
    """

    backend_name = "torch"
    _stored_kernel: Tensor | None = None

    def with_measures(self, left: Measure, right: Measure) -> "StreamedCost":
        """Return the same cost function between other measures with the same origin and classes."""
        context = self.context.without_ranks()
        return StreamedCost(left, right, self.p, context, self.table, self.table_error)

    def copy(
        self, context: ExecutionContext, measures: tuple[Measure, Measure] | None = None
    ) -> "StreamedCost":
        """Return an unsharded cost at the same precision level, without the loaded operands."""
        left, right = measures or (self.left, self.right)
        cost = StreamedCost(left, right, self.p, context.without_ranks(), self.table)
        cost._levels = self._levels
        return cost

    def increase_precision(self) -> bool:
        if len(self._levels) == 1:
            return False
        self._set_levels(self._levels[1:])
        return True

    def require_precision(self, dtype: torch.dtype) -> None:
        """Skip the levels that are less accurate than ``dtype``."""
        backend_class, current_dtype = self._levels[0]
        is_too_low = backend_class.is_low_precision or current_dtype.itemsize < dtype.itemsize
        if is_too_low and self.increase_precision():
            self.require_precision(dtype)

    def switch_to_stored_kernel(self) -> bool:
        """Leave Triton for a stored kernel if that fits and is faster. Return True if it did."""
        if self._levels[0].backend_class.name != "triton" or self.context.backend == "triton":
            return False
        levels = [level for level in self._levels if level.backend_class.name == "torch"]
        size = levels[0].dtype.itemsize * math.prod(self.shape)
        if self.dim < _MIN_STORED_KERNEL_DIM or size > self.context.get_storage_bytes():
            return False
        self._set_levels(levels)
        return True

    def release(self) -> None:
        vars(self).pop("_loaded", None)
        self._stored_kernel = None

    def prunes_columns(self) -> bool:
        """Return True if screening skips distant columns."""
        is_torch = self._levels[0].backend_class.name == "torch"
        return is_torch and self.a.is_cpu and pruning.is_worthwhile(self.shape, self.dim)

    def screen(
        self,
        f: Tensor,
        g: Tensor,
        k: int,
        transposes: tuple[bool, ...],
        jitter: float = 0.0,
        seed: int = 0,
    ) -> list[Candidates]:
        def run(loaded: _LoadedBackend) -> list[Candidates]:
            shifts = []
            for potential, offset, error in zip((f, g), loaded.offsets, loaded.errors, strict=True):
                shift = potential - offset + error
                shifts.append(self._to_backend(shift + loaded.shift_error * shift.abs()))
            tie_breaker = self._draw_jitter(jitter, seed) if jitter else None

            def convert(candidates: Candidates, transpose: bool) -> Candidates:
                parts = candidates.excluded_lower_bound[:, None], candidates.lower_bounds
                bounds = torch.cat(parts, 1).double() * self._cost_scale
                bounds *= 1 - loaded.shift_error * bounds.sign()
                bounds += (loaded.offsets[transpose] - loaded.errors[transpose] - jitter)[:, None]
                return Candidates(bounds[:, 0], candidates.indices, bounds[:, 1:])

            def screen_pruned(transpose: bool) -> Candidates:
                assert isinstance(loaded.backend, TorchBackend)
                blocks, pruned_bound = self._select_blocks(f if transpose else g, k, transpose)
                shift = shifts[not transpose]
                result = loaded.backend.screen_blocks(blocks, shift, k, tie_breaker, transpose)
                excluded_bound, indices, bounds = convert(result, transpose)
                return Candidates(excluded_bound.minimum(pruned_bound), indices, bounds)

            if self.prunes_columns():
                return list(map(screen_pruned, transposes))
            results = loaded.backend.screen(shifts[0], shifts[1], k, tie_breaker, transposes)
            return list(map(convert, results, transposes))

        return self._run_backend(run)

    def softmin(self, g: Tensor, epsilon: float, transpose: bool = False) -> Tensor:
        def run(loaded: _LoadedBackend) -> Tensor:
            shift = g - loaded.offsets[not transpose]
            maximum, scale = shift.max(), self._cost_scale
            f = loaded.backend.softmin(
                self._to_backend(shift - maximum), epsilon / scale, transpose
            )
            return f.double() * scale - maximum + loaded.offsets[transpose]

        return self._run_backend(run)

    def apply_kernel(
        self,
        f: Tensor,
        g: Tensor,
        epsilon: float,
        matrix: Tensor,
        transpose: bool,
        divide_by_distance: bool,
    ) -> Tensor:
        """Return the same as :meth:`Backend.apply_kernel`, with at least float32 accuracy."""
        self.require_precision(torch.float32)
        column_scales, scale = matrix.abs().amax(0).clamp_min(TINY), self._cost_scale

        def run(loaded: _LoadedBackend) -> Tensor:
            operand = (matrix / column_scales).to(self._levels[0].dtype)
            potentials = self._convert_potentials(f, g, transpose)
            return loaded.backend.apply_kernel(
                *potentials, epsilon / scale, operand, transpose, divide_by_distance
            )

        product = self._run_backend(run).double() * column_scales
        return product / scale if divide_by_distance else product

    def build_kernel(self, g: Tensor, epsilon: float) -> Kernel:
        weighted_g = g + epsilon * self.b.log()
        f = self.softmin(weighted_g, epsilon)
        if self._store_kernel(f, weighted_g, epsilon):
            multiply = self._multiply_stored_kernel
        else:

            def multiply(v: Tensor, transpose: bool) -> Tensor:
                outer, inner = (weighted_g, f) if transpose else (f, weighted_g)
                minima = self.softmin(inner + epsilon * v.log(), epsilon, transpose)
                return ((outer - minima) / epsilon).clamp_(-_MAX_LOG_SUM, _MAX_LOG_SUM).exp_()

        products = partial(multiply, transpose=False), partial(multiply, transpose=True)
        return Kernel(f, g, epsilon, *products)

    def build_plan(self, kernel: Kernel, f: Tensor, g: Tensor) -> GibbsCoupling:
        return GibbsCoupling(self, f, g, kernel.epsilon)

    def estimate_entropic_error(self, epsilon: float, value: Scalars = 0.0) -> Scalars:
        backend_class, dtype = self._levels[0]
        worst_case = self._ground_error * self._mean_squared_norms + 2 * self._underflow_error
        if backend_class is DifferenceBackend:
            ground_error = 0.0
        elif self.p == 1:
            ground_error = math.sqrt(2 * worst_case)
        elif backend_class.has_biased_error:
            ground_error = worst_case
        else:
            relative_error = error_bounds.estimate_mean_ground_error(self.dim, dtype)
            ground_error = relative_error * self._mean_squared_norms
        return error_bounds.estimate_entropic_error(ground_error, value, epsilon, dtype)

    def _store_kernel(self, f: Tensor, g: Tensor, epsilon: float) -> bool:
        potentials = self._convert_potentials(f, g, False)
        backend = self._loaded.backend
        self._stored_kernel = backend.store_kernel(*potentials, epsilon / self._cost_scale)
        return self._stored_kernel is not None

    def _multiply_stored_kernel(self, v: Tensor, transpose: bool) -> Tensor:
        assert self._stored_kernel is not None
        kernel = self._stored_kernel.T if transpose else self._stored_kernel
        return create_vector_product(kernel)(v.to(kernel.dtype)).double()

    def _select_blocks(self, g: Tensor, k: int, transpose: bool) -> tuple[list[Block], Tensor]:
        rows, columns = (self.right, self.left) if transpose else (self.left, self.right)
        table = self.table.T if transpose and self.table is not None else self.table
        return pruning.select_blocks(rows, columns, table, self.p, g, k, self.context)

    def _draw_jitter(self, size: float, seed: int) -> Jitter:
        generator = torch.Generator().manual_seed(seed)
        draws = 1 + torch.rand(sum(self.shape), generator=generator, device="cpu")
        factors = _JITTER_FACTOR * draws.to(self.a.device, self._levels[0].dtype, non_blocking=True)
        return Jitter(size / self._cost_scale, *factors.split(self.shape))

    def _run_backend(self, run: Callable[[_LoadedBackend], _T]) -> _T:
        """Return ``run(backend)``, falling back to torch if the backend cannot be compiled."""
        name = self._levels[0].backend_class.name
        try:
            result = run(self._loaded)
        except BackendUnavailableError as error:
            dispatch.mark_unavailable(name, error)
            context = replace(self.context, backend="torch")
            self._set_levels(
                dispatch.list_precision_levels(math.prod(self.shape), self.dim, context)
            )
            return run(self._loaded)
        if self.backend_name == "torch":
            self.backend_name = name
        return result

    def _set_levels(self, levels: list[dispatch.PrecisionLevel]) -> None:
        self._levels = levels
        self.release()

    def _to_backend(self, values: Tensor) -> Tensor:
        return (values / self._cost_scale).to(self._levels[0].dtype)

    def _convert_potentials(self, f: Tensor, g: Tensor, transpose: bool) -> tuple[Tensor, Tensor]:
        f, g = f - self._loaded.offsets[transpose], g - self._loaded.offsets[not transpose]
        maximum = g.max()
        return self._to_backend(f + maximum), self._to_backend(g - maximum)

    @cached_property
    def _levels(self) -> list[dispatch.PrecisionLevel]:
        """The current precision level, then the finer ones."""
        return dispatch.list_precision_levels(math.prod(self.shape), self.dim, self.context)

    @cached_property
    def _length_scale(self) -> float:
        """A power of two that brings the points and the table near 1, far from float32's limits."""
        maxima = [measure.squared_norms.max().sqrt() for measure in (self.left, self.right)]
        if self.table is not None:
            maxima.append(self.table.max() ** (1 / self.p))
        return 2.0 ** math.frexp(float(torch.stack(maxima).max()))[1]

    @property
    def _cost_scale(self) -> float:
        return self._length_scale**self.p

    @cached_property
    def _mean_squared_norms(self) -> float:
        return float(self.a @ self.left.squared_norms + self.b @ self.right.squared_norms)

    @property
    def _ground_error(self) -> float:
        backend_class, dtype = self._levels[0]
        product_error = backend_class.bound_product_error(self.dim, dtype)
        return error_bounds.bound_ground_error(product_error, self.dim, dtype)

    @property
    def _underflow_error(self) -> float:
        """The most that underflow in one point adds to a squared distance."""
        backend_class, dtype = self._levels[0]
        per_coordinate = max(backend_class.underflow_error, torch.finfo(dtype).tiny)
        return self.dim * per_coordinate * self._length_scale**2

    @cached_property
    def _loaded(self) -> _LoadedBackend:
        (backend_class, dtype), scale = self._levels[0], self._length_scale
        uses_differences = backend_class is DifferenceBackend
        omits_norms = self.p == 2 and not uses_differences
        operands, offsets, errors = [], [], []
        for measure in (self.left, self.right):
            points = allocate((len(measure), self.dim), dtype, self.a.device)
            for rows in self.context.split_chunks(len(points), 8 * self.dim):
                source = measure.features[rows] if uses_differences else measure.get_points(rows)
                torch.mul(source.double(), 1 / scale, out=points[rows])
            error = self._ground_error * measure.squared_norms + self._underflow_error
            # A square root does not separate by point, so at p = 1 the norms carry the error.
            squared_norms = ((measure.squared_norms - error) / scale**2).to(dtype)
            operands.append(Operand(points, squared_norms, measure.class_index))
            offsets.append(measure.squared_norms * omits_norms)
            errors.append(error * omits_norms)
        shift_error = error_bounds.bound_shift_error(
            self.dim, dtype, is_accumulated=uses_differences or self.prunes_columns()
        )
        table = None if self.table is None else self._to_backend(self.table * (1 - shift_error))
        backend = backend_class(Operands(operands[0], operands[1], table, self.p), self.context)
        return _LoadedBackend(
            backend, (offsets[0], offsets[1]), (errors[0], errors[1]), shift_error
        )
