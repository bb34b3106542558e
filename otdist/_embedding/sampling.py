"""The sampling stage: drawing rows before they are encoded, so that a model skips the others."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from otdist._data.embeddings import Embeddings
from otdist._data.sampling import subsample
from otdist._embedding.encoders.encoder import PretrainedEncoder
from otdist._embedding.sources.files import FileSource
from otdist._embedding.sources.objects import ArraySource, DatasetSource
from otdist._embedding.sources.source import Chunk, Source
from otdist._embedding.stream import EmbeddingStream

# Rows per read when a source is scanned without encoding; this amortizes the cost of a chunk.
_SCAN_ROWS = 4096


def should_sample_first(stream: EmbeddingStream, row_count: int) -> bool:
    """Return True if sampling before encoding saves model time and gives the same features."""
    # User code is seeded by row index, which sampling changes.
    runs_user_code = (
        isinstance(stream.source, DatasetSource) or stream.options.transform is not None
    )
    is_larger = (stream.source.length or 0) > row_count
    return is_larger and isinstance(stream.encoder, PretrainedEncoder) and not runs_user_code


def sample_stream(
    stream: EmbeddingStream, row_count: int, seed: int
) -> tuple[EmbeddingStream, Embeddings]:
    """Return a stream of the rows that ``subsample`` selects, and their weights and notes.

    The second result has placeholder features. A source other than files is scanned twice.
    """
    source = stream.source
    assert source.length is not None
    if source.reads_files:
        labels, weights = source.labels, None
    else:
        chunks = source.read_chunks(_SCAN_ROWS, 0, None)
        columns = zip(*((chunk.labels, chunk.weights) for chunk in chunks), strict=True)
        labels, weights = map(_concatenate_column, columns)
    placeholder = Embeddings(torch.zeros(source.length, 1, device="cpu"), labels, weights)
    selection = subsample(placeholder, row_count, seed)
    subset = _select_rows(source, selection)
    subset.notes, subset.label_source = source.notes, source.label_source
    return replace(stream, source=subset), selection


def _concatenate_column(parts: Iterable[Any]) -> list[Any] | None:
    values = [value for part in parts if part is not None for value in part]
    return [value.item() if hasattr(value, "item") else value for value in values] or None


def _select_rows(source: Source, selection: Embeddings) -> Source:
    labels = None if selection.labels is None else selection.labels.tolist()
    if isinstance(source, FileSource):
        ids = [source.ids[row] for row in selection.ids]
        return FileSource(source.tree, ids, source.kind, labels, source.frames)
    if source.reads_files:
        return ArraySource(
            Chunk(list(map(source.item, selection.ids)), labels, None, selection.ids), source.kind
        )
    rows = set(selection.ids)
    all_items = (item for chunk in source.read_chunks(_SCAN_ROWS, 0, None) for item in chunk.items)
    items: Any = [item for row, item in enumerate(all_items) if row in rows]
    if all(isinstance(item, np.ndarray) and item.shape == items[0].shape for item in items):
        items = np.stack(items)  # An array has a fingerprint for the cache, and a list has none.
    return ArraySource(Chunk(items, labels, None, selection.ids), source.kind)
