"""Conversions as part of another library's graph. Each module is imported once that library's array is seen."""

import sys
from typing import Any

from restride._base.errors import ArgumentTypeError
from restride._base.setting_up import imported

_OLDEST_JAX = (0, 8)


def jax_integration() -> Any:
    version = sys.modules["jax"].__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_JAX:
        raise ArgumentTypeError(
            f"JAX's transformations through restride need JAX 0.8 or later, but this is {version}; "
            'install "jax>=0.8", or convert outside jit'
        )
    return imported("restride._interop.jax_primitive")
