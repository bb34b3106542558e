"""From a source to embeddings, through the source, sampling, cache and sharding stages."""

import copy
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from typing_extensions import Unpack

from otdist._data.embeddings import Embeddings, apply_label_rules, save_concatenated
from otdist._data.labels import check_no_ignore_index
from otdist._data.sampling import subsample
from otdist._data.validation import Provenance, check_same_encoder, format_names
from otdist._embedding import alignment, cache, shards
from otdist._embedding.encoders.basic import IdentityEncoder
from otdist._embedding.encoders.encoder import Encoder
from otdist._embedding.encoders.spec import EncoderSpec
from otdist._embedding.options import EmbeddingKeywords, EmbeddingOptions
from otdist._embedding.sampling import sample_stream, should_sample_first
from otdist._embedding.sources.columns import as_keys, match_columns
from otdist._embedding.sources.source import Source
from otdist._embedding.stream import EmbeddingStream, open_stream
from otdist._embedding.usage import OptionUsage, split_value_ranges
from otdist._gaussian.gaussian import Gaussian
from otdist._runtime.context import choose_device
from otdist._runtime.distributed import Ranks
from otdist._runtime.errors import translate_read_errors


class Pipeline:
    """One input of a call. The constructor validates it, and runs no model.

    Attributes:
        content: The stream that encodes the source, or its precomputed embeddings or statistics.
        column_names: Those of its table other than the label, used or not.
    """

    def __init__(
        self,
        source: Any,
        encoder: Any,
        options: EmbeddingOptions,
        *,
        name: str = "source",
        usage: OptionUsage | None = None,
    ) -> None:
        self.options = options
        self.name = str(source) if isinstance(source, str | os.PathLike) else name
        ranks = Ranks(options.group)
        self.content = ranks.run_on_all(
            lambda: open_stream(source, encoder, options, self.name, usage)
        )
        self.column_names = [
            name for key in ("used_columns", "excluded_columns") for name in self.report[key]
        ]
        if usage is None:
            _check_excluded_columns([self])
        if not isinstance(self.content, EmbeddingStream):
            self.content = _apply_column_options(self.content, options, self.name)

    @property
    def precomputed(self) -> Embeddings | Gaussian | None:
        return None if isinstance(self.content, EmbeddingStream) else self.content

    @property
    def source(self) -> Source:
        assert isinstance(self.content, EmbeddingStream), "precomputed input has no source"
        return self.content.source

    @property
    def encoder(self) -> Encoder:
        assert isinstance(self.content, EmbeddingStream), "precomputed input has no encoder"
        return self.content.encoder

    @property
    def provenance(self) -> Provenance:
        return self.content.provenance

    @property
    def report(self) -> dict[str, Any]:
        """The ``label_source``, ``used_columns`` and ``excluded_columns`` of the input."""
        data, used, excluded = self.precomputed, {}, {}
        if data is None:
            label_source = self.source.label_source
            used, excluded = self.source.used_columns, self.source.excluded_columns
        else:
            label_source = "given labels" if self.has_labels else None
            if (schema := alignment.get_schema(data)) is not None:
                used = {column.name: column.type for column in schema.columns}
        report = {"label_source": label_source, "used_columns": used, "excluded_columns": excluded}
        return report | data.report if isinstance(data, Embeddings) else report

    @property
    def has_labels(self) -> bool:
        if isinstance(self.content, EmbeddingStream):
            return self.content.source.has_labels
        return isinstance(self.content, Embeddings) and self.content.classes is not None

    @property
    def length(self) -> int | None:
        if isinstance(self.content, EmbeddingStream):
            return self.content.source.length
        return len(self.content) if isinstance(self.content, Embeddings) else self.content.count

    def read_embeddings(self) -> Embeddings:
        """Return all the rows. They are on the CPU unless a device was given or implied."""
        return self._read_rows(self.content)

    def read_sample(self, samples: int | None) -> Embeddings:
        """Return at most ``samples`` rows, or all of them for ``None``."""
        stream, seed = self.content, self.options.seed or 0
        if samples is None:
            return self.read_embeddings()
        if not (isinstance(stream, EmbeddingStream) and should_sample_first(stream, samples)):
            return subsample(self.read_embeddings(), samples, seed)
        subset, selection = sample_stream(stream, samples, seed)
        rows, weights = self._read_rows(subset), selection.weights
        rows.weights = None if weights is None else weights.to(rows.features.device)
        rows.notes = rows.notes | selection.notes
        return rows

    def read_summary(self) -> Embeddings | Gaussian:
        """Return the input of the Fréchet distance, in memory independent of the row count."""
        if isinstance(self.content, EmbeddingStream):
            data = cache.read_through_cache(self.content, "summary", shards.collect_summary)
            return data if isinstance(data, Gaussian) else apply_label_rules(data, self.name)
        return self.content

    def read_batches(self) -> Iterator[Embeddings]:
        if isinstance(self.content, EmbeddingStream):
            yield from self.content.encode_batches()
        else:
            rows = self.read_embeddings()
            batch_size = self.options.batch_size or IdentityEncoder.default_batch_size
            yield from map(rows.take, torch.arange(len(rows), device="cpu").split(batch_size))

    def _read_rows(self, content: EmbeddingStream | Embeddings | Gaussian) -> Embeddings:
        device = None if self.options.device is None else choose_device(self.options.device)
        if isinstance(content, EmbeddingStream):
            device = device or (content.encoder.device if content.keeps_device else None)
            content = cache.read_through_cache(content, "rows", shards.collect_rows)
            assert isinstance(content, Embeddings)
            content = apply_label_rules(content, self.name)
            if content.classes is not None and content.class_index is not None:
                with translate_read_errors(self.name):
                    check_no_ignore_index(content.classes, content.class_index)
        if isinstance(content, Gaussian):
            raise ValueError(f"{self.name} has only a mean and covariance, but rows are required")
        content = copy.copy(content)
        content.report = self.report | ({} if content.classes else {"label_source": None})
        return content if device is None else content.to(device)


