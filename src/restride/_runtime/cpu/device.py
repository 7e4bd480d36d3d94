"""The CPU as a device."""

from __future__ import annotations

import ctypes
import operator
import struct
from functools import cache, lru_cache

from restride._base.replay import defer
from restride._base.symbols import larger, smaller
from restride._codegen.ir import Op
from restride._codegen.lower import MEMMOVE, TABLES
from restride._codegen.lower.schedule import KernelKey, Schedule
from restride._codegen.render.llvm import render_llvm
from restride._codegen.target import CORTEX, EMERALD_RAPIDS, ICE_LAKE, ZEN, CpuTarget
from restride._runtime.cpu import jit
from restride._runtime.cpu.threads import MAX_THREADS, allowed_threads, shared_pool
from restride._runtime.host import address_of_bytes, address_of_function
from restride._runtime.launch import Binary, Launch, Memories, Values

_BYTES_PER_THREAD = 192 << 10
"""Below this share of bytes read and written, waking another thread costs more than it saves."""
_LONG_CHUNK_BYTES = 2 << 20
"""Within a chunk, tiles prefetch for one another and hand on the lines that they share."""
_MEMMOVE = address_of_function(ctypes.memmove)
_HEADER = struct.Struct("3q")
_SLOW_AT_STREAMING = ("skylake-avx512", "cascadelake", "cooperlake")
"""On these Xeons a core's streaming stores reach little more than half the speed of its loads."""
_FAMILIES = {"znver": ZEN, "icelake": ICE_LAKE}
_NEON = frozenset([Op.DIVIDE, Op.MULTIPLY_ADD, Op.HALF_TO_FLOAT, Op.FLOAT_TO_HALF, Op.ROUND_TO_SHORT])


@cache
def target_of(processor: jit.Processor) -> CpuTarget:
    if not processor.is_x86:
        # These cores notice a stream of stores by themselves.
        line_bytes = 128 if "apple" in processor.triple + processor.name else 64
        return CpuTarget(16, _NEON, False, line_bytes, CORTEX, structures=(2, 3, 4))
    extensions = {
        Op.HALF_TO_FLOAT: "f16c",
        Op.FLOAT_TO_HALF: "f16c",
        Op.MULTIPLY_ADD: "fma",
        Op.PICK_BYTES: "avx512vbmi",
    }
    native = frozenset(
        [Op.DIVIDE, Op.MULTIPLY_PAIRS, *(op for op, name in extensions.items() if processor.has(name))]
    )
    vector_bytes = 64 if processor.has("avx512bw") else 32 if processor.has("avx2") else 16
    if processor.name in _SLOW_AT_STREAMING:
        return CpuTarget(vector_bytes, native, streams_quickly=False)
    fitted = (costs for family, costs in _FAMILIES.items() if processor.name.startswith(family))
    return CpuTarget(vector_bytes, native, costs=next(fitted, EMERALD_RAPIDS))


def host_target() -> CpuTarget:
    return target_of(jit.host_processor())


def identity() -> str:
    """What tuning results are kept under."""
    return f"cpu: {jit.host_processor().name}, {allowed_threads()} threads"


def compile_kernel(key: KernelKey) -> Binary:
    return _compiled(key, jit.host_processor())


@lru_cache(maxsize=512)
def _compiled(key: KernelKey, processor: jit.Processor) -> Binary:
    kernel = key.build()
    source = render_llvm([kernel], x86=processor.is_x86)
    return Binary(kernel, source, jit.load(jit.cached_object(source, processor), [kernel.name]))


def job_for(binary: Binary, schedule: Schedule, traffic: int) -> tuple[int, bytes]:
    """The threads that are of use, and the start of the pool's job. That holds bare addresses of code and tables."""
    units = schedule.units
    threads = smaller(smaller(schedule.max_threads or MAX_THREADS, units), traffic // _BYTES_PER_THREAD)
    long_chunk = larger(1, units * _LONG_CHUNK_BYTES // larger(traffic, 1))
    header = defer(_HEADER.pack, binary.function.addresses[binary.kernel.name], units, long_chunk)
    arguments = {**schedule.arguments, TABLES: address_of_bytes(schedule.tables), MEMMOVE: _MEMMOVE}
    return threads, defer(operator.add, header, binary.kernel.arguments.pack_wrapped(arguments))


def whole_job(launch: Launch, memories: Memories, values: Values) -> bytes:
    job = launch.block + launch.loaded.binary.kernel.values.pack(values)
    if others := launch.memories[2:]:
        job += struct.pack(f"{len(others)}Q", *[memories[name].address + offset for name, offset in others])
    return job


def run_units(key: KernelKey, units: int, src: int, dst: int, traffic: int) -> None:
    """A kernel that belongs to no program, as it has nothing but two addresses to be told."""
    binary = compile_kernel(key)
    threads, job = job_for(binary, Schedule(key, {}, units, ""), traffic)
    shared_pool().run(job, src, dst, threads)


def run(launch: Launch, memories: Memories, values: Values) -> None:
    (src, src_offset), (dst, dst_offset) = launch.memories[:2]
    job = whole_job(launch, memories, values)
    shared_pool().run(
        job, memories[src].address + src_offset, memories[dst].address + dst_offset, launch.width
    )
