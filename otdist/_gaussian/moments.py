"""Streaming means and covariances."""

from typing import Any

import torch
from torch import Tensor

from otdist._data.embeddings import Embeddings, as_embeddings
from otdist._data.measure import Measure
from otdist._data.validation import (
    Provenance,
    check_exact_in_float64,
    check_same_columns,
    check_same_provenance,
)
from otdist._gaussian.covariances import (
    MIN_TILE_ROWS,
    compute_mean_and_covariance,
    compute_unbiased_divisor,
)
from otdist._gaussian.gaussian import Gaussian, check_two_rows
from otdist._runtime.context import ExecutionContext, choose_device
from otdist._runtime.memory import split_range

_VECTOR_VERSION = 1
_HEADER_LENGTH = 5


class Moments:
    """The running mean and covariance of a stream of batches, in float64 and constant memory.

    Batches are centered before they are merged (Chan, Golub and LeVeque, 1979), so an offset in
    the data costs no accuracy. The state stays on the device of the first batch.

    Attributes:
        count: The number of rows with positive weight so far.
        dim: Their number of columns, or ``None`` before the first batch.
    """

    def __init__(self, *, device: torch.device | str | None = None) -> None:
        self.count = 0
        self.dim: int | None = None
        self.provenance: Provenance = {}
        self._context = None if device is None else ExecutionContext(choose_device(device))
        self._total_weight = 0.0
        self._divisor = 0.0  # 1 - sum(weights²), for normalized weights
        self._state: tuple[Tensor, Tensor] | None = None  # the mean and the biased covariance
        self._buffer: list[tuple[Tensor, Tensor]] = []  # rows and weights that are not merged yet

    def update(self, batch: Any) -> "Moments":
        """Add ``(n, d)`` features, or embeddings with their weights. ``n`` may be 0."""
        shape: tuple[int, ...] = getattr(batch, "shape", ())
        if len(shape) == 2 and shape[0] == 0:
            return self
        data = as_embeddings(batch, "batch")
        check_exact_in_float64(data.features, "batch")
        context = self._register_input(data.dim, data.provenance, data.input_device, "batch")
        for chunk in split_range(len(data), max(context.chunk_bytes // data.dim, MIN_TILE_ROWS)):
            rows = data.features[chunk].detach().to(context.device, copy=True)
            weights = rows.new_ones(len(rows), dtype=torch.float64)
            if data.weights is not None:
                weights = data.weights[chunk].to(context.device)
                rows, weights = rows[weights > 0], weights[weights > 0]
            self._buffer.append((rows, weights))
            self.count += len(rows)
            if sum(len(part) for part, _ in self._buffer) >= MIN_TILE_ROWS:
                self._flush_buffer()
        return self

    def merge(self, other: "Moments") -> "Moments":
        """Add the rows of ``other``, whose moments do not change."""
        if not isinstance(other, Moments):
            raise ValueError(f"other must be Moments, not {type(other).__name__}")
        other._flush_buffer()
        if other._state is not None:
            mean, covariance = other._state
            device = self._register_input(len(mean), other.provenance, mean.device, "other").device
            mean, covariance = mean.to(device), covariance.to(device)
            self._merge_state(mean, covariance, other._total_weight, other._divisor)
            self.count += other.count
        return self

    def gaussian(self) -> Gaussian:
        """Return the Gaussian of the rows so far. Its covariance divides by ``n - 1``."""
        check_two_rows(self.count, "Moments")
        self._flush_buffer()
        assert self._state is not None
        mean, covariance = self._state[0].clone(), self._state[1] / self._divisor
        return Gaussian._from_moments(mean, covariance, self.count, self.provenance, {})

    def to_vector(self) -> Tensor:
        """Return the state as one float64 vector: a header, the mean and the covariance."""
        self._flush_buffer()
        state = self._state or ()
        dim = len(state[0]) if state else 0
        header = torch.tensor(
            [_VECTOR_VERSION, dim, self.count, self._total_weight, self._divisor],
            dtype=torch.float64,
            device=self._context.device if self._context else "cpu",
        )
        return torch.cat([header, *(part.flatten() for part in state)])

    @classmethod
    def from_vector(cls, vector: Tensor, provenance: Provenance) -> "Moments":
        version, dim, count, total_weight, divisor = vector[:_HEADER_LENGTH].tolist()
        has_length = len(vector) == _HEADER_LENGTH + dim + dim * dim
        if version != _VECTOR_VERSION or not has_length or vector.dtype != torch.float64:
            raise ValueError(f"this is not a float64 state of moments, version {_VECTOR_VERSION}")
        moments = cls()
        if dim:
            moments._register_input(int(dim), provenance, vector.device, "vector")
            rows = vector[_HEADER_LENGTH:].view(-1, int(dim)).clone()
            moments._merge_state(rows[0], rows[1:], total_weight, divisor)
            moments.count = int(count)
        return moments

    def _register_input(
        self, dim: int, provenance: Provenance, input_device: torch.device | None, name: str
    ) -> ExecutionContext:
        """Check an input against the earlier ones. The first sets ``dim`` and the device."""
        check_same_columns(dim, self.dim or dim, (name, "the earlier data"))
        check_same_provenance(provenance, self.provenance, (name, "the earlier data"))
        self.dim, self.provenance = dim, self.provenance or provenance
        self._context = self._context or ExecutionContext(choose_device(None, input_device))
        return self._context

    def _flush_buffer(self) -> None:
        parts = [rows for rows, _ in self._buffer]
        if self._context is None or not any(map(len, parts)):
            return
        if len({part.dtype for part in parts}) > 1:
            parts = [part.double() for part in parts]
        rows = parts[0] if len(parts) == 1 else torch.cat(parts)
        weights = torch.cat([weights for _, weights in self._buffer])
        total_weight, class_index = weights.sum(), torch.zeros_like(weights, dtype=torch.int64)
        measure = Measure(rows, weights / total_weight, class_index, (0,), rows[0].double())
        mean, covariance = compute_mean_and_covariance(measure, 0, self._context)
        divisor = compute_unbiased_divisor(measure.mass)
        self._merge_state(mean, covariance, float(total_weight), float(divisor))
        self._buffer = []

    def _merge_state(self, mean: Tensor, covariance: Tensor, weight: float, divisor: float) -> None:
        total_weight = self._total_weight + weight
        old, new = self._total_weight / total_weight, weight / total_weight
        if self._state is not None:
            shift = mean - self._state[0]
            mean = self._state[0] + new * shift
            covariance = self._state[1].lerp(covariance, new).addr_(shift, shift, alpha=old * new)
        self._state, self._total_weight = (mean, covariance), total_weight
        self._divisor = old * old * self._divisor + new * new * divisor + 2 * old * new


def fit_gaussian_in_chunks(data: Embeddings, context: ExecutionContext) -> Gaussian:
    """Fit a Gaussian, without gradient, copying one chunk of rows at a time to the device."""
    moments = Moments()
    moments._context = context
    return moments.update(data).gaussian()
