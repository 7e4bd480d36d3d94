"""What the shapes of a frame's arrays say about it."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from restride._base.errors import ArgumentError
from restride._describe.placement import ArraySpec
from restride._format.pixels import Pixels


def is_stack(specs: Sequence[ArraySpec], pixels: Pixels) -> bool:
    """Whether they are one array of shape (planes, height, width)."""
    shape = specs[0].shape if len(specs) == 1 else ()
    return len(shape) == 3 and shape[0] == len(pixels.planes) and _can_stack(pixels)


def _can_stack(pixels: Pixels) -> bool:
    is_planar = len(pixels.components) == len(pixels.planes) > 1
    return is_planar and not any(each.x_shift or each.y_shift for each in pixels.components)


def unstacked(stack: ArraySpec) -> list[ArraySpec]:
    return [stack._replace(shape=stack.shape[1:], strides=stack.strides[1:])] * stack.shape[0]


def size_from_shapes(specs: Sequence[ArraySpec], name: str, pixels: Pixels) -> tuple[int, int]:
    """The width and the height of the one picture that fills the arrays exactly."""
    planes = unstacked(specs[0]) if is_stack(specs, pixels) else specs
    if size := _size_of_first(planes[0], pixels):
        if len(planes) < len(pixels.planes):
            size = _above_other_planes(*size, pixels)
        elif not all(_is_filled(spec, plane, pixels, *size) for plane, spec in enumerate(planes)):
            size = None
    if not size:
        shapes = ", ".join(f"{spec.dtype} {spec.shape}" for spec in specs)
        raise ArgumentError(
            f"data is {shapes}, which does not say the size of a {name} frame; "
            f"give width and height, or {_shapes_wanted(pixels)}"
        )
    return size


def _size_of_first(spec: ArraySpec, pixels: Pixels) -> tuple[int, int] | None:
    """Rows of bare bytes do not count: they may be padded, or a picture in another format."""
    if len(spec.shape) not in (2, 3):
        return None
    rows, columns, depth = (*spec.shape, 1)[:3]
    return (columns, rows) if depth * spec.dtype.size == pixels.components[0].step else None


def _is_filled(spec: ArraySpec, plane: int, pixels: Pixels, width: int, height: int) -> bool:
    rows = pixels.rows(plane, height)
    return spec.shape[:1] == (rows,) and spec.nbytes == rows * pixels.row_bytes(plane, width)


def _rows_per_row(pixels: Pixels) -> Fraction:
    """The length of all planes, in that of the first: 3/2 for 4:2:0."""
    return sum((Fraction(1, 1 << each.x_shift + each.y_shift) for each in pixels.components), Fraction())


def _above_other_planes(width: int, rows: int, pixels: Pixels) -> tuple[int, int] | None:
    height = rows / _rows_per_row(pixels)
    if any(width % (1 << each.x_shift) or height % (1 << each.y_shift) for each in pixels.components):
        return None
    return width, int(height)


def _shapes_wanted(pixels: Pixels) -> str:
    dtype, first = "float32" if pixels.is_float else f"uint{8 * pixels.sample_bytes}", pixels.components[0]
    if len(pixels.planes) == 1:
        depth = first.step // pixels.sample_bytes
        shape = f"(height, width, {depth})" if depth > 1 else "(height, width)"
        return f"a {dtype} array of shape {shape}" + " with an even width" * pixels.is_yuv
    if _can_stack(pixels):
        whole = f"({len(pixels.planes)}, height, width)"
    else:
        whole = f"(height * {_rows_per_row(pixels)}, width) with even sides"
    return (
        f"a {dtype} array of shape {whole}, or a list of {len(pixels.planes)} planes, each in its own shape"
    )
