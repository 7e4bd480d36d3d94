"""Calls that are no operators. torch.compile must run them as they are, and not follow them into the engine."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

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
        # Even where torch.compile has given up on this wrapper, it would try the functions below.
        if untraced is None and "torch._dynamo" in sys.modules:
            untraced = sys.modules["torch"].compiler.disable(function)
        return (function if untraced is None else untraced)(*arguments, **named)

    return call
