"""Atomic writes, the cache directory, and content digests."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor

from otdist._runtime.memory import split_range

# Bytes of a file, or elements of a tensor, that are hashed at a time.
_BLOCK_SIZE = 1 << 22


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces ``path`` if the block succeeds."""
    path = path.resolve()
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        temporary_path.touch()
        mode = (path if path.exists() else temporary_path).stat().st_mode
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.chmod(mode)
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def get_cache_directory(name: str) -> Path:
    """Return a directory that only this user can read, under ``OTDIST_CACHE_DIR`` if it is set."""
    root = os.environ.get("OTDIST_CACHE_DIR") or platformdirs.user_cache_dir("otdist")
    directory = Path(root) / name
    directory.mkdir(0o700, parents=True, exist_ok=True)
    return directory


def compute_digest(*parts: Any) -> str:
    """Return the SHA-256 of tensors and JSON values. Saved files are named by these digests."""
    state = hashlib.sha256()
    for part in parts:
        if not isinstance(part, Tensor):
            state.update(json.dumps(part, sort_keys=True).encode() + b"\n")
            continue
        state.update(f"{part.dtype}{tuple(part.shape)}".encode())
        for rows in split_range(len(part), _BLOCK_SIZE // max(part[:1].numel(), 1)):
            state.update(get_raw_bytes(part[rows]))
    return state.hexdigest()


def compute_file_digest(paths: Iterable[Path]) -> str:
    """Return the SHA-256 of one file, or a digest of those of several."""
    digests = []
    for path in paths:
        state = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(_BLOCK_SIZE):
                state.update(block)
        digests.append(state.hexdigest())
    return digests[0] if len(digests) == 1 else compute_digest(digests)


def get_raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
