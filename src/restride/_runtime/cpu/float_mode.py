"""Python and NumPy prepare a kernel's numbers, and obey a thread that was told to round otherwise or to flush."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from restride._codegen.ir import Builder, Op, parameter
from restride._codegen.render.llvm import render_llvm
from restride._runtime.cpu import jit

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_TINY = sys.float_info.min


def in_default_float_mode(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    @wraps(function)
    def wrapped(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        if 1.0 - _TINY == 1.0 + _TINY and _TINY / 2 > 0.0:
            return function(*arguments, **options)
        _, reset, restore = _switches()
        reset(saved := ctypes.create_string_buffer(8))
        try:
            return function(*arguments, **options)
        finally:
            restore(saved)

    return wrapped


@cache
def _switches() -> tuple[Any, ...]:
    kernels, processor = [], jit.host_processor()
    for op in (Op.RESET_FLOAT_MODE, Op.RESTORE_FLOAT_MODE):
        code = Builder()
        code.effect(op, parameter("arguments"))
        kernels.append(code.finish(op))
    source = render_llvm(kernels, x86=processor.is_x86)
    loaded = jit.load(jit.cached_object(source, processor), [kernel.name for kernel in kernels])
    return loaded, *map(ctypes.CFUNCTYPE(None, ctypes.c_char_p), loaded.addresses.values())
