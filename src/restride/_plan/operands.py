"""Scales, zero points, means and stds, from whatever the caller gave to values that a kernel can read."""

from __future__ import annotations

import array
import numbers
from collections.abc import Collection, Hashable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from restride._base.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, UINT8, DType, as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._base.recent import Recent
from restride._describe.conversion import CHANNELS, Conversion, OperandSpec
from restride._describe.indexes import IndexKind
from restride._describe.placement import ArraySpec
from restride._describe.rule import (
    DST_SCALE,
    DST_ZERO_POINT,
    FILL,
    INVERSE_STD,
    MEAN,
    OUTPUT_MEAN,
    OUTPUT_STD,
    SIDES,
    SRC_SCALE,
    SRC_ZERO_POINT,
    STD,
    ZERO_POINTS,
    spoken_name,
)
from restride._format.formats import Format, declared_quant
from restride._format.quant import USUAL_CODING, Coding, Quant, coding_of, is_array
from restride._plan.devices import types_beside
from restride._plan.operand_checks import (
    check_inverse_scales,
    check_mean,
    check_picked,
    check_scales,
    check_std,
    check_units,
    check_zero_points,
    refuse_any,
)
from restride._plan.overlap import Footprint, check_apart
from restride._runtime.arrays import ArrayType, Device, Library, View, library_of, numpy_arrays
from restride._runtime.host import address_of_bytes, array_at

_EXACT_IN_FLOAT32 = (FLOAT32, FLOAT16, BFLOAT16)
_PLAIN_NUMBERS = frozenset([float, int, np.float64, np.float32, np.int64])
_MAX_KEYED_VALUES, _MAX_CHECKED = 4096, 8


class OperandKind(NamedTuple):
    name: str
    block: tuple[tuple[str, int], ...] = ()
    coding: Coding = USUAL_CODING
    is_indexed: bool = False
    """Ids reach only a few of its values. So it is read where it lies, on the host just as on a device."""

    def spec(self, type_: ArrayType) -> OperandSpec:
        """With every check that does not depend on its values."""
        spec, name, block = type_.spec, spoken_name(self.name), self.block
        if type_.device:
            _check_on_device(self.name, type_)
        if self.name not in SIDES:
            kept = [pair for pair in zip(spec.shape, spec.strides, strict=True) if pair[0] != 1]
            if len(kept) > 1:
                raise ArgumentError(f"{name} has shape {spec.shape}; give one value, or one for each channel")
            spec = ArraySpec(tuple(pair[0] for pair in kept), tuple(pair[1] for pair in kept), spec.dtype)
            block = ((CHANNELS, 1),) * len(kept)
        elif not spec.shape or (not block and all(extent == 1 for extent in spec.shape)):
            spec, block = ArraySpec.scalar(spec.dtype), ()
        return OperandSpec(self.name, spec, block, not (type_.device or self.is_indexed), self.coding)


