"""Keeps torch.compile out of the functions for frames, whose arrays it cannot follow."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def outside_graphs(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """torch.compile ends its graph at the call, runs the function as it is, and starts another graph."""
    untraced: Callable[_Arguments, _Result] | None = None

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        nonlocal untraced
        # Asking whether it is compiling would not do: where it gives up on this function, it tries those below.
        if untraced is None and "torch._dynamo" in sys.modules:
            untraced = sys.modules["torch"].compiler.disable(function)
        return (function if untraced is None else untraced)(*arguments, **options)

    return call
