"""The Fréchet distance as a metric that accumulates over an epoch."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from otdist._data.embeddings import Embeddings, as_embeddings
from otdist._data.validation import check_same_columns
from otdist._embedding.options import EmbeddingOptions
from otdist._embedding.pipeline import Pipeline
from otdist._embedding.usage import OptionUsage
from otdist._gaussian.gaussian import Gaussian
from otdist._gaussian.moments import Moments
from otdist._metrics.frechet import frechet_distance
from otdist._metrics.inputs import PreparedInput
from otdist._nn import base


class FrechetMetric(base.DeviceTrackingModule):
    """The distance from all the rows given to :meth:`update` to a fixed reference.

    Args:
        reference: A :class:`Gaussian`, embeddings or ``(n, d)`` features; or, with ``encoder``,
            any other source that :func:`otdist.embed` reads.
        encoder: A name or a callable, if :meth:`update` is to take raw inputs. A module is not
            registered as a child, so ``train()``, ``half()`` and DDP do not affect it.
        gather: Whether :meth:`compute` merges the ranks of the default group; or a process group.
        options: The options of :func:`otdist.embed`.
    """

    def __init__(
        self, reference: Any, encoder: Any = None, *, gather: Any = True, **options: Any
    ) -> None:
        super().__init__()
        self.gather = gather
        self._options = EmbeddingOptions(**{"label_column": False, **options})
        # The argument, and the encoder built from its name. A list prevents child registration.
        self._encoders: list[Any] = [encoder, None]
        is_matrix = isinstance(reference, Tensor | np.ndarray) and reference.ndim == 2
        if not (is_matrix or isinstance(reference, Embeddings | Gaussian)):
            # An option that does not apply to the reference may apply to the batches.
            usage = OptionUsage(is_shared=True)
            reference = Pipeline(reference, encoder, self._options, usage=usage).read_summary()
        self._reference = PreparedInput(base.copy_reference_gaussian(reference))
        self._moments = Moments()

    @property
    def encoder(self) -> Any:
        return self._encoders[0]

    @torch.compiler.disable
    def update(self, batch: Any) -> None:
        """Add features, or raw inputs if there is an encoder. The batch may be empty."""
        if hasattr(batch, "__len__") and not len(batch):
            return
        with torch.no_grad():
            rows = as_embeddings(batch, "batch") if self.encoder is None else self._encode(batch)
        check_same_columns(rows.dim, self._reference.data.dim, ("batch", "reference"))
        self._moments.update(rows)

    @torch.compiler.disable
    def compute(self) -> Tensor:
        """Return the float64 distance of the rows so far. Under DDP, every rank must call this."""
        total = Moments()
        for state in base.get_ranks(self.gather).gather(lambda: self.get_extra_state().cpu()):
            total.merge(Moments.from_vector(state, self._moments.provenance))
        return frechet_distance(total.gaussian(), self._reference, device=self._device)

    def reset(self) -> None:
        self._moments = Moments()

    def forward(self, batch: Any) -> None:
        self.update(batch)

    def get_extra_state(self) -> Tensor:
        return self._moments.to_vector()

    def set_extra_state(self, state: Tensor) -> None:
        moments = Moments.from_vector(state.to(self._device), {})
        if moments.dim is not None:
            check_same_columns(
                moments.dim, self._reference.data.dim, ("the saved state", "reference")
            )
        self._moments = moments

    def _encode(self, batch: Any) -> Embeddings:
        encoder, built_encoder = self._encoders
        options = replace(self._options, cache=False)
        if isinstance(encoder, str) and options.device is None and self._device.type != "cpu":
            options = replace(options, device=self._device)
        source = tuple(batch) if _is_labeled_batch(batch) else batch
        pipeline = Pipeline(source, built_encoder or encoder, options, usage=OptionUsage())
        if isinstance(encoder, str) and pipeline.precomputed is None:
            self._encoders[1] = pipeline.encoder
        return pipeline.read_embeddings()

    def _move_state(self, device: torch.device) -> None:
        self._reference = PreparedInput(self._reference.data.to(device))
        self._encoders[1] = None
        self._moments = Moments.from_vector(
            self._moments.to_vector().to(device), self._moments.provenance
        )
        if isinstance(self.encoder, nn.Module):
            self.encoder.to(device)


def _is_labeled_batch(batch: Any) -> bool:
    """Return True for ``[inputs, labels]``, the list that a ``DataLoader`` yields."""
    is_pair = isinstance(batch, list) and len(batch) == 2
    return is_pair and getattr(batch[1], "ndim", 0) == 1 and getattr(batch[0], "ndim", 2) > 1
