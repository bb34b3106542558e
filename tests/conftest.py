import os
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.datasets import read_images

# Triton reads this as it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

ROOT = Path(__file__).parents[1]


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def examples():
    return ROOT / "examples" / "data"


@pytest.fixture(scope="session")
def fashion(examples):
    """500 real images per dataset: dead pixels, steep spectra and fewer rows than columns."""
    return tuple(read_images(examples / f"fashion_{split}.npz") for split in ("train", "test"))


@pytest.fixture(scope="session")
def shared():
    """The directory with known-values.json and data/, which cannot be redistributed."""
    directory = Path(os.environ.get("OTDIST_REFERENCE_DATA", ROOT.parent / "shared"))
    if not (directory / "known-values.json").exists():
        pytest.skip("set OTDIST_REFERENCE_DATA to run the tests on published datasets")
    return directory


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("OTDIST_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def photos(examples):
    """Real uint8 images, in color by stacking three of them."""
    with np.load(examples / "fashion_test.npz") as archive:
        return np.ascontiguousarray(archive["x"][:120].reshape(40, 3, 28, 28).transpose(0, 2, 3, 1))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["stored", "streamed"])
def storage(request, monkeypatch):
    """Runs a test again with budgets so small that every matrix is split into tiles and chunks."""
    if request.param == "streamed":
        monkeypatch.setattr(
            "otdist._runtime.context.ExecutionContext.get_storage_bytes", lambda self: 1 << 17
        )
        for name in ("CPU_CHUNK_BYTES", "GPU_CHUNK_BYTES"):
            monkeypatch.setattr(f"otdist._runtime.context.{name}", 1 << 15)


@pytest.fixture
def searched(monkeypatch):
    """Sends small problems through the edge search that large ones take."""
    monkeypatch.setattr("otdist._transport.exact.MAX_STORED_PAIRS", 0)
    monkeypatch.setattr("otdist._transport.duplicates.MAX_MERGED_PAIRS", 0)


@pytest.fixture(params=["stored", "searched"])
def route(request):
    if request.param == "searched":
        request.getfixturevalue("searched")
