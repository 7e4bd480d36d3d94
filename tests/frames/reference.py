"""Frames in plain NumPy and float64. It shares no code with restride."""

import math
import random
import re
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

import restride as rs
from tests.support.backends import POISON, Placed

RGB_FORMATS = ["rgba", "bgra", "rgb24", "bgr24"]
YUV_FORMATS = ["nv12", "nv21", "yuv420p", "yv12", "yuyv422", "uyvy422", "p010"]
FORMATS = [*RGB_FORMATS, "gray", *YUV_FORMATS]
_DEPTHS = ["10le", "12le", "16le"]
MORE_FORMATS = [
    "argb", "abgr", "rgb0", "bgr0", "0rgb", "0bgr", "ya8", "bgrp",
    "rgb48le", "bgr48le", "rgba64le", "bgra64le", "rgbf32le", "rgbaf32le",
    *(f"gray{depth}" for depth in [*_DEPTHS, "f32le"]),
    *(f"{order}p{depth}" for order in ("gbr", "gbra", "rgb", "rgba") for depth in ["", *_DEPTHS, "f32le"]),
    *(f"{order}{chroma}p{depth}" for order in ("yuv", "yuva") for chroma in (420, 422, 444) for depth in _DEPTHS),
    "yuv422p", "yuv440p", "yuv444p", "yuva420p", "yuva422p", "yuva444p",
    "yuvj420p", "yuvj422p", "yuvj440p", "yuvj444p", "yv16", "yv24", "nv16", "nv61", "nv24", "nv42", "yvyu422",
    "p012le", "p016le", *(f"{stem}{depth}" for stem in ("p2", "p4", "y2") for depth in _DEPTHS),
]  # fmt: skip
WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
GRAY = np.array([0.299, 0.587, 0.114])


@dataclass(frozen=True)
class Packing:
    """What a pixel format's name says."""

    planes: list
    """The samples that repeat along a row of each. 0 is an unused byte."""
    bits: int = 8
    chroma: str = "444"
    is_at_top: bool = False
    """Samples are the high bits of their words."""

    @classmethod
    def of(cls, name):
        if name in _IRREGULAR:
            return cls(_IRREGULAR[name][0].split(), *_IRREGULAR[name][1:])
        if match := re.fullmatch(r"([py])([024])(1[026])(le)?", name):
            planes = ["Y", "UV"] if match[1] == "p" else ["YUYV"]
            return cls(planes, int(match[3]), {"0": "420", "2": "422", "4": "444"}[match[2]], is_at_top=True)
        if match := re.fullmatch(r"(yuva?|gray|[rgba]+)j?(4..)?(?:p|(?<=gray))f?(\d*)(le)?", name):
            return cls(list(match[1].replace("gray", "y").upper()), int(match[3] or 8), match[2] or "444")
        order, depth = re.fullmatch(r"([rgba0]+)(24|48|64|f32)?(?:le)?", name).groups()
        return cls([order.upper()], {"48": 16, "64": 16, "f32": 32}.get(depth, 8))

    @property
    def names(self):
        return "".join(dict.fromkeys("".join(self.planes)))

    @property
    def is_yuv(self):
        return "U" in self.names

    @property
    def sharing(self):
        """The rows and the columns of pixels that share their chroma."""
        return {"444": (1, 1), "440": (2, 1), "422": (1, 2), "420": (2, 2)}[self.chroma]

    @property
    def dtype(self):
        return np.dtype({8: "u1", 32: "<f4"}.get(self.bits, "<u2"))

    @property
    def top(self):
        """The code of opaque alpha."""
        return 1 if self.bits == 32 else 2**self.bits - 1

    @property
    def white(self):
        """In a tensor."""
        return self.top if self.bits >= 16 and not self.is_yuv else 255


_IRREGULAR = {
    "ya8": ("YA",),
    "yv12": ("Y V U", 8, "420"), "yv16": ("Y V U", 8, "422"), "yv24": ("Y V U", 8, "444"),
    "nv12": ("Y UV", 8, "420"), "nv16": ("Y UV", 8, "422"), "nv24": ("Y UV", 8, "444"),
    "nv21": ("Y VU", 8, "420"), "nv61": ("Y VU", 8, "422"), "nv42": ("Y VU", 8, "444"),
    "yuyv422": ("YUYV", 8, "422"), "uyvy422": ("UYVY", 8, "422"), "yvyu422": ("YVYU", 8, "422"),
}  # fmt: skip


