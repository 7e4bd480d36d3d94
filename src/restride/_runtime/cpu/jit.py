"""LLVM text to machine code in this process."""

from __future__ import annotations

import ctypes
import os
import platform
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, ClassVar, ParamSpec, TypeVar

from restride._base.errors import DeviceError
from restride._base.setting_up import imported, setting_up
from restride._runtime import disk

_OPTIMISATION = 2

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Processor:
    """What LLVM generates code for."""

    triple: str
    name: str
    features: str = ""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@dataclass(frozen=True)
class LoadedCode:
    """Once this object has gone, its code is unloaded by the next `load`, where it is safe to call LLVM."""

    addresses: dict[str, int]
    tracker: object
    unused: ClassVar[deque[object]] = deque()

    def __del__(self) -> None:
        self.unused.append(self.tracker)


@cache
def _llvm() -> Any:
    llvm = imported("llvmlite.binding")
    if tuple(map(int, imported("llvmlite").__version__.split(".")[:2])) < (0, 45):
        llvm.initialize()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def _calls_llvm(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """llvmlite takes and drops a lock in Python code, so Ctrl-C can leave it held. Other threads would then hang."""

    @wraps(function)
    def guarded(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        with setting_up:
            lock = imported("llvmlite.binding.ffi").lib._lock._lock
            try:
                return function(*arguments, **options)
            finally:
                while lock._is_owned():
                    lock.release()

    return guarded


@cache
@_calls_llvm
def host_processor() -> Processor:
    llvm = _llvm()
    triple = llvm.get_process_triple()
    if not triple.startswith(("x86_64", "aarch64-", "arm64")):
        raise DeviceError(f"restride compiles for x86-64 and 64-bit Arm, not for {triple}")
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return Processor(triple, llvm.get_host_cpu_name(), features)


@cache
def _target_machine(processor: Processor) -> Any:
    """Code and its constants may lie any distance apart on Windows, and only ELF objects link safely there."""
    triple, reloc, model = processor.triple, "pic", "small"
    if processor.is_windows:
        triple, reloc, model = f"{triple}-elf", "static", "large"
    return (
        _llvm()
        .Target.from_triple(triple)
        .create_target_machine(
            processor.name, processor.features, opt=_OPTIMISATION, reloc=reloc, codemodel=model
        )
    )


@cache
def _linker() -> Any:
    """JITLink keeps code and its constants together. llvmlite has it everywhere but on Windows."""
    return _llvm().create_lljit_compiler(use_jit_link=not host_processor().is_windows, suppress_errors=True)


@_calls_llvm
def to_object(source: str, processor: Processor) -> bytes:
    machine = _target_machine(processor)
    with _llvm().parse_assembly(source) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return bytes(machine.emit_object(module))


def cached_object(source: str, processor: Processor) -> bytes:
    llvm = imported("llvmlite.binding").llvm_version_info
    toolchain = f"llvmlite {imported('llvmlite').__version__}, LLVM {llvm}, O{_OPTIMISATION}, {processor}"
    return disk.compiled(source, toolchain, lambda: to_object(source, processor))


@_calls_llvm
def load(image: bytes, functions: Sequence[str]) -> LoadedCode:
    """Link an object file against no library, so that a call to one is an error here and not a crash later."""
    LoadedCode.unused.clear()
    builder = _llvm().JITLibraryBuilder().add_object_img(image)
    if host_processor().is_windows:
        # A function with more than a page of stack must have the system touch each page first.
        builder.import_symbol(
            "__chkstk", ctypes.cast(ctypes.CDLL("ntdll")["__chkstk"], ctypes.c_void_p).value
        )
    for function in functions:
        builder.export_symbol(function)
    try:
        tracker = builder.link(_linker(), f"restride_{os.urandom(8).hex()}")
    except RuntimeError as error:
        raise DeviceError(f"cannot load a kernel on this {platform.machine()} CPU: {error}") from None
    return LoadedCode({function: tracker[function] for function in functions}, tracker)
