import errno

import pytest
import torch

import otdist
from otdist._embedding.encoders.glove import GloveEncoder
from otdist._embedding.options import EmbeddingOptions
from otdist._embedding.pipeline import Pipeline, embed_to_file
from otdist._io import safetensors


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Embed 10 lines in shards of 3, and return the lines that reached the encoder."""
    (tmp_path / "vectors").write_text("".join(f"w{i} {i}\n" for i in range(12)))
    (tmp_path / "t.csv").write_text(
        "text,label\n" + "".join(f"w{i},c{i // 4}\n" for i in range(10))
    )
    forward = GloveEncoder._forward

    def save_table(interrupt_at=None, half=False):
        encoded = []

        def record_forward(self, texts, notes):
            if interrupt_at in texts:
                raise KeyboardInterrupt
            encoded.extend(texts)
            return forward(self, texts, notes)

        monkeypatch.setattr(GloveEncoder, "_forward", record_forward)
        pipeline = Pipeline(
            tmp_path / "t.csv", f"glove:{tmp_path}/vectors", EmbeddingOptions(batch_size=2)
        )
        embed_to_file(pipeline, tmp_path / "out", half=half, shard_rows=3)
        return encoded

    return save_table


@pytest.mark.parametrize("half", [False, True])
def test_interrupted_run_resumes_from_incomplete_shard(save, tmp_path, half):
    with pytest.raises(KeyboardInterrupt):
        save("w8", half)
    assert not (tmp_path / "out").exists()
    assert save(half=half) == ["w6", "w7", "w8", "w9"]
    actual = otdist.load(tmp_path / "out")
    assert actual.features[:, 0].tolist() == list(actual.ids) == list(range(10))
    assert list(actual.labels) == [f"c{i // 4}" for i in range(10)]
    assert actual.features.dtype == (torch.float16 if half else torch.float32)
    assert not (tmp_path / "out.parts").exists()


def test_shards_of_different_input_are_not_reused(save, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        save("w8")
    (tmp_path / "t.csv").write_text((tmp_path / "t.csv").read_text().replace("w0", "w11"))
    assert len(save()) == 10
    assert otdist.load(tmp_path / "out").features[0, 0] == 11


@pytest.mark.parametrize(("write_count", "remaining_rows"), [(7, 4), (13, 0)])
def test_full_disk_leaves_earlier_shards_complete(
    save, tmp_path, monkeypatch, write_count, remaining_rows
):
    get_raw_bytes, allowed_writes = safetensors.get_raw_bytes, iter(range(write_count))

    def fail_when_full(tensor):
        if next(allowed_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return get_raw_bytes(tensor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(safetensors, "get_raw_bytes", fail_when_full)
        save()
    assert all(len(otdist.load(path)) for path in (tmp_path / "out.parts").iterdir())
    assert len(save()) == remaining_rows


def test_float16_overflow_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="float16"):
        embed_to_file(
            Pipeline(torch.full((2, 2), 1e5), None, EmbeddingOptions()), tmp_path / "out", half=True
        )