class Operands:
    """All that one call was given. Those on the host are copied, and those on a device are left there."""

    def __init__(
        self,
        src: Quant | None,
        dst: Quant | None,
        mean: Any,
        std: Any,
        stream: object,
        *,
        denormalises: bool,
        is_tensor: bool,
        checks_units: bool = False,
        indexes: Collection[IndexKind] = (),
    ) -> None:
        self._indexes = indexes
        self._stream, self._is_tensor, self._checks_units = stream, is_tensor, checks_units
        self._given: dict[str, Any] = {}
        """Copies of the means, stds and scales on the host, before they are rounded to float32."""
        self._wide: dict[str, View] = {}
        self.views: dict[str, View] = {}
        self._holes: tuple[str, ...] = ()
        kinds = self._read_quant(src, SRC_SCALE, SRC_ZERO_POINT)
        for name, given in zip(
            (OUTPUT_MEAN, OUTPUT_STD) if denormalises else (MEAN, STD), (mean, std), strict=True
        ):
            kinds += [] if given is None else [self._read_per_channel(name, given)]
        self.kinds = (*kinds, *self._read_quant(dst, DST_SCALE, DST_ZERO_POINT))
        self._indexed = {kind.name: kind.block for kind in self.kinds if kind.is_indexed}
        self.has_same_quants = (
            bool(src and dst and dst.limits in (None, src.limits))
            and not any(kind.is_indexed for kind in self.kinds)
            and self._are_same(SRC_SCALE, DST_SCALE)
            and self._are_same(*ZERO_POINTS)
        )
        if dst and coding_of(dst).half_away and DST_SCALE in self._given:
            self.views[DST_SCALE] = host_values(_inverse_scales(self._given[DST_SCALE]))
        self._checked: Recent[int, tuple[Conversion, dict[str, bytes]]] = Recent(_MAX_CHECKED)
        """By their ids. A stream of shapes or crops may go back and forth between a few programs."""

    def without_arrays(self, src: Format, dst: Format) -> Operands | None:
        """What later calls can share, with a hole for each array of scales. None if such an array shapes more."""
        holes = tuple(name for name, given in quant_values(src, dst).items() if is_array(given))
        is_compared = SRC_SCALE in self.views and DST_SCALE in self.views
        if holes and (is_compared or any(self.views[name].library is _HOST_VALUES for name in holes)):
            return None
        views = {name: _small_integer(0) if name in holes else view for name, view in self.views.items()}
        return self._with(views, holes)

    def with_arrays_of(self, src: str | Format, dst: str | Format, stream: object) -> Operands | None:
        """With the holes filled, unless an array is on the host, where it is copied and checked."""
        if not self._holes:
            return self
        views, given = self.views.copy(), quant_values(src, dst)
        for name in self._holes:
            views[name] = (_in_place if name in self._indexed else _read)(name, given[name], stream)
            if not isinstance(views[name], View):
                return None
        return self._with(views, ())

    def _with(self, views: dict[str, View], holes: tuple[str, ...]) -> Operands:
        other = Operands.__new__(Operands)
        other.__dict__ = {**self.__dict__, "views": views, "_holes": holes, "_stream": None}
        return other

    @property
    def on_device(self) -> bool:
        return any(view.library not in (_HOST_VALUES, numpy_arrays.LIBRARY) for view in self.views.values())

    def is_indexed(self, side: str) -> bool:
        return any(SIDES[name] == side for name in self._indexed)

    def check_apart_from(self, out: View, written: Footprint) -> None:
        """Those that a kernel reads where they lie."""
        for name, view in self.views.items():
            if view.library is not _HOST_VALUES:
                read = Footprint.of_array(view.library.spec(view))
                check_apart(view, read, out, written, (spoken_name(name), "out"))

    def check_reached(self, slots: Mapping[str, Any], dtype: DType) -> None:
        """Of the destination's indexed scales and zero points on the host, those that these slots reach."""
        checks: dict[str, Any] = {
            DST_SCALE: check_scales,
            DST_ZERO_POINT: partial(check_zero_points, dtype=dtype),
        }
        for name in checks.keys() & self._indexed.keys():
            if self.views[name].library is numpy_arrays.LIBRARY and (dtype.is_integer or name == DST_SCALE):
                check_picked(checks[name], self.views[name].array, self._indexed[name], slots)

    def types(self, gpu: Device = None) -> dict[str, ArrayType]:
        return types_beside(self.views, gpu)

    def views_for(self, conversion: Conversion) -> dict[str, View]:
        """Programs are found by `views`, and run with these."""
        if not conversion.work.rule.is_wide:
            return self.views
        if self._given and not self._wide:
            wide = {name: host_values(_rounded(name, each, np.float64)) for name, each in self._given.items()}
            self._wide.update(wide)
        return self.views | self._wide

    def values_for(self, conversion: Conversion) -> dict[str, bytes]:
        """Those on the host, checked, with the fill. To check those on a device would mean waiting for it."""
        known, values = self._checked.get(id(conversion), (None, {}))
        if known is not conversion:
            views = {
                name: view
                for name, view in self.views_for(conversion).items()
                if view.library is _HOST_VALUES
            }
            values = {name: view.array for name, view in views.items()}
            on_host = {name: _as_array(view) for name, view in views.items()}
            self._check(conversion, on_host)
            dtype, fill, zero_point = conversion.dst.element, conversion.dst.fill, on_host.get(DST_ZERO_POINT)
            if fill is None and conversion.fills_with_zero_point and zero_point is not None:
                fill = zero_point.item()
            values[FILL] = b"" if fill is None else dtype.encode(fill)
            self._checked.keep(id(conversion), (conversion, values))
        return values

    def _check(self, conversion: Conversion, on_host: dict[str, Any]) -> None:
        dst = conversion.dst.element
        for name, dtype in zip(ZERO_POINTS, (conversion.src.element, dst), strict=True):
            if name in self.views and not dtype.is_integer:
                given = on_host.get(name)
                if given is None or given.any():
                    raise ArgumentError(f"{dtype} has no zero point; leave out zero_point")
        scales, zero_points = on_host.get(DST_SCALE), on_host.get(DST_ZERO_POINT)
        if scales is not None and conversion.work.rule.has(DST_SCALE):
            rule = conversion.work.rule
            if rule.has_inverse_scale and not rule.is_wide:
                check_inverse_scales(self._given[DST_SCALE], scales)
            else:
                check_scales(scales)
        if zero_points is not None and dst.is_integer:
            check_zero_points(zero_points, dst)
        given = {spoken_name(name): values for name, values in self._given.items()}
        for name, used in on_host.items():
            if check := {MEAN: check_mean, STD: check_std}.get(spoken_name(name)):
                check(self._given[name], used)
        holds_bytes = conversion.src.element == UINT8 and SRC_SCALE not in self.views
        if self._checks_units and (holds_bytes or not self._is_tensor) and MEAN in given and STD in given:
            check_units(given[MEAN], given[STD], is_tensor=self._is_tensor)

    def _are_same(self, *names: str) -> bool:
        blocks, views = {kind.name: kind.block for kind in self.kinds}, [self.views[name] for name in names]
        first, second = (
            (
                view.signature,
                view.signature[0] and blocks[name],
                view.array if view.library is _HOST_VALUES else view[3:],
            )
            for name, view in zip(names, views, strict=True)
        )
        return first == second

    def _read_per_channel(self, name: str, given: Any) -> OperandKind:
        values = _read(name, given, self._stream)
        if not isinstance(values, View):
            name = INVERSE_STD if name == STD else name
            self._given[name] = np.array(values)
            values = host_values(_rounded(name, values, np.float32))
        self.views[name] = values
        return OperandKind(name)

    def _read_quant(self, quant: Quant | None, scale: str, zero_point: str) -> list[OperandKind]:
        if quant is None:
            return []
        block, kinds = tuple(quant.block.items()), []
        has_ids = any(side == SIDES[scale] and axis in quant.block for side, axis in self._indexes)
        for name, given in (
            (scale, quant.scale),
            (zero_point, 0 if quant.zero_point is None else quant.zero_point),
        ):
            is_indexed = has_ids and is_array(given)
            kinds.append(
                OperandKind(name, block, coding_of(quant) if name == scale else USUAL_CODING, is_indexed)
            )
            if is_indexed:
                self.views[name] = _in_place(name, given, self._stream)
            elif type(given) is int and name == zero_point and abs(given) < 1 << 31:
                self.views[name] = _small_integer(given)
            elif isinstance(values := _read(name, given, self._stream), View):
                self.views[name] = values
            else:
                values = values.reshape(()) if values.size == 1 and not quant.block else values
                kept = _as_scales(values) if name == scale else _as_integers(values)
                self.views[name] = view = host_values(kept)
                if name == scale:
                    self._given[name] = _as_array(view) if kept is values else np.array(values)
        return kinds


