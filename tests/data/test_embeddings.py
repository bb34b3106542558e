import numpy as np
import pytest
import torch

import otdist
from benchmarks import reference
from tests.assertions import assert_bounds_contain, assert_close

X = np.arange(12.0).reshape(4, 3)


def copy_with_value(value):
    x = X.copy()
    x[2:, 1] = value
    return x


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((copy_with_value(np.nan),), "features has NaN in row 2"),
        ((copy_with_value(-np.inf),), "features has infinity in row 2"),
        ((copy_with_value(1e200),), r"features has a value beyond 1e\+100 in row 2"),
        ((torch.tensor(copy_with_value(np.inf)).half(),), "features has infinity in row 2"),
        ((X[:0],), "features has no rows"),
        ((X[:, :0],), "features has no columns"),
        ((X[0],), r"features must be 2-D .* shape \(3,\)"),
        ((X[None],), r"features must be 2-D .* shape \(1, 4, 3\)"),
        ((X + 1j,), "features must contain real numbers"),
        (([[1, 2], [3]],), "features is not a rectangular array"),
        ((np.ma.masked_equal(X, 1),), "features has masked entries"),
        ((X, [0, 1, 2]), "labels has 3 entries but features has 4 rows"),
        ((X, np.eye(4)), "labels must have one entry per row"),
        ((X, np.array([0, 1, 0.5, 2])), "labels has 0.5 in row 2"),
        ((X, torch.tensor([0, torch.nan, 1, 2])), "labels has nan in row 1"),
        ((X, ["a", None, "b", "c"]), "labels has None in row 1"),
        ((X, [1, "1", 2, 3]), "labels mixes integers and strings"),
        ((X, None, [1, 1, -2, 1]), "weights has a negative entry in row 2"),
        ((X, None, [1, np.nan, 1, 1]), "weights has NaN in row 1"),
        ((X, None, [0, 0, 0, 0]), "weights is zero for all 4 rows"),
        ((X, None, [1, 1]), "weights has 2 entries but features has 4 rows"),
    ],
)
def test_invalid_input_error_names_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        otdist.Embeddings(*arguments)


@pytest.mark.parametrize("distance", [otdist.frechet_distance, otdist.wasserstein])
def test_distance_error_names_invalid_argument(distance):
    with pytest.raises(ValueError, match="b has NaN in row 2"):
        distance(X, copy_with_value(np.nan))
    with pytest.raises(ValueError, match="a has 20 columns but b has 4"):
        distance(np.ones((5, 20)), np.ones((5, 4)))
    with pytest.raises(ValueError, match="device must be"):
        distance(X, X, device="gpu")


def test_features_modified_after_construction_are_revalidated():
    x = torch.tensor(X)
    data = otdist.Embeddings(x)
    x[1] = torch.nan
    with pytest.raises(ValueError, match="a has NaN in row 1"):
        otdist.wasserstein(data, X)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([1000000, -1, 7, -1], (-1, 7, 1000000)),
        (["b", "a", "é", "a"], ("a", "b", "é")),
        (np.array([b"b", b"a", b"c", b"a"]), ("a", "b", "c")),
        (np.array([[3.0], [1.0], [2.0], [1.0]]), (1, 2, 3)),
        (np.array([2**62 + 1, 0, 2**62, 0], np.uint64), (0, 2**62, 2**62 + 1)),
        (list(torch.tensor([3, 1, 2, 1])), (1, 2, 3)),
        (torch.tensor([True, False, True, False]), (0, 1)),
    ],
)
def test_labels_of_any_type_become_sorted_classes(labels, classes):
    data = otdist.Embeddings(X, labels)
    assert data.classes == classes
    assert list(data.labels[[1, 3]]) == [classes[0]] * 2


def copy_read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "convert",
    [
        *(lambda x, t=t: x.astype(t) for t in ("u1", "u2", "i8", "f2", "f4", "f8", ">f4", "g")),
        *(lambda x, t=t: torch.tensor(x).to(t) for t in (torch.uint8, torch.half, torch.bfloat16)),
        lambda x: np.asfortranarray(x),
        lambda x: x[::-1].copy()[::-1],
        lambda x: torch.tensor(x).repeat_interleave(2, 1)[:, ::2],
        copy_read_only,
    ],
)
def test_any_dtype_or_layout_gives_reference_value_and_is_unmodified(convert, rng, route):
    x, y = rng.integers(0, 256, (2, 60, 12)).astype(float)
    labels = np.arange(60) % 3
    a, b = convert(x), convert(y)
    assert_close(otdist.frechet_distance(a, b), reference.frechet(x, y), 1e-10)
    actual = otdist.otdd(otdist.Embeddings(a, labels), otdist.Embeddings(b, labels))
    assert_bounds_contain(
        actual, reference.otdd(reference.Data(x, labels), reference.Data(y, labels))
    )
    assert a.tolist() == x.tolist()
    assert b.tolist() == y.tolist()
