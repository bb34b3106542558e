"""The cache stage: encoded datasets on disk, keyed by a digest of the source and the encoder."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from otdist import __version__
from otdist._data.embeddings import Embeddings
from otdist._embedding.encoders.encoder import PretrainedEncoder
from otdist._embedding.sources.saved import load
from otdist._embedding.stream import EmbeddingStream
from otdist._gaussian.gaussian import Gaussian
from otdist._runtime.distributed import Ranks
from otdist._runtime.files import compute_digest, get_cache_directory

# Enough for the Inception features of 2.6 million images.
_MAX_CACHE_BYTES = 20 << 30
# Increment this when the same source and options decode to other items, labels or notes.
_DECODING_VERSION = 2
_DIGEST_PATTERN = "[0-9a-f]" * 64


def compute_cache_key(stream: EmbeddingStream) -> str | None:
    """Return a digest of everything that determines the features, or ``None`` if it is unknown."""
    if stream.options.transform is not None or stream.encoder.identity is None:
        return None
    fingerprint = stream.source.compute_fingerprint()
    settings = __version__, _DECODING_VERSION, stream.options.frames, stream.encoder.identity
    return fingerprint and compute_digest(settings, fingerprint)


def read_through_cache(
    stream: EmbeddingStream, form: str, compute: Callable[[EmbeddingStream], Embeddings | Gaussian]
) -> Embeddings | Gaussian:
    """Return the cached result, or else ``compute(stream)``, and cache it.

    Args:
        form: ``"rows"``, or ``"summary"``, which cached rows also satisfy.
    """
    ranks = Ranks(stream.options.group)
    is_enabled = stream.options.cache and isinstance(stream.encoder, PretrainedEncoder)
    if not is_enabled or (key := ranks.run_on_first(lambda: compute_cache_key(stream))) is None:
        return compute(stream)
    if (cached := read_cache(key, form, ranks)) is not None:
        return cached
    result = compute(stream)
    # A different key means that the source changed while it was being read.
    if ranks.rank == 0 and compute_cache_key(stream) == key:
        with contextlib.suppress(OSError):  # An unwritable cache must not fail the call.
            result.save(_get_entry_path(key, "rows" if isinstance(result, Embeddings) else form))
            _evict_entries(_MAX_CACHE_BYTES)
    return result


def read_cache(key: str, form: str, ranks: Ranks) -> Embeddings | Gaussian | None:
    """Return the entry if every rank can read it. A corrupt entry is a cache miss."""
    entry = _read_entry(key, "rows") or _read_entry(key, form)
    return entry if all(ranks.gather(lambda: entry is not None)) else None


def list_entries() -> list[Path]:
    """Return the cached files, least recently used first."""
    paths = get_cache_directory("embeddings").glob(f"{_DIGEST_PATTERN}.safetensors")
    return sorted(paths, key=lambda path: path.stat().st_mtime)


def clear_cache() -> int:
    """Delete the cached embeddings and distances, but not weights. Return the bytes freed."""
    for path in get_cache_directory("pairs").glob(f"{_DIGEST_PATTERN}.json"):
        path.unlink(missing_ok=True)
    return _evict_entries(0)


def _get_entry_path(key: str, form: str) -> Path:
    return get_cache_directory("embeddings") / f"{compute_digest(key, form)}.safetensors"


def _read_entry(key: str, form: str) -> Embeddings | Gaussian | None:
    with contextlib.suppress(ValueError, OSError):
        entry = load(path := _get_entry_path(key, form))
        os.utime(path)
        return entry
    return None


def _evict_entries(max_bytes: int) -> int:
    """Delete the oldest entries until the others fit in ``max_bytes``. Return the bytes freed."""
    sizes = {path: path.stat().st_size for path in list_entries()}
    total_bytes, freed_bytes = sum(sizes.values()), 0
    for path, size in sizes.items():
        if total_bytes - freed_bytes > max_bytes or not max_bytes:
            path.unlink(missing_ok=True)
            freed_bytes += size
    return freed_bytes
