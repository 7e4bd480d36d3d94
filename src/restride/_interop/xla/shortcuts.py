"""The compiled part of a handler, and the launches that it can repeat without Python.

    def handle(frame):
        for shortcut in buckets[number % len(buckets)]:
            if shortcut.key == (number, stream, the alignment of x and of the result) and shortcut.launch(x, result):
                return no error
        return python(frame, number, stream)

XLA never says that a program is gone, so shortcuts stay. That also spares the handler a lock.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from restride._codegen.ir import (
    BOOL,
    I32,
    I64,
    Builder,
    Expr,
    Kernel,
    Memory,
    Op,
    all_of,
    const,
    intrinsic,
    parameter,
)
from restride._codegen.lower import WORD_BYTES
from restride._codegen.render.llvm import render_entry, render_llvm
from restride._describe.nest import DST, SRC
from restride._interop.xla.frames import Api, Attributes, Buffer, Buffers, Frame, Scalar, StreamRequest
from restride._plan import Prepared, host_bytes
from restride._runtime.cpu import jit
from restride._runtime.cpu.device import whole_job
from restride._runtime.cpu.threads import new_scratch, shared_pool
from restride._runtime.host import LINE_BYTES, address_of_bytes, address_of_function
from restride._runtime.launch import Launch

_BUCKETS, _FIELD_BYTES, _STACK_FIELDS = 1024, 8, 64
_SRC_BITS, _DST_BITS = WORD_BYTES - 1, 2 * LINE_BYTES - 1
"""Of the two addresses, those that a program may depend on."""

Python = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(Frame), ctypes.c_int64, ctypes.c_size_t)
"""Takes the frame, the call's number and the stream. It returns an error, or None."""


class _Shortcut(NamedTuple):
    """In memory, a 64-bit integer for each field."""

    following: Any
    number: Any
    stream: Any
    src_bits: Any
    dst_bits: Any
    launcher: Any
    """The pool's `run`, or the driver's `cuLaunchKernel`."""
    kernel: Any
    """The pool's job, or the driver's function."""
    width: Any
    """The helping threads, or the work-groups."""
    pool: Any = 0
    threads: Any = 0
    parameters: Any = 0
    """Pointers to the GPU kernel's parameters after src and dst, and then a null pointer."""


class Handler:
    def __init__(self, python: Callable[[Any, int, int], int | None], *, on_gpu: bool) -> None:
        self._python, self._on_gpu = Python(python), on_gpu
        self._buckets = _fields(*[0] * _BUCKETS)
        self._last_links = [ctypes.addressof(self._buckets) + _FIELD_BYTES * at for at in range(_BUCKETS)]
        self._known: dict[tuple[int, ...], list[object]] = {}
        """With all that each points at."""
        self._lock = threading.Lock()
        # Only the part of a scratch that is used gets real memory. One that is taken has 0 in its place.
        self._scratches = [] if on_gpu else [new_scratch() for _ in range(2 * (os.cpu_count() or 1))]
        self._free = _fields(*(each.value or 0 for each in self._scratches))

        processor = jit.host_processor()
        source = render_llvm([dispatch := self._dispatch()], x86=processor.is_x86)
        source += render_entry("handle", dispatch, 1, _STACK_FIELDS)
        self._code = jit.load(jit.to_object(source, processor), ["handle"])
        self.function = ctypes.c_void_p(self._code.addresses["handle"])
        # XLA may call it until the process is gone, so it must outlive the interpreter's clean-up.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def remember(self, number: int, stream: int, prepared: Prepared, launch: Launch) -> None:
        """For a call that is this one launch, and whose operands are all on the host."""
        src, dst = (prepared.views[name].address for name in (SRC, DST))
        key = number, stream, src & _SRC_BITS, dst & _DST_BITS
        if key in self._known or any(offset for _, offset in launch.memories[:2]):
            return
        kept: list[object] = [launch]
        rest = (_cuda_launch if self._on_gpu else _cpu_launch)(prepared, launch, kept)
        shortcut = _fields(*_Shortcut(0, *key, **rest))
        with self._lock:
            if key not in self._known:
                self._known[key], bucket = [shortcut, *kept], number % _BUCKETS
                ctypes.c_size_t.from_address(self._last_links[bucket]).value = ctypes.addressof(shortcut)
                self._last_links[bucket] = ctypes.addressof(shortcut)

    def _dispatch(self) -> Kernel:
        code, frame, stack = Builder(), parameter("arguments"), parameter("scratch")
        number, stream, error = (code.variable(const(0, I64)) for _ in range(3))
        needs_python = code.variable(const(1, BOOL))
        # The frame that asks for our version has no attributes.
        with code.when(_at(frame, Frame.attributes.offset + Attributes.size.offset) > 0):
            attribute = _at(_at(frame, Frame.attributes.offset + Attributes.items.offset))
            code.set(number, _at(_at(attribute, Scalar.value.offset)))
            if self._on_gpu:
                code.set(error, _ask_for_stream(code, frame, stack))
                code.set(stream, _at(stack, StreamRequest.stream.offset))
            with code.when(code.get(error).equals(0)):
                code.set(
                    needs_python, ~self._take_shortcut(code, frame, stack, code.get(number), code.get(stream))
                )
            with code.otherwise():
                code.set(needs_python, const(0, BOOL))
        with code.when(code.get(needs_python)):
            python = const(address_of_function(self._python), I64)
            code.set(error, intrinsic(Op.CALL, I64, python, frame, code.get(number), code.get(stream)))
        code.store(Memory.at(stack), 0, code.get(error))
        return code.finish("dispatch")

    def _take_shortcut(self, code: Builder, frame: Expr, stack: Expr, number: Expr, stream: Expr) -> Expr:
        """Whether there was one, and it launched the kernel."""
        src, dst = (
            code.let(_at(_at(frame, buffers.offset + Buffers.items.offset)) + Buffer.data.offset)
            for buffers in (Frame.arguments, Frame.results)
        )
        key = number, stream, _at(src) & _SRC_BITS, _at(dst) & _DST_BITS
        link = code.variable((number & _BUCKETS - 1) * _FIELD_BYTES + ctypes.addressof(self._buckets))
        has_launched = code.variable(const(0, BOOL))
        with code.repeat_while(goes_on := code.variable(const(1, BOOL))):
            address = code.let(intrinsic(Op.ATOMIC_LOAD, I64, code.get(link)))
            code.set(link, address)
            code.set(goes_on, ~address.equals(0))
            with code.when(code.get(goes_on)):
                shortcut = _Shortcut(
                    *(_at(address, _FIELD_BYTES * at) for at in range(len(_Shortcut._fields)))
                )
                with code.when(
                    all_of(mine.equals(theirs) for mine, theirs in zip(key, shortcut[1:5], strict=True))
                ):
                    if self._on_gpu:
                        code.set(has_launched, _launch_on_cuda(code, shortcut, src, dst, stack))
                    else:
                        code.set(has_launched, self._run_on_cpu(code, shortcut, _at(src), _at(dst)))
                    code.set(goes_on, const(0, BOOL))
        return code.get(has_launched)

    def _run_on_cpu(self, code: Builder, shortcut: _Shortcut, src: Expr, dst: Expr) -> Expr:
        """XLA's threads may run several calls at once, so each takes a scratch that is free."""
        first, has_run = const(ctypes.addressof(self._free), I64), code.variable(const(0, BOOL))
        with (
            code.loop(first, first + ctypes.sizeof(self._free), _FIELD_BYTES) as place,
            code.when(~code.get(has_run)),
        ):
            scratch = code.let(intrinsic(Op.ATOMIC_EXCHANGE, I64, place, const(0, I64)))
            with code.when(~scratch.equals(0)):
                code.effect(
                    Op.CALL,
                    shortcut.launcher,
                    shortcut.kernel,
                    src,
                    dst,
                    scratch,
                    shortcut.pool,
                    shortcut.width,
                )
                code.let(intrinsic(Op.ATOMIC_EXCHANGE, I64, place, scratch))
                code.set(has_run, const(1, BOOL))
        return code.get(has_run)


