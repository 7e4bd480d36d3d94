"""TIFF. tifffile reads and writes the samples, and this says what they stand for."""

from __future__ import annotations

import math
from typing import IO, Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from restride._base.errors import FileError

_PLAIN = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
_OTHER_COLOURS = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.CIELAB: "Lab"}
_FAX = (2, 3, 4)
"""The CCITT compressions, which only recent releases of tifffile decode."""


def decode(file: IO[bytes]) -> tuple[NDArray[Any], Any]:
    """The HWC pixels, and the orientation that they still have."""
    # OME's metadata would have other files opened.
    with tifffile.TiffFile(file, is_ome=False) as tiff:
        page = _full_picture(tiff)
        _check_readable(page)
        # tifffile converts no colours.
        if page.photometric in _OTHER_COLOURS or page.compression in _FAX:
            image = Image.open(file, formats=["TIFF"])
            image.seek(page.index)
            pixels = np.atleast_3d(np.asarray(image.convert("L" if page.compression in _FAX else "RGB")))
            return pixels, image.getexif().get(ExifTags.Base.Orientation)
        # Samples lie either in planes or in pixels, so the other of those two extents is 1.
        planes = page.asarray(squeeze=False)[:, 0]
        samples = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        return _as_shown(samples, page), page.tags.valueof("Orientation")


def _full_picture(tiff: tifffile.TiffFile) -> Any:
    """Scans and maps come with reduced copies of themselves, which add nothing."""
    pages: list[Any] = list(tiff.pages)
    pages = [page for page in pages if not page.is_reduced] or pages
    if not pages:
        raise FileError("it is damaged: it holds no picture")
    page, *others = pages
    if any(other.is_mask for other in others):
        raise FileError("its transparency is a mask of its own; save it with an alpha channel")
    # ImageJ describes only the first frame of a large stack.
    if others or page.imagedepth > 1 or (not page.is_reduced and tiff.series[0].size > page.size > 0):
        raise FileError("it has several frames; save the one you mean as a picture of its own")
    return page


def _check_readable(page: Any) -> None:
    count, limit = page.imagelength * page.imagewidth, 2 * (Image.MAX_IMAGE_PIXELS or math.inf)
    if count > limit:
        raise FileError(f"its size of {count:,} pixels exceeds limit of {limit:,}")
    # tifffile would put zeros in place of missing strips.
    present = sum(map(all, zip(page.dataoffsets, page.databytecounts, strict=False)))
    if not count or present < math.prod(page.chunked):
        raise FileError("it is damaged: its strips or tiles do not make up the picture")
    if page.dtype is None:
        raise FileError(f"no dtype holds its {page.bitspersample}-bit samples; save it with 8, 16 or 32 bits")
    if colours := _OTHER_COLOURS.get(page.photometric):
        if page.dtype != np.uint8 or page.bitspersample != 8 or page.extrasamples:
            what = "with further channels" if page.extrasamples else f"of {page.dtype}"
            raise FileError(f"its {colours} {what} cannot be made RGB without loss; save it as RGB")
    elif page.photometric not in _PLAIN:
        name = getattr(page.photometric, "name", page.photometric)
        raise FileError(f"its photometric interpretation is {name}; save it as RGB or grey")


def _as_shown(samples: NDArray[Any], page: Any) -> NDArray[Any]:
    bits = page.bitspersample if isinstance(page.bitspersample, int) else 8
    if page.photometric == PHOTOMETRIC.PALETTE:
        return _looked_up(samples, page.colormap)
    if bits < 8:
        samples, bits = (samples.astype(np.uint16) * 255 // (2**bits - 1)).astype(np.uint8), 8
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        if samples.dtype.kind not in "iu":
            raise FileError("0 stands for white in it, but floats have no black; save it as min-is-black")
        samples[..., 0] = 2**bits - 1 - samples[..., 0] if samples.dtype.kind == "u" else ~samples[..., 0]
    if EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
        colours = samples.shape[2] - len(page.extrasamples)
        alpha = samples[..., [colours + page.extrasamples.index(EXTRASAMPLE.ASSOCALPHA)]]
        samples[..., :colours] = _divided_by_alpha(samples[..., :colours], alpha, bits)
    return samples


def _looked_up(samples: NDArray[Any], colormap: NDArray[np.uint16]) -> NDArray[Any]:
    """A palette always has 16 bits. Writers put a byte into the high half, the low half or both."""
    high, low = np.divmod(colormap.T, 256)
    has_bytes = not high.any() or not low.any() or (high == low).all()
    palette = (high | low).astype(np.uint8) if has_bytes else colormap.T
    colours: NDArray[Any] = palette[samples[..., 0].astype(np.intp)]
    if samples.shape[2] == 1:
        return colours
    if samples.dtype != colours.dtype:
        raise FileError("its palette and its alpha differ in depth; save it as RGBA")
    return np.dstack([colours, samples[..., 1:]])


def _divided_by_alpha(colours: NDArray[Any], alpha: NDArray[Any], bits: int) -> NDArray[Any]:
    opaque = 1 if colours.dtype.kind == "f" else 2 ** (bits - (colours.dtype.kind == "i")) - 1
    straight: NDArray[Any] = colours * (opaque / np.where(alpha == 0, opaque, alpha).astype(np.float64))
    return straight if colours.dtype.kind == "f" else straight.round().clip(max=opaque)


def encode(file: IO[bytes], pixels: NDArray[Any]) -> None:
    channels = pixels.shape[2]
    tifffile.imwrite(
        file,
        pixels[..., 0] if channels == 1 else pixels,
        photometric="rgb" if channels in (3, 4) else "minisblack",
        planarconfig="contig" if channels > 1 else None,
        extrasamples=["unassalpha"] if channels in (2, 4) else None,
        metadata=None,
    )
