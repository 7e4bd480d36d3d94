"""From what the caller asked for to the work to be done. Every check that needs no device is made here."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from restride._base.arguments import MAX_BYTES
from restride._base.arithmetic import ceil_div
from restride._base.dtypes import FLOAT32, FLOAT64, UINT8, DType, unsigned
from restride._base.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError
from restride._describe.indexes import IndexSpec, check_words_are_apart, counts_of, described, sizes_of
from restride._describe.nest import DST, SRC, padded_axes
from restride._describe.placement import (
    ArraySpec,
    AxisPlacement,
    Digit,
    Placement,
    own_placement,
    place,
    shown_extents,
    spell_sizes,
)
from restride._describe.rule import (
    DST_SCALE,
    DST_ZERO_POINT,
    FILL,
    SHORT_OPERAND,
    SIDES,
    SRC_SCALE,
    SRC_ZERO_POINT,
    ZERO_POINTS,
    Operand,
    Rule,
    spoken_name,
)
from restride._describe.work import Work
from restride._format.formats import check_holds_codes
from restride._format.quant import USUAL_CODING, Coding
from restride._format.storage import Sizes, Storage

CHANNELS = "C"
_HALF = "half"
"""The axis of an element that is moved as two halves."""


class OperandSpec(NamedTuple):
    """Scales, zero points, means or stds: one value for each block."""

    name: str
    array: ArraySpec
    block: tuple[tuple[str, int], ...]
    """The axis of each of the array's dimensions, and a block's extent along it."""
    is_on_host: bool
    coding: Coding = USUAL_CODING
    """That of a scale's quant."""

    def widened(self) -> OperandSpec:
        """As the host passes it for arithmetic in float64."""
        if not self.is_on_host or self.name in ZERO_POINTS:
            return self
        return self._replace(array=ArraySpec.dense(self.array.shape, FLOAT64))


class Request(NamedTuple):
    """The operands stand for the formats' quants."""

    src: Storage
    dst: Storage
    x: ArraySpec
    out: ArraySpec | None = None
    dtype: DType | None = None
    sizes: tuple[tuple[str, int], ...] = ()
    operands: tuple[OperandSpec, ...] = ()
    toward_zero: bool = False
    saturate: bool = False
    has_same_quants: bool = False
    is_tensor: bool = False
    """Frames and weights define their values in float32, whatever their dtypes."""
    indexes: tuple[IndexSpec, ...] = ()

    def has(self, operand_name: str) -> bool:
        return any(spec.name == operand_name for spec in self.operands)

    def operand(self, name: str) -> OperandSpec:
        return next(spec for spec in self.operands if spec.name == name)


@dataclass(frozen=True, eq=False)
class Conversion:
    src: Storage
    dst: Storage
    """Both with their dtypes."""
    sizes: Sizes
    result: ArraySpec
    work: Work
    fills_with_zero_point: bool
    indexes: tuple[IndexSpec, ...] = ()


def resolve(request: Request) -> tuple[Storage, Storage, dict[str, int]]:
    """Both formats with their dtypes, and all extents. The arrays' shapes may be symbolic, as in torch.compile."""
    src, dst = _with_dtypes(request)
    sizes = _extents(request, src, dst)
    if request.out and not (request.dtype or request.dst.dtype or request.has(DST_SCALE)):
        whole = sizes_of(DST, sizes, request.indexes)
        check_says_dtype(request.out, request.dst, _default_dtype(request, src), whole)
    return src, dst, sizes


def with_indexed_extents(request: Request) -> Request:
    """Along an indexed axis the caller's size is the whole array's, and becomes the number of ids."""
    src, dst = _with_dtypes(request)
    counts = counts_of(request.indexes, [axis for axis in src.axes if axis in dst.axes])
    given, indexes = dict(request.sizes), []
    for spec in request.indexes:
        name, fmt, array = ("x", src, request.x) if spec.kind.side == SRC else ("out", dst, request.out)
        if array is None:
            raise ArgumentError("out_index writes into an array that exists already; give that as out")
        others = {axis: extent for axis, extent in given.items() if axis not in counts}
        extents = shown_extents(name, _as_stored(fmt, array), array, others, full=counts) | given
        if spec.kind.axis not in extents:
            raise ArgumentError(
                f"{name} has shape {array.shape}, which does not show how far {spec.kind} may reach in "
                f"{fmt.layout}; give sizes={{{spec.kind.axis!r}: ...}}"
            )
        indexes.append(spec._replace(extent=extents[spec.kind.axis]))
    return request._replace(sizes=tuple((given | counts).items()), indexes=tuple(indexes))


