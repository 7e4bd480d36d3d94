"""Means and stds, from whatever the caller gave to values that a kernel can read."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from restride._arrays import Device, View, library_of
from restride._conversion import OperandSpec
from restride._dtypes import FLOAT32
from restride._errors import ArgumentError, ArgumentTypeError
from restride._rule import INVERSE_STD, STD
from restride._runtime.host import array_at


class GivenOperand(NamedTuple):
    spec: OperandSpec
    value: bytes | View
    """Copied from the host, or left on its device."""
    device: Device = None


def read_channel_values(name: str, given: Any, stream: object, near: Device) -> GivenOperand:
    if not isinstance(given, (numbers.Number, np.generic, list, tuple, str)):
        view = library_of(given).view(given, stream)
        spec, device = view.library.spec(view), view.library.device(view, near)
        if spec.dtype.kind == "opaque":
            raise ArgumentTypeError(f"{name} has dtype {spec.dtype}, but must hold real numbers")
        if device:
            _check_is_vector(name, spec.shape)
            stride = next(
                (stride for extent, stride in zip(spec.shape, spec.strides, strict=True) if extent > 1), 0
            )
            return GivenOperand(
                OperandSpec(name, spec.dtype, math.prod(spec.shape), stride, is_on_host=False), view, device
            )
        given = host_array(view)

    values = _as_float32(name, given)
    if name == STD:
        if not values.all():
            raise ArgumentError(f"std must not be 0 as a float32, but it is {given}")
        with np.errstate(over="ignore"):
            name, values = INVERSE_STD, np.float32(1) / values
    return GivenOperand(
        OperandSpec(name, FLOAT32, values.size, FLOAT32.size, is_on_host=True), values.tobytes()
    )


def host_array(view: View) -> Any:
    """A NumPy array over any library's host memory."""
    if isinstance(view.array, np.ndarray):
        return view.array
    spec = view.library.spec(view)
    return array_at(view.address, spec.shape, spec.strides, f"|V{spec.dtype.size}", view.array).view(
        spec.dtype.to_numpy()
    )


def _as_float32(name: str, given: Any) -> Any:
    try:
        values = np.asarray(given)
        if values.dtype.kind in "cOSU":
            raise TypeError
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f"{name} must be a number, or one number for each channel, not {given!r}"
        ) from None
    _check_is_vector(name, values.shape)
    return values.ravel()


def _check_is_vector(name: str, shape: tuple[int, ...]) -> None:
    if sum(extent != 1 for extent in shape) > 1:
        raise ArgumentError(f"{name} has shape {shape}; give one value, or one for each channel")
