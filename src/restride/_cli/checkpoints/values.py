"""Questions about a whole layer's floats, answered without a temporary of its size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._api import convert
from restride._base.dtypes import as_dtype
from restride._weights import FLOAT, Field

_CHUNK = 1 << 17
"""Elements that stay in the cache together."""


def largest_magnitude(values: NDArray[Any]) -> float:
    """NaN if there is one. NumPy is slow with 16-bit floats, but their bits are in the same order."""
    size, sign = values.itemsize, 1 << 8 * values.itemsize - 1
    above, below = (int(values.view(f"{kind}{size}").max(initial=0)) for kind in "iu")
    return float(np.array(max(above, below - sign), f"u{size}").view(values.dtype))


def is_finite(stored: NDArray[Any], fields: Sequence[Field]) -> bool:
    """Whether all the floats among a tensor's fields are. Codes of 4 bits cannot be otherwise."""
    for field in fields:
        dtype = as_dtype(stored.dtype) if field.dtype is FLOAT else field.dtype
        if dtype.kind != "float" or dtype.bits < 8:
            continue
        data = stored.reshape(-1).view(np.uint8)
        if record_bytes := field.record[1]:
            data = data.reshape(-1, record_bytes)[:, field.offset : field.offset + dtype.size].copy()
        values = data.view(dtype.to_numpy())
        if not math.isfinite(largest_magnitude(values) if dtype.has_sign else data.max().view(values.dtype)):
            return False
    return True


def relative_error(original: NDArray[Any], restored: NDArray[Any]) -> float:
    """The root mean square of their difference, over that of the original."""
    flat, lost, total = (original.reshape(-1), restored.reshape(-1)), 0.0, 0.0
    buffers = np.empty((2, _CHUNK), np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, original.size, _CHUNK):
            old, new = (
                convert(values[start : start + _CHUNK], "N", "N", out=buffer[: original.size - start])
                for values, buffer in zip(flat, buffers, strict=True)
            )
            new -= old
            lost, total = lost + float(new @ new), total + float(old @ old)
    return math.sqrt(lost / total) if total else 0.0
