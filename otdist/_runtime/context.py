"""The execution context: the device, backend, process group and memory budget of one call."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from otdist._runtime.distributed import Ranks
from otdist._runtime.memory import get_free_bytes, split_range

_T = TypeVar("_T")

# On a CPU, a larger matrix is not worth its page faults and the risk of swapping.
CPU_STORAGE_BYTES = 1 << 30
# A cost matrix, a kernel and the caller's own tensors must fit on a GPU together.
_GPU_STORAGE_FRACTION = 0.25
_MIN_GPU_STORAGE_BYTES = 1 << 20
# A temporary should stay in a CPU's last-level cache, and should occupy every core of a GPU.
CPU_CHUNK_BYTES = 8 << 20
GPU_CHUNK_BYTES = 256 << 20
# The budgets are divided by these in turn while the device runs out of memory.
_RETRY_DIVISORS = 1, 8, 64, 512


@dataclass(frozen=True)
class ExecutionContext:
    """Created once by each public function, and passed to all that it calls.

    Attributes:
        backend: The ``backend`` option. ``_backends.dispatch`` resolves ``"auto"``.
        ranks: The processes that share the work.
        memory_divisor: Reduces both memory budgets.
    """

    device: torch.device
    backend: str = "auto"
    ranks: Ranks = field(default_factory=Ranks)
    memory_divisor: int = 1

    @property
    def chunk_bytes(self) -> int:
        """The budget for one temporary tensor."""
        budget = GPU_CHUNK_BYTES if self.device.type == "cuda" else CPU_CHUNK_BYTES
        return budget // self.memory_divisor

    def get_storage_bytes(self) -> int:
        """Return the budget for a matrix that is stored instead of recomputed."""
        if self.device.type != "cuda":
            return CPU_STORAGE_BYTES // self.memory_divisor
        budget = int(_GPU_STORAGE_FRACTION * get_free_bytes(self.device))
        return max(budget // self.memory_divisor, _MIN_GPU_STORAGE_BYTES)

    def split_chunks(self, item_count: int, item_bytes: int) -> Iterator[slice]:
        """Split ``range(item_count)`` into slices whose items fit in ``chunk_bytes``."""
        return split_range(item_count, self.chunk_bytes // max(item_bytes, 1))

    def without_ranks(self) -> "ExecutionContext":
        """Return the context for work that this process does alone."""
        return replace(self, ranks=Ranks())

    def retry_on_out_of_memory(self, compute: Callable[["ExecutionContext"], _T]) -> _T:
        """Return ``compute(context)``, with smaller budgets after each out-of-memory error."""
        if self.ranks.size > 1:  # One rank cannot restart without the others.
            return compute(self)
        for divisor in _RETRY_DIVISORS:
            try:
                return compute(replace(self, memory_divisor=max(divisor, self.memory_divisor)))
            except torch.OutOfMemoryError as error:
                message = str(error)  # The traceback would keep the tensors alive.
        raise torch.OutOfMemoryError(f"the data do not fit even with the smallest tiles: {message}")


def choose_device(
    device: torch.device | str | None, *input_devices: torch.device | None
) -> torch.device:
    """Return ``device`` if it is given, else the inputs' device, else CUDA if it is available."""
    if device is None:
        devices = {each for each in input_devices if each is not None}
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"a and b are on different devices ({names}); pass device=")
        device = devices.pop() if devices else "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device {device} is not supported; pass device='cpu' or 'cuda'")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device={str(device)!r}, but torch finds {count} CUDA devices")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
