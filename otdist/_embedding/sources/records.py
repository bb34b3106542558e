"""Parsing of the records that datasets and loaders yield: items, tuples and mappings."""

import io
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from otdist._data.validation import as_real_tensor, is_sparse_matrix
from otdist._embedding.sources.audio import AudioClip, read_audio
from otdist._embedding.sources.columns import ColumnSelection, is_id_name
from otdist._embedding.sources.files import get_file_modality
from otdist._embedding.sources.image_tensors import CHANNEL_COUNTS
from otdist._embedding.sources.images import copy_image, read_image
from otdist._embedding.sources.source import Source

# From the rate of stethoscope recordings to that of studio converters. Every usual rate is a
# multiple of one of the divisors.
_MIN_SAMPLE_RATE, _MAX_SAMPLE_RATE, _SAMPLE_RATE_DIVISORS = 4000, 384_000, (1000, 11_025)
# 7.1 surround sound.
_MAX_AUDIO_CHANNELS = 8
# A string with more words than this, after a sample rate, is a transcript.
_MAX_LABEL_WORDS = 3

# The first bytes of WAV, AIFF, FLAC, Ogg and MP3 files.
_AUDIO_MAGIC_NUMBER = re.compile(rb"RIFF....WAVE|FORM|fLaC|OggS|ID3|\xff[\xf2\xf3\xfa\xfb]", re.S)


class RecordParser:
    """Splits records into data and label. The first record decides which fields those are.

    Attributes:
        label_source: The field with the label, as text, or ``None``.
        accepted_options: The column options that apply to such records.
    """

    def __init__(self, first: Any, columns: ColumnSelection) -> None:
        self._data_keys: Sequence[Any] = ()
        self._label_key: Any = None
        self._has_sample_rate = self._is_numeric = False
        self._is_label_chosen = columns.label is not None
        self.accepted_options: tuple[str, ...] = ()
        self.used_columns: dict[str, str] = {}
        self.excluded_columns: dict[str, str] = {}
        if isinstance(first, Mapping) and not _is_media_mapping(first):
            self._choose_names(first, columns)
        elif isinstance(first, tuple | list) and first and not _is_homogeneous(first):
            self._choose_positions(first, columns)
        self.label_source = None if self._label_key is None else f"field {self._label_key}"

    def _choose_names(self, first: Mapping[Any, Any], columns: ColumnSelection) -> None:
        keys = {str(key): key for key in first}
        types = {name: _infer_column_type(first[key]) for name, key in keys.items()}
        data_names, label_name = columns.resolve(types)
        self._is_numeric = all(types[name] == "number" for name in data_names)
        if len(data_names) > 1 and not self._is_numeric:
            raise ValueError("column must select one field, or only numeric fields")
        self._data_keys = [keys[name] for name in data_names]
        self._label_key = None if label_name is None else keys[label_name]
        self.accepted_options = "column", "label_column", "exclude_columns"
        self.used_columns = {name: types[name] for name in data_names}
        self.excluded_columns = {
            name: "identifier" if is_id_name(name, types[name]) else types[name]
            for name in types
            if name not in (*data_names, label_name)
        }

    def describe_fields(self, source: Source) -> None:
        """Record in ``source``, which reads such records, which fields it uses."""
        source.label_source = self.label_source if source.has_labels else None
        source.accepted_options = self.accepted_options
        source.used_columns, source.excluded_columns = self.used_columns, self.excluded_columns

    def _choose_positions(self, first: Sequence[Any], columns: ColumnSelection) -> None:
        data, label = (
            _find_position(option, len(first)) for option in (columns.data, columns.label)
        )
        self.accepted_options = ("column",) * (data is not None) + ("label_column",) * (
            label is not None
        )
        self._data_keys = [data or 0]
        self._has_sample_rate = not data and label != 1 and has_sample_rate(first)
        if label is None and columns.label is not False:
            remaining = [index for index in range(len(first)) if index != (data or 0)]
            label = next(iter(remaining[self._has_sample_rate :]), None)
        self._label_key = label

    def split(self, record: Any) -> tuple[Any, Any]:
        """Return the data and the label, or ``None``, of one row or one batch."""
        if not self._data_keys:
            return record, None
        try:
            values = [record[key] for key in self._data_keys]
            label = None if self._label_key is None else record[self._label_key]
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError(f"a row lacks a field that the first row has ({error})") from error
        if self._has_sample_rate:
            return self._create_clip(record, label), label
        return np.stack(values, -1) if self._is_numeric else values[0], label

    def _create_clip(self, record: Sequence[Any], label: Any) -> AudioClip:
        if not has_sample_rate(record):
            raise ValueError(
                f"field 1 is a sample rate in the first row, but {record[1]!r} in another; if it "
                "is the label, pass label_column=1"
            )
        is_transcript = isinstance(label, str) and len(label.split()) > _MAX_LABEL_WORDS
        is_sequence = isinstance(label, list | tuple | Mapping)
        if (is_transcript or is_sequence) and not self._is_label_chosen:
            raise ValueError(
                f"field 2 of an audio row is {label!r:.60}, which is not a label; pass the "
                "position of the label as label_column=, or label_column=False"
            )
        return AudioClip.from_item(record[0], int(record[1]))


def _find_position(option: Any, field_count: int) -> int | None:
    """Return the index that ``column`` or ``label_column`` selects, if it is a valid integer."""
    is_position = isinstance(option, int) and not isinstance(option, bool)
    return option % field_count if is_position and -field_count <= option < field_count else None


