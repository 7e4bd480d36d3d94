"""Tuning the kernel of one conversion."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from restride._base.arithmetic import round_down
from restride._codegen.lower.cpu.schedule import CpuKnobs, cpu_schedule
from restride._codegen.lower.cpu.transposes import LINE_BYTES
from restride._codegen.lower.gpu.schedule import GpuKnobs, gpu_schedule
from restride._codegen.lower.knobs import Knobs
from restride._codegen.lower.schedule import Schedule
from restride._codegen.lower.surfaces import Image
from restride._describe.placement import Placement
from restride._describe.work import Work
from restride._runtime import tuned
from restride._runtime.cpu import device as cpu
from restride._runtime.gpu import GpuLaunch, Queue
from restride._runtime.host import address_of
from restride._runtime.tuning.benches import Bytes, DeviceMemory, host_seconds, random_bytes
from restride._runtime.tuning.search import EFFORTS, Trial, Winner, search

_Knobs = TypeVar("_Knobs", bound=Knobs)


def tune(launch: cpu.CpuLaunch | GpuLaunch, level: str) -> bool:
    """Search, unless that has been done as thoroughly. Says whether there is a new result for launches to use."""
    work = launch.work
    if work is None or level == "none":
        return False
    known = stored_result(launch)
    if known and known.is_as_thorough_as(level):
        return False
    winner: Winner[GpuKnobs] | Winner[CpuKnobs]
    if isinstance(launch, GpuLaunch):
        with launch.device.timed_queue() as queue:
            winner = _on_gpu(launch, work, queue, level)
    else:
        winner = _on_cpu(launch, work, level)
    tuned.keep(tuned.Result(*_key(launch, work), level, winner.choice.changes, winner.seconds))
    return True


def stored_result(launch: cpu.CpuLaunch | GpuLaunch) -> tuned.Result | None:
    """For exactly these sizes."""
    if launch.work is None:
        return None
    key = _key(launch, launch.work)
    known = tuned.nearest(*key)
    return known if known and known.key == key else None


def _key(launch: cpu.CpuLaunch | GpuLaunch, work: Work) -> tuple[str, str, tuple[int, ...]]:
    if isinstance(launch, GpuLaunch):
        return launch.device.identity, *tuned.identity(work, launch.surfaces[:2])
    return cpu.identity(), *tuned.identity(work)


def _on_cpu(launch: cpu.CpuLaunch, work: Work, level: str) -> Winner[CpuKnobs]:
    (src_bytes, src_start), (dst_bytes, dst_start) = _room(work.source), _room(work.target)
    source, result = random_bytes(src_bytes), random_bytes(dst_bytes)
    ends = address_of(source) + src_start, address_of(result) + dst_start

    def runner(schedule: Schedule) -> Callable[[], None]:
        return partial(cpu.CpuLaunch(schedule, work.traffic, launch.operands), *ends)

    def output(run: Callable[[], None]) -> bytes:
        result[:] = 0xA5
        run()
        return _fingerprint(result)

    options = CpuKnobs.all()
    return _search(
        next(options),
        options,
        partial(cpu_schedule, work, launch.target),
        runner,
        output,
        host_seconds,
        level,
    )


def _on_gpu(launch: GpuLaunch, work: Work, queue: Queue, level: str) -> Winner[GpuKnobs]:
    device, surfaces = launch.device, launch.surfaces
    sides = zip((work.source, work.target), surfaces[:2], launch.misalignments, strict=True)
    rooms = [(*_room(placement, image, misalignment or 0), image) for placement, image, misalignment in sides]
    source, result = (DeviceMemory(queue, random_bytes(size), image) for size, _, image in rooms)
    ends = source.start + rooms[0][1], result.start + rooms[1][1]
    placed = surfaces._replace(misalignments=(launch.misalignments[0] or 0, launch.misalignments[1] or 0))

    def runner(schedule: Schedule) -> Callable[[], None]:
        return partial(launch.with_schedule(schedule), queue, *ends)

    def output(run: Callable[[], None]) -> bytes:
        result.reset()
        run()
        return _fingerprint(result.read())

    def schedule(options: GpuKnobs) -> Schedule:
        return device.schedule(lambda ends, target: gpu_schedule(work, ends, target, options), placed)[0]

    options = (each for each in GpuKnobs.all() if device.kind == "opencl" or not each.driver_chooses)
    winner = _search(next(options), options, schedule, runner, output, queue.seconds, level)
    if not winner.choice.choice:
        return winner
    # Which tile ranks where changes with the sizes, but the lengths of its runs carry over.
    src_run, dst_run = schedule(winner.choice).runs
    return winner._replace(choice=replace(winner.choice, choice=0, src_run=src_run, dst_run=dst_run))


def _search(
    default: _Knobs,
    others: Iterable[_Knobs],
    schedule_with: Callable[[_Knobs], Schedule],
    runner: Callable[[Schedule], Callable[[], None]],
    output: Callable[[Callable[[], None]], bytes],
    clock: Callable[[Callable[[], None]], float],
    level: str,
) -> Winner[_Knobs]:
    seen: set[Hashable] = set()
    expected = output(runner(schedule_with(default)))

    def prepare(options: _Knobs) -> Trial | None:
        schedule = schedule_with(options)
        essence = (
            schedule.key,
            schedule.max_threads,
            *schedule.arguments.items(),
            *map(hash, schedule.tables.values()),
        )
        if essence in seen:
            return None
        seen.add(essence)
        run = runner(schedule)
        return Trial(partial(clock, run), lambda: output(run) == expected)

    return search(default, others, prepare, EFFORTS[level])


def _room(placement: Placement, image: Image | None = None, misalignment: int = 0) -> tuple[int, int]:
    """The bytes that an array needs, and where its first element is among them."""
    if image:
        return image.spec.nbytes, misalignment
    span = placement.in_bytes.span
    start = misalignment - round_down(span.start, LINE_BYTES)
    return start + max(span.stop, 1), start


def _fingerprint(contents: Bytes) -> bytes:
    return hashlib.sha1(contents.data, usedforsecurity=False).digest()
