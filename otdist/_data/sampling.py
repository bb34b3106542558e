"""Stratified subsampling, and k-means pseudo-labels."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from otdist._data.embeddings import Embeddings
from otdist._data.validation import check_count
from otdist._numerics.sparse import sum_by_group
from otdist._runtime.context import ExecutionContext

# Greedy k-means++ recommends 2 + ln(k) candidates per center, which is 8 at 400 clusters.
_SEEDING_CANDIDATES = 8
# Pseudo-labels need not be a local optimum, so Lloyd's algorithm stops at either of these.
_MAX_LLOYD_ITERATIONS, _CONVERGED_REASSIGNED_FRACTION = 100, 1e-4


def mask_to_subsample(data: Embeddings, samples: int, seed: int) -> Embeddings:
    """Return ``data`` with all but ``samples`` rows at weight zero. Class weights are preserved."""
    check_count(samples, "samples", 1)
    check_count(seed, "seed", 0)
    weights = torch.ones(len(data), dtype=torch.float64, device="cpu")
    weights = weights if data.weights is None else data.weights.cpu()
    rows = weights.nonzero()[:, 0]
    if len(rows) <= samples:
        return data
    labels = torch.zeros_like(rows) if data.class_index is None else data.class_index.cpu()[rows]
    _, labels, counts = labels.unique(return_inverse=True, return_counts=True)
    if samples < len(counts):
        raise ValueError(
            f"samples={samples} is too small for one row from each of the {len(counts)} classes"
        )
    # Each class gets one row. The others are apportioned by the largest remainder method.
    extra_rows = (counts - 1).double() * (samples - len(counts)) / (len(rows) - len(counts))
    quotas = extra_rows.long() + 1
    by_remainder = extra_rows.frac().argsort(descending=True, stable=True)
    quotas[by_remainder[: samples - int(quotas.sum())]] += 1
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed), device="cpu")
    order = order[labels[order].argsort(stable=True)]
    class_starts = counts.cumsum(0) - counts
    index_in_class = torch.arange(len(rows), device="cpu") - class_starts[labels[order]]
    selected = order[index_in_class < quotas[labels[order]]]
    mass = weights[rows]
    scales = labels.bincount(mass) / labels[selected].bincount(mass[selected])
    masked = torch.zeros_like(weights)
    masked[rows[selected]] = mass[selected] * scales[labels[selected]]
    view = copy.copy(data)
    view.weights = masked.to(data.features.device)
    return view


def subsample(data: Embeddings, samples: int | None, seed: int) -> Embeddings:
    """Return the rows that :func:`mask_to_subsample` selects, as a separate dataset."""
    if samples is None or (view := mask_to_subsample(data, samples, seed)) is data:
        return data
    assert view.weights is not None
    subset = view.take(view.weights.cpu() > 0)
    subset.notes = data.notes | {f"rows in all, sampled with seed {seed}": len(data)}
    return subset


def assign_pseudo_labels(data: Embeddings, clusters: int, seed: int) -> Embeddings:
    """Return ``data`` labeled with its k-means clusters, unless it already has labels."""
    check_count(clusters, "pseudo_labels", 1)
    check_count(seed, "seed", 0)
    if data.classes is not None:
        return data
    view = copy.copy(data)
    with torch.no_grad():
        assignment = _run_k_means(data, clusters, seed)
    distinct, view.class_index = assignment.unique(return_inverse=True)
    view.classes = tuple(range(len(distinct)))
    return view


def _run_k_means(data: Embeddings, cluster_count: int, seed: int) -> Tensor:
    """Return each row's cluster, by greedy k-means++ and Lloyd's algorithm in float64."""
    x, generator = data.features, torch.Generator().manual_seed(seed)
    mass = x.new_ones(len(x), dtype=torch.float64) if data.weights is None else data.weights
    origin = x[0].double()
    chunks = list(ExecutionContext(x.device).split_chunks(len(x), 8 * (data.dim + cluster_count)))

    def compute_costs(centers: Tensor) -> Iterator[Tensor]:
        return (torch.cdist(x[rows] - origin, centers).square_() for rows in chunks)

    centers, minimum_costs = origin.new_empty(0, data.dim), torch.full_like(mass, torch.inf)
    for step in range(min(cluster_count, len(x))):
        cumulative = (mass * minimum_costs if step else mass).cumsum(0)
        draws = torch.rand(_SEEDING_CANDIDATES, generator=generator, dtype=mass.dtype, device="cpu")
        candidates = x[torch.searchsorted(cumulative, draws.to(x.device) * cumulative[-1])] - origin
        costs = torch.cat(list(compute_costs(candidates))).minimum(minimum_costs[:, None])
        best = (mass @ costs).argmin()
        centers, minimum_costs = torch.cat([centers, candidates[best][None]]), costs[:, best]
    assignment = torch.full_like(mass, -1, dtype=torch.int64)
    for _ in range(_MAX_LLOYD_ITERATIONS):
        previous = assignment
        assignment = torch.cat([costs.argmin(1) for costs in compute_costs(centers)])
        if (previous != assignment).double().mean() <= _CONVERGED_REASSIGNED_FRACTION:
            break
        sums = torch.zeros_like(centers)
        for rows in chunks:
            sums.index_add_(0, assignment[rows], (x[rows] - origin) * mass[rows, None])
        cluster_masses = sum_by_group(assignment, mass, len(centers))[:, None]
        centers = (sums / cluster_masses).where(cluster_masses > 0, centers)
    return assignment
