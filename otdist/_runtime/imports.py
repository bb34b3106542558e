"""Optional dependencies, imported when they are needed."""

import contextlib
import functools
import importlib
import importlib.util
import io
from typing import Any


@functools.cache
def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def check_installed(module: str, extra: str, purpose: str) -> None:
    if not is_installed(module):
        raise ImportError(f"{purpose} needs {module}; run: pip install 'otdist[{extra}]'")


@functools.cache
def import_quietly(module: str) -> Any:
    """Import without output: POT and GeomLoss load KeOps, which prints warnings on stdout."""
    with contextlib.redirect_stdout(io.StringIO()):
        return importlib.import_module(module)


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Return the module, or raise an error with the command that installs it."""
    check_installed(module, extra, purpose)
    return importlib.import_module(module)
