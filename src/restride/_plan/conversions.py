"""The conversion of one tensor as a task, and the call that runs it."""

from __future__ import annotations

import contextlib
import string
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from restride._base.dtypes import UINT8, DType, as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._base.lazy import lazy
from restride._base.recent import Recent
from restride._codegen.lower import Channel
from restride._describe.conversion import Conversion, Request, describe
from restride._describe.indexes import IndexKind, check_words_are_apart
from restride._describe.job import Job, NewArray, Pass, Within
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec
from restride._describe.rule import DST_ZERO_POINT, FILL, INVERSE_STD, MEAN, STD
from restride._format.formats import (
    Format,
    as_format,
    declared_quant,
    format_key,
    format_of,
    read_sizes,
    storage_of,
)
from restride._format.notation import Layout, Piece
from restride._format.quant import has_arrays
from restride._format.storage import RGBA, Storage
from restride._plan.cache import find_program
from restride._plan.devices import stream_or_queue
from restride._plan.ids import spec_of
from restride._plan.operands import OperandKind, Operands, values_key
from restride._plan.running import run
from restride._plan.shortcuts import Shortcut, shortcut_for
from restride._plan.task import Task, Types
from restride._runtime import tuned
from restride._runtime.arrays import ArrayType, Library, View, library_of
from restride._runtime.cpu.float_mode import in_default_float_mode
from restride._runtime.opencl.limits import channel_for
from restride._runtime.tuned import read_level


class Options(NamedTuple):
    """Those of `convert` that say what the result is, as opposed to where it goes. They are as the caller gave them."""

    dtype: Any = None
    sizes: Mapping[str, int] | None = None
    mean: Any = None
    std: Any = None
    rounding: str = "nearest"
    saturate: bool = False
    tune: str = "none"
    checks_units: bool = False
    """Whether bytes are taken to run to 255. The command leaves this off, as it looks at the values themselves."""


@dataclass(frozen=True, eq=False)
class ConvertTask(Task):
    src: Storage
    dst: Storage
    dtype: DType | None
    axes: tuple[str, ...]
    """Those whose extents come as sizes."""
    operands: tuple[OperandKind, ...]
    has_same_quants: bool
    has_own_quants: tuple[bool, bool]
    """As opposed to a preset's zero point."""
    toward_zero: bool
    saturate: bool
    tune: str
    written: tuple[str, ...]
    is_tensor: bool = False
    indexes: tuple[IndexKind, ...] = ()

    @lazy
    def arrays(self) -> tuple[str, ...]:  # type: ignore[override]
        return (
            SRC,
            *self.written,
            *(each.name for each in self.operands),
            *(each.name for each in self.indexes),
        )

    def request(self, types: Types, sizes: Sequence[int]) -> Request:
        x, out = _spec_for(types[SRC], self.src, self.src.dtype), None
        if self.written:
            dtype = self.dst.dtype or self.dtype or (None if self.dst.texel == RGBA else x.dtype)
            out = _spec_for(types[DST], self.dst, dtype)
        operands = tuple(operand.spec(types[operand.name]) for operand in self.operands)
        self._check_codes_have_quant(x, types[DST].channel if self.written else None)
        return Request(
            self.src, self.dst, x, out, self.dtype, tuple(zip(self.axes, sizes, strict=True)), operands,
            self.toward_zero, self.saturate, self.has_same_quants, self.is_tensor,
            tuple(spec_of(kind, types[kind.name]) for kind in self.indexes),
        )  # fmt: skip

    def describe(self, types: Types, sizes: Sequence[int]) -> Job:
        return self.job_for(describe(self.request(types, sizes)), types)

    def job_for(self, conversion: Conversion, types: Types) -> Job:
        dst, work = conversion.dst, conversion.work
        result = NewArray(
            conversion.result, dst.has_gaps, dst if dst.is_texture and not dst.has_gaps else None
        )
        # A fill that is not among the values is read from the zero points.
        passes = [Pass(work, {FILL: [Within(DST_ZERO_POINT)]})]
        job = Job(passes, about=conversion, id_extents=tuple(each.extent for each in conversion.indexes))
        if not self.written:
            return job._replace(new={DST: result})
        for index in work.indexes:
            if index.side == DST and (channel := types[DST].channel):
                check_words_are_apart(
                    index, work.target, channel.texel_bytes * work.target.per_byte, "a texel"
                )
        return job._replace(apart=[work.source, work.target])

    def _check_codes_have_quant(self, x: ArraySpec, channel: Channel | None) -> None:
        is_scaled = self.has_own_quants[0] or any(
            kind.name in (MEAN, STD, INVERSE_STD) for kind in self.operands
        )
        if self.has_own_quants[1] or not (is_scaled or (self.src.dtype or x.dtype).kind == "float"):
            return
        if (preset := self.dst.preset) and preset.holds_codes:
            raise ArgumentTypeError(
                f"{preset.name} holds quantised codes, so a source of real values needs quant, "
                f"as in Format({preset.name!r}, quant=Quant(scale))"
            )
        if channel and channel.kind == "unorm" and not (self.dtype or self.dst.dtype):
            highest = channel.dtype.highest
            raise ArgumentTypeError(
                f"out is a UNORM image, whose codes stand for 0 to 1. For such values give dst "
                f"quant=Quant(1 / {highest}); for values from 0 to {highest}, dtype={channel.dtype.name!r}"
            )


