import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from torchvision.transforms import v2

import otdist
from benchmarks.problems import blobs
from tests.assertions import embed


@pytest.mark.parametrize("metric", ["otdd", "frechet", "wasserstein", "mmd", "kl"])
def test_small_matching_source_ranks_above_large_shifted_ones(metric):
    def sample_dataset(seed, n, shift=0.0, scale=1.0):
        data = blobs(seed, n, 60, gap=0.2, shift=shift)
        return embed(data._replace(x=scale * data.x))

    sources = {
        "shifted": sample_dataset(1, 2000, 0.17),
        "smooth": sample_dataset(2, 2000, scale=0.6),
        "matching": sample_dataset(3, 200),
    }
    ranking = otdist.rank(sources, sample_dataset(0, 300), metric=metric)
    matching = ranking[0]
    assert (matching.name, matching.size, matching.rows, matching.rank) == ("matching", 100, 200, 1)
    assert abs(matching.value) < 3 * matching.spread
    if metric == "otdd":
        assert otdist.rank(sources, sample_dataset(0, 300), correct=False)[0].name != "matching"


@pytest.mark.parametrize("metric", ["otdd", "frechet"])
def test_small_matching_source_ranks_first_on_mnist(shared, metric):
    with (
        np.load(shared / "data/mnist_train.npz") as train,
        np.load(shared / "data/mnist_test.npz") as test,
    ):
        x, y, target = train["x"][:4400], train["y"][:4400], (test["x"][::10], test["y"][::10])
    sources = {
        "shifted": (np.roll(x[400:], 1, 2), y[400:]),
        "blurred": (gaussian_filter(x[400:], (0, 1, 1)), y[400:]),
        "matching": (x[:400], y[:400]),
    }
    assert otdist.rank(sources, target, metric=metric, encoder="pixels")[0].name == "matching"


def test_ties_are_marked_and_the_seed_is_reproducible():
    sources = {
        name: embed(blobs(i, 200, 4, shift=shift))
        for i, (name, shift) in enumerate((("far", 5), ("p", 0), ("q", 0)))
    }
    ranking = otdist.rank(sources, embed(blobs(9, 200, 4)))
    assert [(row.rank, row.tied) for row in ranking] == [(1, True), (1, True), (3, False)]
    assert ranking == otdist.rank(sources, embed(blobs(9, 200, 4)))
    assert ranking != otdist.rank(sources, embed(blobs(9, 200, 4)), seed=1)


def test_augmentations_are_ranked_and_text_is_not_executed(examples):
    with np.load(examples / "fashion_test.npz") as test:
        target = test["x"][:, ::-1], test["y"]
    augmentations = {"flip": v2.RandomVerticalFlip(1), "invert": "RandomInvert(p=1), Identity"}
    options = {"encoder": "pixels", "size": 7, "repeats": 3, "samples": 100}
    ranking = otdist.rank(
        examples / "fashion_train.npz", target, augmentations=augmentations, **options
    )
    assert [row.name for row in ranking] == ["flip", "unaugmented", "invert"]
    for text in ("print('hello')", "Resize(open('x'))", "Resize(", "functional"):
        with pytest.raises(ValueError, match="not a torchvision transform"):
            otdist.rank(target, target, augmentations={"bad": text})


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ({"tiny": np.eye(3)}, {}, "at least 4 rows per dataset, but 'tiny' has 3"),
        ({"a": np.eye(3), "b": np.eye(3)}, {"augmentations": {"x": abs}}, "one source, not 2"),
        (iter([np.eye(3)]), {"augmentations": {"x": abs}}, "not an iterator"),
        (np.eye(3), {"augmentations": {"unaugmented": abs}}, "entry named 'unaugmented'"),
    ],
)
def test_bad_input_is_rejected(sources, options, message):
    with pytest.raises(ValueError, match=message):
        otdist.rank(sources, np.ones((8, 3)), metric="frechet", **options)
