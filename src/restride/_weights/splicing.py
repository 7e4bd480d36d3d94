"""The job that makes new arrays of runs of columns of others. It knows nothing of schemes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from restride._base.dtypes import DType
from restride._describe.job import Job
from restride._describe.placement import ArraySpec
from restride._plan import Task, Types, find_program, run
from restride._runtime.arrays import View
from restride._weights.passes import Part, Passes, result_key, storage


class Columns(NamedTuple):
    """From `start` to `stop` in each row of one of the call's arrays."""

    array: str
    start: int
    stop: int


class Splice(NamedTuple):
    """A new array. It and its sources count as matrices of so many rows, whatever their shapes."""

    shape: tuple[int, ...]
    dtype: DType
    rows: int
    columns: tuple[Columns, ...]

    @classmethod
    def copy_of(cls, name: str, spec: ArraySpec) -> Splice:
        return cls(spec.shape, spec.dtype, 1, (Columns(name, 0, math.prod(spec.shape)),))


@dataclass(frozen=True, eq=False)
class _SpliceTask(Task):
    arrays: tuple[str, ...]
    splices: tuple[Splice, ...]

    is_exact = True

    def describe(self, types: Types, sizes: Sequence[int]) -> Job:
        passes = Passes(types)
        sources = {name: passes.given(name, types[name].spec.dtype.size) for name in self.arrays}
        for number, (shape, dtype, rows, columns) in enumerate(self.splices):
            result, matrix = passes.result(str(number), ArraySpec.dense(shape, dtype)), storage("RC", dtype)
            filled = 0
            for array, start, stop in columns:
                x, out = (
                    _window(sources[array], rows, start, stop),
                    _window(result, rows, filled, filled + stop - start),
                )
                passes.convert(x, matrix, out, matrix, {})
                filled += stop - start
        return passes.job()


_task = lru_cache(maxsize=256)(_SpliceTask)


def splice(splices: Sequence[Splice], views: Mapping[str, View]) -> list[Any]:
    """The results are of the library of the first one's first source, and on its device."""
    used = {each.array: views[each.array] for one in splices for each in one.columns}
    listed = list(used.values())
    program = find_program(_task(tuple(used), tuple(splices)), listed, (), listed[0].library)
    made = {result_key(name): array for name, array in run(program, used, program.setting.job.about).items()}
    return [made[str(number)] for number in range(len(splices))]


def _window(part: Part, rows: int, start: int, stop: int) -> Part:
    dtype = part.spec.dtype
    spec = ArraySpec((rows, stop - start), (part.spec.nbytes // rows, dtype.size), dtype)
    return Part(part.array, spec, start * dtype.size)
