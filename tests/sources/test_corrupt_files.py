"""Truncated files, and files whose suffix does not match their format."""

import gzip

import duckdb
import numpy as np
import pytest
from PIL import Image

import otdist

IMAGE_FORMATS = ["png", "jpg", "bmp", "gif", "tif", "webp", "ppm"]
AUDIO_FORMATS = ["wav", "flac", "ogg", "mp3", "aiff"]
OTHER_FORMATS = ["npy", "npz", "safetensors", "parquet", "json", "csv.gz", "jsonl.gz", "txt.gz"]


def write_sample(path, file_format):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 3))
    if file_format in IMAGE_FORMATS:
        Image.fromarray(rng.integers(256, size=(40, 40, 3), dtype=np.uint8)).save(path)
    elif file_format in AUDIO_FORMATS:
        pytest.importorskip("soundfile").write(path, rng.normal(size=48_000) / 9, 16_000)
    elif file_format == "npy":
        np.save(path, x)
    elif file_format in ("npz", "safetensors"):
        otdist.Embeddings(x).save(path)
    elif file_format == "txt.gz":
        path.write_bytes(gzip.compress("\n".join(map(str, x)).encode()))
    else:
        copy_formats = {"json": "json, ARRAY true", "jsonl.gz": "json", "csv.gz": "csv"}
        copy_format = copy_formats.get(file_format, file_format)
        rows = "SELECT sin(i) AS u, cos(i) AS v FROM range(400) t(i)"
        duckdb.execute(f"COPY ({rows}) TO ? (FORMAT {copy_format})", [str(path)])


def read_features(path):
    def encoder(batch):
        return [[len(text)] for text in batch] if isinstance(batch, list) else batch

    is_media = path.suffix[1:] in IMAGE_FORMATS + AUDIO_FORMATS
    return otdist.embed(path.parent if is_media else path, encoder).features


@pytest.mark.parametrize("file_format", IMAGE_FORMATS + AUDIO_FORMATS + OTHER_FORMATS)
def test_truncated_file_error_names_file(tmp_path, file_format):
    write_sample(path := tmp_path / f"sample.{file_format}", file_format)
    assert read_features(path).numel() >= 400
    content = path.read_bytes()
    for length in (0, 20, len(content) // 2, len(content) * 9 // 10):
        path.unlink()
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=f"sample.{file_format}"):
            read_features(path)


def test_audio_of_unknown_length_is_not_treated_as_truncated(tmp_path):
    """A program that writes to a pipe cannot seek back to store the length."""
    write_sample(path := tmp_path / "sample.wav", "wav")
    expected, content = read_features(path), path.read_bytes()
    path.write_bytes(content[:4] + b"\xff" * 4 + content[8:40] + b"\xff" * 4 + content[44:])
    assert read_features(path).equal(expected)


@pytest.mark.parametrize(
    ("file_format", "suffix", "is_readable"),
    [
        ("png", "jpg", True),
        ("flac", "wav", True),
        ("npz", "npy", True),
        ("npy", "csv", True),
        ("csv.gz", "csv", True),
        ("wav", "png", False),
        ("png", "wav", False),
        ("png", "npz", False),
        ("parquet", "csv", False),
        ("parquet", "txt", False),
        ("json", "parquet", False),
        ("csv.gz", "jsonl", False),
    ],
)
def test_wrong_suffix_gives_same_rows_or_error(tmp_path, file_format, suffix, is_readable):
    if suffix in AUDIO_FORMATS:
        pytest.importorskip("soundfile")
    write_sample(path := tmp_path / f"sample.{file_format}", file_format)
    expected = read_features(path).clone()
    path = path.rename(tmp_path / f"other.{suffix}")
    if is_readable:
        assert read_features(path).equal(expected)
    else:
        with pytest.raises(ValueError, match=f"other.{suffix}") as raised:
            read_features(path)
        assert "SELECT" not in str(raised.value)
