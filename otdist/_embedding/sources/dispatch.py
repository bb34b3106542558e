"""Selection of the source class for a path or a Python object."""

import numbers
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from otdist._data.embeddings import Embeddings
from otdist._data.validation import check_one_per_row, is_sparse_matrix
from otdist._embedding.sources.columns import ColumnSelection
from otdist._embedding.sources.files import FileSource, TextLineSource, get_file_modality
from otdist._embedding.sources.objects import (
    ArraySource,
    DatasetSource,
    IterableSource,
    open_huggingface_dataset,
)
from otdist._embedding.sources.records import RecordParser, is_batch
from otdist._embedding.sources.saved import load, restore_from_arrays
from otdist._embedding.sources.source import Chunk, Source
from otdist._embedding.sources.tables.detection import (
    TABLE_FORMATS,
    get_suffix,
    open_only_table,
    open_table_file,
    open_table_object,
    open_table_shards,
)
from otdist._gaussian.gaussian import Gaussian
from otdist._io.archives import Directory, FileTree, open_tree
from otdist._io.npz import NumpyContent, detect_numpy_format, read_arrays
from otdist._runtime.errors import translate_read_errors

# These formats have the same magic number as .npz.
_OTHER_ZIP_SUFFIXES = (".xlsx", ".pt", ".pth")


def open_source(
    source: Any, columns: ColumnSelection, modality: str | None
) -> Source | Embeddings | Gaussian:
    """Return the rows to encode, or the precomputed embeddings or statistics.

    Args:
        modality: The modality that the encoder accepts, if it is known.
    """
    if isinstance(source, Embeddings | Gaussian):
        return source
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(source), columns, modality)
    if isinstance(source, Tensor | np.ndarray) or is_sparse_matrix(source):
        return ArraySource(Chunk(source), modality)
    if (table := open_table_object(source, columns, modality)) is not None:
        return table
    if (dataset := open_huggingface_dataset(source, columns, modality)) is not None:
        return dataset
    if isinstance(source, tuple) and len(source) == 2 and _is_label_column(source[1]):
        if (table := open_table_object(source[0], columns, modality, source[1])) is not None:
            return table
        items = list(source[0]) if isinstance(source[0], tuple) else source[0]
        labels = None if columns.label is False else source[1]
        return _open_files(items, labels, modality) or ArraySource(Chunk(items, labels), modality)
    if isinstance(source, list | tuple) and source:
        return _open_list(list(source), columns, modality)
    if isinstance(source, Mapping) or hasattr(source, "columns"):
        raise ValueError("source is a mapping; pass (items, labels), or a data frame")
    if is_map_style(source):
        return DatasetSource(source, columns, modality)
    if isinstance(source, Iterable):
        return IterableSource(source, columns, modality)
    raise ValueError(f"source must be a path, an array, a dataset or an iterable, not {source!r}")


def is_map_style(source: Any) -> bool:
    """Return True for an object whose rows can be read by index, any number of times."""
    is_sequential = isinstance(source, DataLoader | IterableDataset)
    return isinstance(source, Sized) and hasattr(source, "__getitem__") and not is_sequential


def _is_label_column(column: Any) -> bool:
    if isinstance(column, list):
        return not column or isinstance(column[0], str | numbers.Number)
    return getattr(column, "ndim", 0) == 1 or getattr(column, "shape", ())[1:] == (1,)


def _open_list(items: list[Any], columns: ColumnSelection, modality: str | None) -> Source:
    if all(isinstance(item, str | os.PathLike) for item in items):
        return _open_files(items, None, modality) or ArraySource(Chunk(items), modality)
    are_pairs = all(isinstance(item, tuple) and len(item) == 2 for item in items)
    if are_pairs and isinstance(items[0][1], str | int) and not columns.label:
        paths, labels = map(list, zip(*items, strict=True))
        if files := _open_files(paths, None if columns.label is False else labels, modality):
            return files
    parser = RecordParser(items[0], replace(columns, label=columns.label or None))
    is_batched = is_batch(*parser.split(items[0]), modality)
    return (IterableSource if is_batched else DatasetSource)(items, columns, modality)


def _open_files(items: Any, labels: Any, modality: str | None) -> Source | None:
    """Return the source for a sequence of paths, or ``None`` for text and any other items."""
    is_sequence = isinstance(items, list) or (isinstance(items, np.ndarray) and items.ndim == 1)
    if not is_sequence or not all(isinstance(item, str | os.PathLike) for item in items):
        return None
    counts = Counter(map(get_file_modality, items))
    # Strings are paths only if most of them name images or audio, and text is not expected.
    is_text = modality == "text" or 2 * (counts["image"] + counts["audio"]) <= len(items)
    if not counts or (isinstance(items[0], str) and is_text):
        return None
    kind, *other_kinds = counts
    if kind is None or other_kinds:
        raise ValueError("the paths must be all images, all audio or all .txt files")
    if labels is not None:
        check_one_per_row(np.shape(labels), "labels", len(items))
        labels = labels if isinstance(labels, list) else labels.tolist()
    return FileSource(Directory(Path()), list(map(os.fspath, items)), kind, labels)


def _open_path(
    path: Path, columns: ColumnSelection, modality: str | None
) -> Source | Embeddings | Gaussian:
    if (tree := open_tree(path)) is not None:
        return _open_tree(tree, columns, modality)
    suffix = get_suffix(path)
    with translate_read_errors(path):
        if detect_numpy_format(path) is not None and suffix not in _OTHER_ZIP_SUFFIXES:
            return _open_arrays(read_arrays(path, columns.data, columns.label), modality)
    if (table := open_table_file(path, columns, modality)) is not None:
        return table
    if suffix == ".txt":
        return TextLineSource(path)
    with path.open("rb") as file:
        # A safetensors file starts with an 8-byte length and a JSON object.
        if suffix in (".safetensors", ".npy", ".npz") or file.read(9)[8:] == b"{":
            return load(path)
    raise ValueError(
        f"{path} is not a supported dataset: expected a directory, saved embeddings, or a file "
        f"ending in .npy .npz .txt .zip .tar {' '.join(TABLE_FORMATS)}"
    )


def _open_tree(tree: FileTree, columns: ColumnSelection, modality: str | None) -> Source:
    paths = tree.list_paths()
    for open_table in (open_table_shards, open_only_table):
        if (table := open_table(tree, paths, columns, modality)) is not None:
            return table
    return FileSource.from_tree(tree, paths, modality, columns.label)


def _open_arrays(content: NumpyContent, modality: str | None) -> Source | Embeddings | Gaussian:
    arrays = content.arrays
    if content.metadata or "x" not in arrays:
        return restore_from_arrays(content)
    rows = Chunk(arrays["x"], arrays.get("y"), arrays.get("weights"))
    source = ArraySource(rows, modality, f"array {content.keys.get('y')}")
    source.notes = {"arrays not read": content.unread_count} if content.unread_count else {}
    source.accepted_options = ("column", "label_column") if content.keys else ()
    return source
