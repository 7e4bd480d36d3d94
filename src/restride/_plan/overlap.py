"""Whether a destination shares bytes with its source."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from restride._base.errors import ArgumentError
from restride._describe.placement import ArraySpec, Placement, span_of
from restride._plan.mapped_files import shifts_into_one_file
from restride._runtime.arrays import View
from restride._runtime.host import array_at

_MAX_WORK = 100_000
_SOME_BASE = 1 << 40
"""Keeps offsets into an OpenCL buffer from looking like null pointers."""


class Footprint(NamedTuple):
    """The bytes of an array, counted from its first element."""

    start: int
    stop: int
    dimensions: tuple[tuple[int, int], ...]
    element_size: int = 1

    @classmethod
    def of(cls, placement: Placement) -> Footprint:
        in_bytes = placement.in_bytes
        return cls(*in_bytes.span, tuple(in_bytes.dimensions), in_bytes.element_size)

    @classmethod
    def of_array(cls, spec: ArraySpec) -> Footprint:
        dimensions, size = tuple(zip(spec.shape, spec.strides, strict=True)), spec.dtype.size
        return cls(*span_of(dimensions, size), dimensions, size)

    def overlapping(self, other: Footprint) -> range:
        """The distances from this array to another at which they may share bytes."""
        return range(self.start - other.stop + 1, self.stop - other.start)


def check_apart(
    source: View, read: Footprint, target: View, written: Footprint, names: tuple[str, str] = ("x", "out")
) -> None:
    """Also between the host and a device, which can share memory."""
    src_memory, src = source.library.place_in_memory(source)
    dst_memory, dst = target.library.place_in_memory(target)
    if shifts := shifts_into_one_file(source.array, target.array):
        src, dst = src + shifts[0], dst + shifts[1]
    if src + read.stop <= dst + written.start or dst + written.stop <= src + read.start:
        return
    if src_memory != dst_memory or read.start == read.stop or written.start == written.stop:
        return
    # Views can interleave without touching, as do the even and the odd rows of one array.
    try:
        overlap = np.shares_memory(_as_numpy(src, read), _as_numpy(dst, written), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except (OverflowError, RuntimeError, ValueError):
        overlap = True
    if overlap:
        where = " in the file that both map" if shifts else ""
        raise ArgumentError(
            f"{names[1]} overlaps {names[0]}{where}, and a conversion cannot work in place; pass separate memory"
        )


def _as_numpy(address: int, footprint: Footprint) -> Any:
    """For NumPy's solver, which looks only at addresses."""
    shape, strides = zip((1, 0), *footprint.dimensions, strict=True)
    return array_at(_SOME_BASE + address, shape, strides, f"|V{footprint.element_size}")
