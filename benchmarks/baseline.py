"""An earlier version of otdist, to time beside the current one in the same process."""

import contextlib
import importlib
import sys
from pathlib import Path


class Baseline:
    """The package in `directory`, as from `git archive COMMIT otdist | tar -x -C directory`."""

    def __init__(self, directory):
        if not (Path(directory) / "otdist" / "__init__.py").exists():
            raise ValueError(f"{directory} has no otdist package")
        self._directory, self._modules = str(directory), {}

    @contextlib.contextmanager
    def activate(self):
        """Yield the earlier package. It imports lazily, so use it only inside this context."""
        current = _replace_modules(self._modules)
        sys.path.insert(0, self._directory)
        try:
            yield importlib.import_module("otdist")
        finally:
            sys.path.remove(self._directory)
            self._modules = _replace_modules(current)


def _replace_modules(modules):
    names = [name for name in sys.modules if name.split(".")[0] == "otdist"]
    removed = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    return removed
