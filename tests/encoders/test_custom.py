"""What a user's encoder receives, and may return."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import otdist
from tests.assertions import assert_close


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((5, 16, 8, 8, 3), np.uint8),
        ((5, 1, 8, 8, 3), np.uint8),
        ((5, 6, 7, 8), np.uint8),
        ((5, 30, 22, 3), np.float32),
        ((5, 1, 7), np.float64),
    ],
)
def test_array_keeps_its_axes_and_values(rng, shape, dtype):
    array, batches = rng.integers(0, 256, shape).astype(dtype), []
    for source in (array, list(zip(array, range(5), strict=True))):
        otdist.embed(source, lambda batch: batches.append(batch) or batch, device="cpu")
        assert batches.pop().equal(torch.from_numpy(array))


def test_value_range_scales_video(rng):
    video = rng.integers(0, 4096, (2, 5, 8, 8, 3))
    actual = otdist.embed(video, nn.Identity(), value_range=(0, 4095))
    assert_close(actual.features, video.reshape(2, -1) / 4095, 1e-6)


@pytest.mark.parametrize("module_dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.uint8, np.int64, bool])
def test_input_is_cast_to_the_parameters_dtype(rng, module_dtype, dtype, device):
    x, module = rng.integers(0, 9, (5, 3)).astype(dtype), nn.Linear(3, 2).to(device, module_dtype)
    expected = module(torch.from_numpy(x).to(device, module_dtype))
    assert otdist.embed(x, module).features.to(device).equal(expected)
    assert not module._forward_pre_hooks


def test_indices_stay_integers(rng):
    tokens = torch.from_numpy(rng.integers(0, 9, (5, 4)))
    module = nn.Sequential(nn.EmbeddingBag(9, 3), nn.Linear(3, 2))
    assert otdist.embed(tokens, module).features.equal(module(tokens))


@pytest.mark.parametrize("container", [list, tuple])
@pytest.mark.parametrize("batch_size", [1, 5])
def test_one_feature_map_is_unwrapped(container, batch_size):
    x = torch.rand(6, 3, 2, 2)
    actual = otdist.embed(x, lambda batch: container([batch]), batch_size=batch_size)
    assert actual.features.equal(x.flatten(1))


@pytest.mark.parametrize("batch_size", [1, 2, 6])
def test_several_feature_maps_are_rejected(batch_size):
    with pytest.raises(ValueError, match="must return one tensor"):
        otdist.embed(torch.rand(6, 3, 2, 2), lambda batch: [batch, batch], batch_size=batch_size)


@pytest.mark.parametrize("options", [{}, {"size": 4}, {"value_range": (0, 1)}])
def test_in_place_encoder_leaves_the_source_unchanged(options):
    x = torch.rand(6, 3, 4, 4)
    expected = x.clone()
    for source in (x, x.numpy(), list(zip(x, range(6), strict=True))):
        otdist.embed(source, torch.Tensor.zero_, **options)
        assert x.equal(expected)
    otdist.embed(otdist.Embeddings(x.flatten(1)), torch.Tensor.zero_)
    assert x.equal(expected)


def test_in_place_transform_leaves_pil_images_unchanged():
    images = [Image.new("RGB", (8, 8))]
    for source in (images, (images, [0])):
        assert (
            otdist.embed(
                source, "pixels", transform=lambda image: image.thumbnail((2, 2)) or image
            ).dim
            == 12
        )
        assert images[0].size == (8, 8)


def test_transform_may_reuse_its_output():
    x, buffer = torch.rand(6, 3), torch.empty(3)
    assert otdist.embed(x, transform=buffer.copy_).features.equal(x)
