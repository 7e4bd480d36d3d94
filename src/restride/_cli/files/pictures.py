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
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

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
_LOSSY = "its 16-bit colour cannot be read without loss; save it as a PNG"
# For each EXIF orientation, the dimensions to flip. From 5 on, rows and columns are swapped first.
_FLIPS = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}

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

# Without a handler, Python would print what these log about a damaged file ahead of the error.
for _library in ("PIL", "imagecodecs", "tifffile"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


def read(file: IO[bytes], *, as_rgb: bool = False) -> Contents:
    """`as_rgb` drops alpha and repeats grey."""
    try:
        with warnings.catch_warnings(action="ignore"):
            pixels = _decode(file)
    except UnidentifiedImageError:
        raise unreadable(file, f"it is not a picture in any of {', '.join(_READABLE)}") from None
    except Exception as error:  # Decoders report damage with many types of exception.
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
    # This reads only the header, and refuses too many pixels for every decoder below.
    image: Image.Image = Image.open(file, formats=_READABLE)
    # The further frames of a phone's JPEG are previews and depth maps.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise FileError("it has several frames; save the one you mean as a picture of its own")
    if (pixels := _deep_colour(file, image)) is not None:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
        return np.flip(pixels, _FLIPS.get(orientation, ()))
    is_16_bit_grey = image.mode == "I" and image.format in ("PNG", "PPM")
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode not in _PLAIN_MODES:
        image = image.convert("L" if image.mode == "1" else "RGBA" if image.has_transparency_data else "RGB")
    return np.atleast_3d(np.asarray(image, np.uint16 if is_16_bit_grey else None))


def _deep_colour(file: IO[bytes], image: Any) -> NDArray[Any] | None:
    """The pixels if they have several samples of 16 bits, of which Pillow would keep only the high bytes."""
    if image.mode not in ("RGB", "RGBA", "RGBX", "CMYK"):
        return None
    file.seek(0)
    if image.format == "TIFF" and 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ()):
        return _deep_tiff(file, image)
    # The third number after the magic is the largest value.
    if image.format == "PPM" and int(re.sub(rb"#[^\r\n]*[\r\n]", b"", file.read()).split(None, 4)[3]) > 255:
        raise FileError(_LOSSY)
    # The bits per sample follow the width and the height.
    if image.format == "PNG" and (data := file.read())[data.index(b"IHDR") + 12] == 16:
        from imagecodecs import png_decode

        # A transparent colour comes as a further channel, which it does not with 8 bits.
        return np.asarray(png_decode(data))[..., : len(image.mode)]
    return None


def _deep_tiff(file: IO[bytes], image: Image.Image) -> NDArray[Any]:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        is_premultiplied = tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        if image.mode == "CMYK" or page.axes != "YXS" or is_premultiplied:
            raise FileError(_LOSSY)
        # tifffile would put zeros in place of missing strips.
        present = sum(map(all, zip(page.dataoffsets, page.databytecounts, strict=False)))
        if present < math.prod(page.chunked) or sorted(page.shape[:2]) != sorted(image.size):
            raise FileError("it is damaged: its strips or tiles do not make up the picture")
        return page.asarray()[..., : 4 if image.mode == "RGBA" else 3]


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
