"""Finding scales in the data as a task, and the call that runs it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from restride._base.arithmetic import ceil_div
from restride._base.dtypes import DTYPES, FLOAT32, DType
from restride._base.errors import ArgumentError, ArgumentTypeError, DeviceError
from restride._base.lazy import lazy
from restride._base.recent import Recent
from restride._codegen.lower import can_store_codes
from restride._describe.conversion import Conversion, OperandSpec, describe, resolve, with_indexed_extents
from restride._describe.indexes import IndexKind, sizes_of
from restride._describe.job import Job, NewArray
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec, AxisPlacement, Placement, spell_sizes
from restride._describe.rule import DST_SCALE, DST_ZERO_POINT, FILL
from restride._describe.scaling import Blocks, in_one_pass, middle_code, scale_passes
from restride._format.formats import Format, as_format, declared_quant, format_key, read_sizes
from restride._format.quant import Quant
from restride._plan.cache import find_program
from restride._plan.conversions import ConvertTask, Options, read_call, view_of_out
from restride._plan.ids import CallIds, Indexes
from restride._plan.indexed import check_is_plain
from restride._plan.operands import is_plain_array
from restride._plan.overlap import check_apart
from restride._plan.repeats import RepeatableCall
from restride._plan.running import run
from restride._plan.task import Task, Types
from restride._runtime.arrays import ArrayType, View, library_of
from restride._runtime.cpu.float_mode import in_default_float_mode

_WRITTEN = (DST, DST_SCALE, DST_ZERO_POINT)
_ARGUMENTS = {SRC: "x", DST: "out", DST_SCALE: "scales", DST_ZERO_POINT: "zero_points"}
_ONE_NUMBER = ArrayType(ArraySpec.scalar(DTYPES["int64"]))


class QuantizeOptions(NamedTuple):
    """As the caller gave them."""

    dtype: Any
    block: Mapping[str, int] | None
    symmetric: bool
    sizes: Mapping[str, int] | None


class _About(NamedTuple):
    values: Mapping[str, bytes]
    shared: dict[str, int]
    """The zero point of all blocks, if that is not 0."""


@dataclass(frozen=True, eq=False)
class ScalingTask(Task):
    plain: ConvertTask
    """The same conversion with one given scale."""
    block: Mapping[str, int]
    is_symmetric: bool
    written: tuple[str, ...]

    @lazy
    def arrays(self) -> tuple[str, ...]:  # type: ignore[override]
        return (SRC, *self.written, *(kind.name for kind in self.plain.indexes))

    def describe(self, types: Types, sizes: Sequence[int]) -> Job:
        self._check_arrays(types)
        request = self.plain.request({**types, DST_SCALE: _ONE_NUMBER, DST_ZERO_POINT: _ONE_NUMBER}, sizes)
        indexed = with_indexed_extents(request)
        src, dst, extents = resolve(indexed)
        self._check_dtypes(src.element, dst.element)
        whole = sizes_of(DST, extents, indexed.indexes)
        shape = tuple(ceil_div(whole[axis], extent) for axis, extent in self.block.items())
        dtypes = {DST_SCALE: FLOAT32}
        if not self.is_symmetric:
            dtypes[DST_ZERO_POINT] = DTYPES[f"{dst.element.kind}{8 * dst.element.size}"]
        found = {
            name: OperandSpec(name, _found_spec(name, types, shape, dtype), tuple(self.block.items()), False)
            for name, dtype in dtypes.items()
        }
        conversion = describe(
            request._replace(operands=tuple(found.get(each.name, each) for each in request.operands))
        )
        job = self._job(conversion, found, types)
        new = {name: NewArray(each.array) for name, each in found.items() if name not in self.written}
        return job._replace(new={**job.new, **new}, about=self._about(conversion))

    def _job(self, conversion: Conversion, found: Mapping[str, OperandSpec], types: Types) -> Job:
        job, work = self.plain.job_for(conversion, types), conversion.work
        written = {DST: work.target, **{name: _without_blocks(work.inputs[name]) for name in found}}
        for name in self.written:
            if written[name].may_overlap_itself:
                raise ArgumentError(
                    f"{_ARGUMENTS[name]} overlaps itself; pass an array that is not broadcast"
                )
        job = job._replace(apart=[work.source, *(written[name] for name in self.written)])
        if any(extent == 0 for extent in work.sizes.values()):
            if not any(work.sizes[axis] == 0 for axis in self.block):
                raise ArgumentError(
                    f"blocks of {dict(self.block)} are empty at {spell_sizes(work.sizes)}, so they have no scale"
                )
            return job
        blocks, codes = Blocks(work, self.block, self.is_symmetric), job.passes[0]
        may_be_image = (
            conversion.dst.is_texture
            and types[SRC].device is not None
            and (DST not in types or types[DST].channel)
        )
        is_slow_in_one = blocks.are_few_and_huge or blocks.are_large_and_transposed
        if not (is_slow_in_one or may_be_image) and can_store_codes(fused := in_one_pass(blocks)):
            return job._replace(passes=[codes._replace(work=fused)])
        passes, new = scale_passes(blocks)
        return job._replace(passes=[*passes, codes], new={**job.new, **new})

    def _about(self, conversion: Conversion) -> _About:
        dtype, fill = conversion.dst.element, conversion.dst.fill
        zero_point = middle_code(dtype) if self.is_symmetric else 0
        values = {
            DST_ZERO_POINT: zero_point.to_bytes(8, "little"),
            FILL: dtype.encode(zero_point if fill is None else fill),
        }
        return _About(values, {DST_ZERO_POINT: zero_point} if zero_point else {})

    def _check_arrays(self, types: Types) -> None:
        if types[SRC].channel:
            raise ArgumentTypeError("quantize cannot read an image; convert x to a buffer first")
        for name in self.written:
            if types[name].device != types[SRC].device:
                raise DeviceError(
                    f"x is on {types[SRC].device or 'cpu'} and {_ARGUMENTS[name]} on {types[name].device or 'cpu'}, "
                    "but quantize works on one device; move x first"
                )

    def _check_dtypes(self, given: DType, codes: DType) -> None:
        if given.bits < 8:
            raise ArgumentTypeError(
                f"quantize takes real values of 8 bits or more, not {given}; convert x first"
            )
        if not (codes.is_integer or (codes.kind == "float" and codes.bits <= 8 and codes.has_sign)):
            raise ArgumentTypeError(
                f"quantize makes codes of an integer type, or a signed float8 or float4, not {codes}; give such a dtype"
            )
        if not (self.is_symmetric or codes.is_integer):
            raise ArgumentError(
                f"{codes} has no zero point; leave out symmetric=False, or give an integer dtype"
            )


def _without_blocks(found: Placement) -> Placement:
    """With each value once."""
    return replace(found, axes={axis: AxisPlacement(each.digits[1:]) for axis, each in found.axes.items()})


def _found_spec(name: str, types: Types, shape: tuple[int, ...], dtype: DType) -> ArraySpec:
    if name not in types:
        return ArraySpec.dense(shape, dtype)
    spec, argument = types[name].spec, _ARGUMENTS[name]
    if spec.dtype != dtype or spec.byte_swapped or (types[name].device and not is_plain_array(types[name])):
        raise ArgumentTypeError(f"{argument} is {types[name]}, but must be a plain, aligned array of {dtype}")
    if spec.shape != shape:
        raise ArgumentError(
            f"{argument} has shape {spec.shape}, but must have {shape}: one value for each block"
        )
    return spec


_tasks: Recent[Hashable, ScalingTask] = Recent(256)


def _task_for(
    src: str | Format,
    dst: str | Format,
    options: QuantizeOptions,
    written: tuple[str, ...],
    indexes: tuple[IndexKind, ...],
) -> ScalingTask:
    """With every check that needs no array."""
    dtype, block, symmetric, sizes = options
    if not isinstance(symmetric, (int, np.bool_)):
        raise ArgumentTypeError(f"symmetric is {symmetric!r}, but must be True or False")
    src, dst = as_format(src), as_format(dst)
    if src.quant or declared_quant(dst):
        raise ArgumentError(
            "quantize takes real values and finds the quant itself; give src and dst none, or use convert"
        )
    if not (dtype is not None or dst.dtype or DST in written):
        raise ArgumentTypeError(
            'quantize needs the dtype of the codes, as in dtype="float8_e4m3fn" or dtype="int8"'
        )
    if symmetric and DST_ZERO_POINT in written:
        raise ArgumentError("zero_points was given, but symmetric codes have none; give symmetric=False too")
    block = dict(Format(dst, quant=Quant(1, block=block)).quant.block)  # type: ignore[union-attr]
    for kind in indexes:
        if block.get(kind.axis) != 1 and kind.axis in dst.axes:
            raise ArgumentError(
                f"{kind} writes single positions of {kind.axis}, so each needs a scale of its own; "
                f"give block={ {**block, kind.axis: 1} }"
            )
    if indexes and (
        missing := [_ARGUMENTS[name] for name in _WRITTEN[: 2 if symmetric else 3] if name not in written]
    ):
        raise ArgumentError(f"out_index writes into arrays that exist already; give {' and '.join(missing)}")
    with_scale = Format(dst, quant=Quant(1, 0))
    plain, _, _ = read_call(
        src, with_scale, Options(dtype, sizes), None, has_out=DST in written, is_tensor=True, indexes=indexes
    )
    return ScalingTask(plain, block, bool(symmetric), written)


def quantize(
    x: Any,
    src: str | Format,
    dst: str | Format,
    options: QuantizeOptions,
    outs: tuple[Any, Any, Any],
    indexes: Indexes,
    stream: Any,
) -> tuple[Any, Quant]:
    """`outs` are the caller's arrays for the codes, the scales and the zero points, or None."""
    given = {name: each for name, each in zip(_WRITTEN, outs, strict=True) if each is not None}
    dtype, block, symmetric, sizes = options
    call = None
    try:
        key: Hashable = format_key(src), format_key(dst), dtype, symmetric, tuple((block or {}).items())
        if stream is None and getattr(x, "is_cuda", False):
            call = RepeatableCall.of_step(
                (key, tuple((sizes or {}).items())), {SRC: x, **given, **indexes.by_name()}
            )
    except (AttributeError, TypeError):
        key = None
    if not call or (results := call.repeated()) is None:
        results = _quantize(x, src, dst, options, given, indexes, stream, key, call)
    results |= given
    return results[DST], Quant(results[DST_SCALE], results.get(DST_ZERO_POINT), block)


