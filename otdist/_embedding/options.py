"""The options of every function that reads and encodes a source. ``embed`` documents them."""

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict

import torch

from otdist._data.validation import check_choice, check_count
from otdist._embedding.sources.columns import ColumnKey, ColumnSelection
from otdist._numerics.precision import PRECISIONS


class EmbeddingKeywords(TypedDict, total=False):
    """The fields of :class:`EmbeddingOptions`, for annotating ``**options``."""

    batch_size: int | None
    device: torch.device | str | None
    workers: int | None
    transform: Callable[[Any], Any] | None
    seed: int | None
    column: ColumnKey | Sequence[ColumnKey] | None
    label_column: ColumnKey | bool | None
    exclude_columns: ColumnKey | Sequence[ColumnKey] | None
    header: bool | None
    decimal: str | None
    day_first: bool | None
    precision: str
    size: int | tuple[int, int] | None
    channels: int | None
    frames: str | None
    resize: str | None
    value_range: Any
    sample_rate: int | None
    weights: str | os.PathLike[str] | None
    cache: bool
    progress: bool | None
    group: Any


@dataclass(frozen=True, kw_only=True)
class EmbeddingOptions:
    """The validated options, with their defaults."""

    batch_size: int | None = None
    device: torch.device | str | None = None
    workers: int | None = None
    transform: Callable[[Any], Any] | None = None
    seed: int | None = 0
    column: ColumnKey | Sequence[ColumnKey] | None = None
    label_column: ColumnKey | bool | None = None
    exclude_columns: ColumnKey | Sequence[ColumnKey] | None = None
    header: bool | None = None
    decimal: str | None = None
    day_first: bool | None = None
    precision: str = "float32"
    size: int | tuple[int, int] | None = None
    channels: int | None = None
    frames: str | None = None
    resize: str | None = None
    value_range: Any = None  # (low, high), or a sequence or mapping with one per input
    sample_rate: int | None = None
    weights: str | os.PathLike[str] | None = None
    cache: bool = True
    progress: bool | None = None
    group: Any = None

    def __new__(cls, **keywords: Any) -> "EmbeddingOptions":
        # The generated __init__ would name this private class, and not list the valid options.
        if unknown := sorted(keywords.keys() - cls.names()):
            valid = ", ".join(sorted(cls.names()))
            raise TypeError(f"unknown option {unknown[0]!r}; the embedding options are {valid}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, minimum in (("batch_size", 1), ("workers", 0), ("seed", 0), ("sample_rate", 1)):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), name, minimum)
        for length in self.image_size or ():
            check_count(length, "size", 1)
        check_choice(self.precision, "precision", PRECISIONS)
        check_choice(self.channels, "channels", (None, 1, 3, 4))
        check_choice(self.frames, "frames", (None, "first", "all"))
        check_choice(self.header, "header", (None, True, False))
        check_choice(self.decimal, "decimal", (None, ".", ","))
        check_choice(self.day_first, "day_first", (None, True, False))
        if self.transform is not None and not callable(self.transform):
            raise ValueError(f"transform must be callable, not {self.transform!r}")
        bounds = None if self.has_range_per_input else self.value_range
        if bounds is not None and not (_is_number_pair(bounds) and bounds[0] < bounds[1]):
            raise ValueError(f"value_range must be (low, high), not {bounds!r}")

    @classmethod
    def names(cls) -> set[str]:
        return {field.name for field in fields(cls)}

    @property
    def has_range_per_input(self) -> bool:
        ranges = self.value_range
        is_nested = isinstance(ranges, tuple | list) and not any(
            isinstance(entry, numbers.Real) for entry in ranges
        )
        return is_nested or isinstance(ranges, Mapping)

    @property
    def column_selection(self) -> ColumnSelection:
        columns = self.column, self.label_column, self.exclude_columns
        return ColumnSelection(*columns, self.header, self.decimal, self.day_first)

    @property
    def image_size(self) -> tuple[int, int] | None:
        """``size`` as ``(height, width)``."""
        size: Any = self.size
        if size is None:
            return None
        return (size[0], size[1]) if _is_number_pair(size) else (size, size)


def _is_number_pair(value: Any) -> bool:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    return is_pair and all(isinstance(element, numbers.Real) for element in value)
