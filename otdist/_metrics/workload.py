"""Checks of a transport problem before it starts: size, duration, and agreement of ranks."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import torch

from otdist._data.measure import Measure
from otdist._numerics.matmul import compute_inner_products
from otdist._runtime import progress
from otdist._runtime.context import ExecutionContext
from otdist._runtime.distributed import Ranks
from otdist._runtime.files import compute_digest
from otdist._runtime.memory import check_free_memory

# Per row: its edges with their costs and indices, and the copies made in merging them.
_EDGE_BYTES_PER_ROW = 5000
# Per coordinate: a backend's operands, at most three float16 parts.
_OPERAND_BYTES = 6
# Per pair of classes: a few float64 copies of the table and its bounds.
_TABLE_BYTES_PER_PAIR = 80
# More pairs than this suggest that the labels are identifiers.
_MAX_CLASS_PAIRS = 100_000_000
# Ranks compare this many rows of each dataset, which detects a sharded or shuffled one.
_COMPARED_ROW_COUNT = 256

# A typical solve takes this many dense passes. In each, selecting edges takes as long as a product
# over this many columns.
_TYPICAL_PASS_COUNT, _SELECTION_DIM = 3, 200
# The operations of a Gaussian label distance, relative to the product of the two factors' sizes.
_TABLE_OPERATIONS = 6
# Fewer operations than this take a few seconds at most, so the device's speed is not measured.
_MIN_TIMED_OPERATIONS = 1e11
# Matrix sizes that reach the peak speed within milliseconds.
_TIMED_SIZES = {"cuda": (4096, torch.float16), "cpu": (1024, torch.float32)}


def check_same_on_all_ranks(measures: Sequence[Measure], options: Any, ranks: Ranks) -> None:
    if ranks.size > 1:
        tensors = [each for measure in measures for each in (measure.features, measure.class_index)]
        samples = [each[:: max(len(each) // _COMPARED_ROW_COUNT, 1)] for each in tensors]
        digest = compute_digest(repr(options), [list(each.shape) for each in tensors], *samples)
        if len(set(ranks.gather(lambda: digest))) > 1:
            raise ValueError(
                "the ranks of group have different data or options; pass all of a and b on each"
            )


def check_class_count(a: Measure, b: Measure) -> None:
    ka, kb = len(a.classes), len(b.classes)
    if ka * kb > _MAX_CLASS_PAIRS:
        raise ValueError(
            f"{ka} by {kb} classes is over the limit of {_MAX_CLASS_PAIRS:,} class pairs; "
            "are the labels row ids?"
        )
    description = f"a table of {ka:,} by {kb:,} classes"
    check_free_memory(_TABLE_BYTES_PER_PAIR * ka * kb, description, a.mass.device)


def check_transport_memory(a: Measure, b: Measure) -> None:
    check_class_count(a, b)
    check_free_memory(
        (len(a) + len(b)) * (_OPERAND_BYTES * a.dim + _EDGE_BYTES_PER_ROW)
        + _TABLE_BYTES_PER_PAIR * len(a.classes) * len(b.classes),
        f"transport between {len(a):,} and {len(b):,} rows of {a.dim:,} columns",
        a.mass.device,
        "pass samples= (--samples) to use fewer rows, or use the Fréchet distance",
    )


def announce_duration(
    a: Measure, b: Measure, has_gaussian_table: bool, context: ExecutionContext
) -> None:
    """Report the size and the estimated time of a long solve to the progress listener."""
    n, m, dim = len(a), len(b), a.dim
    if not progress.has_listener() or n * m * (dim + _SELECTION_DIM) < _MIN_TIMED_OPERATIONS:
        return
    product_count = 1 if 4 * n * m <= context.get_storage_bytes() else _TYPICAL_PASS_COUNT
    operations = 2.0 * n * m * (product_count * dim + _TYPICAL_PASS_COUNT * _SELECTION_DIM)
    if has_gaussian_table:
        left_rank, right_rank = (float(each.class_sizes.clamp_max(dim).sum()) for each in (a, b))
        operations += _TABLE_OPERATIONS * dim * left_rank * right_rank
    seconds = operations / _measure_flops(context.device) / context.ranks.size
    if seconds >= progress.MIN_ANNOUNCED_SECONDS:
        progress.announce(f"Transport between {n:,} and {m:,} rows of {dim:,} columns", seconds)


@functools.cache
def _measure_flops(device: torch.device) -> float:
    """Return the operations per second of a product, in the usual precision of a dense pass."""
    size, dtype = _TIMED_SIZES[device.type]
    matrix, times = torch.ones(size, size, dtype=dtype, device=device), []
    for _ in range(3):
        start = time.perf_counter()
        compute_inner_products(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