@in_default_float_mode
def _quantize(
    x: Any,
    src: str | Format,
    dst: str | Format,
    options: QuantizeOptions,
    given: Mapping[str, Any],
    indexes: Indexes,
    stream: Any,
    key: Hashable,
    call: RepeatableCall | None,
) -> dict[str, Any]:
    """Returns the new arrays, and any zero point that all blocks share."""
    check_is_plain(x, "quantize")
    library, ids, sizes = library_of(x), CallIds(indexes, stream), read_sizes(options.sizes or {})
    views = {
        SRC: library.view(x, stream),
        **{name: _view_to_write(name, each, stream) for name, each in given.items()},
    }
    try:
        task = _tasks[key := key and (key, tuple(given), ids.kinds, *sizes)]
    except (KeyError, TypeError):
        task = _task_for(src, dst, options, tuple(given), ids.kinds)
        if key:
            with contextlib.suppress(TypeError):
                _tasks.keep(key, task)
    views |= ids.views
    program = find_program(task, list(views.values()), tuple(sizes.values()), library, None, stream)
    ids.check(program.id_extents)
    for (first, one), (second, other) in itertools.combinations(
        zip(views, program.footprints, strict=False), 2
    ):
        check_apart(views[first], one, views[second], other, (_ARGUMENTS[first], _ARGUMENTS[second]))
    values, shared = program.setting.job.about
    results = run(program._replace(footprints=()), views, (values,), stream)
    if call:
        call.note(program, views, (values,), {name: name for name in results if name in _WRITTEN}, shared)
    return {**results, **shared}


def _view_to_write(name: str, array: Any, stream: Any) -> View:
    try:
        return view_of_out(array, stream)
    except (ArgumentError, ArgumentTypeError) as error:
        if name == DST:
            raise
        raise type(error)(f"{_ARGUMENTS[name]} must be fit to be an out: {error}") from None
