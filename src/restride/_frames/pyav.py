"""PyAV's frames: what they state, where their planes lie, and how to write into them. PyAV is never imported."""

from __future__ import annotations

from typing import Any

import numpy as np

from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._format.pixel_formats import PIXEL_FORMATS, is_jpeg, pixel_format_name
from restride._format.pixels import UPRIGHT, Orientation
from restride._frames.form import Form

# FFmpeg's AVColorSpace and AVColorRange.
_MATRICES = {1: "bt709", 4: "fcc", 5: "bt601", 6: "bt601", 7: "smpte240m", 9: "bt2020"}
_NO_MATRIX = (0, 2, 3)
_RANGES = {1: "limited", 2: "full"}
_MATRIX_CODES, _RANGE_CODES = ({name: code for code, name in each.items()} for each in (_MATRICES, _RANGES))

_ORIENTATIONS = {
    (1, 0, 0, 1): UPRIGHT,
    (0, 1, -1, 0): Orientation(90),
    (-1, 0, 0, -1): Orientation(180),
    (0, -1, 1, 0): Orientation(270),
    (-1, 0, 0, 1): Orientation(0, mirror=True),
    (0, 1, 1, 0): Orientation(90, mirror=True),
    (1, 0, 0, -1): Orientation(180, mirror=True),
    (0, -1, -1, 0): Orientation(270, mirror=True),
}
"""By the signs of (a, b, c, d) in a display matrix, which shows pixel (x, y) at (ax + cy, bx + dy)."""
_SINE_OF_A_DEGREE = 0.0175


class AvFrame:
    def __init__(self, frame: Any) -> None:
        if not (hasattr(frame, "planes") and hasattr(frame, "width")):
            raise ArgumentTypeError(f"expected a PyAV VideoFrame, not {type(frame).__name__}")
        name = frame.format.name
        if stored := getattr(frame, "sw_format", None):
            raise ArgumentError(
                f"this PyAV frame is in a {name} decoder's memory; fetch it with reformat(format={stored.name!r})"
            )
        try:
            self.pixel_format = pixel_format_name(name)
        except ArgumentError as error:
            raise ArgumentError(f"{error}; PyAV's reformat(format=...) converts it") from None
        self.frame, self._pixels = frame, PIXEL_FORMATS[self.pixel_format]
        # FFmpeg reads these as full range whatever their tag, which `reformat` copies from the source.
        self._is_always_full = is_jpeg(name) or self._pixels.is_gray
        self.planes: list[Any] = []
        self._places: list[tuple[int, int]] = []

    @property
    def matrix(self) -> str | None:
        code = self.frame.colorspace
        if code not in _MATRICES and code not in _NO_MATRIX and "U" in self._pixels.names:
            raise ArgumentError(
                f"this PyAV frame states FFmpeg's colour space {code}, which is none of {', '.join(_MATRIX_CODES)}; "
                "convert it with FFmpeg first, or give matrix= if the tag is wrong"
            )
        return _MATRICES.get(code)

    @property
    def range(self) -> str | None:
        return "full" if self._is_always_full else _RANGES.get(self.frame.color_range)

    @property
    def orientation(self) -> Orientation:
        if (matrix := self.frame.side_data.get("DISPLAYMATRIX")) is None:
            return UPRIGHT
        numbers = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].tolist()
        least = max(map(abs, numbers)) * _SINE_OF_A_DEGREE
        a, b, c, d = ((number > least) - (number < -least) for number in numbers)
        if least and (a, b, c, d) not in _ORIENTATIONS:
            raise ArgumentError(
                "the display matrix of this PyAV frame turns it by no multiple of 90 degrees; "
                "give rotate=0 to take it as it is stored"
            )
        return _ORIENTATIONS.get((a, b, c, d), UPRIGHT)

    def rows(self) -> list[Any]:
        """Each plane as an array, through its buffer: PyAV's DLPack export cannot describe every frame."""
        self.planes = list(self.frame.planes)
        self._places, arrays = self._places_now(), []
        for index, plane in enumerate(self.planes):
            shape, stride = (plane.height, self._pixels.row_bytes(index, self.frame.width)), plane.line_size
            # The buffer of a picture that is stored bottom-up starts with the last row.
            first = max(-stride, 0) * (plane.height - 1)
            arrays.append(np.ndarray(shape, np.uint8, memoryview(plane), first, (stride, 1)))
        return arrays

    @property
    def has_moved(self) -> bool:
        """Whether the arrays from `rows` point to memory that the frame has given up, in `make_writable`."""
        return self._places != self._places_now()

    def _places_now(self) -> list[tuple[int, int]]:
        return [(plane.buffer_ptr, plane.line_size) for plane in self.planes]

    def prepare_for_writing(self, form: Form) -> None:
        if self._is_always_full and form.range == "limited":
            raise ArgumentError(
                f"FFmpeg would read this {self.frame.format.name} frame as full range; leave out range to write it"
            )
        # A decoder keeps its frames as references for later ones. FFmpeg copies a frame that is shared.
        if not memoryview(self.planes[0]).readonly:
            self.frame.make_writable()

    def tag(self, form: Form) -> None:
        """Say how the colours that were written are coded, so that FFmpeg reads them back."""
        if "U" in self._pixels.names and form.matrix not in (None, _MATRICES.get(self.frame.colorspace)):
            self.frame.colorspace = _MATRIX_CODES[form.matrix]
        if "Y" in self._pixels.names and form.range:
            self.frame.color_range = _RANGE_CODES[form.range]


def is_av_plane(array: object) -> bool:
    return type(array).__module__ == "av.video.plane"
