import random
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import otdist
from benchmarks import reference
from otdist._embedding.options import EmbeddingKeywords, EmbeddingOptions
from otdist._embedding.pipeline import Pipeline
from otdist._embedding.stream import EmbeddingStream
from tests.assertions import assert_close


def add_noise(image):
    return image / 512 + (torch.rand(()) + np.random.rand() + random.random()) / 6


def test_seeded_transform_is_independent_of_batch_size_and_workers(photos):
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    runs = [
        otdist.embed(photos, "pixels", transform=add_noise, **options).features
        for options in ({}, {"batch_size": 7, "workers": 2}, {"seed": 1})
    ]
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all() and before[2] == random.getstate()


def test_transform_receives_pil_for_files_and_cannot_modify_input(photos, tmp_path):
    Image.fromarray(photos[0]).save(tmp_path / "0.png")
    flip = v2.Compose([v2.RandomHorizontalFlip(1), v2.PILToTensor()])
    for source in (tmp_path, photos[:1]):
        actual = otdist.embed(source, "pixels", transform=flip)
        assert_close(actual.features[0], photos[0, :, ::-1].ravel() / 255, 1e-6)
    images = photos.copy()
    otdist.embed(images, "pixels", transform=torch.Tensor.zero_)
    assert (images == photos).all()


def test_module_runs_in_eval_mode_and_its_state_is_restored(photos, device):
    layers = torch.nn.Conv2d(3, 4, 5), torch.nn.BatchNorm2d(4), torch.nn.Dropout()
    model = torch.nn.Sequential(*layers).to(device)
    layers[0].eval()
    actual = otdist.embed(photos, model)
    assert [layer.training for layer in layers] == [False, True, True]
    assert not layers[1].running_mean.any() and not actual.features.requires_grad
    expected = model.eval()(torch.from_numpy(photos).permute(0, 3, 1, 2).to(device) / 255)
    assert_close(actual.features, expected.flatten(1), 0, 1e-5 if device == "cpu" else 1e-2)


def test_batches_stream_lazily_with_their_ids():
    consumed = []

    def generate_batches():
        for i in range(100):
            consumed.append(i)
            yield torch.full((3, 2), float(i))

    batches = otdist.embed_batches(generate_batches())
    assert [list(next(batches).ids) for _ in range(2)] == [[0, 1, 2], [3, 4, 5]]
    assert len(consumed) <= 3
    assert torch.is_grad_enabled()


def test_progress_is_shown_on_request(photos, capsys, monkeypatch):
    monkeypatch.setattr("otdist._runtime.terminal.LOG_SECONDS", 0)
    otdist.embed(photos, "pixels")
    assert capsys.readouterr() == ("", "")
    otdist.embed(photos, "pixels", batch_size=20, progress=True)
    assert "Encoding 40 items of source: 50%" in capsys.readouterr().err


def test_summary_retains_bounded_number_of_batches(rng, monkeypatch):
    x, live_batches, live_counts = rng.normal(size=(20_000, 3)), weakref.WeakSet(), []
    encode_batches = EmbeddingStream.encode_batches

    def record_batches(stream):
        for batch in encode_batches(stream):
            live_batches.add(batch)
            live_counts.append(len(live_batches))
            yield batch

    monkeypatch.setattr(EmbeddingStream, "encode_batches", record_batches)
    summary = Pipeline(iter(np.split(x, 100)), None, EmbeddingOptions()).read_summary()
    assert summary.count == 20_000 and max(live_counts) < 15
    assert_close(otdist.frechet_distance(summary, x[:50]), reference.frechet(x, x[:50]), 1e-9)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_saved_files_keep_ids_and_provenance(tmp_path, photos, suffix):
    paths = [tmp_path / f"{i}.png" for i in range(3)]
    for path, photo in zip(paths, photos, strict=False):
        Image.fromarray(photo).save(path)
    actual = otdist.embed(paths, "pixels", size=2)
    actual.save(tmp_path / f"rows{suffix}")
    assert otdist.load(tmp_path / f"rows{suffix}").ids == list(map(str, paths))
    otdist.Gaussian.fit(actual).save(tmp_path / f"stats{suffix}")
    actual.provenance = {"encoder": "other"}
    for name in ("rows", "stats"):
        with pytest.raises(ValueError, match="made by pixels but b by other"):
            otdist.frechet_distance(otdist.load(tmp_path / f"{name}{suffix}"), actual)


@pytest.mark.parametrize("function", [otdist.embed, otdist.embed_batches, otdist.fid])
def test_unknown_option_error_lists_valid_options(function):
    with pytest.raises(TypeError, match=r"unknown option 'batchsize'.* batch_size, cache"):
        function(np.eye(2), None, batchsize=2)


def test_keyword_annotations_match_option_fields():
    assert EmbeddingKeywords.__annotations__ == EmbeddingOptions.__annotations__


def test_precomputed_rows_are_split_into_batches():
    batches = otdist.embed_batches(otdist.Embeddings(np.eye(5), list("abcde")), batch_size=3)
    assert [list(batch.labels) for batch in batches] == [["a", "b", "c"], ["d", "e"]]
