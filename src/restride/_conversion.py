"""From what the caller asked for to the work to be done. Every check that needs no device is made here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from restride._dtypes import FLOAT32, UINT8, DType, unsigned
from restride._errors import ArgumentError, ArgumentTypeError, OutOfMemoryError
from restride._formats import MAX_BYTES, Format, Sizes
from restride._nest import SRC
from restride._placement import (
    ArraySpec,
    AxisPlacement,
    Digit,
    Placement,
    own_placement,
    place,
    shown_extents,
    spell_sizes,
)
from restride._rule import FILL, SHORT_OPERAND, Operand, Rule
from restride._work import Work

CHANNELS = "C"
_HALF = "half"
"""The axis of an element that is moved as two halves."""


class OperandSpec(NamedTuple):
    """A mean or a std: one value, or one for each channel."""

    name: str
    dtype: DType
    length: int
    stride: int
    is_on_host: bool


class Request(NamedTuple):
    src: Format
    dst: Format
    x: ArraySpec
    out: ArraySpec | None = None
    dtype: DType | None = None
    sizes: tuple[tuple[str, int], ...] = ()
    operands: tuple[OperandSpec, ...] = ()
    toward_zero: bool = False
    saturate: bool = False


@dataclass(frozen=True)
class Conversion:
    src: Format
    dst: Format
    """Both with their dtypes."""
    sizes: Sizes
    result: ArraySpec
    work: Work
    fill: bytes

    @property
    def has_gaps(self) -> bool:
        return self.dst._is_flat


@lru_cache(maxsize=512)
def describe(request: Request) -> Conversion:
    src = _with_dtype(request.src, request.src._dtype or request.x.dtype)
    _check_storage("x", src, request.x)
    dst = _with_dtype(request.dst, _result_dtype(request, src))
    if request.out:
        _check_storage("out", dst, request.out)
    sizes = _extents(request, src, dst)
    if max(src.nbytes(sizes), dst.nbytes(sizes)) > MAX_BYTES // 8:
        raise OutOfMemoryError(f"a tensor of {spell_sizes(sizes)} is too large to address")

    result = ArraySpec.dense(dst.shape(sizes), dst._element)
    inputs = {SRC: place("x", src, request.x, sizes, is_source=True)}
    target = (
        place("out", dst, request.out, sizes, is_source=False) if request.out else own_placement(dst, sizes)
    )
    if request.out and target.may_overlap_itself:
        raise ArgumentError(
            f"out overlaps itself: it has shape {request.out.shape} and strides {request.out.strides}"
        )

    operands = []
    for spec in request.operands:
        operands.append(Operand(spec.name, spec.dtype, _inline_length(spec)))
        if operands[-1].inline != 1:
            inputs[spec.name] = _operand_placement(spec, sizes)
    fill = bytes(dst._element.size) if dst.fill is None else dst._element.encode(dst.fill)
    work = Work(sizes, _rule(request, src, dst, tuple(operands)), target, inputs)
    return Conversion(src, dst, sizes, result, _with_fill(_in_machine_words(work)), fill)


def _with_dtype(fmt: Format, dtype: DType) -> Format:
    return fmt if fmt._dtype == dtype else Format(fmt, dtype)


def _result_dtype(request: Request, src: Format) -> DType:
    asked, declared = request.dtype, request.dst._dtype
    if asked and declared and asked != declared:
        raise ArgumentTypeError(
            f"dtype is {asked}, but the destination format says {declared}; give only one"
        )
    if given := asked or declared or (request.out and request.out.dtype):
        return given
    return FLOAT32 if request.operands else src._element


def _check_storage(name: str, fmt: Format, array: ArraySpec) -> None:
    dtype = fmt._element
    is_byte_buffer = array.dtype == UINT8 and len(array.shape) == 1
    is_raw_float = dtype.needs_ml_dtypes and array.dtype == unsigned(dtype.bits)
    if array.dtype != dtype and not is_byte_buffer and not is_raw_float:
        raise ArgumentTypeError(
            f"{name} has dtype {array.dtype}, but its format needs {dtype}; pass a {dtype} array, "
            "or for raw storage a 1-D array of uint8"
        )


def _extents(request: Request, src: Format, dst: Format) -> dict[str, int]:
    axes = dict.fromkeys((*src.axes, *dst.axes))
    sizes = dict(request.sizes)
    if unknown := sizes.keys() - axes.keys():
        raise ArgumentError(f"sizes names {', '.join(sorted(unknown))}, but the axes are {', '.join(axes)}")
    sizes |= shown_extents("x", src, request.x, sizes)
    for axis in set(src.axes) ^ set(dst.axes):
        if sizes.setdefault(axis, 1) != 1:
            has, lacks = (src, dst) if axis in src.axes else (dst, src)
            raise ArgumentError(
                f"{has.layout} has axis {axis} and {lacks.layout} does not, so its extent must be 1, not {sizes[axis]}"
            )
    if request.out:
        sizes |= shown_extents("out", dst, request.out, sizes)
    if missing := [axis for axis in axes if axis not in sizes]:
        example = ", ".join(f"{axis!r}: ..." for axis in missing)
        raise ArgumentError(
            f"an array of shape {request.x.shape} in {src.layout} does not show the extent of "
            f"{', '.join(missing)}; give sizes={{{example}}}"
        )
    return {axis: sizes[axis] for axis in axes}


def _rule(request: Request, src: Format, dst: Format, operands: tuple[Operand, ...]) -> Rule:
    given, wanted = src._element, dst._element
    rule = Rule(
        given,
        wanted,
        operands,
        request.toward_zero,
        saturate=request.saturate and wanted.kind == "float",
        swap_src=request.x.byte_swapped,
        swap_dst=bool(request.out and request.out.byte_swapped),
    )
    if rule.keeps_values:
        return replace(rule, toward_zero=False)
    if "opaque" in (given.kind, wanted.kind):
        action = f"normalise {given}" if given == wanted else f"cast {given} to {wanted}"
        raise ArgumentTypeError(
            f"cannot {action}: only real floats and integers have value rules; others move unchanged"
        )
    if dst._preset and dst._preset.holds_codes and given.kind == "float":
        raise ArgumentTypeError(f"{dst._preset.name} holds quantised codes, so a {given} source needs quant")
    return rule


def _inline_length(spec: OperandSpec) -> int:
    if not spec.is_on_host or spec.length > SHORT_OPERAND:
        return 0
    return 1 if spec.length == 1 else SHORT_OPERAND


def _operand_placement(spec: OperandSpec, sizes: Mapping[str, int]) -> Placement:
    if spec.length == 1:
        return Placement({}, spec.dtype.size)
    if spec.length != sizes.get(CHANNELS):
        expected = f"C is {sizes[CHANNELS]}" if CHANNELS in sizes else "the layouts have no axis C"
        raise ArgumentError(
            f"{spec.name.removeprefix('inverse_')} has {spec.length} values, but {expected}; "
            "give one value, or one for each channel"
        )
    return Placement({CHANNELS: AxisPlacement((Digit(1, spec.length, spec.stride),))}, spec.dtype.size)


def _in_machine_words(work: Work) -> Work:
    """Untouched elements are plain bits, so that all dtypes of one width share a kernel."""
    rule = work.rule
    if not rule.keeps_values:
        return work
    swaps_parts = rule.src.name.startswith("complex") and (rule.swap_src or rule.swap_dst)
    word = unsigned(rule.src.bits // 2 if rule.src.bits > 64 or swaps_parts else rule.src.bits)
    work = replace(work, rule=replace(rule, src=word, dst=word))
    if word.bits == rule.src.bits:
        return work

    def halved(placement: Placement) -> Placement:
        return Placement({**placement.axes, _HALF: AxisPlacement((Digit(1, 2, word.size),))}, word.size)

    return Work({**work.sizes, _HALF: 2}, work.rule, halved(work.target), {SRC: halved(work.source)})


def _with_fill(work: Work) -> Work:
    if all(axis.stored == work.sizes[name] for name, axis in work.target.axes.items()):
        return work
    inputs, dtype = dict(work.inputs), work.rule.dst
    if _HALF in work.sizes:
        inputs[FILL] = Placement({_HALF: work.target.axes[_HALF]}, dtype.size)
    fill = Operand(FILL, dtype, inline=2 if FILL in inputs else 1)
    return replace(work, inputs=inputs, rule=replace(work.rule, operands=(*work.rule.operands, fill)))
