"""The sources for a table: its data columns, read as text, vectors, media or measurements."""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from otdist._data.schema import Schema
from otdist._embedding.sources.columns import ColumnSelection
from otdist._embedding.sources.images import read_image_shape
from otdist._embedding.sources.records import decode_item, infer_modality, open_media
from otdist._embedding.sources.source import Chunk, IndexedSource, split_rows
from otdist._embedding.sources.tables.cells import split_vectors, to_floats
from otdist._embedding.sources.tables.inference import Column
from otdist._embedding.sources.tables.measurements import FeatureWriter, create_schema
from otdist._embedding.sources.tables.table import Table, translate_table_errors
from otdist._runtime.files import compute_digest, compute_file_digest

# Encoded files per read when a column is scanned without decoding, which bounds the memory.
_SCAN_ROWS = 256


class TableSource(IndexedSource):
    """The data columns of a table, with its labels.

    Attributes:
        columns: All the columns of the table, by name.
        data_columns: Those that are read.
        labels: Each row's label, or ``None``.
        options: Those that selected and parsed the columns.
        exclusion_reasons: Why each column is excluded if it is not one of ``data_columns``.
    """

    def __init__(self, table: Table, columns: dict[str, Column], data_names: list[str]) -> None:
        self.table, self.columns, self.length = table, columns, len(table)
        self.data_columns = [columns[name] for name in data_names]
        self.options = ColumnSelection()
        self.exclusion_reasons: dict[str, str] = {}
        self.accepted_options: tuple[str, ...] = (
            "column",
            "label_column",
            "exclude_columns",
            "decimal",
            "day_first",
        )
        self.accepted_options += ("header",) * (table.delimiter is not None)

    def update_report(self) -> None:
        """Set ``used_columns`` and ``excluded_columns`` from the current data columns."""
        self.used_columns = {
            column.name: "text" if self.kind == "text" else column.type
            for column in self.data_columns
            if column.type != "empty"
        }
        reasons = self.exclusion_reasons.items()
        self.excluded_columns = {
            name: why for name, why in reasons if name not in self.used_columns
        }

    def read(self, row_slice: slice) -> Chunk:
        with translate_table_errors(self.table.name):
            items = self._read_items(row_slice)
        return Chunk(items, None if self.labels is None else self.labels[row_slice])

    @abstractmethod
    def _read_items(self, rows: slice) -> Any: ...

    def compute_fingerprint(self) -> str | None:
        if not self.table.paths:
            return None
        with translate_table_errors(self.table.name):
            content_digest = compute_file_digest([*self.table.paths, *self._list_linked_files()])
        # The provenance depends on the other tables of the call.
        return compute_digest(repr(self.options), self.kind, self.provenance, content_digest)

    def _list_linked_files(self) -> list[Path]:
        return []


class TextColumnSource(TableSource):
    kind = "text"

    def _read_items(self, rows: slice) -> list[str]:
        return self.data_columns[0].cells[rows].cast(pa.large_string()).fill_null("").to_pylist()


class VectorColumnSource(TableSource):
    """One column of lists, or of vectors written as text."""

    kind = "features"

    def __init__(self, table: Table, columns: dict[str, Column], data_names: list[str]) -> None:
        super().__init__(table, columns, data_names)
        self._dim = pc.list_value_length(self._read_lists(slice(1)))[0].as_py() or np.nan

    def _read_lists(self, rows: slice) -> Any:
        (column,) = self.data_columns
        return split_vectors(column.cells[rows]) if column.has_strings else column.cells[rows]

    def _read_items(self, rows: slice) -> np.ndarray:
        (column,), lists = self.data_columns, self._read_lists(rows)
        if len(invalid := np.flatnonzero(to_floats(pc.list_value_length(lists)) != self._dim)):
            raise ValueError(
                f"the vectors in rows 0 and {rows.start + invalid[0]} differ in length, or are "
                f"missing, in column {column.name!r}"
            )
        elements = pc.list_flatten(lists)
        if column.has_strings and pc.any(pc.equal(elements, "...")).as_py():
            raise ValueError(
                f"the vectors in column {column.name!r} are abbreviated with '...'; write them as "
                "lists, or save the table as Parquet"
            )
        # An object in memory keeps its dtype, as an array does: an encoder may need token ids.
        keeps_dtype = not (self.table.paths or elements.null_count) and pa.types.is_primitive(
            elements.type
        )
        matrix = (elements.to_numpy() if keeps_dtype else to_floats(elements)).reshape(
            len(lists), -1
        )
        if not (is_finite := np.isfinite(matrix).all(1)).all():
            row = rows.start + is_finite.argmin()
            raise ValueError(f"row {row} has no finite number in column {column.name!r}")
        return matrix


class MediaColumnSource(TableSource):
    """One column of paths, of encoded files, of the hub's structs, or of Python objects."""

    def infer_kind(self, modality: str | None) -> None:
        (column,) = self.data_columns
        self.kind = column.type
        self.reads_files = column.type != "other" and not isinstance(column.cells, list)
        if column.type == "other":
            (first,) = self._read_items(slice(0, 1))
            if isinstance(first, np.ndarray) and first.dtype.kind not in "biuf":
                raise ValueError(
                    f"the lists in column {column.name!r} are not numbers: {first!s:.60}"
                )
            self.kind = infer_modality(first, modality)

    def _read_items(self, rows: slice) -> list[Any]:
        return list(map(decode_item, self._read_cells(rows)))

    def _read_cells(self, rows: slice) -> Iterator[Any]:
        """Yield the cells, with each file as a mapping for ``decode_item``."""
        (column,) = self.data_columns
        for row, cell in enumerate(column.read_objects(rows), rows.start):
            if cell is None:
                raise ValueError(f"row {row} has no value in column {column.name!r}")
            if isinstance(cell, str | bytes):
                cell = {"path": cell} if isinstance(cell, str) else {"bytes": cell}
            if isinstance(cell, dict) and column.type != "other" and "array" not in cell:
                content, path = cell.get("bytes"), cell.get("path") or f"row {row}"
                path = self.table.resolve_path(path) if content is None else path
                cell = {"path": path, "bytes": content, "kind": column.type}
            yield cell

    def _scan_files(self) -> Iterator[dict[str, Any]]:
        for rows in split_rows(_SCAN_ROWS, 0, None, self.length):
            yield from (c for c in self._read_cells(rows) if isinstance(c, dict) and "bytes" in c)

    def _list_linked_files(self) -> list[Path]:
        return [cell["path"] for cell in self._scan_files() if cell["bytes"] is None]

    def read_image_shapes(self) -> set[tuple[int, int, int]]:
        with translate_table_errors(self.table.name):
            return {read_image_shape(*open_media(cell)) for cell in self._scan_files()}


class MeasurementSource(TableSource):
    """Columns of numbers, booleans, dates and categories."""

    kind = "features"
    schema: Schema

    def set_columns(self, columns: list[Column], schema: Schema | None = None) -> None:
        """Read ``columns``, with the encoding of ``schema`` or else with their own."""
        with translate_table_errors(self.table.name):
            self.schema = schema or create_schema(columns, self.table)
        self.data_columns, self._writer = columns, FeatureWriter(columns, self.schema)
        self.provenance = self.schema.to_provenance()
        self.update_report()

    def _read_items(self, rows: slice) -> np.ndarray:
        return self._writer.encode_rows(rows)
