"""A Gaussian given by its mean and covariance."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from otdist._data.embeddings import as_embeddings
from otdist._data.measure import Measure
from otdist._data.validation import (
    Provenance,
    as_real_tensor,
    check_exact_in_float64,
    check_finite,
    symmetrize,
)
from otdist._gaussian.covariances import compute_mean_and_covariance
from otdist._io.npz import write_archive
from otdist._io.safetensors import write_container
from otdist._runtime.context import ExecutionContext, choose_device


class Gaussian:
    """A mean and a covariance, held in float64. Gradients flow back to both.

    Args:
        mean: ``(d,)`` tensor or array.
        covariance: ``(d, d)``, symmetric and positive semi-definite, of any rank.

    Attributes:
        count: The number of rows that were fitted, if it is known.
        provenance: The encoder and settings that produced those rows, if they are known.
        notes: Counts of the items that were skipped, truncated or empty during embedding.
    """

    count: int | None = None

    def __init__(self, mean: Any, covariance: Any) -> None:
        devices = [part.device for part in (covariance, mean) if isinstance(part, Tensor)]
        self.provenance: Provenance = {}
        self.notes: dict[str, int] = {}
        self.input_device = devices[0] if devices else None
        mean, covariance = as_real_tensor(mean, "mean"), as_real_tensor(covariance, "covariance")
        if mean.ndim != 1 or not len(mean) or covariance.shape != (len(mean), len(mean)):
            raise ValueError(
                "mean and covariance must have shapes (d,) and (d, d), "
                f"not {tuple(mean.shape)} and {tuple(covariance.shape)}"
            )
        check_finite(mean, "mean")
        check_finite(covariance, "covariance")
        self.mean: Tensor = mean.to(self.input_device, torch.float64, copy=True)
        covariance = covariance.to(self.input_device, torch.float64)
        self.covariance: Tensor = symmetrize(covariance, "covariance")

    @classmethod
    def fit(cls, data: Any, *, device: torch.device | str | None = None) -> "Gaussian":
        """Fit embeddings or ``(n, d)`` features. The covariance divides by ``n - 1``."""
        data = as_embeddings(data, "data")
        check_exact_in_float64(data.features, "data")
        context = ExecutionContext(choose_device(device, data.input_device))
        measure = Measure.from_embeddings(data, context.device, use_labels=False)
        check_two_rows(len(measure), "data")
        mean, covariance = compute_mean_and_covariance(measure, 1, context)
        return cls._from_moments(mean, covariance, len(measure), data.provenance, data.notes)

    @classmethod
    def _from_moments(
        cls,
        mean: Tensor,
        covariance: Tensor,
        count: int,
        provenance: Provenance,
        notes: dict[str, int],
    ) -> "Gaussian":
        """Wrap computed float64 moments, which need no copy and only a check of their range."""
        check_finite(covariance.diagonal(), "covariance")
        gaussian = cls.__new__(cls)
        gaussian.mean, gaussian.covariance, gaussian.input_device = mean, covariance, mean.device
        gaussian.count, gaussian.provenance, gaussian.notes = count, provenance, notes
        return gaussian

    @property
    def dim(self) -> int:
        return len(self.mean)

    def count_rows(self) -> int | None:
        return self.count

    def __repr__(self) -> str:
        return f"Gaussian({self.dim} dimensions)"

    def to(self, device: torch.device | str) -> "Gaussian":
        """Return the same Gaussian on ``device``."""
        moved = copy.copy(self)
        moved.mean, moved.covariance = self.mean.to(device), self.covariance.to(device)
        moved.input_device = moved.mean.device
        return moved

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for :func:`otdist.load`, atomically.

        A path that ends in ``.npz`` gets ``mu`` and ``sigma``, which the FID tools read.
        """
        metadata = {"provenance": dict(self.provenance), "notes": self.notes, "count": self.count}
        if Path(path).suffix.lower() == ".npz":
            write_archive(Path(path), {"mu": self.mean, "sigma": self.covariance}, metadata)
        else:
            tensors = {"mean": [self.mean], "covariance": [self.covariance]}
            write_container(Path(path), "gaussian", tensors, metadata)


def check_two_rows(row_count: int, name: str) -> None:
    if row_count < 2:
        raise ValueError(
            f"{name} has {row_count} row{'' if row_count == 1 else 's'} with weight, "
            "but a covariance needs at least two rows"
        )