def _read(name: str, given: Any, stream: object) -> Any:
    """A view of an array on a device, else a NumPy array."""
    if isinstance(given, (int, float, np.generic, list, tuple, str)) or (
        not hasattr(given, "ndim") and isinstance(given, numbers.Number)
    ):
        try:
            values = np.asarray(given)
        except (TypeError, ValueError, RuntimeError):
            values = np.asarray(None)
        if values.dtype.kind in "cOSU":
            raise ArgumentTypeError(
                f"{spoken_name(name)} must be a number or an array of numbers, not {given!r}"
            )
        return values
    view = library_of(given).view(given, stream)
    if view.memory is not None or view.library.device(view, None):
        return view
    _check_is_real(name, view.library.spec(view).dtype)
    return host_array(view)


def _in_place(name: str, given: Any, stream: object) -> View:
    """An array on the host is copied only if it could not be uploaded as it lies."""
    values = _read(name, given, stream)
    if isinstance(values, View):
        return values
    if name in ZERO_POINTS:
        values = _as_integers(values)
    elif as_dtype(values.dtype).kind != "float" or as_dtype(values.dtype).bits < 16:
        values = values.astype(np.float32)
    return numpy_arrays.LIBRARY.view(np.asarray(values, as_dtype(values.dtype).to_numpy(), order="C"), None)


def quant_values(src: str | Format, dst: str | Format) -> dict[str, Any]:
    values = {}
    for fmt, scale, zero_point in ((src, SRC_SCALE, SRC_ZERO_POINT), (dst, DST_SCALE, DST_ZERO_POINT)):
        if isinstance(fmt, Format) and (quant := declared_quant(fmt)):
            values[scale], values[zero_point] = quant.scale, quant.zero_point
    return values


