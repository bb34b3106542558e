import json

import numpy as np
import pytest

import otdist
from benchmarks import reference
from benchmarks.problems import blobs
from tests.assertions import embed

A, B = blobs(0, 60, 4), blobs(1, 50, 4, shift=2)


def test_default_metrics_match_the_references(device):
    comparison = otdist.compare_datasets(embed(A), (B.x, B.y), device=device)
    assert list(comparison) == ["frechet", "otdd"]
    frechet, otdd = comparison.values()
    assert float(frechet) == pytest.approx(reference.frechet(A, B), rel=1e-8)
    assert (frechet.lower, frechet.upper, frechet.converged) == (None, None, None)
    assert otdd.converged and otdd.lower <= reference.otdd(A, B) <= otdd.upper
    assert {type(each) for each in (otdd.value, otdd.lower, otdd.upper, otdd.floor)} == {float}
    assert 0 < otdd.floor < otdd.value / 2


def test_otdd_is_a_default_only_with_labels_or_pseudo_labels():
    assert list(otdist.compare_datasets(embed(A), B.x)) == ["frechet"]
    comparison = otdist.compare_datasets(embed(A), B.x, pseudo_labels=2)
    assert (list(comparison), comparison.b.classes) == (["frechet", "otdd"], 2)


def test_each_metric_receives_its_options_from_one_encoding():
    batch_sizes = []
    comparison = otdist.compare_datasets(
        A.x,
        B.x,
        ["wasserstein", "kl_divergence", "kl"],
        lambda rows: batch_sizes.append(len(rows)) or rows,
        p=np.int64(1),
        shrinkage=0.5,
    )
    assert (list(comparison), sum(batch_sizes)) == (["wasserstein", "kl"], 110)
    assert comparison["wasserstein"].value == pytest.approx(reference.wasserstein(A, B, 1))
    expected = float(otdist.kl_divergence(A.x, B.x, shrinkage=0.5))
    assert comparison["kl"].value == pytest.approx(expected)
    assert "kl: of A from B, with covariances shrunk by 0.5." in comparison.notes
    assert json.loads(json.dumps(comparison.to_dict())) == comparison.to_dict()


def test_floor_is_none_if_disabled_or_without_rows():
    assert otdist.compare_datasets(A.x, B.x, "frechet", floor=False)["frechet"].floor is None
    comparison = otdist.compare_datasets(A.x, otdist.Gaussian.fit(B.x))
    assert comparison["frechet"].floor is None
    assert comparison.notes[0].startswith("b has no record of its encoder")


def test_inputs_are_read_again_after_they_change():
    a, b = embed(A._replace(x=A.x.copy())), embed(B)
    otdist.compare_datasets(a, b)
    a.features += 5
    expected = reference.otdd(A._replace(x=A.x + 5), B)
    assert otdist.compare_datasets(a, b)["otdd"].value == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["frechet", "kl"], "p": 1}, "frechet, kl have no option 'p'; it applies to"),
        ({"label_weight": 2}, "b has no labels, and the metric frechet has no option"),
        ({"label_wieght": 2}, "no option 'label_wieght'$"),
        ({"metrics": "otdd"}, "b has no labels, which otdd requires"),
        ({"metrics": ["fid"]}, "metric must be one of 'frechet', .* not 'fid'"),
        ({"metrics": []}, "metrics must be a name or a non-empty list"),
        ({"samples": 0}, "samples must be"),
    ],
)
def test_bad_options_are_rejected_before_encoding(options, message):
    with pytest.raises(ValueError, match=message):
        otdist.compare_datasets(embed(A), B.x, encoder=lambda _: pytest.fail("encoded"), **options)
