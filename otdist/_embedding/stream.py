"""The source stage: opening a source with its encoder, and streaming the encoded batches."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from otdist._data.embeddings import Embeddings
from otdist._data.validation import (
    Provenance,
    as_real_tensor,
    check_same_columns,
    check_same_provenance,
)
from otdist._embedding.alignment import get_schema
from otdist._embedding.encoders.basic import IdentityEncoder
from otdist._embedding.encoders.custom import get_module
from otdist._embedding.encoders.encoder import Encoder
from otdist._embedding.encoders.spec import EncoderSpec
from otdist._embedding.options import EmbeddingOptions
from otdist._embedding.prefetch import ChunkLoader, prefetch_to_device, preserve_random_state
from otdist._embedding.sources.dispatch import is_map_style, open_source
from otdist._embedding.sources.files import FileSource
from otdist._embedding.sources.objects import ArraySource
from otdist._embedding.sources.source import Chunk, Source
from otdist._embedding.usage import OptionUsage
from otdist._gaussian.gaussian import Gaussian
from otdist._runtime import progress
from otdist._runtime.context import choose_device

# The default worker count on CUDA leaves half of the cores free, up to this limit on processes.
_MAX_DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class EmbeddingStream:
    """A source and the encoder for it.

    Attributes:
        name: The name of the source in messages.
        keeps_device: Whether collected rows stay on the encoder's device instead of the CPU.
    """

    name: str
    source: Source
    encoder: Encoder
    options: EmbeddingOptions
    keeps_device: bool

    @property
    def provenance(self) -> Provenance:
        schema, provenance = self.source.schema, self.source.provenance
        if schema is not None and self.transforms_columns:
            provenance = schema.to_input_provenance()
        return {**provenance, **self.encoder.provenance}

    @property
    def transforms_columns(self) -> bool:
        """Whether user code turns a table's columns into features, which then have no schema."""
        is_columnwise = isinstance(self.encoder, IdentityEncoder) and self.options.transform is None
        return self.source.schema is not None and not is_columnwise

    def encode_batches(self, start: int = 0, stop: int | None = None) -> Iterator[Embeddings]:
        """Yield the rows from ``start`` to ``stop``, on the encoder's device."""
        source, encoder, options = self.source, self.encoder, self.options
        loader = ChunkLoader(
            self.name, source, encoder.create_preprocessor(), replace(options, group=None)
        )
        chunks = loader.load_chunks(encoder.chunk_size, start, stop, self._get_worker_count())
        dim = None
        for inputs, chunk, notes in prefetch_to_device(chunks, encoder.device):
            notes.update(source.notes if start == 0 else {})
            with torch.no_grad():
                features = encoder.encode(inputs, notes)
            dim = dim or features.shape[1]
            check_same_columns(features.shape[1], dim, (f"row {start}", "the first row"))
            if chunk.weights is None or as_real_tensor(chunk.weights, "weights").any():
                batch = self.create_batch(features, chunk, start)
            else:  # Embeddings rejects all-zero weights, which are valid in part of a dataset.
                batch = self.create_batch(features, chunk._replace(weights=None), start)
                batch.weights = features.new_zeros(len(batch), dtype=torch.float64)
            batch.notes = dict(+notes)
            start += len(batch)
            if length := source.length:
                progress.report(f"Encoding {length:,} items of {self.name}", start / length)
            else:
                progress.report(f"Encoding {self.name}, {start:,} items so far")
            yield batch

    def create_batch(self, features: Any, chunk: Chunk, start: int) -> Embeddings:
        """Combine ``features`` with the labels, weights and ids of the chunk at row ``start``."""
        ids = range(start, start + len(features)) if chunk.ids is None else chunk.ids
        try:
            batch = Embeddings._from_part(features, chunk.labels, chunk.weights, ids)
        except ValueError as error:
            location = f", counting from row {ids[0]!r}" if start else ""
            raise ValueError(f"{self.name}: {error}{location}") from None
        batch.provenance = self.provenance
        return batch

    def _get_worker_count(self) -> int:
        if self.options.workers is not None:
            return self.options.workers
        # Workers help only if decoding files would otherwise leave a GPU idle.
        if self.source.reads_files and self.encoder.device.type == "cuda":
            return min(_MAX_DEFAULT_WORKERS, (os.cpu_count() or 1) // 2)
        return 0


def open_stream(
    source: Any, encoder: Any, options: EmbeddingOptions, name: str, usage: OptionUsage | None
) -> EmbeddingStream | Embeddings | Gaussian:
    """Return the stream that encodes ``source``, or its content if that needs no encoding.

    Args:
        encoder: An ``Encoder``, an ``EncoderSpec``, or any argument of ``EncoderSpec.of``.
        usage: Shared by the inputs of a call. With ``None``, every option must apply to this one.
    """
    is_built = isinstance(encoder, Encoder)
    spec = EncoderSpec.of(None if is_built else encoder)
    columns = options.column_selection
    # Opening reads the first row. A dataset reads that row again later, and an iterator does not.
    with preserve_random_state(is_map_style(source)):
        opened = open_source(source, columns, spec.modality)
    changes_features = callable(spec.encoder) or options.transform is not None
    if isinstance(opened, Embeddings) and changes_features:
        labels = None if options.label_column is False else opened.labels
        schema = get_schema(opened)
        opened = ArraySource(Chunk(opened.features, labels, opened.weights, opened.ids), None)
        opened.provenance = {} if schema is None else schema.to_input_provenance()
    if not is_built:
        options = (recorder := usage or OptionUsage()).add_input(opened, spec, options, name)
        if usage is None:
            recorder.check()
    if isinstance(opened, FileSource) and opened.kind == "image" and options.frames == "all":
        opened.split_frames()
    if not isinstance(opened, Source):
        if options.transform is not None:
            raise ValueError(f"{name} contains statistics, to which transform does not apply")
        if isinstance(spec.encoder, str) and "revision" not in opened.provenance:
            requested = {"encoder": spec.encoder}
            check_same_provenance(opened.provenance, requested, (name, "the other inputs"))
        return opened
    if not is_built:
        device = choose_device(options.device, _get_input_device(spec.encoder, source))
        encoder = spec.build(opened, name, options, device)
    keeps_device = options.device is not None or isinstance(source, Tensor)
    stream = EmbeddingStream(name, opened, encoder, options, keeps_device)
    is_identity = not (is_built or changes_features) and spec.encoder is None
    if is_identity and isinstance(opened, ArraySource) and opened.kind == "features":
        chunk = opened.read(slice(None))
        rows = stream.create_batch(chunk.items, chunk, 0)
        rows.notes, rows.report = dict(opened.notes), {"label_source": opened.label_source}
        return rows
    return stream


def _get_input_device(encoder: Any, source: Any) -> torch.device | None:
    """Return the device of the user's module, or else of the tensor to encode."""
    module = get_module(encoder)
    tensors = [] if module is None else [*module.parameters(), *module.buffers()]
    return next((value.device for value in (*tensors, source) if isinstance(value, Tensor)), None)