def _with_dtypes(request: Request) -> tuple[Storage, Storage]:
    src = request.src.with_dtype(request.src.dtype or request.x.dtype)
    _check_storage("x", src, request.x)
    dst = request.dst.with_dtype(_result_dtype(request, src))
    if request.out:
        _check_storage("out", dst, request.out)
    for side in (src, dst):
        if side.preset:
            side.preset.check_holds(side.element)
    return src, dst


def describe(request: Request) -> Conversion:
    request = with_indexed_extents(request) if request.indexes else request
    src, dst, sizes = resolve(request)
    src_sizes, dst_sizes = (sizes_of(side, sizes, request.indexes) for side in (SRC, DST))
    for fmt, whole in ((src, src_sizes), (dst, dst_sizes)):
        fmt.check_sizes(whole)
        if fmt.nbytes(whole) > MAX_BYTES // 8:
            raise OutOfMemoryError(f"a tensor of {spell_sizes(whole)} is too large to address")

    result = ArraySpec.dense(dst.shape(dst_sizes), dst.array_dtype)
    read, written = _as_stored(src, request.x), _as_stored(dst, request.out)
    source = place("x", read, request.x, src_sizes, is_source=True)
    target = (
        place("out", written, request.out, dst_sizes, is_source=False)
        if request.out
        else own_placement(dst, sizes)
    )
    if request.out and target.may_overlap_itself:
        raise ArgumentError(
            f"out overlaps itself: it has shape {request.out.shape} and strides {request.out.strides}"
        )
    return _conversion(request, src, dst, sizes, result, source, target)


def describe_buffers(request: Request) -> Conversion:
    """Between buffers that lie just as their formats say. The source's has a dtype, and all sizes are given."""
    request = request._replace(x=ArraySpec.dense((0,), UINT8))
    src, dst, sizes = resolve(request)
    result = ArraySpec.dense((dst.nbytes(sizes),), UINT8)
    return _conversion(request, src, dst, sizes, result, own_placement(src, sizes), own_placement(dst, sizes))


def _conversion(
    request: Request,
    src: Storage,
    dst: Storage,
    sizes: Sizes,
    result: ArraySpec,
    source: Placement,
    target: Placement,
) -> Conversion:
    read, written = _as_stored(src, request.x), _as_stored(dst, request.out)
    # float32 would lose digits of these types, and all that matters of values that lie near their mean.
    is_wide = request.is_tensor and any(
        side.element.bits > (32 if side.element.kind == "float" else 16) for side in (src, dst)
    )
    if is_wide:
        request = request._replace(operands=tuple(spec.widened() for spec in request.operands))
    placements = {
        spec.name: _operand_placement(spec, sizes_of(SIDES.get(spec.name), sizes, request.indexes))
        for spec in request.operands
    }
    rule = replace(_rule(request, src, dst), src_packing=read.packing, dst_packing=written.packing)
    rule = replace(rule, is_wide=is_wide and rule.computes)
    inputs = {SRC: source} | {name: placements[name] for name in rule.tracks}
    work = _as_plain_bits(Work(sizes, rule, target, inputs, indexes=described(request.indexes)))
    for index in work.indexes:
        if index.side == DST and target.per_byte > 1:
            check_words_are_apart(index, target, target.per_byte, "a byte")
    # Padding stands for 0, wherever a zero point says what that is.
    zero_points = (spec for spec in request.operands if spec.name == DST_ZERO_POINT)
    fill = next(zero_points, None) if dst.fill is None and dst.element.is_integer else None
    if fill and fill.block:
        work, fill = _with_fill_by_block(work, fill, placements[fill.name]), None
    else:
        work = _with_fill(work, fill)
    return Conversion(src, dst, sizes, result, work, fill is not None, request.indexes)


def _as_stored(fmt: Storage, array: ArraySpec | None) -> Storage:
    """An array that has a 4- or 2-bit dtype of its own gives each value a byte."""
    return fmt.with_dtype(UINT8) if array and array.dtype.bits < 8 else fmt


