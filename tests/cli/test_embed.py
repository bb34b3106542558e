import json

import numpy as np
import pytest
import torch
from PIL import Image

import otdist
from benchmarks import reference
from benchmarks.problems import random_inception_weights


@pytest.fixture
def directories(tmp_path, photos, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for i in range(12):
        directory = tmp_path / ("train", "test")[i // 6] / "ab"[i % 2]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photos[i, :8, :8] + np.uint8(i)).save(directory / f"{i}.png")
    (tmp_path / "train" / ".DS_Store").touch()
    x = [(photos[i, :8, :8] + np.uint8(i)).ravel() / 255 for i in range(12)]
    return reference.Data(x[:6], [0, 1] * 3), reference.Data(x[6:], [0, 1] * 3)


def test_saved_files_match_their_source_directory(run_cli, directories):
    status, stdout, _ = run_cli("compare", "train", "test", "--encoder", "pixels")
    assert status == 0
    assert "train: 6 rows, 192 columns, 2 classes, encoder pixels, 1 skipped" in stdout
    assert run_cli("embed", "train", "--encoder", "pixels", "-o", "a.safetensors").status == 0
    assert (
        run_cli("embed", "train", "--encoder", "pixels", "-o", "a.npz", "--statistics").status == 0
    )
    for saved in ("a.npz", "a.safetensors"):
        report = json.loads(
            run_cli("compare", saved, "test", "--encoder", "pixels", "--json").stdout
        )
        assert report["frechet"]["value"] == pytest.approx(
            reference.frechet(*directories), rel=1e-5
        )
    assert report["otdd"]["value"] == pytest.approx(reference.otdd(*directories), rel=1e-5)


def test_fid_notes_statistics_without_provenance(run_cli, directories):
    torch.save(random_inception_weights(), "w.pth")
    np.savez("stats.npz", mu=np.zeros(2048), sigma=np.zeros((2048, 2048)))
    status, stdout, _ = run_cli("fid", "stats.npz", "test", "--weights", "w.pth", "--json")
    report, rows = (
        json.loads(stdout),
        otdist.embed("test", "inception-fid", weights="w.pth").features,
    )
    assert (status, report["b"]["encoder"]) == (0, "inception-fid")
    assert report["fid"]["value"] == pytest.approx(
        float(rows.mean(0).square().sum() + rows.var(0).sum())
    )
    assert "stats.npz has no record" in report["notes"][0]
    assert " 0 entries" not in run_cli("cache").stdout
    assert " 0 entries" in run_cli("cache", "--clear").stdout


@pytest.mark.parametrize("output", ["a.npz", "missing/a.npz", "train", "a.npy"])
def test_bad_output_path_is_rejected_and_the_input_is_kept(run_cli, directories, output):
    np.savez("a.npz", x=np.eye(3))
    status, _, stderr = run_cli("embed", "a.npz", "-o", output, "--statistics")
    assert status == 1 and output in stderr
    assert len(otdist.load("a.npz")) == 3
