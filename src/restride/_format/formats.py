"""`Format`: a layout together with its dtype, padding and strides."""

from __future__ import annotations

import copy
import importlib
import math
import numbers
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from restride._base.arguments import by_axis, read_integer, read_positive
from restride._base.arithmetic import ceil_div, round_up
from restride._base.dtypes import UNPACKED, DType, Packing, as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError, FormatError
from restride._format.notation import Layout, Piece, parse_layout
from restride._format.presets import Preset, find_preset
from restride._format.quant import Quant
from restride._format.text import options_from_text, options_to_text

Sizes = Mapping[str, int]
_Value = TypeVar("_Value")

RGBA = 4


class Dimension(NamedTuple):
    """A piece at given sizes: its number of positions, and the offset from one to the next."""

    piece: Piece
    extent: int
    stride: int


class Format:
    """How a tensor lies in memory.

    Args:
        layout: A layout string such as "NCHW4c", a preset's name, a format's text or another format.
            Arguments left as None keep its values, and mappings merge with its mappings axis by axis.
        dtype: The element type.
        fill: The stored value of all padding. The default is a quant's one zero point, else 0.
        pad: Padding (before, after) around an axis, added before the axis is cut into blocks.
        align: Rounds the stride of an axis's outer piece up to a multiple of this many bytes.
        strides: Sets the stride of an axis's outer piece, in bytes.
        bitorder: Whether the first of the elements that share a byte takes its low bits ("little", the
            default) or its high bits ("big").
        texel: For a texture, the elements in one texel. The default is 4.
        quant: What the stored codes stand for, if the tensor is quantised.
    """

    def __init__(
        self,
        layout: str | Format,
        dtype: object = None,
        *,
        fill: complex | None = None,
        pad: Mapping[str, tuple[int, int]] | None = None,
        align: Mapping[str, int] | None = None,
        strides: Mapping[str, int] | None = None,
        bitorder: str | None = None,
        texel: int | None = None,
        quant: Quant | None = None,
    ) -> None:
        self._preset, self._layout, inherited = _start_from(layout)
        dtype = inherited.get("dtype") if dtype is None else dtype
        self._dtype = None if dtype is None else as_dtype(dtype)
        self._fill = _read_fill(inherited.get("fill") if fill is None else fill)
        pad = self._merge("pad", inherited, pad, _read_pad)
        self._pad = {axis: sides for axis, sides in pad.items() if any(sides)}
        self._align = self._merge("align", inherited, align, read_positive)
        self._strides = self._merge("strides", inherited, strides, read_positive)
        texel = inherited.get("texel") if texel is None else texel
        self._texel = RGBA if texel is None else read_positive("texel", texel)
        if self._texel != RGBA and not self.is_texture:
            raise FormatError(f"texel={texel} needs a texture, but {self.layout} has no bar")
        self._bitorder = _read_bitorder(inherited.get("bitorder") if bitorder is None else bitorder)
        self._quant = self._read_quant(inherited.get("quant") if quant is None else quant)
        if self._dtype is not None:
            self._check_against_dtype(self._dtype)
        self._text = self._spell()

    @classmethod
    def _of(cls, layout: Layout) -> Format:
        """For layouts that the notation has no letters for."""
        fmt = cls("")
        fmt._layout, fmt._text = layout, str(layout)
        return fmt

    def _merge(
        self, option: str, inherited: Mapping[str, Any], given: object, read: Callable[[str, Any], _Value]
    ) -> dict[str, _Value]:
        merged = by_axis(option, inherited.get(option)) | by_axis(option, given)
        for axis in merged:
            if axis not in self.axes:
                raise FormatError(f"{option} names axis {axis!r}, which {self.layout} does not have")
        return {axis: read(f"{option} of {axis}", merged[axis]) for axis in self.axes if axis in merged}

    def _read_quant(self, quant: object) -> Quant | None:
        if quant is not None and not isinstance(quant, Quant):
            raise ArgumentTypeError(f"quant must be a Quant, as in Quant(0.1, 8), not {type(quant).__name__}")
        for axis in quant.block if quant else ():
            if axis not in self.axes:
                raise FormatError(f"the quant's block names axis {axis!r}, which {self.layout} does not have")
        return quant

    def _check_against_dtype(self, dtype: DType) -> None:
        if self._quant:
            check_holds_codes(dtype)
        if self._fill is not None:
            dtype.encode(self._fill)
        for axis, stride in self._strides.items():
            if stride % dtype.size:
                raise FormatError(
                    f"the stride of {axis} is {stride} bytes, which is not a whole number of {dtype} elements"
                )

    def _options(self) -> dict[str, Any]:
        return {
            "dtype": self._dtype,
            "fill": self._fill,
            "pad": self._pad,
            "align": self._align,
            "strides": self._strides,
            "bitorder": None if self._bitorder == "little" else self._bitorder,
            "texel": None if self._texel == RGBA else self._texel,
            "quant": self._quant,
        }

    def _without_quant(self) -> Format:
        """For caches, which must not keep scales alive."""
        if self._quant is None:
            return self
        fmt = copy.copy(self)
        fmt._quant = None
        fmt._text = fmt._spell()
        return fmt

    def _spell(self) -> str:
        # A layout says all that a preset does, unless the preset also refuses some tensors.
        preset = self._preset
        name = preset.name if preset and (preset.unit_axes or preset.holds_codes) else self.layout
        options = self._options()
        if preset and preset.bitorder:
            options["bitorder"] = self._bitorder
        return name + options_to_text(options)

    @property
    def layout(self) -> str:
        """The layout string, in its canonical spelling."""
        return str(self._layout)

    @property
    def axes(self) -> tuple[str, ...]:
        """The logical axes, as capital letters."""
        return self._layout.axes

    @property
    def dtype(self) -> str | None:
        return None if self._dtype is None else self._dtype.name

    @property
    def fill(self) -> complex | None:
        return self._fill

    @property
    def pad(self) -> Mapping[str, tuple[int, int]]:
        return MappingProxyType(self._pad)

    @property
    def align(self) -> Mapping[str, int]:
        return MappingProxyType(self._align)

    @property
    def strides(self) -> Mapping[str, int]:
        return MappingProxyType(self._strides)

    @property
    def bitorder(self) -> str:
        return self._bitorder

    @property
    def quant(self) -> Quant | None:
        """With the preset's zero point, where it has none of its own."""
        quant, zero_point = self._quant, self._preset and self._preset.zero_point
        if not zero_point or (quant and quant.zero_point is not None):
            return quant
        return Quant(quant.scale, zero_point, quant.block) if quant else Quant(1, zero_point)

    @property
    def texel(self) -> int:
        return self._texel

    @property
    def is_texture(self) -> bool:
        return self._layout.row_pieces is not None

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        """The shape of an array of this format, given the logical extent of each axis.

        Elements that share bytes come as uint8, with the last dimension shrunk, or flat if that ends inside a byte.
        """
        return self._shape(self._read_sizes(sizes))

    def _shape(self, sizes: Sizes) -> tuple[int, ...]:
        """Unchecked, so the extents may be symbolic."""
        if not self._is_flat:
            shape, per_byte = self._shape_in_elements(sizes), self._packing.per_byte
            if per_byte == 1:
                return shape
            if shape and shape[-1] % per_byte == 0:
                return (*shape[:-1], shape[-1] // per_byte)
        return (self._nbytes(sizes) // self._element.size,)

    def nbytes(self, sizes: Sizes) -> int:
        """The bytes that a tensor of these sizes takes, padding and gaps included."""
        return self._nbytes(self._read_sizes(sizes))

    def _nbytes(self, sizes: Sizes) -> int:
        dimensions = self._dimensions(sizes)
        span = dimensions[0].extent * dimensions[0].stride if dimensions else self._element.size
        return ceil_div(span, self._packing.per_byte)

    def offset(self, index: Sizes, sizes: Sizes) -> int:
        """How many elements lie before the one at a logical index."""
        sizes, index = self._read_sizes(sizes), self._read_sizes(index, "index")
        for axis in self.axes:
            if index[axis] >= sizes[axis]:
                raise ArgumentError(
                    f"index {index[axis]} is outside axis {axis}, whose extent is {sizes[axis]}"
                )
        size = self._element.size if self._is_flat else 1
        offset = 0
        for piece, extent, stride in self._dimensions(sizes, size):
            padded = index[piece.axis] + self._sides(piece.axis)[0]
            offset += padded // piece.step % extent * stride
        return offset // size

    def __str__(self) -> str:
        """The canonical text, which `Format` reads back."""
        return self._text

    def __repr__(self) -> str:
        return f"Format({self._text!r})"

    def _repr_svg_(self) -> Any:
        """For notebooks. Pictures are drawn far above this layer, so they are found by name."""
        return importlib.import_module("restride._inspect.svg").format_svg(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and self._text == other._text and self._quant == other._quant

    def __hash__(self) -> int:
        return hash(self._text)

    @property
    def _is_flat(self) -> bool:
        return bool(self._align or self._strides)

    @property
    def _element(self) -> DType:
        if self._dtype is None:
            raise ArgumentTypeError(
                f"{self!r} has no dtype; give one, as in Format({self._text!r}, 'float32')"
            )
        return self._dtype

    @property
    def _packing(self) -> Packing:
        if self._dtype is None or self._dtype.per_byte == 1:
            return UNPACKED
        return Packing(self._dtype.per_byte, is_big=self._bitorder == "big")

    def _sides(self, axis: str) -> tuple[int, int]:
        return self._pad.get(axis, (0, 0))

    def _extent(self, piece: Piece, sizes: Sizes) -> int:
        return piece.size or ceil_div(sizes[piece.axis] + sum(self._sides(piece.axis)), piece.step)

    def _dimensions(self, sizes: Sizes, element_size: int | None = None) -> tuple[Dimension, ...]:
        """The pieces, slowest first, as they lie in memory that the format itself lays out."""
        size = stride = element_size or self._element.size
        dimensions = []
        for piece in reversed(self._layout.pieces):
            if piece.size is None:
                stride = self._outer_stride(piece.axis, stride, size)
            dimensions.append(Dimension(piece, self._extent(piece, sizes), stride))
            stride *= dimensions[-1].extent
        return tuple(reversed(dimensions))

    def _outer_stride(self, axis: str, spanned: int, element_size: int) -> int:
        per_byte = self._packing.per_byte
        if axis in self._strides:
            if self._strides[axis] * per_byte < spanned:
                raise ArgumentError(
                    f"the stride of {axis} is {self._strides[axis]} bytes, but one step of {axis} "
                    f"spans {ceil_div(spanned, per_byte)}; strides count bytes, not elements"
                )
            return self._strides[axis] * per_byte
        multiple = math.lcm(self._align[axis] * per_byte, element_size) if axis in self._align else 1
        return round_up(spanned, multiple)

    def _shape_in_elements(self, sizes: Sizes) -> tuple[int, ...]:
        extents = [self._extent(piece, sizes) for piece in self._layout.pieces]
        bar = self._layout.row_pieces
        if bar is None:
            return tuple(extents)
        height, row = math.prod(extents[:bar]), math.prod(extents[bar:])
        if row % self._texel:
            raise ArgumentError(
                f"a row of {self.layout} has {row} elements, which is not a whole number of texels "
                f"of {self._texel}; end the layout with a block of {self._texel}"
            )
        return height, row // self._texel, self._texel

    def _read_sizes(self, given: Sizes, what: str = "sizes") -> dict[str, int]:
        sizes = read_sizes(given, what)
        if missing := [axis for axis in self.axes if axis not in sizes]:
            raise ArgumentError(f"{what} has no value for {', '.join(missing)}, which {self.layout} needs")
        if self._preset:
            for axis in self._preset.unit_axes:
                if sizes[axis] > 1:
                    raise ArgumentError(
                        f"{self._preset.name} has no layout for {axis} > 1, but {axis} is {sizes[axis]}"
                    )
        return sizes


def as_format(given: str | Format) -> Format:
    return given if isinstance(given, Format) else Format(given)


def check_holds_codes(dtype: DType) -> None:
    if not (dtype.is_integer or (dtype.kind, dtype.bits) == ("float", 8)):
        raise ArgumentTypeError(f"quant needs an integer or float8 dtype, not {dtype}; give the codes' dtype")


def read_sizes(given: object, what: str = "sizes") -> dict[str, int]:
    """A mapping from axes to counts, checked, with the axes in capitals."""
    sizes = {axis: read_integer(f"{what}[{axis!r}]", value) for axis, value in by_axis(what, given).items()}
    for axis, value in sizes.items():
        if value < 0:
            raise ArgumentError(f"{what}[{axis!r}] is {value}, but cannot be negative")
    return sizes


def _start_from(given: object) -> tuple[Preset | None, Layout, dict[str, Any]]:
    """The preset, layout and options that the first argument of `Format` stands for."""
    if isinstance(given, Format):
        return given._preset, given._layout, given._options()
    if not isinstance(given, str):
        raise ArgumentTypeError(
            f"expected a layout string, a preset's name or a Format, not {type(given).__name__}"
        )
    name, separator, options = given.partition(";")
    if separator:
        return _start_from(Format(name, **options_from_text(options)))
    if preset := find_preset(name):
        return preset, parse_layout(preset.layout), preset._asdict()
    return None, parse_layout(name), {}


def _read_bitorder(value: object) -> str:
    order = "little" if value is None else str(value).strip().lower()
    if order not in ("little", "big"):
        raise FormatError(f'bitorder is {value!r}; choose "little" or "big"')
    return order


def _read_pad(what: str, value: Any) -> tuple[int, int]:
    try:
        before, after = value
    except (TypeError, ValueError):
        raise FormatError(f"{what} must be a pair (before, after), not {value!r}") from None
    sides = read_integer(what, before), read_integer(what, after)
    if min(sides) < 0:
        raise FormatError(f"{what} is {sides}, but cannot be negative; slice the array to crop it")
    return sides


def _read_fill(value: Any) -> complex | None:
    """A plain Python number, whole if it can be, so that equal fills have one spelling."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if value is None:
        return None
    if not isinstance(value, numbers.Complex):
        raise ArgumentTypeError(f"fill must be a number, not {value!r}")
    if isinstance(value, numbers.Integral):
        return int(value)
    number = complex(value)
    if number.imag:
        return number
    is_whole = number.real.is_integer() and abs(number.real) < 2**64 and str(number.real) != "-0.0"
    return int(number.real) if is_whole else number.real