def _apply_column_options(
    data: Embeddings | Gaussian, options: EmbeddingOptions, name: str
) -> Embeddings | Gaussian:
    """Return precomputed data with the selected columns of its table, and its labels resolved."""
    selection = options.column_selection
    if (schema := alignment.get_schema(data)) is not None:
        with translate_read_errors(name):
            names = selection.find_data(schema.names) or schema.names
        excluded = selection.find_excluded(schema.names)
        data = alignment.select_columns(data, [each for each in names if each not in excluded])
    if isinstance(data, Gaussian) or data.classes is None:
        return data
    if selection.label is not False:
        return apply_label_rules(data, name)
    unlabeled = copy.copy(data)
    unlabeled.classes = unlabeled.class_index = None
    return unlabeled


def embed(source: Any, encoder: Any = None, **options: Unpack[EmbeddingKeywords]) -> Embeddings:
    """Run a dataset through a frozen encoder.

    Args:
        source: A directory, an archive, a file, an array, ``(items, labels)``, a list, a torch
            ``Dataset`` or ``DataLoader``, a Hugging Face dataset, or an iterable of batches.
        encoder: ``"pixels"``, ``"inception"``, ``"inception-fid"``, ``"timm:NAME"``,
            ``"hf:NAME"``, ``"glove:PATH"``, or a callable or module. The default depends on the
            modality, and leaves features unchanged.

    Keyword Args:
        batch_size: Items per model call. The default depends on the encoder and the device.
        device: By default the device of the module or tensor, else CUDA if it is available.
        workers: The number of processes that decode and transform.
        transform: Applied to each item before it is encoded.
        seed: Seeds the random numbers that ``transform`` and a ``Dataset`` draw; 0 by default.
            ``None`` uses the global generators.
        column: The data column or columns of a table, by name or by position from 0.
        label_column: The label column, or ``False`` for no labels.
        exclude_columns: Columns of a table to leave out.
        header: Whether a CSV or TSV file has a header. By default it is detected.
        decimal: ``"."`` or ``","``, the decimal separator of ambiguous cells such as ``1,234``.
        day_first: Whether an ambiguous date such as ``01/02/2024`` starts with the day.
        precision: ``"float32"``, or ``"bfloat16"`` or ``"float16"``, which change the features.
        size: For ``pixels`` and callables, resize to this square size or ``(height, width)``.
        channels: For ``pixels`` and callables, convert to 1, 3 or 4 channels. For a pretrained
            model, 3 drops a fourth band.
        frames: Of image files with several pages or frames, read the ``"first"`` or ``"all"``.
        resize: For Inception, ``"pytorch-fid"`` (the default) or ``"clean"``.
        value_range: ``(low, high)`` of images that are neither uint8 nor floats in 0..1. A
            function of several inputs also takes a list, or a mapping from names or paths.
        sample_rate: The rate of audio given as arrays, or the rate that a callable expects.
        weights: A local weights file for Inception.
        cache: Whether to read and write the embedding cache; true by default.
        progress: Whether to show progress on stderr. By default, only on a terminal.
        group: A ``torch.distributed`` process group whose ranks each encode a shard of the rows.
            Every rank passes the same complete source, and receives the complete result.

    Raises:
        MissingFileError: If the source, the weights or the model directory does not exist.
    """
    return Pipeline(source, encoder, EmbeddingOptions(**options)).read_embeddings()


