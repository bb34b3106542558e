"""Tables in memory: pandas, Polars and Arrow objects, and Hugging Face datasets."""

import sys
from typing import Any

import pyarrow as pa

from otdist._embedding.sources.columns import MEASUREMENT_TYPES, ColumnSelection
from otdist._embedding.sources.tables.inference import infer_columns
from otdist._embedding.sources.tables.table import Table, translate_table_errors

# The rows that show whether a streaming dataset has measurements, or text that needs streaming.
_STREAM_SAMPLE_ROWS = 100
# Amortizes the cost of a batch.
_STREAM_BATCH_ROWS = 1 << 16


def read_frame(frame: Any) -> Table:
    """Return the table of a pandas, Polars or Arrow frame. The index of pandas is not a column."""
    if hasattr(frame, "iloc"):
        columns = [_convert_series(series) for _, series in frame.items()]
        return Table("source", list(map(str, frame.columns)), columns)
    frame = frame if isinstance(frame, pa.Table) else frame.lazy().collect().to_arrow()
    return Table("source", frame.column_names, frame.columns)


def read_series(series: Any) -> Table:
    return Table("source", ["column0"], read_frame(series.to_frame()).columns, has_header=False)


def read_records(records: list[dict[str, Any]], options: ColumnSelection) -> Table | None:
    """Return the table of a list of dicts, or ``None`` unless their data is measurements."""
    if not _has_measurements(records[:_STREAM_SAMPLE_ROWS], options):
        return None
    with translate_table_errors("source"):
        return read_frame(pa.Table.from_struct_array(pa.array(records)))


def _convert_series(series: Any) -> Any:
    """Return a pandas series as an Arrow array. Scalars of mixed types become text, as in CSV.

    Objects that Arrow cannot hold, such as PIL images and tensors, are returned as a list.
    """
    pandas = sys.modules["pandas"]
    if isinstance(series.dtype, pandas.SparseDtype):
        series = series.sparse.to_dense()
    elif isinstance(series.dtype, pandas.PeriodDtype):
        series = series.dt.to_timestamp()
    try:
        if isinstance(getattr(series.dtype, "categories", series).dtype, pandas.IntervalDtype):
            raise pa.ArrowTypeError("the bins of pandas.cut are categories, and not structs")
        cells = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        values = series.tolist()
        if not all(
            pandas.api.types.is_scalar(each) or hasattr(each, "__fspath__") for each in values
        ):
            return values
        cells = pa.array(list(map(str, values)), pa.large_string(), mask=series.isna().to_numpy())
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])


def read_hub_dataset(dataset: Any, options: ColumnSelection) -> Table | None:
    """Return ``None`` for a dataset with media, nested arrays or a transform, or a text stream.

    The ``datasets`` library decodes those one record at a time.
    """
    library = sys.modules["datasets"]
    features = dataset.features or {}
    scalar_types = library.Value | library.ClassLabel
    if not all(isinstance(getattr(f, "feature", f), scalar_types) for f in features.values()):
        return None
    if isinstance(dataset, library.IterableDataset):
        if not _has_measurements(list(dataset.take(_STREAM_SAMPLE_ROWS)), options):
            return None
        batches = dataset.with_format("arrow").iter(batch_size=_STREAM_BATCH_ROWS)
        data = pa.concat_tables(batches, promote_options="permissive")
    elif dataset.format["type"] == "custom":
        return None
    else:
        columns = None if dataset.format["output_all_columns"] else dataset.format["columns"]
        data = dataset.with_format("arrow", columns)[:]
    class_names = {name: f.names for name, f in features.items() if hasattr(f, "names")}
    return Table("source", data.column_names, data.columns, class_names=class_names)


def _has_measurements(records: list[dict[str, Any]], options: ColumnSelection) -> bool:
    """Return True if the data in the first records of a stream is not one text, vector or file."""
    try:
        sample = pa.Table.from_pylist(records)
    except (pa.ArrowException, TypeError):  # A value is a Python object, or a key is no string.
        return False
    columns = infer_columns(Table("source", sample.column_names, sample.columns), options)
    types = {column.name: column.type for column in columns}
    identifiers = {column.name for column in columns if column.is_identifier}
    names = options.resolve(types, None, identifiers)[0] if records else []
    return len(names) > 1 or any(types[name] in MEASUREMENT_TYPES - {"category"} for name in names)
