"""Recognition of the paths and objects that are tables.

Arrow is imported only after one is recognized, because that takes 0.2 seconds.
"""

import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from otdist._embedding.sources.columns import ColumnSelection
from otdist._embedding.sources.files import get_file_modality, list_data_files
from otdist._embedding.sources.source import Source
from otdist._io.archives import FileTree

TABLE_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_FRAME_CLASSES = "pandas.DataFrame", "polars.DataFrame", "polars.LazyFrame", "pyarrow.Table"
_SERIES_CLASSES = "pandas.Series", "polars.Series"
_HUB_CLASSES = "datasets.Dataset", "datasets.IterableDataset"


def get_suffix(path: Path) -> str:
    """Return the lowercase suffix, ignoring a final ``.gz``."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_data_frame(value: Any) -> bool:
    return _is_instance(value, _FRAME_CLASSES)


def _is_instance(value: Any, class_names: tuple[str, ...]) -> bool:
    # If a library has not been imported, the value cannot be one of its types.
    pairs = (name.split(".") for name in class_names)
    return any(isinstance(value, getattr(sys.modules.get(a), b, ())) for a, b in pairs)


def open_table_file(path: Path, options: ColumnSelection, modality: str | None) -> Source | None:
    """Return the source for a table file or a text file of numbers, and otherwise ``None``."""
    is_text = get_suffix(path) == ".txt" and modality != "text"
    if not is_text and get_suffix(path) not in TABLE_FORMATS:
        return None
    from otdist._embedding.sources.tables import delimited, formats, selection

    read = delimited.read_number_lines if is_text else formats.read_table_file
    table = read(path, options)
    return None if table is None else selection.open_table(table, options, modality)


def open_table_shards(
    tree: FileTree, paths: list[str], options: ColumnSelection, modality: str | None
) -> Source | None:
    """Return the source for the visible Parquet files, unless images or audio outnumber them."""
    parquet_paths = (path for path in paths if path.lower().endswith((".parquet", ".pq")))
    shards = [path for path in parquet_paths if not re.search(r"(^|/)[._]", path)]
    if not shards or sum(get_file_modality(p) in ("image", "audio") for p in paths) > len(shards):
        return None
    from otdist._embedding.sources.tables import formats, selection

    return selection.open_table(formats.read_parquet_shards(tree, shards), options, modality)


def open_only_table(
    tree: FileTree, paths: list[str], options: ColumnSelection, modality: str | None
) -> Source | None:
    """Return the source for a table that is the only data file of a directory or an archive."""
    name, *others = list_data_files(paths) or [""]
    if others or get_suffix(Path(name)) not in TABLE_FORMATS:
        return None
    if isinstance(file := tree.get_file(name), Path):
        return open_table_file(file, options, modality)
    from otdist._embedding.sources.tables import formats, selection

    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, Path(name).name)).write_bytes(file.getbuffer())
        table = formats.read_table_file(path, options)
    table.name, table.paths, table.directory = f"{tree.root}/{name}", [tree.root], tree.root.parent
    return selection.open_table(table, options, modality)


def open_table_object(
    value: Any, options: ColumnSelection, modality: str | None, labels: Any = None
) -> Source | None:
    """Return the source for a data frame, a series, or tabular records, and otherwise ``None``."""
    is_series, is_hub = _is_instance(value, _SERIES_CLASSES), _is_instance(value, _HUB_CLASSES)
    is_records = isinstance(value, list) and bool(value) and type(value[0]) is dict
    if not (is_series or is_hub or is_records or is_data_frame(value)):
        return None
    from otdist._embedding.sources.tables import frames, selection

    if is_hub or is_records:
        table = (frames.read_hub_dataset if is_hub else frames.read_records)(value, options)
    else:
        table = frames.read_series(value) if is_series else frames.read_frame(value)
    if table is not None and labels is not None:
        return selection.open_labeled_table(table, labels, options, modality)
    return None if table is None else selection.open_table(table, options, modality)
