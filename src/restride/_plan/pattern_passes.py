"""The passes of an einops pattern.

Splitting a dimension only gives it more strides. So x and the result are each seen with a dimension for each
axis, whatever their strides, and what is left to describe is a permutation.

Small arrays of a list share one pass, whose kernel is passed all their addresses. Large ones have a pass each, as
tiles then save more than launches cost. Where either way would scatter its stores, the list is stacked first.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from restride._base.arithmetic import power_of_two_from
from restride._base.symbols import hint
from restride._codegen.lower import WORD_BYTES
from restride._describe.conversion import Request, describe
from restride._describe.job import Job, NewArray, Pass, Within
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec, AxisPlacement, Digit, Placement
from restride._describe.work import MEMBERS, ListWork, Work
from restride._format.formats import storage_of
from restride._format.patterns import Group, Pattern
from restride._plan.conversions import permutation
from restride._plan.task import Types
from restride._runtime.host import LINE_BYTES

_STACK = "stack"
_SMALL_ON_CPU, _SMALL_ON_GPU = 16 << 10, 4 << 20
"""The bytes that pass in about the time that it takes to launch a kernel."""
_FEWEST_MEMBERS, _MOST_MEMBERS = 8, 128


@dataclass(frozen=True)
class Split:
    """An array with a dimension for each of its axes."""

    array: ArraySpec
    lengths: Mapping[str, int]
    strides: Mapping[str, int]
    """Slowest axis first."""

    @classmethod
    def of(cls, array: ArraySpec, groups: Sequence[Group], lengths: Mapping[str, int]) -> Split:
        strides = {
            axis: stride * math.prod(lengths[faster] for faster in group[at + 1 :])
            for group, stride in zip(groups, array.strides, strict=True)
            for at, axis in enumerate(group)
        }
        return cls(array, lengths, strides)

    def along(self, axes: Sequence[str]) -> ArraySpec:
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.lengths, self.strides))
        return self.array._replace(shape=shape, strides=strides)


def permuting(source: Split, target: Split) -> Work:
    """Along the source's axes."""
    read, written = list(source.strides), [axis for axis in target.strides if axis in source.strides]
    src, dst = map(storage_of, permutation(tuple(map(read.index, written)), len(read)))
    request = Request(src, dst, source.along(read), target.along(written), target.array.dtype, is_tensor=True)
    return describe(request).work


def list_job(types: Types, pattern: Pattern, target: Split) -> Job:
    """`types` are those of the list's arrays."""
    members = _Members(types, pattern.left, target.lengths)
    first, gpu = types[SRC].spec, types[SRC].device
    stack = ArraySpec.dense((len(types), *first.shape), first.dtype)
    stacked = Split.of(stack, pattern.left, target.lengths)
    whole, works = permuting(stacked, target), members.works(target)
    apart = [works[0].source, whole.target, *(each.source for each in works[1:])]

    small = _SMALL_ON_GPU if gpu else _SMALL_ON_CPU
    is_packed = works[0].rule.src_unit > 1 or works[0].rule.dst_unit > 1
    if len(works) > 1 and len(set(works)) == 1 and not is_packed and 0 < first.nbytes <= small:
        # A shared pass has no tiles, so it would transpose an element at a time.
        passes, is_direct = members.shared_passes, _keeps_lines(works[0]) or stack.nbytes <= small
    else:
        # Where the arrays interleave within lines, each pass would touch every line.
        steps = [
            abs(hint(target.strides[axis])) for axis in pattern.left[0] if hint(target.lengths[axis]) > 1
        ]
        passes, is_direct = members.own_passes, min(steps, default=LINE_BYTES) >= LINE_BYTES
    if is_direct:
        return Job(passes(DST, target), apart=apart)
    # A GPU's library can allocate while a CUDA graph is captured.
    new = {_STACK: NewArray(stack, is_temporary=gpu is None)}
    last = Pass(whole, {SRC: [Within(_STACK)]})
    return Job([*passes(_STACK, stacked), last], new, apart=apart)


