"""Audio models from Hugging Face."""

import functools
import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otdist._embedding.encoders.encoder import Preprocessor
from otdist._embedding.encoders.hub import HubEncoder, load_model
from otdist._embedding.sources.audio import AudioClip

# The length of Whisper's input window. It also bounds the quadratic memory of attention.
_MAX_SECONDS = 30
# The convolutions of a frame model, and of a speaker model, have no output for shorter clips.
_MIN_SECONDS, _MIN_SPEAKER_SECONDS = 0.1, 0.5


class AudioEncoder(HubEncoder):
    """The mean of the last hidden states over a clip's frames, or a speaker model's x-vector.

    Only clips of equal length are batched, because padding changes the output of group norm.
    """

    def _get_rules(self) -> dict[str, str]:
        return {"pooling": "mean over frames"}

    def create_preprocessor(self) -> Preprocessor:
        _, extractor, _ = load_model(self._files, "audio", self.device)
        return functools.partial(_resample_clips, self.options.sample_rate, extractor.sampling_rate)

    def _forward(self, inputs: list[np.ndarray], notes: Counter[str]) -> Tensor:
        model, extractor, _ = load_model(self._files, "audio", self.device)
        rate, is_speaker = extractor.sampling_rate, type(model).__name__.endswith("ForXVector")
        min_length = int(rate * (_MIN_SPEAKER_SECONDS if is_speaker else _MIN_SECONDS))
        max_length = rate * _MAX_SECONDS
        rows_by_length = defaultdict(list)
        for row, samples in enumerate(inputs):
            notes.update(truncated=int(len(samples) > max_length), empty=int(not len(samples)))
            notes["padded with silence"] += 0 < len(samples) < min_length
            rows_by_length[min(max(len(samples), min_length), max_length)].append(row)
        features: dict[int, Tensor] = {}
        for length, rows in rows_by_length.items():
            clips = [inputs[row][:length] for row in rows]
            clips = [np.pad(clip, (0, length - len(clip))) for clip in clips]
            batch = extractor(clips, sampling_rate=rate, return_tensors="pt").to(self.device)
            if is_speaker:
                pooled = model(**batch).embeddings
            else:
                encoder = model.get_encoder() if model.config.is_encoder_decoder else model
                frames = encoder(**batch).last_hidden_state
                # Whisper pads every clip to 30 seconds. Exclude the frames of the padding.
                fraction = length / getattr(extractor, "n_samples", length)
                pooled = frames[:, : math.ceil(fraction * frames.shape[1])].float().mean(1)
            features.update(zip(rows, pooled, strict=True))
        return torch.stack([features[row] for row in range(len(inputs))])


def _resample_clips(
    array_rate: int | None, model_rate: int, items: Any, notes: Counter[str]
) -> list[np.ndarray]:
    waveforms = []
    for clip in (AudioClip.from_item(item, array_rate) for item in items):
        # One extra second lets the encoder detect and count the truncation.
        samples = clip.samples[: clip.sample_rate * (_MAX_SECONDS + 1)]
        waveforms.append(replace(clip, samples=samples).resample(model_rate, notes))
    return waveforms
