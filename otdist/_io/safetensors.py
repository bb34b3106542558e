"""The versioned safetensors format of saved embeddings and statistics."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from otdist._runtime.files import get_raw_bytes, write_atomically
from otdist._runtime.memory import split_range

FORMAT_VERSION = 1

# Elements per write, which bounds the host copy of a tensor that is on a GPU or not contiguous.
_WRITE_ELEMENTS = 1 << 22
_DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_container(
    path: Path, kind: str, tensors: Mapping[str, Sequence[Tensor]], metadata: Mapping[str, Any]
) -> None:
    """Write each sequence in ``tensors`` as one tensor, concatenated along its first axis.

    The safetensors library's writer would need each concatenation in memory.
    """
    if path.suffix.lower() == ".npy":
        raise ValueError(f"{path}: a .npy file cannot store {kind}; use .safetensors or .npz")
    strings = {"format": "otdist", "version": str(FORMAT_VERSION), "kind": kind}
    strings |= {name: json.dumps(value) for name, value in metadata.items()}
    header: dict[str, Any] = {"__metadata__": strings}
    # Descending element size keeps every tensor aligned.
    names, end = sorted(tensors, key=lambda name: -tensors[name][0].element_size()), 0
    for name in names:
        parts = tensors[name]
        start, end = end, end + sum(part.nbytes for part in parts)
        shape, dtype = [sum(map(len, parts)), *parts[0].shape[1:]], _DTYPE_CODES[parts[0].dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(len(header_bytes).to_bytes(8, "little") + header_bytes)
        for part in (part for name in names for part in tensors[name]):
            for row_slice in split_range(len(part), _WRITE_ELEMENTS // part[0].numel()):
                file.write(get_raw_bytes(part[row_slice]))


def read_container(path: Path) -> tuple[str, dict[str, Tensor], dict[str, Any]]:
    """Return the kind of saved object, its memory-mapped tensors, and its metadata."""
    try:
        with safe_open(path, "pt", device="cpu") as file:
            strings = file.metadata() or {}
            if strings.pop("format", None) != "otdist":
                raise ValueError("the file is in safetensors format, but otdist did not write it")
            check_version(strings.pop("version", None))
            kind = strings.pop("kind", "")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return kind, tensors, {name: json.loads(text) for name, text in strings.items()}
    except SafetensorError as error:
        raise ValueError(
            f"the file is not a complete .npy, .npz or otdist safetensors file ({error})"
        ) from error


def check_version(version: object) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise ValueError(
            f"the file has format version {version} but this otdist reads version "
            f"{FORMAT_VERSION}; upgrade otdist"
        )
