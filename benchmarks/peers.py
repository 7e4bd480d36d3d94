"""The same conversions as their users would write them in other libraries.

Each peer takes a case, a source and an output of its own library, and returns the call to be timed.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.cases import numpy_dtype, pieces


class Operations(NamedTuple):
    transpose: Callable
    pad: Callable
    cast: Callable
    constant: Callable


def _by_axis(layout, axes):
    """The pieces' positions, sorted by axis and then slowest first."""
    return sorted(range(len(pieces(layout))), key=lambda position: axes.index(pieces(layout)[position][0]))


def _padded(layout, shape, axes):
    return [
        math.prod(extent for (own, _), extent in zip(pieces(layout), shape, strict=True) if own == axis)
        for axis in axes
    ]


def expression(case, operations):
    """The conversion but for its last cast, as lazy as the library allows."""
    axes = [axis for axis, size in pieces(case.src) if size is None]
    extents = [case.sizes[axis] for axis in axes]
    src_order, src_padded = _by_axis(case.src, axes), _padded(case.src, case.src_shape, axes)
    dst_order = _by_axis(case.dst, axes)
    missing = [
        padded - extent
        for padded, extent in zip(_padded(case.dst, case.dst_shape, axes), extents, strict=True)
    ]
    split, back = [case.dst_shape[position] for position in dst_order], np.argsort(dst_order).tolist()
    rounds = "int" in case.dst_dtype and "float" in case.src_dtype
    if case.mean:
        shape = [-1 if axis == "C" else 1 for axis in axes]
        mean, inverse = (
            operations.constant(values.reshape(shape))
            for values in (np.float32(case.mean), 1 / np.float32(case.std))
        )

    def apply(x):
        x = operations.transpose(x, src_order).reshape(src_padded)[tuple(slice(extent) for extent in extents)]
        if case.mean:
            x = (operations.cast(x, "float32") - mean) * inverse
        if rounds:
            x = x.round().clip(np.iinfo(case.dst_dtype).min, np.iinfo(case.dst_dtype).max)
        if any(missing):
            x = operations.pad(x, missing)
        return operations.transpose(x.reshape(split), back)

    return apply


def _like_numpy(module):
    return Operations(
        module.transpose,
        lambda x, missing: module.pad(x, [(0, count) for count in missing]),
        lambda x, name: x.astype(numpy_dtype(name)),
        module.asarray,
    )


def numpy_peer(case, x, out):
    apply = expression(case, _like_numpy(np))
    return lambda: np.copyto(out, apply(x), casting="unsafe")


def _torch_expression(case, device):
    import torch

    operations = Operations(
        torch.permute,
        lambda x, missing: torch.nn.functional.pad(
            x, [side for count in reversed(missing) for side in (0, count)]
        ),
        lambda x, name: x.to(getattr(torch, name)),
        lambda values: torch.from_numpy(values).to(device),
    )
    return expression(case, operations)


def torch_peer(case, x, out):
    apply = _torch_expression(case, x.device)
    return lambda: out.copy_(apply(x))


def torch_compile_peer(case, x, out):
    import torch

    torch.compiler.reset()
    apply = _torch_expression(case, x.device)
    compiled = torch.compile(lambda x, out: out.copy_(apply(x)), dynamic=False, fullgraph=True)
    return lambda: compiled(x, out)


def jax_peer(case, sources):
    """JAX has no `out`, and its overhead for a call can exceed its kernel: one call converts several sources."""
    import jax

    operations = _like_numpy(jax.numpy)
    apply = expression(case, operations)
    compiled = jax.jit(
        lambda arrays: [operations.cast(apply(case.sliced(x)), case.dst_dtype) for x in arrays]
    )
    return lambda: compiled(sources)


def as_tensor(array):
    import torch

    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
