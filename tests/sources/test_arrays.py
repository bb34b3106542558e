"""Sparse matrices, extra axes, the keys of .npz files, and the rows of datasets and loaders."""

import numpy as np
import pytest
import scipy.sparse
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset
from tqdm import tqdm

import otdist
from tests.assertions import assert_close

X, Y = np.random.default_rng(0).normal(size=(6, 3)), [0, 1, 2, 0, 1, 2]


def assert_rows(actual, features, labels):
    assert_close(actual.features, features, 1e-6)
    assert labels == (None if actual.labels is None else actual.labels.tolist())


@pytest.mark.parametrize("kind", ["csr_matrix", "coo_array", "dok_array", "lil_matrix"])
def test_sparse_matrix_equals_dense(tmp_path, kind):
    matrix = getattr(scipy.sparse, kind)(dense := X * (X > 0))
    scipy.sparse.save_npz(tmp_path / "x.npz", matrix.tocsc())
    for source in (matrix, tmp_path / "x.npz", list(scipy.sparse.csr_matrix(matrix))):
        assert_rows(otdist.embed(source), dense, None)
    assert_rows(otdist.embed((matrix, Y), torch.neg, batch_size=4), -dense, Y)
    for distance in (otdist.frechet_distance, otdist.wasserstein):
        assert float(distance(matrix, X)) == float(distance(dense, X))


def test_sparse_matrix_too_large_to_densify_is_rejected():
    with pytest.raises(otdist.InsufficientMemoryError, match="dense"):
        otdist.embed(scipy.sparse.eye(5_000_000))


@pytest.mark.parametrize("shape", [(6, 1, 3), (6, 3, 1), (6, 3, 1, 1)])
def test_vectors_with_extra_axes_are_features(shape):
    x = X.reshape(shape)
    for source in ((x, Y), list(zip(x, Y, strict=True))):
        assert_rows(otdist.embed(source), X, Y)
    assert float(otdist.frechet_distance(x, X + 1)) == float(otdist.frechet_distance(X, X + 1))


def test_images_with_extra_axes_are_images(photos):
    expected = photos.reshape(40, -1) / 255
    for images in (photos[:, None], photos[..., None], photos.transpose(0, 3, 1, 2)[:, None]):
        assert_rows(otdist.embed(images, "pixels"), expected, None)


