"""What each scheme can hold. A message starts with a tensor's name."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._base.arithmetic import power_of_two_from
from restride._base.dtypes import UINT8
from restride._base.errors import ArgumentError
from restride._weights.layer import Layer, first_place
from restride._weights.schemes import Scheme

_CODES_PER_INT32 = 8
_SMALLEST_PADDED_GROUP = 16


def check_sizes(
    name: str, n: int, k: int, group: int, scheme: Scheme, *, may_be_ragged: bool, may_regroup: bool = True
) -> None:
    if scheme.records and group != scheme.group:
        raise ArgumentError(
            f"{name} cannot have groups of {group} in {scheme.name}, whose group size is {scheme.group}"
        )
    if scheme.pads_k and (group < _SMALLEST_PADDED_GROUP or group.bit_count() > 1):
        raise ArgumentError(
            f"{name} cannot have groups of {group} in {scheme.name}, "
            f"whose group size is a power of two from {_SMALLEST_PADDED_GROUP} up"
        )
    if scheme.container != UINT8:
        for axis, extent in (("N", n), ("K", k)):
            if extent % _CODES_PER_INT32 and (axis == "N" or "k" in scheme.codes):
                raise ArgumentError(
                    f"{name} has {axis} = {extent}, but {scheme.name} needs a multiple of {_CODES_PER_INT32}"
                )
    if k % group and not (scheme.pads_k or may_be_ragged):
        fitting = f"give group={_group_that_fits(k, group)}, or " * (may_regroup and not scheme.records)
        raise ArgumentError(
            f"{name} has K = {k}, which {scheme.name} cannot divide into groups of {group}; "
            f"{fitting}use matmulnbits, which pads K"
        )


def _group_that_fits(k: int, wanted: int) -> int:
    """Engines' kernels take powers of two, or else -1 for a whole row."""
    group = math.gcd(k, power_of_two_from(wanted))
    return group if group >= _SMALLEST_PADDED_GROUP else -1


def check_holds(layer: Layer, src: Scheme, dst: Scheme, *, has_order: bool = False) -> None:
    """Raise unless `dst` can hold a layer of this shape that was read from `src`."""
    name = src.keys[0]
    if src.code_dtype.bits != dst.code_dtype.bits:
        raise ArgumentError(
            f"{name} has {src.code_dtype.bits}-bit codes, but the bit width of {dst.name} is {dst.code_dtype.bits}; "
            "to requantise, dequantize and then quantize"
        )
    if has_order and not dst.has_g_idx:
        raise ArgumentError(
            f"g_idx has an activation order, which {dst.name} cannot hold; gptq and gptq_v2 can"
        )
    check_sizes(name, layer.n, layer.k, layer.group, dst, may_be_ragged=dst.has_g_idx, may_regroup=False)


def check_zero_points(name: str, values: NDArray[Any], src: Scheme, dst: Scheme) -> None:
    lowest, highest = dst.zero_point_range
    if (is_outside := (values < lowest) | (values > highest)).any():
        reason = "it stores each less 1; use gptq_v2" if dst.zero_offset else f"its largest is {highest}"
        raise ArgumentError(
            f"{name} has a zero point of {values[is_outside][0]} for {first_place(is_outside, src)}, "
            f"which {dst.name} cannot hold: {f'its zero point is always {lowest}' if dst.records else reason}"
        )


def check_scales_are_halves(scales: NDArray[Any], src: Scheme, dst: Scheme) -> None:
    values = scales.astype(np.float64)
    with np.errstate(over="ignore"):
        is_rounded = values.astype(np.float16) != values
    if is_rounded.any():
        raise ArgumentError(
            f"scales has a {scales.dtype.name} value for {first_place(is_rounded, src)} "
            f"that {dst.name} cannot hold: it stores float16"
        )
