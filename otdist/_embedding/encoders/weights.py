"""Locating model files: in a directory, on the Hugging Face hub, or at a URL with a checksum."""

import http.client
import json
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from otdist._runtime import progress
from otdist._runtime.errors import MissingFileError, translate_read_errors
from otdist._runtime.files import compute_digest, compute_file_digest, get_cache_directory

# These patterns exclude code and pickles.
_ALLOWED_PATTERNS = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.safetensors"]
# timm and sentence-transformers load these from any directory that has no model.safetensors.
_PICKLE_NAMES = ("pytorch_model.bin", "pytorch_model.pth", "model.pth")
# Hexadecimal digits of the weights' digest in the provenance. Saved files depend on this value.
_REVISION_LENGTH = 16
# Another library's error message can be pages long.
_MAX_CAUSE_LENGTH = 300
# A server that sends nothing for this long is taken to be unreachable.
_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class ModelFiles:
    directory: Path
    revision: str  # a digest of the weights
    config_digest: str  # a digest of the other files

    @classmethod
    def find(cls, name: str) -> "ModelFiles":
        """Locate a directory, or a hub repository as ``owner/name`` or ``owner/name@commit``."""
        directory = Path(name).expanduser()
        if not directory.is_dir():
            if directory.is_absolute() or name.startswith("."):
                raise MissingFileError(f"{name}: No such model directory")
            directory = _download_snapshot(name)
        paths = sorted(path for pattern in _ALLOWED_PATTERNS for path in directory.rglob(pattern))
        weight_paths = [path for path in paths if path.suffix == ".safetensors"]
        pickled = next(filter(_has_only_pickled_weights, list_module_directories(directory)), None)
        if pickled or not weight_paths:
            raise ValueError(
                f"{pickled or name} has no safetensors weights, and pickled ones are never loaded"
            )
        config_digest = compute_file_digest(path for path in paths if path not in weight_paths)
        return cls(directory, compute_revision(*weight_paths), compute_digest(config_digest))


def compute_revision(*weight_paths: Path) -> str:
    with translate_read_errors(", ".join(map(str, weight_paths))):
        return compute_file_digest(weight_paths)[:_REVISION_LENGTH]


def summarize_error(error: Exception) -> str:
    """Return another library's error message as one line of bounded length."""
    return " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]


def list_module_directories(directory: Path) -> list[Path]:
    """Return the directory of each module of a sentence-transformers model, or ``[directory]``."""
    if not (manifest := directory / "modules.json").exists():
        return [directory]
    try:
        modules = json.loads(manifest.read_bytes())
        return [directory / module["path"] for module in modules] or [directory]
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{manifest} is corrupt ({error!r})") from error


def _has_only_pickled_weights(directory: Path) -> bool:
    has_pickle = any((directory / name).exists() for name in _PICKLE_NAMES)
    return has_pickle and not any(directory.glob("model.safetensors*"))


def _download_snapshot(name: str) -> Path:
    from huggingface_hub import errors, snapshot_download
    from tqdm import tqdm

    class DisabledProgressBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    repository, _, revision = name.partition("@")
    progress.report(f"Downloading {name}")
    try:
        directory = snapshot_download(
            repository,
            revision=revision or None,
            allow_patterns=_ALLOWED_PATTERNS,
            ignore_patterns=["onnx/*", "openvino/*"],
            tqdm_class=DisabledProgressBar,
        )
    except Exception as error:  # The hub's errors derive from those of its HTTP library.
        missing_errors = (
            errors.RepositoryNotFoundError,
            errors.RevisionNotFoundError,
            errors.HFValidationError,
        )
        is_missing = isinstance(error, missing_errors) and not isinstance(
            error, errors.GatedRepoError
        )
        raise (MissingFileError if is_missing else ValueError)(
            f"{name} is not a directory, and could not be downloaded from the Hugging Face hub "
            f"({summarize_error(error)})"
        ) from error
    return Path(directory)


def download_weights(url: str, sha256_prefix: str, advice: str) -> Path:
    """Return the cached copy of a file, after downloading it if it is missing or corrupt."""
    path = get_cache_directory("weights") / url.rpartition("/")[2]
    if path.exists() and compute_file_digest([path]).startswith(sha256_prefix):
        return path
    progress.report(f"Downloading {path.name}")
    # torch.hub has no timeout argument, but its socket takes the process's default.
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    try:
        # This writes a temporary file, and renames it only if the hash matches.
        torch.hub.download_url_to_file(url, str(path), sha256_prefix, progress=False)
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        raise ValueError(
            f"could not download {url} ({error}); download it manually, then save it as {path} "
            f"or {advice}"
        ) from error
    finally:
        socket.setdefaulttimeout(previous_timeout)
    return path
