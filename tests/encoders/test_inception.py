import hashlib
import socket

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional
from torchvision.models import inception_v3

import otdist
from benchmarks import reference
from benchmarks.peers import pytorch_fid_network
from benchmarks.problems import random_inception_weights
from otdist._embedding.encoders import inception
from otdist._embedding.encoders.weights import download_weights
from tests.assertions import assert_near


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "seeded.pth"
    torch.save(random_inception_weights(), path)
    return path


def to_unit_tensor(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def test_inception_matches_torchvision(hub, photos, device):
    model = inception_v3(aux_logits=False, init_weights=False).eval()
    model.load_state_dict(load_file(hub(inception.REPOSITORY) / "model.safetensors"))
    model.fc = torch.nn.Identity()
    with torch.no_grad():
        expected = model(
            functional.interpolate(to_unit_tensor(photos[:5]), 299, mode="bilinear") * 2 - 1
        )
    actual = otdist.embed(photos[:5], device=device)
    assert actual.provenance["encoder"] == "inception"
    assert_near(actual.features, expected, 1e-5)
    with torch.autocast(device):
        unbatched = otdist.embed(to_unit_tensor(photos[:5]), batch_size=1, device=device)
    assert_near(unbatched.features, expected, 1e-5)
    reduced = otdist.embed(photos[:5], precision="bfloat16", device=device)
    assert_near(reduced.features, expected, 0.1)
    with pytest.raises(ValueError, match=r"precision float32.*precision bfloat16"):
        otdist.frechet_distance(actual, reduced)


def test_fid_matches_pytorch_fid(weights, photos, tmp_path, device):
    pytest.importorskip("pytorch_fid")
    with torch.no_grad():
        expected = pytorch_fid_network(weights)(to_unit_tensor(photos[:10]))[0].flatten(1)
    options = {"weights": weights, "device": device}
    actual = otdist.embed(photos[:5], "inception-fid", **options)
    assert_near(actual.features, expected[:5], 1e-5)
    assert_near(
        actual.features - actual.features.mean(0), expected[:5] - expected[:5].mean(0), 1e-3
    )
    exact = reference.frechet(expected[:5].numpy(), expected[5:].numpy())
    assert float(otdist.fid(photos[:5], photos[5:10], **options)) == pytest.approx(exact, rel=1e-4)

    otdist.Gaussian.fit(actual).save(tmp_path / "native.npz")
    with np.load(tmp_path / "native.npz") as saved:
        np.savez(tmp_path / "external.npz", mu=saved["mu"], sigma=saved["sigma"])
    for name in ("native.npz", "external.npz"):
        value = otdist.fid(tmp_path / name, photos[5:10], **options)
        assert float(value) == pytest.approx(exact, rel=1e-4)
    with pytest.raises(ValueError, match=r"pytorch-fid.*clean"):
        otdist.fid(tmp_path / "native.npz", photos[5:10], resize="clean", **options)


@pytest.mark.parametrize("size", [(28, 28), (500, 340)])
def test_clean_resize_matches_pil_bicubic_in_float(weights, photos, size):
    pytest.importorskip("pytorch_fid")
    image = np.array(Image.fromarray(photos[0]).resize(size, Image.Resampling.NEAREST))
    planes = [Image.fromarray(image[..., c].astype("f4")) for c in range(3)]
    resized = np.stack([plane.resize((299, 299), Image.Resampling.BICUBIC) for plane in planes])
    network = pytorch_fid_network(weights, resize_input=False, normalize_input=False)
    with torch.no_grad():
        expected = network(torch.from_numpy((resized.clip(0, 255)[None] - 128) / 128))[0].flatten(1)
    actual = otdist.embed(image[None], "inception-fid", resize="clean", weights=weights)
    assert_near(actual.features, expected, 2e-5)


def test_fid_rejects_other_encoders_and_weights(weights, photos, tmp_path):
    other = otdist.embed(photos, "pixels")
    with pytest.raises(ValueError, match=r"pixels.*inception-fid"):
        otdist.fid(other, other)
    (tmp_path / "half.pth").write_bytes(weights.read_bytes()[:1_000_000])
    torch.save({"fc.bias": torch.zeros(1000)}, tmp_path / "other.pth")
    torch.save({"fc.bias": Image.Exif()}, tmp_path / "object.pth")
    for name, message in (
        ("half", "truncated"),
        ("other", "1,008"),
        ("object", "more than tensors"),
    ):
        with pytest.raises(ValueError, match=message):
            otdist.fid(photos, photos, weights=tmp_path / f"{name}.pth")


def test_download_verifies_hash_and_leaves_no_partial_file(tmp_path, photos, monkeypatch):
    remote_path, checksum = tmp_path / "w.pth", hashlib.sha256(b"complete").hexdigest()[:8]
    remote_path.write_bytes(b"complete")
    cached = download_weights(remote_path.as_uri(), checksum, "")
    cached.write_bytes(b"comp")
    assert download_weights(remote_path.as_uri(), checksum, "").read_bytes() == b"complete"
    cached.unlink()
    remote_path.write_bytes(b"comp")
    with pytest.raises(ValueError, match=r"could not download.*hash"):
        download_weights(remote_path.as_uri(), checksum, "")
    assert not list(cached.parent.iterdir())
    monkeypatch.setattr(inception, "FID_URL", (tmp_path / "absent.pth").as_uri())
    monkeypatch.delenv("OTDIST_FID_WEIGHTS", raising=False)
    with pytest.raises(ValueError, match=r"could not download.*OTDIST_FID_WEIGHTS"):
        otdist.fid(photos, photos)


def test_download_from_silent_server_times_out(monkeypatch):
    monkeypatch.setattr("otdist._embedding.encoders.weights._TIMEOUT_SECONDS", 0.05)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/w.pth"
        with pytest.raises(ValueError, match=r"could not download.*timed out"):
            download_weights(url, "0", "")
    assert socket.getdefaulttimeout() is None
