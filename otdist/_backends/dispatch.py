"""The rules that choose a backend and a precision."""

import os
import warnings
from typing import NamedTuple

import torch

from otdist._backends.base import Backend
from otdist._backends.keops_backend import KeopsBackend
from otdist._backends.torch_backend import BfloatBackend, DifferenceBackend, TorchBackend
from otdist._backends.triton_backend import HalfTritonBackend, TritonBackend
from otdist._data.validation import check_choice
from otdist._numerics.matmul import has_cpu_bfloat16
from otdist._numerics.precision import has_ieee_float32_matmul
from otdist._runtime.context import ExecutionContext
from otdist._runtime.errors import BackendWarning
from otdist._runtime.imports import check_installed, is_installed

# Up to this many pairs, a pass in torch takes under a millisecond on a GPU, so compiling is wasted.
_MAX_SMALL_PAIRS = 2_500_000
# In fewer dimensions, the product is too small a part of a CPU pass for bfloat16 to save time.
_MIN_BFLOAT16_DIM = 128
# Up to this dimension, neighbors are too close for float16, and KeOps is faster than products.
_MAX_LOW_DIM = 16
_MIN_TRITON_CAPABILITY = 8, 0
_MAX_REASON_LENGTH = 300

# Like a missing package, a compiler that fails is a property of the process and not of a call.
_unavailable_backends: set[str] = set()


class PrecisionLevel(NamedTuple):
    backend_class: type[Backend]
    dtype: torch.dtype


def check_backend(context: ExecutionContext) -> None:
    check_choice(context.backend, "backend", ("auto", "torch", "triton", "keops"))
    if context.backend == "keops":
        check_installed("pykeops", "keops", "backend='keops'")
    if context.backend == "triton":
        if context.device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError(
                "backend='triton' needs a CUDA device, or TRITON_INTERPRET=1 for CPU tensors"
            )
        check_installed("triton", "triton", "backend='triton'")


def requires_backend(context: ExecutionContext) -> bool:
    """Return True if the user named a backend that a stored cost matrix would bypass."""
    return context.backend in ("triton", "keops")


def mark_unavailable(name: str, error: Exception) -> None:
    """Stop using a backend in this process, and warn the first time."""
    if name not in _unavailable_backends:
        _unavailable_backends.add(name)
        reason = " ".join(str(error).split())[:_MAX_REASON_LENGTH]
        message = f"the {name} backend cannot run here; using the torch backend instead ({reason})"
        warnings.warn(message, BackendWarning, stacklevel=2)


def list_precision_levels(
    pair_count: int, dim: int, context: ExecutionContext
) -> list[PrecisionLevel]:
    """Return the backends and dtypes to try in turn, from the fastest to the most accurate."""
    fast = _list_fast_backends(pair_count, dim, context)
    fast = [each for each in fast if each.name not in _unavailable_backends]
    if all(each.has_biased_error for each in fast) and has_ieee_float32_matmul(context.device):
        fast.append(TorchBackend)
    return [
        *(PrecisionLevel(each, torch.float32) for each in fast),
        *(PrecisionLevel(each, torch.float64) for each in (TorchBackend, DifferenceBackend)),
    ]


def should_use_triton(context: ExecutionContext) -> bool:
    if "triton" in _unavailable_backends or context.backend not in ("auto", "triton"):
        return False
    if context.backend == "triton":
        return True
    if context.device.type != "cuda" or not is_installed("triton") or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(context.device) >= _MIN_TRITON_CAPABILITY


def _list_fast_backends(
    pair_count: int, dim: int, context: ExecutionContext
) -> list[type[Backend]]:
    if context.backend == "keops":
        return [KeopsBackend]
    if pair_count <= _MAX_SMALL_PAIRS and context.backend != "triton":
        return []
    if should_use_triton(context):
        return [HalfTritonBackend, TritonBackend] if dim > _MAX_LOW_DIM else [TritonBackend]
    if 4 * pair_count <= context.get_storage_bytes():  # Torch computes a stored matrix only once.
        return []
    if context.device.type == "cpu":
        return [BfloatBackend] if dim >= _MIN_BFLOAT16_DIM and has_cpu_bfloat16() else []
    prefers_keops = context.backend == "auto" and dim <= _MAX_LOW_DIM and is_installed("pykeops")
    return [KeopsBackend] if prefers_keops else []
