"""The Fréchet distance as a loss."""

from typing import Any

import torch
from torch import Tensor

from otdist._data.embeddings import as_embeddings
from otdist._data.validation import check_count
from otdist._gaussian.gaussian import Gaussian
from otdist._metrics.frechet import frechet_distance
from otdist._metrics.inputs import PreparedInput
from otdist._nn import base


class FrechetLoss(base.DeviceTrackingModule):
    """``FrechetLoss(reference)(features)``, or ``FrechetLoss()(features, other)``.

    Args:
        reference: Embeddings, ``(n, d)`` features or a :class:`Gaussian`, factored once.
        queue: The number of most recent rows of earlier calls to include, as constants. The value
            and gradient are those of the combined sample. Rows are enqueued in training mode only.
        gather: ``True`` or a process group, to concatenate the batches of all ranks.
    """

    def __init__(self, reference: Any = None, *, queue: int = 0, gather: Any = False) -> None:
        super().__init__()
        check_count(queue, "queue", 0)
        self.queue, self.gather = queue, gather
        self._queued_rows: list[Tensor] = []
        self._reference: PreparedInput | None = None
        if isinstance(reference, Gaussian):
            self._reference = PreparedInput(base.copy_reference_gaussian(reference))
        elif reference is not None:
            rows = base.copy_reference_rows(reference)
            # With no more rows than columns, the rows are a smaller factor than the covariance's.
            data = rows if len(rows) <= rows.dim else base.copy_reference_gaussian(rows)
            self._reference = PreparedInput(data)

    @torch.compiler.disable
    def forward(self, features: Tensor, other: Tensor | None = None) -> Tensor:
        base.check_reference_or_other(self._reference is not None, other, "FrechetLoss")
        self._set_device(base.check_tensor(features, "features").device)
        ranks = base.get_ranks(self.gather)
        arguments = {"features": features} | ({} if other is None else {"other": other})
        batches = [
            as_embeddings(base.gather_batch(ranks, base.check_tensor(batch, name))[0], name)
            for name, batch in arguments.items()
        ]
        if len(self._queued_rows) == len(batches):
            for batch, queued_rows in zip(batches, self._queued_rows, strict=True):
                batch.features = torch.cat([queued_rows, batch.features])
        right = self._reference if other is None else PreparedInput(batches[1])
        value = frechet_distance(PreparedInput(batches[0]), right)
        if self.queue and self.training:
            with torch.inference_mode(False):
                rows = [batch.features.detach()[-self.queue :] for batch in batches]
                self._queued_rows = [part.clone() for part in rows]
        return value.to(base.get_loss_dtype(features))

    def reset(self) -> None:
        """Empty the queue."""
        self._queued_rows = []

    def _move_state(self, device: torch.device) -> None:
        self._queued_rows = [rows.to(device) for rows in self._queued_rows]
        if self._reference is not None:
            self._reference = PreparedInput(self._reference.data.to(device))
