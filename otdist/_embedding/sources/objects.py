"""Sources that are Python objects: arrays, datasets, iterables and Hugging Face datasets."""

import copy
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otdist._data.validation import as_real_tensor, check_one_per_row, is_sparse_matrix
from otdist._embedding.sources.columns import ColumnSelection
from otdist._embedding.sources.loaders import iterate_records
from otdist._embedding.sources.records import (
    RecordParser,
    copy_item,
    decode_item,
    infer_modality,
    is_batch,
)
from otdist._embedding.sources.source import Chunk, IndexedSource, Source, split_rows
from otdist._runtime.files import compute_digest


class ArraySource(IndexedSource):
    """Items along the first axis of a tensor, an array or a sparse matrix, or in a list."""

    accepted_options: tuple[str, ...] = ()

    def __init__(
        self, rows: Chunk, modality: str | None, label_source: str = "given labels"
    ) -> None:
        items = rows.items
        self.is_sparse = is_sparse_matrix(items)
        if self.is_sparse:
            items = items.tocsr()
        elif isinstance(items, Tensor) and items.layout != torch.strided:
            raise ValueError(f"source must be dense or a SciPy matrix, not a {items.layout} tensor")
        if (
            isinstance(items, np.ndarray)
            and items.dtype.kind in "UO"
            and math.prod(items.shape[1:]) == 1
        ):
            items = items.ravel().tolist()
        if isinstance(items, list) and items and not isinstance(items[0], str):
            items = [decode_item(item) for item in items]
        shape = (len(items), None) if isinstance(items, list) else tuple(items.shape)
        if not shape or not shape[0]:
            raise ValueError("source has no rows")
        if len(shape) == 1:
            raise ValueError(f"source is a flat vector of {shape[0]} numbers; make it (n, d)")
        self.length, self.has_labels = shape[0], rows.labels is not None
        self.label_source = label_source if self.has_labels else None
        for name, column in (("labels", rows.labels), ("weights", rows.weights)):
            if column is not None:
                check_one_per_row(getattr(column, "shape", (len(column),)), name, self.length)
        self.rows = rows._replace(items=items)
        self.kind = infer_modality(self.read(slice(0, 1)).items[0], modality)

    def read(self, row_slice: slice) -> Chunk:
        chunk = self.rows.select(row_slice)
        return (
            chunk._replace(items=as_real_tensor(chunk.items, "source")) if self.is_sparse else chunk
        )

    def compute_fingerprint(self) -> str | None:
        if self.is_sparse or (isinstance(self.rows.items, list) and self.kind != "text"):
            return None
        return compute_digest(*map(_to_digest_input, self.rows))


def _to_digest_input(column: Any) -> Any:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        return torch.from_numpy(np.require(column, column.dtype.newbyteorder("="), ["C", "W"]))
    return column if column is None or isinstance(column, Tensor) else list(map(repr, column))


class DatasetSource(IndexedSource):
    """An object with ``__len__`` and ``__getitem__``. Labels come only from its records."""

    def __init__(self, dataset: Any, columns: ColumnSelection, modality: str | None) -> None:
        self._dataset, self.length = dataset, len(dataset)
        if not self.length:
            raise ValueError("source has no rows")
        self._parser = RecordParser(first := dataset[0], columns)
        item, label = _read_record(self._parser, first)
        self.kind, self.has_labels = infer_modality(item, modality), label is not None
        self._parser.describe_fields(self)

    def read_row(self, index: int) -> tuple[Any, Any]:
        """Return the decoded item and the label of one row."""
        return _read_record(self._parser, self._dataset[index])

    def read(self, row_slice: slice) -> Chunk:
        return collate_rows(map(self.read_row, range(row_slice.start, row_slice.stop)))


def _read_record(parser: RecordParser, record: Any) -> tuple[Any, Any]:
    """Return copies of a row's item and label, because the next row may overwrite them."""
    item, label = parser.split(record)
    label = label.tolist() if isinstance(label, Tensor | np.ndarray) else copy.copy(label)
    return decode_item(copy_item(item)), label


def collate_rows(pairs: Iterable[tuple[Any, Any]]) -> Chunk:
    """Return the chunk of a non-empty sequence of ``(item, label)`` pairs."""
    items, labels = map(list, zip(*pairs, strict=True))
    return Chunk(items, None if all(label is None for label in labels) else labels)


