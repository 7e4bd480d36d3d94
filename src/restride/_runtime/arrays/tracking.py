"""Arrays whose library must be told of a conversion, since it records operations or runs them later.

torch.compile traces through these functions, so they use nothing that it cannot follow. A module that
another thread is still importing may lack its classes.
"""

from __future__ import annotations

import sys
from typing import Any


def is_tracked(x: Any) -> bool:
    """Whether x is a tensor that PyTorch is differentiating or tracing."""
    torch = sys.modules.get("torch")
    tensor_type: Any = getattr(torch, "Tensor", ())
    if torch is None or not isinstance(x, tensor_type):
        return False
    return bool(
        torch.compiler.is_dynamo_compiling()
        or (x.requires_grad and torch.is_grad_enabled())
        or torch.jit.is_tracing()
        or is_stand_in(x)
    )


def is_stand_in(tensor: Any) -> bool:
    """Whether it is one of the tensors without data that torch.export passes through a model."""
    return bool(type(tensor).__module__.startswith("torch._subclasses"))


def is_lazy(x: Any) -> bool:
    """Whether x is a Dask array."""
    return isinstance(x, getattr(sys.modules.get("dask.array"), "Array", ()))
