"""Writing down the passes of a layer's job. Each is an ordinary conversion, of a part of one tensor into another."""

from __future__ import annotations

import string
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from restride._base.dtypes import FLOAT16, UINT8, as_dtype
from restride._describe.conversion import OperandSpec, Request, describe
from restride._describe.job import Job, NewArray, Pass, Within
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec
from restride._describe.rule import FILL, SRC_ZERO_POINT
from restride._describe.work import Work
from restride._format.storage import Sizes, Storage
from restride._plan import Types
from restride._weights.layer import Layer
from restride._weights.schemes import BLOCKS, G_IDX, INT32, QWEIGHT, SCALES, Scheme, storage

_NEW = "new "
"""Tells a result from the caller's tensor of the same key."""


class Part(NamedTuple):
    """Some bytes of one of the call's arrays, as an array."""

    array: str
    spec: ArraySpec
    offset: int = 0

    @property
    def start(self) -> list[Within]:
        return [Within(self.array, self.offset)]


class Passes:
    def __init__(self, types: Types) -> None:
        self._types = types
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

    def temporary(self, spec: ArraySpec) -> Part:
        self._new[name := f"temporary {len(self._new)}"] = NewArray(spec, is_temporary=True)
        return Part(name, spec)

    def constant(self, values: Any) -> Part:
        self._constants[name := f"constant {len(self._constants)}"] = values.tobytes()
        return Part(name, ArraySpec.dense(values.shape, as_dtype(values.dtype)))

    def repeated(self, value: int, shape: tuple[int, ...]) -> Part:
        return self.constant(np.uint8(value))._replace(spec=ArraySpec(shape, (0,) * len(shape), UINT8))

    def given(self, name: str, alignment: int = 1) -> Part:
        """One of the caller's arrays; or a copy, if it is strided, misaligned or in the other byte order."""
        type_, is_on_gpu = self._types[name], next(iter(self._types.values())).device is not None
        spec, dense = type_.spec, ArraySpec.dense(type_.spec.shape, type_.spec.dtype)
        if is_on_gpu and not type_.device:
            # It is uploaded without its gaps.
            spec = dense._replace(byte_swapped=spec.byte_swapped)
        is_aligned = not type_.device or (
            type_.misalignment is not None and type_.misalignment % alignment == 0
        )
        if spec.is_dense and is_aligned and not spec.byte_swapped:
            return Part(name, dense)
        plain, copy = storage(string.ascii_uppercase[: len(spec.shape)], spec.dtype), self.temporary(dense)
        self.convert(Part(name, spec), plain, copy, plain, {})
        return copy

    def add(self, work: Work, parts: Mapping[str, Part | None], values: Mapping[str, Any]) -> None:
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

    def results_for(self, layer: Layer, scheme: Scheme) -> dict[str, Part]:
        parts = {key: self.result(key, spec) for key, spec in layer.specs(scheme).items()}
        return in_records(parts[BLOCKS], scheme) if scheme.records else parts

    def write_zero_points(self, meant: Part, layer: Layer, src: Scheme, dst: Scheme, qzeros: Part) -> None:
        """From a byte for each, in the order of the scales of `src`. One that `dst` cannot hold sets the alarm."""
        accepts = (0, dst.code_dtype.highest) if any(meant.spec.strides) and dst.zero_offset else None
        self.convert(
            meant, storage(src.scales, UINT8), qzeros, dst.zero_points_storage, layer.group_sizes,
            {SRC_ZERO_POINT: dst.zero_offset}, accepts=accepts,
        )  # fmt: skip

    def write_g_idx(self, order: Part, results: Mapping[str, Part]) -> None:
        if G_IDX in results:
            self.convert(order, storage("K", order.spec.dtype), results[G_IDX], storage("K", INT32), {})


def result_key(name: str) -> str:
    return name[len(_NEW) :]


def in_records(blocks: Part, scheme: Scheme) -> dict[str, Part]:
    """The scales and the codes within GGUF's records, and the whole."""
    (n, row), record = blocks.spec.shape, scheme.record_bytes
    scales = ArraySpec((n, row // record), (row, record), FLOAT16)
    byte = scheme.code_dtype if scheme.code_dtype.bits == 8 else UINT8
    codes = ArraySpec((*scales.shape, record - FLOAT16.size), (*scales.strides, 1), byte)
    return {
        BLOCKS: blocks,
        SCALES: Part(blocks.array, scales),
        QWEIGHT: Part(blocks.array, codes, FLOAT16.size),
    }
