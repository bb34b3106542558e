import io
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import otdist

X = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.mark.parametrize("labels", [None, [-1, 2**62, 7, 7], ["é", '"', "a,b", "1"]])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.uint8])
def test_embeddings_round_trip(tmp_path, labels, dtype):
    saved = otdist.Embeddings(torch.tensor(X).to(dtype).T.contiguous().T, labels, [1, 0, 2, 3])
    saved.save(tmp_path / "set")
    loaded = otdist.load(tmp_path / "set")
    loaded.save(tmp_path / "set")
    for data in (loaded, otdist.load(tmp_path / "set")):
        assert data.features.dtype == dtype
        assert data.features.tolist() == X.tolist()
        assert data.weights.tolist() == [1, 0, 2, 3]
        assert labels == (None if data.labels is None else data.labels.tolist())


def test_statistics_round_trip(tmp_path):
    saved = otdist.Gaussian.fit(X, device="cpu")
    saved.save(tmp_path / "native")
    np.savez(tmp_path / "external.npz", mu=saved.mean, sigma=saved.covariance)
    for name in ("native", "external.npz"):
        loaded = otdist.load(tmp_path / name)
        assert loaded.mean.equal(saved.mean)
        assert loaded.covariance.equal(saved.covariance)


def test_version_1_loads_and_newer_version_is_rejected(tmp_path):
    header = {"format": "otdist", "version": "1", "kind": "embeddings", "classes": '["a", "b"]'}
    tensors = {"features": torch.tensor(X), "class_index": torch.tensor([1, 0, 0, 1])}
    save_file(tensors, tmp_path / "old", header)
    assert otdist.load(tmp_path / "old").labels.tolist() == ["b", "a", "a", "b"]
    save_file(tensors, tmp_path / "new", header | {"version": "99"})
    with pytest.raises(ValueError, match=r"format version 99 .* upgrade otdist"):
        otdist.load(tmp_path / "new")


def test_interrupted_save_preserves_existing_file(tmp_path, monkeypatch):
    otdist.Embeddings(X).save(tmp_path / "set")

    def interrupt(tensor):
        raise KeyboardInterrupt

    monkeypatch.setattr("otdist._io.safetensors.get_raw_bytes", interrupt)
    with pytest.raises(KeyboardInterrupt):
        otdist.Embeddings(X + 1).save(tmp_path / "set")
    assert otdist.load(tmp_path / "set").features.tolist() == X.tolist()
    assert [path.name for path in tmp_path.iterdir()] == ["set"]


@pytest.mark.parametrize("keys", [("x", "y"), ("X", "Y"), ("features", "Labels")])
def test_npz_key_aliases_are_accepted(tmp_path, keys):
    np.savez_compressed(tmp_path / "set.npz", **dict(zip(keys, (X, list("abab")), strict=True)))
    loaded = otdist.load(tmp_path / "set.npz")
    assert loaded.features.tolist() == X.tolist()
    assert loaded.classes == ("a", "b")


def test_format_is_detected_from_content(tmp_path):
    with (tmp_path / "really-npy.NPZ").open("wb") as file:
        np.save(file, X)
    assert otdist.load(tmp_path / "really-npy.NPZ").features.tolist() == X.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"train": X, "test": X}, "contains train, test; expected x"),
        ({"features": X, "images": X}, "features and images could each be x"),
        ({"x": np.array([{}, {}])}, "pickled objects"),
        ({"x": X, "y": [1]}, "labels has 1 entries"),
    ],
)
def test_unreadable_npz_names_file_and_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(ValueError, match=f"set.npz: .*{message}"):
        otdist.load(tmp_path / "set.npz")


@pytest.mark.parametrize("name", ["set.npy", "set.npz", "set.safetensors"])
def test_every_truncation_is_rejected(tmp_path, name):
    np.save(tmp_path / "set.npy", X)
    np.savez_compressed(tmp_path / "set.npz", x=X)
    otdist.Embeddings(X).save(tmp_path / "set.safetensors")
    content = (tmp_path / name).read_bytes()
    for length in range(0, len(content), 7):
        (tmp_path / f"{length}{name}").write_bytes(content[:length])
        with pytest.raises(ValueError, match=name):
            otdist.load(tmp_path / f"{length}{name}")


def test_header_declaring_terabytes_is_rejected(tmp_path):
    header = io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**5)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"huge\.npz"):
        otdist.load(tmp_path / "huge.npz")


def test_pickled_npy_is_rejected(tmp_path):
    np.save(tmp_path / "set.npy", np.array([{}, {}]))
    with pytest.raises(ValueError, match=r"set\.npy: .*pickled objects"):
        otdist.load(tmp_path / "set.npy")


@pytest.mark.parametrize("read", [otdist.load, otdist.embed])
def test_insufficient_memory_error_keeps_its_type_and_names_file(tmp_path, monkeypatch, read):
    np.savez_compressed(tmp_path / "large.npz", x=np.zeros((9000, 8192), np.uint8))
    monkeypatch.setattr("otdist._runtime.memory.get_free_bytes", lambda device: 1 << 20)
    with pytest.raises(otdist.InsufficientMemoryError, match=r"large\.npz: decompression"):
        read(tmp_path / "large.npz")
