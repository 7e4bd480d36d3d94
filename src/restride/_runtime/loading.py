"""The third step: lowering a pass for a device, compiling its kernel there, and packing its arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from restride._codegen.lower import Schedule, Surfaces, lower
from restride._codegen.render.llvm import other_memories
from restride._describe.nest import DST, SRC
from restride._describe.scaling import ScalingWork
from restride._describe.work import ListWork, Work
from restride._runtime import tuned
from restride._runtime.cpu import device as cpu
from restride._runtime.gpu import Gpu, TooManyArgumentsError
from restride._runtime.launch import Binary, Launch, Loaded


def load(
    device: Gpu | None, work: Work, surfaces: Surfaces, knobs: Mapping[str, float] | None = None
) -> Loaded:
    """By default with the knobs of the nearest tuning result."""
    # Only plain conversions are tuned, so other work must not pick up a result whose key looks like its own.
    is_tunable = not (
        work.rule.loader or work.rule.drawing or work.indexes or isinstance(work, (ScalingWork, ListWork))
    )
    known = (
        None if knobs is not None or not is_tunable else tuned.nearest(*tuning_key(device, work, surfaces))
    )
    knobs = knobs or (known.options if known else {})
    if device:
        schedule, binary = _load_on_gpu(device, work, surfaces, knobs)
    else:
        schedule = lower(work, cpu.host_target(), surfaces, knobs)
        binary = cpu.compile_kernel(schedule.key)
    has_stored_tuning = (
        is_tunable and work.nest.is_open and tuned.has_any(*tuning_key(device, work, surfaces)[:2])
    )
    return Loaded(device, work, surfaces, schedule, binary, has_stored_tuning)


def tuning_key(device: Gpu | None, work: Work, surfaces: Surfaces) -> tuple[str, str, tuple[int, ...]]:
    return device.identity if device else cpu.identity(), *tuned.identity(work, surfaces[:2])


def pointer_names(loaded: Loaded) -> list[tuple[str, int]]:
    """The memory that each of a kernel's pointers is for, and its index if that is a list."""
    kernel = loaded.binary.kernel
    memories = kernel.parameters if loaded.device else other_memories(kernel)
    names = [(memory.name, index) for memory in memories for index in range(memory.count or 1)]
    return names if loaded.device else [(SRC, 0), (DST, 0), *names]


def launch_of(loaded: Loaded, memories: Sequence[tuple[str, int]], values: int = 0) -> Launch:
    schedule, binary = loaded.schedule, loaded.binary
    if loaded.device:
        width, block = schedule.units, binary.kernel.arguments.pack_wrapped(schedule.arguments)
    else:
        width, block = cpu.job_for(binary, schedule, loaded.work.effort)
    return Launch(loaded, width, block, tuple(memories), values)


def _load_on_gpu(
    device: Gpu, work: Work, surfaces: Surfaces, knobs: Mapping[str, float]
) -> tuple[Schedule, Binary]:
    """A kernel's own limit on its work-group, which may be below the device's, is known only once it is built."""
    device.check_can_run(work.rule)
    target = device.target
    while True:
        schedule = lower(work, target, surfaces, knobs)
        try:
            binary = device.compile(schedule.key)
        except TooManyArgumentsError:
            if not target.shared_bytes:
                raise
            # With no shared memory the schedule is a gather, which has far fewer.
            target = target._replace(shared_bytes=0)
            continue
        allowed = device.threads_allowed(binary)
        if binary.kernel.threads <= allowed:
            return schedule, binary
        target = target._replace(max_threads=allowed)
