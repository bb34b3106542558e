"""Agreement on the columns of the tables of one call, before any of them is read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from otdist._data.labels import normalize_text
from otdist._data.schema import Schema, merge_schemas
from otdist._embedding.sources.tables.inference import Column
from otdist._embedding.sources.tables.measurements import compute_present_mean
from otdist._embedding.sources.tables.source import MeasurementSource


def reconcile_tables(inputs: Sequence[tuple[str, Any]], shares_encoding: bool) -> None:
    """Make the ``(name, MeasurementSource)`` pairs agree, and reject columns that do not match.

    Args:
        shares_encoding: Whether an encoder takes the features by position, before alignment.
    """
    names, sources = zip(*inputs, strict=True)
    _reconcile_types(sources)
    common, renamed = merge_schemas([source.schema for source in sources], names)
    if shares_encoding:
        _share_encoding(sources, renamed, common)


def _reconcile_types(sources: Sequence[MeasurementSource]) -> None:
    """Give a column the same role in every table, where their rows suggest different ones.

    The largest table decides whether a column is an identifier, because 20 rows of distinct cities
    look like one. A boolean or a count is a category if another table has further levels.
    """
    by_key: dict[str, list[Column]] = {}
    for source in sorted(sources, key=lambda source: -source.length):
        for name, column in source.columns.items():
            if column.type != "empty":
                by_key.setdefault(normalize_text(name), []).append(column)
    used_keys = [{normalize_text(each.name) for each in source.data_columns} for source in sources]
    used_by_any, used_by_all = set.union(*used_keys), set.intersection(*used_keys)
    for source, used in zip(sources, used_keys, strict=True):
        selected = {column.name: column for column in source.data_columns}
        for name, column in source.columns.items():
            peers = by_key.get(key := normalize_text(name), [])
            if column.type == "empty" or key not in used_by_any:
                continue
            if key not in used_by_all and any(peer.is_identifier for peer in peers):
                if peers[0].is_identifier:
                    selected.pop(name, None)
                    source.exclusion_reasons[name] = "identifier"
                elif key not in used and column.type in ("category", "number"):
                    selected[name] = column
            if name in selected and any(_extends_levels(peer, column) for peer in peers):
                selected[name] = replace(column, type="category")
        if list(map(id, selected.values())) != list(map(id, source.data_columns)):
            source.set_columns(list(selected.values()))


def _extends_levels(peer: Column, column: Column) -> bool:
    """Return True if ``peer`` is a category that has most of the values of ``column``."""
    if peer.type != "category" or column.type not in ("boolean", "number"):
        return False
    levels, peer_levels = (set(map(normalize_text, each.levels[0])) for each in (column, peer))
    return 2 * len(levels & peer_levels) > len(levels)


def _share_encoding(
    sources: Sequence[MeasurementSource], renamed: list[Schema], common: Schema
) -> None:
    tables = [
        dict(zip(schema.names, source.data_columns, strict=True))
        for source, schema in zip(sources, renamed, strict=True)
    ]
    encodings = []
    for encoding in common.columns:
        if encoding.fill_value is not None:
            columns = [table[encoding.name] for table in tables if encoding.name in table]
            encoding = replace(encoding, fill_value=compute_present_mean(columns))
        encodings.append(encoding)
    common = replace(common, columns=tuple(encodings))
    for source, table in zip(sources, tables, strict=True):
        source.set_columns([table[name] for name in common.names], common)
