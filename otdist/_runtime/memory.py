"""Free memory, checks against it, and fast allocation."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from otdist._runtime.errors import InsufficientMemoryError

# Smaller allocations are not checked or placed in huge pages: they cannot repay the system calls.
_MIN_CHECKED_BYTES, _MIN_HUGE_PAGE_BYTES = 1 << 26, 1 << 22
_ALIGNMENT = 64  # a cache line


def split_range(count: int, step: int) -> Iterator[slice]:
    """Split ``range(count)`` into near-equal slices of at most ``max(step, 1)`` items."""
    parts = -(-count // max(step, 1))
    for part in range(parts):
        yield slice(part * count // parts, (part + 1) * count // parts)


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialized tensor."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _MIN_HUGE_PAGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy asks Linux for huge pages and torch does not, which makes the first write 9x faster.
    block = torch.from_numpy(np.empty(size + _ALIGNMENT, np.uint8))
    start = -block.data_ptr() % _ALIGNMENT
    return block[start : start + size].view(dtype).view(shape)


def get_free_bytes(device: torch.device) -> int:
    """Return the free memory, within the limits of a container and of ``ulimit -v``."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free, process = psutil.virtual_memory().available, psutil.Process()
    used = process.memory_info()
    with contextlib.suppress(OSError, ValueError):
        free = min(
            free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - used.rss + used.shared
        )
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free = min(free, limit - used.vms)
    return free


def check_free_memory(
    size: int, operation: str, device: torch.device | None = None, advice: str = ""
) -> None:
    """Reject an operation that needs ``size`` bytes if fewer are free."""
    if size > _MIN_CHECKED_BYTES and size > (free := get_free_bytes(device or torch.device("cpu"))):
        message = f"{operation} needs {size / 2**30:.1f} GiB of memory, but {free / 2**30:.1f} GiB"
        raise InsufficientMemoryError(f"{message} is free" + (advice and f"; {advice}"))
