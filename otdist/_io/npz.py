"""The ``.npy`` and ``.npz`` formats. Nothing is unpickled."""

import functools
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from otdist._io.npz_keys import KeyMatcher
from otdist._io.safetensors import FORMAT_VERSION, check_version
from otdist._runtime.files import write_atomically
from otdist._runtime.memory import check_free_memory

_METADATA_KEY = "otdist"
_MAGIC_NUMBERS = {b"\x93NUM": "npy", b"PK\x03\x04": "npz", b"PK\x05\x06": "npz"}
_SPARSE_KEYS = {"data", "format", "shape"}


def detect_numpy_format(path: Path) -> str | None:
    """Return ``"npy"``, ``"npz"`` or ``None``, from the file's magic number."""
    with path.open("rb") as file:
        return _MAGIC_NUMBERS.get(file.read(4))


def write_archive(path: Path, arrays: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
    """Write tensors and sequences of strings to an ``.npz`` file, with ``metadata`` as JSON."""
    entries: dict[str, Any] = {_METADATA_KEY: json.dumps({"version": FORMAT_VERSION, **metadata})}
    for name, array in arrays.items():
        if isinstance(array, Tensor):
            tensor = array.float() if array.dtype == torch.bfloat16 else array
            entries[name] = tensor.numpy(force=True)
        elif array is not None:
            entries[name] = np.array(list(array), dtype=str)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **entries)


class NumpyContent(NamedTuple):
    """What was read from a file.

    Attributes:
        arrays: ``x`` with any of ``y`` and ``weights``, or ``mu`` and ``sigma``.
        metadata: Empty unless otdist wrote the file.
        keys: The key of each of ``arrays`` in the file. Empty if the file has no choice of keys.
        unread_count: The number of other arrays.
    """

    arrays: dict[str, Any]
    metadata: dict[str, Any] = {}
    keys: dict[str, str] = {}
    unread_count: int = 0


def read_arrays(path: Path, column: Any = None, label_column: Any = None) -> NumpyContent:
    """Read a file. The other arguments choose arrays, unless otdist wrote the file."""
    if detect_numpy_format(path) == "npy":
        with path.open("rb") as file:
            _check_not_pickled(_read_header(file)[1])
        return NumpyContent({"x": np.load(path, mmap_mode="c", allow_pickle=False)})
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if members.keys() > _SPARSE_KEYS:
            from scipy.sparse import load_npz

            check_free_memory(sum(member.file_size for member in members.values()), "decompression")
            return NumpyContent({"x": load_npz(path)})
        headers = {}
        for key in (key for key, member in members.items() if member.filename.endswith(".npy")):
            with archive.open(members[key]) as member_file:
                headers[key] = _read_header(member_file)

        @functools.cache
        def read(key: str) -> np.ndarray:
            _check_not_pickled(headers[key][1])
            check_free_memory(members[key].file_size, "decompression")
            with archive.open(members[key]) as file:
                return npy.read_array(file, allow_pickle=False)

        metadata = {}
        if _METADATA_KEY in headers:
            metadata, column, label_column = json.loads(str(read(_METADATA_KEY))), None, None
            check_version(metadata.get("version") if isinstance(metadata, dict) else None)
        data_headers = {key: header for key, header in headers.items() if key != _METADATA_KEY}
        keys = KeyMatcher(data_headers, read).match(column, label_column)
        arrays = {name: read(key) for name, key in keys.items()}
        return NumpyContent(arrays, metadata, keys, len(data_headers) - len(keys))


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    is_version_1 = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(
        file
    )
    return shape, dtype


def _check_not_pickled(dtype: np.dtype[Any]) -> None:
    if dtype.hasobject:
        raise ValueError(
            "the file contains pickled objects, which are never loaded; save numeric or string "
            "arrays instead"
        )
