"""Choosing the work-group of a caller's own OpenCL kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from restride._base.arguments import read_positive
from restride._base.arithmetic import round_up
from restride._base.errors import ArgumentError, ArgumentTypeError, DeviceError
from restride._runtime import disk, tuned
from restride._runtime.devices import device_of_queue
from restride._runtime.opencl.device import OpenCl
from restride._runtime.opencl.driver import as_our_errors
from restride._runtime.opencl.queue import OpenClQueue
from restride._runtime.tuned import read_level
from restride._runtime.tuning.search import EFFORTS, Effort, Trial, search

Size = tuple[int, ...]

_USUAL_THREADS = 128
_LARGEST_WASTE = 1.5
"""Of rounding the global size up."""


class WorkGroup(NamedTuple):
    local_size: Size | None
    """None for the driver's own choice."""
    seconds: float


def tune_work_group(
    queue: Any,
    kernel: Any,
    global_size: int | Sequence[int],
    *,
    level: str = "normal",
    candidates: Iterable[Sequence[int] | None] | None = None,
    key: str | None = None,
    guards_edges: bool = False,
) -> WorkGroup:
    """The fastest local size for a pyopencl kernel whose arguments are set, and its time.

    **The kernel runs many times**, so give it buffers that it may overwrite. The result is stored, and a later
    call, in any process, runs nothing.

    Args:
        queue: A pyopencl queue. Its earlier work is waited for.
        kernel: A `pyopencl.Kernel`.
        global_size: In one, two or three dimensions.
        level: How hard to search. With "none", a stored result is used, for this global size or a near one,
            or else the driver's choice is timed.
        candidates: The local sizes to try, all of them, in place of the level's; None is the driver's choice.
            Give one to time it. The first that runs wins, unless another is faster by more than the noise.
        key: Tells apart uses of one kernel that should have results of their own.
        guards_edges: The kernel ignores work items beyond the global size. Local sizes then need not divide it,
            and you must round it up to a multiple of the one that is returned.
    """
    device = device_of_queue(queue)
    if not isinstance(device, OpenCl) or not isinstance(kernel, device.cl.Kernel):
        raise ArgumentTypeError("tune_work_group needs a pyopencl CommandQueue and a Kernel")
    if kernel.context != queue.context:
        raise ArgumentError("the kernel is of another context than the queue")
    level, size = read_level("level", level), _read_size("global_size", global_size)
    given = None if candidates is None else _read_candidates(candidates, len(size))
    with as_our_errors():
        limits = _Limits.of(device, kernel, size, guards_edges=guards_edges)
        use = disk.digest(_code_of(device, kernel), repr((key, given, guards_edges)))
    name = f"kernel {kernel.function_name} {use}"
    known = tuned.nearest(device.identity, name, size)
    stored = _local_size(known) if known else None
    is_usable = known is not None and limits.allow(stored)
    if known and is_usable and known.sizes == size and known.is_as_thorough_as(level):
        return WorkGroup(stored, known.seconds)

    if given is not None:
        choices, effort, level = given, Effort(len(given), math.inf), "heavy"
    else:
        near = [stored] if is_usable and level == "none" else []
        choices, effort = [*near, *limits.candidates()], EFFORTS[level]
    winner = _fastest(device, queue, kernel, limits, choices, effort)
    options = dict(zip("xyz", winner.local_size or (), strict=False))
    tuned.keep(tuned.Result(device.identity, name, size, level, options, winner.seconds))
    return winner


def _fastest(
    device: OpenCl, queue: Any, kernel: Any, limits: _Limits, choices: Iterable[Size | None], effort: Effort
) -> WorkGroup:
    """The first choice that runs is the default."""
    size, allowed = limits.global_size, list(filter(limits.allow, dict.fromkeys(choices)))
    with as_our_errors():
        queue.finish()
    with device.timed_queue() as timed:
        assert isinstance(timed, OpenClQueue)

        def prepare(local: Size | None) -> Trial:
            return Trial(lambda: timed.seconds(lambda: timed.run(kernel, _rounded_up(size, local), local)))

        problem = f"none fits the global size {size} and the kernel's limit of {limits.threads} work items"
        for index, default in enumerate(allowed):
            try:
                winner = search(default, allowed[index + 1 :], prepare, effort)
                return WorkGroup(winner.choice, winner.seconds)
            except DeviceError as error:
                problem = str(error)
    raise DeviceError(f"no local size can run {kernel.function_name}: {problem}")


