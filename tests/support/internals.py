"""The few places where tests reach behind the public interface, to stand in for machines that are not here."""

import contextlib
import dataclasses
import functools
import platform
from unittest import mock

import pytest

from restride._codegen.lower import Surfaces, indexed, lower
from restride._codegen.lower.cpu import open_schedule
from restride._codegen.lower.gpu import schedule as gpu_schedule
from restride._codegen.render.c import render_c
from restride._codegen.render.dialects import CUDA
from restride._codegen.render.llvm import render_llvm
from restride._plan import cache, conversions, crossing, repeats
from restride._runtime import loading
from restride._runtime.cpu import device as cpu
from restride._runtime.cpu import jit
from restride._runtime.cuda import device as cuda
from restride._runtime.cuda.driver import compile_cubin
from restride._runtime.opencl.limits import CHANNEL_TYPES, Limits
from restride._runtime.opencl.queue import OpenClQueue
from tests.support.backends import OpenCl, queue_in_a_new_context

_X86_LEVELS = {"baseline": ("x86-64", []), "avx2": ("haswell", ["avx2", "f16c", "fma"])}


@contextlib.contextmanager
def older_x86(level):
    """Make new plans build their CPU kernels for an older processor than this one."""
    (name, features), host = _X86_LEVELS[level], jit.host_processor()
    if not host.is_x86 or not all(map(host.has, features)):
        pytest.skip(f"this {platform.machine()} CPU cannot run code for {name}")
    processor = jit.Processor(host.triple, name, ",".join(f"+{feature}" for feature in features))
    with no_programs(), mock.patch.object(jit, "host_processor", return_value=processor):
        yield


@contextlib.contextmanager
def no_programs():
    """Calls start with an empty cache of programs, and leave nothing in it."""
    with contextlib.ExitStack() as stack:
        for kept in (
            cache._exact,
            cache._bound,
            cache._kinds,
            conversions._shortcuts,
            conversions._seen,
            conversions._seen_shapes,
            repeats._repeats,
        ):
            stack.enter_context(mock.patch.dict(kept, clear=True))
        yield


@contextlib.contextmanager
def lowering_with(function):
    """The function is given the real lowering, and then its arguments."""
    with no_programs(), mock.patch.object(loading, "lower", functools.partial(function, loading.lower)):
        yield


def portable_casts():
    """Make new programs use the integer rules, even where the device has an instruction."""
    return lowering_with(
        lambda real, work, target, *rest: real(work, target._replace(native=frozenset()), *rest)
    )


@contextlib.contextmanager
def tiles_for_small_tensors():
    """Open extents get the schedules that are otherwise kept for large tensors."""
    with (
        mock.patch.object(open_schedule, "_SMALL_ELEMENTS", 0),
        mock.patch.object(gpu_schedule, "_GATHERED_BYTES", 0),
    ):
        yield


def tiles_for_small_slices():
    """Work with ids takes tiles wherever they are right, and not only where they are fastest."""
    return mock.patch.multiple(indexed, _LEAST_SLICE_BYTES={"cpu": 0, "gpu": 0}, _LONG_RUN_BYTES=1 << 62)


@contextlib.contextmanager
def lowerings():
    """A list that gains each schedule that is made."""
    made, real = [], loading.lower

    def counted(*arguments):
        made.append(real(*arguments))
        return made[-1]

    with mock.patch.object(loading, "lower", counted):
        yield made


@contextlib.contextmanager
def launches():
    """A list that gains the summary of each kernel's schedule as it is launched, on any device."""
    launched = []

    def counted(real):
        def launch(*arguments):
            launched.append(arguments[-3].loaded.schedule.summary)
            return real(*arguments)

        return launch

    with contextlib.ExitStack() as stack:
        for owner, name in ((cpu, "run"), (cuda.CudaFunction, "start"), (OpenClQueue, "launch")):
            stack.enter_context(mock.patch.object(owner, name, counted(getattr(owner, name))))
        yield launched


class _ScheduledError(Exception):
    pass


def work_of(make_plan):
    """The work that a function would plan on the CPU. Nothing is compiled."""

    def stop(real, work, *rest):
        raise _ScheduledError(work)

    with lowering_with(stop), pytest.raises(_ScheduledError) as stopped:
        make_plan()
    return stopped.value.args[0]


PLATFORMS = {
    "Linux on Arm": jit.Processor("aarch64-unknown-linux-gnu", "generic"),
    "Apple silicon": jit.Processor("arm64-apple-darwin23.0.0", "apple-m1"),
    "Windows": jit.Processor("x86_64-pc-windows-msvc", "haswell", "+avx2,+f16c,+fma"),
}


def object_for(processor, *kernels):
    return jit.to_object(render_llvm(kernels, x86=processor.is_x86), processor)


def objects_of(work):
    """Its machine code for each platform, from the schedule that is in force."""
    schedules = {
        name: loading.lower(work, cpu.target_of(each), Surfaces(), {}) for name, each in PLATFORMS.items()
    }
    return {name: object_for(PLATFORMS[name], each.key.build()) for name, each in schedules.items()}


def arm_assembly(work):
    processor = PLATFORMS["Linux on Arm"]
    source = render_llvm([lower(work, cpu.target_of(processor)).key.build()], x86=False)
    return jit._target_machine(processor).emit_assembly(jit._llvm().parse_assembly(source))


def cubin(work, capability):
    kernel = lower(work, cuda.target_for(capability)).key.build()
    return compile_cubin(render_c(kernel, CUDA), capability)


@contextlib.contextmanager
def narrowed(opencl, *, without_channels=(), **limits):
    """The OpenCL back end in a new context, where the device reports less than it can do."""

    reported = Limits.of

    def narrow(*arguments):
        real = reported(*arguments)
        channels = frozenset(each for each in real.channels if CHANNEL_TYPES[each] not in without_channels)
        return dataclasses.replace(real, channels=channels, **limits)

    with mock.patch.object(Limits, "of", narrow):
        yield OpenCl(opencl.name, queue_in_a_new_context(opencl.queue.device))


@contextlib.contextmanager
def across_a_bus(backend):
    """A GPU back end to which data must be copied, even if its device is really the host."""
    if backend.name == "cuda":
        yield backend
        return
    with narrowed(backend, shares_host_memory=False) as apart:
        yield apart


def small_chunks(nbytes):
    """Make new plans cross to a device in chunks so small that a small tensor goes round the ring."""
    return mock.patch.multiple(
        crossing, _SMALLEST_CHUNK_BYTES=nbytes, _FEWEST_CHUNKS=11, _REORDER_FROM_BYTES=4 * nbytes
    )


@contextlib.contextmanager
def staged_chunks():
    """A list that gains an entry for each chunk that goes through the ring of pinned buffers."""
    staged, free_slots = [], crossing._Trip._free_slots

    def counted(route):
        for slot in free_slots(route):
            staged.append(slot)
            yield slot

    with mock.patch.object(crossing._Trip, "_free_slots", counted):
        yield staged
