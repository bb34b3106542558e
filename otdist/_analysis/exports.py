"""Atomic output of text, CSV files and figures, in which users' names are never interpreted."""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from otdist._runtime.files import write_atomically
from otdist._runtime.imports import check_installed

_FIGURE_SUFFIXES = ".png", ".svg", ".pdf"
# A spreadsheet evaluates a cell that starts with one of these.
_FORMULA_PREFIXES = "=", "+", "-", "@"
_CONTROL_PREFIXES = "\t", "\r"


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_text(text, "utf-8", "backslashreplace", newline="")


def write_csv(path: str | os.PathLike[str], rows: Iterable[Iterable[Any]]) -> None:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_formula, row) for row in rows)
    write_text(path, buffer.getvalue())


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    is_formula = isinstance(cell, str) and (
        cell.startswith(_CONTROL_PREFIXES) or cell.lstrip().startswith(_FORMULA_PREFIXES)
    )
    return f"'{cell}" if is_formula else cell


def check_output_paths(
    inputs: Sequence[Path], *outputs: Path | None, figure: Path | None = None
) -> None:
    """Reject an unusable output path, so that a caller can fail before it computes anything."""
    for output in filter(None, (*outputs, figure)):
        if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
            raise ValueError(f"{output} is one of the inputs; choose another file")
        if output.is_dir() or not output.resolve().parent.is_dir():
            raise ValueError(f"{output} must name a file in a directory that exists")
    if figure is not None:
        _check_figure_path(figure)


def _check_figure_path(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in _FIGURE_SUFFIXES:
        raise ValueError(f"{path} must end in one of {', '.join(_FIGURE_SUFFIXES)}")
    check_installed("matplotlib", "plots", "a plot")


@contextmanager
def create_figure(path: str | os.PathLike[str], width: float, height: float) -> Iterator[Any]:
    """Yield a Matplotlib figure without math parsing, and save it when the block ends."""
    _check_figure_path(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
        figure = Figure((width, height), dpi=120, layout="constrained")
        yield figure
        with write_atomically(Path(path)) as temporary_path:
            figure.savefig(temporary_path, format=Path(path).suffix[1:].lower())
