"""Parsing of the ``encoder`` argument, and construction of the encoder for a source."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from otdist._data.validation import check_column_count
from otdist._embedding.encoders.audio import AudioEncoder
from otdist._embedding.encoders.basic import IdentityEncoder, PixelEncoder
from otdist._embedding.encoders.custom import CallableEncoder
from otdist._embedding.encoders.encoder import Encoder
from otdist._embedding.encoders.glove import GloveEncoder
from otdist._embedding.encoders.hub import detect_modalities
from otdist._embedding.encoders.inception import InceptionEncoder
from otdist._embedding.encoders.text import TextEncoder
from otdist._embedding.encoders.vision import TimmEncoder, VisionEncoder
from otdist._embedding.encoders.weights import ModelFiles
from otdist._embedding.options import EmbeddingOptions
from otdist._embedding.sources.source import Source
from otdist._runtime.errors import MissingFileError
from otdist._runtime.imports import import_extra

_DEFAULT_ENCODERS = {
    "image": "inception",
    "text": "hf:sentence-transformers/all-MiniLM-L6-v2",
    "audio": "hf:facebook/wav2vec2-base-960h",
}
_IMAGE_ENCODERS = ("pixels", "inception", "inception-fid")
_HUB_ENCODERS: dict[str, Any] = {"image": VisionEncoder, "text": TextEncoder, "audio": AudioEncoder}
_PIXEL_OPTIONS, _INCEPTION_OPTIONS = ("size", "channels"), ("resize", "weights")


@dataclass(frozen=True)
class EncoderSpec:
    """The ``encoder`` argument, resolved as far as is possible without a source."""

    encoder: str | Callable[[Any], Any] | None
    modalities: tuple[str, ...] = ()
    files: ModelFiles | None = None

    @classmethod
    def of(cls, encoder: Any) -> "EncoderSpec":
        if isinstance(encoder, EncoderSpec):
            return encoder
        if encoder is None or callable(encoder):
            return cls(encoder)
        if encoder in _IMAGE_ENCODERS:
            return cls(encoder, ("image",))
        scheme, _, name = str(encoder).partition(":")
        if name and scheme == "glove":
            return cls(encoder, ("text",))
        if name and scheme == "timm":
            return cls(encoder, ("image",), ModelFiles.find(_resolve_timm_name(name)))
        if name and scheme == "hf":
            files = ModelFiles.find(name)
            return cls(encoder, detect_modalities(files), files)
        raise ValueError(
            f"encoder must be {', '.join(_IMAGE_ENCODERS)}, timm:NAME, hf:NAME, glove:PATH "
            f"or a callable, not {encoder!r}"
        )

    @property
    def modality(self) -> str | None:
        """The modality that the encoder accepts, if there is exactly one."""
        return self.modalities[0] if len(self.modalities) == 1 else None

    def build(
        self, source: Source, source_name: str, options: EmbeddingOptions, device: torch.device
    ) -> Encoder:
        name, modality = self.encoder, source.kind
        if callable(name):
            _reject_options(options, _INCEPTION_OPTIONS, "a callable")
            return CallableEncoder(name, options, device, source.reads_files)
        if modality == "features" and name in (None, "pixels"):
            _reject_options(options, _INCEPTION_OPTIONS, "feature vectors")
            return IdentityEncoder(options, device, as_pixels=name is not None)
        if name is None:
            default = EncoderSpec.of(_DEFAULT_ENCODERS[modality])
            return default.build(source, source_name, options, device)
        if modality not in self.modalities:
            raise ValueError(
                f"{source_name} contains {modality} data, but the encoder {name} accepts "
                f"{' or '.join(self.modalities)} data"
            )
        if name == "pixels":
            _reject_options(options, _INCEPTION_OPTIONS, name)
            shapes = source.read_image_shapes()
            channels, *size = max(shapes, key=math.prod, default=(1, 1, 1))
            dim = (options.channels or channels) * math.prod(options.image_size or size)
            check_column_count(dim, f"as pixels, {source_name}", "; pass a smaller size= (--size)")
            return PixelEncoder(options, device, max(shapes, default=(1,))[0])
        drops_band = modality == "image" and options.channels == 3
        _reject_options(options, ("size",) if drops_band else _PIXEL_OPTIONS, name)
        if name in _IMAGE_ENCODERS:
            return InceptionEncoder(name, options, device)
        _reject_options(options, _INCEPTION_OPTIONS, name)
        if name.startswith("glove:"):
            return GloveEncoder(name, options, device)
        encoder_class = TimmEncoder if name.startswith("timm:") else _HUB_ENCODERS[modality]
        assert self.files is not None
        return encoder_class(name, self.files, options, device)


def _resolve_timm_name(name: str) -> str:
    """Return a directory or hub repository. An architecture without a tag has default weights."""
    if "/" in name or Path(name).is_dir():
        return name
    if "." in name:
        return f"timm/{name}"
    config = import_extra("timm", "vision", "a timm: encoder").get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id:
        raise MissingFileError(f"{name} is neither a directory nor a pretrained timm model")
    return config.hf_hub_id


def _reject_options(options: EmbeddingOptions, names: tuple[str, ...], encoder_name: str) -> None:
    for name in names:
        if getattr(options, name) is not None:
            raise ValueError(f"{name} does not apply to {encoder_name}")
