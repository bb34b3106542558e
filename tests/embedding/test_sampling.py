import numpy as np
import pytest
import torch
from PIL import Image

from otdist._data.sampling import subsample
from otdist._embedding.encoders.encoder import PretrainedEncoder
from otdist._embedding.options import EmbeddingOptions
from otdist._embedding.pipeline import Pipeline
from tests.assertions import assert_near


@pytest.mark.parametrize("kind", ["table", "directory", "archive"])
def test_model_encodes_only_sampled_rows(kind, tmp_path, photos, monkeypatch):
    labels, encoder = np.arange(9) // 6, "inception-fid"
    monkeypatch.setattr(
        "otdist._embedding.encoders.inception.InceptionEncoder._forward",
        lambda _, batches, notes: torch.cat(batches).flatten(1).float(),
    )
    options = {"weights": tmp_path / "weights.safetensors"}
    options["weights"].write_bytes(b"never read")
    if kind == "table":
        (tmp_path / "v.txt").write_text("".join(f"w{i} {i} 1\n" for i in range(9)))
        source, encoder, options = tmp_path / "t.csv", f"glove:{tmp_path}/v.txt", {}
        source.write_text("text,label\n" + "".join(f"w{i},{y}\n" for i, y in enumerate(labels)))
    elif kind == "directory":
        source = tmp_path / "images"
        for i, label in enumerate(labels):
            (source / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(photos[i]).save(source / str(label) / f"{i}.png")
    else:
        np.savez(source := tmp_path / "a.npz", x=photos[:9], y=labels, weights=np.arange(9.0))
    encoded, encode = [], PretrainedEncoder.encode
    monkeypatch.setattr(
        PretrainedEncoder, "encode", lambda *args: encoded.append(rows := encode(*args)) or rows
    )
    pipeline = Pipeline(source, encoder, EmbeddingOptions(seed=3, **options))
    actual, cached = pipeline.read_sample(4), pipeline.read_sample(4)
    assert sum(map(len, encoded)) == 4
    expected = subsample(pipeline.read_embeddings(), 4, 3)
    for rows in (actual, cached):
        assert_near(rows.features, expected.features, 1e-6)
        assert (list(rows.ids), rows.notes) == (list(expected.ids), expected.notes)
        assert rows.labels.tolist() == expected.labels.tolist()
        assert rows.weights.equal(expected.weights)