def _ask_for_stream(code: Builder, frame: Expr, request: Expr) -> Expr:
    """Returns any error."""
    fields = (
        const(ctypes.sizeof(StreamRequest), I64),
        const(0, I64),
        _at(frame, Frame.context.offset),
        const(0, I64),
    )
    for at, value in enumerate(fields):
        code.store(Memory.at(request), _FIELD_BYTES * at, value)
    return code.let(
        intrinsic(Op.CALL, I64, _at(_at(frame, Frame.api.offset), Api.get_stream.offset), request)
    )


def _launch_on_cuda(code: Builder, shortcut: _Shortcut, src: Expr, dst: Expr, parameters: Expr) -> Expr:
    """The driver takes a pointer to each parameter, so `src` and `dst` point at the addresses in XLA's buffers."""
    code.store(Memory.at(parameters), 0, src)
    code.store(Memory.at(parameters), _FIELD_BYTES, dst)
    offset = code.variable(const(0, I64))
    with code.repeat_while(goes_on := code.variable(const(1, BOOL))):
        pointer = code.let(_at(shortcut.parameters, at := code.get(offset)))
        code.store(Memory.at(parameters), at + 2 * _FIELD_BYTES, pointer)
        code.set(offset, at + _FIELD_BYTES)
        code.set(goes_on, ~pointer.equals(0))
    one, no_shared_bytes, no_extras = const(1, I32), const(0, I32), const(0, I64)
    grid, group = (shortcut.width.to(I32), one, one), (shortcut.threads.to(I32), one, one)
    rest = no_shared_bytes, shortcut.stream, parameters, no_extras
    return code.let(intrinsic(Op.CALL, I32, shortcut.launcher, shortcut.kernel, *grid, *group, *rest)).equals(
        0
    )


def _cpu_launch(prepared: Prepared, launch: Launch, kept: list[object]) -> dict[str, int]:
    job = whole_job(launch, prepared.views, prepared.values[0])
    kept += job, prepared.views
    launcher, pool, helpers = shared_pool().for_compiled_callers(launch.width)
    return {"launcher": launcher, "kernel": address_of_bytes(job), "width": helpers, "pool": pool}


def _cuda_launch(prepared: Prepared, launch: Launch, kept: list[object]) -> dict[str, int]:
    gpu, (kernel, _, function) = prepared.program.setting.gpu, launch.loaded.binary
    assert gpu
    stored = {name: gpu.store(host_bytes(prepared.views[name])) for name, _ in launch.memories[2:]}
    addresses = [bytes(_fields(stored[name].address + offset)) for name, offset in launch.memories[2:]]
    others = [each for each in (*addresses, launch.block, kernel.values.pack(prepared.values[0])) if each]
    pointers = _fields(*map(address_of_bytes, others), 0)
    kept += stored, others, pointers
    return {
        "launcher": address_of_function(ctypes.CDLL("libcuda.so.1").cuLaunchKernel),
        "kernel": function.handle,
        "width": launch.width,
        "threads": kernel.threads,
        "parameters": ctypes.addressof(pointers),
    }


def _at(address: Expr, offset: Expr | int = 0) -> Expr:
    return Memory.at(address).load(offset, I64)


def _fields(*values: int) -> Any:
    return (ctypes.c_int64 * len(values))(*values)
