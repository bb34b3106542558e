"""Debiased entropic transport as a loss, with or without labels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from otdist._data.embeddings import Embeddings
from otdist._data.measure import Measure, get_or_compute
from otdist._data.validation import (
    as_feature_matrix,
    check_between,
    check_choice,
    check_same_columns,
)
from otdist._metrics.label_distances import LABEL_DISTANCES, compute_label_table
from otdist._nn import base
from otdist._nn.divergence import Divergence, Tables
from otdist._numerics.precision import disable_autocast
from otdist._runtime.context import ExecutionContext
from otdist._transport.solver import TABLE_RTOL_FRACTION


class _TransportLoss(base.DeviceTrackingModule):
    def __init__(
        self,
        reference: Any = None,
        *,
        epsilon: float | None = None,
        relative_epsilon: float = 0.05,
        p: int = 2,
        debias: bool = True,
        rtol: float = 1e-3,
        gather: Any = False,
    ) -> None:
        super().__init__()
        if epsilon is not None:
            check_between(epsilon, "epsilon", 0, torch.inf)
        check_between(relative_epsilon, "relative_epsilon", 0, torch.inf)
        check_between(rtol, "rtol", 0, 1)
        check_choice(p, "p", (2, 1))
        self.gather = gather
        self._p, self._debias, self._rtol = p, debias, rtol
        self._reference = None if reference is None else base.copy_reference_rows(reference)
        self._create_divergence = partial(
            Divergence, epsilon, relative_epsilon, p, debias, rtol, reference is not None
        )
        self._move_state(self._device)

    def _move_state(self, device: torch.device) -> None:
        self._divergence = self._create_divergence()
        self._cache: dict[bool, Measure] = {}
        if self._reference is not None:
            with torch.inference_mode(False):
                self._reference = self._reference.to(device)

    def _get_reference(self, *, use_labels: bool) -> Measure:
        assert self._reference is not None
        create = partial(
            Measure.from_embeddings, self._reference, self._device, use_labels=use_labels
        )
        return get_or_compute(self._cache, use_labels, create)


class SinkhornLoss(_TransportLoss):
    """``SinkhornLoss(reference)(features)``, or ``SinkhornLoss()(features, other)``.

    Features are ``(..., n, d)``, and the loss has their leading dimensions. Its value is that of
    ``wasserstein(..., solver=Sinkhorn(epsilon, debias, rtol))``.

    Args:
        reference: Embeddings or ``(m, d)`` features. All that depends on it alone is cached.
        epsilon: In the units of the cost.
        relative_epsilon: Without ``epsilon``, it is this fraction of the mean squared distance
            within the second set (of its root, at ``p = 1``), and carries no gradient.
        gather: ``True`` or a process group, to take the batches of all ranks as one.
    """

    @torch.compiler.disable
    def forward(self, features: Tensor, other: Tensor | None = None) -> Tensor:
        base.check_reference_or_other(self._reference is not None, other, "SinkhornLoss")
        self._set_device(base.check_tensor(features, "features").device)
        arguments = {"features": features} | ({} if other is None else {"other": other})
        ranks = base.get_ranks(self.gather)
        batches = {
            name: base.gather_batch(ranks, base.check_tensor(x, name))[0]
            for name, x in arguments.items()
        }

        def check_batches() -> None:
            for name, x in batches.items():
                as_feature_matrix(x.flatten(0, -2) if x.ndim > 2 else x, name)

        if any(x.ndim < 2 or not x.numel() or x.is_complex() for x in batches.values()):
            check_batches()
        batch_shape = _broadcast_batch_shapes([x.shape[:-2] for x in batches.values()])
        left, *others = (_create_uniform_measure(x, batch_shape) for x in batches.values())
        right = others[0] if others else self._get_reference(use_labels=False)
        check_same_columns(left.dim, right.dim, ("features", "other" if others else "reference"))
        with disable_autocast(features.device):
            value = self._divergence.compute(left, right, (None, None, None), check_batches)
        return value.reshape(batch_shape).to(base.get_loss_dtype(features))


def _broadcast_batch_shapes(shapes: list[torch.Size]) -> tuple[int, ...]:
    try:
        return tuple(shapes[0] if shapes[0] == shapes[-1] else torch.broadcast_shapes(*shapes))
    except RuntimeError:
        first, second = map(tuple, shapes)
        raise ValueError(f"features has batch dimensions {first} but other has {second}") from None


def _create_uniform_measure(features: Tensor, batch_shape: tuple[int, ...]) -> Measure:
    """Return a measure with at most one batch dimension."""
    n, dim = features.shape[-2:]
    if batch_shape:
        features = features.expand(*batch_shape, n, dim).reshape(-1, n, dim)
    mass = features.new_full((n,), 1 / n, dtype=torch.float64)
    return Measure(features, mass, mass.new_zeros(n, dtype=torch.int64), (0,), mass.new_zeros(dim))


class OTDDLoss(_TransportLoss):
    """``OTDDLoss(reference)(features, labels)``, or with ``other, other_labels`` in the call.

    Its value is that of ``otdd(..., solver=Sinkhorn(epsilon, debias, rtol))``. A batch may lack
    classes, or hold one row of a class. The other options are those of :class:`SinkhornLoss`.

    Args:
        reference: Embeddings with labels, or ``(features, labels)``.
        label_distance: See :func:`otdist.label_distances`.
        label_weight: The weight of the label term.
    """

    def __init__(
        self,
        reference: Any = None,
        *,
        label_distance: str = "gaussian",
        label_weight: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(reference, **options)
        check_choice(label_distance, "label_distance", LABEL_DISTANCES)
        check_between(label_weight, "label_weight", 0, torch.inf, closed=True)
        if self._reference is not None and self._reference.classes is None:
            raise ValueError("reference has no labels; pass Embeddings(features, labels)")
        self._method, self._weight = label_distance, label_weight

    @torch.compiler.disable
    def forward(
        self, features: Tensor, labels: Any, other: Tensor | None = None, other_labels: Any = None
    ) -> Tensor:
        base.check_reference_or_other(self._reference is not None, other, "OTDDLoss")
        self._set_device(base.check_tensor(features, "features").device)
        left = self._create_measure(features, labels, "labels")
        if other is None:
            right = self._get_reference(use_labels=True)
        else:
            right = self._create_measure(
                base.check_tensor(other, "other"), other_labels, "other_labels"
            )
        check_same_columns(
            left.dim, right.dim, ("features", "reference" if other is None else "other")
        )
        with disable_autocast(features.device):
            tables: Tables = self._compute_table(left, right), None, None
            if self._debias:
                right_table = get_or_compute(
                    right.cache, "table", lambda: self._compute_table(right, right)
                )
                tables = tables[0], self._compute_table(left, left), right_table
            value = self._divergence.compute(left, right, tables, lambda: None)
        return value.to(base.get_loss_dtype(features))

    def _create_measure(self, features: Tensor, labels: Any, name: str) -> Measure:
        if labels is None:
            raise ValueError(f"{name} is missing; use SinkhornLoss for rows that have no labels")
        rows = Embeddings(*base.gather_batch(base.get_ranks(self.gather), features, labels))
        return Measure.from_embeddings(rows, self._device, use_labels=True)

    def _compute_table(self, left: Measure, right: Measure) -> Tensor:
        rtol, context = TABLE_RTOL_FRACTION * self._rtol, ExecutionContext(self._device)
        table = compute_label_table(left, right, self._method, self._p, 0, rtol, context)
        return self._weight * table.values
