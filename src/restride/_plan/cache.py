"""The one cache of programs.

The first call of a kind gets a program for exactly its extents. Once calls of that kind have differed, the extents
that changed are left open, and a new shape costs only a bind. A shape that keeps returning gets a program of
its own again, when it has run for about as long as making one takes.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from restride._base.recent import Recent
from restride._base.replay import Replay
from restride._describe.nest import DST
from restride._plan.binding import EXACT, Numbers, Place, make_binder, numbers_of
from restride._plan.devices import queue_only, types_of
from restride._plan.program import Program, build_program
from restride._plan.task import Task
from restride._runtime import tuned
from restride._runtime.arrays import Library, View, line_offset

_MAX_BINDERS = 64
"""For one kind of call. Shapes that none of them takes get programs of their own."""
_PATIENCE_ON_CPU, _PATIENCE_ON_GPU = 1 << 30, 1 << 35
"""The bytes that pass in some tens of milliseconds."""
_SMALL_BYTES, _SLOWNESS_OF_SMALL = 64 << 10, 16
"""The CPU's open kernel for small work may go an element at a time."""


class _Kind:
    """Calls that differ only in their extents and strides."""

    def __init__(self, first: Numbers) -> None:
        self.first = first
        self.changed: set[Place] = set()
        self.binders: list[Replay] = []
        self.generation = tuned.generation

    def note(self, numbers: Numbers) -> None:
        for group, pair in enumerate(zip(self.first, numbers, strict=True)):
            self.changed |= {
                (group, at) for at, (old, new) in enumerate(zip(*pair, strict=True)) if old != new
            }


_exact: Recent[Hashable, Program] = Recent(256)
_bound: Recent[Hashable, Program] = Recent(1024)
_kinds: Recent[Hashable, _Kind] = Recent(256)


def find_program(
    task: Task,
    views: Sequence[View],
    sizes: tuple[int, ...],
    library: Library,
    device: Any = None,
    stream: Any = None,
) -> Program:
    """The views are those of `task.arrays`. `library` is the source's own, even if it is viewed through another."""
    into_line = line_offset(views[1]) if DST in task.written[:1] else None
    call = (task, library, device, stream and queue_only(stream), into_line)
    key = (call, tuned.generation, sizes, *[view.signature for view in views])
    try:
        if (program := _exact.get(key)) is not None:
            return program
    except TypeError:
        # No device is unhashable, so this says what is wrong.
        types_of(dict(zip(task.arrays, views, strict=True)), device, stream)
        raise
    if task.is_exact or task.tune != "none":
        pass
    elif (program := _bound.get(key)) is None:
        kind_key = (call, *[(len(view.signature[0]), view.signature[2:]) for view in views])
        numbers = numbers_of(views, sizes)
        kind = _kinds.get(kind_key) or _kinds.keep(kind_key, _Kind(numbers))
        if program := _bind(kind, numbers, task, views, library, device, stream):
            return _bound.keep(key, Program(*program[:-1], itertools.repeat(True, _patience(program))))
    elif next(program.calls_left or iter(()), False):
        return program
    types, target_device = _checked_types(task, views, device, stream)
    program = build_program(task, task.describe(types, sizes), types, target_device, library)
    _bound.pop(key, None)
    return _exact.keep(key, program)


def _bind(
    kind: _Kind,
    numbers: Numbers,
    task: Task,
    views: Sequence[View],
    library: Library,
    device: Any,
    stream: Any,
) -> Program | None:
    if kind.generation != tuned.generation:
        kind.binders, kind.generation = [], tuned.generation
    for binder in kind.binders:
        if (program := binder.function(*numbers)) is not None:
            return None if program is EXACT else program
    types, target_device = _checked_types(task, views, device, stream)
    # A fault is reported with real numbers, and does not count as a change.
    task.describe(types, numbers[-1])
    is_empty = any(0 in extents for extents in numbers[::2])
    if is_empty or len(kind.binders) >= _MAX_BINDERS:
        return None
    kind.note(numbers)
    if not kind.changed:
        return None
    binder = make_binder(task, views, numbers[-1], kind.changed, types, target_device, library)
    kind.binders.append(binder)
    program = binder.function(*numbers)
    return None if program is EXACT else program


def _checked_types(task: Task, views: Sequence[View], device: Any, stream: Any) -> tuple[Any, Any]:
    named = dict(zip(task.arrays, views, strict=True))
    for name, view in named.items():
        if name not in task.written:
            view.library.check_readable(view.array)
    return types_of(named, device, stream)


def _patience(program: Program) -> int:
    setting = program.setting
    if setting.has_stored_tuning:
        return 0
    if setting.gpu:
        return _PATIENCE_ON_GPU // (program.traffic + 1)
    slowness = _SLOWNESS_OF_SMALL if program.traffic < _SMALL_BYTES else 1
    return _PATIENCE_ON_CPU // (slowness * program.traffic + 1)
