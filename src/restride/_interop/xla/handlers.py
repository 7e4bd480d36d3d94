"""Registering a handler for each platform, and its part in Python."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import traceback
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from restride._base.errors import ArgumentError, Error
from restride._base.setting_up import setting_up
from restride._describe.placement import ArraySpec
from restride._interop.xla import frames
from restride._interop.xla.calls import XlaCall
from restride._interop.xla.shortcuts import Handler
from restride._plan import prepare_vmapped, run
from restride._runtime.arrays.cuda_arrays import DeviceArray
from restride._runtime.cpu.float_mode import in_default_float_mode
from restride._runtime.cuda.device import Cuda, device_holding, stream_handle
from restride._runtime.host import array_at

_TARGET = "restride_convert"
_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
"""JAX's name for each when it lowers, and when it registers a handler."""

_calls: dict[int, XlaCall] = {}
"""By their numbers. XLA never says that a program is gone, so they stay."""


def custom_call(platform: str, context: Any, *arrays: Any, call: XlaCall) -> Any:
    """The rule that lowers a call for a platform."""
    with setting_up:
        _handler(platform)
    _calls.setdefault(call.number, call)
    return jax.ffi.ffi_lowering(_TARGET)(context, *arrays, call=np.int64(call.number))


@cache
def _handler(platform: str) -> Handler:
    handler = Handler(partial(_handle, platform), on_gpu=platform == "cuda")
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler.function), _PLATFORMS[platform])
    atexit.register(_wait_for_programs, platform, os.getpid())
    return handler


def _wait_for_programs(platform: str, process: int) -> None:
    """A program that asked for Python during its clean-up would hang the process.

    Each device runs its programs in turn, so it is enough to wait for one more.
    """
    with contextlib.suppress(RuntimeError):
        for device in jax.local_devices(backend=platform) if process == os.getpid() else ():
            jax.numpy.negative(jax.device_put(np.int8(0), device)).block_until_ready()


def _handle(platform: str, pointer: Any, number: int, stream: int) -> int | None:
    """ctypes would print an exception and go on, so each must become an error of XLA's."""
    frame = pointer.contents
    try:
        if not frames.answers_metadata(frame):
            _convert(platform, frame, number, stream)
    except Error as error:
        return frames.new_error(frame, f"restride: {error}", is_ours=False)
    except BaseException:
        return frames.new_error(
            frame, f"restride failed on {platform}: {traceback.format_exc()}", is_ours=True
        )
    return None


@in_default_float_mode
def _convert(platform: str, frame: Any, number: int, stream: int) -> None:
    if (call := _calls.get(number)) is None:
        raise ArgumentError("this program was traced in another process; trace it again in this one")
    if not call.result.nbytes:
        return
    (result,), arguments = frames.addresses(frame.results), frames.addresses(frame.arguments)
    gpu = device_holding(result) if platform == "cuda" else None
    handle = stream_handle(stream) if gpu else None
    out, x, *operands = (
        _array(spec, address, gpu, handle)
        for spec, address in zip((call.result, call.x, *call.holes), (result, *arguments), strict=True)
    )
    conversion, (src, dst, options) = call.conversion, call.filled(operands)
    options = options._replace(dtype=conversion.dst.element, sizes=conversion.sizes)
    prepared = prepare_vmapped(x, src, dst, options, call.depth, out=out, stream=handle, is_exact=True)
    if conversion.dst.has_gaps:
        _clear(result, call.result.nbytes, gpu, handle)
    run(*prepared)
    if not (operands or conversion.dst.has_gaps) and (launch := prepared.only_launch):
        _handler(platform).remember(number, stream, prepared, launch)


def _array(spec: ArraySpec, address: int, gpu: Cuda | None, stream: int | None) -> Any:
    if gpu:
        return DeviceArray(spec, address, gpu, stream, None)
    return array_at(address, spec.shape, spec.strides, f"|V{spec.dtype.size}").view(spec.dtype.to_numpy())


def _clear(address: int, nbytes: int, gpu: Cuda | None, stream: int | None) -> None:
    if gpu is None:
        ctypes.memset(address, 0, nbytes)
        return
    with gpu.queue(stream) as queue:
        queue.clear(address, nbytes)
