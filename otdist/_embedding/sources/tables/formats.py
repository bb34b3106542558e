"""Opening of table files by their suffix, and the JSON and Parquet formats."""

import bisect
import contextlib
import glob
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from otdist._data.validation import format_names
from otdist._embedding.sources.columns import ColumnSelection
from otdist._embedding.sources.tables.delimited import read_delimited
from otdist._embedding.sources.tables.detection import TABLE_FORMATS, get_suffix
from otdist._embedding.sources.tables.table import (
    MAX_IN_MEMORY_BYTES,
    MAX_LINE_BYTES,
    Table,
    connect_duckdb,
    decompress_file,
    store_batches,
    translate_table_errors,
)
from otdist._io.archives import FileTree

# Only ISO dates are converted here, because DuckDB would guess the order of day and month.
_JSON_QUERY = """
    FROM read_json(getvariable('path'), compression = 'uncompressed', sample_size = -1,
        map_inference_threshold = -1, hive_partitioning = false,
        dateformat = '%Y-%m-%d', timestampformat = '%Y-%m-%d %H:%M:%S')
"""

# Large enough to amortize the cost of a batch, and small enough for a wide table.
_PARQUET_BATCH_ROWS = 1 << 17

# Returns a new seekable binary file, which the caller closes.
_Opener = Callable[[], Any]


def read_table_file(path: Path, options: ColumnSelection) -> Table:
    if (file_format := TABLE_FORMATS.get(get_suffix(path))) is None:
        accepted = " ".join(TABLE_FORMATS)
        raise ValueError(f"{path} is not a table; the accepted formats are {accepted}")
    with translate_table_errors(path):
        if file_format == "csv":
            return read_delimited(path, options)
        with decompress_file(path) as plain_path:
            if file_format == "json":
                data = _read_json(plain_path)
                if len(data) == 1 and get_suffix(path) == ".json":
                    data = _unnest_document(data)
                return Table(str(path), data.column_names, data.columns, [path], path.parent)
            opener = partial(pa.OSFile, str(path))
            if plain_path != path:  # The mapping outlives the temporary file.
                opener = partial(pa.BufferReader, pa.memory_map(str(plain_path)).read_buffer())
        return _read_shards(path, [_Shard("", opener)], [path])


def read_parquet_shards(tree: FileTree, names: Sequence[str]) -> Table:
    """Return the rows of all the shards of a directory or an archive, in order.

    Args:
        names: The shards' relative paths, in which a directory ``name=value`` adds a column.
    """
    root, shards = tree.root, []
    for name in names:
        with translate_table_errors(root / name):
            shards.append(_Shard(name, partial(_open_shard, tree, name)))
    with translate_table_errors(root):
        return _read_shards(root, shards, [root / n for n in names] if root.is_dir() else [root])


def _open_shard(tree: FileTree, name: str) -> Any:
    file = tree.get_file(name)
    return pa.OSFile(str(file)) if isinstance(file, Path) else pa.BufferReader(file.getvalue())


def _read_json(path: Path) -> pa.Table:
    """Read with Arrow if every line is an object and each key has one type, else with DuckDB.

    DuckDB takes several times longer, because it must scan every row to find exact types.
    """
    if path.stat().st_size <= MAX_IN_MEMORY_BYTES:
        with contextlib.suppress(pa.ArrowInvalid), pa.memory_map(str(path)) as file:
            return pa.json.read_json(file, pa.json.ReadOptions(block_size=MAX_LINE_BYTES))
    with connect_duckdb() as connection:
        connection.execute("SET VARIABLE path = ?", [glob.escape(str(path.resolve()))])
        rows = connection.sql(_JSON_QUERY)
        # A column of mixed types is JSON, whose strings keep their quotes in a cast.
        cells = [
            f"#{position} ->> '$'" if str(sql_type) == "JSON" else f"#{position}"
            for position, sql_type in enumerate(rows.types, 1)
        ]
        reader = rows.project(", ".join(cells)).to_arrow_reader()
        data = store_batches(reader, reader.schema, path.stat().st_size)
        return data.rename_columns(rows.columns)


