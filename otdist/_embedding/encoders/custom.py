"""A user's function or module as an encoder."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from otdist._data.validation import as_real_tensor
from otdist._embedding.encoders.basic import ImageConverter, batch_tensors, concatenate_features
from otdist._embedding.encoders.encoder import Encoder, Preprocessor
from otdist._embedding.options import EmbeddingOptions
from otdist._embedding.sources.audio import AudioClip
from otdist._embedding.sources.image_tensors import batch_images, find_image_shape
from otdist._numerics.precision import PRECISIONS

# The rate of most speech models.
_DEFAULT_SAMPLE_RATE = 16_000
# The layers that require an input of their own dtype, and can be the first of a network.
_FLOAT_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase, nn.LayerNorm)


class CallableEncoder(Encoder):
    """A module keeps its device, and its mode is restored."""

    default_batch_size = 64  # Fits in memory for most models, whose size is unknown here.

    def __init__(
        self,
        function: Callable[[Any], Any],
        options: EmbeddingOptions,
        device: torch.device,
        reads_files: bool,
    ) -> None:
        super().__init__(options, device)
        self._function, self._module = function, get_module(function)
        self._converter = ImageConverter(options, 3 if reads_files else 1)
        parameters = () if self._module is None else self._module.parameters()
        self._dtype = next((value.dtype for value in parameters if value.is_floating_point()), None)

    def create_preprocessor(self) -> Preprocessor:
        return partial(_batch_inputs, options=replace(self.options, group=None))

    def encode(self, inputs: tuple[bool, list[Any]], notes: Counter[str]) -> Tensor:
        are_images, batches = inputs
        is_reduced = self.options.precision != "float32"
        dtype = PRECISIONS[self.options.precision] if is_reduced else None
        with _use_eval_mode(self._module), torch.autocast(self.device.type, dtype, is_reduced):
            features = [
                _as_features(self._call_function(batch), len(batch))
                for batch in (map(self._converter.convert, batches) if are_images else batches)
            ]
        return concatenate_features(features, "; the encoder's output size must be constant")

    def _call_function(self, batch: Any) -> Any:
        if not isinstance(batch, Tensor):
            return self._function(batch)
        is_numeric = batch.is_floating_point() or batch.dtype == torch.uint8
        dtype = (self._dtype if is_numeric else None) or batch.dtype
        # The copy protects the source from a function that works in place.
        batch = batch.to(dtype, copy=True, memory_format=torch.contiguous_format)
        with _cast_at_layers(None if is_numeric else self._module):
            return self._function(batch)


def get_module(function: Any) -> nn.Module | None:
    """Return the module that ``function`` is, or is a bound method of."""
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None


def is_converted_as_image(item: Any, options: EmbeddingOptions) -> bool:
    """Return True if a callable gets ``item`` as channels-first floats, and False if unchanged."""
    if isinstance(item, Image.Image) or options.size or options.channels:
        return True
    is_uint8 = item.dtype == (torch.uint8 if isinstance(item, Tensor) else np.uint8)
    has_image_shape = find_image_shape(item.shape) == item.shape
    return has_image_shape and (is_uint8 or options.value_range is not None)


def _batch_inputs(
    items: Any, notes: Counter[str], options: EmbeddingOptions
) -> tuple[bool, list[Any]]:
    """Return whether the items are images, and their batches."""
    first = items[0]
    if isinstance(first, str):
        return False, [list(items)]
    if isinstance(first, AudioClip):
        sample_rate = options.sample_rate or _DEFAULT_SAMPLE_RATE
        return False, batch_tensors([clip.resample(sample_rate, notes) for clip in items])
    if is_converted_as_image(first, options):
        return True, batch_images(items, notes, options.channels)
    return False, batch_tensors(items)


def _as_features(output: Any, row_count: int) -> Tensor:
    if isinstance(output, list | tuple) and output:
        shape = getattr(output[0], "shape", ())
        is_row_list = 1 < len(output) == row_count and len(shape) < 2
        if shape[:1] == (row_count,) and not is_row_list:
            if len(output) > 1:
                raise ValueError(f"the encoder must return one tensor, not {len(output)}")
            output = output[0]
    if isinstance(output, Mapping | tuple):
        raise ValueError(f"the encoder must return one tensor, not a {type(output).__name__}")
    features = as_real_tensor(output, "the encoder's output").detach()
    shape = tuple(features.shape)
    if shape[:1] != (row_count,):
        raise ValueError(f"the encoder returned shape {shape} for {row_count} items")
    return features.reshape(row_count, -1).clone()


@contextmanager
def _cast_at_layers(module: nn.Module | None) -> Iterator[None]:
    """Cast integers only where they reach a layer that needs floats: they may be indices."""

    def cast_input(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not inputs or layer.weight is None or inputs[0].is_floating_point():
            return None
        return inputs[0].to(layer.weight.dtype), *inputs[1:]

    with ExitStack() as hooks:
        for layer in () if module is None else module.modules():
            if isinstance(layer, _FLOAT_LAYERS):
                hooks.enter_context(layer.register_forward_pre_hook(cast_input))
        yield


@contextmanager
def _use_eval_mode(module: nn.Module | None) -> Iterator[None]:
    """Set a module to eval mode, and restore the mode of each of its parts on exit."""
    training_modules = (
        [] if module is None else [part for part in module.modules() if part.training]
    )
    try:
        for part in training_modules:
            part.training = False
        yield
    finally:
        for part in training_modules:
            part.training = True
