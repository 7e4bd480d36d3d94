"""A format at given sizes, in words and numbers."""

from __future__ import annotations

import math

from restride._format.formats import Format, storage_of
from restride._format.storage import Sizes
from restride._inspect.digits import digits_of, simplified


def facts(fmt: Format, sizes: Sizes) -> dict[str, str]:
    shape = fmt.shape(sizes)
    image = f", an image {shape[1]} wide and {shape[0]} high" if fmt.is_texture and len(shape) == 3 else ""
    return {
        "shape": f"{shape}{image}",
        "bytes": f"{fmt.nbytes(sizes):,}",
        "padding": padding_share(fmt, sizes),
        "offset": offset_formula(fmt, sizes),
    }


def stored_elements(fmt: Format, sizes: Sizes) -> int:
    """With padding and gaps."""
    return fmt.nbytes(sizes) * 8 // storage_of(fmt).element.bits


def padding_share(fmt: Format, sizes: Sizes) -> str:
    """Gaps count as padding."""
    stored = stored_elements(fmt, sizes)
    padding = stored - math.prod(sizes[axis] for axis in fmt.axes)
    return f"{padding / stored:.1%} ({padding:,} of {stored:,} elements)" if padding else "none"


def offset_formula(fmt: Format, sizes: Sizes) -> str:
    """`Format.offset` as a Python expression in the axes' small letters."""
    leads = {axis: fmt.pad.get(axis, (0, 0))[0] for axis in fmt.axes}
    digits = simplified(digits_of(fmt, sizes), {axis: lead + sizes[axis] for axis, lead in leads.items()})
    terms = []
    for axis, step, extent, stride in sorted(digits, key=lambda digit: digit.stride, reverse=True):
        index = f"({axis.lower()}+{leads[axis]})" if leads[axis] else axis.lower()
        wraps = step * extent < leads[axis] + sizes[axis]
        digit = index + f"//{step}" * (step > 1) + f"%{extent}" * wraps
        terms.append(
            digit if stride == 1 else f"{digit}*{stride}" if digit == index else f"({digit})*{stride}"
        )
    return " + ".join(terms) or "0"
