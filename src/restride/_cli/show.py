"""`restride show`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from restride._base.errors import ArgumentError, FormatError
from restride._cli import options
from restride._cli.parsing import read_sizes
from restride._cli.text import printable, quoted_path

if TYPE_CHECKING:
    from restride._cli.files.tensors import FormatRecord
    from restride._format.drawing.picture import Cell, Picture
    from restride._format.formats import Format

_MARKS = {"padding": ".", "gap": "-"}


def show(
    layout: Annotated[
        str,
        Argument(metavar="LAYOUT", help="A layout, a preset, or a .safetensors file that restride wrote."),
    ],
    sizes: options.Sizes = None,
    dtype: Annotated[
        str | None, Option("--dtype", metavar="DTYPE", help="The dtype, on which align and strides depend.")
    ] = None,
    patterns: options.Patterns = None,
    colour_by: Annotated[
        str | None, Option("--color-by", metavar="AXIS", help="The axis whose index gives a cell its colour.")
    ] = None,
    rows: Annotated[
        int, Option("--rows", metavar="N", min=1, max=10_000, help="The most rows to draw.")
    ] = 32,
    svg: Annotated[
        Path | None, Option("--svg", metavar="FILE", help="Write the picture to this file.")
    ] = None,
) -> None:
    """Draw where a layout puts elements and padding.

    An axis without a --size gets a small one.

    \b
      restride show NCHW4c --size N=1,C=6,H=2,W=3
      restride show mnn.image --svg image.svg
    """
    from restride._cli.files.replacing import replacing, unwritable
    from restride._cli.output import console
    from restride._format import formats
    from restride._format.drawing.picture import draw
    from restride._format.drawing.svg import to_svg, width_for

    if svg and svg.suffix.lower() != ".svg":
        raise unwritable(svg, "the extension must be .svg")
    name, (fmt, extents) = (
        _recorded(Path(layout), patterns or ())
        if layout.lower().endswith(".safetensors")
        else (None, (_named(layout, patterns or ()), {}))
    )
    fmt = formats.Format(fmt, dtype)
    storage = formats.storage_of(fmt)
    picture = draw(
        storage,
        f"{printable(name)}: {fmt}" if name else str(fmt),
        formats.read_sizes({**extents, **read_sizes(sizes, fmt)}),
        width=width_for(storage) if svg else console().width,
        max_rows=rows,
        colour_by=colour_by and colour_by.upper(),
    )
    if svg is None:
        _print(picture)
        return
    with replacing(svg) as file:
        file.write(to_svg(picture).encode())


def _named(layout: str, patterns: Sequence[str]) -> Format:
    from restride._cli.files.kinds import KINDS
    from restride._cli.pointers import read_format

    try:
        fmt = read_format(layout)
    except FormatError:
        if Path(layout).suffix.lower() not in KINDS and not os.path.isfile(layout):  # noqa: PTH113
            raise
        raise ArgumentError(
            f"{quoted_path(layout)} is a file that records no layout; name a layout to draw it, "
            f"or find this file's with `restride identify {layout} --like REFERENCE`"
        ) from None
    if patterns:
        raise ArgumentError("--match picks a tensor of a .safetensors file, but this is a layout")
    return fmt


def _recorded(path: Path, patterns: Sequence[str]) -> tuple[str, FormatRecord]:
    from restride._cli.files import safetensors
    from restride._cli.files.convert import concerning
    from restride._cli.files.kinds import opened
    from restride._cli.files.request import is_current
    from restride._cli.files.selection import matching, only

    with opened(path, safetensors.read) as (tensors, _), concerning(quoted_path(path)):
        recorded = [tensor for tensor in matching(tensors, patterns) if is_current(tensor)]
        if not recorded:
            raise ArgumentError("it records no format for that; name a layout instead")
        tensor = only(recorded, ())
    assert tensor.record
    return tensor.name, tensor.record


def _print(picture: Picture) -> None:
    from rich.text import Text

    from restride._cli.output import console

    def drawn(cell: Cell, label: str) -> tuple[str, str]:
        return f" {label} ", f"#000000 on {cell.colour}" if cell.kind == "element" else "dim"

    gutter = len(str(picture.rows[-1].offset)) if picture.rows else 0
    lines = [Text(picture.title, "bold"), Text(picture.caption, "dim"), Text()]
    for offset, cells in picture.rows:
        labels = (_MARKS.get(cell.kind, cell.label).center(picture.label_length) for cell in cells)
        lines.append(Text.assemble((f"{offset:>{gutter}} ", "dim"), *map(drawn, cells, labels)))
    if picture.footer:
        lines.append(Text(picture.footer, "dim"))
    legend = (drawn(cell, f"{_MARKS.get(cell.kind, '')} {cell.label}".strip()) for cell in picture.legend)
    console().print(*lines, Text(), Text.assemble(" " * (gutter + 1), *legend), sep="\n")
