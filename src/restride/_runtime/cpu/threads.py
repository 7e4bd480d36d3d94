"""Worker threads and their scratch memory. `lower.cpu.pool` has the code that they run."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from restride._base.errors import ArgumentError
from restride._codegen.lower.cpu import pool
from restride._codegen.lower.cpu.array_calls import ArrayChecks, build_run_on_arrays
from restride._codegen.lower.cpu.scratch import SCRATCH_BYTES
from restride._codegen.render.llvm import PARAMETERS, render_entry, render_llvm
from restride._runtime.cpu import jit
from restride._runtime.host import DATA_FIELD, LINE_BYTES, address_of, address_of_function, aligned_bytes

MAX_THREADS = 256
_ALL_CORES = set(range(getattr(os, "process_cpu_count", os.cpu_count)() or 1))

_affinity: Callable[[], set[int]] = (
    partial(os.sched_getaffinity, 0) if hasattr(os, "sched_getaffinity") else lambda: _ALL_CORES
)

_Function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(PARAMETERS))
"""ctypes releases the GIL around such a call."""
_METH_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    """Python's own, which is part of its stable ABI."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_getenv = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(
    ("getenv", ctypes.CDLL("ucrtbase" if os.name == "nt" else None))
)
"""Every call asks, and `os.environ` takes microseconds to find that a name is missing."""


def allowed_threads(affinity: set[int] | None = None) -> int:
    """The cores that this thread may run on, or as many as the environment asks for."""
    cores = len(affinity or _affinity())
    return _threads_for(cores, _getenv(b"RESTRIDE_NUM_THREADS"), _getenv(b"OMP_NUM_THREADS"))


