"""Every function that opens a path raises ``MissingFileError`` if the path does not exist."""

from pathlib import Path

import huggingface_hub.errors
import numpy as np
import pytest

import otdist

IMAGES = np.zeros((2, 8, 8, 3), np.uint8)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vectors.txt").write_text("word 1\n")


@pytest.mark.parametrize("read", [otdist.load, otdist.embed, otdist.embed_batches])
@pytest.mark.parametrize(
    "path", ["absent", "absent.npz", "absent.csv", "absent.txt", "vectors.txt/absent.npy"]
)
def test_missing_source(read, path):
    with pytest.raises(otdist.MissingFileError, match=f"{path}: No such file"):
        read(path)


@pytest.mark.parametrize("suffix", [".png", ".wav", ".txt"])
def test_missing_file_in_path_list(suffix):
    with pytest.raises(otdist.MissingFileError, match=f"absent{suffix}"):
        otdist.embed([Path(f"absent{suffix}")], len)


def test_missing_file_while_computing_cache_key():
    with pytest.raises(otdist.MissingFileError, match=r"absent\.txt"):
        otdist.embed([Path("vectors.txt"), Path("absent.txt")], "glove:vectors.txt")


def test_missing_weights(monkeypatch):
    with pytest.raises(otdist.MissingFileError, match=r"absent\.pth"):
        otdist.embed(IMAGES, "inception", weights="absent.pth")
    monkeypatch.setenv("OTDIST_FID_WEIGHTS", "absent.pth")
    with pytest.raises(otdist.MissingFileError, match=r"absent\.pth"):
        otdist.fid(IMAGES, IMAGES)


@pytest.mark.parametrize("scheme", ["glove", "hf", "timm"])
def test_missing_model(tmp_path, scheme):
    for path in ("./absent", tmp_path / "absent", "models/local/absent"):
        with pytest.raises(otdist.MissingFileError, match="absent"):
            otdist.embed(["word"], f"{scheme}:{path}")


@pytest.mark.parametrize("is_missing", [True, False])
def test_hub_network_failure_is_not_a_missing_file(monkeypatch, is_missing):
    errors = huggingface_hub.errors
    error_type = errors.RepositoryNotFoundError if is_missing else errors.LocalEntryNotFoundError

    def download(*arguments, **options):
        raise error_type.__new__(error_type)  # The constructor would need an HTTP response.

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(ValueError, match="could not be downloaded") as raised:
        otdist.embed(["word"], "hf:owner/model")
    assert isinstance(raised.value, otdist.MissingFileError) == is_missing
