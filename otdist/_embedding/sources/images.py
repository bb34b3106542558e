"""Decoding of image files, and conversion of PIL images to grayscale or RGB."""

import functools
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile, ImageOps, PngImagePlugin
from PIL.ExifTags import Base as Tag

from otdist._runtime.errors import MissingFileError

# Only these PIL decoders run, whatever the suffix. Some others start external programs.
_SUFFIXES_BY_FORMAT = {
    "JPEG": (".jpg", ".jpeg", ".jfif"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "PPM": (".pgm", ".ppm", ".pbm", ".pnm"),
}
IMAGE_SUFFIXES: tuple[str, ...] = sum(_SUFFIXES_BY_FORMAT.values(), ())
# The formats that can store several frames as content. The extra frames of a JPEG are previews.
MULTI_FRAME_FORMATS = ("TIFF", "GIF", "PNG", "WEBP", "AVIF")

_DEEP_GRAYSCALE_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_GRAYSCALE_MODES = ("1", "L", "LA", "La", *_DEEP_GRAYSCALE_MODES)
# This many RGB pixels convert to 1.8 GB of float32.
_MAX_PIXELS = 150_000_000
# Bounds the memory of a PNG file's decompressed text and color profile. PIL's limit is 1 MiB.
_MAX_METADATA_BYTES = 256 << 20
# Both black and white shapes stay visible on middle gray, unlike on white or on black.
_BACKGROUND_LEVEL = 128
_TRANSPARENCY_NOTE = "transparent, composited on gray"
_FRAMES_NOTE = "reduced to one frame"
# The bits of a TIFF page's NewSubfileType that mark a thumbnail or a mask of another page.
_AUXILIARY_PAGE_BITS = 0b101
_OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_DETAILS_KEY = "otdist"


@dataclass
class _Details:
    """What a file contains beyond its PIL image. It is stored in the image's ``info``."""

    name: str
    page_count: int = 1
    samples: np.ndarray | None = None  # (h, w, c), if PIL has no mode for their depth or bands
    notes: list[str] = field(default_factory=list)


def read_image(file: Path | IO[bytes], name: str, frame: int | None = None) -> Image.Image:
    """Return one frame, by default the first, with its EXIF orientation applied."""
    details = _Details(name)
    with _open_image(file, name) as image:
        if frame is None and _has_other_frames(image):
            page_count = len(_list_frames(image)) if image.format == "TIFF" else None
            details.page_count = page_count or 1
            details.notes += [] if page_count == 1 else [_FRAMES_NOTE]
        _seek_frame(image, frame)
        if _get_sample_bits(image) > 8 or _has_extra_bands(image):
            details.samples = _decode_samples(image, file, name, frame)
        _load_upright(image, details.notes)
        image.info[_DETAILS_KEY] = details
        return image


def read_image_shape(file: Path | IO[bytes], name: str) -> tuple[int, int, int]:
    """Return ``(c, h, w)`` from the header."""
    with _open_image(file, name) as image:
        band_count = 4 if _has_extra_bands(image) else 1 if image.mode in _GRAYSCALE_MODES else 3
        return band_count, image.height, image.width


def read_frame_indices(file: Path | IO[bytes], name: str) -> list[int]:
    with _open_image(file, name) as image:
        return _list_frames(image) if _has_other_frames(image) else [0]


@contextmanager
def _open_image(file: Path | IO[bytes], name: str) -> Iterator[Any]:
    """Yield the image with only its header read, and raise errors that name the file."""
    # PIL's options are module attributes, so they are restored on exit.
    limits = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
    allows_truncation = ImageFile.LOAD_TRUNCATED_IMAGES
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = _MAX_METADATA_BYTES
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ImageFile.LOAD_TRUNCATED_IMAGES = True  # In a header, this skips corrupt metadata.
            with Image.open(file, formats=_list_formats()) as image:
                ImageFile.LOAD_TRUNCATED_IMAGES = False
                yield _seek_frame(image, None)
    except Image.DecompressionBombError:
        raise ValueError(f"{name} is over the limit of {_MAX_PIXELS:,} pixels") from None
    except (FileNotFoundError, NotADirectoryError) as error:
        raise MissingFileError(f"{name}: No such file or directory") from error
    except (OSError, SyntaxError, ValueError, EOFError, TypeError, IndexError) as error:
        raise ValueError(f"{name} cannot be read as an image: {error}") from error
    finally:
        PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY = limits
        ImageFile.LOAD_TRUNCATED_IMAGES = allows_truncation


@functools.cache
def _list_formats() -> list[str]:
    """Return the accepted formats that this build of PIL has."""
    Image.init()
    return [name for name in _SUFFIXES_BY_FORMAT if name in Image.OPEN]


def _seek_frame(image: Any, frame: int | None) -> Any:
    if frame:
        image.seek(frame)
    if image.width * image.height > _MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _has_other_frames(image: Any) -> bool:
    return image.format in MULTI_FRAME_FORMATS and image.is_animated


def _list_frames(image: Any) -> list[int]:
    """Return the frame indices, without the thumbnails, pyramid levels and masks of a TIFF file."""
    if image.format != "TIFF":
        return list(range(image.n_frames))
    indices = []
    for index in range(image.n_frames):
        image.seek(index)
        if not (index and image.tag_v2.get(Tag.NewSubfileType, 0) & _AUXILIARY_PAGE_BITS):
            indices.append(index)
    image.seek(0)
    return indices


def _load_upright(image: Any, notes: list[str]) -> None:
    image.load()
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # PIL's EXIF parser and writer raise many types for a corrupt block.
        notes.append("with corrupt EXIF data")


def _get_sample_bits(image: Any) -> int:
    """Return the bits per sample of a color image that is not loaded yet, and 8 for any other."""
    if image.mode in _GRAYSCALE_MODES or not image.tile:
        return 8
    if image.format == "TIFF":
        return 8 if image.mode == "P" else max(image.tag_v2[Tag.BitsPerSample])
    if image.format == "PPM" and image.tile[0].codec_name != "raw":
        return image.tile[0].args[-1].bit_length()
    return 16 if image.format == "PNG" and ";16" in image.tile[0].args else 8


def _has_extra_bands(image: Any) -> bool:
    """Return True for a TIFF file with bands that are not alpha, which PIL would discard."""
    is_tiff = image.format == "TIFF"
    return is_tiff and image.tag_v2.get(Tag.SamplesPerPixel, 1) > len(image.getbands())


def _decode_samples(image: Any, file: Path | IO[bytes], name: str, frame: int | None) -> np.ndarray:
    """Return every band at full depth. PIL's color modes hold three 8-bit bands and alpha."""
    codec, _, offset, arguments = image.tile[0]
    if codec == "ppm":
        image.fp.seek(offset)
        samples = np.frombuffer(image.fp.read(6 * image.width * image.height), ">u2")
        samples = samples.reshape(image.height, image.width, 3) * (65535 / arguments[-1])
        return samples.round().astype(np.uint16)

    def decode(pattern: str, replacement: Any) -> np.ndarray:
        """Decode the frame again, with a substitution in the raw mode of each tile."""

        def substitute(arguments: Any) -> Any:
            if isinstance(arguments, str):
                return re.sub(pattern, replacement, arguments.replace("RGBX", "RGBA"))
            return substitute(arguments[0]), *arguments[1:]

        with _open_image(file, name) as copy:
            _seek_frame(copy, frame)
            copy._mode = "RGBA" if _has_extra_bands(copy) else copy.mode
            copy.tile = [tile._replace(args=substitute(tile.args)) for tile in copy.tile]
            _load_upright(copy, [])
            return np.array(copy)

    raw_mode = arguments if isinstance(arguments, str) else arguments[0]
    if raw_mode == "LA;16B":
        return decode(".+", "RGBA").view(">u2")[..., [0, 0, 0, 1]].astype(np.uint16)
    is_planar = image.format == "TIFF" and image.tag_v2.get(Tag.PlanarConfiguration) == 2
    is_supported = re.fullmatch(r"RGBX|(R|RGB[AX]?);16[BLN]", raw_mode)
    if not is_supported or (is_planar and (codec == "libtiff" or _has_extra_bands(image))):
        raise ValueError(
            f"its 16-bit samples or extra bands cannot be decoded in this layout ({raw_mode}); "
            "save it with at most 4 interleaved RGB bands, or pass the images as an array"
        )
    samples = decode("^", "")
    if ";16" not in raw_mode:
        return samples
    # PIL keeps the high byte of each sample, so the opposite byte order gives the low byte.
    low_bytes = decode("[BLN]$", lambda order: _OPPOSITE_BYTE_ORDERS[order[0]])
    return samples.astype(np.uint16) << 8 | low_bytes


def check_single_page(image: Image.Image) -> None:
    """Reject a TIFF stack, whose pages may be rows, bands, or slices of one volume."""
    details = image.info.get(_DETAILS_KEY)
    if details is not None and details.page_count > 1:
        raise ValueError(
            f"{details.name} has {details.page_count} pages; pass frames='all' (--frames all) for "
            "one row per page of each file in a directory, or frames='first'"
        )


def _is_multi_frame(image: Image.Image) -> bool:
    """Return True if an image that the user opened, or its copy, has other frames."""
    try:
        return image.info.get(_FRAMES_NOTE) or _has_other_frames(image)
    except ValueError:  # A closed GIF file cannot be searched for a second frame.
        return False


def copy_image(image: Image.Image) -> Image.Image:
    copied = image.copy()
    if _is_multi_frame(image):
        copied.info[_FRAMES_NOTE] = True
    return copied


def normalize_image(image: Any, notes: Counter[str]) -> Image.Image:
    """Return an opaque grayscale or RGB image, and count the conversions in ``notes``."""
    if (details := image.info.get(_DETAILS_KEY)) is None:
        notes[_FRAMES_NOTE] += _is_multi_frame(image)
    elif details.notes:
        notes.update(details.notes)
    mode = "L" if image.mode in _GRAYSCALE_MODES else "RGB"
    has_samples = details is not None and details.samples is not None
    if image.mode in _DEEP_GRAYSCALE_MODES or (has_samples and image.mode == mode):
        return image
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode)
    rgba = image.convert("LA" if image.mode == "La" else "RGBA").convert("RGBA")
    is_transparent = rgba.getextrema()[3][0] < 255
    notes[_TRANSPARENCY_NOTE] += is_transparent
    opaque = Image.new("RGB", image.size, (_BACKGROUND_LEVEL,) * 3)
    opaque.paste(rgba, mask=rgba)
    if has_samples:
        colors, alpha = details.samples[..., :3], details.samples[..., 3:] / 65535
        samples = (colors * alpha + _BACKGROUND_LEVEL * 257 * (1 - alpha)).round()
        opaque.info[_DETAILS_KEY] = _Details(details.name, samples=samples.astype(np.uint16))
    return opaque if mode == "RGB" else opaque.convert(mode)


def get_extended_samples(image: Image.Image) -> np.ndarray | None:
    """Return the samples of a normalized image if they are not 8-bit grayscale or RGB."""
    if image.mode in _DEEP_GRAYSCALE_MODES:
        return np.array(image)
    return getattr(image.info.get(_DETAILS_KEY), "samples", None)


def is_from_file(image: Image.Image) -> bool:
    """Return True for a result of :func:`read_image`."""
    return _DETAILS_KEY in image.info
