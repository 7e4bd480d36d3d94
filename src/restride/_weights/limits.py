"""What each scheme can hold. A message starts with a tensor's name."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._base.arithmetic import ceil_div, power_of_two_from
from restride._base.dtypes import FLOAT32, DType
from restride._base.errors import ArgumentError
from restride._weights.layer import check_extents, first_place
from restride._weights.schemes.declaration import WHOLE, ZERO, Layer, Scheme
from restride._weights.schemes.integers import G_IDX

_CODES_PER_INT32 = 8
_SMALLEST_PADDED_GROUP = 16
_REQUANTISE = "to requantise, dequantize and then quantize"


def check_sizes(name: str, layer: Layer, scheme: Scheme, *, is_repacked: bool = False) -> None:
    n, k, group = layer.n, layer.k, layer.group
    check_extents(name, layer)
    if not scheme.any_group and group not in scheme.groups and (group, WHOLE) != (k, scheme.groups[0]):
        sizes = " or ".join("a whole row" if each == WHOLE else str(each) for each in sorted(scheme.groups))
        raise ArgumentError(
            f"{name} cannot have groups of {group} in {scheme.name}, whose group size is {sizes}"
        )
    if scheme.pads_k and (group < _SMALLEST_PADDED_GROUP or group.bit_count() > 1):
        raise ArgumentError(
            f"{name} cannot have groups of {group} in {scheme.name}, "
            f"whose group size is a power of two from {_SMALLEST_PADDED_GROUP} up"
        )
    codes = scheme.codes
    multiples = {
        "N": 1 if codes.lies_in_rows else _CODES_PER_INT32,
        "K": codes.field.record[0] or (_CODES_PER_INT32 if "8k" in codes.layout else 1),
    }
    for axis, extent in (("N", n), ("K", k)):
        if extent % multiples[axis]:
            raise ArgumentError(
                f"{name} has {axis} = {extent}, but {scheme.name} needs a multiple of {multiples[axis]}"
            )
    has_short_ends = (
        scheme.pads_k
        or scheme.block_rows != 1
        or (is_repacked and G_IDX not in layer.absent and G_IDX in scheme.keys)
    )
    if k % group and not has_short_ends:
        fitting = _group_that_fits(k, group, scheme)
        advice = f"give group={fitting}, or " * bool(fitting and not is_repacked)
        raise ArgumentError(
            f"{name} has K = {k}, which {scheme.name} cannot divide into groups of {group}; "
            f"{advice}use matmulnbits, which pads K"
        )


def _group_that_fits(k: int, wanted: int, scheme: Scheme) -> int | None:
    """Engines' kernels take powers of two, or else -1 for a whole row."""
    group = math.gcd(k, power_of_two_from(wanted))
    if scheme.any_group:
        return group if group >= _SMALLEST_PADDED_GROUP else WHOLE
    return group if group in scheme.groups else None


def absent_when_written(scheme: Scheme, *, has_zero_points: bool) -> frozenset[str]:
    """ONNX Runtime needs no g_idx, and compressed-tensors wants zero points only if they differ."""
    if scheme.pads_k:
        return frozenset([G_IDX])
    zeros = scheme.holders.get(ZERO)
    return frozenset([zeros.key] if zeros and zeros.default and not has_zero_points else [])


def repacked(
    layer: Layer, src: Scheme, dst: Scheme, *, has_zero_points: bool, has_order: bool = False
) -> Layer:
    """The layer as `dst` would hold it. Raises unless that can hold one of this shape."""
    name = src.keys[0]
    if src.name == dst.name and not dst.hold:
        return layer
    if not dst.hold:
        raise ArgumentError(f"{name} cannot be repacked to {dst.name}, which holds no other scheme's values")
    _check_codes(name, src, dst)
    if "bias" in src.holders and "bias" not in dst.holders:
        raise ArgumentError(
            f"{src.holders['bias'].key} would be lost in {dst.name}, as biases need not be whole "
            f"multiples of the scales; {_REQUANTISE}"
        )
    if has_order and dst.method != "gptq":
        raise ArgumentError(
            f"g_idx has an activation order, which {dst.name} cannot hold; gptq and gptq_v2 can"
        )
    group = _regrouped(layer, src, dst)
    # A zero point times a scale has more bits than the scale.
    scale_dtype = FLOAT32 if has_zero_points and "bias" in dst.holders else layer.scale_dtype
    result = layer._replace(
        group=group,
        groups=layer.groups if group == layer.group else ceil_div(layer.k, group),
        scale_dtype=scale_dtype if scale_dtype.bits >= 16 else FLOAT32,
        absent=absent_when_written(dst, has_zero_points=has_zero_points),
    )
    check_sizes(name, result, dst, is_repacked=True)
    return result


def _check_codes(name: str, src: Scheme, dst: Scheme) -> None:
    if src.levels == dst.levels:
        return
    if src.table and isinstance(dst.levels, DType) and dst.code_bits == 8:
        values = np.array(src.table)
        if (values.astype(dst.levels.to_numpy()).astype(float) == values).all() and dst.levels.kind != "uint":
            return
    if src.code_bits != dst.code_bits:
        lost = f"{src.code_bits}-bit codes, but the bit width of {dst.name} is {dst.code_bits}"
    else:
        lost = f"codes that stand for other values than those of {dst.name}, so they would be rounded"
    raise ArgumentError(f"{name} has {lost}; {_REQUANTISE}")


def _regrouped(layer: Layer, src: Scheme, dst: Scheme) -> int:
    """A scale may be repeated for smaller blocks, but no two can be merged."""
    src_rows, dst_rows = src.rows_of_block(layer), dst.rows_of_block(layer)
    sizes = [layer.group] if dst.any_group else [layer.k if each == WHOLE else each for each in dst.groups]
    if dst.pads_k and layer.group.bit_count() > 1:
        sizes = [_SMALLEST_PADDED_GROUP << doublings for doublings in range(5)]
    fitting = [size for size in sizes if layer.groups == 1 or layer.group % size == 0]
    if fitting and (src_rows >= layer.n or src_rows % dst_rows == 0):
        return max(fitting, key=lambda size: (layer.k % size == 0, size))
    raise ArgumentError(
        f"{src.scales.key} has a scale for each {src_rows} x {layer.group} weights, but {dst.name} has one for each "
        f"{dst_rows} x {min(sizes)}, so some would be lost; {_REQUANTISE}"
    )


def check_zero_points(name: str, values: NDArray[Any], layer: Layer, dst: Scheme) -> None:
    lowest, highest = dst.zero_point_range
    if "bias" not in dst.holders and (is_outside := (values < lowest) | (values > highest)).any():
        reason = "it stores each less 1; use gptq_v2" if dst.zero_offset else f"its largest is {highest}"
        raise ArgumentError(
            f"{name} has a zero point of {values[is_outside][0]} for {first_place(is_outside, layer)}, "
            f"which {dst.name} cannot hold: {f'its zero point is always {lowest}' if lowest == highest else reason}"
        )
