"""Decoding of audio files and arrays into mono clips."""

import io
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from otdist._runtime.errors import MissingFileError
from otdist._runtime.imports import import_extra

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif")

# This many samples decode to 2 GB of float32.
_MAX_SAMPLES = 500_000_000
# A writer that cannot seek stores a length of about 2 or 4 GiB in the header, meaning "unknown".
_MIN_UNKNOWN_LENGTH_BYTES = 0x7F000000


@dataclass(frozen=True)
class AudioClip:
    samples: np.ndarray  # (t,) float32 in -1..1
    sample_rate: int
    channel_count: int = 1  # before the channels were averaged

    @classmethod
    def from_item(cls, item: Any, sample_rate: int | None) -> "AudioClip":
        """Convert ``(t,)``, ``(channels, t)`` or ``(t, channels)`` samples, averaging channels."""
        if isinstance(item, AudioClip):
            return item
        if sample_rate is None:
            raise ValueError("audio given as an array requires sample_rate=")
        samples = item.numpy(force=True) if isinstance(item, Tensor) else np.asarray(item)
        if samples.ndim > 2:
            samples = np.atleast_1d(samples.squeeze())
        if samples.dtype.kind not in "if" or samples.ndim not in (1, 2):
            raise ValueError(f"an audio clip cannot be {samples.dtype} of shape {samples.shape}")
        full_scale = np.iinfo(samples.dtype).max + 1 if samples.dtype.kind == "i" else 1
        channel_count = min(samples.shape) if samples.ndim == 2 else 1
        if samples.ndim == 2:
            channel_axis = int(np.argmin(samples.shape))
            samples = samples.mean(channel_axis) if samples.size else samples.ravel()
        return cls(np.asarray(samples / full_scale, np.float32), sample_rate, channel_count)

    def resample(self, sample_rate: int, notes: Counter[str]) -> np.ndarray:
        """Return the samples at ``sample_rate``, and count the conversions in ``notes``."""
        notes["averaged to one channel"] += self.channel_count > 1
        if sample_rate == self.sample_rate:
            return self.samples
        notes["resampled"] += 1
        soxr = import_extra("soxr", "audio", "resampling")
        return soxr.resample(self.samples, self.sample_rate, sample_rate)


def read_audio(file: Path | io.BytesIO, name: str) -> AudioClip:
    # libsndfile raises the same exception type for a missing file as for a corrupt one.
    if isinstance(file, Path) and not file.exists():
        raise MissingFileError(f"{name}: No such file or directory")
    soundfile = import_extra("soundfile", "audio", "reading audio files")
    try:
        with soundfile.SoundFile(file) as decoder:
            if decoder.frames * decoder.channels > _MAX_SAMPLES:
                raise ValueError(f"{name} is over the limit of {_MAX_SAMPLES:,} samples")
            samples = decoder.read(dtype="float32", always_2d=True)
            if _is_truncated(file, decoder, len(samples)):
                raise ValueError(f"{name} is truncated: it ends before its audio stream does")
            return AudioClip(samples.mean(1), decoder.samplerate, decoder.channels)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be read as audio: {error}") from error


def _is_truncated(file: Path | io.BytesIO, decoder: Any, frame_count: int) -> bool:
    """Return True if ``file`` is truncated. libsndfile reports this only in ``extra_info``."""
    if decoder.format == "MP3":
        if frame_count == decoder.frames:
            return False
        # Without a Xing or Info tag, decoder.frames is only an estimate.
        content = file.read_bytes() if isinstance(file, Path) else file.getvalue()
        return re.search(rb"(Xing|Info)\0\0\0", content) is not None
    log = decoder.extra_info
    if match := re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", log):
        declared_bytes, actual_bytes = map(int, match.groups())
        return actual_bytes + 1 < declared_bytes < _MIN_UNKNOWN_LENGTH_BYTES
    return "lacks an end-of-stream" in log and "Junk after the last page" in log
