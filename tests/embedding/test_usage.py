"""Options that apply to no input, and a value range for each input."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset

import otdist


@pytest.fixture
def sources(tmp_path, photos):
    (tmp_path / "images").mkdir()
    for index in range(3):
        Image.fromarray(photos[index]).save(tmp_path / "images" / f"{index}.png")
    np.save(tmp_path / "x.npy", np.eye(3))
    otdist.embed(photos, "pixels", size=2).save(tmp_path / "saved.safetensors")
    return {
        "directory": (tmp_path / "images", "pixels"),
        "npy": (tmp_path / "x.npy", None),
        "saved": (tmp_path / "saved.safetensors", None),
        "pairs": (list(zip(photos, range(40), strict=True)), "pixels"),
        "text": (["a", "b"], lambda texts: np.eye(2)),
        "vectors": (np.eye(3), torch.neg),
    }


@pytest.mark.parametrize(
    ("source", "option", "value"),
    [
        ("directory", "column", "photo"),
        ("directory", "label_column", "class"),
        ("directory", "sample_rate", 8000),
        ("directory", "precision", "float16"),
        ("directory", "value_range", (-1, 1)),
        ("npy", "column", "x"),
        ("npy", "value_range", (0, 1)),
        ("npy", "size", 2),
        ("saved", "size", 2),
        ("saved", "label_column", "y"),
        ("pairs", "column", "image"),
        ("pairs", "frames", "all"),
        ("text", "size", 2),
        ("text", "value_range", (0, 1)),
        ("vectors", "channels", 1),
    ],
)
def test_inapplicable_option_is_rejected(sources, source, option, value):
    data, encoder = sources[source]
    with pytest.raises(ValueError, match=f"{option} does not apply to"):
        otdist.embed(data, encoder, **{option: value})
    with pytest.raises(ValueError, match=f"{option} does not apply to .* or "):
        otdist.compare_datasets(data, data, encoder=encoder, **{option: value})


def compute_frechet(a, b, **options):
    return otdist.compare_datasets(a, b, "frechet", "pixels", floor=False, **options)[
        "frechet"
    ].value


def test_option_may_apply_to_one_of_several_inputs(sources, photos):
    assert compute_frechet(sources["saved"][0], photos, size=2) < 1e-9


@pytest.mark.parametrize("value_range", [(-1, 1), (0, 1), (0, 4095)])
def test_shared_range_leaves_8_bit_images_unchanged(photos, value_range):
    low, high = value_range
    generated = photos / 255 * (high - low) + low
    assert compute_frechet(photos, generated, size=2, value_range=value_range) < 1e-9


def test_each_input_has_its_own_range(photos):
    real, generated = photos / 255, photos / 127.5 - 1
    for value_range in ([(0, 1), (-1, 1)], (None, (-1, 1)), {"b": (-1, 1)}):
        assert compute_frechet(real, generated, size=2, value_range=value_range) < 1e-9
    for source in (real, iter([real[:8], real[8:]])):
        with pytest.raises(ValueError, match=r"a has values in 0\.\.1.*its own range"):
            compute_frechet(source, generated, value_range=(-1, 1))
    with pytest.raises(ValueError, match="value_range names c, but the inputs are a, b"):
        compute_frechet(real, generated, value_range={"c": (-1, 1)})
    with pytest.raises(ValueError, match="value_range has 1 entries for 2 inputs"):
        compute_frechet(real, generated, value_range=[(-1, 1)])
    with pytest.raises(ValueError, match=r"^b: images have values from -1"):
        compute_frechet(real, generated)


def test_callable_gets_the_same_axes_from_every_input(photos):
    arguments = photos[:, :4, :4], photos[:, :4, :4] / 255, "frechet", torch.nn.Flatten()
    with pytest.raises(ValueError, match="b with its axes unchanged; pass value_range="):
        otdist.compare_datasets(*arguments)
    assert otdist.compare_datasets(*arguments, value_range=(0, 1))["frechet"].value < 1e-9


def test_inspecting_a_random_stream_repeats_no_rows():
    class RandomImages(IterableDataset):
        def __iter__(self):
            return (torch.rand(1, 2, 2) * 2 - 1 for _ in range(100))

    actual = otdist.embed(RandomImages(), "pixels", value_range=(-1, 1))
    assert len(actual.features.unique(dim=0)) == 100
