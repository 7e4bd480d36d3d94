"""The record that each picture of a launch has when they are not all alike. The host packs what kernels read here.

A record has a part on the frame, and then one on how the result is made from it.
"""

from __future__ import annotations

from collections.abc import Sequence

from restride._codegen.ir import F32, I32, I64, U32, Block, Field, Type
from restride._format.sampling import BOX, CROP, Resampling, Sampling

RECORDS, WEIGHTS = "records", "weights"
MAX_PLANES = 4
FIRST, SECOND = "first", "second"
"""The two passes of a resampler."""


def _block(*groups: tuple[Type, str, Sequence[object]]) -> Block:
    """Each group has a type, names with a gap, and what fills the gap."""
    return Block(
        Field(name.replace("{}", str(filler)), type_, is_value=True)
        for type_, names, fillers in groups
        for filler in fillers
        for name in names.split()
    )


_ONCE, _SIDES = [""], ("width", "height")

FRAME = _block(
    (I64, "offset{} stride{}", range(MAX_PLANES)),
    (I32, "row_bytes{}", range(MAX_PLANES)),
    (I32, "rows1 frame_width frame_height", _ONCE),
    (F32, "black gain rv gu gv bu", _ONCE),
)
PLACE = _block(
    (I32, "left top width height across down", _ONCE),
    (F32, "fraction_{}", _SIDES),
    (U32, "{}_reciprocal {}_shift", ("across", "down")),
)
CUT = _block((I32, "start_{} crop_{} last_{}", _SIDES), (F32, "part_{} skip_{}", _SIDES))
"""For each axis: the first pixel that a box touches, its size in whole pixels, and how far on the last one is. Then
the fraction of its size, and that of its start times twice the picture's size."""
MATRIX = _block((F32, "m{}", range(9)))
"""From the result to the frame, row by row."""
PASSES = _block(
    (I32, "{}_table {}_taps {}_count {}_zero {}_direction {}_origin {}_low {}_high {}_size", (FIRST, SECOND)),
    (I32, "is_vertical_first is_first_along_rows premultiplies", _ONCE),
)
"""`resampling.Pass` explains these."""


def parts_of(key: Sampling | Resampling) -> tuple[Block, ...]:
    if isinstance(key, Resampling):
        return FRAME, PASSES
    return (FRAME, PLACE, CUT) if key.mapping in (CROP, BOX) else (FRAME, MATRIX)


def record_bytes(key: Sampling | Resampling) -> int:
    return sum(part.layout.size for part in parts_of(key))