@lru_cache(maxsize=16)
def _threads_for(cores: int, ours: bytes | None, openmps: bytes | None) -> int:
    if asked := os.fsdecode(ours or b"").strip():
        if not asked.isdecimal() or int(asked) < 1:
            raise ArgumentError(f"RESTRIDE_NUM_THREADS is {asked!r}, but must be a whole number from 1 up")
        return min(int(asked), MAX_THREADS)
    cores = min(cores, MAX_THREADS)
    # OpenMP takes a list, with a number for each level of nesting.
    asked = os.fsdecode(openmps or b"").partition(",")[0].strip()
    return min(int(asked) or cores, cores) if asked.isdecimal() else cores


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_new_builtin = _python_api(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


def new_scratch() -> ctypes.c_void_p:
    """The pointer owns the memory. So a call in progress keeps it, even once Python has cleared its thread away."""
    memory = aligned_bytes(pool.SCRATCH_HEADER_BYTES + SCRATCH_BYTES)
    pointer = ctypes.c_void_p(address_of(memory) + pool.SCRATCH_HEADER_BYTES)
    pointer.__dict__["memory"] = memory[pool.SCRATCH_HEADER_BYTES :]
    return pointer


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.address = new_scratch()
        self.memory = self.address.__dict__["memory"]


class Pool:
    def __init__(self) -> None:
        processor = jit.host_processor()
        on_arrays = build_run_on_arrays(DATA_FIELD)
        source = render_llvm([pool.build_run(), on_arrays, pool.build_work()], x86=processor.is_x86)
        source += render_entry("builtin", on_arrays, 3, 1)
        self._library = jit.load(jit.cached_object(source, processor), ["run", "builtin", "work"])
        self._run = _Function(self._library.addresses["run"])
        self._method = _MethodDef(b"run", self._library.addresses["builtin"], _METH_FASTCALL)
        self._words = aligned_bytes(pool.WORKERS + MAX_THREADS * pool.WORKER_BYTES).view("uint64")
        self._address = address_of(self._words)
        self._scratch = _Scratch()
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)
        # Workers run this code until the process is gone, so it must outlive the interpreter's clean-up.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def run(self, job: bytes, src: int, dst: int, useful_threads: int) -> None:
        helpers = self._ready_workers(useful_threads) if useful_threads > 1 else 0
        self._run(job, src, dst, self._scratch.address, self._address, helpers)

    def on_arrays(
        self,
        job: bytes,
        useful_threads: int,
        layouts: Sequence[tuple[Sequence[int], Sequence[int]]],
        overlapping: range,
        into_line: int | None,
    ) -> Callable[[Any, Any], bool]:
        """A job as a function of two NumPy arrays. It says whether they had these shapes and strides, and so it ran."""
        guard = ArrayChecks(
            src_rank=len(layouts[0][0]),
            dst_rank=len(layouts[1][0]),
            overlaps_from=overlapping.start,
            overlaps_before=overlapping.stop,
            line_mask=0 if into_line is None else 2 * LINE_BYTES - 1,
            line_offset=into_line or 0,
            pool=self._address,
            run=self._library.addresses["run"],
            release_gil=address_of_function(ctypes.pythonapi.PyEval_SaveThread),
            take_gil=address_of_function(ctypes.pythonapi.PyEval_RestoreThread),
            read_integer=address_of_function(ctypes.pythonapi.PyLong_AsLongLong),
            make_bool=address_of_function(ctypes.pythonapi.PyBool_FromLong),
        )
        numbers = [*guard, *(number for shape, strides in layouts for number in (*shape, *strides))]
        block = np.frombuffer(struct.pack(f"{len(numbers)}q", *numbers) + job, np.uint8)
        run, scratch = _new_builtin(ctypes.addressof(self._method), block, None), self._scratch
        if useful_threads > 1:
            return lambda x, out: run(x, out, scratch.memory, self._ready_workers(useful_threads))
        return lambda x, out: run(x, out, scratch.memory, 0)

    def for_compiled_callers(self, useful_threads: int) -> tuple[int, int, int]:
        """The address of the compiled `run`, and its last two arguments."""
        return self._library.addresses["run"], self._address, self._ready_workers(max(useful_threads, 1))

    def _reset(self) -> None:
        """A forked child has none of its parent's threads."""
        self._workers, self._starting, self._cores = 0, threading.Lock(), _affinity()
        self._scratches: list[ctypes.c_void_p] = []
        self._words[:] = 0
        for offset, name in (
            (pool.ACQUIRE_LOCK, "PyThread_acquire_lock"),
            (pool.RELEASE_LOCK, "PyThread_release_lock"),
            (pool.GET_THREAD_ID, "PyThread_get_thread_native_id"),
        ):
            self._words[offset // 8] = address_of_function(ctypes.pythonapi[name])

    def _ready_workers(self, useful_threads: int) -> int:
        """Have workers ready for a job, and say how many it may use."""
        cores = _affinity()
        wanted = min(useful_threads, allowed_threads(cores)) - 1
        if self._workers >= wanted and self._cores == cores:
            return wanted
        with self._starting, contextlib.suppress(OSError):
            if self._cores != cores and all(ids := self.thread_ids()):
                self._cores = cores
                for thread in ids:
                    os.sched_setaffinity(thread, cores)
            # If the system gives no more threads, those that there are do the work.
            while self._workers < wanted and self._start_worker():
                self._workers += 1
        return min(wanted, self._workers)

    def thread_ids(self) -> list[int]:
        """The system's, and 0 for a worker that has yet to run."""
        return [int(self._slot(index)[pool.THREAD_ID // 8]) for index in range(self._workers)]

    def _slot(self, index: int) -> Any:
        return self._words[(pool.WORKERS + index * pool.WORKER_BYTES) // 8 :]

    def _start_worker(self) -> bool:
        """Ctrl-C may come between any two steps, so it does no harm to take them again."""
        slot = self._slot(self._workers)
        if not slot[pool.LOCK // 8]:
            lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)()
            _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 0)
            self._scratches.append(new_scratch())
            slot[pool.POOL // 8], slot[pool.SCRATCH // 8] = self._address, self._scratches[-1].value
            slot[pool.LOCK // 8] = lock
        start = _python_api("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
        return bool(start(self._library.addresses["work"], address_of(slot)) != -1)


@cache
def shared_pool() -> Pool:
    return Pool()
