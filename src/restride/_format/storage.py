"""`Storage`: how elements lie in memory. It is what the engine keeps of a `Format`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from restride._base.arithmetic import ceil_div, round_up
from restride._base.dtypes import UINT8, UNPACKED, DType, Packing
from restride._base.errors import ArgumentError, ArgumentTypeError, FormatError
from restride._format.notation import Layout, Piece, parse_layout
from restride._format.presets import Preset
from restride._format.text import options_to_text

Sizes = Mapping[str, int]

RGBA = 4


class Dimension(NamedTuple):
    """A piece at given sizes: its number of positions, and the offset from one to the next."""

    piece: Piece
    extent: int
    stride: int


@dataclass(frozen=True, eq=False)
class Storage:
    """A format's checked options, but for its quant, so that a cache never keeps scales alive.

    Its methods trust their sizes, which may therefore be symbols.
    """

    layout: Layout
    dtype: DType | None = None
    fill: complex | None = None
    pad: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    align: Mapping[str, int] = field(default_factory=dict)
    strides: Mapping[str, int] = field(default_factory=dict)
    bitorder: str = "little"
    texel: int = RGBA
    preset: Preset | None = None
    text: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", self._spell())
        if self.dtype is None:
            return
        if self.fill is not None:
            self.dtype.encode(self.fill)
        for axis, stride in self.strides.items():
            if stride % self.dtype.size:
                raise FormatError(
                    f"the stride of {axis} is {stride} bytes, "
                    f"which is not a whole number of {self.dtype} elements"
                )

    def with_dtype(self, dtype: DType) -> Storage:
        if dtype == self.dtype:
            return self
        if self.preset and self.preset.other_layouts:
            return replace(self, dtype=dtype, layout=parse_layout(self.preset.layout_for(dtype)))
        return replace(self, dtype=dtype)

    @property
    def options(self) -> dict[str, Any]:
        """As `Format` takes them, with None for a default."""
        return {
            "dtype": self.dtype,
            "fill": self.fill,
            "pad": self.pad,
            "align": self.align,
            "strides": self.strides,
            "bitorder": None if self.bitorder == "little" else self.bitorder,
            "texel": None if self.texel == RGBA else self.texel,
        }

    def _spell(self) -> str:
        # A layout says all that a preset does, unless the preset also refuses some tensors.
        preset, options = self.preset, self.options
        name = preset.name if preset and preset.refuses_some_tensors else str(self.layout)
        if preset and preset.bitorder:
            options["bitorder"] = self.bitorder
        return name + options_to_text(options)

    def __str__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Storage) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    @property
    def axes(self) -> tuple[str, ...]:
        return self.layout.axes

    @property
    def is_texture(self) -> bool:
        return self.layout.row_pieces is not None

    @property
    def has_gaps(self) -> bool:
        """No dense array has such a format's shape, so a result is a flat buffer."""
        return bool(self.align or self.strides)

    @property
    def element(self) -> DType:
        if self.dtype is None:
            raise ArgumentTypeError(
                f"Format({self.text!r}) has no dtype; give one, as in Format({self.text!r}, 'float32')"
            )
        return self.dtype

    @property
    def array_dtype(self) -> DType:
        """That of an array that holds it."""
        return UINT8 if self.element.bits < 8 else self.element

    @property
    def packing(self) -> Packing:
        if self.dtype is None or self.dtype.per_byte == 1:
            return UNPACKED
        return Packing(self.dtype.per_byte, is_big=self.bitorder == "big")

    def sides(self, axis: str) -> tuple[int, int]:
        return self.pad.get(axis, (0, 0))

    def extent(self, piece: Piece, sizes: Sizes) -> int:
        return piece.size or ceil_div(sizes[piece.axis] + sum(self.sides(piece.axis)), piece.step)

    def check_sizes(self, sizes: Sizes) -> None:
        """Raise if they are beyond what the preset's engine can lay out."""
        preset = self.preset
        for axis in preset.unit_axes if preset else ():
            if preset and sizes[axis] > 1:
                raise ArgumentError(
                    f"{preset.name} has no layout for {axis} > 1, but {axis} is {sizes[axis]}"
                )

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        if not self.has_gaps:
            shape, per_byte = self._shape_in_elements(sizes), self.packing.per_byte
            if per_byte == 1:
                return shape
            if shape and shape[-1] % per_byte == 0:
                return (*shape[:-1], shape[-1] // per_byte)
        return (self.nbytes(sizes) // self.element.size,)

    def nbytes(self, sizes: Sizes) -> int:
        dimensions = self.dimensions(sizes)
        span = dimensions[0].extent * dimensions[0].stride if dimensions else self.element.size
        return ceil_div(span, self.packing.per_byte)

    def dimensions(self, sizes: Sizes, element_size: int | None = None) -> tuple[Dimension, ...]:
        """The pieces, slowest first, as they lie in memory that the format itself lays out."""
        size = stride = element_size or self.element.size
        dimensions = []
        for piece in reversed(self.layout.pieces):
            if piece.size is None:
                stride = self._outer_stride(piece.axis, stride, size)
            dimensions.append(Dimension(piece, self.extent(piece, sizes), stride))
            stride *= dimensions[-1].extent
        return tuple(reversed(dimensions))

    def _outer_stride(self, axis: str, spanned: int, element_size: int) -> int:
        per_byte = self.packing.per_byte
        if axis in self.strides:
            if self.strides[axis] * per_byte < spanned:
                raise ArgumentError(
                    f"the stride of {axis} is {self.strides[axis]} bytes, but one step of {axis} "
                    f"spans {ceil_div(spanned, per_byte)}; strides count bytes, not elements"
                )
            return self.strides[axis] * per_byte
        multiple = math.lcm(self.align[axis] * per_byte, element_size) if axis in self.align else 1
        return round_up(spanned, multiple)

    def _shape_in_elements(self, sizes: Sizes) -> tuple[int, ...]:
        extents = [self.extent(piece, sizes) for piece in self.layout.pieces]
        bar = self.layout.row_pieces
        if bar is None:
            return tuple(extents)
        height, row = math.prod(extents[:bar]), math.prod(extents[bar:])
        if row % self.texel:
            raise ArgumentError(
                f"a row of {self.layout} has {row} elements, which is not a whole number of texels "
                f"of {self.texel}; end the layout with a block of {self.texel}"
            )
        return height, row // self.texel, self.texel
