"""The operators `restride::convert` and `restride::permute`, as PyTorch and its saved programs know them.

This is imported along with PyTorch, so it leaves `pytorch_ops` and the engine until an operator is used.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from restride._base.errors import ArgumentTypeError

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 8):
    raise ArgumentTypeError(
        f"gradients and tracing through restride need PyTorch 2.8 or later, but this is {torch.__version__}; "
        'install "torch>=2.8", or pass x.detach() outside any tracer'
    )


@cache
def implementations() -> Any:
    return importlib.import_module("restride._interop.pytorch_ops").IMPLEMENTATIONS


def _declare(name: str, schema: str) -> Any:
    def part(role: str) -> Callable[..., Any]:
        return lambda *arguments, **named: getattr(implementations()[name], role)(*arguments, **named)

    operator = torch.library.custom_op(f"restride::{name}", part("run"), mutates_args=(), schema=schema)
    operator.register_fake(part("shape"))
    operator.register_autograd(part("gradient"), setup_context=part("note"))
    operator.register_vmap(part("vmapped"))
    return operator


convert = _declare(
    "convert",
    "(Tensor x, str src, str dst, str? dtype, str axes, SymInt[] extents, str? device, Tensor? mean, "
    "float[]? mean_values, Tensor? std, float[]? std_values, str rounding, bool saturate, str tune, "
    "int depth=0) -> Tensor",
)
permute = _declare("permute", "(Tensor x, int[] axes, str? device, str? dtype=None) -> Tensor")
