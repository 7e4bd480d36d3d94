"""Scales, zero points, means and stds, from whatever the caller gave to values that a kernel can read."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._base.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._describe.conversion import CHANNELS, OperandSpec
from restride._describe.placement import ArraySpec
from restride._describe.rule import (
    DST_SCALE,
    DST_ZERO_POINT,
    FILL,
    INVERSE_STD,
    MEAN,
    OUTPUT_MEAN,
    OUTPUT_STD,
    SRC_SCALE,
    SRC_ZERO_POINT,
    STD,
    spoken_name,
)
from restride._format.quant import Quant
from restride._runtime.arrays import Device, View, library_of
from restride._runtime.gpu import Location
from restride._runtime.host import array_at

_EXACT_IN_FLOAT32 = (FLOAT32, FLOAT16, BFLOAT16)


class GivenOperand(NamedTuple):
    spec: OperandSpec
    value: bytes | View
    """Copied from the host, or left on its device."""
    device: Device = None

    @property
    def on_host(self) -> Any:
        """The values, or None if they are on a device."""
        if isinstance(self.value, View):
            return None
        return np.frombuffer(self.value, self.spec.array.dtype.to_numpy()).reshape(self.spec.array.shape)

    def is_same(self, other: GivenOperand) -> bool:
        values = [each.value[3:] if isinstance(each.value, View) else each.value for each in (self, other)]
        return self.spec[1:] == other.spec[1:] and values[0] == values[1]


class Operands:
    """All that one conversion was given."""

    def __init__(
        self,
        src: Quant | None,
        dst: Quant | None,
        mean: Any,
        std: Any,
        stream: object,
        near: Device,
        *,
        denormalises: bool = False,
    ) -> None:
        self._stream, self._near, self._dst = stream, near, dst
        given = [
            *self._quant(src, SRC_SCALE, SRC_ZERO_POINT),
            *(
                self._per_channel(name, value)
                for name, value in zip(
                    (OUTPUT_MEAN, OUTPUT_STD) if denormalises else (MEAN, STD), (mean, std), strict=True
                )
                if value is not None
            ),
            *self._quant(dst, DST_SCALE, DST_ZERO_POINT),
        ]
        self.by_name = {operand.spec.name: operand for operand in given}
        zero_point = self.by_name.get(DST_ZERO_POINT)
        self.default_fill = None
        """The destination's zero point, if it has just one."""
        if zero_point and not zero_point.spec.block:
            self.default_fill = zero_point._replace(spec=zero_point.spec._replace(name=FILL))

    def __iter__(self) -> Iterator[GivenOperand]:
        return iter(self.by_name.values())

    @property
    def has_same_quants(self) -> bool:
        pairs = ((SRC_SCALE, DST_SCALE), (SRC_ZERO_POINT, DST_ZERO_POINT))
        return all(
            src in self.by_name and dst in self.by_name and self.by_name[src].is_same(self.by_name[dst])
            for src, dst in pairs
        )

    def check_values(self, src: DType, dst: DType, *, quantises: bool) -> None:
        """Those on a device are not checked: that would mean waiting for it."""
        for name, dtype in ((SRC_ZERO_POINT, src), (DST_ZERO_POINT, dst)):
            given = self.by_name.get(name)
            if given and not dtype.is_integer and (given.device or given.on_host.any()):
                raise ArgumentError(f"{dtype} has no zero point; leave out zero_point")
        if not (self._dst and self._dst._is_checked):
            return
        scales, zero_points = (self.by_name[name].on_host for name in (DST_SCALE, DST_ZERO_POINT))
        if quantises and scales is not None:
            _refuse_any("scale", scales, _is_zero_or_not_finite(scales), "finite and not 0 as a float32")
        if zero_points is not None and dst.is_integer:
            # Limits beyond the array's own dtype cannot be compared with it, and need not be.
            own = as_dtype(zero_points.dtype)
            is_outside = (zero_points < max(dst.lowest, own.lowest)) | (
                zero_points > min(dst.highest, own.highest)
            )
            _refuse_any(
                "zero_point", zero_points, is_outside, f"from {dst.lowest} to {dst.highest} for {dst}"
            )

    def _per_channel(self, name: str, given: Any) -> GivenOperand:
        values = self._read(name, given)
        shape = values.spec.array.shape if isinstance(values, GivenOperand) else values.shape
        if sum(extent != 1 for extent in shape) > 1:
            raise ArgumentError(
                f"{spoken_name(name)} has shape {shape}; give one value, or one for each channel"
            )
        block = ((CHANNELS, 1),) * (math.prod(shape) != 1)
        if isinstance(values, GivenOperand):
            array = values.spec.array
            kept = [index for index, extent in enumerate(shape) if extent != 1]
            vector = ArraySpec(
                tuple(shape[i] for i in kept), tuple(array.strides[i] for i in kept), array.dtype
            )
            return values._replace(spec=OperandSpec(name, vector, block, is_on_host=False))
        values = _as_float32(values).reshape([-1] * len(block))
        if name in (STD, OUTPUT_STD) and not values.all():
            raise ArgumentError(f"std must not be 0 as a float32, but it is {given}")
        if name == STD:
            with np.errstate(over="ignore"):
                name, values = INVERSE_STD, np.float32(1) / values
        return _copied(name, values, block)

    def _quant(self, quant: Quant | None, scale: str, zero_point: str) -> Iterator[GivenOperand]:
        if quant is None:
            return
        for name, given in (
            (scale, quant.scale),
            (zero_point, 0 if quant.zero_point is None else quant.zero_point),
        ):
            values = self._read(name, given)
            shape = values.spec.array.shape if isinstance(values, GivenOperand) else values.shape
            is_scalar = not shape or (math.prod(shape) == 1 and not quant.block)
            block = () if is_scalar else tuple(quant.block.items())
            if isinstance(values, GivenOperand):
                array = values.spec.array
                if name == zero_point and not array.dtype.is_integer:
                    raise ArgumentTypeError(f"zero_point has dtype {array.dtype}, but must hold integers")
                array = ArraySpec((), (), array.dtype) if is_scalar else array
                yield values._replace(spec=OperandSpec(name, array, block, is_on_host=False))
            else:
                values = values.reshape(()) if is_scalar else values
                yield _copied(name, _as_integers(values) if name == zero_point else _as_scales(values), block)

    def _read(self, name: str, given: Any) -> Any:
        """A `GivenOperand` for an array on a device, else a NumPy array."""
        spoken = spoken_name(name)
        if not isinstance(given, (numbers.Number, np.generic, list, tuple, str)):
            view = library_of(given).view(given, self._stream)
            spec, device = view.library.spec(view), view.library.device(view, self._near)
            if spec.dtype.kind == "opaque":
                raise ArgumentTypeError(f"{spoken} has dtype {spec.dtype}, but must hold real numbers")
            if not device:
                return host_array(view)
            steps = (device.misalignment(Location(view.address, view.memory)), *spec.strides)
            if (
                spec.byte_swapped
                or view.library.image(view)
                or any(step is None or step % spec.dtype.size for step in steps)
            ):
                raise ArgumentTypeError(
                    f"{spoken} on a device must be a plain array, aligned and in native byte order"
                )
            return GivenOperand(OperandSpec(name, spec, (), is_on_host=False), view, device)
        try:
            values = np.asarray(given)
        except (TypeError, ValueError):
            values = np.asarray(None)
        if values.dtype.kind in "cOSU":
            raise ArgumentTypeError(f"{spoken} must be a number or an array of numbers, not {given!r}")
        return values


