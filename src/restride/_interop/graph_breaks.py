"""Calls that are no operators. torch.compile must run them as they are, and not follow them into the engine."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from restride._base.modules import loaded
from restride._runtime.arrays.tracking import is_compiling

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def outside_graph(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    from restride._interop import pytorch

    return pytorch.call_outside_graph(function, *arguments, **named)


def ends_graph(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    untraced: Any = None

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        nonlocal untraced
        if hasattr(loaded, "torch") and is_compiling():
            return outside_graph(function, *arguments, **named)
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **named)
        # Even where torch.compile has given up on this wrapper, it would try the functions below.
        untraced = untraced or loaded.torch.compiler.disable(function)
        return untraced(*arguments, **named)

    return call
