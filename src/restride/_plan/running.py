"""Running a program that is bound to its extents: the stream, the new arrays and the launches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from restride._base.errors import ArgumentError
from restride._describe.job import BAD_ID
from restride._describe.nest import DST, SRC
from restride._plan.direct import Direct
from restride._plan.operands import host_bytes
from restride._plan.overlap import check_apart
from restride._plan.program import NewMemory, Program, Setting
from restride._runtime.arrays import View
from restride._runtime.gpu import Gpu, Queue
from restride._runtime.host import address_of, address_of_bytes, fresh_bytes
from restride._runtime.launch import Located, Location, Values


class AlarmError(Exception):
    """A kernel met a value that the call must refuse. Whoever made the job finds out which, and says so."""


class _Memories(dict[str, Located]):
    """A new array is made when a launch first asks for it, so that earlier kernels run meanwhile."""

    __slots__ = ("allocations", "made", "queue")
    allocations: Sequence[NewMemory]
    made: dict[str, View]
    queue: Queue | None

    def __missing__(self, wanted: str) -> Located:
        for name, spec, library, is_zeroed, is_on_gpu in self.allocations:
            if name != wanted:
                continue
            if library:
                self[name] = self.made[name] = library.empty(
                    spec, self.queue if is_on_gpu else None, zeroed=is_zeroed
                )
            elif self.queue:
                self[name] = self.queue.temporary(spec.nbytes)
            else:
                self[name] = Location(address_of(temporary := fresh_bytes(spec.nbytes)), temporary)
            return self[name]
        raise KeyError(wanted)

    def complete(self) -> None:
        for name, _, library, _, _ in self.allocations:
            if library and name not in self.made:
                self.__missing__(name)


def run(  # noqa: C901 (each further call would cost every launch time)
    program: Program,
    views: Mapping[str, View],
    values: Sequence[Values],
    stream: object = None,
    stored: Mapping[str, Location] = {},
) -> dict[str, Any]:
    """Returns the new arrays. `stored` has copies on the device of operands that would otherwise be uploaded."""
    setting, allocations, route, footprints, _, _, _ = program
    if len(footprints) == 2:
        check_apart(views[SRC], footprints[0], views[DST], footprints[1])
    if (
        setting.needs_no_queue
        and stream is None
        and (made := _launch_at_once(program, views, values)) is not None
    ):
        return made
    memories = _Memories(views, **setting.constants)
    memories.allocations, memories.made, memories.queue = allocations, {}, None
    if gpu := setting.gpu:
        if gpu.id_watch or setting.minded_rules:
            _check_device(setting, gpu, values[0])
        with gpu.queue(_stream_for(setting, gpu, views) if stream is None else stream) as queue:
            memories.queue = queue
            _join(setting, views, queue, is_callers_stream=stream is not None)
            for name in setting.uploads:
                memories[name] = stored.get(name) or queue.constant(host_bytes(views[name]))
            for name in setting.job.tables:
                memories[name] = queue.constant(values[0][name])
            if setting.reports_ids:
                memories[BAD_ID] = queue.watch_ids()
            is_alarmed = route(queue, memories, values)
            memories.complete()
    elif stream is not None:
        raise ArgumentError(
            "stream was given, but this conversion is all on the CPU; leave it out, or give a device"
        )
    else:
        for name in setting.job.tables:
            memories[name] = Location(address_of_bytes(values[0][name]))
        is_alarmed = route(None, memories, values)
        memories.complete()
    for name in setting.task.written:
        views[name].library.written(views[name].array)
    results = {}
    for name, _, library, _, _ in allocations:
        if library:
            results[name] = library.finished(memories.made[name])
    if is_alarmed:
        raise AlarmError(results)
    return results


def _launch_at_once(
    program: Program, views: Mapping[str, View], values: Sequence[Values]
) -> dict[str, Any] | None:
    """Where all arrays are in order on one stream, a queue would have nothing to do, and take a third of the time."""
    setting, allocations, route = program[:3]
    gpu, library, on_host = setting.gpu, setting.results_library, setting.on_host
    assert gpu
    assert type(route) is Direct
    for name, view in views.items():
        if view.library is not library and name not in on_host:
            return None
    gpu.check_process()
    if gpu.id_watch:
        gpu.id_watch.check()
    memories: dict[str, Located] = {**views, **setting.constants}
    results = {}
    for name, spec, _, _, _ in allocations:
        memories[name] = made = library.empty_on(gpu, spec)
        results[name] = made.array
    launch, stream = route.launches[0], library.stream(None, gpu)
    # The device's context is not entered, so this fails if the thread is in another.
    if launch.loaded.binary.function.start(stream, launch, memories, values[launch.values])[0]:
        return None
    for name in setting.task.written:
        library.written(views[name].array)
    return results


def _join(setting: Setting, views: Mapping[str, View], queue: Queue, *, is_callers_stream: bool) -> None:
    in_order, on_host = queue.in_order, setting.on_host
    for name, view in views.items():
        if view.library not in in_order and name not in on_host:
            view.library.join(
                view, queue, is_callers_stream=is_callers_stream, is_written=name in setting.task.written
            )


def _check_device(setting: Setting, gpu: Gpu, values: Values) -> None:
    if gpu.id_watch:
        gpu.id_watch.check()
    check_values(setting, values)


def check_values(setting: Setting, values: Values) -> None:
    for rule in setting.minded_rules:
        assert setting.gpu
        setting.gpu.check_can_run(rule, values)


def _stream_for(setting: Setting, gpu: Gpu, views: Mapping[str, View]) -> object:
    """The first that the arrays' libraries would use, else the result's."""
    for name in setting.stream_givers:
        if (stream := views[name].library.stream(views[name], gpu)) is not None:
            return stream
    library = setting.results_library
    return library.stream(None, gpu) if library.has_arrays_on(gpu) else None
