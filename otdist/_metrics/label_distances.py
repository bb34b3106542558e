"""Distances between the classes of two labeled datasets."""

from typing import Any

import torch
from torch import Tensor

from otdist._data.measure import Measure
from otdist._data.validation import check_choice
from otdist._gaussian.bures import (
    LabelTable,
    attach_gradient,
    compute_center_distances,
    compute_gaussian_table,
)
from otdist._gaussian.factors import GaussianBatch, get_class_gaussians
from otdist._metrics.empirical_table import compute_empirical_table
from otdist._metrics.inputs import prepare_measures
from otdist._metrics.workload import check_class_count, check_same_on_all_ranks
from otdist._numerics.precision import disable_autocast, safe_sqrt
from otdist._runtime.context import ExecutionContext
from otdist._runtime.distributed import Ranks

LABEL_DISTANCES = ("gaussian", "diagonal", "means", "empirical")
# A pair with wider bounds is recomputed by a slower method. Actual errors are 100 times smaller.
DEFAULT_RTOL = 1e-4


def label_distances(
    a: Any,
    b: Any,
    *,
    label_distance: str = "gaussian",
    p: int = 2,
    correction: int = 0,
    device: torch.device | str | None = None,
    group: Any = None,
) -> Tensor:
    """Return the float64 ``(ka, kb)`` table of ``D^p`` between classes, sorted by label.

    It is differentiable in the features. A class whose rows all have weight zero is omitted.

    Args:
        a: Embeddings with labels.
        b: The same.
        label_distance: ``"gaussian"`` is the Fréchet formula on two classes, ``"diagonal"`` the
            same with diagonal covariances, ``"means"`` the distance between their means, and
            ``"empirical"`` the Wasserstein cost between their rows.
        p: 2 or 1.
        correction: Class covariances divide by ``n - correction``; 0 or 1.
        device: Where to compute. By default the tensors' device, else CUDA if it is available.
        group: A process group to shard the class pairs over; see :func:`otdist.otdd`.
    """
    check_choice(p, "p", (2, 1))
    ranks = Ranks(group)
    left, right = ranks.run_on_all(lambda: prepare_measures(a, b, device, use_labels=True))
    check_same_on_all_ranks((left, right), (label_distance, p, correction), ranks)

    def compute_table(context: ExecutionContext) -> LabelTable:
        return compute_label_table(
            left, right, label_distance, p, correction, DEFAULT_RTOL, context
        )

    context = ExecutionContext(left.mass.device, ranks=ranks)
    with disable_autocast(context.device):
        return context.retry_on_out_of_memory(compute_table).values


def compute_label_table(
    a: Measure,
    b: Measure,
    method: str,
    p: int,
    correction: int,
    rtol: float,
    context: ExecutionContext,
) -> LabelTable:
    """Return ``D^p`` for every pair of classes, with bounds within ``rtol`` if float64 allows it.

    Every rank of ``context`` must call this, and each receives the full table.
    """
    check_choice(method, "label_distance", LABEL_DISTANCES)
    check_choice(correction, "correction", (0, 1))
    check_class_count(a, b)
    if correction:
        _check_two_rows_per_class(a, "a")
        _check_two_rows_per_class(b, "b")
    if method == "empirical":
        return compute_empirical_table(a, b, p, rtol, context)
    local_context = context.without_ranks()
    left, right = context.ranks.run_on_all(
        lambda: [get_class_gaussians(each, method, correction, local_context) for each in (a, b)]
    )
    pair_mask = torch.ones(len(a.classes), len(b.classes), dtype=torch.bool, device=context.device)
    if b is a:
        pair_mask = pair_mask.triu(1)
    # Without factors, a pair takes less time to compute than to send.
    if context.ranks.size > 1 and method == "gaussian":
        table = _compute_sharded_table(left, right, pair_mask, rtol, context)
    else:
        table = context.ranks.run_on_all(
            lambda: compute_gaussian_table(left, right, pair_mask, rtol, local_context)
        )
    parts = [table.values, table.lower, table.upper]
    if b is a:
        parts = [part + part.T for part in parts]
    return LabelTable(*(parts if p == 2 else map(safe_sqrt, parts)))


def _compute_sharded_table(
    a: GaussianBatch, b: GaussianBatch, pair_mask: Tensor, rtol: float, context: ExecutionContext
) -> LabelTable:
    """Compute a consecutive shard of the pairs in ``pair_mask`` on each rank, and gather them."""
    shard = context.ranks.get_shard(int(pair_mask.sum()))
    pair_numbers = pair_mask.flatten().cumsum(0).view_as(pair_mask)
    local_mask = pair_mask & (pair_numbers > shard.start) & (pair_numbers <= shard.stop)
    local_context = context.without_ranks()

    @torch.no_grad()
    def compute_shard() -> Tensor:
        table = compute_gaussian_table(a, b, local_mask, rtol, local_context)
        return torch.stack([table.values, table.lower, table.upper])[:, local_mask].cpu()

    table = a.origin.new_zeros(3, *pair_mask.shape)
    table[:, pair_mask] = torch.cat(context.ranks.gather(compute_shard), 1).to(context.device)
    values, lower, upper = table
    values = attach_gradient(values, compute_center_distances(a, b), a, b, local_context)
    return LabelTable(values, lower, upper)


def _check_two_rows_per_class(measure: Measure, name: str) -> None:
    if len(class_indices := (measure.class_sizes == 1).nonzero()):
        raise ValueError(
            f"class {measure.classes[int(class_indices[0])]!r} of {name} has one row, "
            "but correction=1 needs two rows in every class"
        )
