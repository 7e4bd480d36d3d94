"""Programs for open extents, and the functions that bind them to the extents of a call.

Say that pictures of 480 x 640 x 3 and then of 600 x 800 x 3 have come. The two extents that changed become
symbols, and so do the strides that follow from them; the 3 stays. Describing and lowering run on those, and
leave a function that takes the next picture's shape and strides, checks the guards, and gives its program.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from restride._base.replay import Replay, compile_replay
from restride._base.symbols import Trace, hint
from restride._codegen.lower import NeedsExactSizesError
from restride._describe.placement import ArraySpec
from restride._plan.program import build_program
from restride._plan.task import Task, Types
from restride._runtime.arrays import Device, Library, View

EXACT = "exact"
"""What a binder gives for extents that should have a program of their own."""

Numbers = Sequence[Sequence[int]]
"""The shape and the strides of each of a call's arrays, and then its sizes."""
Place = tuple[int, int]
"""Of one of those numbers."""


def numbers_of(views: Sequence[View], sizes: Sequence[int]) -> Numbers:
    return [*[part for view in views for part in view.signature[:2]], sizes]


def make_binder(
    task: Task,
    views: Sequence[View],
    sizes: Sequence[int],
    changed: Collection[Place],
    types: Types,
    device: Device,
    library: Library,
) -> Replay:
    """A function from `Numbers` to a program, which suits this call and as many others as its guards allow."""
    trace, numbers = Trace(), numbers_of(views, sizes)
    groups = [f"{part}{index}" for index in range(len(views)) for part in ("shape", "strides")] + ["sizes"]
    names = [
        [f"{group}_{index}" for index in range(len(each))]
        for group, each in zip(groups, numbers, strict=True)
    ]

    def extents(group: int) -> list[int]:
        return [
            trace.variable(name, number) if (group, index) in changed else int(trace.apply(name, (), number))
            for index, (name, number) in enumerate(zip(names[group], numbers[group], strict=True))
        ]

    open_sizes, open_types = extents(len(groups) - 1), {}
    for index, (name, view) in enumerate(zip(task.arrays, views, strict=True)):
        shape, group, unit = extents(2 * index), 2 * index + 1, view.library.stride_unit(view)
        given = [
            trace.apply(each, (), number) * unit
            for each, number in zip(names[group], numbers[group], strict=True)
        ]
        varying = [(group, axis) in changed for axis in range(len(shape))]
        spec = _with_strides(trace, types[name].spec._replace(shape=tuple(shape)), given, varying)
        open_types[name] = types[name]._replace(spec=spec)
    try:
        result: Any = build_program(task, task.describe(open_types, open_sizes), open_types, device, library)
    except NeedsExactSizesError:
        result = EXACT
    opening = [f"{', '.join(each)}, = {group}" for group, each in zip(groups, names, strict=True) if each]
    return compile_replay(trace, groups, opening, result)


def _with_strides(trace: Trace, spec: ArraySpec, given: Sequence[int], varying: Sequence[bool]) -> ArraySpec:
    """A stride that continues a faster dimension is written in terms of that, so that their loops can merge."""
    strides, dense = list(given), spec.dtype.size
    for axis in sorted(range(len(given)), key=lambda axis: (abs(hint(given[axis])), -axis)):
        extent, stride = spec.shape[axis], given[axis]
        sign = -1 if hint(stride) < 0 else 1
        is_dense = abs(hint(stride)) == hint(dense)
        if (isinstance(extent, int) or not is_dense) and hint(extent) == 1 and extent == 1:
            strides[axis] = dense
            continue
        if is_dense and stride == sign * dense:
            strides[axis] = sign * dense
        elif (
            varying[axis]
            and hint(stride)
            and stride % (multiple := math.gcd(hint(stride), spec.dtype.size)) == 0
        ):
            steps = sign * stride // multiple
            strides[axis] = sign * multiple * trace.variable(str(steps), hint(steps))
        else:
            strides[axis] = int(stride)
        dense = sign * strides[axis] * extent if hint(stride) else dense
    return spec._replace(strides=tuple(strides))
