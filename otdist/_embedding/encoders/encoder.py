"""The interface of every encoder."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from otdist._data.validation import Provenance
from otdist._embedding.options import EmbeddingOptions
from otdist._numerics.precision import use_precision

# A network's activations should stay in a CPU's cache, and should occupy every core of a GPU.
_MODEL_BATCH_SIZES = {"cpu": 8, "cuda": 128}

#: Takes the items of a chunk, and a counter of the items that it converts.
Preprocessor = Callable[[Any, Counter[str]], Any]


class Encoder(ABC):
    """Construction is cheap: a model is loaded when the first batch is encoded.

    Attributes:
        provenance: The settings that two sets of features must share to be comparable.
        identity: Everything that determines the features, or ``None`` if that is unknown.
    """

    provenance: Provenance = {}
    identity: Any = None
    default_batch_size: int | None = None

    def __init__(self, options: EmbeddingOptions, device: torch.device) -> None:
        self.options, self.device = options, device

    @property
    def chunk_size(self) -> int:
        """The number of items per call of :meth:`encode`."""
        default = self.default_batch_size or _MODEL_BATCH_SIZES[self.device.type]
        return self.options.batch_size or default

    @abstractmethod
    def create_preprocessor(self) -> Preprocessor:
        """Return a picklable function from a chunk's items to the inputs of :meth:`encode`."""

    @abstractmethod
    def encode(self, inputs: Any, notes: Counter[str]) -> Tensor:
        """Return ``(n, d)`` features, and count truncated and empty items in ``notes``."""


class PretrainedEncoder(Encoder):
    """A named model. It runs in ``options.precision``, whatever the autocast and TF32 settings."""

    def _set_provenance(self, name: str, revision: str, *config_digests: str, **rules: str) -> None:
        options, precision = self.options, self.options.precision
        self.provenance = {"encoder": name, "revision": revision, **rules, "precision": precision}
        input_options = options.value_range, options.channels, options.sample_rate
        self.identity = self.provenance, config_digests, input_options

    def encode(self, inputs: Any, notes: Counter[str]) -> Tensor:
        with use_precision(self.options.precision, self.device):
            return self._forward(inputs, notes).float()

    @abstractmethod
    def _forward(self, inputs: Any, notes: Counter[str]) -> Tensor: ...
