"""The options of `restride convert` that describe raw frames."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from restride._base.errors import ArgumentError


class ChannelOrder(StrEnum):
    rgb = "rgb"
    bgr = "bgr"
    rgba = "rgba"
    bgra = "bgra"
    gray = "gray"
    y = "y"


class Fitting(StrEnum):
    stretch = "stretch"
    letterbox = "letterbox"
    cover = "cover"


class FilterName(StrEnum):
    bilinear = "bilinear"
    nearest = "nearest"
    bicubic = "bicubic"
    lanczos = "lanczos"
    area = "area"
    hamming = "hamming"


PixelFormat = Annotated[
    str | None,
    Option(
        "--pixel-format",
        metavar="NAME",
        help="IN or OUT holds raw frames, of the format that FFmpeg calls so: rgb24, bgr0, gray16le, nv12, "
        "yuv420p10le and many more. The options from here to --antialias need it.",
    ),
]
Width = Annotated[int | None, Option("--width", metavar="PIXELS", help="A frame's width.")]
Height = Annotated[int | None, Option("--height", metavar="PIXELS", help="A frame's height.")]
Strides = Annotated[
    str | None,
    Option(
        "--stride", "--strides", metavar="BYTES,...", help="From row to row: of the first plane, or of each."
    ),
]
Offsets = Annotated[
    str | None,
    Option("--offsets", "--offset", metavar="BYTES,...", help="Where each plane starts, as in 0,2048*1088."),
]
FrameBytes = Annotated[
    str | None, Option("--frame-bytes", metavar="BYTES", help="From frame to frame, if padding follows each.")
]
Matrix = Annotated[
    str | None, Option("--matrix", metavar="NAME", help="For YUV: bt601, bt709, bt2020, fcc or smpte240m.")
]
Range = Annotated[str | None, Option("--range", metavar="NAME", help="For YUV: limited or full.")]
Channels = Annotated[
    ChannelOrder | None,
    Option("--channels", case_sensitive=False, help="The tensor's channels; y is the luma plane as it is."),
]
Index = Annotated[
    int | None, Option("--frame", metavar="INDEX", help="Read only this frame, counting from 0.")
]
Crop = Annotated[
    str | None, Option("--crop", metavar="X,Y,WIDTH,HEIGHT", help="Read only this part of a frame.")
]
Resize = Annotated[str | None, Option("--resize", metavar="WIDTHxHEIGHT", help="Resize what is read.")]
Fit = Annotated[
    Fitting | None,
    Option("--fit", help="Stretch, the default; or keep the shape, and add a border or cut the centre."),
]
Border = Annotated[
    str | None,
    Option("--border", metavar="X,...", help="What surrounds a letterboxed picture, from 0 to 255."),
]
Interpolation = Annotated[FilterName | None, Option("--interpolation", help="By default bilinear.")]
Antialias = Annotated[bool | None, Option("--antialias", help="Resize as Pillow does.")]


def is_source_the_frame(source: Path, target: Path, src: str | None, dst: str | None) -> bool:
    """The extensions tell. If both files are raw, the one whose layout is given is the tensor."""
    from restride._cli.files.kinds import is_raw

    if not is_raw(source) and not is_raw(target):
        raise ArgumentError("--pixel-format describes a raw file, such as frame.yuv, but neither file is one")
    if is_raw(source) != is_raw(target):
        return is_raw(source)
    if (src is None) == (dst is None):
        raise ArgumentError("both files are raw; give only --to if IN is the frame, or only --from if OUT is")
    return src is None


def refuse_given(options: dict[str, Any], reason: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise ArgumentError(f"{name} {reason}")
