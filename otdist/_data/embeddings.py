"""A dataset as feature rows, with optional labels and weights."""

import copy
import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otdist._data.labels import index_labels, resolve_classes
from otdist._data.schema import record_column_names
from otdist._data.validation import (
    ClassNames,
    Provenance,
    as_feature_matrix,
    as_row_weights,
    check_one_per_row,
)
from otdist._io.npz import write_archive
from otdist._io.safetensors import write_container


class Embeddings:
    """Feature rows, with optional labels and weights.

    Args:
        features: ``(n, d)`` tensor or array of any real dtype. It is never modified, and
            gradients flow back to it.
        labels: ``n`` integers or strings. Strings that differ only in case or whitespace are one
            class. Labels that are all -1 or -100 are no labels. OTDD rejects -100 among others.
        weights: ``n`` non-negative masses on any scale. A row of weight zero counts as absent.
        ids: An identifier for each row. By default, its index.

    Attributes:
        classes: The sorted distinct labels, or ``None``.
        class_index: Each row's index into ``classes``, or ``None``.
        input_device: The device of ``features`` if they were given as a tensor, else ``None``.
        provenance: The encoder and settings that produced the features, if they are known.
        notes: Counts of skipped, truncated and empty items.
        report: From :func:`otdist.embed`, the ``label_source``, ``used_columns`` and
            ``excluded_columns`` of the source. It is not saved.
    """

    classes: ClassNames | None = None
    class_index: Tensor | None = None
    weights: Tensor | None = None

    def __init__(
        self,
        features: Any,
        labels: Any = None,
        weights: Any = None,
        *,
        ids: Sequence[int] | Sequence[str] | None = None,
    ) -> None:
        self._set_features(features, "features")
        self._set_annotations(len(self), labels, weights, ids)
        self._resolve_classes()

    @classmethod
    def _from_part(
        cls, features: Any, labels: Any, weights: Any, ids: Sequence[Any] | None
    ) -> "Embeddings":
        """Keep the labels as they are. The label rules hold for a dataset, not for a part of it."""
        part = cls(features)
        part._set_annotations(len(part), labels, weights, ids)
        return part

    def _resolve_classes(self) -> None:
        if self.classes is not None and self.class_index is not None:
            self.classes, self.class_index = resolve_classes(self.classes, self.class_index)

    def _set_features(self, features: Any, name: str) -> None:
        self.features = as_feature_matrix(features, name)
        self.input_device = features.device if isinstance(features, Tensor) else None
        self.ids: Sequence[Any] = range(len(self.features))
        self.provenance: Provenance = record_column_names(features)
        self.report: dict[str, Any] = {}
        self.notes: dict[str, int] = {}

    def _set_annotations(
        self, row_count: int, labels: Any, weights: Any, ids: Sequence[Any] | None
    ) -> None:
        if labels is not None:
            self.classes, self.class_index = index_labels(labels, row_count, self.features.device)
        if weights is not None:
            self.weights = as_row_weights(weights, row_count, self.features.device)
        if ids is not None:
            check_one_per_row((len(ids),), "ids", row_count)
            self.ids = ids if isinstance(ids, range) else np.asarray(ids, dtype=object).tolist()

    @property
    def labels(self) -> Tensor | np.ndarray | None:
        """Each row's label: an int64 tensor, or a NumPy array of strings."""
        if self.classes is None or self.class_index is None:
            return None
        if isinstance(self.classes[0], str):
            return np.array(self.classes, dtype=object)[self.class_index.cpu().numpy()]
        return self.class_index.new_tensor(self.classes)[self.class_index]

    @property
    def dim(self) -> int:
        return self.features.shape[1]

    def __len__(self) -> int:
        return self.features.shape[0]

    def count_rows(self) -> int:
        """Return the number of rows with nonzero weight."""
        return len(self) if self.weights is None else int(self.weights.count_nonzero())

    def __repr__(self) -> str:
        classes = "" if self.classes is None else f", {len(self.classes)} classes"
        weighted = "" if self.weights is None else ", weighted"
        return f"Embeddings({len(self)} x {self.dim}{classes}{weighted})"

    def to(self, device: torch.device | str) -> "Embeddings":
        """Return the same dataset on ``device``."""
        moved = copy.copy(self)
        for name, tensor in self._get_tensors().items():
            setattr(moved, name, tensor.to(device))
        moved.input_device = moved.features.device
        return moved

    def detached(self) -> "Embeddings":
        """Return the same dataset, with no gradient flowing back to its features."""
        view = copy.copy(self)
        view.features = self.features.detach()
        return view

    def take(self, rows: Any) -> "Embeddings":
        """Return the given rows, with their labels, weights and ids."""
        rows = torch.as_tensor(rows, device="cpu")
        rows = rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows
        features, labels, weights = (
            None if column is None else column[rows.numpy()]
            for column in (self.features, self.labels, self.weights)
        )
        ids = [self.ids[row] for row in rows.tolist()]
        subset = Embeddings._from_part(features, labels, weights, ids)
        subset.input_device, subset.provenance = self.input_device, self.provenance
        return subset

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for :func:`otdist.load`, atomically: safetensors, or ``.npz`` by suffix."""
        save_concatenated([self], Path(path))

    def _get_tensors(self) -> dict[str, Tensor]:
        names = ("features", "class_index", "weights")
        return {name: tensor for name in names if (tensor := getattr(self, name)) is not None}


def apply_label_rules(data: Embeddings, name: str) -> Embeddings:
    """Return ``data``, which was assembled from parts or loaded, with its classes resolved."""
    resolved = copy.copy(data)
    try:
        resolved._resolve_classes()
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return resolved


def concatenate(parts: Sequence[Embeddings]) -> Embeddings:
    """Return the rows of all the parts, in order."""
    merged = _concatenate_annotations(parts)
    if len(parts) > 1:
        merged.features = torch.cat([part.features for part in parts])
    return merged


def save_concatenated(parts: Sequence[Embeddings], path: Path) -> None:
    """Save the parts as one dataset. Only ``.npz`` concatenates their features in memory."""
    is_npz = path.suffix.lower() == ".npz"
    merged = concatenate(parts) if is_npz else _concatenate_annotations(parts)
    if len(parts) > 1:
        merged._resolve_classes()
    metadata: dict[str, Any] = {"provenance": dict(merged.provenance), "notes": merged.notes}
    has_default_ids = merged.ids == range(len(merged.ids))
    ids = None if has_default_ids else json.dumps(list(merged.ids), default=lambda id_: id_.item())
    if is_npz:
        arrays = {"x": merged.features, "y": merged.labels, "weights": merged.weights}
        write_archive(path, arrays, metadata | {"ids": ids})
        return
    tensors = {name: [tensor] for name, tensor in merged._get_tensors().items()}
    tensors["features"] = [part.features for part in parts]
    if ids is not None:  # Stored as a tensor, because a safetensors header is limited to 100 MB.
        tensors["ids"] = [torch.frombuffer(bytearray(ids.encode()), dtype=torch.uint8)]
    write_container(path, "embeddings", tensors, metadata | {"classes": merged.classes})


def _concatenate_annotations(parts: Sequence[Embeddings]) -> Embeddings:
    """Return the first part's features with the labels, weights, ids and notes of all parts."""
    merged = copy.copy(parts[0])
    if len(parts) == 1:
        return merged

    def concatenate_column(name: str) -> list[Any] | None:
        columns = [column for part in parts if (column := getattr(part, name)) is not None]
        if 0 < len(columns) < len(parts):
            raise ValueError(f"some batches have {name} and others have none")
        return [value for column in columns for value in column.tolist()] or None

    labels, weights = concatenate_column("labels"), concatenate_column("weights")
    row_count = sum(map(len, parts))
    ids: Sequence[Any]
    if all(isinstance(part.ids, range) for part in parts):
        ids = range(merged.ids[0], merged.ids[0] + row_count)
    else:
        ids = [row_id for part in parts for row_id in part.ids]
    merged._set_annotations(row_count, labels, weights, ids)
    merged.notes = dict(sum((Counter(part.notes) for part in parts), Counter[str]()))
    return merged


def as_embeddings(data: Any, name: str) -> Embeddings:
    """Return ``data`` as embeddings. Error messages call it ``name``."""
    if isinstance(data, Embeddings):
        # The caller, or an optimizer, may have modified the features since they were validated.
        as_feature_matrix(data.features, name)
        return data
    if isinstance(data, str | os.PathLike):
        raise ValueError(f"{name} is a path; read it with otdist.load or otdist.embed first")
    wrapped = Embeddings.__new__(Embeddings)
    wrapped._set_features(data, name)
    return wrapped
