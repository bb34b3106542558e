import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset

import otdist
from tests.assertions import assert_close

ORDER = [9, 3, 30, 4, 17]


class DatasetWithWrongTargets(TensorDataset):
    targets = (0,) * 40


def create_hub_dataset(photos, is_iterable):
    datasets = pytest.importorskip("datasets")
    rows = {"image": [Image.fromarray(photos[i]) for i in ORDER], "label": ORDER}
    dataset = datasets.Dataset.from_dict(rows)
    return dataset.to_iterable_dataset() if is_iterable else dataset


def yield_reused_buffer(x):
    buffer = torch.empty_like(x[:1])
    for i in ORDER:
        yield buffer.copy_(x[i]), [i]


SOURCES = {
    "subset": lambda array, tensor, dataset: Subset(dataset, ORDER),
    "sampler": lambda array, tensor, dataset: DataLoader(dataset, 2, sampler=ORDER),
    "sequential": lambda array, tensor, dataset: DataLoader(Subset(dataset, ORDER), 3),
    "unbatched": lambda array, tensor, dataset: DataLoader(Subset(dataset, ORDER), None),
    "pair": lambda array, tensor, dataset: (array[ORDER], ORDER),
    "floats": lambda array, tensor, dataset: (tensor[ORDER] / 255, torch.tensor(ORDER)),
    "doubles": lambda array, tensor, dataset: (array[ORDER] / 255, np.array(ORDER)),
    "batches": lambda array, tensor, dataset: [
        (tensor[ORDER[:3]], ORDER[:3]),
        (tensor[ORDER[3:]], ORDER[3:]),
    ],
    "rows": lambda array, tensor, dataset: ((Image.fromarray(array[i]), i) for i in ORDER),
    "mappings": lambda array, tensor, dataset: DataLoader(
        [{"image": tensor[i], "label": i} for i in ORDER], 2
    ),
    "reused buffer": lambda array, tensor, dataset: yield_reused_buffer(tensor),
    "hub": lambda array, tensor, dataset: create_hub_dataset(array, False),
    "hub stream": lambda array, tensor, dataset: create_hub_dataset(array, True),
}


@pytest.mark.parametrize("source", SOURCES)
def test_labels_come_from_yielded_rows(photos, source, device):
    x = torch.from_numpy(photos).permute(0, 3, 1, 2)
    data = SOURCES[source](photos, x, DatasetWithWrongTargets(x, torch.arange(40)))
    actual = otdist.embed(data, "pixels", batch_size=2, device=device)
    assert actual.labels.tolist() == ORDER
    assert_close(actual.features, photos[ORDER].reshape(5, -1) / 255, 1e-6)


@pytest.mark.parametrize("shape", [(40, 28, 28, 3), (40, -1)])
@pytest.mark.parametrize("bounds", [(-1, 1), (0, 255)])
def test_other_value_ranges_are_rejected_unless_declared(photos, bounds, shape):
    images = photos.reshape(shape) / 255 * (bounds[1] - bounds[0]) + bounds[0]
    with pytest.raises(ValueError, match="value_range="):
        otdist.embed(images, "pixels")
    actual = otdist.embed(images, "pixels", value_range=bounds)
    assert_close(actual.features, photos.reshape(40, -1) / 255, 0, 1e-6)


def test_text_is_read_from_loaders_and_hub_datasets():
    datasets = pytest.importorskip("datasets")
    rows = {"sentence": ["a", "bb", "ccc"], "label": [1, 0, 1], "idx": [0, 1, 2]}
    dataset = datasets.Dataset.from_dict(rows).cast_column(
        "label", datasets.ClassLabel(names=["no", "yes"])
    )
    pairs = [("a", "yes"), ("bb", "no"), ("ccc", "yes")]
    for source in (dataset, pairs, DataLoader(pairs, 2), (rows["sentence"], ["yes", "no", "yes"])):
        actual = otdist.embed(source, lambda texts: np.array([[len(text)] for text in texts]))
        assert actual.features.tolist() == [[1], [2], [3]]
        assert list(actual.labels) == ["yes", "no", "yes"]
    with pytest.raises(ValueError, match="splits train"):
        otdist.embed(datasets.DatasetDict(train=dataset))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([], {}, "no rows"),
        (iter(()), {}, "no rows"),
        (np.zeros(5), {}, "flat vector"),
        (7, {}, "source must be"),
        (
            ["text"],
            {"encoder": "pixels"},
            "contains text data, but the encoder pixels accepts image",
        ),
        (np.zeros((2, 3)), {"encoder": "vgg"}, "encoder must be"),
        (np.zeros((2, 3)), {"batch_size": 0}, "batch_size must be"),
        ((np.zeros((3, 2)), [0, 1]), {}, "labels has 2 entries"),
        (np.zeros((2, 5, 6, 7)), {"encoder": "pixels"}, "1, 3 or 4 channels"),
        (np.zeros((2, 3)), {"encoder": lambda x: x[:1]}, r"shape \(1, 3\) for 2 items"),
        (np.zeros((2, 3)), {"encoder": lambda x: x / 0}, "NaN in row 0"),
    ],
)
def test_invalid_source_error_names_cause(source, options, message):
    with pytest.raises(ValueError, match=message):
        otdist.embed(source, **options)
