"""The gradient of a conversion, for every framework.

A conversion is linear in x, so its gradient is the conversion the other way, with the same std and no mean.
Padding in x had no effect on the result, and so gets zeros.
"""

from __future__ import annotations

from dataclasses import replace

from restride._base.dtypes import DType
from restride._format.formats import Format
from restride._format.storage import Storage


def obstacle_to_gradient(src: Format, dst: Format, result: DType, *, saturate: bool) -> str | None:
    """As it ends "a gradient cannot be carried ..."."""
    if src.quant or dst.quant:
        return "through quantised codes"
    if result.bits < 8 or not result.name.startswith(("float", "bfloat", "complex")):
        return f"into {result}"
    return "through saturate=True" if saturate else None


def gradient_storage(src: Storage, rank: int) -> Storage:
    """For the gradient of an x of this rank. Unless x is flat, any gaps are in its strides, and not in its shape."""
    return replace(src, fill=0, align={}, strides={}, preset=None) if rank > 1 else replace(src, fill=0)
