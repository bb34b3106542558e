"""Writing to a terminal or a log. Names are shown as they are, never read as markup."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from otdist._runtime import progress

# Without a terminal, progress is a plain line at most this often.
LOG_SECONDS = 5.0
# A stage's remaining time is estimated after this long.
_MIN_TIMED_SECONDS = 2
# Rich stops a task's clock when the task is complete, but another stage may follow.
_MAX_FRACTION = 0.999


def create_console(stderr: bool, width: int | None = None, quiet: bool = False) -> Console:
    options: Any = {"markup": False, "emoji": False, "highlight": False}
    return Console(stderr=stderr, width=width, quiet=quiet, **options)


def escape_unprintable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@contextmanager
def show_progress(is_enabled: bool | None) -> Iterator[None]:
    """Show progress unless a listener is installed. ``None`` shows it only on a terminal."""
    if is_enabled is None:
        is_enabled = sys.stderr is not None and sys.stderr.isatty()
    if progress.has_listener() or not is_enabled:
        yield
        return
    with TerminalListener() as listener, progress.use_listener(listener):
        yield


class TerminalListener:
    """A progress bar on a terminal, and otherwise occasional lines, on stderr."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = create_console(stderr=True, quiet=quiet)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        is_hidden = not self._console.is_terminal or self._console.quiet
        self._bar = Progress(
            *columns,
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=is_hidden,
        )
        self._task = self._bar.add_task("Reading", total=1)
        self._last_print_time = time.monotonic()
        self._starts: dict[str, tuple[float, float] | None] = {}
        self._fractions: dict[str, float] = {}

    def __enter__(self) -> "TerminalListener":
        self._bar.__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        self._bar.__exit__(*details)

    def report(self, stage: str, fraction: float | None) -> None:
        now = time.monotonic()
        self._bar.update(
            self._task,
            description=escape_unprintable(stage),
            completed=_MAX_FRACTION * (fraction or 0),
        )
        if self._starts.get(stage) and (fraction or 0) < self._fractions[stage]:
            del self._starts[stage]  # The same stage, for another distance.
        self._fractions[stage] = fraction or 0
        if fraction is not None and (start := self._starts.setdefault(stage, (now, fraction))):
            elapsed, completed = now - start[0], fraction - start[1]
            if elapsed > _MIN_TIMED_SECONDS and completed > 0:
                self._starts[stage] = None
                if (
                    remaining_seconds := elapsed * (1 - fraction) / completed
                ) > progress.MIN_ANNOUNCED_SECONDS:
                    self.announce(stage, remaining_seconds)
        if not self._console.is_terminal and now - self._last_print_time > LOG_SECONDS:
            self._print_line(stage + ("" if fraction is None else f": {fraction:.0%}"))

    def announce(self, operation: str, seconds: float | None) -> None:
        self._print_line(
            operation if seconds is None else f"{operation}: about {_format_duration(seconds)}"
        )

    def warn(self, message: Warning | str, *_: Any, **__: Any) -> None:
        self._print_line(f"otdist: warning: {message}")

    def _print_line(self, line: str) -> None:
        self._console.out(escape_unprintable(line))
        self._last_print_time = time.monotonic()


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{round(seconds, -1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
