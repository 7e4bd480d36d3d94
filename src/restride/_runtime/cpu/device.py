"""The CPU as a device."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from restride._base.lazy import lazy
from restride._codegen.ir import Kernel, LateValues, Op
from restride._codegen.lower.cpu.schedule import CpuKnobs, cpu_schedule
from restride._codegen.lower.schedule import KernelKey, Schedule
from restride._codegen.render.llvm import render_llvm, with_addresses
from restride._codegen.target import CpuTarget
from restride._describe.work import Work
from restride._runtime import tuned
from restride._runtime.cpu import jit
from restride._runtime.cpu.threads import allowed_threads, shared_pool
from restride._runtime.host import address_of

_BYTES_PER_THREAD = 192 << 10
"""Below this share of bytes read and written, waking another thread costs more than it saves."""
_LONG_CHUNK_BYTES = 2 << 20
"""Within a chunk, tiles prefetch for one another and hand on the lines that they share."""
_SLOW_AT_STREAMING = ("skylake-avx512", "cascadelake", "cooperlake")
"""On these Xeons a core's streaming stores reach little more than half the speed of its loads."""


class Compiled(NamedTuple):
    kernel: Kernel
    source: str
    library: jit.LoadedCode


def target_of(processor: jit.Processor) -> CpuTarget:
    is_arm64 = processor.triple.startswith(("aarch64", "arm64"))
    extensions = {Op.HALF_TO_FLOAT: "f16c", Op.FLOAT_TO_HALF: "f16c", Op.MULTIPLY_ADD: "fma"}
    native = frozenset(
        [Op.DIVIDE, *(name for name in extensions if is_arm64 or processor.has(extensions[name]))]
    )
    vector_bytes = 64 if processor.has("avx512bw") else 32 if processor.has("avx2") else 16
    return CpuTarget(vector_bytes, native, streams_quickly=processor.name not in _SLOW_AT_STREAMING)


@lru_cache(maxsize=512)
def compile_kernel(key: KernelKey, processor: jit.Processor) -> Compiled:
    kernel = key.build()
    source = render_llvm([kernel], x86=processor.is_x86)
    return Compiled(
        with_addresses(kernel), source, jit.load(jit.cached_object(source, processor), [kernel.name])
    )


@lru_cache(maxsize=128)
def default_schedule(work: Work, target: CpuTarget) -> Schedule:
    return cpu_schedule(work, target)


@lru_cache(maxsize=32)
def _tuned_schedule(work: Work, target: CpuTarget, options: CpuKnobs) -> Schedule:
    schedule = cpu_schedule(work, target, options)
    return replace(schedule, summary=f"{schedule.summary}; tuned")


def identity() -> str:
    """What tuning results are kept under."""
    return f"cpu: {jit.host_processor().name}, {allowed_threads()} threads"


def prepare(work: Work, operands: Mapping[str, bytes], *, dst_is_aligned: bool = False) -> CpuLaunch:
    """The launch takes any destination, but is built for one that starts on a line, or for one that may not."""
    target = target_of(jit.host_processor())._replace(dst_is_aligned=dst_is_aligned)
    known = tuned.nearest(identity(), *tuned.identity(work))
    if known and known.options:
        schedule = _tuned_schedule(work, target, CpuKnobs.from_changes(known.options))
    else:
        schedule = default_schedule(work, target)
    launch = CpuLaunch(schedule, work.traffic, operands)
    launch.work, launch.target = work, target
    return launch


class CpuLaunch:
    """A kernel with all its arguments but the source and the destination."""

    work: Work | None = None
    """If it is a conversion, which can be tuned."""
    target: CpuTarget

    def __init__(
        self, schedule: Schedule, traffic: int, operands: Mapping[str, bytes], offsets: Mapping[str, int] = {}
    ) -> None:
        """`traffic` is about how many bytes it reads and writes."""
        compiled = compile_kernel(schedule.key, jit.host_processor())
        self.schedule, self.source, self._traffic, self.operands = (
            schedule,
            compiled.source,
            traffic,
            operands,
        )
        self._run = shared_pool().run
        # The job holds bare addresses of the code, the tables and the operands.
        self._compiled = compiled

        addresses = {
            f"{name}_address": address_of(np.frombuffer(data, np.uint8)) + offsets.get(name, 0)
            for name, data in {**schedule.tables, **operands}.items()
        }
        self.useful_threads = max(
            1, min(schedule.max_threads or schedule.units, schedule.units, traffic // _BYTES_PER_THREAD)
        )
        long_chunk = max(1, schedule.units * _LONG_CHUNK_BYTES // traffic)
        self._header = struct.pack(
            "3q", compiled.library.addresses[compiled.kernel.name], schedule.units, long_chunk
        )
        self._block = compiled.kernel.pack({**schedule.arguments, **operands, **addresses})
        self._job = self._header + self._block

    def shifted(self, offsets: Mapping[str, int]) -> CpuLaunch:
        """The same, reading its operands from further on."""
        return CpuLaunch(self.schedule, self._traffic, self.operands, offsets)

    def __call__(self, src: int, dst: int) -> None:
        launch = self._for_any_dst if dst % self.schedule.dst_alignment else self
        self._run(launch._job, src, dst, launch.useful_threads)

    @lazy
    def _for_any_dst(self) -> CpuLaunch:
        assert self.work
        return prepare(self.work, self.operands)

    def on_arrays(self) -> Callable[[Any, Any], None]:
        """The launch as a function of two NumPy arrays."""
        if self.useful_threads == self.schedule.dst_alignment == 1:
            return shared_pool().on_arrays(self._job, self)
        return lambda source, target: self(address_of(source), address_of(target))

    def call_with(self, src: int, dst: int, numbers: LateValues, late: Mapping[str, float | bytes]) -> None:
        self._run(
            self._header + numbers.complete(self._compiled.kernel, self._block, late),
            src,
            dst,
            self.useful_threads,
        )
