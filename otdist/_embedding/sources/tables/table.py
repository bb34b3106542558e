"""A table as named Arrow columns, whatever its format."""

import gzip
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from otdist._runtime.errors import translate_read_errors

#: The cells of a larger file are stored in a memory-mapped temporary file.
MAX_IN_MEMORY_BYTES = 1 << 30
#: Long enough for a book in one cell. It is also the size of Arrow's read buffer.
MAX_LINE_BYTES = 16 << 20

_GZIP_MAGIC_NUMBER = b"\x1f\x8b"
# A DuckDB or Arrow error can quote a line of the file, which may be megabytes long.
_MAX_ERROR_LINE_LENGTH = 200


@dataclass
class Table:
    """The columns of a file, of a set of shards or of a data frame.

    Attributes:
        name: Its name in error messages.
        names: The column names. A column without a header has an empty name.
        columns: Arrow chunked arrays, objects with their ``type``, length and slicing, or lists
            of Python objects.
        paths: The files that determine the content, which are none for an object in memory.
        directory: The directory to which the paths in cells are relative.
        delimiter: That of a delimited text file, otherwise ``None``.
        class_names: The names of the class indices in a column, by the column's name.
    """

    name: str
    names: list[str]
    columns: list[Any]
    paths: Sequence[Path] = ()
    directory: Path = Path()
    delimiter: str | None = None
    has_header: bool = True
    class_names: dict[str, list[str]] | None = None

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def resolve_path(self, cell: str) -> Path:
        """Return the file that a cell names, relative to ``directory`` or else as it is."""
        path = Path(cell.strip().replace("\\", "/"))
        is_local = os.path.exists(self.directory / path) or not os.path.exists(path)  # noqa: PTH110
        return self.directory / path if is_local else path


def store_batches(batches: Iterable[Any], schema: pa.Schema, file_size: int) -> pa.Table:
    """Return record batches as one table, which is on disk if they come from a large file."""
    if file_size <= MAX_IN_MEMORY_BYTES:
        return pa.Table.from_batches(batches, schema)
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        file.flush()
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(content)).read_all()


@contextmanager
def decompress_file(path: Path) -> Iterator[Path]:
    """Yield ``path``, or a temporary decompressed copy if it is a gzip file."""
    with path.open("rb") as file:
        is_compressed = file.read(2) == _GZIP_MAGIC_NUMBER
    if not is_compressed:
        yield path
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        copy = Path(directory, "table")
        with gzip.open(path) as compressed, copy.open("wb") as file:
            shutil.copyfileobj(compressed, file)
        yield copy


@contextmanager
def connect_duckdb() -> Iterator[Any]:
    """Yield a private connection that loads no extension, and raise its errors as ValueError."""
    import duckdb

    disabled = ["autoinstall_known_extensions", "autoload_known_extensions"]
    config: Any = dict.fromkeys([*disabled, "enable_external_file_cache"], False)
    try:
        with duckdb.connect(config=config | {"threads": pa.cpu_count()}) as connection:
            yield connection
    except duckdb.Error as error:
        raise ValueError(_summarize_error(error)) from error


@contextmanager
def translate_table_errors(name: Path | str) -> Iterator[None]:
    """Extend ``translate_read_errors`` to Arrow's errors."""
    with translate_read_errors(name):
        try:
            yield
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowCapacityError) as error:
            raise ValueError(_summarize_error(error)) from error


def _summarize_error(error: Exception) -> str:
    # The first paragraph states the cause. The others quote the SQL and its options.
    lines = str(error).split("\n\n")[0].splitlines()
    return " ".join(line[:_MAX_ERROR_LINE_LENGTH] for line in lines)
