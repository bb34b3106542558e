import numpy as np
import pytest
from PIL import Image

import otdist
from tests.assertions import assert_close


def embed_pixels(source, **options):
    return otdist.embed(source, "pixels", device="cpu", **options)


def test_every_image_mode_is_decoded_correctly(tmp_path, photos):
    color, gray = photos[0], photos[0, :, :, 0]
    image, as_rgb = Image.fromarray(color), np.stack([gray] * 3, -1)
    palette = image.quantize(64)
    exif = Image.Exif()
    exif[0x0112] = 6  # Rotate 90 degrees clockwise for display.
    files = {
        "plain.PNG": (image, color, {}),
        "photo.JPEG": (image, color, {"quality": 100, "subsampling": 0}),
        "gray.png": (Image.fromarray(gray), as_rgb, {}),
        "alpha.png": (image.convert("RGBA"), color, {}),
        "palette.png": (palette, np.array(palette.convert("RGB")), {"transparency": 255}),
        "cmyk.jpg": (image.convert("CMYK"), color, {"quality": 100}),
        "16_bit.png": (Image.fromarray(gray.astype(np.uint16) * 257), as_rgb, {}),
        "16_bit.pgm": (Image.fromarray(gray.astype(np.uint16) * 257), as_rgb, {}),
        "rotated.png": (Image.fromarray(np.rot90(color)), color, {"exif": exif}),
        "wrong_suffix.jpg": (image, color, {"format": "PNG"}),
    }
    for name, (file_image, _, options) in files.items():
        file_image.save(tmp_path / name, **options)
    for name in (".DS_Store", "._plain.PNG", "README.txt"):
        (tmp_path / name).write_text("not an image")
    actual = embed_pixels(tmp_path, batch_size=3)
    assert (actual.ids, actual.labels, actual.notes) == (sorted(files), None, {"skipped": 3})
    for name, row in zip(actual.ids, actual.features, strict=True):
        is_lossy = name in ("photo.JPEG", "cmyk.jpg")
        assert_close(row, files[name][1].ravel() / 255, 0, 0.02 if is_lossy else 1e-6)


def test_subdirectories_are_classes_and_sizes_may_differ(tmp_path, photos):
    for name, width in (("cat/a.png", 28), ("cat/deep/b.png", 40), ("dog/c.png", 16)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (width, 20), width).save(tmp_path / name)
    (tmp_path / "dog" / "loop").symlink_to(tmp_path)
    actual = embed_pixels(tmp_path, size=8)
    assert list(actual.labels) == ["cat", "cat", "dog"]
    assert_close(actual.features * 255, np.repeat([[28], [40], [16]], 64, 1), 1e-5)
    with pytest.raises(ValueError, match="pass size="):
        embed_pixels(tmp_path, batch_size=1)


@pytest.mark.parametrize("workers", [0, 2])
def test_truncated_image_error_names_file(tmp_path, photos, workers):
    for i in range(4):
        Image.fromarray(photos[i]).save(tmp_path / f"{i}.jpg")
    (tmp_path / "2.jpg").write_bytes((tmp_path / "2.jpg").read_bytes()[:-150])
    with pytest.raises(ValueError, match=r"^\S*2\.jpg cannot be read as an image"):
        embed_pixels(tmp_path, workers=workers, batch_size=1)


def test_empty_directory_error_lists_formats(tmp_path):
    with pytest.raises(
        ValueError, match=rf"{tmp_path.name} contains no supported files.*\.png.*\.wav"
    ):
        otdist.embed(tmp_path)


def test_oversized_image_is_rejected_from_its_header(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 13000 13000 255 ")
    with pytest.raises(ValueError, match="over the limit of 150,000,000 pixels"):
        embed_pixels(tmp_path)
