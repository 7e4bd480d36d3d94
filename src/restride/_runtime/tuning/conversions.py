"""Tuning the kernel of one pass."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

from restride._base.arithmetic import round_down
from restride._codegen.lower import CpuKnobs, Image
from restride._codegen.lower.gpu.schedule import GpuKnobs
from restride._codegen.lower.knobs import Knobs
from restride._describe.nest import DST, SRC
from restride._describe.placement import Placement
from restride._runtime import tuned
from restride._runtime.cpu import device as cpu
from restride._runtime.gpu import Queue
from restride._runtime.host import LINE_BYTES
from restride._runtime.launch import Loaded, Location
from restride._runtime.loading import launch_of, load, pointer_names, tuning_key
from restride._runtime.tuning.benches import Bytes, DeviceMemory, HostMemory, host_seconds, random_bytes
from restride._runtime.tuning.search import EFFORTS, Trial, Winner, search


def tune(loaded: Loaded, level: str) -> bool:
    """Search, unless that has been done as thoroughly. Says whether there is a new result for loading to use."""
    known = stored_result(loaded)
    if known and known.is_as_thorough_as(level):
        return False
    device, work, surfaces = loaded.device, loaded.work, loaded.surfaces
    if device:
        # The tuner's own memory is aligned.
        loaded = replace(loaded, surfaces=surfaces._replace(misalignments=surfaces.misalignments or (0, 0)))
        with device.timed_queue() as queue:
            winner = _search(loaded, queue, level)
    else:
        winner = _search(loaded, None, level)
    knobs = winner.choice
    if isinstance(knobs, GpuKnobs) and knobs.choice:
        # Which tile ranks where changes with the sizes, but the lengths of its runs carry over.
        src_run, dst_run = load(device, work, loaded.surfaces, knobs.changes).schedule.runs
        knobs = replace(knobs, choice=0, src_run=src_run, dst_run=dst_run)
    tuned.keep(tuned.Result(*tuning_key(device, work, surfaces), level, knobs.changes, winner.seconds))
    return True


def stored_result(loaded: Loaded) -> tuned.Result | None:
    """For exactly these sizes."""
    key = tuning_key(loaded.device, loaded.work, loaded.surfaces)
    known = tuned.nearest(*key)
    return known if known and known.key == key else None


def _search(loaded: Loaded, queue: Queue | None, level: str) -> Winner[Knobs]:
    device, work, surfaces = loaded.device, loaded.work, loaded.surfaces
    images = {SRC: surfaces.src_image, DST: surfaces.dst_image}
    memories: dict[str, DeviceMemory | HostMemory] = {}
    starts = {}
    for name, placement in {**work.inputs, DST: work.target}.items():
        nbytes, start = _bytes_and_start(placement, images.get(name))
        contents = random_bytes(nbytes) if name in images else _ordinary(nbytes)
        memories[name] = DeviceMemory(queue, contents, images.get(name)) if queue else HostMemory(contents)
        start += surfaces.dst_offset if name == DST else 0
        starts[name] = Location(memories[name].start.address + start, memories[name].start.memory)
    values = {operand.name: _ordinary(32).tobytes() for operand in work.rule.operands}

    def runner(candidate: Loaded) -> Callable[[], None]:
        launch = launch_of(candidate, [(name, 0) for name, _ in pointer_names(candidate)])
        return partial(queue.launch if queue else cpu.run, launch, starts, values)

    def output(run: Callable[[], None]) -> bytes:
        memories[DST].reset()
        run()
        return hashlib.sha1(memories[DST].read().data, usedforsecurity=False).digest()

    seen: set[Hashable] = set()
    expected = output(runner(load(device, work, surfaces, {})))

    def prepare(knobs: Knobs) -> Trial | None:
        candidate = load(device, work, surfaces, knobs.changes)
        schedule = candidate.schedule
        essence = (schedule.key, schedule.max_threads, *schedule.arguments.items(), hash(schedule.tables))
        if essence in seen:
            return None
        seen.add(essence)
        run = runner(candidate)
        return Trial(partial(queue.seconds if queue else host_seconds, run), lambda: output(run) == expected)

    every = GpuKnobs.all() if device else CpuKnobs.all()
    usable = (
        each for each in every if not (device and device.kind == "cuda" and "driver_chooses" in each.changes)
    )
    return search(next(usable), usable, prepare, EFFORTS[level])


def _ordinary(count: int) -> Bytes:
    """Operands that differ, and that are neither huge nor tiny as any float."""
    return (random_bytes(count) & 3 | 0x3C).astype("uint8")


def _bytes_and_start(placement: Placement, image: Image | None) -> tuple[int, int]:
    """What an array needs at any misalignment, and where the line of its first element is among that."""
    if image:
        return image.spec.nbytes, 0
    span = placement.in_bytes.span
    start = -round_down(span.start, LINE_BYTES)
    return start + span.stop + LINE_BYTES, start
