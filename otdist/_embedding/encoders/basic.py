"""Encoders without a model: the identity and pixels."""

import itertools
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from otdist._data.validation import as_real_tensor
from otdist._embedding.encoders.encoder import Encoder, Preprocessor
from otdist._embedding.options import EmbeddingOptions
from otdist._embedding.sources.image_tensors import as_image_tensor, batch_images, to_unit_range

# The ITU-R BT.601 coefficients, which PIL also uses for grayscale.
_LUMA_WEIGHTS = [0.299, 0.587, 0.114]
# Images that need resizing may be large, so fewer of them are decoded at a time.
_PIXEL_BATCH_SIZE, _RESIZED_PIXEL_BATCH_SIZE = 256, 32


class IdentityEncoder(Encoder):
    """For rows that are features already. With ``as_pixels``, they are scaled to 0..1."""

    default_batch_size: int = 4096  # Amortizes the cost of a batch, which is all overhead.

    def __init__(self, options: EmbeddingOptions, device: torch.device, as_pixels: bool) -> None:
        super().__init__(options, device)
        self._as_pixels = as_pixels
        self.provenance = {"encoder": "pixels"} if as_pixels else {}
        self.identity = "unchanged", as_pixels, options.value_range

    def create_preprocessor(self) -> Preprocessor:
        return _batch_rows

    def encode(self, inputs: list[Tensor], notes: Counter[str]) -> Tensor:
        rows = concatenate_features(inputs)
        return to_unit_range(as_image_tensor(rows))[0] if self._as_pixels else rows


class PixelEncoder(Encoder):
    """Images flattened in ``(h, w, c)`` order, in 0..1.

    Args:
        min_channels: The largest channel count in the source, as far as it is known.
    """

    provenance = {"encoder": "pixels"}

    def __init__(self, options: EmbeddingOptions, device: torch.device, min_channels: int) -> None:
        super().__init__(options, device)
        self.default_batch_size = _RESIZED_PIXEL_BATCH_SIZE if options.size else _PIXEL_BATCH_SIZE
        self._converter = ImageConverter(options, min_channels)
        self._first_shape: tuple[int, ...] = ()
        self.identity = "pixels", options.channels, options.image_size, options.value_range

    def create_preprocessor(self) -> Preprocessor:
        return partial(batch_images, channels=self.options.channels)

    def encode(self, inputs: list[Tensor], notes: Counter[str]) -> Tensor:
        converter, features = self._converter, []
        converter.min_channels = max(converter.min_channels, *(batch.shape[1] for batch in inputs))
        for batch in map(converter.convert, inputs):
            self._first_shape = first = self._first_shape or tuple(batch.shape[1:])
            if batch.shape[1] != first[0]:
                raise ValueError(
                    f"images with {batch.shape[1]} channels follow images with {first[0]}; pass "
                    f"channels={batch.shape[1]} or channels={first[0]}"
                )
            if batch.shape[2:] != first[1:]:
                raise ValueError(
                    f"images have sizes {first[1:]} and {tuple(batch.shape[2:])}; "
                    "pass size= (--size) to resize them"
                )
            features.append(batch.permute(0, 2, 3, 1).flatten(1))
        return concatenate_features(features)


@dataclass
class ImageConverter:
    """Applies the ``size`` and ``channels`` options.

    Attributes:
        min_channels: Without ``channels``, images with fewer channels are extended to this count.
    """

    options: EmbeddingOptions
    min_channels: int

    def convert(self, images: Tensor) -> Tensor:
        """Return ``(n, c, h, w)`` floats in 0..1."""
        images, size = to_unit_range(images), self.options.image_size
        channels = self.options.channels or max(self.min_channels, images.shape[1])
        if channels == 1 and images.shape[1] == 3:
            luma_weights = images.new_tensor(_LUMA_WEIGHTS)[:, None, None]
            images = (images * luma_weights).sum(1, keepdim=True)
        if size is not None and images.shape[2:] != size:
            images = functional.interpolate(images, size, mode="bilinear", antialias=True)
        if channels == 4 and images.shape[1] < 4:  # The added band is opaque alpha.
            return functional.pad(images.expand(-1, 3, -1, -1), (0, 0, 0, 0, 0, 1), value=1)
        return images.expand(-1, channels, -1, -1)


def batch_tensors(items: Any) -> list[Tensor]:
    """Return the items in order, as batches of equal shape."""
    if not isinstance(items, list):
        return [as_real_tensor(items, "source").detach()]
    tensors = (as_real_tensor(item, "source").detach() for item in items)
    return [torch.stack(list(run)) for _, run in itertools.groupby(tensors, Tensor.size)]


def _batch_rows(items: Any, notes: Counter[str]) -> list[Tensor]:
    return [batch.reshape(len(batch), -1) for batch in batch_tensors(items)]


def concatenate_features(batches: list[Tensor], advice: str = "") -> Tensor:
    if len(dims := {batch.shape[1] for batch in batches}) > 1:
        raise ValueError(f"rows have {min(dims)} and {max(dims)} values{advice}")
    return batches[0] if len(batches) == 1 else torch.cat(batches)
