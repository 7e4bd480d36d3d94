"""An einops pattern as a task, and the call that runs it."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from restride._base.arguments import read_integer
from restride._base.dtypes import DType, as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError, DeviceError
from restride._base.lazy import lazy
from restride._base.recent import Recent
from restride._describe.job import Job, NewArray, Pass
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec
from restride._format.patterns import read_pattern
from restride._plan.cache import find_program
from restride._plan.conversions import view_of_out
from restride._plan.overlap import check_apart
from restride._plan.pattern_passes import Split, list_job, permuting
from restride._plan.running import run
from restride._plan.shortcuts import Shortcut, shortcut_for
from restride._plan.task import Task, Types
from restride._runtime.arrays import library_of

_LONGEST_OPEN_LIST = 64
"""Tracing the extents of more arrays would take longer than making a program for each shape."""


@dataclass(frozen=True, eq=False)
class RearrangeTask(Task):
    pattern: str
    axes: tuple[str, ...]
    """Those whose lengths come as sizes."""
    dtype: DType | None
    length: int | None
    """If x is a list."""
    written: tuple[str, ...]

    @lazy
    def sources(self) -> tuple[str, ...]:
        return (SRC, *(f"x[{index}]" for index in range(1, self.length or 0)))

    @lazy
    def arrays(self) -> tuple[str, ...]:  # type: ignore[override]
        return (SRC, *self.written, *self.sources[1:])

    @lazy
    def is_exact(self) -> bool:  # type: ignore[override]
        return len(self.sources) > _LONGEST_OPEN_LIST

    def describe(self, types: Types, sizes: Sequence[int]) -> Job:
        x = types[SRC].spec
        shape = x.shape if self.length is None else (self.length, *x.shape)
        pattern = read_pattern(self.pattern, len(shape))
        lengths = pattern.lengths(shape, dict(zip(self.axes, sizes, strict=True)))
        result = self._result(types, tuple(pattern.result_shape(lengths)))
        target = Split.of(result, pattern.right, lengths)
        if self.length is None:
            work = permuting(Split.of(x, pattern.left, lengths), target)
            job = Job([Pass(work)], apart=[work.source, work.target])
        else:
            self._check_list(types)
            job = list_job({name: types[name] for name in self.sources}, pattern, target)
        return job if self.written else job._replace(new={**job.new, DST: NewArray(result)}, apart=())

    def _result(self, types: Types, shape: tuple[int, ...]) -> ArraySpec:
        given, out = types[SRC].spec.dtype, types[DST].spec if self.written else None
        dtype = self.dtype or (out.dtype if out else given)
        check_is_not_packed(given, dtype)
        if out and out.dtype != dtype:
            raise ArgumentTypeError(f"dtype is {dtype}, but out has dtype {out.dtype}; give only one")
        if out and out.shape != shape:
            raise ArgumentError(f"out has shape {out.shape}, but {self.pattern!r} gives shape {shape}")
        return out or ArraySpec.dense(shape, dtype)

    def _check_list(self, types: Types) -> None:
        check_alike([(types[name].spec.shape, types[name].spec.dtype) for name in self.sources])
        for name in self.arrays:
            spoken = {SRC: "x[0]", DST: "out"}.get(name, name)
            if types[name].device != types[SRC].device:
                raise DeviceError(
                    f"{spoken} is on {types[name].device or 'cpu'}, but x[0] on {types[SRC].device or 'cpu'}; "
                    "a list and its result must be on one device"
                )
            if types[name].channel:
                raise ArgumentTypeError(
                    f"{spoken} is an OpenCL image, but a list and its result must be arrays"
                )


def check_alike(arrays: Sequence[tuple[tuple[int, ...], object]]) -> None:
    """The shapes and dtypes of a list."""
    shape, dtype = arrays[0]
    for index, (other_shape, other_dtype) in enumerate(arrays):
        if other_shape != shape:
            raise ArgumentError(
                f"x[{index}] has shape {other_shape}, but x[0] has {shape}; they must be alike"
            )
        if other_dtype != dtype:
            raise ArgumentTypeError(
                f"x[{index}] has dtype {other_dtype}, but x[0] has {dtype}; they must be alike"
            )


def check_is_not_packed(given: DType, wanted: DType) -> None:
    if wanted.bits < 8 and wanted != given:
        raise ArgumentTypeError(
            f"rearrange does not cast to {wanted}; use convert, which packs it into bytes"
        )


def read_length(axis: str, given: object) -> int:
    if (length := read_integer(f"the length of {axis}", given)) < 0:
        raise ArgumentError(
            f"the length of {axis} is {length}, but cannot be negative; leave it out to infer it"
        )
    return length


_task = lru_cache(maxsize=1024)(RearrangeTask)
shortcuts: Recent[Hashable, Shortcut | None] = Recent(1024)
"""Under the keys that callers have given. One that was seen only once has None."""


def rearrange(x: Any, pattern: str, dtype: Any, out: Any, lengths: Mapping[str, Any], key: Hashable) -> Any:
    """For an array that can simply be read, or a list of them."""
    is_list = isinstance(x, (list, tuple))
    first, *others = x if is_list else [x]
    task = _task(
        pattern, tuple(lengths), None if dtype is None else as_dtype(dtype), len(x) if is_list else None,
        (DST,) * (out is not None),
    )  # fmt: skip
    sizes, library = tuple(itertools.starmap(read_length, lengths.items())), library_of(first)
    views = {SRC: library.view(first, None)}
    if out is not None:
        views[DST] = view_of_out(out, None)
    for name, array in zip(task.sources[1:], others, strict=True):
        views[name] = library_of(array).view(array, None)
    program = find_program(task, list(views.values()), sizes, library)
    if others and out is not None:
        read, written, *rest = program.footprints
        for name, footprint in zip(task.sources, (read, *rest), strict=True):
            check_apart(views[name], footprint, views[DST], written)
    results = run(program, views, ({},))
    # A length in a tensor may change while its key does not.
    if key is not None and all(isinstance(each, numbers.Integral) for each in lengths.values()):
        shortcuts.keep(key, shortcut_for(program, views, {}, {}) if key in shortcuts else None)
    return results[DST] if out is None else out
