"""The conversions that are timed.

workloads.json has three groups. `large` and `small` are conversions that inference engines make; `ttc` is 19
of the 57 transpositions in Springer et al.'s benchmark for TTC and HPTT. `random` draws fresh cases.
"""

import json
import math
import random
import re
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np

import restride as rs

_RANDOM_BYTES = 256 << 20
_CASTS = [
    ("float32", "float16"),
    ("float32", "bfloat16"),
    ("float16", "float32"),
    ("uint8", "float16"),
    ("float32", "uint8"),
]
_MOVES = [(name, name) for name in ("uint8", "int8", "float16", "bfloat16", "float32", "float32", "float64")]


@dataclass(frozen=True)
class Case:
    name: str
    src: str
    dst: str
    sizes: dict
    src_dtype: str
    dst_dtype: str
    mean: list | None = None
    std: list | None = None
    margins: tuple = ()
    """How much of each dimension the source is sliced out of lies before and after it."""
    numpy_out: bool = False
    """The output is aligned as NumPy leaves it, and not to a cache line."""

    @property
    def src_shape(self):
        return rs.Format(self.src).shape(self.sizes)

    @property
    def dst_shape(self):
        return rs.Format(self.dst).shape(self.sizes)

    @property
    def nbytes(self):
        """Read and written."""
        return rs.Format(self.src, self.src_dtype).nbytes(self.sizes) + rs.Format(
            self.dst, self.dst_dtype
        ).nbytes(self.sizes)

    @property
    def options(self):
        return {"dtype": self.dst_dtype, "sizes": self.sizes, "mean": self.mean, "std": self.std}

    @property
    def whole_shape(self):
        margins = self.margins or [(0, 0)] * len(self.src_shape)
        return tuple(extent + sum(margin) for extent, margin in zip(self.src_shape, margins, strict=True))

    def scaled(self, factor):
        first = self.src[0]
        return replace(self, sizes=self.sizes | {first: self.sizes[first] * factor})

    def sliced(self, whole):
        pairs = zip(self.src_shape, self.margins, strict=False)
        return whole[tuple(slice(before, before + extent) for extent, (before, _) in pairs)]

    def random_source(self):
        """The array that the source is sliced from: numbers that every peer casts alike."""
        values = np.random.default_rng(0).uniform(0, 127, 1_000_003).astype(numpy_dtype(self.src_dtype))
        whole = np.empty(math.prod(self.whole_shape), values.dtype)
        for start in range(0, len(whole), len(values)):
            whole[start : start + len(values)] = values[: len(whole) - start]
        return whole.reshape(self.whole_shape)


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def pieces(layout):
    """(axis, block size or None), for layouts without steps."""
    return [
        (axis.upper(), int(size) if size else None) for size, axis in re.findall(r"(\d*)([A-Za-z])", layout)
    ]


def listed_cases(group):
    return [
        Case(**fields) for fields in json.loads(Path(__file__).with_name("workloads.json").read_text())[group]
    ]


def random_case(seed):
    """Ranks 2 to 8, extents from 2 up, blocks on either side, all element widths, and sliced sources."""
    draw = random.Random(seed)
    axes = "ABCDEFGH"[: draw.randint(2, 8)]
    src_dtype, dst_dtype = draw.choice(_MOVES + _MOVES + _CASTS)
    elements = 2 * _RANDOM_BYTES / (numpy_dtype(src_dtype).itemsize + numpy_dtype(dst_dtype).itemsize)
    while True:
        shares = [draw.random() for _ in axes]
        sizes = {
            axis: max(2, round(elements ** (share / sum(shares))))
            for axis, share in zip(axes, shares, strict=True)
        }
        src, dst = _with_block(draw, axes), _with_block(draw, "".join(draw.sample(axes, len(axes))))
        rank = len(pieces(src))
        margins = tuple(
            (draw.randint(0, 3), draw.randint(0, 3)) if draw.random() < 1 / rank else (0, 0)
            for _ in range(rank)
        )
        case = Case(
            f"random{seed}",
            src,
            dst,
            sizes,
            src_dtype,
            dst_dtype,
            margins=margins * (draw.random() < 0.3),
            numpy_out=True,
        )
        stored = max(math.prod(shape) for shape in (case.whole_shape, case.dst_shape))
        if src != dst and 0.7 * elements < math.prod(sizes.values()) <= stored < 1.4 * elements:
            return case


def _with_block(draw, layout):
    return layout + (
        f"{draw.choice([2, 4, 8, 16, 32])}{draw.choice(layout).lower()}" if draw.random() < 0.3 else ""
    )
