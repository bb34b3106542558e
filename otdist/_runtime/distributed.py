"""Collective operations over a ``torch.distributed`` process group.

Every exchange carries either a result or an error, so if one rank raises, all of them do.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from otdist._runtime.errors import InsufficientMemoryError, MissingFileError, RankError

_T = TypeVar("_T")

# These keep their type on the other ranks. Any other exception becomes a RankError.
_FORWARDED_ERRORS = MissingFileError, InsufficientMemoryError, ValueError, OSError, ImportError


@dataclass(frozen=True)
class RankFailure:
    """An exception in a form that can be sent to other ranks."""

    error_class: type[Exception]
    message: str

    @classmethod
    def from_error(cls, rank: int, error: BaseException) -> "RankFailure":
        for error_class in _FORWARDED_ERRORS:
            if isinstance(error, error_class):
                return cls(error_class, f"rank {rank}: {error}")
        return cls(RankError, f"rank {rank}: {error!r}")

    def to_error(self) -> Exception:
        return self.error_class(self.message)


class Ranks:
    """This process's rank in ``group``. Without a group, there is one rank and no exchange."""

    def __init__(self, group: Any = None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"group must be a torch.distributed process group, not {group!r}")
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def get_shard(self, item_count: int) -> slice:
        """Return this rank's consecutive items, which may be none."""
        return slice(self.rank * item_count // self.size, (self.rank + 1) * item_count // self.size)

    def gather(self, compute: Callable[[], _T]) -> list[_T]:
        """Return the result of ``compute`` on each rank. It must run no collectives itself."""
        if self.size == 1:
            return [compute()]
        results: list[Any] = [None] * self.size
        try:
            local_result = compute()
        except Exception as error:
            with _translate_connection_errors():
                failure = RankFailure.from_error(self.rank, error)
                dist.all_gather_object(results, failure, self.group)
            raise
        with _translate_connection_errors():
            dist.all_gather_object(results, local_result, self.group)
        for result in results:
            if isinstance(result, RankFailure):
                raise result.to_error()
        return results

    def run_on_all(self, compute: Callable[[], _T]) -> _T:
        """Return the local result, once ``compute`` has succeeded on every rank."""
        local_results: list[_T] = []
        self.gather(lambda: local_results.append(compute()))
        return local_results[0]

    def run_on_first(self, compute: Callable[[], _T]) -> _T:
        """Run ``compute`` on rank 0 only, and return its result on every rank."""
        return self.gather(lambda: [compute()] if self.rank == 0 else [])[0][0]

    def broadcast(self, message: Any = None) -> Any:
        """Return rank 0's message."""
        messages = [message]
        with _translate_connection_errors():
            dist.broadcast_object_list(messages, group=self.group, group_src=0)
        return messages[0]


@contextmanager
def _translate_connection_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankError(f"lost the connection to another rank: {error}") from error
