"""Writing down the passes of a layer's job: ordinary conversions between layouts, and sweeps over a scheme's fields."""

from __future__ import annotations

import math
import string
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from restride._base.arithmetic import ceil_div
from restride._base.dtypes import FLOAT16, FLOAT32, UINT8, DType, as_dtype
from restride._codegen.lower import WORD_BYTES
from restride._codegen.lower.records import (
    EXPERT,
    GROUP,
    TABLE,
    USUAL_GROUPS,
    Extents,
    Peaks,
    Slot,
    StoredFields,
    Sweep,
    SweepWork,
)
from restride._describe.conversion import OperandSpec, Request, describe
from restride._describe.job import Job, NewArray, Pass, Within
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec, AxisPlacement, Digit, Placement
from restride._describe.rule import FILL, SRC_SCALE, SRC_ZERO_POINT, Operand, Rule
from restride._describe.work import Work
from restride._format.formats import Format, storage_of
from restride._format.storage import Sizes, Storage
from restride._plan import Types
from restride._weights.layer import specs_of, usual_order
from restride._weights.schemes.declaration import FLOAT, INT32, ZERO, Layer, Scheme, Tensor
from restride._weights.schemes.integers import G_IDX, SHAPE

WEIGHTS = "weights"
"""The name of the plain floats among a job's arrays."""
_NEW = "new "
"""Tells a result from the caller's tensor of the same key."""
_ONE_ELEMENT = Placement({"N": AxisPlacement((Digit(1, 1, 1),))}, 1)
_BLOCK_WEIGHTS = 1 << 15
"""About so many are reduced together on the way to a tensor's peak."""


def storage(layout: str, dtype: DType) -> Storage:
    return storage_of(Format(layout, dtype))


def result_key(name: str) -> str:
    return name[len(_NEW) :]


class Part(NamedTuple):
    """Some bytes of one of the call's arrays, as an array."""

    array: str
    spec: ArraySpec
    offset: int = 0

    @property
    def start(self) -> list[Within]:
        return [Within(self.array, self.offset)]

    def shaped(self, shape: tuple[int, ...], dtype: DType | None = None) -> Part:
        return self._replace(spec=ArraySpec.dense(shape, dtype or self.spec.dtype))


class Laid(NamedTuple):
    """A field of a whole stack, with the axes E, N and K."""

    part: Part
    storage: Storage
    zero_offset: int = 0

    @classmethod
    def of(cls, part: Part, tensor: Tensor, layer: Layer, scheme: Scheme) -> Laid:
        layout = "E" + tensor.layout.format(group=layer.group)
        offset = scheme.zero_offset if tensor.field.name == ZERO else 0
        return cls(part.shaped((part.spec.nbytes,), UINT8), storage(layout, tensor.element(layer)), offset)

    @classmethod
    def array(cls, part: Part) -> Laid:
        return cls(part, storage("ENK", part.spec.dtype))


def sizes_of(tensor: Tensor, layer: Layer, scheme: Scheme) -> dict[str, int]:
    return dict(zip("ENK", (layer.experts, *scheme.extents(tensor, layer)), strict=True))


