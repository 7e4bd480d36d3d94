"""The numbers that relate a frame's codes to R, G and B from 0 to 255."""

from __future__ import annotations

from typing import NamedTuple

from restride._base.errors import ArgumentError
from restride._format.pixel_formats import is_jpeg
from restride._format.pixels import GRAY, LUMA, Pixels

_RED_AND_BLUE = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "fcc": (0.30, 0.11),
    "smpte240m": (0.212, 0.087),
}
_RANGES = {
    "limited": "limited",
    "tv": "limited",
    "mpeg": "limited",
    "full": "full",
    "pc": "full",
    "jpeg": "full",
}


def read_matrix(given: object) -> str | None:
    if given is None:
        return None
    name = str(given).strip().lower().replace(".", "")
    if name not in _RED_AND_BLUE:
        raise ArgumentError(f'matrix is {given!r}; choose "bt601", "bt709", "bt2020", "fcc" or "smpte240m"')
    return name


def read_range(given: object) -> str | None:
    if given is None:
        return None
    if (name := _RANGES.get(str(given).strip().lower())) is None:
        raise ArgumentError(f'range is {given!r}; choose "limited" or "full"')
    return name


def read_colour(name: str, pixels: Pixels, matrix: object, range_: object) -> tuple[str | None, str | None]:
    """The matrix and the range of a frame in this pixel format."""
    own_matrix, own_range = read_matrix(matrix), read_range(range_)
    if is_jpeg(name):
        return own_matrix or "bt601", own_range or "full"
    if pixels.is_gray and pixels.is_data and own_range == "limited":
        raise ArgumentError(
            f"range is {range_!r}, but the values of {name} are kept as they are; "
            "leave out range, and scale them with mean and std"
        )
    return own_matrix, own_range


class _Coding(NamedTuple):
    red: float
    blue: float
    """Their shares of luma."""
    black: float
    luma_step: float
    chroma_step: float
    """What one code is worth."""

    @property
    def green(self) -> float:
        return 1 - self.red - self.blue


def _coding(pixels: Pixels, channels: str, matrix: str | None, range_: str | None) -> _Coding:
    if pixels.is_data:
        return _Coding(*_RED_AND_BLUE["bt601"], 0, 1, 1)
    per_level = 1 << pixels.bits - 8
    if not pixels.is_yuv:
        matrix, range_ = "bt601", range_ if range_ and pixels.is_gray and channels != LUMA else "full"
    elif channels == LUMA:
        return _Coding(0, 0, 0, 1 / per_level, 1)
    if matrix is None or range_ is None:
        missing = " and ".join(
            name for name, value in (("matrix", matrix), ("range", range_)) if value is None
        )
        raise ArgumentError(
            f"this YUV frame does not say its {missing}, and a wrong guess costs up to 39 levels; give the Frame "
            'matrix="bt601", "bt709" or "bt2020" and range="limited" or "full"'
        )
    if range_ == "full":
        step = 255 / pixels.highest_code
        return _Coding(*_RED_AND_BLUE[matrix], 0, step, step)
    return _Coding(*_RED_AND_BLUE[matrix], 16 * per_level, 255 / 219 / per_level, 255 / 224 / per_level)


def decoding(pixels: Pixels, channels: str, matrix: str | None, range_: str | None) -> dict[str, float]:
    """For `PixelReader`."""
    coding = _coding(pixels, channels, matrix, range_)
    rv, bu = (2 * (1 - share) * coding.chroma_step for share in (coding.red, coding.blue))
    gu, gv = -bu * coding.blue / coding.green, -rv * coding.red / coding.green
    return {"black": coding.black, "gain": coding.luma_step, "rv": rv, "gu": gu, "gv": gv, "bu": bu}


def encoding(pixels: Pixels, channels: str, matrix: str | None, range_: str | None) -> dict[str, float]:
    """For `Drawer`: each component's code for black, and its weight of each of the tensor's channels."""
    coding = _coding(pixels, channels, matrix, range_)
    shares = {"R": coding.red, "G": coding.green, "B": coding.blue, GRAY: 1, LUMA: 1}
    numbers = {"Y_zero": coding.black, "U_zero": 1 << pixels.bits - 1, "V_zero": 1 << pixels.bits - 1}
    for index, channel in enumerate(channels[:3]):
        numbers[f"Y{index}"] = shares[channel] / coding.luma_step
        for name, own in (("U", "B"), ("V", "R")):
            difference = (channel in (own, GRAY)) - shares[channel]
            numbers[f"{name}{index}"] = difference / (2 * (1 - shares[own]) * coding.chroma_step)
    return numbers
