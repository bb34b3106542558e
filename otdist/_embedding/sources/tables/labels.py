"""The labels in a table's label column."""

from typing import Any

import numpy as np
import torch

from otdist._data.labels import check_no_ignore_index, index_labels, normalize_text, resolve_classes
from otdist._embedding.sources.tables.inference import Column, has_only_integers
from otdist._embedding.sources.tables.table import Table

# A numeric target with more distinct values than this may be a quantity, and not a rating scale.
_MAX_RATING_LEVELS = 20
# An integer target is a quantity if its values have fewer rows than this each, on average.
_MIN_ROWS_PER_INTEGER_CLASS = 5
_REGRESSION_NAMES = {"target", "y"}
_MAX_EXACT_INTEGER = 2**53


def is_real_valued(column: Column, *, is_explicit: bool) -> bool:
    """Return True for a regression target, whose values are not classes."""
    if column.type != "number" or column.error is not None:
        return False
    distinct = np.unique(column.values[column.values == column.values])
    has_many_levels = len(distinct) > _MAX_RATING_LEVELS
    if not has_only_integers(distinct):
        return has_many_levels or 2 * len(distinct) > len(column.values)
    if is_explicit or not has_many_levels or normalize_text(column.name) not in _REGRESSION_NAMES:
        return False
    is_sparse = len(distinct) * _MIN_ROWS_PER_INTEGER_CLASS > len(column.values)
    return is_sparse and distinct[-1] - distinct[0] >= len(distinct)  # Class indices have no gaps.


def read_labels(column: Column, table: Table) -> np.ndarray | None:
    """Return each row's integer or string label, or ``None`` if all of them are withheld."""
    if column.type == "empty":
        return None
    if column.type in ("vector", "other"):
        raise ValueError(
            f"the label column {column.name!r} does not have one integer or string per row; pass "
            "another label_column= (--label-column), or label_column=False (--no-labels)"
        )
    names, indices = _read_levels(column)
    if "" in names:
        raise ValueError(
            f"row {int((indices == names.index('')).argmax())} has no label in column "
            f"{column.name!r}; remove such rows, or pass label_column=False (--no-labels)"
        )
    distinct, renumbering = index_labels(names, len(names), torch.device("cpu"))
    classes, class_index = resolve_classes(distinct, renumbering[torch.from_numpy(indices).long()])
    if classes is None:
        return None
    check_no_ignore_index(classes, class_index)
    if class_names := (table.class_names or {}).get(column.name):
        classes = [class_names[index] if index >= 0 else str(index) for index in classes]
    dtype = object if isinstance(classes[0], str) else np.int64
    return np.array(classes, dtype)[class_index.numpy()]


def _read_levels(column: Column) -> tuple[list[Any], np.ndarray]:
    """Return the distinct labels, of which a missing one is empty, and each row's index."""
    texts, indices = column.levels
    texts = [text.strip() for text in texts]
    if column.type == "boolean":
        return [t.lower() if t.lower() in ("true", "false") else t for t in texts], indices
    if column.type != "number" or column.error is not None:
        return texts, indices
    values = np.empty(len(texts), column.values.dtype)
    values[indices] = column.values
    names = []
    for text, value in zip(texts, values.tolist(), strict=True):
        is_exact = abs(value) <= _MAX_EXACT_INTEGER or not text.isdecimal()
        names.append("" if value != value else value if is_exact else int(text))
    # "01" and "1" are different codes.
    has_codes = any(text[:1] == "0" and text[1:2].isdecimal() for text in texts)
    if has_codes and len(set(names)) < len(set(texts)):
        return texts, indices
    is_integer = has_only_integers(values) and not any(abs(values) >= 2**63)
    return (names if is_integer else list(map(str, names))), indices
