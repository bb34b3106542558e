"""Conversion of PIL images and arrays into channels-first tensors in a known range."""

import itertools
from collections import Counter
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from otdist._embedding.sources.images import get_extended_samples, normalize_image

ValueRange = tuple[float, float] | None

CHANNEL_COUNTS = {1, 3, 4}

# Float preprocessing can leave values slightly outside their range: the accepted fraction of it.
RANGE_TOLERANCE = 1e-3
# In 8-bit levels: above the rounding error of float32, and below the 16-bit step of 1 / 257.
_LEVEL_TOLERANCE = 1e-3


def find_image_shape(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return ``shape`` without extra axes of length one, or ``None`` if it is not an image's."""
    while len(shape) > 3 and 1 in (shape[0], shape[-1]):
        shape = shape[1:] if shape[0] == 1 else shape[:-1]
    is_image = len(shape) == 2 or (len(shape) == 3 and {shape[0], shape[2]} & CHANNEL_COUNTS)
    return tuple(shape) if is_image else None


def as_sample_tensor(images: Any) -> Tensor:
    """Return the samples of an array, a tensor or a PIL image, with their axes and dtype."""
    if isinstance(images, Tensor):
        return images.detach()
    if isinstance(images, Image.Image):
        images = normalize_image(images, Counter())
        if (samples := get_extended_samples(images)) is None:
            return torch.from_numpy(np.array(images))
        images = samples
    array = np.asarray(images)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"images must be numeric, not {array.dtype}")
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def to_channels_first(images: Any, *, batched: bool) -> Tensor:
    """Return shape ``(c, h, w)`` or ``(n, c, h, w)``, with ``c`` 1, 3 or 4."""
    is_tensor, images = isinstance(images, Tensor), as_sample_tensor(images)
    if (shape := find_image_shape(images.shape[batched:])) is None:
        raise ValueError(
            f"an image must have shape (h, w), (h, w, c) or (c, h, w) with 1, 3 or 4 channels, "
            f"not {tuple(images.shape[batched:])}"
        )
    if len(shape) + batched < images.ndim:
        images = images.reshape(*images.shape[:batched], *shape)
    if len(shape) == 2:
        return images.unsqueeze(-3)
    # An ambiguous shape is channels-last for an array and channels-first for a tensor.
    if shape[2] in CHANNEL_COUNTS and not (is_tensor and shape[0] in CHANNEL_COUNTS):
        return images.movedim(-1, -3)
    return images


def fits_in_8_bits(value_range: tuple[float, float]) -> bool:
    return value_range[0] >= 0 and value_range[1] <= 255


def apply_value_range(images: Any, value_range: tuple[float, float]) -> Any:
    """Map ``value_range`` to 0..1, keeping the axes of an array and whether it is a tensor.

    8-bit samples keep their full range if they cannot span ``value_range``.
    """
    if isinstance(images, Image.Image):
        images = to_channels_first(images, batched=False)
    samples = as_sample_tensor(images)
    if samples.dtype == torch.uint8 and not fits_in_8_bits(value_range):
        return images
    scaled = _scale_samples(samples, *value_range)
    return scaled if isinstance(images, Tensor) else scaled.numpy()


def _scale_samples(samples: Tensor, low: float, high: float) -> Tensor:
    samples = samples.float()
    minimum, maximum = torch.stack(samples.aminmax()).tolist()
    tolerance = RANGE_TOLERANCE * (high - low)
    if not (low - tolerance <= minimum and maximum <= high + tolerance):
        raise ValueError(
            f"images have values from {minimum:g} to {maximum:g}, outside {low:g}..{high:g}; "
            "declare their range with value_range=(low, high)"
        )
    return samples if (low, high) == (0, 1) else (samples - low) / (high - low)


def as_image_tensor(
    images: Any, value_range: ValueRange = None, *, batched: bool = False
) -> Tensor:
    """Return channels-first uint8, or float32 in 0..1. The default range depends on the dtype."""
    # PIL's mode for some 16-bit files is the 32-bit "I".
    is_16_bit = isinstance(images, Image.Image) and images.mode == "I"
    images = to_channels_first(images, batched=batched)
    if images.dtype == torch.uint8:
        return images
    is_integer = not images.is_floating_point() and images.dtype != torch.bool
    high = 65535 if is_16_bit or images.dtype == torch.uint16 else 255 if is_integer else 1
    return _scale_samples(images, *value_range or (0, high))


def to_unit_range(images: Tensor) -> Tensor:
    return images / 255 if images.dtype == torch.uint8 else images


def to_uint8(images: Tensor) -> Tensor:
    return images if images.dtype == torch.uint8 else (images * 255).round_().clamp_(0, 255).byte()


def reduce_to_8_bits(images: Tensor, notes: Counter[str]) -> Tensor:
    """Return a batch as uint8, and count the images that this changes."""
    if images.dtype == torch.uint8:
        return images
    rounded = to_uint8(images)
    errors = (images * 255 - rounded).abs_().flatten(1).amax(1)
    notes["reduced to 8 bits"] += int((errors > _LEVEL_TOLERANCE).sum())
    return rounded


def select_bands(images: Tensor, channels: int | None, notes: Counter[str]) -> Tensor:
    """Drop a fourth band if it is opaque alpha, or if ``channels`` has no room for it."""
    if images.shape[-3] < 4 or channels == 4:
        return images
    band = images[..., 3, :, :].flatten(-2)
    content_count = int((band != (255 if band.dtype == torch.uint8 else 1)).any(-1).sum())
    if content_count and channels is None:
        return images
    notes["with the fourth band dropped"] += content_count
    return images[..., :3, :, :]


def batch_images(items: Any, notes: Counter[str], channels: int | None) -> list[Tensor]:
    """Return the items in order, as ``(n, c, h, w)`` batches of one shape and dtype each."""
    if not isinstance(items, list):
        return [select_bands(as_image_tensor(items, batched=True), channels, notes)]
    runs = itertools.groupby(map(as_image_tensor, items), lambda image: (image.shape, image.dtype))
    return [select_bands(torch.stack(list(run)), channels, notes) for _, run in runs]


def batch_rgb_images(items: Any, notes: Counter[str], channels: int | None) -> list[Tensor]:
    """Return the batches of :func:`batch_images` for a consumer of at most three bands."""
    batches = batch_images(items, notes, channels)
    if any(batch.shape[1] == 4 for batch in batches):
        raise ValueError(
            "images have 4 channels, but the encoder or transform takes 3; pass channels=3 "
            "(--channels 3) to drop the fourth, or use PIL images if it is transparency"
        )
    return batches


def to_rgb_image(
    image: Image.Image, value_range: ValueRange, channels: int | None, notes: Counter[str]
) -> Image.Image:
    """Return a new 8-bit RGB image, which is what torchvision's datasets pass to a transform."""
    if get_extended_samples(image) is None and value_range is None:
        rgb = image.convert("RGB")
        rgb.info = {}
        return rgb
    scaled = image if value_range is None else apply_value_range(image, value_range)
    (batch,) = batch_rgb_images([scaled], notes, channels)
    pixels = reduce_to_8_bits(batch, notes)[0].expand(3, -1, -1)
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())