def has_sample_rate(record: Sequence[Any]) -> bool:
    """Return True for ``(waveform, sample_rate, ...)``, as torchaudio's datasets yield."""
    if len(record) < 2 or not isinstance(record[0], Tensor | np.ndarray):
        return False
    shape, rate = record[0].shape, record[1]
    rate = rate.item() if getattr(rate, "ndim", None) == 0 else rate
    if not isinstance(rate, int | float) or not _MIN_SAMPLE_RATE <= rate <= _MAX_SAMPLE_RATE:
        return False
    if len(shape) == 1:  # This may also be a feature vector and one of many classes.
        return any(rate % divisor == 0 for divisor in _SAMPLE_RATE_DIVISORS)
    return len(shape) == 2 and min(shape) <= _MAX_AUDIO_CHANNELS


def decode_item(item: Any) -> Any:
    """Convert a path or a Hugging Face media mapping to an image or clip, a list to an array."""
    if isinstance(item, os.PathLike):
        item = {"path": item, "bytes": None}
    if isinstance(item, list | tuple):
        return (
            AudioClip.from_item(item[0], int(item[1]))
            if has_sample_rate(item)
            else np.asarray(item)
        )
    if is_sparse_matrix(item):
        return as_real_tensor(item, "an item").squeeze(0)
    if not _is_media_mapping(item):
        return item
    if "array" in item:
        return AudioClip.from_item(item["array"], item["sampling_rate"])
    is_audio = (item.get("kind") or infer_media_modality(item)) == "audio"
    return (read_audio if is_audio else read_image)(*open_media(item))


def open_media(item: Mapping[str, Any]) -> tuple[Path | io.BytesIO, str]:
    """Return the file of a Hugging Face media mapping, and its name in messages."""
    file = Path(item["path"]) if item["bytes"] is None else io.BytesIO(item["bytes"])
    return file, str(item["path"] or "an item")


def infer_media_modality(item: Any) -> str | None:
    """Return ``"image"`` or ``"audio"`` for a media mapping or an encoded file, else ``None``."""
    if isinstance(item, bytes):
        item = {"path": None, "bytes": item}
    if not _is_media_mapping(item):
        return "image" if isinstance(item, Image.Image) else None
    is_audio = "array" in item or _AUDIO_MAGIC_NUMBER.match(item["bytes"] or b"")
    return "audio" if is_audio or get_file_modality(item["path"] or "") == "audio" else "image"


def copy_item(item: Any) -> Any:
    """Return a value that later changes to ``item`` do not affect, nor the reverse."""
    if isinstance(item, Tensor):
        return item.detach().clone()
    if isinstance(item, Image.Image):
        return copy_image(item)
    return item.copy() if isinstance(item, np.ndarray) else item


def infer_modality(item: Any, encoder_modality: str | None) -> str:
    """Return the modality of a decoded item. An array is audio only for an audio encoder."""
    for modality, item_type in (("text", str), ("image", Image.Image), ("audio", AudioClip)):
        if isinstance(item, item_type):
            return modality
    if not isinstance(item, Tensor | np.ndarray):
        raise ValueError(
            f"an item must be an image, a string, a tensor or an array, not {type(item).__name__}"
        )
    if encoder_modality == "audio":
        return "audio"
    # A vector with extra axes of length one is an image only for an image encoder.
    axis_count = item.ndim if encoder_modality == "image" else sum(size > 1 for size in item.shape)
    return "image" if axis_count > 1 else "features"


def is_batch(data: Any, label: Any, modality: str | None) -> bool:
    """Return True if a record of an iterable contains several rows."""
    if label is not None:
        is_label_sequence = isinstance(label, tuple | list) or getattr(label, "ndim", 0) > 0
        is_sequence = isinstance(data, tuple | list | Tensor | np.ndarray)
        return is_label_sequence and is_sequence and len(label) == len(data)
    if isinstance(data, tuple | list):
        return not _is_vector(data)
    ndim = getattr(data, "ndim", 0)
    if ndim == 3:  # One image with a channel axis, or a batch of grayscale images or of vectors.
        return (
            data.shape[1] == 1 < data.shape[2]
            or not {data.shape[0], data.shape[2]} & CHANNEL_COUNTS
        )
    return ndim > 3 or (ndim == 2 and modality not in ("image", "audio"))


def _is_media_mapping(item: Any) -> bool:
    return isinstance(item, Mapping) and (
        {"array", "sampling_rate"} <= item.keys() or {"bytes", "path"} <= item.keys()
    )


def _is_homogeneous(record: tuple[Any, ...] | list[Any]) -> bool:
    """Return True for a sequence of values of one kind, and False for ``(data, label, ...)``."""
    first = record[0]
    if isinstance(first, str | Image.Image | os.PathLike):
        is_pair = isinstance(record, tuple) and len(record) == 2
        is_mixed = any(isinstance(value, str) != isinstance(first, str) for value in record)
        return not (is_pair or is_mixed or isinstance(record[-1], numbers.Number | Tensor))
    is_matrix = isinstance(record, list) and all(
        isinstance(row, list) and len(row) == len(first) for row in record
    )
    return (is_matrix and np.asarray(first).dtype.kind in "biuf") or _is_vector(record)


def _is_vector(values: tuple[Any, ...] | list[Any]) -> bool:
    ends = [*values[:1], *values[-1:]]
    # A scalar tensor beside a value of another type is a feature and its label.
    dtypes = {end.dtype if isinstance(end, Tensor) else None for end in ends}
    return len(dtypes) == 1 and all(map(_is_number, ends))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) or (isinstance(value, Tensor) and value.ndim == 0)


def _infer_column_type(value: Any) -> str:
    if isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], str)):
        return "text"
    return "number" if _is_number(value) else infer_media_modality(value) or "other"
