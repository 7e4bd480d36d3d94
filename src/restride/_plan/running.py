"""Running a program that is bound to its extents: the stream, the new arrays and the launches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from restride._base.errors import ArgumentError
from restride._describe.nest import DST, SRC
from restride._plan.operands import host_bytes
from restride._plan.overlap import check_apart
from restride._plan.program import Program, Setting
from restride._runtime.arrays import View
from restride._runtime.gpu import Gpu, Queue
from restride._runtime.host import address_of, aligned_bytes
from restride._runtime.launch import Located, Location, Values


class AlarmError(Exception):
    """A kernel met a value that the call must refuse. Whoever made the job finds out which, and says so."""


def run(
    program: Program,
    views: Mapping[str, View],
    values: Sequence[Values] = ({},),
    stream: object = None,
    stored: Mapping[str, Location] = {},
) -> dict[str, Any]:
    """Returns the new arrays. `stored` has copies on the device of operands that would otherwise be uploaded."""
    setting, _, _, footprints, _ = program
    if len(footprints) == 2:
        check_apart(views[SRC], footprints[0], views[DST], footprints[1])
    memories: dict[str, Located] = {**views, **setting.constants}
    if gpu := setting.gpu:
        check_values(setting, values[0])
        with gpu.queue(_stream_for(setting, gpu, views) if stream is None else stream) as queue:
            for name, view in views.items():
                if name not in setting.on_host and view.library not in queue.in_order:
                    is_written = name in setting.task.written
                    view.library.join(
                        view, queue, is_callers_stream=stream is not None, is_written=is_written
                    )
            for name in setting.uploads:
                memories[name] = stored.get(name) or queue.constant(host_bytes(views[name]))
            results = _run_route(program, queue, memories, values)
    elif stream is not None:
        raise ArgumentError(
            "stream was given, but this conversion is all on the CPU; leave it out, or give a device"
        )
    else:
        results = _run_route(program, None, memories, values)
    for name in setting.task.written:
        views[name].library.written(views[name].array)
    return {name: library.finished(view) for name, library, view in results}


def check_values(setting: Setting, values: Values) -> None:
    for rule in setting.minded_rules:
        assert setting.gpu
        setting.gpu.check_can_run(rule, values)


def _stream_for(setting: Setting, gpu: Gpu, views: Mapping[str, View]) -> object:
    """The first that the arrays' libraries would use, else the result's."""
    for name in (*setting.task.written[:1], *views):
        if (
            name not in setting.on_host
            and (stream := views[name].library.stream(views[name], gpu)) is not None
        ):
            return stream
    library = setting.results_library
    return library.stream(None, gpu) if library.has_arrays_on(gpu) else None


def _run_route(
    program: Program, queue: Queue | None, memories: dict[str, Located], values: Sequence[Values]
) -> list[tuple[str, Any, View]]:
    results = []
    for name, spec, library, is_zeroed, is_on_gpu in program.allocations:
        if library:
            memories[name] = view = library.empty(spec, queue if is_on_gpu else None, zeroed=is_zeroed)
            results.append((name, library, view))
        elif queue:
            memories[name] = queue.temporary(spec.nbytes)
        else:
            temporary = aligned_bytes(spec.nbytes)
            memories[name] = Location(address_of(temporary), temporary)
    if program.route(queue, memories, values):
        raise AlarmError({name: library.finished(view) for name, library, view in results})
    return results
