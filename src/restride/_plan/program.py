"""`Program`: a job, lowered and loaded.

Its numbers may be symbols. A program is therefore made of tuples, which `binding` rebuilds with the numbers of
each call; all that stays the same is in its `Setting`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from restride._base.lazy import lazy
from restride._base.setting_up import setting_up
from restride._base.symbols import is_open
from restride._describe.job import ALARM, BAD_ID, Job, NewArray
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec
from restride._describe.rule import Rule
from restride._plan.crossing import Crossing, crossing_for
from restride._plan.direct import Direct, Mapped
from restride._plan.linker import NOTHING, Linker
from restride._plan.overlap import Footprint
from restride._plan.task import Task, Types
from restride._runtime.arrays import ArrayType, Device, Library, default_library
from restride._runtime.host import ALIGNED_FROM_BYTES, LINE_BYTES, address_of_bytes
from restride._runtime.launch import NOWHERE, Loaded, Location

Route = Direct | Mapped | Crossing


@dataclass(frozen=True, eq=False)
class Setting:
    task: Task
    job: Job
    types: Types
    """Of all arrays, new ones too."""
    gpu: Device
    results_library: Library
    constants: Mapping[str, Location]
    on_host: frozenset[str]
    uploads: tuple[str, ...]
    """The operands on the host that a kernel on the GPU reads."""
    minded_rules: tuple[Rule, ...]
    """Those that the GPU can run only with some values."""
    loaded: tuple[Loaded, ...]
    summary: str
    is_one_launch: bool
    """With no copy and no alarm."""

    @lazy
    def needs_no_queue(self) -> bool:
        """Whether it is one launch on CUDA, and all that it makes is a result that the kernel fills."""
        new = self.job.new.values()
        return (
            self.is_one_launch
            and self.gpu is not None
            and self.gpu.kind == "cuda"
            and self.results_library.has_one_stream
            and not (self.uploads or self.job.tables or self.reports_ids or self.minded_rules)
            and not any(each.is_zeroed or each.is_temporary for each in new)
            and not self.on_host & self.job.new.keys()
        )

    @lazy
    def stream_givers(self) -> list[str]:
        """The arrays on the device, those that are written first."""
        return [name for name in (*self.task.written[:1], *self.task.arrays) if name not in self.on_host]

    @lazy
    def reports_ids(self) -> bool:
        return any(not index.is_checked for each in self.loaded for index in each.work.indexes)

    @lazy
    def has_stored_tuning(self) -> bool:
        return any(each.has_stored_tuning for each in self.loaded)


class NewMemory(NamedTuple):
    name: str
    spec: ArraySpec
    library: Library | None
    """None for a temporary."""
    is_zeroed: bool
    is_on_gpu: bool


class Program(NamedTuple):
    setting: Setting
    allocations: tuple[NewMemory, ...]
    route: Route
    footprints: tuple[Footprint, ...]
    """Of the job's `apart`."""
    traffic: int
    id_extents: tuple[int, ...]
    calls_left: Iterator[bool] | None = None
    """Each call takes one. When they run out, the cache makes a program for exactly these extents."""


def build_program(task: Task, job: Job, types: Types, device: Device, library: Library) -> Program:
    """`device` is that of new arrays, and `library` that of the caller's source. No array is needed."""
    gpu = types[task.arrays[0]].device or device
    results_library = library if library.has_arrays_on(device) else default_library(device)
    new = {name: _allocation(name, each, device, results_library) for name, each in job.new.items()}
    types = {
        **dict.fromkeys((NOTHING, ALARM, BAD_ID), ArrayType(ArraySpec.scalar(), gpu)),
        **types,
        **{name: type_ for name, (_, type_) in new.items()},
    }
    linker = Linker(types)
    route, summary = _route(job, linker, gpu)
    if task.tune != "none" and _tune(linker, task.tune):
        route, summary = _route(job, linker := Linker(types), gpu)

    constants = {
        name: gpu.store(data) if gpu else Location(address_of_bytes(data), data)
        for name, data in job.constants.items()
    }
    on_host = frozenset(name for name, type_ in types.items() if type_.device is None)
    setting = Setting(
        task,
        job,
        types,
        gpu,
        results_library,
        {NOTHING: NOWHERE, **constants},
        on_host,
        uploads=tuple(linker.read_on_gpu & on_host),
        minded_rules=tuple(
            each.work.rule for each in linker.loaded if each.device and each.device.minds_values
        ),
        loaded=tuple(linker.loaded),
        summary=summary,
        is_one_launch=isinstance(route, Direct) and len(route.launches) == 1 and not route.alarmed,
    )
    return Program(
        setting,
        tuple(allocation for allocation, _ in new.values()),
        route,
        tuple(map(Footprint.of, job.apart)),
        sum(each.work.traffic for each in job.passes),
        job.id_extents,
    )


def _tune(linker: Linker, level: str) -> bool:
    """Whether there is a new result to load."""
    with setting_up:
        from restride._runtime.tuning.conversions import tune
    # A crossing has a kernel on each side for each shape of chunk. Most chunks have the first shape.
    tunable = [loaded for loaded in linker.loaded[:2] if loaded.work.rule.fill_bounds is None]
    return any([tune(loaded, level) for loaded in tunable])  # noqa: C419


def _allocation(name: str, array: NewArray, device: Device, library: Library) -> tuple[NewMemory, ArrayType]:
    spec, channel = array.spec, None
    if not array.is_temporary:
        library.check_holds(spec)
    if array.texture:
        library, channel = library.for_texture(array.texture, spec, device)
    is_on_a_line = not is_open(spec.nbytes) and spec.nbytes >= ALIGNED_FROM_BYTES
    misalignment = 0 if device else LINE_BYTES if is_on_a_line else None
    return (
        NewMemory(name, spec, None if array.is_temporary else library, array.is_zeroed, device is not None),
        ArrayType(spec, device, channel, is_open_to_host=not channel, misalignment=misalignment),
    )


def _route(job: Job, linker: Linker, gpu: Device) -> tuple[Route, str]:
    passes = [each for each in job.passes if each.work.written.span]
    if not passes:
        return Direct(()), "nothing to move"
    work, types = passes[0].work, linker.types
    if gpu is None or all(types[name].device for name in (SRC, DST) if name in types):
        launches = tuple(linker.launch(gpu, each) for each in passes)
        alarmed = [index + 1 for index, each in enumerate(launches) if (ALARM, 0) in each.memories]
        count = "one pass" if len(passes) == 1 else f"{len(passes)} passes"
        return Direct(launches, max(alarmed, default=0)), f"{count} on {gpu or 'the CPU'}"
    near = DST if types[DST].device else SRC
    has_operands_there = any(types[name].device for name in types.keys() - {SRC, DST, NOTHING, ALARM, BAD_ID})
    if gpu.shares_host_memory and types[near].is_open_to_host and not has_operands_there:
        span = (work.target if near == DST else work.source).in_bytes.span
        return Mapped(
            linker.launch(None, passes[0]), near, span
        ), "one pass on the CPU, with the device's memory mapped"
    return crossing_for(passes[0], linker, gpu, has_operands_there=has_operands_there)
