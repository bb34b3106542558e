"""Indexing of labels, and the rules that decide which of them are classes."""

import unicodedata
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otdist._data.validation import ClassNames, as_real_tensor, check_one_per_row, format_names

# The default ``ignore_index`` of PyTorch's losses.
_IGNORE_INDEX = -100
# Public test splits have one of these in every row.
_WITHHELD_LABELS = {-1, _IGNORE_INDEX}


def index_labels(labels: Any, row_count: int, device: torch.device) -> tuple[ClassNames, Tensor]:
    """Return the sorted distinct labels, and each row's index into them."""
    if not isinstance(labels, Tensor):
        # A list becomes an object array, in which 1 and "1" stay distinct.
        labels = np.asarray(labels, dtype=None if hasattr(labels, "dtype") else object)
    check_one_per_row(tuple(labels.shape), "labels", row_count)
    labels = labels.reshape(-1)
    if isinstance(labels, Tensor) or labels.dtype.kind in "bi":
        distinct, index = as_real_tensor(labels, "labels").detach().unique(return_inverse=True)
        classes = tuple(map(_to_class_name, distinct.tolist()))
        if None not in classes:  # Otherwise _to_class_names reports the invalid row.
            return classes, index.to(device)
    names = _to_class_names(labels.tolist())
    classes = tuple(sorted(set(names)))
    class_indices = {name: index for index, name in enumerate(classes)}
    indices = np.fromiter(map(class_indices.__getitem__, names), np.int64, row_count)
    return classes, torch.from_numpy(indices).to(device)


def _to_class_names(labels: list[Any]) -> list[Any]:
    if set(map(type, labels)) == {str}:
        return labels
    names = list(map(_to_class_name, labels))
    for row, (label, name) in enumerate(zip(labels, names, strict=True)):
        if name is None:
            raise ValueError(
                f"labels has {label!r} in row {row}; a label must be a 64-bit integer or a string"
            )
        if type(name) is not type(names[0]):
            raise ValueError(
                f"labels mixes integers and strings: {names[0]!r} in row 0, {label!r} in row {row}"
            )
    return names


def _to_class_name(label: Any) -> Any:
    """Return ``label`` as an ``int`` or a ``str``, or ``None`` if it is invalid."""
    if isinstance(label, np.generic | Tensor):
        label = label.tolist()
    if isinstance(label, bytes):
        try:
            return label.decode()
        except UnicodeDecodeError:
            return None
    if isinstance(label, str):
        return str.__str__(label)
    is_integer = isinstance(label, int) or (isinstance(label, float) and label.is_integer())
    return int(label) if is_integer and -(2**63) <= label < 2**63 else None


def normalize_text(text: str) -> str:
    """Return a key that ignores case, whitespace, Unicode form and a period after the last word."""
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\0", "").split())
    return key[:-1] if key.endswith(".") and key[-3:-1].isalpha() else key


def check_no_ignore_index(classes: ClassNames, class_index: Tensor) -> None:
    if _IGNORE_INDEX in classes:
        row_count = int((class_index == classes.index(_IGNORE_INDEX)).sum())
        raise ValueError(
            f"{row_count} rows have the label {_IGNORE_INDEX}, PyTorch's ignore index, which is "
            "not a class; remove them, or use no labels with label_column=False (--no-labels)"
        )


def resolve_classes(classes: ClassNames, class_index: Tensor) -> tuple[Any, Any]:
    """Return the classes and the class index of a complete dataset, or two ``None`` values.

    Labels that are all withheld are no labels. Labels with the same ``normalize_text`` are one
    class, which is named by the most frequent of them.
    """
    if set(classes) <= _WITHHELD_LABELS:
        return None, None
    groups: dict[str, list[int]] = {}
    for index, name in enumerate(classes):
        if isinstance(name, str):
            groups.setdefault(normalize_text(name), []).append(index)
    if len(groups) in (0, len(classes)):
        return classes, class_index
    counts, names = class_index.bincount().tolist(), list(map(str, classes))
    for key, indices in groups.items():
        spellings = sorted({names[index].strip() for index in indices})
        if len(key) == 1 and key.isalpha() and len(spellings) > 1:
            raise ValueError(
                f"the labels {format_names(spellings)} differ only in letter case, and may be one "
                "class or two; give one class one spelling, or different classes different names"
            )
        name = names[max(indices, key=lambda index: (counts[index], names[index]))].strip()
        for index in indices:
            names[index] = name
    merged_classes, renumbering = index_labels(names, len(names), class_index.device)
    return merged_classes, renumbering[class_index]
