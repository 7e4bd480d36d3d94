"""Raw frames, back to back in a file. To the rest of a conversion they are one float32 NCHW tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from restride._base.arguments import MAX_BYTES
from restride._base.dtypes import DTYPES, FLOAT32, UINT8, DType
from restride._base.errors import ArgumentError
from restride._cli.files.convert import FileJob, Progress, concerning, convert_file
from restride._cli.files.kinds import kind_to_write
from restride._cli.files.pictures import holds_alpha
from restride._cli.files.region import Region, length_of, scratch_region
from restride._cli.files.replacing import check_room
from restride._cli.files.request import FileRequest
from restride._cli.files.tensors import Contents, FileTensor, FormatRecord, Header, Regions, name_after
from restride._cli.files.transfer import host_bytes, placed_on
from restride._cli.text import quoted_path
from restride._describe.placement import ArraySpec
from restride._format.pixel_formats import PIXEL_FORMATS, pixel_format_name
from restride._format.pixels import Pixels
from restride._frames import (
    CHANNEL_NAMES,
    PICTURES,
    Form,
    Frame,
    from_frame,
    lay_out,
    read_cuts,
    read_sides,
    to_frame,
)

_CHANNEL_COUNTS = {name: len(letters) for name, letters in CHANNEL_NAMES.items()}
_USUAL_CHANNELS = {1: "gray", 3: "rgb", 4: "rgba"}


@dataclass(frozen=True)
class RawFrames:
    """What a file of frames does not say about itself, and what to take from it."""

    pixel_format: str
    width: int | None = None
    height: int | None = None
    strides: Sequence[int] | None = None
    offsets: Sequence[int] | None = None
    frame_bytes: int | None = None
    matrix: str | None = None
    range: str | None = None
    channels: str | None = None
    index: int | None = None
    """The one frame to read."""
    geometry: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `from_frame` that crop and resize."""

    @property
    def size(self) -> tuple[int, int]:
        if self.width is None or self.height is None:
            raise ArgumentError("a raw frame does not say its size; give --width and --height")
        return self.width, self.height

    @property
    def pixels(self) -> Pixels:
        return PIXEL_FORMATS[pixel_format_name(self.pixel_format)]

    @property
    def levels(self) -> DType:
        """The dtype whose range a tensor's values have."""
        return FLOAT32 if self.pixels.is_float else DTYPES["uint16"] if self.pixels.is_data else UINT8

    def over(self, data: Any) -> Frame:
        return Frame(
            data, self.pixel_format, *self.size,
            strides=self.strides, offsets=self.offsets, matrix=self.matrix, range=self.range,
        )  # fmt: skip


class _Measures(NamedTuple):
    frame: Form
    step: int
    """From one frame to the next."""
    least: int
    """Up to a frame's last sample."""


def read_frames(
    source: Path, target: Path, raw: RawFrames, request: FileRequest, progress: Progress
) -> list[FileJob]:
    own = "rgb" if request.sizes.get("C") == 3 else _own_channels(raw, target)
    read = partial(_read, raw=replace(raw, channels=raw.channels or own), request=request)
    return convert_file(source, target, request, progress, read=read)


def write_frames(
    source: Path, target: Path, raw: RawFrames, request: FileRequest, progress: Progress
) -> list[FileJob]:
    sizes = dict(request.sizes)
    for axis, option, side in (("W", "--width", raw.width), ("H", "--height", raw.height)):
        if side is not None and sizes.setdefault(axis, side) != side:
            raise ArgumentError(f"{option} is {side}, but --size says {axis}={sizes[axis]}")
    write = partial(_write, raw=raw, target=target, device=request.device)
    request = replace(request, dst=PICTURES).with_options(sizes=sizes)
    return convert_file(source, target, request, progress, write=write, frame_levels=raw.levels)


def _own_channels(raw: RawFrames, target: Path) -> str:
    encoding = kind_to_write(target)[0].encoding
    if "A" in raw.pixels.names and encoding and holds_alpha(encoding):
        return "rgba"
    return "gray" if raw.pixels.is_gray else "rgb"


