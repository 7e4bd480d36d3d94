"""`quantize`, `dequantize` and `repack`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from restride._api import convert
from restride._base.arguments import read_integer
from restride._base.dtypes import as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._format.formats import Format
from restride.weights._finding import find_scales
from restride.weights._layer import Layer
from restride.weights._reading import read_layer
from restride.weights._schemes import Scheme, find_scheme
from restride.weights._tensor import Tensor
from restride.weights._writing import check_holds, check_sizes, check_zero_points, write_layer

WHOLE_ROW = -1
"""The group size with which checkpoints ask for one scale for each output."""


def quantize(w: Any, scheme: str, *, group: int | None = None, symmetric: bool = True) -> dict[str, Any]:
    """Find a weight's scales, round it to the nearest codes, and pack it.

    Args:
        w: A float array of [N outputs, K inputs], with any strides, on the host or on a device.
        scheme: "gptq", "gptq_v2", "awq", "matmulnbits", "q4_0" or "q8_0".
        group: How many inputs share a scale, or -1 for a whole row. By default 128 for gptq and awq, else 32.
        symmetric: Whether the zero point is the middle code, or each group has its own.

    Returns:
        The tensors, under the names and with the shapes that the scheme's loaders expect.
    """
    target, weight = find_scheme(scheme), Tensor.named("w", w)
    if weight.dtype.kind != "float":
        raise ArgumentTypeError(f"w has dtype {weight.dtype}, but must hold floats")
    if len(weight.shape) != 2 or 0 in weight.shape:
        raise ArgumentError(
            f"w has shape {weight.shape}, but must be [N outputs, K inputs], neither of them 0"
        )
    n, k = weight.shape
    group = target.group if group is None else read_integer("group", group)
    if group < 1 and group != WHOLE_ROW:
        raise ArgumentError(f"group is {group}, but must be at least 1, or {WHOLE_ROW} for a whole row")
    group = k if group == WHOLE_ROW else group
    check_sizes("w", n, k, group, target, may_be_ragged=False)
    if target.records and not symmetric:
        raise ArgumentError(
            f"{target.name} has no zero points, so it is always symmetric; leave out symmetric"
        )

    layer, quant = find_scales(weight, target, group, symmetric=symmetric)
    if target.zero_offset:
        check_zero_points("w", layer, target)
    return write_layer(layer, target, quant)


def dequantize(
    tensors: Mapping[str, Any],
    scheme: str,
    *,
    dtype: Any = "float32",
    k: int | None = None,
    stored_15: Literal[0, 16] | None = None,
) -> Any:
    """The [N, K] weight that a scheme's tensors stand for.

    Args:
        tensors: One layer's tensors, by the names that `quantize` gives them. Other keys are ignored.
        scheme: The scheme that they are in.
        dtype: The result's float type. Values are computed in float32.
        k: The number of inputs. matmulnbits needs it, as it pads them.
        stored_15: The zero point that a stored 15 stands for in gptq. Loaders disagree, so it is refused unless
            this says 0 or 16.
    """
    wanted = as_dtype(dtype)
    if wanted.kind != "float":
        raise ArgumentTypeError(f"dtype is {wanted}, but must be a float type")
    layer = _read(tensors, find_scheme(scheme), k, stored_15)
    src = Format(layer.format, quant=layer.quant())
    return convert(layer.values.array, src, "NK", dtype=wanted, sizes=layer.sizes)


def repack(
    tensors: Mapping[str, Any],
    src: str,
    dst: str,
    *,
    k: int | None = None,
    stored_15: Literal[0, 16] | None = None,
) -> dict[str, Any]:
    """The same codes, scales and zero points in another scheme, or an error that says what it cannot hold.

    The scales keep their dtype, and keys that are not the scheme's pass through. Nothing is requantised.
    `tensors`, `k` and `stored_15` are as for `dequantize`.
    """
    source, target = find_scheme(src), find_scheme(dst)
    layer = _read(tensors, source, k, stored_15)
    check_holds(layer, source, target)
    others = {key: value for key, value in tensors.items() if key not in source.keys}
    if taken := next((key for key in others if key in target.keys), None):
        raise ArgumentError(
            f"{taken} is no tensor of {source.name}, but would become one of {target.name}; rename it"
        )
    return write_layer(layer, target) | others


def _read(tensors: object, scheme: Scheme, k: object, stored_15: int | None) -> Layer:
    if not isinstance(tensors, Mapping):
        raise ArgumentTypeError(
            f"tensors must map names such as {scheme.keys[0]!r} to arrays, not be a {type(tensors).__name__}"
        )
    if stored_15 not in (None, 0, 16):
        raise ArgumentError(f"stored_15 is {stored_15!r}, but a stored 15 is read as 0 or as 16")
    return read_layer(tensors, scheme, None if k is None else read_integer("k", k), stored_15)