def _result_dtype(request: Request, src: Storage) -> DType:
    asked, declared = request.dtype, request.dst.dtype
    if asked and declared and asked != declared:
        raise ArgumentTypeError(
            f"dtype is {asked}, but the destination format says {declared}; give only one"
        )
    if given := asked or declared or (request.out and request.out.dtype):
        return given
    return _default_dtype(request, src)


def _default_dtype(request: Request, src: Storage) -> DType:
    is_requantised = request.has(SRC_SCALE) and request.has(DST_SCALE)
    gives_floats = any(spec.name not in (DST_SCALE, DST_ZERO_POINT) for spec in request.operands)
    return FLOAT32 if gives_floats and not is_requantised else src.element


def check_says_dtype(out: ArraySpec, dst: Storage, default: DType, sizes: Sizes) -> None:
    """Where only `out` gives the dtype, flat bytes may mean a cast to uint8, or be raw storage for the default."""
    if not out.is_byte_buffer or default == UINT8:
        return
    if (
        out.shape != dst.with_dtype(UINT8).shape(sizes)
        and out.nbytes >= dst.with_dtype(default).nbytes(sizes) > 0
    ):
        raise ArgumentTypeError(
            f"out is a flat buffer of bytes, which may hold any dtype; "
            f'give dtype="{default}", or dtype="uint8" to cast'
        )


def _check_storage(name: str, fmt: Storage, array: ArraySpec) -> None:
    dtype = fmt.element
    if dtype.bits < 8 and array.dtype != dtype:
        if not array.dtype.is_integer or array.dtype.bits < 8 or array.byte_swapped:
            raise ArgumentTypeError(
                f"{name} has dtype {array.dtype}, but its format needs packed {dtype}; pass little-endian integers"
            )
        return
    is_raw_float = dtype.needs_ml_dtypes and array.dtype == unsigned(dtype.bits)
    if array.dtype != dtype and not array.is_byte_buffer and not is_raw_float:
        raise ArgumentTypeError(
            f"{name} has dtype {array.dtype}, but its format needs {dtype}; pass an array of {dtype}, "
            "or for raw storage a 1-D array of uint8"
        )


def _extents(request: Request, src: Storage, dst: Storage) -> dict[str, int]:
    axes = dict.fromkeys((*src.axes, *dst.axes))
    sizes = dict(request.sizes)
    if unknown := sizes.keys() - axes.keys():
        raise ArgumentError(f"sizes names {', '.join(sorted(unknown))}, but the axes are {', '.join(axes)}")
    sizes |= _shown(SRC, src, request.x, sizes, request.indexes)
    for axis in set(src.axes) ^ set(dst.axes):
        if sizes.setdefault(axis, 1) != 1:
            has, lacks = (src, dst) if axis in src.axes else (dst, src)
            raise ArgumentError(
                f"{has.layout} has axis {axis} and {lacks.layout} does not, so its extent must be 1, not {sizes[axis]}"
            )
    if request.out:
        sizes |= _shown(DST, dst, request.out, sizes, request.indexes)
    if missing := [axis for axis in axes if axis not in sizes]:
        example = ", ".join(f"{axis!r}: ..." for axis in missing)
        raise ArgumentError(
            f"an array of shape {request.x.shape} in {src.layout} does not show the extent of "
            f"{', '.join(missing)}; give sizes={{{example}}}"
        )
    return {axis: sizes[axis] for axis in axes}


def _shown(
    side: str, fmt: Storage, array: ArraySpec, known: Sizes, indexes: tuple[IndexSpec, ...]
) -> dict[str, int]:
    """The extents of what is converted, as far as one side's array shows them."""
    name, fmt = "x" if side == SRC else "out", _as_stored(fmt, array)
    if not indexes:
        return shown_extents(name, fmt, array, known)
    counts = {spec.kind.axis: known[spec.kind.axis] for spec in indexes}
    try:
        return shown_extents(name, fmt, array, sizes_of(side, known, indexes)) | counts
    except ArgumentError as error:
        lengths = ", ".join(f"{spec.kind} has {spec.ids.shape[0]} ids" for spec in indexes)
        raise ArgumentError(f"{error} ({lengths})") from None