def _measure(raw: RawFrames) -> _Measures:
    name, endless = pixel_format_name(raw.pixel_format), ArraySpec.dense((MAX_BYTES,), UINT8)
    colour = raw.matrix, raw.range
    frame, (start,) = lay_out(
        [endless], name, PIXEL_FORMATS[name], raw.size, raw.strides, raw.offsets, colour
    )
    if "U" in frame.pixels.names and raw.channels != "y" and not (frame.matrix and frame.range):
        raise ArgumentError(
            f"{frame.pixel_format} needs --matrix bt601, bt709 or bt2020 and --range limited or full; "
            "HD video is usually bt709 and limited, and a phone's camera bt601 and full"
        )
    least = start + frame.spans[0].stop
    whole = start + max(plane.offset + plane.rows * plane.stride for plane in frame.planes)
    step = whole if raw.frame_bytes is None else raw.frame_bytes
    if step < least:
        raise ArgumentError(f"--frame-bytes is {step:,}, but the frame's last plane ends at {least:,}")
    return _Measures(frame, step, least)


def _read(file: IO[bytes], *, raw: RawFrames, request: FileRequest) -> Contents:
    frame, step, least = measures = _measure(raw)
    with concerning(quoted_path(file.name)):
        indices = _chosen(_count(length_of(file), raw, measures), raw.index, request)
    crop, size, fit, border = map(raw.geometry.get, ("crop", "size", "fit", "border"))
    (width, height), _ = read_cuts(
        [frame.size], crop, read_sides(size), fit or "stretch", may_cross=border is not None
    )
    sizes = {"N": len(indices), "C": _CHANNEL_COUNTS[str(raw.channels)], "H": height, "W": width}
    header = Header.of(name_after(file), FormatRecord(PICTURES, sizes))
    arguments = {"channels": raw.channels, **raw.geometry}

    @contextmanager
    def decoded() -> Iterator[Region]:
        with scratch_region(header.nbytes) as pictures:
            for place, index in enumerate(indices):
                data = placed_on(request.device, Region(file, index * step, least).read(0, least))
                picture = host_bytes(from_frame(raw.over(data), PICTURES, **arguments))
                pictures.write(place * picture.size, picture)
            pictures.file.flush()
            yield pictures

    return Contents(
        [
            FileTensor(
                header.name, header.dtype, header.shape, header.record, open=decoded, frame_levels=raw.levels
            )
        ]
    )


def _count(length: int, raw: RawFrames, measures: _Measures) -> int:
    """Bytes that are left over mean a wrong description, which would give a sheared or discoloured picture."""
    frame, step, least = measures
    count, rest = divmod(length + step - least, step)
    may_have_tail = count == 1 and raw.offsets is not None and raw.frame_bytes is None
    if count and (rest <= step - least or may_have_tail):
        return count
    raise ArgumentError(
        f"it has {length:,} bytes, but a {frame.width} x {frame.height} {frame.pixel_format} frame with stride "
        f"{frame.planes[0].stride} takes {step:,}; check --width, --height and --stride, "
        "and give --offsets or --frame-bytes for padded planes"
    )


def _chosen(count: int, index: int | None, request: FileRequest) -> range:
    if index is None:
        if count > 1 and "N" not in request.dst.axes:
            raise ArgumentError(f"it holds {count:,} frames; pick one with --frame, or give --to an axis N")
        return range(count)
    if not 0 <= index < count:
        raise ArgumentError(f"--frame is {index}, but its frames count from 0 to {count - 1}")
    return range(index, index + 1)


def _write(
    file: IO[bytes],
    headers: Sequence[Header],
    metadata: Mapping[str, str],
    *,
    raw: RawFrames,
    target: Path,
    device: str,
) -> Regions:
    [header] = headers
    count, depth, height, width = header.shape
    channels: Any = raw.channels or _USUAL_CHANNELS.get(depth)
    if _CHANNEL_COUNTS.get(channels) != depth:
        wanted = (
            f"--channels {channels} has {_CHANNEL_COUNTS[channels]}"
            if channels
            else "a frame takes 1, 3 or 4"
        )
        raise ArgumentError(f"the tensor has {depth} channels, but {wanted}")
    raw = replace(raw, width=width, height=height, channels=channels)
    _, step, least = _measure(raw)
    check_room(target, max(count, 1) * step)
    with scratch_region(header.nbytes, beside=file) as pictures:
        yield header, pictures
        pictures.file.flush()
        nbytes = header.nbytes // max(count, 1)
        for index in range(count):
            picture, data = (
                placed_on(device, pictures.read(index * nbytes, nbytes)),
                placed_on(device, np.zeros(least, np.uint8)),
            )
            if channels == "y":
                # Luma alone would leave the chroma at 0, which is green. Any gray makes it neutral.
                to_frame(
                    picture, PICTURES, replace(raw, matrix="bt601", range="full").over(data), channels="gray"
                )
            to_frame(picture, PICTURES, raw.over(data), channels=channels)
            Region(file, index * step, step).write(0, host_bytes(data))
    file.truncate(count * step)
