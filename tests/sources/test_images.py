"""Image content that PIL's default conversions discard, and declared value ranges."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, PngImagePlugin
from torchvision.transforms import v2

import otdist
from tests.assertions import assert_close

TO_FLOAT = v2.Compose([v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)])


def embed_pixels(source, **options):
    return otdist.embed(source, "pixels", device="cpu", **options)


def encode_png_chunk(tag, data, checksum=None):
    checksum = zlib.crc32(tag + data) if checksum is None else checksum
    return struct.pack(">I", len(data)) + tag + data + struct.pack(">I", checksum)


def write_png(path, samples, before=b"", after=b""):
    """Write 16-bit samples, with extra chunks before and after them."""
    height, width, band_count = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[band_count], 0, 0, 0)
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = encode_png_chunk(b"IHDR", header), encode_png_chunk(b"IDAT", zlib.compress(scanlines))
    content = chunks[0] + before + chunks[1] + after + encode_png_chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + content)


def write_tiff(path, samples, order="<", is_compressed=False):
    """Write interleaved RGB samples, with any further band marked as unspecified."""
    height, width, band_count = samples.shape
    data = samples.astype(samples.dtype.newbyteorder(order)).tobytes()
    data = zlib.compress(data) if is_compressed else data
    tags = {256: width, 257: height, 258: 8 * samples.itemsize, 259: 8 if is_compressed else 1}
    tags |= {262: 2, 273: 8, 277: band_count, 278: height, 279: len(data)}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items()]
    if band_count > 3:
        entries.append(struct.pack(f"{order}HHII", 338, 3, band_count - 3, 0))
    header = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(data))
    directory = struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)
    path.write_bytes(header + data + directory)


def write_ppm(path, samples):
    height, width, _ = samples.shape
    path.write_bytes(b"P6 %d %d 65535\n" % (width, height) + samples.astype(">u2").tobytes())


DEEP_WRITERS = {
    "0.png": write_png,
    "0.ppm": write_ppm,
    "little.tif": write_tiff,
    "big.tif": lambda path, samples: write_tiff(path, samples, ">"),
    "deflate.tif": lambda path, samples: write_tiff(path, samples, ">", is_compressed=True),
}


@pytest.mark.parametrize("name", DEEP_WRITERS)
def test_16_bit_color_keeps_its_depth(tmp_path, rng, name):
    samples = rng.integers(0, 4096, (6, 8, 3), np.uint16)
    DEEP_WRITERS[name](tmp_path / name, samples)
    assert_close(embed_pixels(tmp_path).features[0], samples.ravel() / 65535, 0, 1e-7)
    actual = embed_pixels(tmp_path, value_range=(0, 4095))
    assert_close(actual.features[0], samples.ravel() / 4095, 0, 1e-7)
    for transform in (lambda image: image, TO_FLOAT):
        actual = embed_pixels(tmp_path, value_range=(0, 4095), transform=transform)
        assert_close(actual.features[0], samples.ravel() / 4095, 0, 0.501 / 255)
        assert actual.notes == {"reduced to 8 bits": 1}


@pytest.mark.parametrize("band_count", [2, 4])
def test_16_bit_alpha_is_composited(tmp_path, rng, band_count):
    samples = rng.integers(0, 65536, (6, 8, band_count), np.uint16)
    write_png(tmp_path / "0.png", samples)
    alpha = samples[..., -1:] / 65535
    expected = np.broadcast_to(
        samples[..., :-1] / 65535 * alpha + (1 - alpha) * 128 / 255, (6, 8, 3)
    )
    assert_close(embed_pixels(tmp_path).features[0], expected.ravel(), 0, 1e-5)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("level", [0, 255])
def test_shape_stored_in_alpha_stays_visible(tmp_path, mode, level):
    pixels = np.full((4, 4, 4), level, np.uint8)
    pixels[..., 3] = 255 * np.eye(4)
    image = Image.fromarray(pixels).convert(mode)
    image.save(tmp_path / "0.png")
    for source in (tmp_path, [image]):
        for transform in (None, TO_FLOAT)[: 2 if source is tmp_path else 1]:
            actual = embed_pixels(source, channels=1, transform=transform)
            assert_close(actual.features[0] * 255, np.where(np.eye(4), level, 128).ravel(), 0, 1e-3)
            assert actual.notes == {"transparent, composited on gray": 1}


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_fourth_band_is_kept_unless_channels_drops_it(tmp_path, rng, dtype, is_compressed):
    samples = rng.integers(0, np.iinfo(dtype).max, (6, 8, 4), dtype)
    write_tiff(tmp_path / "0.tif", samples, is_compressed=is_compressed)
    expected = samples / np.iinfo(dtype).max
    for source in (tmp_path, samples[None], expected.transpose(2, 0, 1)[None]):
        assert_close(embed_pixels(source).features[0], expected.ravel(), 0, 1e-6)
        actual = embed_pixels(source, channels=3)
        assert_close(actual.features[0], expected[..., :3].ravel(), 0, 1e-6)
        assert actual.notes == {"with the fourth band dropped": 1}


def test_opaque_alpha_band_is_dropped(photos):
    rgba = np.pad(photos, [(0, 0), (0, 0), (0, 0), (0, 1)], constant_values=255)
    actual = embed_pixels(rgba)
    assert actual.features.equal(embed_pixels(photos).features) and not actual.notes
    rgba[-1, 0, 0, 3] = 0
    with pytest.raises(ValueError, match="pass channels=4"):
        embed_pixels(rgba, batch_size=8)
    assert_close(
        embed_pixels(rgba, channels=4, batch_size=8).features, rgba.reshape(40, -1) / 255, 1e-6
    )


def test_three_band_model_rejects_fourth_band(tmp_path, rng):
    (weights := tmp_path / "weights.safetensors").write_bytes(b"never read")
    with pytest.raises(ValueError, match=r"4 channels.*channels=3"):
        otdist.embed(rng.random((2, 4, 6, 6)), "inception", weights=weights)


def test_five_bands_are_rejected(tmp_path):
    write_tiff(tmp_path / "0.tif", np.zeros((6, 8, 5), np.uint8))
    with pytest.raises(ValueError, match=r"0\.tif.*extra bands"):
        embed_pixels(tmp_path)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_frames_option_selects_frames(tmp_path, rng, suffix):
    frames = rng.integers(0, 256, (3, 6, 8), np.uint8)
    first, *others = map(Image.fromarray, frames)
    for directory in "ab":
        (tmp_path / directory).mkdir()
    first.save(tmp_path / f"a/0.{suffix}", save_all=True, append_images=others)
    first.save(tmp_path / f"b/0.{suffix}")
    actual = embed_pixels(tmp_path, frames="all", channels=1, workers=2, batch_size=2)
    assert_close(actual.features * 255, frames[[0, 1, 2, 0]].reshape(4, -1), 0, 1e-3)
    assert actual.ids == [*(f"a/0.{suffix}#{index}" for index in range(3)), f"b/0.{suffix}"]
    assert list(actual.labels) == list("aaab") and not actual.notes
    assert embed_pixels(tmp_path, frames="first").notes == {"reduced to one frame": 1}
    with Image.open(tmp_path / f"a/0.{suffix}") as image:
        assert embed_pixels([image]).notes == {"reduced to one frame": 1}
    if suffix == "tif":
        with pytest.raises(ValueError, match=r"0\.tif has 3 pages; pass frames="):
            embed_pixels(tmp_path)
    else:
        assert embed_pixels(tmp_path).notes == {"reduced to one frame": 1}


def test_tiff_thumbnail_is_not_a_page(tmp_path, photos):
    image = Image.fromarray(photos[0])
    options = {"save_all": True, "append_images": [image.reduce(2)], "tiffinfo": {254: 1}}
    image.save(tmp_path / "0.tif", **options)
    actual = embed_pixels(tmp_path)
    assert actual.features.equal(embed_pixels(photos[:1]).features) and not actual.notes


@pytest.mark.parametrize("position", ["before", "after"])
@pytest.mark.parametrize(
    "chunk",
    [
        (b"iCCP", b"profile\0\0" + zlib.compress(bytes(2_000_000))),
        (b"zTXt", b"workflow\0\0" + zlib.compress(b"a" * 2_000_000)),
        (b"eXIf", b"not a TIFF header"),
        (b"eXIf", b"MM\0*\0\0\0\x08\xff\xff", 0),
        (b"tEXt", b"Raw profile type exif\0\nexif\n3\nnot hexadecimal"),
    ],
    ids=["profile", "text", "exif", "checksum", "raw profile"],
)
def test_large_or_corrupt_metadata_is_ignored(tmp_path, rng, chunk, position):
    samples = rng.integers(0, 65536, (6, 8, 3))
    settings = PngImagePlugin.MAX_TEXT_CHUNK, ImageFile.LOAD_TRUNCATED_IMAGES
    write_png(tmp_path / "0.png", samples, **{position: encode_png_chunk(*chunk)})
    assert_close(embed_pixels(tmp_path).features[0], samples.ravel() / 65535, 0, 1e-7)
    assert settings == (PngImagePlugin.MAX_TEXT_CHUNK, ImageFile.LOAD_TRUNCATED_IMAGES)


def test_orientation_applies_beside_a_corrupt_exif_entry(tmp_path, photos):
    # The entries are the orientation, and a resolution whose type is text.
    entries = struct.pack(">HHIHHHHI4s", 0x0112, 3, 1, 6, 0, 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + entries + bytes(4)
    Image.fromarray(np.rot90(photos[0])).save(tmp_path / "0.webp", exif=exif, lossless=True)
    actual = embed_pixels(tmp_path)
    assert_close(actual.features[0], photos[0].ravel() / 255, 1e-6)
    assert actual.notes == {"with corrupt EXIF data": 1}


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_value_range_applies_on_every_path(tmp_path, rng, dtype):
    samples = rng.integers(0, 17, (1, 6, 8)).astype(dtype)
    Image.fromarray(samples[0]).save(tmp_path / "0.tif")
    pil_images, vectors = [Image.fromarray(samples[0])], samples.reshape(1, -1)
    for source in (tmp_path, samples, pil_images, vectors, iter([(samples[0], 1)])):
        for encoder in ("pixels", torch.nn.Flatten())[: 2 if hasattr(source, "__len__") else 1]:
            actual = otdist.embed(source, encoder, value_range=(0, 16))
            assert_close(actual.features, vectors / 16, 1e-6)


def test_value_range_describes_the_output_of_a_normalizing_transform(tmp_path, photos):
    Image.fromarray(photos[0]).save(tmp_path / "0.png")
    Image.fromarray(photos[1, ..., 0].astype(np.uint16) * 257).save(tmp_path / "1.png")
    transform = v2.Compose([TO_FLOAT, v2.Normalize([0.5], [0.5])])
    actual = embed_pixels(tmp_path, transform=transform, value_range=(-1, 1))
    assert_close(actual.features, embed_pixels(tmp_path).features, 0, 1e-6)