def _spec_for(type_: ArrayType, fmt: Storage, dtype: DType | None) -> ArraySpec:
    """An integer image may hold the raw bytes of texels for which OpenCL has no format."""
    spec, channel = type_.spec, type_.channel
    if channel and dtype and fmt.is_texture and channel.kind != "float":
        is_raw = fmt.texel != RGBA or dtype.needs_ml_dtypes or dtype.kind == "opaque"
        if channel_for(dtype, fmt.texel).bits == channel.bits and is_raw:
            return ArraySpec.dense(
                (*spec.shape[:2], fmt.texel // dtype.per_byte), UINT8 if dtype.bits < 8 else dtype
            )
    return spec


_tasks: Recent[Hashable, ConvertTask] = Recent(1024)
_calls: Recent[Hashable, tuple[ConvertTask, Operands]] = Recent()
"""Reading arguments takes longer than a launch, so all but arrays of scales are read only once."""


def read_call(
    src: str | Format,
    dst: str | Format,
    options: Options,
    stream: object,
    *,
    has_out: bool,
    denormalises: bool = False,
    is_tensor: bool = False,
    indexes: tuple[IndexKind, ...] = (),
) -> tuple[ConvertTask, Operands, tuple[int, ...]]:
    """Arguments parted into what shapes a program, the operands, and the sizes.

    `is_tensor` says that neither side stands for frames.
    """
    dtype, sizes, mean, std, rounding, saturate, tune, checks_units = options
    sizes = {} if sizes is None else read_sizes(sizes)
    rest = (dtype, rounding, saturate, tune, has_out, is_tensor, indexes, *sizes)
    try:
        numbers = mean is None or values_key(mean), std is None or values_key(std), denormalises, checks_units
        call = _calls.get(key := (format_key(src), format_key(dst), numbers, rest))
    except (TypeError, OverflowError):
        call = key = None
    if call and (operands := call[1].with_arrays_of(src, dst, stream)):
        return call[0], operands, tuple(sizes.values())
    src, dst = as_format(src), as_format(dst)
    operands = Operands(
        src.quant,
        dst.quant,
        mean,
        std,
        stream,
        denormalises=denormalises,
        is_tensor=is_tensor,
        checks_units=checks_units,
        indexes=indexes,
    )
    task = _task_for(src, dst, operands, rest)
    if key is not None and (reusable := operands.without_arrays(src, dst)):
        _calls.keep(key, (task, reusable))
    return task, operands, tuple(sizes.values())


def _task_for(src: Format, dst: Format, operands: Operands, rest: tuple[Any, ...]) -> ConvertTask:
    storages, has_own_quants = (
        (storage_of(src), storage_of(dst)),
        (bool(declared_quant(src)), bool(declared_quant(dst))),
    )
    key = (storages[0].text, storages[1].text, operands.kinds, operands.has_same_quants, has_own_quants, rest)
    try:
        return _tasks[key]
    except (TypeError, KeyError):
        pass
    dtype, rounding, saturate, tune, has_out, is_tensor, indexes, *axes = rest
    if not isinstance(rounding, str) or rounding not in ("nearest", "toward_zero"):
        raise ArgumentError(f'rounding is {rounding!r}; choose "nearest" or "toward_zero"')
    if not isinstance(saturate, (int, np.bool_, type(None))):
        raise ArgumentTypeError(f"saturate is {saturate!r}, but must be True or False")
    if indexes and read_level("tune", tune) != "none":
        raise ArgumentError(f"tune is {tune!r}, but conversions with ids are not tuned; leave it out")
    task = ConvertTask(
        *storages, None if dtype is None else as_dtype(dtype), tuple(read_sizes(dict.fromkeys(axes, 1))),
        operands.kinds, operands.has_same_quants, has_own_quants, rounding == "toward_zero", bool(saturate),
        read_level("tune", tune), (DST,) * has_out, is_tensor, indexes,
    )  # fmt: skip
    with contextlib.suppress(TypeError):
        _tasks.keep(key, task)
    return task


@in_default_float_mode
def convert(
    x: Any,
    src: str | Format,
    dst: str | Format,
    options: Options,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
    key: Hashable = None,
    like: Library | None = None,
) -> Any:
    """For an array that can simply be read, as one that PyTorch is tracing or a Dask array cannot.

    The result is of x's library, unless it is to be `like` another's.
    """
    library, stream = library_of(x), stream_or_queue(stream, device)
    views = {SRC: library.view(x, stream)}
    if out is not None:
        views[DST] = view_of_out(out, stream)
    task, operands, sizes = read_call(src, dst, options, stream, has_out=out is not None, is_tensor=True)
    views |= operands.views
    program = find_program(task, list(views.values()), sizes, like or library, device, stream)
    conversion = program.setting.job.about
    values = operands.values_for(conversion)
    if out is not None:
        operands.check_apart_from(views[DST], program.footprints[1])
    if conversion.work.rule.is_wide:
        views |= operands.views_for(conversion)
    results = run(program, views, (values,), stream)
    # Arrays of scales may change, and should be free to go.
    if key is not None and not (_has_arrays(src) or _has_arrays(dst)):
        if key in _seen:
            _shortcuts.keep(key, shortcut_for(program, views, values, {}))
        _seen.keep(key, None)
    return results[DST] if out is None else out


_shortcuts: Recent[Hashable, Shortcut] = Recent()
_seen: Recent[Hashable, None] = Recent()
_seen_shapes: Recent[tuple[int, ...], None] = Recent()


def convert_numpy(x: Any, src: Any, dst: Any, options: tuple[Any, ...], out: Any) -> Any:
    """On the CPU. From its fourth time on, a call takes a shortcut."""
    if (shape := x.shape) not in _seen_shapes:
        # Making the key takes microseconds, which a stream of new shapes would spend for nothing.
        _seen_shapes.keep(shape, None)
        return convert(x, src, dst, Options._make(options), out)
    dtype, sizes, mean, std, _, _, _, _ = plain = options
    try:
        if not sizes is mean is std is None:
            numbers = (each is None or values_key(each) for each in (mean, std))
            plain = dtype, *numbers, options[4:], *(() if sizes is None else read_sizes(sizes).items())
        key: Hashable = tuned.generation, shape, src, dst, plain, out is None
        shortcut = _shortcuts.get(key)
    except (TypeError, ValueError, OverflowError):
        key = shortcut = None
    if shortcut and (result := shortcut(x, out)) is not None:
        return result
    return convert(x, src, dst, Options._make(options), out, None, None, key)


def _has_arrays(fmt: str | Format) -> bool:
    return isinstance(fmt, Format) and has_arrays(declared_quant(fmt))


def describe_on_host(x: ArraySpec, src: str | Format, dst: str | Format, options: Options) -> Conversion:
    """What `convert` would do with such an array, after all of its checks. Nothing is compiled."""
    task, operands, sizes = read_call(src, dst, options, None, has_out=False, is_tensor=True)
    conversion: Conversion = task.describe({SRC: ArrayType(x), **operands.types()}, sizes).about
    operands.values_for(conversion)
    return conversion


def view_of_out(out: Any, stream: object) -> View:
    library = library_of(out)
    library.check_writable(out)
    view = library.view(out, stream)
    if view.library is not library:
        view.library.check_writable(view.array)
    return view


@lru_cache(maxsize=256)
def permutation(order: tuple[int, ...], rank: int) -> tuple[Format, Format]:
    if sorted(axis + rank if axis < 0 else axis for axis in order) != list(range(rank)):
        raise ArgumentError(f"axes is {order}, but x has {rank} dimensions; name each of them once")
    pieces = [Piece(string.ascii_uppercase[axis % 26] + "'" * (axis // 26), None, 1) for axis in range(rank)]
    src, dst = (Storage(Layout(tuple(pieces[axis] for axis in axes))) for axes in (range(rank), order))
    return format_of(src), format_of(dst)
