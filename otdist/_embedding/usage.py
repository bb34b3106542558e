"""Which options apply to which inputs of a call. One that applies to none is an error."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from otdist._embedding.alignment import get_schema
from otdist._embedding.encoders.custom import is_converted_as_image
from otdist._embedding.encoders.spec import EncoderSpec
from otdist._embedding.options import EmbeddingOptions
from otdist._embedding.prefetch import ChunkLoader, preserve_random_state
from otdist._embedding.sources import image_tensors
from otdist._embedding.sources.source import IndexedSource, Source

_TABLE_OPTIONS = ("exclude_columns", "header", "decimal", "day_first")
_SOURCE_OPTIONS = ("column", "label_column", *_TABLE_OPTIONS, "frames")
_PIXEL_OPTIONS = ("size", "channels")
_CHECKED_OPTIONS = (*_SOURCE_OPTIONS, *_PIXEL_OPTIONS, "value_range", "sample_rate", "precision")
# These are checked against a model's name when it is built.
_MODEL_OPTIONS = ("resize", "weights")
# Enough images that some pixel is in the lower half of their range.
_SAMPLE_ROWS = 64


class OptionUsage:
    """Records the options that the inputs of one call use.

    Args:
        is_shared: Whether ``value_range`` was given for several inputs at once.
    """

    def __init__(self, *, is_shared: bool = False) -> None:
        self._is_shared = is_shared
        self._used: set[str] = set()
        self._unused: dict[str, list[str]] = {}
        self._callable_inputs: list[tuple[str, Source, EmbeddingOptions]] = []

    def add_input(
        self, opened: Any, spec: EncoderSpec, options: EmbeddingOptions, name: str
    ) -> EmbeddingOptions:
        """Return the options for a source or precomputed input, without those that do not apply."""
        if options.has_range_per_input:
            raise ValueError(f"value_range must be (low, high), not {options.value_range!r}")
        given = _list_given_options(options)
        if isinstance(opened, Source):
            applicable, content = _list_applicable_options(opened, spec, options), opened.kind
        else:
            is_inception = str(spec.encoder).startswith("inception")
            applicable, content = set(_MODEL_OPTIONS if is_inception else ()), "precomputed"
            applicable |= {"column", "exclude_columns"} if get_schema(opened) else set()
        removed = given - applicable - {*_SOURCE_OPTIONS, "precision"}
        if "value_range" in given & applicable and not self._uses_range(opened, options, name):
            applicable.remove("value_range")
            content = "8-bit image"
            # A range that 8-bit images ignore still applies to any other file of a directory.
            if image_tensors.fits_in_8_bits(options.value_range):
                removed.add("value_range")
        self._used |= given & applicable
        for option in sorted(given - applicable):
            self._unused.setdefault(option, []).append(f"{name} ({content} data)")
        defaults: dict[str, Any] = dict.fromkeys(removed)
        options = replace(options, **defaults) if removed else options
        if callable(spec.encoder) and options.transform is None and content.endswith("image"):
            self._callable_inputs.append((name, opened, options))
        return options

    def check(self) -> None:
        """Raise an error for an option that no input used, or for inconsistent inputs."""
        for option, inputs in self._unused.items():
            if option not in self._used:
                raise ValueError(f"{option} does not apply to {' or '.join(inputs)}")
        if len(self._callable_inputs) > 1:
            _check_same_axes(self._callable_inputs)

    def _uses_range(self, source: Source, options: EmbeddingOptions, name: str) -> bool:
        """Return True if ``value_range`` applies, and raise if that is ambiguous."""
        if options.transform is not None and not self._is_shared:
            return True
        low, high = options.value_range
        if not (extremes := _peek(source, _SAMPLE_ROWS, partial(_find_extremes, source, options))):
            return True
        dtypes, minima, maxima = zip(*extremes, strict=True)
        minimum, maximum, tolerance = min(minima), max(maxima), image_tensors.RANGE_TOLERANCE
        if set(dtypes) == {torch.uint8}:
            is_for_others = self._is_shared and (minimum < low or maximum > high)
            return image_tensors.fits_in_8_bits((low, high)) and not is_for_others
        is_unit_range = (
            dtypes[0].is_floating_point and -tolerance <= minimum <= maximum <= 1 + tolerance
        )
        if self._is_shared and is_unit_range and (low < 0 or high > 1):
            raise ValueError(
                f"{name} has values in 0..1, which value_range=({low:g}, {high:g}) would rescale; "
                "give each input its own range, as in value_range=[(0, 1), (-1, 1)] "
                "(--value-range-of PATH=-1,1)"
            )
        return True


def _list_given_options(options: EmbeddingOptions) -> set[str]:
    defaults, names = EmbeddingOptions(), {*_CHECKED_OPTIONS, *_MODEL_OPTIONS} & options.names()
    given = {name for name in names if getattr(options, name) != getattr(defaults, name)}
    return given - {"label_column"} if options.label_column is False else given


def _list_applicable_options(
    source: Source, spec: EncoderSpec, options: EmbeddingOptions
) -> set[str]:
    is_callable, kind = callable(spec.encoder), source.kind
    applicable = {*source.accepted_options, *_MODEL_OPTIONS}
    # A transform can turn any item into an image.
    if kind == "image" or (is_callable and options.transform is not None):
        applicable |= {*_PIXEL_OPTIONS, "value_range"}
    if kind == "features" and spec.encoder is not None:
        applicable.add("value_range")
    if kind == "image" and options.frames == "first":
        applicable.add("frames")
    # Audio files have their own rate. A callable takes any array as a waveform.
    if kind != "text" and (is_callable or kind == "audio") and options.sample_rate:
        (item_type,) = _peek(source, 1, type)
        is_array = issubclass(item_type, Tensor | np.ndarray)
        if is_array or (is_callable and kind == "audio"):
            applicable.add("sample_rate")
    if spec.encoder != "pixels" and (spec.encoder is not None or kind != "features"):
        applicable.add("precision")
    return applicable


def _peek(source: Source, count: int, describe: Callable[[Any], Any]) -> list[Any]:
    """Return the results of ``describe`` that are not ``None``, for at most ``count`` items."""
    # An indexed source reads these rows again later, and an iterator does not.
    with preserve_random_state(isinstance(source, IndexedSource)):
        return [result for result in map(describe, source.peek_items(count)) if result is not None]


def _find_extremes(
    source: Source, options: EmbeddingOptions, item: Any
) -> tuple[torch.dtype, float, float] | None:
    """Return the dtype, minimum and maximum of ``item`` where ``value_range`` applies to it."""
    value_range = options.value_range
    if options.transform is not None:
        loader = ChunkLoader("", source, lambda items, notes: items, options)
        with preserve_random_state():
            item, value_range = loader.transform_item(0, item, Counter())
    if value_range is None or not isinstance(item, Tensor | np.ndarray | Image.Image):
        return None
    samples = image_tensors.as_sample_tensor(item)
    minimum, maximum = map(float, samples.float().aminmax())
    return samples.dtype, minimum, maximum


def _check_same_axes(inputs: list[tuple[str, Source, EmbeddingOptions]]) -> None:
    """Reject a call in which a callable would get channels first and channels last."""
    converted, unchanged = [], []
    for name, source, options in inputs:
        (item,) = _peek(source, 1, lambda item: item)
        if is_converted_as_image(item, options):
            converted.append(name)
        elif item.ndim == 3 and item.shape[2] == 3 != item.shape[0]:
            unchanged.append(name)
    if converted and unchanged:
        raise ValueError(
            f"the encoder would get {converted[0]} as (n, c, h, w), but {unchanged[0]} with its "
            "axes unchanged; pass value_range=(0, 1), or its range, to read it as images"
        )


def split_value_ranges(options: EmbeddingOptions, sources: Sequence[tuple[Any, Any]]) -> list[Any]:
    """Return one range or ``None`` per ``(name, source)`` pair."""
    value_range = options.value_range
    if not options.has_range_per_input:
        return [value_range] * len(sources)
    if not isinstance(value_range, Mapping):
        # rank repeats its source once per augmentation.
        distinct = list(dict.fromkeys(id(source) for _, source in sources))
        if len(value_range) == len(distinct) != len(sources):
            return [value_range[distinct.index(id(source))] for _, source in sources]
        if len(value_range) != len(sources):
            raise ValueError(
                f"value_range has {len(value_range)} entries for {len(sources)} inputs"
            )
        return list(value_range)
    ranges = {os.path.normpath(str(key)): bounds for key, bounds in value_range.items()}
    keys = [
        [os.path.normpath(str(key)) for key in pair if isinstance(key, str | int | os.PathLike)]
        for pair in sources
    ]
    if unknown := ranges.keys() - {key for input_keys in keys for key in input_keys}:
        names = ", ".join(input_keys[-1] for input_keys in keys if input_keys)
        raise ValueError(f"value_range names {min(unknown)}, but the inputs are {names}")
    return [next((ranges[key] for key in input_keys if key in ranges), None) for input_keys in keys]