class Passes:
    def __init__(self, types: Types) -> None:
        self._types, self.are_on_gpu = types, next(iter(types.values())).device is not None
        self._passes: list[Pass] = []
        self._values: list[Mapping[str, Any]] = []
        self._new: dict[str, NewArray] = {}
        self._constants: dict[str, bytes] = {}

    def job(self) -> Job:
        """What it is about is the values of its passes, which are the same in every call."""
        return Job(self._passes, self._new, self._constants, about=self._values)

    def result(self, key: str, spec: ArraySpec) -> Part:
        self._new[name := _NEW + key] = NewArray(spec)
        return Part(name, spec)

    def temporary(self, shape: tuple[int, ...], dtype: DType) -> Part:
        spec = ArraySpec.dense(shape, dtype)
        self._new[name := f"temporary {len(self._new)}"] = NewArray(spec, is_temporary=True)
        return Part(name, spec)

    def constant(self, values: Any) -> Part:
        self._constants[name := f"constant {len(self._constants)}"] = values.tobytes()
        return Part(name, ArraySpec.dense(values.shape, as_dtype(values.dtype)))

    def repeated(self, value: int, shape: tuple[int, ...]) -> Part:
        return self.constant(np.uint8(value))._replace(spec=ArraySpec(shape, (0,) * len(shape), UINT8))

    def given(self, name: str, alignment: int = WORD_BYTES, dtype: DType | None = None) -> Part:
        """One of the caller's arrays; or a copy, if it is strided, misaligned, byte-swapped or of another dtype."""
        type_ = self._types[name]
        spec, dense = type_.spec, ArraySpec.dense(type_.spec.shape, type_.spec.dtype)
        if self.are_on_gpu and not type_.device:
            # It is uploaded without its gaps.
            spec = dense._replace(byte_swapped=spec.byte_swapped)
        is_aligned = not type_.device or (
            type_.misalignment is not None and type_.misalignment % alignment == 0
        )
        if spec.is_dense and is_aligned and not spec.byte_swapped and dtype in (None, spec.dtype):
            return Part(name, dense)
        return self.copy(Part(name, spec), self.temporary(spec.shape, dtype or spec.dtype))

    def copy(self, x: Part, out: Part) -> Part:
        if not x.spec.shape:
            x = x._replace(spec=x.spec._replace(shape=(1,), strides=(0,)))
        axes = string.ascii_uppercase[: len(x.spec.shape)]
        self.convert(
            x, storage(axes, x.spec.dtype), out.shaped(x.spec.shape), storage(axes, out.spec.dtype), {}
        )
        return out

    def add(self, work: Work, parts: Mapping[str, Part | None], values: Mapping[str, Any] = {}) -> None:
        starts = {name: part.start if part else [] for name, part in parts.items()}
        self._passes.append(Pass(work, starts, len(self._values)))
        self._values.append({FILL: b"", **values})

    def convert(
        self,
        x: Part,
        src: Storage,
        out: Part,
        dst: Storage,
        sizes: Sizes,
        operands: Mapping[str, Part | int] = {},
        block: Mapping[str, int] = {},
        **rule: Any,
    ) -> None:
        """An operand that is a part has one value for each block."""
        parts = {name: each for name, each in operands.items() if isinstance(each, Part)}
        numbers = {name: np.int32(each).tobytes() for name, each in operands.items() if isinstance(each, int)}
        specs = (
            *(
                OperandSpec(name, part.spec, tuple(block.items()), is_on_host=False)
                for name, part in parts.items()
            ),
            *(OperandSpec(name, ArraySpec.scalar(INT32), (), is_on_host=True) for name in numbers),
        )
        work = describe(Request(src, dst, x.spec, out.spec, None, tuple(sizes.items()), specs)).work
        if rule.get("accepts"):
            work = replace(work, rule=replace(work.rule, src=src.element, dst=dst.element))
        self.add(replace(work, rule=replace(work.rule, **rule)), {SRC: x, DST: out, **parts}, numbers)

    def move(self, src: Laid, dst: Laid, sizes: Sizes, zero_points: tuple[int, int] | None = None) -> None:
        """A field to another layout. A zero point outside the range that is given sets the alarm."""
        shift = dst.zero_offset - src.zero_offset
        accepts = zero_points and (zero_points[0] - dst.zero_offset, zero_points[1] - dst.zero_offset)
        operands = {SRC_ZERO_POINT: shift} if shift or accepts else {}
        self.convert(src.part, src.storage, dst.part, dst.storage, sizes, operands, accepts=accepts)

    def results_for(self, layer: Layer, scheme: Scheme) -> dict[str, Part]:
        return {key: self.result(key, spec) for key, spec in specs_of(layer, scheme).items()}

    def write_facts(self, layer: Layer, results: Mapping[str, Part], order: Part | None = None) -> None:
        """The tensors that only tell of the layer."""
        if G_IDX in results:
            self.copy(order or self.constant(usual_order(layer)), results[G_IDX])
        if SHAPE in results:
            self.copy(
                self.constant(np.tile(np.array([layer.n, layer.k], np.int64), layer.experts)), results[SHAPE]
            )

    def rows_for(self, tensor: Tensor, layer: Layer, scheme: Scheme) -> Laid:
        """Room for a tensor that does not lie in rows, so that a kernel can reach its field."""
        experts, n, k = sizes_of(tensor, layer, scheme).values()
        if tensor.field.per == GROUP:
            element = tensor.element(layer)
            return Laid.array(self.temporary((experts, n, k), element if element.kind == "float" else UINT8))
        part = self.temporary((experts, n, ceil_div(k * tensor.field.dtype.bits, 8)), UINT8)
        return Laid(part, storage("ENK", tensor.field.dtype))

    @contextmanager
    def written_in_rows(
        self, layer: Layer, scheme: Scheme, results: Mapping[str, Part], *, checks_zero_points: bool = False
    ) -> Iterator[dict[str, Part]]:
        """The results as a sweep can write them. Those that do not lie in rows are moved into place afterwards."""
        apart = [tensor for tensor in scheme.present(layer) if not tensor.lies_in_rows]
        rooms = {tensor.key: self.rows_for(tensor, layer, scheme) for tensor in apart}
        yield {**results, **{key: room.part for key, room in rooms.items()}}
        # The codes go last, since a call may wait for the zero points.
        for tensor in sorted(apart, key=lambda tensor: tensor is scheme.codes):
            result = Laid.of(results[tensor.key], tensor, layer, scheme)
            accepts = scheme.zero_point_range if checks_zero_points and result.zero_offset else None
            self.move(rooms[tensor.key], result, sizes_of(tensor, layer, scheme), accepts)

    def sweep(self, sweep: Sweep, bound: Memories, extents: Extents, dtype: DType = FLOAT32) -> None:
        """`dtype` is that of the floats which it makes."""
        scales = Operand(SRC_SCALE, FLOAT32 if bound.may_meet_subnormals else FLOAT16)
        traffic = sum(part.spec.nbytes for part in bound.parts.values())
        work = SweepWork(
            {"N": 1}, Rule(UINT8, dtype, (scales,)), _ONE_ELEMENT, {SRC: _ONE_ELEMENT}, traffic,
            sweep=sweep, extents=extents._replace(pitches=bound.pitches),
        )  # fmt: skip
        self.add(work, {SRC: None, DST: None, **bound.parts})

    def overall_peak(self, x: Part, *, is_checked: bool, least: float = 0) -> Part:
        """The largest magnitude of each expert of [E, N, K]. It takes two passes, so that all threads can help."""
        experts, n, k = x.spec.shape
        if n * k > _BLOCK_WEIGHTS:
            is_flat = n * k < 1 << 30
            x = self._peaks(x.shaped((experts, 1, n * k)) if is_flat else x, _BLOCK_WEIGHTS, is_checked=False)
        count = math.prod(x.spec.shape[1:])
        return self._peaks(x.shaped((experts, 1, count)), count, is_checked=is_checked, least=least)

    def _peaks(self, x: Part, group: int, *, is_checked: bool, least: float = 0) -> Part:
        (experts, n, k), bound = x.spec.shape, Memories()
        found = bound.parts[DST] = self.temporary((experts, n, ceil_div(k, group)), FLOAT32)
        src = bound.slot(Slot("w", x.spec.dtype), x, experts * n, SRC)
        self.sweep(Peaks(src, is_checked, least), bound, Extents(experts, n, k, group, 1))
        return found


