"""The distance to expect from sampling alone, and p-values, by permuting the pooled rows."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from otdist._data.embeddings import Embeddings
from otdist._metrics.inputs import PreparedInput
from otdist._metrics.label_distances import label_distances
from otdist._metrics.registry import BoundMetric
from otdist._runtime import progress

BIAS_NOTE = "Distances grow as sets shrink. To compare sets of unequal size, use otdist rank."

# Each permutation costs one distance, so the test uses at most this many rows per dataset.
_MAX_TEST_ROWS = 400
# Up to this many rows, the sampling bias often exceeds a real shift.
_SMALL_DATASET_ROWS = 2000
# Beyond this ratio of sizes, the two datasets' biases differ enough to mislead.
_UNEQUAL_SIZE_RATIO = 1.5
# A floor costs one more distance, which takes seconds on a CPU at this many pairs of rows.
_MAX_FLOOR_PAIRS = 30_000_000
# A permutation that equals the observed value up to rounding must count as a tie.
_TIE_RTOL = 1e-9


@dataclass(frozen=True)
class PermutationResult:
    """The test of the hypothesis that two datasets come from one distribution.

    Attributes:
        floor: The distance between two samples of the pooled rows, at the datasets' sizes.
        p_value: The fraction of permutations whose distance is at least the observed one.
        test_rows: The numbers of rows that the test used from each dataset.
    """

    floor: float
    p_value: float | None
    test_rows: tuple[int, int]


def has_sampling_bias(sizes: Sequence[int | None]) -> bool:
    """Return whether the datasets are small or unequal enough for the bias to mislead."""
    known = sorted(size for size in sizes if size is not None)
    if not known:
        return False
    return known[0] <= _SMALL_DATASET_ROWS or known[-1] > _UNEQUAL_SIZE_RATIO * known[0]


def is_floor_affordable(n: int | None, m: int | None) -> bool:
    return n is not None and m is not None and n * m <= _MAX_FLOOR_PAIRS


def draw_disjoint_samples(data: Embeddings, sizes: Sequence[int], seed: int) -> list[PreparedInput]:
    """Return random samples of the given sizes, with no row in common.

    They are not stratified: class proportions must vary within a dataset as they do between two.
    """
    rows = torch.arange(len(data), device="cpu")
    rows = rows if data.weights is None else rows[data.weights.cpu() > 0]
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed), device="cpu")
    return [PreparedInput(data.take(part)) for part in rows[order[: sum(sizes)]].split(list(sizes))]


def compute_floor(a: Embeddings, b: Embeddings, metric: BoundMetric, seed: int) -> float:
    """Return the distance after one permutation of all the rows of ``a`` and ``b``."""
    sizes = a.count_rows(), b.count_rows()
    return metric.compute_value(*draw_disjoint_samples(_pool_rows(a, b, metric), sizes, seed))


def run_permutation_test(
    a: Embeddings, b: Embeddings, metric: BoundMetric, permutations: int, seed: int
) -> PermutationResult:
    sizes = a.count_rows(), b.count_rows()
    test_sizes = min(sizes[0], _MAX_TEST_ROWS), min(sizes[1], _MAX_TEST_ROWS)
    if not permutations:
        return PermutationResult(compute_floor(a, b, metric, seed), None, test_sizes)

    (sample_a,) = draw_disjoint_samples(a, test_sizes[:1], seed)
    (sample_b,) = draw_disjoint_samples(b, test_sizes[1:], seed + 1)
    pooled = _pool_rows(sample_a.get_embeddings("a"), sample_b.get_embeddings("b"), metric)
    counter = progress.ProgressCounter(f"Permutation test of {metric.name}", permutations)
    null_values = []
    for index in range(permutations):
        with progress.use_listener(None):
            samples = draw_disjoint_samples(pooled, test_sizes, seed + 2 + index)
            null_values.append(metric.compute_value(*samples))
        counter.add()

    observed = metric.compute_value(sample_a, sample_b) * (1 - _TIE_RTOL)
    p_value = (1 + sum(value >= observed for value in null_values)) / (1 + permutations)
    if test_sizes == sizes:
        return PermutationResult(statistics.fmean(null_values), p_value, test_sizes)
    return PermutationResult(compute_floor(a, b, metric, seed), p_value, test_sizes)


def _pool_rows(a: Embeddings, b: Embeddings, metric: BoundMetric) -> Embeddings:
    b = b.to(a.features.device)
    labels = _pool_labels(a, b) if metric.entry.requires == "labels" else None
    weights = None
    if a.weights is not None or b.weights is not None:
        weights = torch.cat([_normalize_weights(a), _normalize_weights(b)])
    dtype = a.features.dtype if a.features.dtype == b.features.dtype else torch.float64
    pooled = Embeddings(torch.cat([a.features.to(dtype), b.features.to(dtype)]), labels, weights)
    pooled.input_device = a.input_device
    return pooled


def _pool_labels(a: Embeddings, b: Embeddings) -> Tensor:
    """Match the classes by distance, because OTDD ignores their names."""
    from scipy.optimize import linear_sum_assignment

    assert a.class_index is not None
    unweighted = [Embeddings(data.features, data.class_index) for data in (a, b)]
    table = label_distances(*unweighted, label_distance="diagonal").cpu()
    matched_a, matched_b = map(torch.from_numpy, linear_sum_assignment(table))
    # An unmatched class of b is numbered after the classes of a.
    labels_b = torch.arange(len(table), sum(table.shape), device="cpu")
    labels_b[matched_b] = matched_a
    return torch.cat([a.class_index, labels_b.to(a.features.device)[b.class_index]])


def _normalize_weights(data: Embeddings) -> Tensor:
    """Return weights whose nonzero entries have a mean of 1."""
    if data.weights is None:
        return data.features.new_ones(len(data), dtype=torch.float64)
    return data.weights * data.weights.count_nonzero() / data.weights.sum()
