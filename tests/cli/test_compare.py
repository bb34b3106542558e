import json
import subprocess
import sys

import numpy as np
import pytest

import otdist
from benchmarks import reference
from benchmarks.problems import blobs


def test_compare_images_in_a_subprocess(examples, fashion):
    files = [examples / f"fashion_{split}.npz" for split in ("train", "test")]
    command = [sys.executable, "-m", "otdist", "compare", *files, "--encoder", "pixels", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert report["frechet"]["value"] == pytest.approx(reference.frechet(*fashion), rel=1e-8)
    assert report["otdd"]["lower"] <= reference.otdd(*fashion) <= report["otdd"]["upper"]
    assert (report["a"]["rows"], report["b"]["classes"]) == (500, 10)


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "otdist", "compare", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--metric" in process.stdout
    assert "torch" not in process.stderr


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b = blobs(0, 40, 4), blobs(1, 30, 4)
    otdist.Embeddings(*a).save("[red]a.safetensors")
    np.savez("b.npz", x=b.x, y=b.y)
    np.save("b.npy", b.x)
    np.save("narrow.npy", b.x[:, :2])
    np.save("nan.npy", b.x * np.nan)
    np.savez("stats.npz", mu=b.x.mean(0), sigma=np.cov(b.x.T))
    return a, b


@pytest.mark.parametrize("other", ["b.npz", "b.npy", "stats.npz"])
def test_table_has_otdd_only_with_labels(run_cli, files, other):
    status, stdout, stderr = run_cli("compare", "[red]a.safetensors", other)
    assert (status, stderr) == (0, "")
    assert "[red]a.safetensors: 40 rows" in stdout
    assert f"{reference.frechet(*files):.7g}" in stdout
    assert ("otdd" in stdout) == (other == "b.npz")


@pytest.mark.parametrize("options", [{}, {"samples": 20, "seed": 3, "label_weight": 2.0}])
def test_json_equals_to_dict(run_cli, files, options):
    paths = "[red]a.safetensors", "b.npz"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    actual = json.loads(run_cli("compare", *paths, "--json", *flags).stdout)
    expected = otdist.compare_datasets(*paths, **options).to_dict()
    for name in ("frechet", "otdd"):
        assert actual[name].pop("seconds") > 0 and expected[name].pop("seconds") > 0
    assert actual == expected
    assert actual.keys() - options.keys() == {"a", "b", "notes", "frechet", "otdd"}
    assert actual["frechet"].keys() == {"value", "floor"}
    assert actual["otdd"].keys() >= {"value", "lower", "upper", "converged", "floor", "solver"}


def test_options_reach_the_solver(run_cli, files):
    options = "--metric otdd --metric wasserstein --p 1 --label-distance means --label-weight 2"
    report = json.loads(
        run_cli("compare", "[red]a.safetensors", "b.npz", "--json", *options.split()).stdout
    )
    assert "frechet" not in report
    assert report["otdd"]["value"] == pytest.approx(reference.otdd(*files, 1, "means", 2))
    assert report["wasserstein"]["value"] == pytest.approx(reference.wasserstein(*files, 1))


def test_progress_goes_to_stderr(run_cli, files, monkeypatch):
    monkeypatch.setattr("otdist._runtime.terminal.LOG_SECONDS", 0)
    _, stdout, stderr = run_cli(
        "compare", "b.npz", "[red]a.safetensors", "--json", "--epsilon", "3"
    )
    assert "Sinkhorn" in stderr
    expected = reference.sinkhorn(*files, 3, method="gaussian")
    assert json.loads(stdout)["otdd"]["value"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.npz", "missing.npz: No such file"),
        ("narrow.npy", "b.npz has 4 columns but narrow.npy has 2"),
        ("nan.npy", "nan.npy: features has NaN in row 0"),
        ("b.npy --metric otdd", "b.npy has no labels"),
        ("b.npz --metric fid", "--metric"),
        ("b.npz --metric frechet --p 1", "frechet has no option 'p'"),
        ("b.npz --encoder vgg", "encoder"),
        ("b.npz --device cuda:99", "CUDA devices"),
        ("b.npz --frechet", "--frechet"),
    ],
)
def test_bad_input_prints_one_error_line(run_cli, files, arguments, message):
    status, stdout, stderr = run_cli("compare", "b.npz", *arguments.split())
    assert status != 0
    assert stdout == ""
    assert stderr.count("\n") == 1
    assert message in stderr


def test_value_range_of_one_input(run_cli, tmp_path, photos):
    paths = tmp_path / "real.npy", tmp_path / "generated.npy"
    np.save(paths[0], photos / 255)
    np.save(paths[1], photos / 127.5 - 1)
    arguments = "compare", *paths, "--encoder", "pixels", "--size", 2, "--json"
    result = run_cli(*arguments, "--value-range-of", f"{paths[1]}=-1,1")
    assert json.loads(result.stdout)["frechet"]["value"] < 1e-9
    result = run_cli(*arguments, "--value-range", -1, 1)
    assert result.status == 1 and "real.npy has values in 0..1" in result.stderr
    assert run_cli(*arguments, "--value-range-of", "-1,1,2").status == 2
