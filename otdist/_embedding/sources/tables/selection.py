"""From a table to its source: which columns are the data, the label, or excluded."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from otdist._data.labels import normalize_text
from otdist._data.schema import is_numbered_series
from otdist._data.validation import check_one_per_row, format_names
from otdist._embedding.sources.columns import (
    MEASUREMENT_TYPES,
    ColumnSelection,
    as_keys,
    is_id_name,
)
from otdist._embedding.sources.tables.inference import Column, has_only_integers, infer_columns
from otdist._embedding.sources.tables.labels import is_real_valued, read_labels
from otdist._embedding.sources.tables.source import (
    MeasurementSource,
    MediaColumnSource,
    TableSource,
    TextColumnSource,
    VectorColumnSource,
)
from otdist._embedding.sources.tables.table import Table, translate_table_errors

# Names that suggest a label, but that a feature can have too.
_POSSIBLE_LABEL_NAME = re.compile(
    r".*(label|target).*|(.*[\W_])?(class|cls|lbl|digit|species|outcome|diagnosis|cluster|gt)"
)
_TOTAL_CELL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt")
# A printed total is rounded.
_TOTAL_RTOL = 1e-3
# Numbered columns are features of one kind from this count, so that another name stands out.
_MIN_SERIES_LENGTH = 3


def open_table(table: Table, options: ColumnSelection, modality: str | None) -> TableSource:
    """Return the source for ``table``.

    Args:
        modality: The modality that the encoder accepts, if it is known.
    """
    with translate_table_errors(table.name):
        if not len(table):
            raise ValueError("the table has no rows")
        inferred, notes = infer_columns(table, options), {}
        if table.delimiter is not None and _has_total_row(inferred):
            table = replace(table, columns=[cells[:-1] for cells in table.columns])
            inferred, notes = infer_columns(table, options), {"total row skipped": 1}
        columns = _index_columns(inferred)
        if not table.has_header and options.label is None:
            options = replace(options, label=_guess_unnamed_label(columns, options))
        types = {name: column.type for name, column in columns.items()}
        identifiers = {name for name, column in columns.items() if column.is_identifier}
        data_names, label_name = options.resolve(types, modality, identifiers)
        prefers_text = bool(as_keys(options.data)) or label_name is not None or not table.has_header
        source = _create_source(table, columns, data_names, modality, prefers_text)
        if isinstance(source, MediaColumnSource):
            source.infer_kind(modality)
        source.notes, source.options = notes, options
        source.exclusion_reasons = {
            name: "identifier" if name in identifiers or is_id_name(name, type_) else type_
            for name, type_ in types.items()
        } | dict.fromkeys(options.find_excluded(list(columns)), "exclude_columns")
        if label_name is not None:
            _set_labels(source, columns[label_name], is_explicit=bool(as_keys(options.label)))
        elif options.data is None and options.label is None and source.kind == "features":
            _check_no_label_candidate(source.data_columns)
    if isinstance(source, MeasurementSource):
        source.set_columns(source.data_columns)
    source.update_report()
    return source


def open_labeled_table(
    table: Table, labels: Any, options: ColumnSelection, modality: str | None
) -> TableSource:
    """Return the source for ``(table, labels)``, in which no column is the label."""
    if as_keys(options.label):
        raise ValueError("label_column does not apply to (items, labels)")
    source = open_table(table, replace(options, label=False), modality)
    if options.label is not False:
        labels = labels.numpy(force=True) if isinstance(labels, Tensor) else labels
        array = np.asarray(labels, None if hasattr(labels, "dtype") else object)
        check_one_per_row(array.shape, "labels", len(table))
        source.labels, source.has_labels, source.label_source = array, True, "given labels"
    return source


def _has_total_row(columns: list[Column]) -> bool:
    """Return True if the last row has a cell such as ``Total``, and the sum of some column."""
    last_cells = (column.cells[-1].as_py() or "" for column in columns[:2])
    if not any(_TOTAL_CELL.fullmatch(normalize_text(cell)) for cell in last_cells):
        return False
    numbers = (column.values for column in columns if column.type == "number")
    return any(np.isclose(np.nansum(each[:-1]), each[-1], _TOTAL_RTOL) for each in numbers)


def _index_columns(columns: list[Column]) -> dict[str, Column]:
    """Return the columns by name. Only the first can have values without a name: the index."""
    indexed: dict[str, Column] = {}
    for column in columns:
        if not column.name.strip() and indexed:
            if column.type != "empty" and any(each.type != "empty" for each in indexed.values()):
                raise ValueError(
                    f"{len(column.cells) - column.cells.null_count} rows have cells with no "
                    "header; quote text that contains the delimiter"
                )
        elif column.name in indexed:
            raise ValueError(f"two columns are named {column.name!r}")
        else:
            indexed[column.name] = column
    return indexed


def _guess_unnamed_label(columns: dict[str, Column], options: ColumnSelection) -> str | None:
    """Return the one category among numbers, or the one column beside text, paths or vectors."""
    unavailable = options.find_data(list(columns)) + options.find_excluded(list(columns))
    present = [column for column in columns.values() if column.type != "empty"]
    candidates = [each for each in present if each.type == "category" and not each.is_identifier]
    if len(present) == 2 and any(column.type not in MEASUREMENT_TYPES for column in present):
        candidates = [column for column in present if column.type in MEASUREMENT_TYPES]
    is_label = len(candidates) == 1 < len(present) and candidates[0].name not in unavailable
    return candidates[0].name if is_label else None


def _create_source(
    table: Table,
    columns: dict[str, Column],
    data_names: list[str],
    modality: str | None,
    prefers_text: bool,
) -> TableSource:
    """Return the source for the data columns. With ``prefers_text``, a lone category is text."""
    non_empty = [name for name in data_names if columns[name].type != "empty"]
    if not non_empty:
        raise ValueError(f"the column {data_names[0]!r} has no values")
    if len(non_empty) == 1:
        column = columns[non_empty[0]]
        is_text = column.type == "category" and (prefers_text or column.is_identifier)
        if is_text or column.type == "text" or (modality == "text" and column.type != "other"):
            return TextColumnSource(table, columns, non_empty)
        if column.type == "vector" and modality == "audio" and not column.has_strings:
            return MediaColumnSource(table, {column.name: replace(column, type="other")}, non_empty)
        if column.type not in MEASUREMENT_TYPES:
            source_type = VectorColumnSource if column.type == "vector" else MediaColumnSource
            return source_type(table, columns, non_empty)
    if others := [name for name in non_empty if columns[name].type not in MEASUREMENT_TYPES]:
        raise ValueError(
            "column must select one column of text, vectors or media, or columns of numbers, "
            f"booleans, dates and categories, not {format_names(others)}"
        )
    return MeasurementSource(table, columns, data_names)


def _set_labels(source: TableSource, column: Column, *, is_explicit: bool) -> None:
    if is_real_valued(column, is_explicit=is_explicit):
        source.exclusion_reasons[column.name] = "real-valued target"
    elif (labels := read_labels(column, source.table)) is None:
        source.exclusion_reasons[column.name] = "withheld labels"
    else:
        source.labels, source.has_labels = labels, True
        source.label_source = f"column {column.name!r}"
        del source.exclusion_reasons[column.name]


def _check_no_label_candidate(columns: list[Column]) -> None:
    """Reject a numeric table in which a column of class indices has an unusual name.

    The column must stand out: as the only one outside a numbered series, or among real values by
    its name or by being first or last.
    """
    columns = [column for column in columns if column.type != "empty"]
    if any(column.type != "number" or column.error for column in columns):
        return
    keys = [normalize_text(column.name) for column in columns]
    numbered = [key for key in keys if re.search(r"\d", key)]
    is_series = len(keys) - 1 == len(numbered) >= _MIN_SERIES_LENGTH
    is_series = is_series and is_numbered_series(numbered)
    is_integer = [has_only_integers(column.values) for column in columns]
    is_mostly_real = 2 * sum(is_integer) < len(columns)
    for index, (column, key) in enumerate(zip(columns, keys, strict=True)):
        stands_out = index in (0, len(columns) - 1) or _POSSIBLE_LABEL_NAME.fullmatch(key)
        is_candidate = (is_mostly_real and stands_out) or (is_series and key not in numbered)
        if is_candidate and is_integer[index] and _are_class_indices(column.values):
            raise ValueError(
                f"the column {column.name!r} may be the label or a feature; name it as "
                "label_column= (--label-column), or pass label_column=False (--no-labels)"
            )


def _are_class_indices(values: np.ndarray) -> bool:
    """Return True for repeated integers that start at -1, 0 or 1 and have few gaps."""
    distinct = np.unique(values)
    is_dense = abs(distinct[0]) <= 1 and distinct[-1] <= 2 * len(distinct)
    return bool(is_dense) and 2 <= len(distinct) <= len(values) / 2
