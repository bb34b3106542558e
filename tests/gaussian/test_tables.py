import numpy as np
import pytest
import threadpoolctl
import torch

import otdist
from benchmarks import reference
from benchmarks.problems import blobs
from benchmarks.reference import Data
from otdist._data.measure import Measure
from otdist._metrics.label_distances import compute_label_table
from otdist._runtime.context import ExecutionContext
from tests.assertions import assert_close, embed, leaf

METHODS = ["means", "diagonal", "gaussian", "empirical"]


def create_unbalanced_data(seed, d):
    """Return weighted classes of 1 to 70 rows."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat([-1, 7, 1000000, 3, 4], [1, 2, 9, 30, 70]))
    return Data(rng.normal(size=(len(labels), d)) + labels[:, None] % 3, labels, rng.random(112))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("p", [2, 1])
def test_unbalanced_classes_match_reference(method, p, storage, device):
    a, b = create_unbalanced_data(0, 12), create_unbalanced_data(1, 12)
    actual = otdist.label_distances(embed(a, device), embed(b, device), label_distance=method, p=p)
    assert_close(actual, reference.label_table(a, b, method, p), 1e-7)


@pytest.mark.parametrize("columns", [slice(None), slice(0, 40), slice(14, None, 28)])
@pytest.mark.parametrize("correction", [0, 1])
def test_real_classes_lie_within_their_bounds(fashion, columns, correction, device):
    a, b = (data._replace(x=data.x[:, columns]) for data in fashion)
    measures = [
        Measure.from_embeddings(embed(data), torch.device(device), use_labels=True)
        for data in (a, b)
    ]
    context = ExecutionContext(measures[0].mass.device)
    table = compute_label_table(*measures, "gaussian", 2, correction, 1e-4, context)
    expected = reference.label_table(a, b, correction=correction)
    assert_close(table.values, expected, 1e-6)
    assert (table.lower.cpu().numpy() <= expected).all()
    assert (table.upper.cpu().numpy() >= expected).all()
    assert (table.upper - table.lower <= 1e-4 * table.upper).all()


def test_correction_rejects_one_row_classes():
    with pytest.raises(ValueError, match="class -1 of a has one row"):
        otdist.label_distances(
            embed(create_unbalanced_data(0, 3)), embed(create_unbalanced_data(1, 3)), correction=1
        )


@pytest.mark.parametrize("seed", range(4))
def test_methods_give_increasing_distances(seed):
    a, b = embed(blobs([seed, 0], 60, 5, 4)), embed(blobs([seed, 1], 80, 5, 3))
    tables = torch.stack([otdist.label_distances(a, b, label_distance=m) for m in METHODS])
    assert (tables.diff(dim=0) >= 0).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("p", [2, 1])
def test_gradients(method, p, rng):
    labels = [0, 1, 1, 2, 2, 2, 2, 2]

    def table(x, y):
        a, b = otdist.Embeddings(x, labels), otdist.Embeddings(y, labels[1:])
        return otdist.label_distances(a, b, label_distance=method, p=p)

    inputs = leaf(rng.normal(size=(8, 3))), leaf(rng.normal(size=(7, 3)))
    assert torch.autograd.gradcheck(table, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("row_count", "d", "class_count"), [(1500, 40, 50), (1500, 100, 12), (900, 200, 3)]
)
def test_thread_pool_matches_reference_and_restores_blas(row_count, d, class_count, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 3)
    monkeypatch.setattr("otdist._gaussian.nuclear_norm._MIN_THREADED_ENTRIES", 1000)
    a, b = blobs(0, row_count, d, class_count), blobs(1, row_count, d, class_count)
    blas = threadpoolctl.ThreadpoolController()
    before = blas.info()
    assert_close(otdist.label_distances(embed(a), embed(b)), reference.label_table(a, b), 1e-7)
    assert blas.info() == before


@pytest.mark.parametrize("method", METHODS[:3])
def test_long_classes_are_read_in_tiles(method, storage, rng):
    """The rows are a random walk, so tile means differ, and the shorter class is padded."""
    labels = np.repeat([0, 1], [9000, 8000])
    a = Data(rng.normal(size=(17_000, 2)).cumsum(0), labels, rng.random(17_000))
    b = blobs(1, 50, 2)
    actual = otdist.label_distances(embed(a), embed(b), label_distance=method, correction=1)
    assert_close(actual, reference.label_table(a, b, method, correction=1), 1e-9)


def test_empirical_classes_above_stored_pair_limit(monkeypatch):
    a, b = create_unbalanced_data(0, 5), create_unbalanced_data(1, 5)
    x, gradients = leaf(a.x), []
    for pairs in (10**6, 700):
        monkeypatch.setattr("otdist._transport.stored_simplex.MAX_DENSE_SIMPLEX_PAIRS", pairs)
        source = otdist.Embeddings(x, a.y, a.w)
        tables = [
            otdist.label_distances(source, data, label_distance="empirical")
            for data in (embed(b), source)
        ]
        assert_close(tables[0], reference.label_table(a, b, "empirical"), 1e-9)
        gradients.append(torch.autograd.grad(sum(t.square().sum() for t in tables), x)[0])
    assert_close(*gradients, 1e-7, 1e-9)


@pytest.mark.parametrize("row_count", [280, 900])
def test_large_classes_with_constant_and_duplicate_columns(row_count):
    a, b = blobs(0, 2 * row_count, 330, 2), blobs(1, 1800, 330, 2)
    a.x[:, 5:15], b.x[:, 100:120] = 1, b.x[:, 200:220]
    for pair in ((a, b), (b, a)):
        assert_close(otdist.label_distances(*map(embed, pair)), reference.label_table(*pair), 1e-7)
