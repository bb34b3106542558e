"""The sharding stage: dividing a stream among ranks, and merging the parts in memory or a file."""

import itertools
import math
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from otdist._data.embeddings import Embeddings, apply_label_rules, concatenate, save_concatenated
from otdist._data.validation import check_finite
from otdist._embedding.cache import compute_cache_key
from otdist._embedding.sources.saved import load
from otdist._embedding.stream import EmbeddingStream
from otdist._gaussian.gaussian import Gaussian
from otdist._gaussian.moments import Moments
from otdist._runtime import progress
from otdist._runtime.distributed import Ranks
from otdist._runtime.files import compute_digest
from otdist._runtime.memory import check_free_memory
from otdist._runtime.terminal import show_progress

_T = TypeVar("_T")

# Rows per shard file, which bounds the work that an interrupt discards.
SHARD_ROWS = 4096
# A summary keeps up to this many rows, which are cheaper to compare than a covariance of 2,048².
_MAX_SUMMARY_ROWS = 2048
# Hexadecimal digits of the digest that prefixes a shard file: 64 bits make a collision negligible.
_PREFIX_LENGTH = 16
_STREAMING_ADVICE = "save them with `otdist embed`, which streams them to a file"


def collect_rows(stream: EmbeddingStream) -> Embeddings:
    """Return all the rows, on every rank."""
    keeps_device = stream.keeps_device and Ranks(stream.options.group).size == 1
    if (schema := stream.source.schema) and stream.provenance == stream.source.provenance:
        return _read_measurements(stream, schema.width)

    def collect_shard(batches: Iterator[Embeddings]) -> list[Embeddings]:
        parts = []
        for batch in batches:
            parts.append(batch if keeps_device else batch.to("cpu"))
            if len(parts) == 1 and stream.source.length:
                # The batches and their concatenation exist at the same time.
                size = 2 * stream.source.length * batch.features[0].nbytes
                device = parts[0].input_device
                check_free_memory(
                    size, f"storing the rows of {stream.name}", device, _STREAMING_ADVICE
                )
        return parts and [concatenate(parts)]

    rows = concatenate([part for shard in _reduce_shards(stream, collect_shard) for part in shard])
    rows.input_device = rows.input_device if keeps_device else None
    return rows


def _read_measurements(stream: EmbeddingStream, dim: int) -> Embeddings:
    """Return a table's features as one matrix. Concatenating batches would double the time."""
    source, row_count = stream.source, stream.source.length or 0
    size = row_count * dim * torch.float64.itemsize
    check_free_memory(size, f"storing the rows of {stream.name}", None, _STREAMING_ADVICE)
    (chunk,) = source.read_chunks(row_count, 0, None)
    rows = stream.create_batch(chunk.items, chunk, 0)
    rows.notes = dict(source.notes)
    return rows


def collect_summary(stream: EmbeddingStream) -> Embeddings | Gaussian:
    """Return the rows of a short stream, or the mean and covariance of a long one."""

    def summarize(batches: Iterator[Embeddings]) -> tuple[list[Embeddings], Tensor, Counter[str]]:
        moments, notes = Moments(device=stream.encoder.device), Counter[str]()
        buffered: list[Embeddings] = []
        for batch in batches:
            buffered.append(batch)
            notes.update(batch.notes)
            # With fewer rows than columns, the rows are smaller than their covariance.
            if moments.dim or sum(map(len, buffered)) > max(_MAX_SUMMARY_ROWS, batch.dim):
                while buffered:
                    moments.update(buffered.pop())
        return [batch.to("cpu") for batch in buffered], moments.to_vector().cpu(), notes

    moments, notes, buffered = Moments(), Counter[str](), []
    for shard_batches, shard_moments, shard_notes in _reduce_shards(stream, summarize):
        moments.merge(Moments.from_vector(shard_moments, stream.provenance))
        notes.update(shard_notes)
        buffered += shard_batches
    for batch in buffered if moments.dim else ():
        moments.update(batch)
    summary = moments.gaussian() if moments.dim else concatenate(buffered)
    summary.notes, summary.input_device = dict(notes), None
    return summary


def _reduce_shards(
    stream: EmbeddingStream, reduce: Callable[[Iterator[Embeddings]], _T]
) -> list[_T]:
    """Return ``reduce`` of each rank's batches. A stream of unknown length is a single shard."""
    ranks, length = Ranks(stream.options.group), stream.source.length
    with show_progress(stream.options.progress if ranks.rank == 0 else False):
        if length is None or ranks.size == 1:
            return [ranks.run_on_all(lambda: reduce(stream.encode_batches()))]
        shard = ranks.get_shard(length)
        return ranks.gather(lambda: reduce(stream.encode_batches(shard.start, shard.stop)))


