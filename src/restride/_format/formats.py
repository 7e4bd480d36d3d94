"""`Format`: a layout together with its dtype, padding and strides."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache, partial
from types import MappingProxyType
from typing import Any, TypeVar

from restride._base.arguments import MAX_BYTES, by_axis, read_integer, read_positive
from restride._base.dtypes import DType, as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError, FormatError
from restride._format.notation import Layout, parse_layout
from restride._format.presets import Preset, find_preset
from restride._format.quant import Coding, Quant, coding_of, has_arrays, key_without_arrays, with_values
from restride._format.storage import RGBA, Sizes, Storage
from restride._format.text import options_from_text

_Value = TypeVar("_Value")


class Format:
    """How a tensor lies in memory.

    Args:
        layout: A layout string such as "NCHW4c", a preset's name, a format's text or another format.
            Arguments left as None keep its values, and mappings merge with its mappings axis by axis.
        dtype: The element type.
        fill: The stored value of all padding. The default is a quant's zero point, else 0.
        pad: Padding (before, after) around an axis, added before the axis is cut into blocks.
        align: Rounds the stride of an axis's outer piece up to a multiple of this many bytes.
        strides: Sets the stride of an axis's outer piece, in bytes.
        bitorder: Whether the first of the elements that share a byte takes its low bits ("little", the
            default) or its high bits ("big").
        texel: For a texture, the elements in one texel. The default is 4.
        quant: What the stored codes stand for, if the tensor is quantised.
    """

    __module__ = "restride"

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
        changes = (fill, pad, align, strides, bitorder, texel)
        if quant is not None and all(change is None for change in changes):
            # New scales often come with each call, so all the rest is read only once.
            is_text = type(layout) is str and (dtype is None or type(dtype) is str)
            if is_text or (dtype is None and isinstance(layout, Format)):
                self._set(storage_of(layout if isinstance(layout, Format) else _parsed(layout, dtype)), quant)
                return
        preset, pieces, inherited = _start_from(layout)

        def option(name: str, given: Any) -> Any:
            return inherited.get(name) if given is None else given

        def merged(name: str, given: object, read: Callable[[str, Any], _Value]) -> dict[str, _Value]:
            values = by_axis(name, inherited.get(name)) | by_axis(name, given)
            _check_axes(name, values, pieces)
            return {axis: read(f"{name} of {axis}", values[axis]) for axis in pieces.axes if axis in values}

        dtype, texel = option("dtype", dtype), option("texel", texel)
        element = None if dtype is None else as_dtype(dtype)
        if preset and element:
            preset.check_holds(element)
            pieces = parse_layout(preset.layout_for(element))
        storage = Storage(
            pieces,
            element,
            _read_fill(option("fill", fill)),
            {axis: sides for axis, sides in merged("pad", pad, _read_pad).items() if any(sides)},
            merged("align", align, read_positive),
            merged("strides", strides, read_positive),
            _read_bitorder(option("bitorder", bitorder)),
            RGBA if texel is None else read_positive("texel", texel),
            preset,
        )
        if storage.texel != RGBA and not storage.is_texture:
            raise FormatError(f"texel={texel} needs a texture, but {pieces} has no bar")
        self._set(storage, option("quant", quant))

    def _set(self, storage: Storage, quant: object) -> None:
        self._storage, self._quant = storage, _read_quant(quant, storage)
        # torch.compile cannot trace the spelling, and takes no format that has arrays.
        self._text = None if has_arrays(self._quant) else self._spell()

    def _spell(self) -> str:
        return self._storage.text + ("" if self._quant is None else f"; quant={self._quant}")

    @property
    def layout(self) -> str:
        """The layout string, in its canonical spelling."""
        return str(self._storage.layout)

    @property
    def axes(self) -> tuple[str, ...]:
        """The logical axes, as capital letters."""
        return self._storage.axes

    @property
    def dtype(self) -> str | None:
        return None if self._storage.dtype is None else self._storage.dtype.name

    @property
    def fill(self) -> complex | None:
        return self._storage.fill

    @property
    def pad(self) -> Mapping[str, tuple[int, int]]:
        return MappingProxyType(self._storage.pad)

    @property
    def align(self) -> Mapping[str, int]:
        return MappingProxyType(self._storage.align)

    @property
    def strides(self) -> Mapping[str, int]:
        return MappingProxyType(self._storage.strides)

    @property
    def bitorder(self) -> str:
        return self._storage.bitorder

    @property
    def quant(self) -> Quant | None:
        """With the preset's zero point, where it has none of its own."""
        quant, preset = self._quant, self._storage.preset
        if not (preset and preset.zero_point) or (quant and quant.zero_point is not None):
            return quant
        return with_values(quant, quant.scale, preset.zero_point) if quant else Quant(1, preset.zero_point)

    @property
    def texel(self) -> int:
        return self._storage.texel

    @property
    def is_texture(self) -> bool:
        return self._storage.is_texture

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        """The shape of an array of this format, given the logical extent of each axis.

        Elements that share bytes come as uint8, with the last dimension shrunk, or flat if that ends inside a byte.
        """
        return self._storage.shape(self._read_sizes(sizes))

    def nbytes(self, sizes: Sizes) -> int:
        """The bytes that a tensor of these sizes takes, padding and gaps included."""
        return self._storage.nbytes(self._read_sizes(sizes))

    def offset(self, index: Sizes, sizes: Sizes) -> int:
        """How many elements lie before the one at a logical index."""
        storage, sizes, index = self._storage, self._read_sizes(sizes), self._read_sizes(index, "index")
        for axis in self.axes:
            if index[axis] >= sizes[axis]:
                raise ArgumentError(
                    f"index {index[axis]} is outside axis {axis}, whose extent is {sizes[axis]}"
                )
        size = storage.element.size if storage.has_gaps else 1
        offset = 0
        for piece, extent, stride in storage.dimensions(sizes, size):
            padded = index[piece.axis] + storage.sides(piece.axis)[0]
            offset += padded // piece.step % extent * stride
        return offset // size

    def __str__(self) -> str:
        """The canonical text, which `Format` reads back."""
        return self._spell() if self._text is None else self._text

    def __repr__(self) -> str:
        return f"Format({str(self)!r})"

    def _repr_svg_(self) -> str | None:
        """For notebooks."""
        from restride._format.drawing.svg import format_svg

        return format_svg(self._storage, str(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and self._storage == other._storage and self._quant == other._quant

    def __hash__(self) -> int:
        return hash(self._storage)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a call of the public class, which later versions can make whatever their private modules are."""
        storage, dtype = self._storage, self._storage.dtype
        options = storage.options
        options.update(bitorder=self.bitorder, texel=self.texel, quant=self._quant)
        options["dtype"] = dtype and (dtype.name if dtype.numpy_dtype is None else dtype.numpy_dtype)
        return partial(Format, **options), (storage.preset.name if storage.preset else self.layout,)

    def _read_sizes(self, given: Sizes, what: str = "sizes") -> dict[str, int]:
        sizes = read_sizes(given, what)
        if missing := [axis for axis in self.axes if axis not in sizes]:
            raise ArgumentError(f"{what} has no value for {', '.join(missing)}, which {self.layout} needs")
        self._storage.check_sizes(sizes)
        return sizes


def as_format(given: str | Format) -> Format:
    if isinstance(given, Format):
        return given
    return _parsed(given) if type(given) is str else Format(given)


_parsed = lru_cache(maxsize=256)(Format)


def storage_of(fmt: Format) -> Storage:
    return fmt._storage


def format_key(given: str | Format) -> Hashable:
    """Equal for formats that differ at most in their arrays of scales, which no cache may keep alive."""
    if not isinstance(given, Format):
        return given
    return given._text or (given._storage.text, given._quant and key_without_arrays(given._quant))


def declared_quant(fmt: Format) -> Quant | None:
    """As it was given, without what a preset adds."""
    return fmt._quant


def format_of(storage: Storage, quant: Quant | None = None) -> Format:
    """Also for layouts that the notation has no letters for."""
    fmt = Format.__new__(Format)
    fmt._set(storage, quant)
    return fmt


def check_holds_codes(dtype: DType, coding: Coding) -> None:
    if not (dtype.is_integer or (dtype.kind == "float" and dtype.bits <= 8)):
        raise ArgumentTypeError(
            f"quant needs an integer or float8 dtype, or float4, not {dtype}; give the codes' dtype"
        )
    if coding.half_away and not dtype.is_integer:
        raise ArgumentTypeError(f'rounding="half_away" is for integer codes, not {dtype}; leave it out')
    if coding.limits:
        highest = dtype.highest if dtype.is_integer else int(dtype.largest_float)
        lowest = dtype.lowest if dtype.is_integer else -highest * dtype.has_sign
        if coding.limits[0] < lowest or coding.limits[1] > highest:
            raise FormatError(f"limits is {coding.limits}, but {dtype} holds only {lowest} to {highest}")
        for limit in () if dtype.is_integer else coding.limits:
            if float(dtype.to_numpy().type(float(limit))) != limit:
                raise FormatError(f"the limit {limit} is no value of {dtype}; give one that a code can hold")


def read_sizes(given: object, what: str = "sizes") -> dict[str, int]:
    """A mapping from axes to counts, checked, with the axes in capitals."""
    if type(given) is dict and all(
        type(size) is int and 0 <= size < MAX_BYTES and type(axis) is str and axis.isupper()
        for axis, size in given.items()
    ):
        return given.copy()
    sizes = {axis: read_integer(f"{what}[{axis!r}]", value) for axis, value in by_axis(what, given).items()}
    for axis, value in sizes.items():
        if value < 0:
            raise ArgumentError(f"{what}[{axis!r}] is {value}, but cannot be negative")
    return sizes


def _start_from(given: object) -> tuple[Preset | None, Layout, dict[str, Any]]:
    """The preset, layout and options that the first argument of `Format` stands for."""
    if isinstance(given, Format):
        storage = given._storage
        return storage.preset, storage.layout, storage.options | {"quant": given._quant}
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


def _check_axes(option: str, axes: Iterable[str], layout: Layout) -> None:
    for axis in axes:
        if axis not in layout.axes:
            raise FormatError(f"{option} names axis {axis!r}, which {layout} does not have")


def _read_quant(quant: object, storage: Storage) -> Quant | None:
    if quant is None:
        return None
    if not isinstance(quant, Quant):
        raise ArgumentTypeError(f"quant must be a Quant, as in Quant(0.1, 8), not {type(quant).__name__}")
    _check_axes("the quant's block", quant.block, storage.layout)
    if storage.dtype:
        check_holds_codes(storage.dtype, coding_of(quant))
    return quant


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