def embed_batches(
    source: Any, encoder: Any = None, **options: Unpack[EmbeddingKeywords]
) -> Iterator[Embeddings]:
    """Yield the rows of :func:`embed` in batches, on the encoder's device, without the cache."""
    if options.get("group") is not None:
        raise ValueError("group does not apply to embed_batches; give each rank its own source")
    return Pipeline(source, encoder, EmbeddingOptions(**options)).read_batches()


def embed_to_file(
    pipeline: Pipeline, output: Path, *, half: bool, shard_rows: int = shards.SHARD_ROWS
) -> None:
    """Save all the rows. A source of known length is saved in shards, so that a run can resume."""
    content, ranks = pipeline.content, Ranks(pipeline.options.group)
    if isinstance(stream := content, EmbeddingStream) and stream.source.length is not None:
        key = ranks.run_on_first(lambda: cache.compute_cache_key(stream))
        cached = cache.read_cache(key, "rows", ranks) if key and stream.options.cache else None
        if cached is None:
            return shards.save_in_shards(stream, key, output, half, shard_rows)
        content = cached
    rows = content if isinstance(content, Embeddings) else pipeline.read_embeddings()
    ranks.run_on_first(lambda: save_concatenated([shards.cast_for_saving(rows, half)], output))


def open_pipelines(
    sources: Sequence[tuple[Any, Any]],
    encoder: Any,
    options: EmbeddingOptions,
    transforms: Sequence[Any] | None = None,
) -> list[Pipeline]:
    """Open the ``(name, source)`` pairs of a call, each with its own range and transform."""
    spec, usage = EncoderSpec.of(encoder), OptionUsage(is_shared=not options.has_range_per_input)
    ranges, pipelines = split_value_ranges(options, sources), []
    for index, (name, source) in enumerate(sources):
        transform = options.transform if transforms is None else transforms[index]
        input_options = replace(options, value_range=ranges[index], transform=transform)
        pipelines.append(Pipeline(source, spec, input_options, name=str(name), usage=usage))
    usage.check()
    _check_excluded_columns(pipelines)
    return pipelines


def _check_excluded_columns(pipelines: Sequence[Pipeline]) -> None:
    for key in as_keys(pipelines[0].options.exclude_columns):
        if not any(match_columns(key, pipeline.column_names) for pipeline in pipelines):
            names = format_names(pipelines[0].column_names)
            raise ValueError(f"exclude_columns has {key!r}, but the columns are {names}")


def check_comparable(pipelines: Sequence[Pipeline]) -> None:
    """Make the inputs' tables agree, and reject incomparable inputs before any encoder runs."""
    for first, second in itertools.combinations(pipelines, 2):
        check_same_encoder(first.provenance, second.provenance, (first.name, second.name))
    streams = [each.content for each in pipelines if isinstance(each.content, EmbeddingStream)]
    if len(tables := [stream for stream in streams if stream.source.schema is not None]) > 1:
        from otdist._embedding.sources.tables.reconciliation import reconcile_tables

        shares_encoding = any(stream.transforms_columns for stream in tables)
        reconcile_tables([(stream.name, stream.source) for stream in tables], shares_encoding)
