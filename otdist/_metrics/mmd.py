"""The maximum mean discrepancy."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from otdist._data.measure import Measure
from otdist._data.validation import check_between, check_choice
from otdist._gaussian.covariances import compute_unbiased_divisor
from otdist._metrics.inputs import prepare_measures
from otdist._numerics.precision import disable_autocast
from otdist._runtime.context import ExecutionContext
from otdist._runtime.memory import split_range
from otdist._runtime.progress import ProgressCounter

# The default bandwidth uses this many evenly spaced rows per input, which bounds its cost.
_MEDIAN_ROWS = 1024
# A squared distance below this fraction of the largest is the rounding error of duplicate rows.
_DUPLICATE_TOLERANCE = 1e-13
# exp is slow where its result is subnormal, from about -708.
_MIN_EXPONENT = -700
# A tile of kernel values and its two temporaries are float64.
_TILE_ENTRY_BYTES = 24

Kernel = Callable[[Tensor, Tensor], Tensor]


def mmd(
    a: Any,
    b: Any,
    *,
    kernel: str = "gaussian",
    bandwidth: float | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """Return the unbiased estimate of the squared MMD (Gretton et al., 2012).

    It is a float64 0-d tensor, differentiable in the features, and can be negative. Labels are
    ignored.

    Args:
        kernel: ``"gaussian"`` is ``exp(-|x - y|² / (2 bandwidth²))``, and ``"cubic"`` is the kernel
            of KID, ``(<x, y> / d + 1)³``.
        bandwidth: By default the median distance between distinct pooled rows, with no gradient.
    """
    check_choice(kernel, "kernel", ("gaussian", "cubic"))
    if bandwidth is not None:
        check_between(bandwidth, "bandwidth", 0, torch.inf)
        if kernel == "cubic":
            raise ValueError("the cubic kernel has no bandwidth")
    left, right = prepare_measures(a, b, device, use_labels=False)
    for name, measure in (("a", left), ("b", right)):
        if len(measure) < 2:
            raise ValueError(f"{name} has 1 row with weight, but the unbiased MMD needs two rows")

    def compute_mmd(context: ExecutionContext) -> Tensor:
        function: Kernel = _evaluate_cubic_kernel
        if kernel == "gaussian":
            function = _create_gaussian_kernel(left, right, bandwidth)
        left_term, right_term = (
            _sum_kernel(function, each, each, context) / compute_unbiased_divisor(each.mass)[0]
            for each in (left, right)
        )
        return left_term + right_term - 2 * _sum_kernel(function, left, right, context)

    with disable_autocast(left.mass.device):
        return ExecutionContext(left.mass.device).retry_on_out_of_memory(compute_mmd)


def _evaluate_cubic_kernel(x: Tensor, y: Tensor) -> Tensor:
    return torch.addmm(x.new_ones(()), x, y.T, alpha=1 / x.shape[1]).pow(3)


def _create_gaussian_kernel(a: Measure, b: Measure, bandwidth: float | None) -> Kernel:
    def compute_squared_distances(x: Tensor, y: Tensor) -> Tensor:
        x, y = x - a.origin, y - a.origin
        x_norms, y_norms = torch.linalg.vecdot(x, x), torch.linalg.vecdot(y, y)
        return torch.addmm(y_norms, x, y.T, alpha=-2).add_(x_norms[:, None])

    if bandwidth is None:
        samples = [each.features[:: math.ceil(len(each) / _MEDIAN_ROWS)] for each in (a, b)]
        pooled = torch.cat([sample.detach().double() for sample in samples])
        bandwidth = _compute_median_distance(compute_squared_distances(pooled, pooled))
    scale = -0.5 / bandwidth**2
    return lambda x, y: compute_squared_distances(x, y).mul_(scale).clamp_(_MIN_EXPONENT, 0).exp_()


def _compute_median_distance(squared_distances: Tensor) -> float:
    """Return the median over distinct rows, because many duplicates would make it 0, or else 1."""
    is_distinct = squared_distances > _DUPLICATE_TOLERANCE * squared_distances.max()
    values = squared_distances[is_distinct.triu_(1)]
    if not len(values):
        return 1.0
    middle_values = [values.kthvalue((len(values) + k) // 2).values for k in (1, 2)]
    return float(torch.stack(middle_values).sqrt().mean())


def _sum_kernel(kernel: Kernel, a: Measure, b: Measure, context: ExecutionContext) -> Tensor:
    """Return the weighted sum over pairs of rows, without the diagonal if ``b is a``."""
    tile_size = math.isqrt(context.chunk_bytes // _TILE_ENTRY_BYTES)
    tiles = [
        (rows, columns)
        for rows in split_range(len(a), tile_size)
        for columns in split_range(len(b), tile_size)
        if b is not a or columns.start >= rows.start
    ]

    def sum_tile(x: Tensor, y: Tensor, rows: slice, columns: slice) -> Tensor:
        values = kernel(x.double(), y.double())
        values = values.triu(1) if b is a and rows == columns else values
        return a.mass[rows] @ values @ b.mass[columns]

    needs_grad = torch.is_grad_enabled() and (a.features.requires_grad or b.features.requires_grad)
    total, counter = a.mass.new_zeros(()), ProgressCounter("MMD", len(tiles))
    for rows, columns in tiles:
        inputs = a.features[rows], b.features[columns], rows, columns
        total = total + (
            checkpoint(sum_tile, *inputs, use_reentrant=False) if needs_grad else sum_tile(*inputs)
        )
        counter.add()
    return 2 * total if b is a else total
