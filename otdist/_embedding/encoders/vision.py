"""Vision models from timm and Hugging Face, with their libraries' preprocessing of 8-bit images."""

import functools
from collections import Counter
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from otdist._embedding.encoders.encoder import Preprocessor
from otdist._embedding.encoders.fused import freeze_model
from otdist._embedding.encoders.hub import HubEncoder, load_model
from otdist._embedding.encoders.weights import ModelFiles
from otdist._embedding.sources.image_tensors import batch_rgb_images, reduce_to_8_bits
from otdist._runtime.imports import import_extra


def _batch_8_bit_images(items: Any, notes: Counter[str], channels: int | None) -> list[Tensor]:
    batches = batch_rgb_images(items, notes, channels)
    return [reduce_to_8_bits(batch, notes).expand(-1, 3, -1, -1).contiguous() for batch in batches]


class VisionEncoder(HubEncoder):
    """A transformers model's image embedding or pooled output, or else its class token."""

    def _get_rules(self) -> dict[str, str]:
        return {"resize": "transformers", "pooling": "own"}

    def create_preprocessor(self) -> Preprocessor:
        return functools.partial(_batch_8_bit_images, channels=self.options.channels)

    def _forward(self, inputs: list[Tensor], notes: Counter[str]) -> Tensor:
        model, processor, has_pooler = load_model(self._files, "image", self.device)
        images = [image for batch in inputs for image in batch]
        pixels = processor(images, return_tensors="pt", input_data_format="channels_first")
        forward = getattr(model, "get_image_features", model)
        output = forward(pixel_values=pixels["pixel_values"].to(self.device))
        if has_pooler and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        if not any("cls_token" in name for name, _ in model.named_parameters()):
            raise ValueError(f"{self.provenance['encoder']} has no pooled output or class token")
        return output.last_hidden_state[:, 0]


class TimmEncoder(HubEncoder):
    """The pooled input of a timm model's classifier."""

    def _get_rules(self) -> dict[str, str]:
        return {"resize": "timm", "pooling": "own"}

    def create_preprocessor(self) -> Preprocessor:
        transform = _load_timm_model(self._files, self.device)[1]
        return functools.partial(_apply_timm_transform, transform, self.options.channels)

    def _forward(self, inputs: Tensor, notes: Counter[str]) -> Tensor:
        model, _, mean, std = _load_timm_model(self._files, self.device)
        return model(((inputs / 255 - mean) / std).contiguous(memory_format=torch.channels_last))


def _apply_timm_transform(
    transform: Any, channels: int | None, items: Any, notes: Counter[str]
) -> Tensor:
    """Resize and crop on the host, because timm resizes with PIL."""
    batches = _batch_8_bit_images(items, notes, channels)
    arrays = (image.permute(1, 2, 0).cpu().numpy() for batch in batches for image in batch)
    return torch.stack([transform(Image.fromarray(array)) for array in arrays])


@functools.lru_cache(maxsize=1)
def _load_timm_model(files: ModelFiles, device: torch.device) -> tuple[Any, Any, Tensor, Tensor]:
    """Return the model, its resize transform, and the mean and standard deviation of its input."""
    timm, directory = import_extra("timm", "vision", "a timm: encoder"), files.directory
    try:
        with torch.random.fork_rng([]), torch.inference_mode(False):
            model = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0)
    except (RuntimeError, KeyError, OSError) as error:
        raise ValueError(f"timm cannot load the model in {directory}: {error}") from error
    config = timm.data.resolve_model_data_config(model)
    mean, std = (torch.tensor(config[key], device=device)[:, None, None] for key in ("mean", "std"))
    model = freeze_model(model, device).to(memory_format=torch.channels_last)
    return model, timm.data.create_transform(**config, normalize=False), mean, std
