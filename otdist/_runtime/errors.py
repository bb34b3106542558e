"""The package's exceptions and warnings. Any other invalid input raises a plain ``ValueError``."""

import lzma
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# NumPy parses the header of a .npy file as Python source, which can raise the last two.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    tokenize.TokenError,
    SyntaxError,
)


class MissingFileError(ValueError):
    """An input file or directory does not exist."""


class InsufficientMemoryError(ValueError):
    """An operation was rejected before it started, because it needs more memory than is free."""


class RankError(RuntimeError):
    """Another rank of the process group failed or disconnected."""


class ConvergenceWarning(RuntimeWarning):
    """A solver stopped before its duality gap was within ``rtol``."""


class BackendWarning(RuntimeWarning):
    """A backend could not be compiled or launched, and the torch backend ran instead."""


@contextmanager
def translate_read_errors(path: Path | str) -> Iterator[None]:
    """Raise every read error as a ``ValueError``, or a subclass of it, that names ``path``."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise MissingFileError(f"{path}: No such file or directory") from error
    except MissingFileError as error:
        raise MissingFileError(f"{path}: {error}") from error
    except (InsufficientMemoryError, MemoryError) as error:
        raise InsufficientMemoryError(f"{path}: {error}") from error
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: the file is not UTF-8; save it as UTF-8 ({error})") from error
    except _CORRUPTION_ERRORS as error:
        raise ValueError(f"{path}: the file is corrupt or truncated ({error})") from error
    except (ValueError, NotImplementedError) as error:
        raise ValueError(f"{path}: {error}") from error