def component_shapes(name, width, height):
    packing = Packing.of(name)
    chroma = (-(-height // packing.sharing[0]), -(-width // packing.sharing[1]))
    names = sorted(packing.names, key="YUVA".find) if packing.is_yuv else packing.names
    return {each: chroma if each in "UV" else (height, width) for each in names}


def planes_of(name, parts, spare=POISON):
    """Each plane as rows of bytes. Packed 4:2:2 at an odd width has a luma sample to spare."""
    packing, planes = Packing.of(name), []
    for order in packing.planes:
        if order.count("Y") == 2:
            luma = np.pad(parts["Y"], ((0, 0), (0, parts["Y"].shape[1] % 2)), constant_values=spare)
            pair = iter((luma[:, 0::2], luma[:, 1::2]))
            samples = [next(pair) if each == "Y" else parts[each] for each in order]
        else:
            samples = [parts[each] for each in order]
        stored = np.stack(samples, -1).astype(packing.dtype)
        stored = stored << 16 - packing.bits if packing.is_at_top else stored
        planes.append(np.ascontiguousarray(stored).view(np.uint8).reshape(len(stored), -1))
    return planes


@dataclass
class Picture:
    """A frame's components, and how they are laid out in one buffer."""

    name: str
    width: int
    height: int
    parts: dict
    matrix: str = "bt601"
    range: str = "limited"
    slack: tuple = ()
    """The bytes between rows, and before each plane."""
    rotate: int = 0
    mirror: bool = False
    interlaced: bool = False

    @classmethod
    def random(cls, seed, name, width, height, **options):
        rng, packing = np.random.default_rng(seed), Packing.of(name)
        parts = {
            each: rng.random(shape, np.float32)
            if packing.bits == 32
            else rng.integers(0, packing.top + 1, shape)
            for each, shape in component_shapes(name, width, height).items()
        }
        return cls(name, width, height, parts, **options)

    @property
    def packing(self):
        return Packing.of(self.name)

    def lay_out(self):
        """The buffer, which ends with the last row's last byte, with its strides and offsets."""
        pieces, strides, offsets = [], [], []
        for plane, slack in zip(planes_of(self.name, self.parts), (*self.slack, 0, 0, 0, 0), strict=False):
            rows = np.pad(plane, ((0, 0), (slack, 0)), constant_values=POISON)
            offsets.append(sum(map(len, pieces)) + slack)
            strides.append(rows.shape[1])
            pieces.append(rows.ravel())
        return np.concatenate(pieces), strides, offsets

    def frame(self, data):
        _, strides, offsets = self.lay_out()
        colour = {"matrix": self.matrix, "range": self.range} if self.packing.is_yuv else {}
        return rs.Frame(
            data, self.name, self.width, self.height, strides=strides, offsets=offsets,
            rotate=self.rotate, mirror=self.mirror, interlaced=self.interlaced, **colour,
        )  # fmt: skip

    def on(self, backend, **placing):
        return self.frame(Placed(backend, self.lay_out()[0], **placing).array)

    @property
    def _levels(self):
        """The code of black, and the codes from black to white, and across the chroma range."""
        scale = 2 ** (self.packing.bits - 8)
        if self.range == "full":
            return 0, 256 * scale - 1, 256 * scale - 1
        return 16 * scale, 219 * scale, 224 * scale

    def _chroma_rows(self):
        """For each row. Each field is a picture of its own, and the two take turns in both planes."""
        if self.packing.sharing[0] == 1:
            return np.arange(self.height)
        if not self.interlaced:
            return np.arange(self.height) // 2
        rows, stored = np.zeros(self.height, int), np.arange(len(self.parts["U"]))
        for field in range(min(2, len(stored))):
            rows[field::2] = stored[field::2].take(np.arange(len(rows[field::2])) // 2, mode="clip")
        return rows

    def pixels(self, channels):
        """Upright, as (height, width, channels), from 0 to white."""
        turned = np.rot90(self._stored_pixels(channels), -self.rotate // 90)
        return turned[:, ::-1] if self.mirror else turned

    def _stored_pixels(self, channels):
        packing = self.packing
        codes = {name: part.astype(np.float64) for name, part in self.parts.items()}
        parts = {name: code * (packing.white / packing.top) for name, code in codes.items()}
        if channels == "y":
            return (codes["Y"] / 2 ** (packing.bits - 8) if packing.is_yuv else parts["Y"])[..., None]
        if packing.is_yuv:
            (kr, kb), (black, white, spread) = WEIGHTS[self.matrix], self._levels
            rows, columns = self._chroma_rows(), np.arange(self.width) // packing.sharing[1]
            luma = (codes["Y"] - black) / white
            pb, pr = ((codes[name][rows][:, columns] - 2 ** (packing.bits - 1)) / spread for name in "UV")
            red, blue = luma + 2 * (1 - kr) * pr, luma + 2 * (1 - kb) * pb
            green = (luma - kr * red - kb * blue) / (1 - kr - kb)
            parts |= {
                name: np.clip(255 * value, 0, 255)
                for name, value in zip("RGB", (red, green, blue), strict=True)
            }
        elif "Y" in parts:
            parts |= dict.fromkeys("RGB", parts["Y"])
        parts.setdefault("A", np.full((self.height, self.width), float(packing.white)))
        if channels == "gray":
            return (np.stack([parts[name] for name in "RGB"], -1) @ GRAY)[..., None]
        return np.stack([parts[name] for name in channels.upper()], -1)

    def exact_parts(self, pixels, channels):
        """The components, not yet rounded, that stand for some upright pixels."""
        packing = self.packing
        pixels = np.rot90(pixels[:, ::-1] if self.mirror else pixels, self.rotate // 90)
        pixels = pixels if packing.bits == 32 else np.clip(pixels, 0, packing.white)
        per_level = packing.top / packing.white
        if channels == "y":
            return {"Y": pixels[..., 0] * (2 ** (packing.bits - 8) if packing.is_yuv else per_level)}
        names, opaque = (
            "RGB" if channels == "gray" else channels.upper(),
            np.full(pixels.shape[:2], packing.white),
        )
        planes = np.moveaxis(np.broadcast_to(pixels, (*pixels.shape[:2], len(names))), -1, 0)
        parts = {"A": opaque, "0": opaque} | dict(zip(names, planes, strict=True))
        parts["Y"] = np.stack([parts[name] for name in "RGB"], -1) @ GRAY
        codes = {name: parts[name] * per_level for name in self.parts if name in parts}
        if not packing.is_yuv:
            return codes
        (kr, kb), (black, white, spread) = WEIGHTS[self.matrix], self._levels
        luma = (kr * parts["R"] + (1 - kr - kb) * parts["G"] + kb * parts["B"]) / 255
        rows, columns = packing.sharing

        def chroma(own, weight):
            difference = np.pad(
                (own / 255 - luma) / (2 * (1 - weight)),
                ((0, self.height % rows), (0, self.width % columns)),
                "edge",
            )
            if self.interlaced and rows == 2:
                difference = difference[np.argsort(self._chroma_rows(), kind="stable")]
            mean = difference.reshape(len(difference) // rows, rows, -1, columns).mean((1, 3))
            return np.minimum(mean * spread + 2 ** (packing.bits - 1), packing.top)

        return codes | {"Y": black + luma * white, "U": chroma(parts["B"], kb), "V": chroma(parts["R"], kr)}


def _resampled(pixels, extent, interpolation):
    """Along the first dimension."""
    centres = [Fraction((2 * index + 1) * len(pixels), 2 * extent) for index in range(extent)]
    if interpolation == "nearest":
        return pixels[[math.floor(centre) for centre in centres]]
    places = [min(max(centre - Fraction(1, 2), 0), len(pixels) - 1) for centre in centres]
    weights = np.array([float(place % 1) for place in places])[:, None, None]
    return (
        pixels[list(map(math.floor, places))] * (1 - weights) + pixels[list(map(math.ceil, places))] * weights
    )


def expected(
    picture, *, channels="rgb", crop=None, size=None, fit="stretch", border=0, interpolation="bilinear"
):
    """As (channels, height, width)."""
    upright = picture.pixels(channels)
    x, y, width, height = crop or (0, 0, upright.shape[1], len(upright))
    pixels, size = upright[y : y + height, x : x + width], size or (width, height)
    scale = min(Fraction(size[0], width), Fraction(size[1], height))
    inner = [max(round(side * scale), 1) for side in (width, height)] if fit == "letterbox" else size
    pixels = _resampled(_resampled(pixels, inner[1], interpolation).swapaxes(0, 1), inner[0], interpolation)
    result = np.empty((*size, pixels.shape[2]))
    result[...] = border
    left, top = ((outer - side) // 2 for outer, side in zip(size, inner, strict=True))
    result[left : left + inner[0], top : top + inner[1]] = pixels
    return result.T


def random_picture(seed):
    draw = random.Random(seed)
    sides = [1, 2, 3, 5, 16, 17, 31, 32, 50, 64, 67, 130]
    return Picture.random(
        seed,
        draw.choice(FORMATS),
        draw.choice(sides),
        draw.choice(sides[:8]),
        matrix=draw.choice(list(WEIGHTS)),
        range=draw.choice(["limited", "full"]),
        slack=tuple(draw.choices([0, 0, 1, 6, 64], k=3)),
    )


def random_channels(draw, picture):
    return draw.choice(["rgb", "rgb", "bgr", "rgba", "bgra", "gray", *["y"] * ("Y" in picture.parts)])


def random_options(seed, picture):
    draw = random.Random(~seed)
    options = {"channels": random_channels(draw, picture)}
    width, height = (picture.width, picture.height)[:: -1 if picture.rotate % 180 else 1]
    if draw.random() < 0.5:
        x, y = draw.randrange(width) // 2, draw.randrange(height) // 2
        options["crop"] = (
            x,
            y,
            draw.randint((width - x + 1) // 2, width - x),
            draw.randint(1, height - y),
        )
    if draw.random() < 0.6:
        options["size"] = (draw.choice([1, 7, 16, 33, 80, 131]), draw.choice([1, 6, 19, 40]))
        options["interpolation"] = draw.choice(["bilinear", "bilinear", "nearest"])
        options |= draw.choice([{}, {"fit": "letterbox", "border": 114}])
    return options
