"""NVIDIA's driver and compiler, through cuda-bindings, with their error codes as exceptions."""

from __future__ import annotations

import os
from functools import cache
from typing import Any

from restride._base.errors import DeviceError, OutOfMemoryError
from restride._base.setting_up import imported
from restride._runtime import disk
from restride._runtime.gpu import forked_error

_INSTALL = "install restride's cuda13 extra, or cuda12 for drivers before 580"
_OPTIONS = ("--fmad=false", "--prec-div=true", "--ftz=false")
_OUT_OF_MEMORY, _NOT_INITIALIZED, _CAPTURE_IMPLICIT = 2, 3, 906


@cache
def _started_driver() -> tuple[Any, int]:
    try:
        driver = imported("cuda.bindings.driver")
    except ImportError:
        raise DeviceError(f"CUDA needs NVIDIA's Python bindings; {_INSTALL}") from None
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise DeviceError(
            "CUDA needs an NVIDIA GPU and its driver, and the driver was not found; install it"
        ) from None
    if status == _NOT_INITIALIZED:
        raise forked_error("cuda")
    if status:
        raise DeviceError(f"NVIDIA's driver found no GPU that it can use ({status.name}); check nvidia-smi")
    return driver, os.getpid()


def driver() -> Any:
    module, process = _started_driver()
    if process != os.getpid():
        raise forked_error("cuda")
    return module


def checked(outcome: tuple[Any, ...]) -> Any:
    """The result of a call to the driver."""
    status = outcome[0]
    if status == _CAPTURE_IMPLICIT:
        raise DeviceError("another stream is capturing a CUDA graph; pass that one as stream")
    if status:
        raise (OutOfMemoryError if status == _OUT_OF_MEMORY else DeviceError)(
            f"CUDA failed with {status.name}"
        )
    return outcome[-1]


@cache
def _nvrtc() -> tuple[Any, str]:
    try:
        nvrtc = imported("cuda.bindings.nvrtc")
        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError):
        raise DeviceError(f"CUDA needs NVIDIA's compiler NVRTC; {_INSTALL}") from None
    return nvrtc, f"NVRTC {major}.{minor}"


def check_versions(capability: int) -> None:
    """Raise if NVRTC cannot make code that the driver will load onto such a GPU."""
    nvrtc, name = _nvrtc()
    major, drivers_major = nvrtc.nvrtcVersion()[1], checked(driver().cuDriverGetVersion()) // 1000
    if major > drivers_major:
        raise DeviceError(
            f"{name} is newer than NVIDIA's driver, which runs CUDA {drivers_major}; update the driver, "
            "or install restride's cuda12 extra in place of cuda13"
        )
    known = nvrtc.nvrtcGetSupportedArchs()[1]
    if capability < min(known):
        raise DeviceError(
            f"{name} has dropped sm_{capability}; install restride's cuda12 extra in place of cuda13"
        )
    if capability not in known:
        raise DeviceError(
            f"{name} is older than this sm_{capability} GPU; install the latest NVRTC of CUDA {drivers_major}, "
            "as restride's cuda13 extra does for 13"
        )


def cached_cubin(source: str, capability: int, device: str) -> bytes:
    toolchain = f"{_nvrtc()[1]}, {_OPTIONS}, sm_{capability}, {device}"
    return disk.compiled(source, toolchain, lambda: compile_cubin(source, capability))


def compile_cubin(source: str, capability: int) -> bytes:
    """Machine code, not PTX: a driver refuses PTX from a compiler newer than itself."""
    nvrtc, _ = _nvrtc()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"restride.cu", 0, [], [])
    try:
        options = [option.encode() for option in (f"--gpu-architecture=sm_{capability}", *_OPTIONS)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            problem = log.rstrip(b"\0").decode(errors="replace").strip()
            raise DeviceError(f"NVRTC cannot compile for sm_{capability}: {problem}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
