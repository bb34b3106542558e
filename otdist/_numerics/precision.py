"""Floating-point constants, and independence from the caller's autocast and TF32 settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

EPS = torch.finfo(torch.float64).eps
TINY = torch.finfo(torch.float64).tiny
PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def has_ieee_float32_matmul(device: torch.device) -> bool:
    """Return True if the caller's settings keep float32 products out of TF32 and bfloat16."""
    library = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision in ("ieee", "none")


def disable_autocast(device: torch.device) -> torch.autocast:
    """Return a thread-local context in which operations run in the dtype of their inputs."""
    return torch.autocast(device.type, enabled=False)


@contextmanager
def use_precision(precision: str, device: torch.device) -> Iterator[None]:
    """Run a network in the named precision, whatever autocast and TF32 are set to.

    CuDNN convolves float32 in TF32 by default and has no per-call switch, so here alone a flag is
    set for the duration, and only if it would lower the precision.
    """
    backends: Any = torch.backends
    flags = [backends.mkldnn.matmul, backends.mkldnn.conv]
    if device.type == "cuda":
        flags = [backends.cuda.matmul, backends.cudnn.conv]
    lowered = [(f, f.fp32_precision) for f in flags if f.fp32_precision not in ("ieee", "none")]
    reduced = precision != "float32"
    try:
        for flag, _ in lowered:
            flag.fp32_precision = "ieee"
        with torch.autocast(device.type, PRECISIONS[precision] if reduced else None, reduced):
            yield
    finally:
        for flag, before in lowered:
            flag.fp32_precision = before


def safe_sqrt(values: Tensor) -> Tensor:
    """Return the square root, with value and gradient 0 at and below 0."""
    positive = values > 0
    return values.where(positive, 1).sqrt() * positive


def with_gradient_of(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return exactly ``value``, differentiated as if it were ``surrogate``."""
    return value.detach() + (surrogate - surrogate.detach())
