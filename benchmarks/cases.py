"""The conversions that are timed.

In workloads.json, `large`, `engines` and `small` are conversions that inference engines make. `ttc` is every third of
the 57 transpositions in Springer et al.'s benchmark for TTC and HPTT, and `ttc_rest` the others.
"""

import json
import math
import re
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import ml_dtypes
import numpy as np

import restride as rs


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
    out_margins: tuple = ()
    """The same for an output with gaps."""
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
        return _with_margins(self.src_shape, self.margins)

    @property
    def whole_out_shape(self):
        return _with_margins(self.dst_shape, self.out_margins)

    def scaled(self, factor):
        first = self.src[0]
        return replace(self, sizes=self.sizes | {first: self.sizes[first] * factor})

    def sliced(self, whole):
        return _inside(whole, self.src_shape, self.margins)

    def sliced_out(self, whole):
        return _inside(whole, self.dst_shape, self.out_margins)

    def random_source(self):
        """The array that the source is sliced from: numbers that every peer casts alike."""
        values = np.random.default_rng(0).uniform(0, 127, 1_000_003).astype(numpy_dtype(self.src_dtype))
        whole = np.empty(math.prod(self.whole_shape), values.dtype)
        for start in range(0, len(whole), len(values)):
            whole[start : start + len(values)] = values[: len(whole) - start]
        return whole.reshape(self.whole_shape)


def _with_margins(shape, margins):
    return tuple(extent + sum(margin) for extent, margin in zip_longest(shape, margins, fillvalue=()))


def _inside(whole, shape, margins):
    pairs = zip(shape, margins, strict=False)
    return whole[tuple(slice(before, before + extent) for extent, (before, _) in pairs)]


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