def _local_size(result: tuned.Result) -> Size | None:
    return tuple(int(result.options[axis]) for axis in "xyz" if axis in result.options) or None


class _Limits(NamedTuple):
    global_size: Size
    guards_edges: bool
    threads: int
    sides: Size
    multiple: int
    required: Size | None

    @classmethod
    def of(cls, device: OpenCl, kernel: Any, size: Size, *, guards_edges: bool) -> _Limits:
        threads, multiple, required = (
            kernel.get_work_group_info(getattr(device.cl.kernel_work_group_info, name), device.device)
            for name in ("WORK_GROUP_SIZE", "PREFERRED_WORK_GROUP_SIZE_MULTIPLE", "COMPILE_WORK_GROUP_SIZE")
        )
        threads, sides = min(threads, device.limits.max_threads), tuple(device.device.max_work_item_sizes)
        return cls(
            size,
            guards_edges,
            threads,
            sides,
            multiple or 1,
            tuple(required[: len(size)]) if any(required) else None,
        )

    def allow(self, local: Size | None) -> bool:
        if local is None or self.required not in (None, local):
            return self.required is None
        return (
            len(local) == len(self.global_size)
            and all(0 < side <= most for side, most in zip(local, self.sides, strict=False))
            and math.prod(local) <= self.threads
            and (self.guards_edges or _rounded_up(self.global_size, local) == self.global_size)
        )

    def candidates(self) -> list[Size | None]:
        """The driver's choice, and then the others from the likeliest on."""
        if self.required:
            return [self.required]
        sides = [
            [
                side
                for side in range(1, self.threads + 1)
                if whole % side == 0 or (self.guards_edges and side.bit_count() == 1)
            ]
            for whole in self.global_size
        ]
        most = _LARGEST_WASTE * math.prod(self.global_size)
        fitting = (
            local
            for local in itertools.product(*sides)
            if math.prod(local) <= self.threads and math.prod(_rounded_up(self.global_size, local)) <= most
        )
        return [None, *sorted(fitting, key=self._oddness)]

    def _oddness(self, local: Size) -> float:
        threads = math.prod(local)
        idle = -threads % self.multiple / threads
        # Neighbours in the first dimension are usually neighbours in memory.
        narrow = max(math.log2(min(self.multiple, self.global_size[0]) / local[0]), 0)
        return abs(math.log2(threads / _USUAL_THREADS)) + 4 * idle + narrow / 2


def _rounded_up(size: Size, local: Size | None) -> Size:
    return tuple(round_up(whole, side) for whole, side in zip(size, local, strict=True)) if local else size


def _read_candidates(given: Any, rank: int) -> list[Size | None]:
    if not isinstance(given, Iterable):
        raise ArgumentTypeError(f"candidates must be a list of local sizes, not {given!r}")
    sizes = [None if each is None else _read_size("a candidate", each, rank) for each in given]
    if not sizes:
        raise ArgumentError("candidates is empty; leave it out to search by level")
    return sizes


def _read_size(name: str, given: Any, rank: int = 0) -> Size:
    size = tuple(read_positive(name, side) for side in (given if isinstance(given, Iterable) else [given]))
    if len(size) not in ([rank] if rank else [1, 2, 3]):
        raise ArgumentError(f"{name} is {given}, but must have {rank or 'one to three'} dimensions")
    return size


def _code_of(device: OpenCl, kernel: Any) -> str:
    """A program that was made from a binary has no source."""
    cl, program = device.cl, kernel.program
    source = program.get_info(cl.program_info.SOURCE) or "".join(
        each.hex() for each in program.get_info(cl.program_info.BINARIES)
    )
    return f"{source}\n{program.get_build_info(device.device, cl.program_build_info.OPTIONS)}"
