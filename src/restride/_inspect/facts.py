"""A format at given sizes, in words and numbers."""

from __future__ import annotations

from restride._format.drawing.digits import digits_of, simplified
from restride._format.drawing.picture import padding_share
from restride._format.formats import Format, storage_of
from restride._format.storage import Sizes, Storage


def facts(fmt: Format, sizes: Sizes) -> dict[str, str]:
    storage, shape = storage_of(fmt), fmt.shape(sizes)
    image = f", an image {shape[1]} wide and {shape[0]} high" if fmt.is_texture and len(shape) == 3 else ""
    return {
        "shape": f"{shape}{image}",
        "bytes": f"{fmt.nbytes(sizes):,}",
        "padding": padding_share(storage, sizes),
        "offset": offset_formula(storage, sizes),
    }


def offset_formula(storage: Storage, sizes: Sizes) -> str:
    """`Format.offset` as a Python expression in the axes' small letters."""
    leads = {axis: storage.sides(axis)[0] for axis in storage.axes}
    digits = simplified(digits_of(storage, sizes), {axis: lead + sizes[axis] for axis, lead in leads.items()})
    terms = []
    for axis, step, extent, stride in sorted(digits, key=lambda digit: digit.stride, reverse=True):
        index = f"({axis.lower()}+{leads[axis]})" if leads[axis] else axis.lower()
        wraps = step * extent < leads[axis] + sizes[axis]
        digit = index + f"//{step}" * (step > 1) + f"%{extent}" * wraps
        terms.append(
            digit if stride == 1 else f"{digit}*{stride}" if digit == index else f"({digit})*{stride}"
        )
    return " + ".join(terms) or "0"
