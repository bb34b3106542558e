"""The interface of every source."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from otdist._data.schema import Schema
from otdist._data.validation import Provenance


class Chunk(NamedTuple):
    """Consecutive rows of a source."""

    items: Any  # a list, or a tensor or array with one item per row
    labels: Any = None
    weights: Any = None
    ids: Sequence[Any] | None = None

    def select(self, row_slice: slice) -> "Chunk":
        columns: list[Any] = [None if column is None else column[row_slice] for column in self]
        return Chunk(*columns)


class Source(ABC):
    """Rows in a fixed order.

    Attributes:
        kind: The modality of the items: ``"image"``, ``"text"``, ``"audio"`` or ``"features"``.
        length: The row count, if it is known.
        label_source: Where the labels come from, such as ``"subdirectories"``, or ``None``.
        notes: Counts of skipped input.
        accepted_options: Which of the options that select columns or frames apply.
        used_columns: The type of each column or named field that is read as data.
        excluded_columns: The type of each other one but the label, or why it is excluded.
        schema: The encoding of a table's measurements, if those are the items.
        reads_files: Whether the items are decoded from files. ``labels`` then has every label.
    """

    kind: str
    length: int | None = None
    has_labels = False
    label_source: str | None = None
    notes: dict[str, int] = {}
    provenance: Provenance = {}
    accepted_options: tuple[str, ...] = ()
    used_columns: dict[str, str] = {}
    excluded_columns: dict[str, str] = {}
    schema: Schema | None = None
    reads_files = False
    labels: Any = None

    @abstractmethod
    def read_chunks(self, chunk_size: int, start: int, stop: int | None) -> Iterator[Chunk]:
        """Yield the rows from ``start`` to ``stop``, at most ``chunk_size`` at a time."""

    def compute_fingerprint(self) -> str | None:
        """Return a digest of all the rows, or ``None`` if they cannot be hashed."""
        return None

    def item(self, row_id: Any) -> Any:
        """Return the item with this id, or ``None`` if the source can be read only once."""
        if self.length is None:
            return None
        (chunk,) = self.read_chunks(1, row_id, row_id + 1)
        return chunk.items[0]

    def peek_items(self, count: int) -> Iterator[Any]:
        """Yield at most ``count`` items, without consuming the source."""
        for chunk in self.read_chunks(count, 0, min(count, self.length or count)):
            yield from chunk.items

    def read_image_shapes(self) -> set[tuple[int, int, int]]:
        """Return the distinct ``(c, h, w)`` shapes, if they are known without decoding."""
        return set()


class IndexedSource(Source):
    """A source with random access, which several workers can read."""

    length: int

    @abstractmethod
    def read(self, row_slice: slice) -> Chunk: ...

    def read_chunks(self, chunk_size: int, start: int, stop: int | None) -> Iterator[Chunk]:
        return map(self.read, split_rows(chunk_size, start, stop, self.length))

    def peek_items(self, count: int) -> Iterator[Any]:
        rows = range(0, self.length, math.ceil(self.length / count))
        return (self.read(slice(row, row + 1)).items[0] for row in rows)


def split_rows(chunk_size: int, start: int, stop: int | None, row_count: int) -> list[slice]:
    """Split the part of ``start:stop`` that lies in ``range(row_count)`` into slices."""
    stop = row_count if stop is None else min(stop, row_count)
    starts = range(start, stop, chunk_size)
    return [slice(first, min(first + chunk_size, stop)) for first in starts]
