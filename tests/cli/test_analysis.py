import json
from pathlib import Path

import numpy as np
import pytest

import otdist
from benchmarks import reference
from benchmarks.problems import blobs

DATA = {
    "=near.npz": blobs(0, 60, 3),
    "[red]far.npz": blobs(1, 200, 3, shift=4),
    "t.npz": blobs(2, 80, 3),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in DATA.items():
        np.savez(name, x=data.x, y=np.array(["\x1b[31m", "b", "c"])[data.y])


def test_compare_reports_floors_and_subsampling(run_cli):
    metrics = [f"--metric={name}" for name in ("otdd", "mmd", "kl")]
    report = json.loads(run_cli("compare", "[red]far.npz", "t.npz", "--json", *metrics).stdout)
    assert all(report[name]["floor"] < report[name]["value"] / 3 for name in ("otdd", "mmd", "kl"))
    stdout = run_cli(
        "compare", "[red]far.npz", "t.npz", "--samples", 100, "--seed", 3, "--no-floor"
    ).stdout
    assert "100 rows, 3 columns, 3 classes, 200 rows in all, sampled with seed 3" in stdout
    assert "floor" not in stdout


def test_pairwise_prints_and_saves_the_matrix(run_cli):
    pytest.importorskip("matplotlib")
    status, stdout, _ = run_cli("pairwise", *DATA, "--csv", "m.csv", "--plot", "m.png")
    assert status == 0 and "[red]far.npz: 200 rows" in stdout and "floor" in stdout
    assert Path("m.csv").read_text().startswith("otdd,'=near.npz,")
    assert Path("m.png").read_bytes().startswith(b"\x89PNG")
    report = json.loads(run_cli("pairwise", "=near.npz", "--target", "t.npz", "--json").stdout)
    assert report["values"] == [[pytest.approx(reference.otdd(DATA["=near.npz"], DATA["t.npz"]))]]
    assert "one of the inputs" in run_cli("pairwise", *DATA, "--csv", "t.npz").stderr


def test_rank_sorts_sources_and_augmentations(run_cli, examples):
    status, stdout, _ = run_cli("rank", "t.npz", "[red]far.npz", "=near.npz", "--csv", "r.csv")
    assert status == 0 and stdout.index("=near") < stdout.index("[red]far")
    assert Path("r.csv").read_text().splitlines()[1].startswith("'=near.npz,1,")
    images = [examples / f"fashion_{split}.npz" for split in ("test", "train")]
    options = "--encoder pixels --size 7 --metric frechet --augment RandomInvert(0.5) --json"
    ranking = json.loads(run_cli("rank", *images, *options.split()).stdout)["ranking"]
    assert [row["name"] for row in ranking] == ["unaugmented", "RandomInvert(0.5)"]


def test_explain_escapes_labels_and_saves_html(run_cli):
    status, stdout, _ = run_cli(
        "explain", "[red]far.npz", "t.npz", "--html", "p.html", "--permutations", 3
    )
    assert status == 0 and "\x1b" not in stdout and r"\x1b[31m" in stdout
    assert "[red]far.npz" in Path("p.html").read_text()
    stdout = run_cli("explain", "[red]far.npz", "t.npz", "--json", "--permutations", 3).stdout
    assert json.loads(stdout)["p_value"] == 0.25


@pytest.mark.parametrize(
    ("command", "function"),
    [
        ("pairwise", lambda a, b: otdist.pairwise({a: a, b: b}, floor=True)),
        ("rank", lambda a, b: otdist.rank({b: b}, a)),
        ("explain", otdist.explain),
    ],
)
def test_json_equals_to_dict(run_cli, command, function):
    paths = "t.npz", "=near.npz"
    expected = json.dumps(function(*paths).to_dict())
    assert json.loads(run_cli(command, *paths, "--json").stdout) == json.loads(expected)


def test_correlate_infers_columns_and_predicts(run_cli):
    pytest.importorskip("matplotlib")
    rows = "".join(f"$t^{i % 2}^$;{i};{i % 3};{20 - 2 * i}\n" for i in range(10))
    Path("s.csv").write_text("Results\nTest;OTDD;mmd;Accuracy\n" + rows)
    assert "--distance, from 'Test', 'OTDD', 'mmd'" in run_cli("correlate", "s.csv").stderr
    options = "--distance otdd --predict 4 --plot s.png --json"
    report = json.loads(run_cli("correlate", "s.csv", *options.split()).stdout)
    assert (report["pearson"], report["predictions"][0]["low"]) == pytest.approx((-1, 12))
    assert len(report["per_target"]) == 2 and Path("s.png").exists()


def test_correlate_reproduces_published_coefficients(run_cli, shared):
    report = json.loads(
        run_cli("correlate", shared / "data/published_amazon_fd_accuracy.csv", "--json").stdout
    )
    actual = [report[key] for key in ("pearson", "spearman", "mean_pearson")]
    assert actual == pytest.approx([-0.8046, -0.7196, -0.7871], abs=5e-5)