@dataclass(frozen=True)
class _Members:
    """The arrays of a list, whose own axes are the first of `groups`."""

    types: Types
    groups: Sequence[Group]
    lengths: Mapping[str, int]

    def works(self, into: Split) -> list[Work]:
        """For each array. Those that have the same strides share one, and so a kernel."""
        specs = [each.spec for each in self.types.values()]
        works: list[Work] = []
        for at, spec in enumerate(specs):
            like = specs.index(spec)
            works.append(
                works[like] if like < at else permuting(Split.of(spec, self.groups[1:], self.lengths), into)
            )
        return works

    def own_passes(self, array: str, into: Split) -> list[Pass]:
        return [
            Pass(work, {SRC: [Within(source)], DST: [Within(array, offset)]})
            for source, work, offset in zip(self.types, self.works(into), self._offsets(into), strict=True)
        ]

    def shared_passes(self, array: str, into: Split) -> list[Pass]:
        """A list that is too long for one launch is cut along the first axis whose slices fit into one."""
        gpu, axes = self.types[SRC].device, self.groups[0]
        most = min(gpu.max_pointers if gpu else _MOST_MEMBERS, _MOST_MEMBERS)
        room = min(max(power_of_two_from(len(self.types)), _FEWEST_MEMBERS), most)
        counts = [int(self.lengths[axis]) for axis in axes]
        cut = next(at for at in range(len(axes)) if math.prod(counts[at + 1 :]) <= room)
        row, slice_ = math.prod(counts[cut:]), math.prod(counts[cut + 1 :])
        step = room // slice_ * slice_
        sources, offsets = [Within(name) for name in self.types], self._offsets(into)
        works: dict[int, Work] = {}
        passes = []
        for row_start in range(0, len(sources), row):
            for start in range(row_start, row_start + row, step):
                count = min(step, row_start + row - start)
                if count not in works:
                    extents = dict(zip(axes[cut:], (count // slice_, *counts[cut + 1 :]), strict=True))
                    works[count] = self._shared_work(extents, into, room)
                arrays = {
                    SRC: [],
                    MEMBERS: sources[start : start + count],
                    DST: [Within(array, offsets[start])],
                }
                passes.append(Pass(works[count], arrays))
        return passes

    def _shared_work(self, extents: Mapping[str, int], into: Split, room: int) -> ListWork:
        """For a box of the list. Its axes move from array to array, and not within one."""
        one, lengths = (
            Split.of(self.types[SRC].spec, self.groups[1:], self.lengths),
            {**self.lengths, **extents},
        )
        source = Split(one.array, lengths, {**dict.fromkeys(extents, 0), **one.strides})
        work, counts = permuting(source, replace(into, lengths=lengths)), list(extents.values())
        numbering = {
            axis: AxisPlacement((Digit(1, count, math.prod(counts[at + 1 :])),))
            for at, (axis, count) in enumerate(zip(work.source.axes, counts, strict=False))
        }
        # Only a GPU minds, and only there is an array's misalignment part of a program's key.
        starts = (
            1 if each.misalignment is None else each.misalignment
            for each in self.types.values()
            if each.device
        )
        inputs = {**work.inputs, MEMBERS: Placement(numbering, 1)}
        return ListWork(
            work.sizes, work.rule, work.target, inputs, room=room, alignment=math.gcd(WORD_BYTES, *starts)
        )

    def _offsets(self, into: Split) -> list[int]:
        """Where each array starts."""
        steps = (
            [index * into.strides[axis] for index in range(self.lengths[axis])] for axis in self.groups[0]
        )
        return list(map(sum, itertools.product(*steps)))


def _keeps_lines(work: Work) -> bool:
    """Whether elements lie end to end on both sides, for a line of the cache or more."""
    src, dst = work.rule.src.size, work.rule.dst.size
    return any(
        (hint(steps[SRC]), hint(steps[DST])) == (src, dst) and hint(extent) * dst >= LINE_BYTES
        for extent, steps in work.nest.loops[:1]
    )
