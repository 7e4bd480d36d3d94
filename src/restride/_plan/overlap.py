"""Whether a destination shares bytes with its source."""

from __future__ import annotations

from typing import Any

import numpy as np

from restride._base.errors import ArgumentError
from restride._describe.placement import Placement
from restride._runtime.arrays import View
from restride._runtime.host import array_at

_MAX_WORK = 100_000
_SOME_BASE = 1 << 40
"""Keeps offsets into an OpenCL buffer from looking like null pointers."""


def check_apart(source: View, read: Placement, target: View, written: Placement) -> None:
    src_memory, src = source.library.place_in_memory(source)
    dst_memory, dst = target.library.place_in_memory(target)
    if src + read.span.stop <= dst + written.span.start or dst + written.span.stop <= src + read.span.start:
        return
    if src_memory != dst_memory or not (read.span and written.span):
        return
    # Views can interleave without touching, as do the even and the odd rows of one array.
    try:
        overlap = np.shares_memory(_stand_in(src, read), _stand_in(dst, written), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except (OverflowError, RuntimeError, ValueError):
        overlap = True
    if overlap:
        raise ArgumentError("out overlaps x, and a conversion cannot work in place; pass separate memory")


def _stand_in(address: int, placement: Placement) -> Any:
    shape, strides = zip((1, 0), *placement.dimensions, strict=True)
    return array_at(_SOME_BASE + address, shape, strides, f"|V{placement.element_size}")