@pytest.mark.parametrize(
    ("arrays", "options", "labels"),
    [
        ({"arr_0": X, "arr_1": Y}, {}, Y),
        ({"arr_0": Y, "arr_1": X}, {}, Y),
        ({"arr_0": X, "arr_1": Y}, {"label_column": False}, None),
        ({"arr_0": X, "arr_1": -X, "arr_2": Y}, {"column": 0}, Y),
        ({"feats": X, "species": Y, "ids": range(6), "seed": 1}, {}, Y),
        ({"vectors": X, "ids": range(6)}, {}, None),
        ({"vectors": X, "score": X[:, 0]}, {}, None),
        ({"x": X, "fold": Y}, {}, None),
        ({"x": X, "classes": Y, "names": np.array([{}] * 6)}, {}, Y),
        ({"x_train": X, "y_train": np.array(Y)[:, None]}, {}, Y),
        ({"x": -X, "y": [7] * 6, "w": range(6), "x_test": X, "y_test": Y}, {"column": "x_test"}, Y),
        ({"x": -X, "y": Y, "x_test": X}, {"column": ["X_test"]}, None),
        ({"trainX": -X, "trainY": [7] * 6, "testX": X, "testY": Y}, {"column": "testX"}, Y),
        ({"x": -X, "clip": X, "y": Y}, {"column": "clip"}, Y),
        ({"x": X, "y": [7] * 6, "coarse": Y}, {"label_column": "coarse"}, Y),
    ],
)
def test_npz_keys(tmp_path, arrays, options, labels):
    np.savez(tmp_path / "a.npz", **arrays)
    actual = otdist.embed(tmp_path / "a.npz", **options)
    assert_rows(actual, X, labels)
    assert actual.weights is None
    assert actual.notes.get("arrays not read", 0) == len(arrays) - 1 - (labels is not None)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x_train": X, "x_test": X}, {}, "x_train, x_test.* column="),
        ({"arr_0": X[0], "arr_1": np.cov(X.T)}, {}, "mu and sigma"),
        ({"x": X, "fine_labels": Y, "coarse_labels": Y}, {}, "could each be.*label_column="),
        ({"x": X, "y": Y}, {"column": "z"}, "column is 'z', but must be one of x, y"),
    ],
)
def test_ambiguous_npz_keys(tmp_path, arrays, options, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        otdist.embed(tmp_path / "a.npz", **options)


ROWS = {
    "list": lambda x, y: x.tolist(),
    "list and label": lambda x, y: (x.tolist(), y),
    "array and label": lambda x, y: [x, y],
    "mapping of list": lambda x, y: {"embedding": x.tolist(), "label": y},
    "mapping of numbers": lambda x, y: dict(zip(["u", "v", "w", "label"], [*x, y], strict=True)),
}


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("collate", [None, list])
@pytest.mark.parametrize("batch_size", [1, 2, 3, 4, 10])
def test_loader_gives_the_rows_of_its_dataset(row, collate, batch_size):
    loader = DataLoader(list(map(ROWS[row], X, Y)), batch_size, collate_fn=collate)
    assert_rows(otdist.embed(loader), X, None if row == "list" else Y)


def test_mapping_rows_are_matched_by_key():
    actual = otdist.embed([{"u": 1.5, "v": 2.5}, {"v": 4.5, "u": 3.5}])
    assert actual.features.tolist() == [[1.5, 2.5], [3.5, 4.5]]


class BufferDataset(Dataset):
    def __init__(self, kind):
        self.kind, self.image = kind, Image.new("L", (1, 1))
        self.array, self.label = np.zeros(1, np.uint8), np.zeros((), int)

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.array[:] = self.label[...] = index
        self.image.putpixel((0, 0), index)
        items = {"array": self.array, "tensor": torch.from_numpy(self.array), "image": self.image}
        return items[self.kind], self.label


@pytest.mark.parametrize("kind", ["array", "tensor", "image"])
def test_rows_from_a_reused_buffer_keep_their_values(kind):
    dataset = BufferDataset(kind)
    for source in (dataset, (dataset[index] for index in range(10))):
        assert_rows(otdist.embed(source, "pixels"), np.arange(10)[:, None] / 255, list(range(10)))


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("fields", [("left", "speaker", 0), ("left",), ()])
def test_sample_rate_is_not_the_label(fields, batch_size):
    waveforms = torch.rand(4, 1, 800)
    rows = [(waveform, 16_000, *fields) for waveform in waveforms]
    actual = otdist.embed(DataLoader(rows, batch_size) if batch_size else rows, torch.nn.Identity())
    assert_rows(actual, waveforms[:, 0], ["left"] * 4 if fields else None)


def test_audio_row_is_resampled_and_its_transcript_is_not_the_label():
    pytest.importorskip("soxr")
    rows = [(torch.rand(2, 800), 8000, "he hoped there would be stew", 1089, 0)]
    with pytest.raises(ValueError, match="label_column="):
        otdist.embed(rows, torch.nn.Identity())
    actual = otdist.embed(rows, torch.nn.Identity(), label_column=3)
    assert (actual.dim, actual.classes) == (1600, (1089,))
    assert actual.notes == {"resampled": 1, "averaged to one channel": 1}


def test_wrapped_loader_of_lists_is_read_or_rejected():
    loader = DataLoader(X.tolist(), 3)
    for source in (iter(loader), tqdm(loader, disable=True)):
        assert_rows(otdist.embed(source), X, None)
    with pytest.raises(ValueError, match="pass the DataLoader itself"):
        otdist.embed(list(loader))


def test_scalar_feature_is_not_joined_with_its_label():
    dataset = TensorDataset(torch.tensor(X[:, 0]).float(), torch.tensor(Y))
    for source in (dataset, DataLoader(dataset, 4)):
        assert_rows(otdist.embed(source), X[:, :1], Y)


@pytest.mark.parametrize("row", ["list and label", "mapping of list"])
def test_iterator_may_yield_lists_of_rows(row):
    rows = list(map(ROWS[row], X, Y))
    assert_rows(otdist.embed(iter([rows[:2], rows[2:]])), X, Y)