def host_array(view: View) -> Any:
    """A NumPy array over any library's host memory."""
    if isinstance(view.array, np.ndarray):
        return view.array
    spec = view.library.spec(view)
    raw = array_at(view.address, spec.shape, spec.strides, f"|V{spec.dtype.size}", view.array)
    return raw.view(spec.dtype.to_numpy())


def _copied(name: str, values: Any, block: Sequence[tuple[str, int]]) -> GivenOperand:
    dtype = as_dtype(values.dtype)
    spec = OperandSpec(name, ArraySpec.dense(values.shape, dtype), tuple(block), is_on_host=True)
    return GivenOperand(spec, np.ascontiguousarray(values, dtype.to_numpy()).tobytes())


def _as_float32(values: Any) -> Any:
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _as_scales(values: Any) -> Any:
    """An array keeps a narrow dtype, as kernels then have less to read."""
    return values if values.ndim and as_dtype(values.dtype) in _EXACT_IN_FLOAT32 else _as_float32(values)


def _as_integers(values: Any) -> Any:
    dtype = as_dtype(values.dtype)
    if not dtype.is_integer or dtype.bits < 8:
        floats = values.astype(np.float64)
        _refuse_any(
            "zero_point", floats, (floats != np.rint(floats)) | (abs(floats) >= 2.0**63), "a whole number"
        )
        values = floats.astype(np.int64)
    if values.ndim and values.itemsize < 8:
        return values
    narrowed = values.astype(np.int32)
    return narrowed if (narrowed == values).all() else values


def _is_zero_or_not_finite(scales: Any) -> Any:
    """By their bits, since NumPy is slow with narrow floats."""
    dtype = as_dtype(scales.dtype)
    magnitudes = scales.view(f"u{dtype.size}") & (1 << dtype.bits - 1) - 1
    return (magnitudes == 0) | (magnitudes > dtype.largest_code)


def _refuse_any(name: str, values: Any, is_wrong: Any, expected: str) -> None:
    if np.any(is_wrong):
        index = tuple(map(int, np.unravel_index(np.argmax(is_wrong), values.shape)))
        raise ArgumentError(f"{name}{list(index) or ''} is {values[index]}, but must be {expected}")