def save_in_shards(
    stream: EmbeddingStream, cache_key: str | None, output: Path, half: bool, shard_rows: int
) -> None:
    """Write shard files to ``OUTPUT.parts``, then merge them. The stream must have a length.

    Complete shard files of an interrupted run with the same ``cache_key`` are reused.
    """
    ranks, length = Ranks(stream.options.group), stream.source.length
    assert length is not None
    directory = output.with_name(f"{output.name}.parts")
    run_key = cache_key or ranks.run_on_first(lambda: uuid.uuid4().hex)
    prefix = compute_digest(run_key, half, shard_rows)[:_PREFIX_LENGTH]
    indices = range(math.ceil(length / shard_rows))
    paths = [directory / f"{prefix}-{index:06}.safetensors" for index in indices]

    def prepare_directory() -> None:
        directory.mkdir(exist_ok=True)
        _delete_shard_files(directory, keep_prefix=prefix)

    def write_local_shards() -> None:
        local_indices = indices[ranks.get_shard(len(paths))]
        missing = [index for index in local_indices if not _is_complete(paths[index])]
        if ranks.size == 1 and (complete_count := len(paths) - len(missing)):
            progress.announce(f"Resuming with {complete_count} of {len(paths)} shards done")
        # Each run of consecutive missing shards is encoded in one pass over the source.
        for _, pairs in itertools.groupby(enumerate(missing), lambda pair: pair[1] - pair[0]):
            run = [index for _, index in pairs]
            start, stop = run[0] * shard_rows, min((run[-1] + 1) * shard_rows, length)
            batches = (cast_for_saving(batch, half) for batch in stream.encode_batches(start, stop))
            for index, shard in zip(run, _rebatch(batches, shard_rows), strict=True):
                shard.save(paths[index])

    def merge_shards() -> None:
        if compute_cache_key(stream) != cache_key:
            _delete_shard_files(directory)
            raise ValueError(f"{stream.name} changed while it was being read; run this again")
        shards = [shard for path in paths if isinstance(shard := load(path), Embeddings)]
        for index, shard in enumerate(shards):
            if isinstance(shard.ids[0], int):
                shard.ids = range(index * shard_rows, index * shard_rows + len(shard))
        if len(shards) == 1:  # save_concatenated applies the label rules to several parts.
            shards = [apply_label_rules(shards[0], stream.name)]
        save_concatenated(shards, output)
        _delete_shard_files(directory)
        if not any(directory.iterdir()):
            directory.rmdir()

    ranks.run_on_first(prepare_directory)
    ranks.gather(write_local_shards)
    ranks.run_on_first(merge_shards)


def cast_for_saving(rows: Embeddings, half: bool) -> Embeddings:
    """Return ``rows`` on the CPU, in float16 if ``half`` is set."""
    rows = rows.to("cpu")
    if half:
        rows.features = rows.features.to(torch.float16)
        check_finite(rows.features, "in float16, whose maximum is 65,504, the data")
    return rows


def _rebatch(batches: Iterator[Embeddings], batch_size: int) -> Iterator[Embeddings]:
    """Yield the same rows in batches of ``batch_size``, each as soon as it is complete."""
    buffered: list[Embeddings] = []
    for batch in batches:
        buffered.append(batch)
        while (row_count := sum(map(len, buffered))) >= batch_size:
            rows = concatenate(buffered)
            complete = rows.take(range(batch_size))
            complete.notes = rows.notes
            buffered = [rows.take(range(batch_size, row_count))] if row_count > batch_size else []
            yield complete
    if buffered:
        yield concatenate(buffered)


def _delete_shard_files(directory: Path, keep_prefix: str | None = None) -> None:
    """Delete shard files and the temporary files of ``write_atomically``, and no other file."""
    shard_paths = directory.glob("[0-9a-f]" * _PREFIX_LENGTH + "-*.safetensors")
    for path in [*shard_paths, *directory.glob("." + "[0-9a-f]" * 32 + ".part")]:
        if keep_prefix is None or not path.name.startswith(keep_prefix):
            path.unlink()


def _is_complete(path: Path) -> bool:
    try:
        load(path)
    except ValueError:
        return False
    return True