def _unnest_document(data: pa.Table) -> pa.Table:
    """Return the table in a JSON object of columns, or in its one list of records."""
    document = data.to_pylist()[0]
    records = [
        cell
        for cell in document.values()
        if isinstance(cell, list) and cell and isinstance(cell[0], dict)
    ]
    if len(records) == 1:
        return pa.Table.from_pylist(records[0])
    if all(isinstance(cell, dict) and all(map(str.isdecimal, cell)) for cell in document.values()):
        # The default of pandas, which keys each cell by its row index.
        return pa.table({name: list(cell.values()) for name, cell in document.items()})
    is_columnar = len(document) > 1 and all(isinstance(cell, list) for cell in document.values())
    return pa.table(document) if is_columnar else data


def _read_shards(root: Path, files: list["_Shard"], paths: Sequence[Path]) -> Table:
    for shard in files:
        if differing := set(shard.schema.names) ^ set(files[0].schema.names):
            raise ValueError(
                f"only one of {files[0].name} and {shard.name} has the columns "
                f"{format_names(sorted(differing))}"
            )
    schema = pa.unify_schemas([shard.schema for shard in files], promote_options="permissive")
    flat_schema = pa.schema([field for field in schema if not _is_bulky(field.type)])
    batches = (batch for shard in files for batch in shard.read_batches(flat_schema))
    flat = store_batches(batches, flat_schema, sum(shard.size for shard in files))
    columns = [
        _ShardedColumn(field, files) if _is_bulky(field.type) else flat[field.name]
        for field in schema
    ]
    directory = root if root.is_dir() else root.parent
    return Table(str(root), schema.names, columns, paths, directory)


def _is_bulky(arrow_type: pa.DataType) -> bool:
    """Return True for the types of vectors and media, which are read only when they are needed."""
    return pa.types.is_nested(arrow_type) or arrow_type in (pa.binary(), pa.large_binary())


class _Shard:
    """One Parquet file. Its schema has the partition columns, and not the index of pandas."""

    def __init__(self, name: str, opener: _Opener) -> None:
        self.name, self.open_file = name, opener
        with opener() as file:
            self.metadata = pq.read_metadata(file)
        schema = self.metadata.schema.to_arrow_schema()
        index_names = (schema.pandas_metadata or {}).get("index_columns", [])
        parts = (part.partition("=") for part in Path(name).parent.parts)
        self._partition = {
            unquote(key): unquote(value)
            for key, separator, value in parts
            if separator and key not in schema.names
        }
        fields = [field for field in schema if field.name not in index_names]
        fields += [pa.field(key, pa.string()) for key in self._partition]
        self.schema = pa.schema([_get_decoded_field(field) for field in fields])
        groups = list(map(self.metadata.row_group, range(self.metadata.num_row_groups)))
        self.row_counts = [group.num_rows for group in groups]
        self.size = sum(group.total_byte_size for group in groups)

    def read_batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        names = [name for name in schema.names if name not in self._partition]
        with self.open_file() as file:
            reader = pq.ParquetFile(file, metadata=self.metadata)
            for batch in reader.iter_batches(_PARQUET_BATCH_ROWS, columns=names):
                for name, value in self._partition.items():
                    batch = batch.append_column(name, pa.repeat(value, len(batch)))
                yield batch.select(schema.names).cast(schema)


def _get_decoded_field(field: pa.Field) -> pa.Field:
    is_dictionary = pa.types.is_dictionary(field.type)
    return pa.field(field.name, field.type.value_type if is_dictionary else field.type)


class _ShardedColumn:
    """A column that is read from its shards, one row group at a time."""

    def __init__(self, field: pa.Field, shards: list[_Shard]) -> None:
        self.type, self._name = field.type, field.name
        self._groups = [(shard, i) for shard in shards for i in range(len(shard.row_counts))]
        row_counts = (shard.row_counts[index] for shard, index in self._groups)
        self._starts = list(itertools.accumulate(row_counts, initial=0))
        self._last_group: tuple[int, Any] = (-1, None)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, rows: slice) -> pa.ChunkedArray:
        start, stop, _ = rows.indices(len(self))
        first, end = bisect.bisect(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        chunks = [chunk for index in range(first, end) for chunk in self._read_group(index).chunks]
        return pa.chunked_array(chunks, self.type).slice(start - self._starts[first], stop - start)

    def _read_group(self, index: int) -> pa.ChunkedArray:
        if self._last_group[0] != index:
            shard, group_index = self._groups[index]
            with shard.open_file() as file:
                reader = pq.ParquetFile(file, metadata=shard.metadata)
                cells = reader.read_row_group(group_index, [self._name], use_threads=False)[0]
            self._last_group = index, cells.cast(self.type)
        return self._last_group[1]