class IterableSource(Source):
    """A ``DataLoader``, or any iterable of batches or of rows. It can be read only once."""

    def __init__(
        self, iterable: Iterable[Any], columns: ColumnSelection, modality: str | None
    ) -> None:
        records, is_batched = iterate_records(iterable)
        first = next(records)
        if is_batched is None:  # Without its label, a row can look like a batch.
            parser = RecordParser(first, replace(columns, label=columns.label or None))
            is_batched = is_batch(*parser.split(first), modality)
        self._parser, self._is_batched = RecordParser(first, columns), is_batched
        # A pair is one row, or one batch of rows.
        read = self._read_batch if is_batched else partial(_read_record, self._parser)
        self._pairs: Iterator[tuple[Any, Any]] = map(read, itertools.chain([first], records))
        ((data, label),) = self._peek_pairs(1)
        self.kind = infer_modality(data[0] if is_batched else data, modality)
        self.has_labels = label is not None
        self._parser.describe_fields(self)

    def _read_batch(self, record: Any) -> tuple[Any, Any]:
        """Return copies of a batch's items and labels, because the next may overwrite them."""
        items, labels = self._parser.split(record)
        if isinstance(items, tuple | list):
            items = [decode_item(copy_item(item)) for item in items]
        else:
            items = as_real_tensor(items, "source") if is_sparse_matrix(items) else copy_item(items)
        if isinstance(items, Tensor) and items.ndim == 1:
            raise ValueError(
                "a batch's data is a flat vector; yield (n, d) batches, or pass the DataLoader "
                "itself if its rows are lists"
            )
        if isinstance(labels, Sized):
            check_one_per_row((len(labels),), "labels", len(items))
        return items, list(labels) if isinstance(labels, tuple | list) else copy_item(labels)

    def _peek_pairs(self, count: int) -> list[tuple[Any, Any]]:
        pairs = list(itertools.islice(self._pairs, count))
        self._pairs = itertools.chain(pairs, self._pairs)
        return pairs

    def peek_items(self, count: int) -> Iterator[Any]:
        if not self._is_batched:
            return (item for item, _ in self._peek_pairs(count))
        batch_size = len(self._peek_pairs(1)[0][0])
        batches = self._peek_pairs(math.ceil(count / batch_size))
        return itertools.islice((item for items, _ in batches for item in items), count)

    def read_chunks(self, chunk_size: int, start: int, stop: int | None) -> Iterator[Chunk]:
        # A source of unknown length is never sharded, resumed or previewed.
        assert start == 0 and stop is None
        if not self._is_batched:
            while pairs := list(itertools.islice(self._pairs, chunk_size)):
                yield collate_rows(pairs)
        for items, labels in self._pairs:
            yield from map(Chunk(items, labels).select, split_rows(chunk_size, 0, None, len(items)))


def open_huggingface_dataset(
    dataset: Any, columns: ColumnSelection, modality: str | None
) -> Source | None:
    """Return the source for an object of the ``datasets`` library, or ``None`` for any other."""
    # If the library has not been imported, the object cannot be one of its types.
    if (library := sys.modules.get("datasets")) is None or not hasattr(library, "DatasetDict"):
        return None
    if isinstance(dataset, library.DatasetDict | library.IterableDatasetDict):
        raise ValueError(f"source has the splits {', '.join(map(str, dataset))}; pass one of them")
    if not isinstance(dataset, library.Dataset | library.IterableDataset):
        return None
    audio_columns, class_names = set(), {}
    for name, feature in (dataset.features or {}).items():
        if isinstance(feature, library.Audio):  # The library's decoder requires FFmpeg.
            dataset = dataset.cast_column(name, library.Audio(decode=False))
            audio_columns.add(name)
        elif isinstance(feature, library.ClassLabel):
            class_names[name] = feature.names
    adapter = _HuggingFaceAdapter(dataset, audio_columns, class_names, columns)
    source_type = DatasetSource if isinstance(dataset, library.Dataset) else IterableSource
    source = source_type(adapter, ColumnSelection(), modality)
    RecordParser(next(iter(dataset)), columns).describe_fields(source)
    return source


@dataclass(frozen=True)
class _HuggingFaceAdapter:
    """Presents a dataset as ``(data, label)`` pairs, with class indices replaced by names."""

    dataset: Any
    audio_columns: set[str]
    class_names: dict[str, list[str]]
    columns: ColumnSelection

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self._split_row(self.dataset[index])

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return map(self._split_row, self.dataset)

    def _split_row(self, row: dict[str, Any]) -> tuple[Any, Any]:
        row = row | {name: row[name] | {"kind": "audio"} for name in self.audio_columns & set(row)}
        for name in self.class_names.keys() & row.keys():
            # A split whose labels are withheld has -1 in every row.
            is_labeled = row[name] is not None and row[name] >= 0
            row[name] = self.class_names[name][int(row[name])] if is_labeled else None
        return RecordParser(row, self.columns).split(row)
