import csv

import pytest
import torch

import otdist
from benchmarks import reference
from benchmarks.problems import blobs
from otdist._gaussian import factors
from otdist._metrics.registry import BoundMetric
from tests.assertions import assert_close, embed

DATA = {"=1+1": blobs(0, 40, 4), "$x^$": blobs(1, 50, 4, shift=1), "<b>": blobs(2, 30, 4, 2)}
DATASETS = {name: embed(data) for name, data in DATA.items()}
REFERENCES = {
    "otdd": reference.otdd,
    "frechet": reference.frechet,
    "wasserstein": reference.wasserstein,
    "mmd": lambda a, b: float(otdist.mmd(a.x, b.x)),
    "kl": lambda a, b: float(otdist.kl_divergence(a.x, b.x)),
}


@pytest.mark.parametrize("metric", REFERENCES)
def test_square_and_rectangular_matrices_match_references(metric, device):
    expected = [
        [0 if a is b else REFERENCES[metric](a, b) for b in DATA.values()] for a in DATA.values()
    ]
    assert_close(otdist.pairwise(DATASETS, metric=metric, device=device).values, expected, 1e-6)
    first, *rest = DATASETS.items()
    matrix = otdist.pairwise(dict(rest), dict([first]), metric=metric)
    assert_close(matrix.values, torch.tensor(expected, dtype=torch.float64)[1:, :1], 1e-6)
    assert (matrix.sources, matrix.targets, matrix.source_rows) == (
        ("$x^$", "<b>"),
        ("=1+1",),
        (50, 30),
    )


@pytest.mark.parametrize("metric", ["otdd", "frechet"])
def test_each_dataset_is_encoded_and_factored_once(metric, monkeypatch):
    fit, fits, encoded = factors.fit_class_gaussians, [], []
    monkeypatch.setattr(factors, "fit_class_gaussians", lambda *a: fits.append(1) or fit(*a))
    otdist.pairwise(DATASETS, metric=metric, encoder=lambda x: encoded.append(len(x)) or x)
    assert (len(fits), sum(encoded)) == (3, 120)


def test_checkpoint_is_reused_only_for_the_same_data_and_options(tmp_path, monkeypatch):
    compute, calls = BoundMetric.compute, []

    def run_pairwise(datasets=DATASETS, limit=9, **options):
        def count_calls(self, a, b):
            if len(calls) == limit:
                raise KeyboardInterrupt
            calls.append(1)
            return compute(self, a, b)

        calls.clear()
        monkeypatch.setattr(BoundMetric, "compute", count_calls)
        return otdist.pairwise(datasets, checkpoint=tmp_path, **options).values, len(calls)

    with pytest.raises(KeyboardInterrupt):
        run_pairwise(limit=2)
    values, count = run_pairwise()
    assert count == 1
    assert_close(values[0, 1], reference.otdd(DATA["=1+1"], DATA["$x^$"]), 1e-6)
    assert run_pairwise(DATASETS | {"<b>": embed(blobs(3, 30, 4, 2))})[1] == 2
    assert run_pairwise(p=1)[1] == run_pairwise(samples=20)[1] == 3


def test_floors_are_computed_on_request():
    assert otdist.pairwise(DATASETS).floors is None
    matrix = otdist.pairwise(DATASETS, floor=True)
    assert len(matrix.floors) == 3 and 0 < matrix.floors[0] < matrix.values[0, 1]
    assert [each["floor"] for each in matrix.to_dict()["sets"]] == matrix.floors


def test_csv_and_plot_escape_names(tmp_path):
    pytest.importorskip("matplotlib")
    matrix = otdist.pairwise(DATASETS, metric="frechet")
    matrix.save_csv(tmp_path / "m.csv")
    rows = list(csv.reader((tmp_path / "m.csv").read_text().splitlines()))
    assert rows[0] == ["frechet", "'=1+1", "$x^$", "<b>"]
    assert float(rows[1][2]) == matrix.values[0, 1]
    matrix.plot(tmp_path / "m.svg")  # As math text, $x^$ would not parse.
    assert "<b>" not in (tmp_path / "m.svg").read_text()


@pytest.mark.parametrize(
    ("datasets", "options", "message"),
    [
        ([], {}, "mapping"),
        (DATASETS, {"metric": "fid"}, "metric must be"),
        (DATASETS, {"metric": "frechet", "p": 1}, "no option 'p'"),
        (DATASETS | {"unlabeled": DATA["<b>"].x}, {}, "unlabeled has no labels"),
        (DATASETS | {"wide": embed(blobs(0, 9, 5))}, {}, "4 columns but wide has 5"),
    ],
)
def test_bad_input_is_rejected(datasets, options, message):
    with pytest.raises(ValueError, match=message):
        otdist.pairwise(datasets, **options)
