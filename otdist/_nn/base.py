"""The base class, argument checks and batch gathering of the losses and the metric."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from otdist._data.embeddings import Embeddings, as_embeddings
from otdist._data.labels import index_labels
from otdist._gaussian.gaussian import Gaussian
from otdist._numerics.precision import with_gradient_of
from otdist._runtime.distributed import Ranks

_Module = TypeVar("_Module", bound="DeviceTrackingModule")


class DeviceTrackingModule(nn.Module):
    """A module whose state follows the device of ``.to()``, but never its dtype.

    The state is not in buffers, so ``half()`` does not round it and DDP does not broadcast it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._device = torch.device("cpu")

    def _move_state(self, device: torch.device) -> None:
        raise NotImplementedError

    def _set_device(self, device: torch.device) -> None:
        if device != self._device:
            self._device = device
            self._move_state(device)

    def _apply(self: _Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Module:
        self._set_device(fn(torch.empty(0, device=self._device)).device)
        return super()._apply(fn, recurse)


def copy_reference_gaussian(reference: Any) -> Gaussian:
    """Return a detached CPU copy of a Gaussian, or the Gaussian fitted to rows."""
    with torch.no_grad(), torch.inference_mode(False):
        fitted = reference if isinstance(reference, Gaussian) else Gaussian.fit(reference)
        copy = Gaussian(fitted.mean.detach(), fitted.covariance.detach()).to("cpu")
    copy.provenance = fitted.provenance
    return copy


def copy_reference_rows(reference: Any) -> Embeddings:
    """Return a detached CPU copy of rows, which shares no features with ``reference``."""
    if isinstance(reference, Gaussian):
        raise ValueError("reference holds only a mean and covariance, but this loss needs rows")
    if isinstance(reference, tuple):
        reference = Embeddings(*reference)
    with torch.inference_mode(False):
        rows = as_embeddings(reference, "reference").to("cpu")
        rows.features = rows.features.detach().clone()
    return rows


def check_reference_or_other(has_reference: bool, other: Any, name: str) -> None:
    if has_reference == (other is not None):
        raise ValueError(f"{name} needs either a reference or a second batch, and not both")


def check_tensor(features: Any, name: str) -> Tensor:
    if not isinstance(features, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(features).__name__}")
    return features


def get_loss_dtype(features: Tensor) -> torch.dtype:
    return torch.float64 if features.dtype == torch.float64 else torch.float32


def get_ranks(gather: Any) -> Ranks:
    """Resolve the ``gather`` option: ``True`` is the default group, if one is initialized."""
    if isinstance(gather, bool):
        is_initialized = gather and dist.is_available() and dist.is_initialized()
        return Ranks(dist.group.WORLD if is_initialized else None)
    return Ranks(gather)


def gather_batch(ranks: Ranks, features: Tensor, labels: Any = None) -> tuple[Tensor, Any]:
    """Return the concatenated features and labels of all ranks. A rank's batch may be empty.

    Each rank then computes the same loss, and holds the gradient of its local rows only. DDP
    averages gradients instead of summing them, so that gradient is multiplied by ``ranks.size``.
    """
    if ranks.size == 1:
        return features, labels

    def get_row_count_and_labels() -> tuple[int, list[Any]]:
        if features.ndim < 2:
            raise ValueError(
                f"features must have rows and columns, not shape {tuple(features.shape)}"
            )
        if labels is None or not features.shape[-2]:
            return features.shape[-2], []
        classes, class_index = index_labels(labels, len(features), torch.device("cpu"))
        return len(features), [classes[i] for i in class_index.tolist()]

    row_counts, label_shards = zip(*ranks.gather(get_row_count_and_labels), strict=True)
    padded = nn.functional.pad(features.detach(), (0, 0, 0, max(row_counts) - features.shape[-2]))
    shards = [torch.empty_like(padded, memory_format=torch.contiguous_format) for _ in row_counts]
    dist.all_gather(shards, padded.contiguous(), ranks.group)
    shards = [shard[..., :count, :] for shard, count in zip(shards, row_counts, strict=True)]
    scaled_features = ranks.size * features.to(get_loss_dtype(features))
    shards[ranks.rank] = with_gradient_of(features, scaled_features)
    all_labels = None if labels is None else [label for shard in label_shards for label in shard]
    return torch.cat(shards, -2), all_labels
