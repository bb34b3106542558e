"""Loading of saved embeddings and statistics."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from otdist._data.embeddings import Embeddings
from otdist._gaussian.gaussian import Gaussian
from otdist._io.npz import NumpyContent, detect_numpy_format, read_arrays
from otdist._io.safetensors import read_container
from otdist._runtime.errors import translate_read_errors


def load(path: str | os.PathLike[str]) -> Embeddings | Gaussian:
    """Read a saved object, ``.npy`` or ``.npz`` features, or a ``mu``/``sigma`` file.

    An ``.npz`` dataset contains ``x``, and optionally ``y`` and ``weights``. Nothing is unpickled.

    Raises:
        MissingFileError: If ``path`` does not exist.
    """
    path = Path(path)
    with translate_read_errors(path):
        if detect_numpy_format(path) is not None:
            return restore_from_arrays(read_arrays(path))
        try:
            return _load_container(path)
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError(f"the file is corrupt: {error!r}") from error


def restore_from_arrays(content: NumpyContent) -> Embeddings | Gaussian:
    arrays, metadata = content.arrays, content.metadata
    if "mu" in arrays:
        return _attach_metadata(Gaussian(arrays["mu"], arrays["sigma"]), metadata)
    ids = json.loads(metadata.get("ids") or "null")
    embeddings = Embeddings._from_part(arrays["x"], arrays.get("y"), arrays.get("weights"), ids)
    return _attach_metadata(embeddings, metadata)


def _load_container(path: Path) -> Embeddings | Gaussian:
    kind, tensors, metadata = read_container(path)
    if kind == "gaussian":
        return _attach_metadata(Gaussian(tensors["mean"], tensors["covariance"]), metadata)
    labels = ids = None
    if "class_index" in tensors:
        classes = metadata["classes"]
        class_names = np.array(classes, object if isinstance(classes[0], str) else np.int64)
        labels = class_names[tensors["class_index"].numpy()]
    if "ids" in tensors:
        ids = json.loads(tensors["ids"].numpy().tobytes())
    embeddings = Embeddings._from_part(tensors["features"], labels, tensors.get("weights"), ids)
    return _attach_metadata(embeddings, metadata)


def _attach_metadata(
    loaded: Embeddings | Gaussian, metadata: dict[str, Any]
) -> Embeddings | Gaussian:
    loaded.input_device = None
    loaded.provenance = dict(metadata.get("provenance", {}))
    loaded.notes = dict(metadata.get("notes", {}))
    if isinstance(loaded, Gaussian):
        loaded.count = metadata.get("count")
    return loaded
