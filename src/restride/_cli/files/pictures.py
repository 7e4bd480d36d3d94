"""Pictures, as HWC tensors of the pixels that a viewer would show: upright, and with palettes looked up."""

from __future__ import annotations

import io
import logging
import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from restride._base.dtypes import as_dtype
from restride._base.errors import FileError
from restride._cli.files.region import Region, reason, unreadable
from restride._cli.files.tensors import (
    Contents,
    FileTensor,
    FormatRecord,
    Header,
    Regions,
    in_place,
    name_after,
)
from restride._format.formats import Format

LAYOUT = "HWC"

# Pillow knows more, but some of those hand the file to other programs.
_READABLE = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
_PLAIN_MODES = ("L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_TIFF_BITS_PER_SAMPLE, _TIFF_PLANAR_CONFIGURATION = 258, 284

# For each format, the channel counts that it can be written with in each dtype.
_CHANNELS: dict[str, dict[str, tuple[int, ...]]] = {
    "PNG": {"uint8": (1, 2, 3, 4), "uint16": (1,)},
    "TIFF": {"uint8": (1, 2, 3, 4), "uint16": (1,), "int32": (1,), "float32": (1,)},
    "JPEG": {"uint8": (1, 3)},
    "WEBP": {"uint8": (3, 4)},
    "BMP": {"uint8": (1, 3)},
    "PPM": {"uint8": (1, 3)},
    "PGM": {"uint8": (1,)},
}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True},
}

# Without a handler, Python would print what Pillow logs about a damaged file ahead of the error.
logging.getLogger("PIL").addHandler(logging.NullHandler())


def read(file: IO[bytes], *, as_rgb: bool = False) -> Contents:
    """`as_rgb` drops alpha and repeats grey."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pixels = _decode(file)
    except UnidentifiedImageError:
        raise unreadable(file, f"it is not a picture in any of {', '.join(_READABLE)}") from None
    except Exception as error:  # Pillow's decoders report damage with many types of exception.
        raise unreadable(file, reason(error)) from None
    if as_rgb:
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]
    dtype = as_dtype(pixels.dtype)
    tensor = FileTensor(
        name_after(file),
        dtype,
        pixels.shape,
        FormatRecord(Format(LAYOUT, dtype), dict(zip(LAYOUT, pixels.shape, strict=True))),
        open=in_place(io.BytesIO(pixels.tobytes()), 0, pixels.nbytes),
        is_byte_swapped=not pixels.dtype.isnative,
    )
    return Contents([tensor])


def _decode(file: IO[bytes]) -> NDArray[Any]:
    image = Image.open(file, formats=_READABLE)
    # The further frames of a phone's JPEG are previews and depth maps.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise FileError("it has several frames; save the one you mean as a picture of its own")
    if _has_16_bit_colour(image):
        return _decode_16_bit_colour(file, image)
    pixels = _pixels(image)
    return pixels.astype(np.uint16) if image.mode == "I" and image.format in ("PNG", "PPM") else pixels


def _pixels(image: Image.Image) -> NDArray[Any]:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode not in _PLAIN_MODES:
        image = image.convert("L" if image.mode == "1" else "RGBA" if image.has_transparency_data else "RGB")
    return np.atleast_3d(np.asarray(image))


def _has_16_bit_colour(image: Any) -> bool:
    if image.mode not in ("RGB", "RGBA", "CMYK") or not image.tile:
        return False
    if image.format == "PPM":
        decoder, _, _, arguments = image.tile[0]
        return bool(decoder != "raw" and arguments[-1] > 255)
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(_TIFF_BITS_PER_SAMPLE, ())
    return image.format == "PNG" and _raw_mode(image.tile[0]).endswith(";16B")


def _decode_16_bit_colour(file: IO[bytes], image: Any) -> NDArray[np.uint16]:
    """Pillow keeps only the high byte of each sample. Told the other byte order, it keeps the low one."""
    channels, _, order = _raw_mode(image.tile[0]).partition(";16")
    if channels == "LA":
        return _pixels(_read_as(image, "RGBA")).view(">u2")
    is_planar = image.format == "TIFF" and image.tag_v2.get(_TIFF_PLANAR_CONFIGURATION, 1) != 1
    if channels not in ("RGB", "RGBA", "RGBX") or not order or is_planar:
        raise FileError("its 16-bit colour cannot be read without loss; save it as a PNG")
    is_little = order == "L" or (order == "N" and sys.byteorder == "little")
    high = _pixels(image).astype(np.uint16)
    low = _pixels(_read_as(Image.open(file, formats=_READABLE), f"{channels};16{'B' if is_little else 'L'}"))
    return np.asarray(high << 8 | low)


def _raw_mode(tile: Any) -> str:
    return str(tile[3] if isinstance(tile[3], str) else tile[3][0])


def _read_as(image: Any, raw_mode: str) -> Any:
    def changed(tile: Any) -> Any:
        arguments = raw_mode if isinstance(tile[3], str) else (raw_mode, *tile[3][1:])
        return tile._replace(args=arguments) if hasattr(tile, "_replace") else (*tile[:3], arguments)

    image.tile = [changed(tile) for tile in image.tile]
    return image


def write(
    file: IO[bytes], headers: Sequence[Header], metadata: Mapping[str, str], *, encoding: str
) -> Regions:
    [header] = headers
    height, width, channels = _picture_shape(header)
    if channels not in _CHANNELS[encoding].get(header.dtype.name, ()):
        choices = "; ".join(
            f"{dtype} with C = {' or '.join(map(str, counts))}"
            for dtype, counts in _CHANNELS[encoding].items()
        )
        advice = "; --size C=3 drops a picture's alpha" * (channels == 4 and header.dtype.name == "uint8")
        raise FileError(
            f"the result is {header.dtype} with C = {channels}, but {encoding} takes {choices}{advice}"
        )
    memory = io.BytesIO()
    yield header, Region(memory, 0, header.nbytes)
    pixels = np.frombuffer(memory.getvalue(), header.dtype.to_numpy()).reshape(height, width, channels)
    try:
        image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
        image.save(file, "PPM" if encoding == "PGM" else encoding, **_SAVE_OPTIONS.get(encoding, {}))
    except (ValueError, KeyError, RuntimeError) as error:
        raise FileError(f"cannot encode {width} x {height} pixels as {encoding}: {reason(error)}") from None


def _picture_shape(header: Header) -> tuple[int, ...]:
    assert header.record
    fmt = header.record.format
    is_picture = fmt.is_texture or fmt.layout.endswith(LAYOUT)
    shape = header.shape if is_picture else (*header.shape, 1)
    if len(shape) < 3 or not (is_picture or len(shape) == 3) or math.prod(shape[:-3]) != 1 or 0 in shape:
        raise FileError(
            f"{fmt.layout} of shape {header.shape} is not one picture; convert to HWC, HW or a texture"
        )
    return shape[-3:]
