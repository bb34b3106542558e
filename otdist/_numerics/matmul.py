"""The fastest route to a matrix product on each kind of processor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# OneDNN repays its overhead from this many multiplications and this inner dimension. A product with
# fewer rows than the last number is limited by memory, and takes as long as one with that many.
_MIN_ONEDNN_MULTIPLICATIONS, _MIN_ONEDNN_DIM, _MIN_EFFECTIVE_ROWS = 1 << 25, 32, 16


def compute_inner_products(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ right.mT``, with no gradient."""
    if _prefers_onednn(left.shape[-2], right):
        return get_onednn_operator("_linear_pointwise")(left, right, None, "none", [], "")
    return left @ right.mT


def create_vector_product(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the function that multiplies ``(..., n, m)`` matrices by ``(..., m)`` vectors."""
    if matrix.ndim == 2 and not _prefers_onednn(1, matrix):
        return matrix.mv
    return lambda vector: compute_inner_products(vector.unsqueeze(-2), matrix).squeeze(-2)


def get_onednn_operator(name: str) -> Any:
    """Return one of torch's private oneDNN operators. No other function refers to them."""
    return getattr(torch.ops.mkldnn, name)


def supports_onednn(x: Tensor) -> bool:
    """``torch.mm`` calls MKL, which has half the float32 speed of oneDNN on AMD processors."""
    is_float32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_float32 and _is_onednn_enabled()


def has_cpu_bfloat16() -> bool:
    """Return True if this processor has bfloat16 instructions that accumulate in float32."""
    return _is_onednn_enabled() and _has_bfloat16_instructions()


def _prefers_onednn(row_count: int, right: Tensor) -> bool:
    is_large = right.numel() * max(row_count, _MIN_EFFECTIVE_ROWS) > _MIN_ONEDNN_MULTIPLICATIONS
    is_matrix = right.ndim == 2 and right.shape[1] >= _MIN_ONEDNN_DIM
    return is_large and is_matrix and supports_onednn(right)


def _is_onednn_enabled() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


@functools.cache
def _has_bfloat16_instructions() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
