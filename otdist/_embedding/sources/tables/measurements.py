"""Encoding of numbers, booleans, dates and categories as a feature matrix."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from otdist._data.labels import normalize_text
from otdist._data.schema import (
    MISSING_CATEGORY,
    ColumnEncoding,
    Schema,
    create_column_keys,
    is_numbered_series,
)
from otdist._embedding.sources.tables.cells import MISSING_TEXTS
from otdist._embedding.sources.tables.inference import Column
from otdist._embedding.sources.tables.table import Table
from otdist._runtime.memory import split_range

# A block of this many features is transposed within the CPU's cache.
_BLOCK_FEATURES = 1 << 18
# Fewer rows per block would spend the time on the loop over the columns.
_MIN_BLOCK_ROWS = 1024


def create_schema(columns: list[Column], table: Table) -> Schema:
    """Return the encoding of some of the columns of ``table``."""
    keys = create_column_keys([column.name for column in columns])
    encodings = tuple(map(_create_encoding, keys, columns))
    prefix = keys[0].rstrip("0123456789")
    all_keys = create_column_keys(table.names)
    siblings = [key for key in all_keys if key.rstrip("0123456789") == prefix]
    is_series = is_numbered_series(siblings if set(keys) <= set(siblings) else keys)
    is_numeric = all(encoding.type not in ("category", "date") for encoding in encodings)
    return Schema(encodings, is_numeric and (is_series or not table.has_header))


def _create_encoding(key: str, column: Column) -> ColumnEncoding:
    if column.type == "category":
        return ColumnEncoding.from_categories(key, set(_read_categories(column)))
    if column.error is not None:
        raise ValueError(column.error)
    if column.type == "empty" or np.isfinite(column.values.sum(dtype=np.float64)):
        return ColumnEncoding(key, column.type)
    if (is_infinite := np.isinf(column.values)).any():
        raise ValueError(
            f"row {is_infinite.argmax()} has no finite number in column {column.name!r}; replace "
            "it, or leave the cell empty"
        )
    return ColumnEncoding(key, column.type, compute_present_mean([column]))


def compute_present_mean(columns: list[Column]) -> float:
    """Return the mean of the values of ``columns`` that are not missing."""
    arrays = [column.values for column in columns if column.type != "empty"]
    total = sum(np.nansum(values, dtype=np.float64) for values in arrays)
    return float(total / sum(len(values) - np.isnan(values).sum() for values in arrays))


def _read_categories(column: Column) -> list[str]:
    """Return the category of each of the column's levels."""
    return [
        MISSING_CATEGORY if text.strip() in MISSING_TEXTS else normalize_text(text)
        for text in column.levels[0]
    ]


class FeatureWriter:
    """Encodes rows of ``columns``, which correspond to the columns of ``schema``."""

    def __init__(self, columns: list[Column], schema: Schema) -> None:
        self.columns, self.schema, self._values = columns, schema, []
        for column, encoding in zip(columns, schema.columns, strict=True):
            if encoding.type == "category":
                features = np.array(encoding.find_categories(_read_categories(column)), np.uint8)
                self._values.append(features[column.levels[1]])
            elif column.type == "empty":
                self._values.append(np.broadcast_to(np.nan, len(column.cells)))
            else:
                self._values.append(column.values)

    def encode_rows(self, rows: slice) -> np.ndarray:
        matrix = np.empty((rows.stop - rows.start, self.schema.width))

        def write_block(block: slice) -> None:
            start, stop, _ = block.indices(len(matrix))
            matrix[block] = self._encode_block(slice(rows.start + start, rows.start + stop)).T

        block_rows = max(_BLOCK_FEATURES // matrix.shape[1], _MIN_BLOCK_ROWS)
        if len(blocks := list(split_range(len(matrix), block_rows))) == 1:
            write_block(blocks[0])
        else:
            with ThreadPoolExecutor(pa.cpu_count()) as executor:
                list(executor.map(write_block, blocks))
        return matrix

    def _encode_block(self, rows: slice) -> np.ndarray:
        """Return the transposed features, in which each column is contiguous."""
        block, start = np.empty((self.schema.width, rows.stop - rows.start)), 0
        for encoding, values in zip(self.schema.columns, self._values, strict=True):
            features, start = block[start : start + encoding.width], start + encoding.width
            if encoding.type == "category":
                features[:] = values[rows] == np.arange(len(features), dtype=np.uint8)[:, None]
            elif encoding.fill_value is None:
                features[:] = values[rows]
            else:
                features[1] = is_missing = np.isnan(values[rows])
                features[0] = np.where(is_missing, np.float64(encoding.fill_value), values[rows])
        return block
