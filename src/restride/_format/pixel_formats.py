"""The table of pixel formats, by FFmpeg's names. A new format is a new row: reading and writing follow from it."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from functools import partial

from restride._base.arithmetic import ceil_div
from restride._base.errors import ArgumentError
from restride._format.pixels import FILLER, Component, Pixels

_SHIFTS = {"420": (1, 1), "422": (1, 0), "440": (0, 1), "444": (0, 0)}
"""Of chroma, across and down."""


def _pixels(components: list[Component], bits: int, *, has_low_bits: bool = False) -> Pixels:
    is_yuv = any(component.name == "U" for component in components)
    return Pixels(tuple(components), bits, has_low_bits=has_low_bits and bits % 8 != 0, is_yuv=is_yuv)


def _interleaved(names: str, bits: int = 8) -> Pixels:
    size = ceil_div(bits, 8)
    return _pixels(
        [Component(name, 0, index * size, len(names) * size) for index, name in enumerate(names)], bits
    )


def _planar(names: str, chroma: str = "444", bits: int = 8) -> Pixels:
    components = [
        Component(name, plane, 0, ceil_div(bits, 8), *_SHIFTS[chroma if name in "UV" else "444"])
        for plane, name in enumerate(names)
    ]
    return _pixels(components, bits, has_low_bits=True)


def _semi_planar(order: str, chroma: str, bits: int = 8) -> Pixels:
    size = ceil_div(bits, 8)
    pairs = (Component(name, 1, index * size, 2 * size, *_SHIFTS[chroma]) for index, name in enumerate(order))
    return _pixels([Component("Y", 0, 0, size), *pairs], bits)


def _packed_422(order: str, bits: int = 8) -> Pixels:
    size = ceil_div(bits, 8)
    chroma = (Component(name, 0, order.index(name) * size, 4 * size, x_shift=1) for name in "UV")
    return _pixels([Component("Y", 0, order.index("Y") * size, 2 * size), *chroma], bits)


def planar_420(steps: tuple[int, ...]) -> Pixels:
    """With so many bytes from sample to sample in each plane, as Android describes a picture."""
    pairs = zip(_planar("YUV", "420").components, steps, strict=True)
    return _pixels([component._replace(step=step) for component, step in pairs], 8)


def _deep(stem: str, make: Callable[[int], Pixels]) -> dict[str, Pixels]:
    return {f"{stem}{bits}le": make(bits) for bits in (10, 12, 16)}


def _family(stem: str, names: str, chroma: str = "444") -> dict[str, Pixels]:
    """A planar format at each depth. Only those with no chroma have floats."""
    make = partial(_planar, names, chroma)
    return {stem: make(8), **_deep(stem, make), **({} if "U" in names else {f"{stem}f32le": make(32)})}


PIXEL_FORMATS = {
    **{name: _interleaved(name.upper()) for name in ("rgba", "bgra", "argb", "abgr")},
    **{name: _interleaved(name.upper().replace("0", FILLER)) for name in ("rgb0", "bgr0", "0rgb", "0bgr")},
    "rgb24": _interleaved("RGB"),
    "bgr24": _interleaved("BGR"),
    "rgb48le": _interleaved("RGB", 16),
    "bgr48le": _interleaved("BGR", 16),
    "rgba64le": _interleaved("RGBA", 16),
    "bgra64le": _interleaved("BGRA", 16),
    "rgbf32le": _interleaved("RGB", 32),
    "rgbaf32le": _interleaved("RGBA", 32),
    **_family("gray", "Y"),
    "ya8": _interleaved("YA"),
    **_family("gbrp", "GBR"),
    **_family("gbrap", "GBRA"),
    # FFmpeg has no planes in the order of a CHW array, so these names are ours.
    **_family("rgbp", "RGB"),
    **_family("rgbap", "RGBA"),
    "bgrp": _planar("BGR"),
    **_family("yuv420p", "YUV", "420"),
    **_family("yuv422p", "YUV", "422"),
    **_family("yuv444p", "YUV", "444"),
    **_family("yuva420p", "YUVA", "420"),
    **_family("yuva422p", "YUVA", "422"),
    **_family("yuva444p", "YUVA", "444"),
    "yuv440p": _planar("YUV", "440"),
    **{f"yuvj{chroma}p": _planar("YUV", chroma) for chroma in _SHIFTS},
    "yv12": _planar("YVU", "420"),
    "yv16": _planar("YVU", "422"),
    "yv24": _planar("YVU", "444"),
    "nv12": _semi_planar("UV", "420"),
    "nv21": _semi_planar("VU", "420"),
    "nv16": _semi_planar("UV", "422"),
    "nv61": _semi_planar("VU", "422"),
    "nv24": _semi_planar("UV", "444"),
    "nv42": _semi_planar("VU", "444"),
    "p010": _semi_planar("UV", "420", 10),
    "p012le": _semi_planar("UV", "420", 12),
    "p016le": _semi_planar("UV", "420", 16),
    **_deep("p2", partial(_semi_planar, "UV", "422")),
    **_deep("p4", partial(_semi_planar, "UV", "444")),
    "yuyv422": _packed_422("YUYV"),
    "uyvy422": _packed_422("UYVY"),
    "yvyu422": _packed_422("YVYU"),
    **_deep("y2", partial(_packed_422, "YUYV")),
}

_ALIASES = {
    "rgba": ("rgba32",),
    "rgb0": ("rgbx",),
    "bgr0": ("bgrx",),
    "0rgb": ("xrgb",),
    "0bgr": ("xbgr",),
    "rgb24": ("rgb",),
    "bgr24": ("bgr",),
    "gray": ("gray8", "y8", "y800"),
    "gray16le": ("y16", "z16"),
    "yuv420p": ("i420", "iyuv", "yu12"),
    "yuv422p": ("i422", "y42b"),
    "yuv444p": ("i444",),
    "yuv420p10le": ("i010",),
    "yuyv422": ("yuyv", "yuy2"),
    "uyvy422": ("uyvy",),
    "yvyu422": ("yvyu",),
    "p010": ("p010le",),
}
_SPELLINGS = {
    spelling: name
    for name in PIXEL_FORMATS
    for spelling in (name, name.removesuffix("le"), *_ALIASES.get(name, ()))
}
_AMBIGUOUS = {
    "rgb888": ("DRM", "bgr"),
    "bgr888": ("DRM", "rgb"),
    "rgba8888": ("DRM", "abgr"),
    "bgra8888": ("DRM", "argb"),
    "argb8888": ("DRM", "bgra"),
    "abgr8888": ("DRM", "rgba"),
    "bgra32": ("V4L2", "abgr"),
}
"""Most libraries mean these as the order of the bytes. Each is listed with one that means another order."""
_EXAMPLES = "rgb24, bgra, bgr0, rgbp, gray, gray16le, grayf32le, nv12, p010, yuv420p, yuv422p10le or yuyv422"


def pixel_format_name(given: object) -> str:
    spelled = str(given).strip().lower().replace("_", "").replace("grey", "gray")
    if spelled in _SPELLINGS:
        return _SPELLINGS[spelled]
    if spelled in _AMBIGUOUS:
        order, (who, other) = spelled.rstrip("238"), _AMBIGUOUS[spelled]
        raise ArgumentError(
            f"pixel format {given!r} is ambiguous: to most libraries its bytes are {_reading(order)}, "
            f"but to {who} they are {_reading(other)}; give the name in brackets that fits"
        )
    if spelled.endswith("be") and (little := f"{spelled[:-2]}le") in _SPELLINGS:
        raise ArgumentError(
            f"pixel format {given!r} is big-endian; swap the bytes of each sample, and give {little}"
        )
    close = difflib.get_close_matches(spelled[:64], PIXEL_FORMATS)
    guess = f" (the closest: {', '.join(close)})" if close else ""
    raise ArgumentError(f"unknown pixel format {given!r}{guess}; give a name such as {_EXAMPLES}")


def _reading(order: str) -> str:
    return f"{', '.join(order.upper())} ({_SPELLINGS[order]})"


def is_jpeg(name: str) -> bool:
    """Whether the name implies JPEG's colours: bt601 at full range."""
    return name.startswith("yuvj")
