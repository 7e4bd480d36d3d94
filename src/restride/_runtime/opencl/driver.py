"""pyopencl, with its errors as ours."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from restride._base.errors import DeviceError, OutOfMemoryError
from restride._base.setting_up import imported
from restride._codegen.lower.surfaces import WORD_BYTES
from restride._runtime.gpu import forked_error
from restride._runtime.host import address_of

_OUT_OF_MEMORY = (-4, -5, -6)


@cache
def _imported() -> tuple[Any, int]:
    try:
        return imported("pyopencl"), os.getpid()
    except ImportError:
        raise DeviceError("OpenCL needs pyopencl; install restride's opencl extra") from None


def pyopencl() -> Any:
    module, process = _imported()
    if process != os.getpid():
        raise forked_error("opencl")
    return module


@contextlib.contextmanager
def as_our_errors() -> Iterator[None]:
    try:
        yield
    except pyopencl().Error as error:
        raise translated(error) from error


def translated(error: Any) -> DeviceError:
    if getattr(error.args[0], "code", lambda: 0)() in _OUT_OF_MEMORY:
        return OutOfMemoryError(f"the OpenCL device ran out of memory or resources: {error}")
    return DeviceError(f"OpenCL failed: {error}")


def is_svm(memory: Any) -> bool:
    """A pyopencl that was built for OpenCL 1.2 has no shared virtual memory."""
    return isinstance(memory, getattr(_imported()[0], "SVMPointer", ()))


def misalignment(memory: Any, offset: int) -> int | None:
    """How far an offset lies into a word, or None if that cannot be known."""
    cl = pyopencl()
    if is_svm(memory):
        return int(memory.svm_ptr + offset) % WORD_BYTES
    # A driver may use the caller's pointer as it is, or an aligned copy.
    is_buffer = memory is not None and not isinstance(memory, cl.Image)
    is_callers = is_buffer and memory.flags & cl.mem_flags.USE_HOST_PTR
    return None if is_callers and host_address(memory) % WORD_BYTES else offset % WORD_BYTES


def host_address(buffer: Any) -> int:
    return address_of(buffer.get_host_array((buffer.size,), np.uint8))
