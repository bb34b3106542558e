"""Reading, transforming and preprocessing chunks in workers, and copying them to the device."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from otdist._embedding.encoders.encoder import Preprocessor
from otdist._embedding.options import EmbeddingOptions
from otdist._embedding.sources import image_tensors, images
from otdist._embedding.sources.audio import AudioClip
from otdist._embedding.sources.objects import ArraySource, DatasetSource, collate_rows
from otdist._embedding.sources.records import copy_item
from otdist._embedding.sources.source import Chunk, IndexedSource, Source, split_rows

# Reading a row and transforming it use independent random streams.
_READ_STREAM, _TRANSFORM_STREAM = 0, 1


class PreparedChunk(NamedTuple):
    items: Any  # the inputs of the encoder
    rows: Chunk  # without its items
    notes: Counter[str]


@dataclass(frozen=True)
class ChunkLoader(Dataset[PreparedChunk | ValueError]):
    """Each row has its own seed, so the result is independent of batch size and worker count.

    Attributes:
        name: The name of the source in messages.
        options: Without ``group``, which cannot be sent to a worker.
    """

    name: str
    source: Source
    preprocess: Preprocessor
    options: EmbeddingOptions

    def load_chunks(
        self, chunk_size: int, start: int, stop: int | None, worker_count: int
    ) -> Iterator[PreparedChunk]:
        """Yield the rows from ``start`` to ``stop``, with their items ready for the encoder."""
        if not isinstance(self.source, IndexedSource):
            for chunk in self.source.read_chunks(chunk_size, start, stop):
                yield self._prepare_chunk(chunk, start)
                start += len(chunk.items)
            return
        slices = split_rows(chunk_size, start, stop, self.source.length)
        results: Any = map(self.__getitem__, slices)
        if worker_count and len(slices) > 1:
            # With its own generator, the DataLoader leaves the global random state unchanged.
            options: Any = {"collate_fn": _return_unchanged, "generator": torch.Generator()}
            results = DataLoader(self, None, sampler=slices, num_workers=worker_count, **options)
        for result in results:
            if isinstance(result, ValueError):
                raise result
            yield result

    def __getitem__(self, row_slice: slice) -> PreparedChunk | ValueError:
        try:
            return self._prepare_chunk(self._read_chunk(row_slice), row_slice.start)
        except ValueError as error:
            return error  # If a worker raised it, DataLoader would put a traceback in its message.

    def _read_chunk(self, row_slice: slice) -> Chunk:
        assert isinstance(self.source, IndexedSource)
        if not isinstance(self.source, DatasetSource) or self.options.seed is None:
            return self.source.read(row_slice)
        pairs = []
        with preserve_random_state():
            for row in range(row_slice.start, row_slice.stop):
                self._seed_row(row, _READ_STREAM)
                pairs.append(self.source.read_row(row))
        return collate_rows(pairs)

    def _prepare_chunk(self, chunk: Chunk, start: int) -> PreparedChunk:
        items, notes = chunk.items, Counter[str]()
        ranges: Iterable[Any] = itertools.repeat(self.options.value_range)
        if self.options.transform is not None:
            with preserve_random_state(self.options.seed is not None):
                outputs = [self.transform_item(*pair, notes) for pair in enumerate(items, start)]
            items, ranges = map(list, zip(*outputs, strict=True))
        try:
            if isinstance(items, list):
                items = list(map(self._normalize_item, items, ranges, itertools.repeat(notes)))
            else:
                items = self._normalize_item(items, self.options.value_range, notes)
            return PreparedChunk(self.preprocess(items, notes), chunk._replace(items=None), notes)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None

    def _normalize_item(
        self, item: Any, value_range: image_tensors.ValueRange, notes: Counter[str]
    ) -> Any:
        """Make a PIL image opaque, and apply ``value_range`` to an item or a batch."""
        if isinstance(item, Image.Image):
            if self.options.frames != "first":
                images.check_single_page(item)
            item = images.normalize_image(item, notes)
        if value_range is None or isinstance(item, str | AudioClip):
            return item
        return image_tensors.apply_value_range(item, value_range)

    def transform_item(
        self, row: int, item: Any, notes: Counter[str]
    ) -> tuple[Any, image_tensors.ValueRange]:
        """Return the transformed item, and ``value_range`` unless it has been applied."""
        transform, channels = self.options.transform, self.options.channels
        value_range = self.options.value_range
        assert transform is not None
        self._seed_row(row, _TRANSFORM_STREAM)
        if isinstance(item, AudioClip):
            samples = transform(torch.from_numpy(item.samples.copy()))
            clip = AudioClip.from_item(samples, item.sample_rate)
            return replace(clip, channel_count=item.channel_count), None
        is_dataset = isinstance(self.source, DatasetSource)
        if isinstance(item, Image.Image) and (images.is_from_file(item) or not is_dataset):
            item, file_range = self._normalize_item(item, None, notes), None
            if value_range and _describes_samples(value_range, item):
                file_range, value_range = value_range, None
            item = image_tensors.to_rgb_image(item, file_range, channels, notes)
        elif not is_dataset:  # A dataset's items are copied as they are read.
            item = copy_item(item)
            is_image = isinstance(self.source, ArraySource) and self.source.kind == "image"
            if is_image and image_tensors.find_image_shape(item.shape):
                item = image_tensors.to_channels_first(item, batched=False)
                item = image_tensors.select_bands(item, channels, notes)
        output = transform(item)  # This may be a buffer that the next call overwrites.
        return output if output is item else copy_item(output), value_range

    def _seed_row(self, row: int, stream: int) -> None:
        if (base_seed := self.options.seed) is not None:
            seed = int(np.random.SeedSequence([base_seed, row, stream]).generate_state(1)[0])
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)


def _describes_samples(value_range: tuple[float, float], image: Image.Image) -> bool:
    """Return True if ``value_range`` is that of ``image``, and not of a transform's output."""
    is_extended = images.get_extended_samples(image) is not None
    return image.mode == "F" or value_range[1] > (1 if is_extended else 255)


def _return_unchanged(value: Any) -> Any:
    return value


@contextmanager
def preserve_random_state(enabled: bool = True) -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([], enabled):
            yield
    finally:
        if enabled:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def prefetch_to_device(
    chunks: Iterator[PreparedChunk], device: torch.device
) -> Iterator[PreparedChunk]:
    """Move each chunk's items to ``device``. On CUDA, a copy overlaps the previous batch."""
    if device.type != "cuda":
        for chunk in chunks:
            yield chunk._replace(items=_map_tensors(chunk.items, lambda tensor: tensor.to(device)))
        return
    copy_stream = torch.cuda.Stream(device)

    def start_copy(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return tensor.to(device)
        with torch.cuda.stream(copy_stream):
            copied = tensor.contiguous().pin_memory().to(device, non_blocking=True)
        copied.record_stream(torch.cuda.current_stream(device))
        return copied

    pending = None
    for chunk in chunks:
        torch.cuda.current_stream(device).wait_stream(copy_stream)  # Completes the pending copy.
        previous, pending = pending, chunk._replace(items=_map_tensors(chunk.items, start_copy))
        if previous is not None:
            yield previous
    if pending is not None:
        torch.cuda.current_stream(device).wait_stream(copy_stream)
        yield pending


def _map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_map_tensors(element, function) for element in value)
    return function(value) if isinstance(value, Tensor) else value