def values_key(values: Any) -> Hashable:
    """Raises TypeError for values that cannot be part of a key, such as those on a device."""
    if isinstance(values, (int, float)):
        values = (values,)
    # A list may also hold tensors, whose values and gradients a key must not hide.
    if isinstance(values, (list, tuple)) and _PLAIN_NUMBERS.issuperset(map(type, values)):
        doubles = array.array("d", values)
        # Long integers that differ may round to the same double.
        if doubles.tolist() == list(values):
            return doubles.tobytes()
    if type(values) is np.ndarray and values.size <= _MAX_KEYED_VALUES:
        return values.dtype, values.shape, values.tobytes()
    raise TypeError


class _HostValues(Library):
    """Its arrays are bytes, which nobody can change before a kernel has read them."""

    def spec(self, view: View) -> ArraySpec:
        shape, strides, name = view.signature
        return ArraySpec(shape, strides, DTYPES[name])


_HOST_VALUES = _HostValues()


def host_values(values: Any) -> View:
    """A copy of a NumPy array, which any device can take as an operand."""
    dtype = as_dtype(values.dtype)
    data = np.asarray(values, dtype.to_numpy()).tobytes()
    shape, strides, *_ = ArraySpec.dense(values.shape, dtype)
    return View(data, _HOST_VALUES, (shape, strides, dtype.name), address_of_bytes(data))


@lru_cache(maxsize=256)
def _small_integer(value: int) -> View:
    return host_values(np.int32(value))


def _check_is_real(name: str, dtype: DType) -> None:
    if dtype.kind == "opaque":
        raise ArgumentTypeError(f"{spoken_name(name)} has dtype {dtype}, but must hold real numbers")


def is_plain_array(type_: ArrayType) -> bool:
    """Whether a GPU's kernel can load its elements as they are."""
    _, strides, dtype, is_swapped = type_.spec
    steps = type_.misalignment, *strides
    return not (is_swapped or type_.channel or any(step is None or step % dtype.size for step in steps))


def _check_on_device(name: str, type_: ArrayType) -> None:
    _check_is_real(name, dtype := type_.spec.dtype)
    if not is_plain_array(type_):
        raise ArgumentTypeError(
            f"{spoken_name(name)} on a device must be a plain array, aligned and in native byte order"
        )
    if name in ZERO_POINTS and not dtype.is_integer:
        raise ArgumentTypeError(f"zero_point has dtype {dtype}, but must hold integers")


def host_bytes(view: View) -> bytes:
    """Of an array without gaps."""
    data: bytes = view.array if view.library is _HOST_VALUES else host_array(view).tobytes()
    return data


def host_array(view: View) -> Any:
    """A NumPy array over any library's host memory."""
    if isinstance(view.array, np.ndarray):
        return view.array
    spec = view.library.spec(view)
    raw = array_at(view.address, spec.shape, spec.strides, f"|V{spec.dtype.size}", view.array)
    return raw.view(spec.dtype.to_numpy())


def _as_array(view: View) -> Any:
    """The reverse of `host_values`, with no copy."""
    shape, _, dtype = view.signature
    return np.frombuffer(view.array, DTYPES[dtype].to_numpy()).reshape(shape)


def _rounded(name: str, values: Any, dtype: type[np.floating[Any]]) -> Any:
    """As a kernel that computes in this dtype reads them."""
    with np.errstate(all="ignore"):
        return dtype(1) / values.astype(dtype) if name == INVERSE_STD else values.astype(dtype)


def _inverse_scales(values: Any) -> Any:
    """From all the digits given, so that the inverse of an engine's own float32 factor gives that factor back."""
    with np.errstate(all="ignore"):
        return (1 / values.astype(np.float64)).astype(np.float32)


def _as_scales(values: Any) -> Any:
    """An array keeps a narrow dtype, as kernels then have less to read."""
    return (
        values
        if values.ndim and as_dtype(values.dtype) in _EXACT_IN_FLOAT32
        else _rounded(DST_SCALE, values, np.float32)
    )


def _as_integers(values: Any) -> Any:
    dtype = as_dtype(values.dtype)
    if not dtype.is_integer or dtype.bits < 8:
        floats = values.astype(np.float64)
        refuse_any(
            "zero_point", floats, (floats != np.rint(floats)) | (abs(floats) >= 2.0**63), "a whole number"
        )
        values = floats.astype(np.int64)
    if values.ndim and values.itemsize < 8:
        return values
    narrowed = values.astype(np.int32)
    return narrowed if (narrowed == values).all() else values
