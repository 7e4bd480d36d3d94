"""Memory as a grid of cells, read like text. The terminal and SVG draw the same grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from restride._base.dtypes import FLOAT32
from restride._base.errors import ArgumentError
from restride._format.drawing.digits import Digits, digits_of
from restride._format.storage import Sizes, Storage

# Light enough for black text, and neighbours differ in lightness as well as in hue.
PALETTE = ("#8ecae6", "#ffb703", "#b5e48c", "#f497b5", "#cdb4f6", "#fff099", "#5fd0b5", "#f9a070")

_MAX_COLUMNS = 32
_CUSTOMARY_ORDER = "GNOIRCDHW"


class Cell(NamedTuple):
    kind: Literal["element", "padding", "gap"]
    label: str = ""
    colour: str = ""


class DrawnRow(NamedTuple):
    offset: int
    cells: tuple[Cell, ...]


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    rows: tuple[DrawnRow, ...]
    label_length: int
    legend: tuple[Cell, ...]
    footer: str
    """Says what was left out, if anything."""


def draw(
    storage: Storage, name: str, sizes: Sizes, *, width: int, max_rows: int = 32, colour_by: str | None = None
) -> Picture:
    """`width` is in characters. An axis without a size gets a small one that shows its blocks and padding."""
    for axis in (*sizes, *filter(None, [colour_by])):
        if axis not in storage.axes:
            raise ArgumentError(
                f"{storage.layout} has no axis {axis!r}; its axes are {', '.join(storage.axes)}"
            )
    sizes = {
        axis: sizes.get(axis, _telling_size(storage, axis)) for axis in sorted(storage.axes, key=_custom)
    }
    storage.check_sizes(sizes)
    title = f"{name} at " + ", ".join(f"{axis}={extent}" for axis, extent in sizes.items())
    if storage.dtype is None:
        title += " (as float32)" * storage.has_gaps
        storage = storage.with_dtype(FLOAT32)

    stored = _stored_elements(storage, sizes)
    labelled = [axis for axis in sizes if sizes[axis] != 1] or list(sizes)
    colour_by = colour_by or _telling_axis(storage, labelled)
    cells = _Cells(storage, sizes, labelled, colour_by)
    label_length = max(len(",".join(str(sizes[axis] - 1) for axis in labelled)), 1)
    columns = min(max((width - len(f"{stored} ")) // (label_length + 2), 1), _MAX_COLUMNS)
    if storage.is_texture and not storage.has_gaps and stored:
        height, texels, _ = storage.shape(sizes)
        title += f", an image {texels} wide and {height} high"
        title += " (rows wrapped)" * (columns < stored // height)
        columns = min(columns, stored // height)
    spans = itertools.islice(_row_spans(range(stored), cells.digits, columns), max_rows) if stored else ()
    rows = tuple(DrawnRow(span.start, tuple(map(cells.at, span))) for span in spans)

    shown = rows[-1].offset + len(rows[-1].cells) if rows else 0
    return Picture(
        title,
        f"Each cell holds its index ({','.join(labelled)}), each row starts with its offset. "
        f"Padding: {padding_share(storage, sizes)}",
        rows,
        label_length,
        _legend(rows, colour_by, sizes),
        f"... and {stored - shown:,} more elements" if shown < stored else "",
    )


def padding_share(storage: Storage, sizes: Sizes) -> str:
    """Gaps count as padding."""
    stored = _stored_elements(storage, sizes)
    padding = stored - math.prod(sizes[axis] for axis in storage.axes)
    return f"{padding / stored:.1%} ({padding:,} of {stored:,} elements)" if padding else "none"


def _stored_elements(storage: Storage, sizes: Sizes) -> int:
    return storage.nbytes(sizes) * 8 // storage.element.bits


def _custom(axis: str) -> int:
    """So that an element has the same label in every layout."""
    return (_CUSTOMARY_ORDER + axis).index(axis) * 256 + ord(axis)


def _telling_size(storage: Storage, axis: str) -> int:
    if storage.preset and axis in storage.preset.unit_axes:
        return 1
    block = next(piece.step for piece in storage.layout.pieces if piece.axis == axis and piece.size is None)
    if block > 1:
        return block + min(block // 2, 2)
    is_plain_batch = axis == "N" and storage.axes[0] == "N" and len(storage.axes) > 3
    return 1 if is_plain_batch else 3 if axis in "CW" else 2


def _telling_axis(storage: Storage, labelled: list[str]) -> str | None:
    """The axis of the fastest block; else the channels, or failing that the first axis."""
    blocked = [piece.axis for piece in reversed(storage.layout.pieces) if piece.size]
    return next((axis for axis in (*blocked, "C", *labelled) if axis in labelled), None)


class _Cells:
    def __init__(self, storage: Storage, sizes: Sizes, labelled: list[str], colour_by: str | None) -> None:
        self.digits = digits_of(storage, sizes)
        self._origin = {axis: -storage.sides(axis)[0] for axis in sizes}
        self._sizes, self._labelled, self._colour_by = sizes, labelled, colour_by

    def at(self, offset: int) -> Cell:
        index = dict(self._origin)
        for axis, step, extent, stride in self.digits:
            position, offset = divmod(offset, stride)
            if position >= extent:
                return Cell("gap")
            index[axis] += position * step
        if offset:
            return Cell("gap")
        if not all(0 <= index[axis] < extent for axis, extent in self._sizes.items()):
            return Cell("padding")
        shade = index[self._colour_by] if self._colour_by else 0
        label = ",".join(str(index[axis]) for axis in self._labelled)
        return Cell("element", label, PALETTE[shade % len(PALETTE)])


def _row_spans(span: range, digits: Digits, columns: int) -> Iterator[range]:
    """Rows end where pieces do. A gap takes one row at most."""
    if len(span) <= columns or not digits:
        yield span[:columns]
        return
    _, _, extent, stride = digits[0]
    filled, gap = span[: extent * stride], span[extent * stride :]
    if stride * 4 > columns:
        for start in filled[::stride]:
            yield from _row_spans(range(start, start + stride), digits[1:], columns)
    else:
        length = stride << (columns // stride).bit_length() - 1
        yield from (range(start, min(start + length, filled.stop)) for start in filled[::length])
    if gap:
        yield gap[:columns]


def _legend(rows: tuple[DrawnRow, ...], colour_by: str | None, sizes: Sizes) -> tuple[Cell, ...]:
    entries = []
    if colour_by:
        repeats = sizes[colour_by] > len(PALETTE)
        axis = colour_by.lower() + f"%{len(PALETTE)}" * repeats
        entries = [
            Cell("element", f"{axis}={i}", colour) for i, colour in enumerate(PALETTE[: sizes[colour_by]])
        ]
    kinds = {cell.kind for row in rows for cell in row.cells}
    return (
        *entries,
        *(cell for cell in (Cell("padding", "padding"), Cell("gap", "gap")) if cell.kind in kinds),
    )
