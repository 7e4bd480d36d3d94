"""Frames in plain NumPy and float64. It shares no code with restride."""

import math
import random
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

import restride as rs
from tests.support.backends import POISON, Placed

RGB_FORMATS = ["rgba", "bgra", "rgb24", "bgr24"]
YUV_FORMATS = ["nv12", "nv21", "yuv420p", "yv12", "yuyv422", "uyvy422", "p010"]
FORMATS = [*RGB_FORMATS, "gray", *YUV_FORMATS]
WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
GRAY = np.array([0.299, 0.587, 0.114])


def component_shapes(name, width, height):
    if name in RGB_FORMATS:
        return dict.fromkeys(name.rstrip("24").upper(), (height, width))
    chroma = (height if name.endswith("422") else -(-height // 2), -(-width // 2))
    return {"Y": (height, width)} | ({} if name == "gray" else dict.fromkeys("UV", chroma))


def planes_of(name, parts, spare=POISON):
    """Each plane as rows of bytes. 4:2:2 at an odd width has a luma byte to spare."""
    if name in RGB_FORMATS or name == "gray":
        planes = [np.stack(list(parts.values()), -1)]
    elif name.endswith("422"):
        luma = np.pad(parts["Y"], ((0, 0), (0, parts["Y"].shape[1] % 2)), constant_values=spare)
        pair = iter((luma[:, 0::2], luma[:, 1::2]))
        planes = [np.stack([next(pair) if each == "y" else parts[each.upper()] for each in name[:4]], -1)]
    else:
        chroma = [parts[each] for each in ("VU" if name in ("nv21", "yv12") else "UV")]
        planes = [parts["Y"], *(chroma if name in ("yuv420p", "yv12") else [np.stack(chroma, -1)])]
    stored = (plane.astype("<u2") << 6 if name == "p010" else plane.astype(np.uint8) for plane in planes)
    return [np.ascontiguousarray(plane).view(np.uint8).reshape(len(plane), -1) for plane in stored]


@dataclass
class Picture:
    """A frame's components, and how they are laid out in one buffer."""

    name: str
    width: int
    height: int
    parts: dict
    matrix: str = "bt601"
    range: str = "limited"
    slack: tuple = (0, 0, 0)
    """The bytes between rows, and before each plane."""
    rotate: int = 0
    mirror: bool = False
    interlaced: bool = False

    @classmethod
    def random(cls, seed, name, width, height, **options):
        rng, top = np.random.default_rng(seed), 1024 if name == "p010" else 256
        parts = {
            each: rng.integers(0, top, shape) for each, shape in component_shapes(name, width, height).items()
        }
        return cls(name, width, height, parts, **options)

    def lay_out(self):
        """The buffer, which ends with the last row's last byte, with its strides and offsets."""
        pieces, strides, offsets = [], [], []
        for plane, slack in zip(planes_of(self.name, self.parts), self.slack, strict=False):
            rows = np.pad(plane, ((0, 0), (slack, 0)), constant_values=POISON)
            offsets.append(sum(map(len, pieces)) + slack)
            strides.append(rows.shape[1])
            pieces.append(rows.ravel())
        return np.concatenate(pieces), strides, offsets

    def frame(self, data):
        _, strides, offsets = self.lay_out()
        colour = {"matrix": self.matrix, "range": self.range} if self.name in YUV_FORMATS else {}
        return rs.Frame(
            data, self.name, self.width, self.height, strides=strides, offsets=offsets,
            rotate=self.rotate, mirror=self.mirror, interlaced=self.interlaced, **colour,
        )  # fmt: skip

    def on(self, backend, **placing):
        return self.frame(Placed(backend, self.lay_out()[0], **placing).array)

    @property
    def _levels(self):
        """The code of black, and the codes from black to white, and across the chroma range."""
        scale = 4 if self.name == "p010" else 1
        if self.range == "full":
            return 0, 256 * scale - 1, 256 * scale - 1
        return 16 * scale, 219 * scale, 224 * scale

    def _chroma_rows(self):
        """For each row. Each field is a picture of its own, and the two take turns in both planes."""
        if self.name.endswith("422"):
            return np.arange(self.height)
        if not self.interlaced:
            return np.arange(self.height) // 2
        rows, stored = np.zeros(self.height, int), np.arange(len(self.parts["U"]))
        for field in range(min(2, len(stored))):
            rows[field::2] = stored[field::2].take(np.arange(len(rows[field::2])) // 2, mode="clip")
        return rows

    def pixels(self, channels):
        """Upright, as (height, width, channels), from 0 to 255."""
        turned = np.rot90(self._stored_pixels(channels), -self.rotate // 90)
        return turned[:, ::-1] if self.mirror else turned

    def _stored_pixels(self, channels):
        parts = {name: part.astype(np.float64) for name, part in self.parts.items()}
        if channels == "y":
            return parts["Y"][..., None] / (4 if self.name == "p010" else 1)
        if self.name == "gray":
            parts = dict.fromkeys("RGB", parts["Y"])
        elif self.name in YUV_FORMATS:
            (kr, kb), (black, white, spread) = WEIGHTS[self.matrix], self._levels
            rows, columns = self._chroma_rows(), np.arange(self.width) // 2
            luma = (parts["Y"] - black) / white
            pb, pr = (
                (parts[name][rows][:, columns] - (512 if self.name == "p010" else 128)) / spread
                for name in "UV"
            )
            red, blue = luma + 2 * (1 - kr) * pr, luma + 2 * (1 - kb) * pb
            green = (luma - kr * red - kb * blue) / (1 - kr - kb)
            parts = {
                name: np.clip(255 * value, 0, 255)
                for name, value in zip("RGB", (red, green, blue), strict=True)
            }
        parts.setdefault("A", np.full((self.height, self.width), 255.0))
        if channels == "gray":
            return (np.stack([parts[name] for name in "RGB"], -1) @ GRAY)[..., None]
        return np.stack([parts[name] for name in channels.upper()], -1)

    def exact_parts(self, pixels, channels):
        """The components, not yet rounded, that stand for some upright pixels."""
        pixels = np.rot90(np.clip(pixels[:, ::-1] if self.mirror else pixels, 0, 255), self.rotate // 90)
        if channels == "y":
            return {"Y": pixels[..., 0] * (4 if self.name == "p010" else 1)}
        names = "RGB" if channels == "gray" else channels.upper()
        parts = {"A": np.full(pixels.shape[:2], 255.0)} | dict(
            zip(
                names,
                np.moveaxis(np.broadcast_to(pixels, (*pixels.shape[:2], len(names))), -1, 0),
                strict=True,
            )
        )
        if self.name in RGB_FORMATS:
            return {name: parts[name] for name in self.parts}
        if self.name == "gray":
            return {"Y": np.stack([parts[name] for name in "RGB"], -1) @ GRAY}
        (kr, kb), (black, white, spread) = WEIGHTS[self.matrix], self._levels
        luma = (kr * parts["R"] + (1 - kr - kb) * parts["G"] + kb * parts["B"]) / 255
        rows = 1 if self.name.endswith("422") else 2

        def chroma(own, weight):
            difference = np.pad(
                (own / 255 - luma) / (2 * (1 - weight)),
                ((0, self.height % rows), (0, self.width % 2)),
                "edge",
            )
            if self.interlaced and rows == 2:
                difference = difference[np.argsort(self._chroma_rows(), kind="stable")]
            mean = difference.reshape(len(difference) // rows, rows, -1, 2).mean((1, 3))
            return np.minimum(
                mean * spread + (512 if self.name == "p010" else 128), 1023 if self.name == "p010" else 255
            )

        return {"Y": black + luma * white, "U": chroma(parts["B"], kb), "V": chroma(parts["R"], kr)}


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
