"""Recovery of rows from the batches of a ``DataLoader``, where collation changes their meaning."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from otdist._embedding.sources.records import has_sample_rate

# What default_collate makes of Python numbers.
_PYTHON_NUMBER_DTYPES = torch.float64, torch.int64, torch.bool


def iterate_records(iterable: Iterable[Any]) -> tuple[Iterator[Any], bool | None]:
    """Return the records, and whether they are batches, or ``None`` if that is unknown."""
    iterator = iter(iterable)
    if not (head := list(itertools.islice(iterator, 1))):
        raise ValueError("source has no rows")
    first, records = head[0], itertools.chain(head, iterator)
    if _is_audio_batch(first):
        return (row for batch in records for row in zip(*batch, strict=True)), False
    if _is_record_list(first):
        return itertools.chain.from_iterable(records), False
    loader: Any = getattr(iterable, "iterable", iterable)  # A tqdm progress bar wraps its loader.
    is_loader = isinstance(loader, DataLoader) and loader.batch_sampler is not None
    # The second attribute is that of a DataLoader's iterator.
    collate = loader.collate_fn if is_loader else getattr(loader, "_collate_fn", None)
    if collate is default_collate and not _is_stacked(first):
        return itertools.chain.from_iterable(map(_split_batch, records)), False
    if is_loader and collate is not default_collate and _is_row_list(first, loader):
        return itertools.chain.from_iterable(records), False
    return records, is_loader or None


def _is_audio_batch(record: Any) -> bool:
    """Return True for ``(waveforms, sample_rates, ...)``."""
    if not isinstance(record, tuple | list) or len(record) < 2:
        return False
    if not all(isinstance(field, tuple | list) or getattr(field, "ndim", 0) for field in record):
        return False
    return len(record[0]) > 0 and all(map(has_sample_rate, zip(*record, strict=False)))


def _is_stacked(batch: Any) -> bool:
    """Return True if the data of a collated batch is one tensor with a row along its first axis."""
    if isinstance(batch, list):
        return getattr(batch[0], "ndim", 0) > 1
    return isinstance(batch, Tensor | tuple) and not hasattr(batch, "_fields")


def _split_batch(batch: Any) -> list[Any]:
    """Invert ``default_collate``, which turns n lists of d numbers into d tensors of n numbers."""
    if isinstance(batch, Tensor):
        are_numbers = batch.ndim == 1 and batch.dtype in _PYTHON_NUMBER_DTYPES
        return batch.tolist() if are_numbers else list(batch)
    if isinstance(batch, Mapping):
        batch = {key: column for key, column in batch.items() if len(column)}
        rows = zip(*map(_split_batch, batch.values()), strict=True)
        return [dict(zip(batch, row, strict=True)) for row in rows]
    if isinstance(batch[0], str | bytes):
        return list(batch)
    # Collation turns tuples into lists. Only a tuple of two strings is a text and its label.
    row_type = tuple if len(batch) == 2 and isinstance(batch[0], tuple) else list
    return list(map(row_type, zip(*map(_split_batch, batch), strict=True)))


def _is_record_list(batch: Any) -> bool:
    """Return True for a sequence of mappings with equal keys, or of ``(data, label)`` tuples."""
    if (
        not isinstance(batch, list | tuple)
        or not batch
        or not isinstance(batch[0], Mapping | tuple)
    ):
        return False
    structure, *others = set(map(_describe_structure, batch))
    return not others and (isinstance(batch[0], Mapping) or len(structure) > 1)


def _is_row_list(batch: Any, loader: DataLoader[Any]) -> bool:
    """Return True if a custom ``collate_fn`` returned rows, and not ``[inputs, labels]``."""
    if not isinstance(batch, list) or len(set(map(_describe_structure, batch))) != 1:
        return False
    if isinstance(batch[0], str):
        return True
    row_count = len(loader.sampler) if isinstance(loader.sampler, Sized) else None
    return loader.batch_size in (len(batch), None) or len(batch) == row_count


def _describe_structure(value: Any) -> Any:
    if isinstance(value, Mapping):
        return frozenset(value)
    if isinstance(value, tuple | list):
        return frozenset(map(_describe_structure, value))
    return type(value), getattr(value, "dtype", None), getattr(value, "ndim", None)
