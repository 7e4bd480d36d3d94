"""Pictures, as HWC tensors of the pixels that a viewer would show: upright, and with palettes looked up."""

from __future__ import annotations

import io
import logging
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from restride._base.dtypes import DTYPES, FLOAT32, UINT8, DType, as_dtype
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
from restride._format.formats import Format, storage_of

LAYOUT = "HWC"

# Pillow knows more, but some of those hand the file to other programs.
_READABLE = ("PNG", "JPEG", "BMP", "WEBP", "GIF", "PPM")
_TIFF_MAGIC = (b"II", b"MM")
_PLAIN_MODES = ("L", "LA", "RGB", "RGBA", "I", "F")
# For each EXIF orientation, the dimensions to flip. From 5 on, rows and columns are swapped first.
_FLIPS = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}

# For each format, the channel counts that it can be written with in each dtype. TIFF takes any.
_CHANNELS: dict[str, dict[str, tuple[int, ...]]] = {
    "PNG": {"uint8": (1, 2, 3, 4), "uint16": (1, 2, 3, 4)},
    "JPEG": {"uint8": (1, 3)},
    "WEBP": {"uint8": (3, 4)},
    "BMP": {"uint8": (1, 3)},
    "PPM": {"uint8": (1, 3), "uint16": (1,)},
    "PGM": {"uint8": (1,), "uint16": (1,)},
}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True},
}

# Without a handler, Python would print what these log about a damaged file ahead of the error.
for _library in ("PIL", "imagecodecs", "tifffile"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


def pixels_of(file: IO[bytes]) -> NDArray[Any]:
    """Upright, as HWC."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _upright(*_decode(file))
    except UnidentifiedImageError:
        raise unreadable(file, f"it is not a picture in any of {', '.join(_READABLE)}, TIFF") from None
    except Exception as error:  # Decoders report damage with many types of exception.
        raise unreadable(file, reason(error)) from None


def read(file: IO[bytes], *, as_rgb: bool = False) -> Contents:
    """`as_rgb` drops alpha and repeats grey."""
    pixels = pixels_of(file)
    if as_rgb and pixels.shape[2] <= 4:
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


def _decode(file: IO[bytes]) -> tuple[NDArray[Any], Any]:
    """The pixels as they are stored, and their EXIF orientation."""
    is_tiff = file.read(2) in _TIFF_MAGIC
    file.seek(0)
    if is_tiff:
        from restride._cli.files import tiff

        return tiff.decode(file)
    # This reads only the header, and refuses too many pixels for both decoders below.
    image: Image.Image = Image.open(file, formats=_READABLE)
    # The further frames of a phone's JPEG are previews and depth maps.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise FileError("it has several frames; save the one you mean as a picture of its own")
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    file.seek(0)
    if image.format == "PNG":
        from imagecodecs import png_decode

        # Pillow would keep only the high bytes of 16-bit colour.
        return np.atleast_3d(png_decode(file.read())), orientation
    if image.format == "PPM" and image.mode == "RGB" and _largest_ppm_value(file.read()) > 255:
        raise FileError("its 16-bit colour cannot be read without loss; save it as a PNG")
    is_16_bit_grey = image.mode == "I" and image.format == "PPM"
    if image.mode not in _PLAIN_MODES or "transparency" in image.info:
        colours = "L" if image.mode in ("1", "L") else "RGB"
        image = image.convert(colours + "A" * image.has_transparency_data)
    return np.atleast_3d(np.asarray(image, np.uint16 if is_16_bit_grey else None)), orientation


def _largest_ppm_value(data: bytes) -> int:
    """The third number after the magic."""
    return int(re.sub(rb"#[^\r\n]*[\r\n]", b"", data).split(None, 4)[3])


def _upright(pixels: NDArray[Any], orientation: Any) -> NDArray[Any]:
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    return np.flip(pixels, _FLIPS.get(orientation, ()))


def default_dtype(encoding: str, dtype: DType) -> DType:
    """The dtype itself if the format has it; else a wider one; else bytes, if the values turn out to fit."""
    if encoding != "TIFF":
        return dtype if dtype.name in _CHANNELS[encoding] else UINT8
    if dtype.needs_ml_dtypes:
        return DTYPES[f"{dtype.kind}8"] if dtype.is_integer else FLOAT32
    return dtype


def holds_alpha(encoding: str) -> bool:
    return encoding == "TIFF" or 4 in _CHANNELS[encoding]["uint8"]


def check_writable(header: Header, encoding: str) -> None:
    *_, channels = _picture_shape(header)
    if encoding == "TIFF":
        if header.dtype.needs_ml_dtypes or header.dtype.numpy_dtype is not None:
            raise FileError(f"TIFF has no {header.dtype}; give another --dtype, or write a .safetensors file")
    elif channels not in _CHANNELS[encoding].get(header.dtype.name, ()):
        choices = "; ".join(
            f"{dtype} with C = {' or '.join(map(str, counts))}"
            for dtype, counts in _CHANNELS[encoding].items()
        )
        drops_alpha = channels == 4 and header.dtype == UINT8
        advice = "--size C=3 drops a picture's alpha" if drops_alpha else "a .tif holds it"
        raise FileError(
            f"the result is {header.dtype} with C = {channels}, but {encoding} takes {choices}; {advice}"
        )


def write(
    file: IO[bytes], headers: Sequence[Header], metadata: Mapping[str, str], *, encoding: str
) -> Regions:
    [header] = headers
    height, width, channels = _picture_shape(header)
    # Given a real file, encoders write to its descriptor and may overlook a short write to a full disk.
    memory, encoded = io.BytesIO(), io.BytesIO()
    yield header, Region(memory, 0, header.nbytes)
    pixels = np.frombuffer(memory.getvalue(), header.dtype.to_numpy()).reshape(height, width, channels)
    try:
        _encode(encoded, pixels, encoding)
    except (ValueError, KeyError, RuntimeError, OSError) as error:
        raise FileError(f"cannot encode {width} x {height} pixels as {encoding}: {reason(error)}") from None
    file.write(encoded.getvalue())


def _encode(file: IO[bytes], pixels: NDArray[Any], encoding: str) -> None:
    if encoding == "TIFF":
        from restride._cli.files import tiff

        tiff.encode(file, pixels)
    elif encoding == "PNG":
        from imagecodecs import png_encode

        file.write(png_encode(pixels))
    else:
        # Pillow writes a 16-bit PGM from 32-bit integers.
        pixels = pixels.astype(np.int32) if pixels.dtype == np.uint16 else pixels
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image.save(file, "PPM" if encoding == "PGM" else encoding, **_SAVE_OPTIONS.get(encoding, {}))


def _picture_shape(header: Header) -> tuple[int, ...]:
    assert header.record
    fmt = header.record.format
    is_picture = fmt.is_texture or fmt.layout.endswith(LAYOUT)
    shape = header.shape if is_picture else (*header.shape, 1)
    if storage_of(fmt).element.bits < 8:
        raise FileError(f"no picture holds packed {fmt.dtype}; give --dtype uint8")
    if len(shape) < 3 or not (is_picture or len(shape) == 3) or math.prod(shape[:-3]) != 1 or 0 in shape:
        raise FileError(
            f"{fmt.layout} of shape {header.shape} is not one picture; convert to HWC, HW or a texture"
        )
    return shape[-3:]
