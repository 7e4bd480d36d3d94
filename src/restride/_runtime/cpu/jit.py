"""LLVM text to machine code in this process."""

from __future__ import annotations

import os
import platform
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from restride._base.errors import DeviceError
from restride._runtime import disk

_OPTIMISATION = 2

# LLVM's context is shared, and a fork in mid-compile would leave the child a held lock.
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling._at_fork_reinit,  # type: ignore[attr-defined]
    )


@dataclass(frozen=True)
class Processor:
    """What LLVM generates code for."""

    triple: str
    name: str
    features: str = ""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@dataclass(frozen=True)
class LoadedCode:
    """Loaded code. It is unloaded when this object goes."""

    addresses: dict[str, int]
    tracker: object


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    if _llvmlite_version() < (0, 45):
        llvm.initialize()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def _llvmlite_version() -> tuple[int, ...]:
    import llvmlite

    return tuple(int(part) for part in llvmlite.__version__.split(".")[:2])


@cache
def host_processor() -> Processor:
    llvm = _llvm()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@cache
def _target_machine(processor: Processor) -> Any:
    target = _llvm().Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name, processor.features, opt=_OPTIMISATION, reloc="pic", codemodel="small"
    )


@cache
def _linker() -> Any:
    """JITLink keeps code and its constants together. The older linker maps them apart, and aborts beyond 2 GiB."""
    return _llvm().create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def _parse(source: str, processor: Processor) -> Any:
    module = _llvm().parse_assembly(source)
    module.triple, module.data_layout = processor.triple, str(_target_machine(processor).target_data)
    module.verify()
    return module


def to_object(source: str, processor: Processor) -> bytes:
    with _compiling:
        return bytes(_target_machine(processor).emit_object(_parse(source, processor)))


def cached_object(source: str, processor: Processor) -> bytes:
    import llvmlite

    toolchain = (
        f"llvmlite {llvmlite.__version__}, LLVM {_llvm().llvm_version_info}, O{_OPTIMISATION}, {processor}"
    )
    return disk.compiled(source, toolchain, lambda: to_object(source, processor))


def load(image: bytes, functions: Sequence[str]) -> LoadedCode:
    """Link an object file against nothing, so that a call to a library is an error here and not a crash later."""
    with _compiling:
        builder = _llvm().JITLibraryBuilder().add_object_img(image)
        for function in functions:
            builder.export_symbol(function)
        try:
            tracker = builder.link(_linker(), f"restride_{os.urandom(8).hex()}")
        except RuntimeError as error:
            raise DeviceError(f"cannot load a kernel on this {platform.machine()} CPU: {error}") from None
    return LoadedCode({function: tracker[function] for function in functions}, tracker)
