"""Progress reports. Like log records, they go to a listener that a caller may install."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

#: A shorter operation is over before a user would wonder about it.
MIN_ANNOUNCED_SECONDS = 10.0


class Listener(Protocol):
    def report(self, stage: str, fraction: float | None) -> None: ...

    def announce(self, operation: str, seconds: float | None) -> None: ...


_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def has_listener() -> bool:
    return _listener.get() is not None


def report(stage: str, fraction: float | None = None) -> None:
    """Report the current stage and, if known, the fraction of it that is complete."""
    if (listener := _listener.get()) is not None:
        listener.report(stage, fraction)


def announce(operation: str, seconds: float | None = None) -> None:
    """Report an operation that is about to start and, if known, its estimated duration."""
    if (listener := _listener.get()) is not None:
        listener.announce(operation, seconds)


class ProgressCounter:
    """Counts the finished items of one stage."""

    def __init__(self, stage: str, total: int) -> None:
        self._stage, self._total, self._count = stage, max(total, 1), 0

    def add(self, count: int = 1) -> None:
        self._count += count
        report(self._stage, self._count / self._total)


@contextmanager
def use_listener(listener: Listener | None) -> Iterator[None]:
    """Send the reports made inside this context to ``listener``, or discard them."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