def _rule(request: Request, src: Storage, dst: Storage) -> Rule:
    given, wanted = src.element, dst.element
    rule = Rule(
        given,
        wanted,
        _operands_used(request, given, wanted),
        request.toward_zero,
        saturate=wanted.kind == "float" and request.saturate,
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
    if not rule.has(DST_SCALE):
        return rule
    scale = request.operand(DST_SCALE)
    if scale.coding.half_away and request.toward_zero:
        raise ArgumentError('rounding is "toward_zero", but the Quant of dst says "half_away"; give only one')
    is_inverse = scale.coding.half_away and scale.is_on_host
    return replace(rule, saturate=wanted.kind == "float", coding=scale.coding, has_inverse_scale=is_inverse)


def _operands_used(request: Request, given: DType, wanted: DType) -> tuple[Operand, ...]:
    unused = set()
    for dtype, scale, zero_point in ((given, SRC_SCALE, SRC_ZERO_POINT), (wanted, DST_SCALE, DST_ZERO_POINT)):
        if request.has(scale):
            check_holds_codes(dtype, request.operand(scale).coding)
        if not dtype.is_integer:
            unused.add(zero_point)
    quants = {SRC_SCALE, SRC_ZERO_POINT, DST_SCALE, DST_ZERO_POINT}
    if request.has_same_quants and given == wanted and all(spec.name in quants for spec in request.operands):
        unused = quants
    return tuple(_operand(spec) for spec in request.operands if spec.name not in unused)


def _operand(spec: OperandSpec) -> Operand:
    if not spec.is_on_host:
        return Operand(spec.name, spec.array.dtype)
    length = math.prod(spec.array.shape)
    inline = 1 if length == 1 else SHORT_OPERAND
    return Operand(spec.name, spec.array.dtype, inline if length <= inline else 0)


def _operand_placement(spec: OperandSpec, sizes: Mapping[str, int]) -> Placement:
    shape, strides, dtype, _ = spec.array
    expected = tuple(ceil_div(sizes.get(axis, 1), extent) for axis, extent in spec.block)
    if shape != expected:
        raise ArgumentError(_shape_problem(spec, expected, sizes))
    axes = {
        axis: AxisPlacement((Digit(1, extent, 0), Digit(extent, count, stride)))
        for (axis, extent), count, stride in zip(spec.block, shape, strides, strict=True)
    }
    return Placement(axes, dtype.size)


def _shape_problem(spec: OperandSpec, expected: tuple[int, ...], sizes: Mapping[str, int]) -> str:
    side, name = SIDES.get(spec.name), spoken_name(spec.name)
    if side is None:
        channels = f"C is {sizes[CHANNELS]}" if CHANNELS in sizes else "the layouts have no axis C"
        count = spec.array.shape[0]
        return f"{name} has {count} values, but {channels}; give one value, or one for each channel"
    given = f"the {name} of {side} has shape {spec.array.shape}"
    if not spec.block:
        return f"{given}, but its Quant has no block; say which elements share one, as in block={{'O': 1}}"
    return f"{given}, but blocks of {dict(spec.block)} at {spell_sizes(sizes)} need {expected}"


def _as_plain_bits(work: Work) -> Work:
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

    return replace(
        work, sizes={**work.sizes, _HALF: 2}, target=halved(work.target), inputs={SRC: halved(work.source)}
    )


def _with_fill(work: Work, zero_point: OperandSpec | None) -> Work:
    """The fill is a stored value, unless it is a zero point that only the device knows."""
    if not padded_axes(work.sizes, work.written):
        return work
    inputs, dtype = dict(work.inputs), work.rule.dst
    if _HALF in work.sizes:
        inputs[FILL] = Placement({_HALF: work.target.axes[_HALF]}, dtype.size)
    fill = Operand(FILL, dtype, inline=2 if FILL in inputs else 1)
    if zero_point and not zero_point.is_on_host:
        fill, inputs[FILL] = (
            _operand(zero_point._replace(name=FILL)),
            Placement({}, zero_point.array.dtype.size),
        )
    return replace(work, inputs=inputs, rule=replace(work.rule, operands=(*work.rule.operands, fill)))


def _with_fill_by_block(work: Work, zero_points: OperandSpec, placement: Placement) -> Work:
    """With a zero point for each channel, a padded row takes its channel's, and a padded channel has none."""
    if (
        set(padded_axes(work.sizes, work.written)) <= dict(zero_points.block).keys()
        or 0 in zero_points.array.shape
    ):
        return _with_fill(work, None)
    fill = Operand(FILL, zero_points.array.dtype)
    return replace(
        work,
        inputs={**work.inputs, FILL: placement},
        rule=replace(work.rule, operands=(*work.rule.operands, fill), fill_bounds=()),
    )