class Memories:
    """Those of one sweep."""

    def __init__(self) -> None:
        self.parts: dict[str, Part] = {}
        self.pitches: dict[str, int] = {}
        self.may_meet_subnormals = False

    def slot(self, field: Slot, part: Part, rows: int, memory: str = "") -> Slot:
        """A field of an array that has so many rows."""
        known = (name for name, each in self.parts.items() if each is part)
        memory = memory or next(known, f"field{len(self.parts)}")
        unit_bits = field.entry_bits if field.in_columns else 8
        self.parts[memory], self.pitches[memory] = part, part.spec.nbytes * 8 // (rows * unit_bits)
        alignment = math.gcd(WORD_BYTES, field.record[1] or self.pitches[memory], field.offset)
        return field._replace(memory=memory, alignment=alignment if field.per == 1 else 0)

    def peak_slot(self, part: Part) -> Slot:
        return self.slot(Slot("peak", FLOAT32, EXPERT), part, part.spec.shape[0])

    def reading(
        self,
        passes: Passes,
        layer: Layer,
        scheme: Scheme,
        parts: Mapping[str, Part],
        *,
        in_columns: bool = False,
    ) -> StoredFields:
        """`parts` has each of the layer's tensors in rows, or else each as GPTQ stores it."""
        slots, defaults = [], []
        # A kernel for one usual size finds a group by a shift, where others divide.
        has_fixed_groups = scheme.block_rows == 1 and layer.group in USUAL_GROUPS
        for tensor in scheme.tensors:
            for field in tensor.fields:
                if tensor.key in layer.absent:
                    assert tensor.default is not None
                    defaults.append((field.name, tensor.default))
                    continue
                part, rows = parts[tensor.key], layer.experts * scheme.extents(tensor, layer)[0]
                is_unpacked = field.per == GROUP and not (tensor.lies_in_rows or in_columns)
                dtype = part.spec.dtype if field.dtype is FLOAT or is_unpacked else field.dtype
                self.may_meet_subnormals |= (
                    dtype.kind == "float" and dtype.exponent_bias >= FLOAT32.exponent_bias
                )
                per = layer.group if field.per == GROUP and has_fixed_groups else field.per
                found = field._replace(dtype=dtype, per=per, in_columns=in_columns)
                slots.append(self.slot(found, part, 1 if per == TABLE else rows))
        if scheme.table:
            slots.append(
                self.slot(
                    Slot("levels", FLOAT32, TABLE), passes.constant(np.array(scheme.table, np.float32)), 1
                )
            )
        return StoredFields(
            tuple(slots), scheme.levels, scheme.terms, tuple(defaults), scheme.block_rows != 1
        )


def extents_of(layer: Layer, scheme: Scheme) -> Extents:
    return Extents(layer.experts, layer.n, layer.k, layer.group, scheme.rows_of_block(layer))


def has_overall_field(scheme: Scheme) -> bool:
    return any(tensor.field.per == EXPERT for tensor in scheme.holders.values())
