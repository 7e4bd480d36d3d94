"""The jobs that read a quantised layer: into floats, or into another scheme.

They take for granted what nearly all layers have: a g_idx that only counts the groups, and zero points that the
result can hold. Kernels check that on the way, and set the alarm if it is not so; `examining` then takes a look.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from restride._base.arithmetic import ceil_div
from restride._base.dtypes import DTYPES, FLOAT32, UINT8, DType
from restride._base.errors import ArgumentError
from restride._codegen.ir import F32, const
from restride._codegen.lower.records import (
    FAULT,
    GROUP,
    Decode,
    Extents,
    Fields,
    Slot,
    StoredFields,
    Terms,
    Transcode,
    Verify,
    WrittenFields,
)
from restride._describe.job import Job
from restride._describe.nest import DST
from restride._describe.placement import ArraySpec
from restride._describe.rule import SRC_SCALE, SRC_ZERO_POINT
from restride._plan import Task, Types
from restride._weights.layer import measure, usual_order, variant
from restride._weights.limits import repacked
from restride._weights.passes import (
    WEIGHTS,
    Laid,
    Memories,
    Part,
    Passes,
    extents_of,
    has_overall_field,
    sizes_of,
    storage,
)
from restride._weights.schemes.declaration import INT32, ZERO, Layer, Scheme, Tensor, affine
from restride._weights.schemes.integers import G_IDX, NF4_OFFSET, NF4_STATE


class NeedsExaminingError(Exception):
    """No kernel checks what this job would take for granted."""


@dataclass(frozen=True, eq=False)
class ReadTask(Task):
    arrays: tuple[str, ...]
    src: Scheme
    dst: Scheme | DType
    k: int | None
    stated: tuple[int, ...] | None
    """The weight's shape, if a tensor says that."""
    allows_overflow: bool
    """A zero point of all ones that is stored less 1 stands for one more."""
    examined: tuple[Layer, Layer] | None = None
    """Once all has been checked on the host: the layer as it is read, and as it is written."""

    is_exact = True

    def describe(self, types: Types, sizes: Sequence[int]) -> Job:
        specs, dst = {name: each.spec for name, each in types.items()}, self.dst
        if self.examined:
            src, (layer, written) = self.src, self.examined
        else:
            layer = written = measure(specs, src := variant(specs, self.src), self.k, self.stated)
            if isinstance(dst, Scheme):
                written = repacked(layer, src, dst, has_zero_points=False)
            if isinstance(dst, Scheme) and depends_on_zero_points(layer, src, dst):
                raise NeedsExaminingError
        source = _Source(Passes(types), layer, src, self)
        if not isinstance(dst, Scheme):
            source.dequantize(dst)
        elif not dst.hold:
            source.duplicate()
        elif _has_same_fields(layer, src, written, dst):
            source.rearrange(written, dst)
        else:
            source.transcode(written, dst)
        return source.passes.job()


def depends_on_zero_points(layer: Layer, src: Scheme, dst: Scheme) -> bool:
    """Whether the result has other tensors or dtypes if all are in the middle."""
    if ZERO not in src.holders or src.holders[ZERO].key in layer.absent:
        return False
    with_them, without = (repacked(layer, src, dst, has_zero_points=each) for each in (True, False))
    return with_them != without


def _has_same_fields(layer: Layer, src: Scheme, written: Layer, dst: Scheme) -> bool:
    def meaning(layer: Layer, scheme: Scheme) -> object:
        kinds = {
            name: tensor.element(layer).kind if name == ZERO else tensor.element(layer)
            for name, tensor in scheme.holders.items()
        }
        return (
            scheme.terms,
            scheme.levels,
            scheme.block_rows,
            layer.group,
            kinds,
            scheme.codes.field.record[0],
        )

    return meaning(layer, src) == meaning(written, dst) and not src.codes.field.record[0]


def _unscaled(fields: Fields) -> Terms:
    return Terms(const(1, F32))


def _with_zero_points_less_1(fields: Fields) -> Terms:
    return Terms(fields.scale, fields.zero + 1)


class _Source:
    def __init__(self, passes: Passes, layer: Layer, scheme: Scheme, task: ReadTask) -> None:
        self.passes, self._layer, self._scheme, self._task = passes, layer, scheme, task
        self._has_g_idx = G_IDX in scheme.keys and G_IDX not in layer.absent

    def dequantize(self, dtype: DType) -> None:
        passes, layer, scheme, stated = self.passes, self._layer, self._scheme, self._task.stated
        shape = stated if stated and NF4_STATE in scheme.keys else (*layer.stack, layer.n, layer.k)
        result = passes.result(WEIGHTS, ArraySpec.dense(shape, dtype))
        bound, extents = Memories(), extents_of(layer, scheme)
        if self._can_read_in_columns():
            src = self._in_columns(bound)
        else:
            self._check_usual_order(result)
            if self._suits_tiles():
                self._dequantize_in_tiles(result.shaped((layer.experts, layer.n, layer.k)))
                return
            src = bound.reading(passes, layer, scheme, self._in_rows())
        dst = bound.slot(Slot(WEIGHTS, dtype), result, layer.experts * layer.n, DST)
        rounds_products = scheme.rounds_products and dtype == layer.scale_dtype and dtype.bits == 16
        passes.sweep(Decode(src, dst, src.part(extents), rounds_products), bound, extents, dtype)

    def _suits_tiles(self) -> bool:
        """A CPU is twice as quick to look up a group's few values, even if whole words must be transposed first."""
        layer, scheme = self._layer, self._scheme
        packs_inputs = "n" not in scheme.codes.layout
        looks_up = packs_inputs and scheme.code_bits <= 4 and layer.k % 32 == layer.group % 32 == 0
        return scheme.terms is affine and scheme.code_bits != 3 and (self.passes.are_on_gpu or not looks_up)

    def _can_read_in_columns(self) -> bool:
        layer = self._layer
        return (
            self.passes.are_on_gpu
            and self._scheme.method == "gptq"
            and not self._task.examined
            and layer.k % 32 == layer.n % 8 == layer.group % 8 == 0
            and ceil_div(layer.k, layer.group) == layer.groups
            and layer.n * layer.groups < 1 << 30
        )

    def _in_columns(self, bound: Memories) -> StoredFields:
        """All fields are read where they lie, after one short pass for all checks, as launches are what takes time."""
        passes, layer, scheme, checked = self.passes, self._layer, self._scheme, Memories()
        parts = {tensor.key: passes.given(tensor.key) for tensor in scheme.holders.values()}
        zeros, zero_points, g_idx = scheme.holders[ZERO], None, None
        if scheme.zero_offset and not self._task.allows_overflow:
            zero_points = checked.slot(Slot(ZERO, zeros.field.dtype), parts[zeros.key], layer.experts)
        if self._has_g_idx:
            g_idx = checked.slot(Slot(G_IDX, INT32), passes.given(G_IDX, dtype=INT32), layer.experts)
        if zero_points or g_idx:
            passes.sweep(Verify(zero_points, g_idx), checked, extents_of(layer, scheme))
        src = bound.reading(passes, layer, scheme, parts, in_columns=True)
        return src._replace(terms=_with_zero_points_less_1) if scheme.zero_offset else src

    def _dequantize_in_tiles(self, result: Part) -> None:
        """This is what `convert` does with a Quant, and it transposes on the way."""
        layer, scheme, zeros = self._layer, self._scheme, self._scheme.holders[ZERO]
        codes, scales = self._laid(scheme.codes), self._per_group(scheme.scales)
        zero_points: Part | int = int(zeros.default or 0)
        if zeros.key not in layer.absent and zeros.element(layer).bits >= 8 and not zeros.container:
            zero_points = self._per_group(zeros)
        elif zeros.key not in layer.absent:
            # In the order of the scales, so that one offset finds both.
            experts, n, groups = sizes_of(zeros, layer, scheme).values()
            dtype = DTYPES["uint16"] if scheme.code_bits == 8 else UINT8
            steps = tuple(stride // scales.spec.dtype.size * dtype.size for stride in scales.spec.strides)
            zero_points = self.passes.temporary((experts, n, groups), dtype)
            zero_points = zero_points._replace(spec=zero_points.spec._replace(strides=steps))
            self._move(zeros, Laid.array(zero_points))
        self.passes.convert(
            codes.part, codes.storage, result, storage("ENK", result.spec.dtype), sizes_of(scheme.codes, layer, scheme),
            {SRC_SCALE: scales, SRC_ZERO_POINT: zero_points}, {"E": 1, "N": 1, "K": layer.group},
        )  # fmt: skip

    def duplicate(self) -> None:
        for key in self._task.arrays:
            if key != NF4_OFFSET:
                part = self.passes.given(key, 1)
                self.passes.copy(part, self.passes.result(key, part.spec))

    def rearrange(self, written: Layer, dst: Scheme) -> None:
        """Each field moves to its new layout."""
        passes, layer, scheme = self.passes, self._layer, self._scheme
        results = self._results(written, dst)
        for tensor in sorted(
            filter(lambda each: each.fields, dst.present(written)), key=lambda each: each.field.name != ZERO
        ):
            own, target = (
                scheme.holders[tensor.field.name],
                Laid.of(results[tensor.key], tensor, written, dst),
            )
            if own.key in layer.absent:
                sizes = sizes_of(own, layer, scheme)
                passes.move(
                    Laid.array(passes.repeated(int(own.default or 0), tuple(sizes.values()))), target, sizes
                )
            else:
                self._move(own, target, dst)

    def transcode(self, written: Layer, dst: Scheme) -> None:
        passes, layer, scheme, bound = self.passes, self._layer, self._scheme, Memories()
        results, rows, extents = self._results(written, dst), self._in_rows(), extents_of(layer, scheme)
        src = bound.reading(passes, layer, scheme, rows)
        span = math.gcd(src.part(extents), written.group, 32)
        if dst.code_bits < 8 and (span % 8 or layer.k % written.group):
            raise ArgumentError(
                f"{scheme.keys[0]} has groups of {layer.group} in K = {layer.k}, which {dst.name} cannot take from it"
            )
        largest = None
        if has_overall_field(dst) and not has_overall_field(scheme):
            largest = bound.peak_slot(passes.overall_peak(self._used_scales(rows), is_checked=False))
        assert dst.hold
        extents = extents._replace(new_blocks=extents_of(written, dst))
        with passes.written_in_rows(written, dst, results) as parts:
            writing = WrittenFields(bound.reading(passes, written, dst, parts), dst.hold)
            bound.parts[FAULT] = passes.result(FAULT, ArraySpec.dense((2,), INT32))
            passes.sweep(Transcode(src, span, writing, largest), bound, extents)

    def _used_scales(self, rows: Mapping[str, Part]) -> Part:
        """Those of groups that are all zeros count as 0."""
        layer, bound, extents = self._layer, Memories(), extents_of(self._layer, self._scheme)
        src = bound.reading(self.passes, layer, self._scheme, rows)
        found = self.passes.temporary((layer.experts, layer.n, layer.groups), FLOAT32)
        scales = bound.slot(Slot("used", FLOAT32, GROUP), found, layer.experts * layer.n)
        self.passes.sweep(Transcode(src, layer.group, None, scales), bound, extents)
        return found

    def _results(self, written: Layer, dst: Scheme) -> dict[str, Part]:
        results = self.passes.results_for(written, dst)
        self._check_usual_order(results[dst.codes.key])
        is_kept = self._task.examined and self._has_g_idx and G_IDX in results
        self.passes.write_facts(written, results, self.passes.given(G_IDX) if is_kept else None)
        return results

    def _laid(self, tensor: Tensor) -> Laid:
        if tensor.field.dtype.bits == 3:
            return self._3_bit_zero_points(tensor)
        part = self.passes.given(tensor.key, tensor.element(self._layer).size)
        return Laid.of(part, tensor, self._layer, self._scheme)

    def _3_bit_zero_points(self, tensor: Tensor) -> Laid:
        """No layout says where they are, but a sweep reads them as it would the codes of G rows of N weights."""
        passes, layer, bound = self.passes, self._layer, Memories()
        rows = layer.experts * layer.groups
        codes = bound.slot(Slot("q", tensor.field.dtype), passes.given(tensor.key), rows)
        unpacked = passes.temporary((layer.experts, layer.groups, layer.n), UINT8)
        src, extents = StoredFields((codes,), codes.dtype, _unscaled), Extents(1, rows, layer.n, layer.n, 1)
        passes.sweep(
            Decode(src, bound.slot(Slot(ZERO, UINT8), unpacked, rows, DST), src.part(extents)), bound, extents
        )
        return Laid(unpacked, storage("EKN", UINT8), self._scheme.zero_offset)

    def _per_group(self, tensor: Tensor) -> Part:
        """An array that is not packed, as [E, N, G]."""
        dtype, sizes = tensor.element(self._layer), sizes_of(tensor, self._layer, self._scheme)
        experts, n, groups = sizes.values()
        steps = (n * groups, groups, 1) if tensor.lies_in_rows else (n * groups, 1, n)
        spec = ArraySpec((experts, n, groups), tuple(dtype.size * step for step in steps), dtype)
        return self.passes.given(tensor.key, dtype.size)._replace(spec=spec)

    def _move(self, tensor: Tensor, target: Laid, dst: Scheme | None = None) -> None:
        """A zero point that is in doubt, or that `dst` cannot hold, sets the alarm."""
        scheme, accepts = self._scheme, None
        if (
            tensor.field.name == ZERO
            and not self._task.examined
            and (scheme.zero_offset or target.zero_offset)
        ):
            lowest, highest = (dst or scheme).zero_point_range
            accepts = lowest, min(highest, (1 << scheme.code_bits) - (not self._task.allows_overflow))
        self.passes.move(self._laid(tensor), target, sizes_of(tensor, self._layer, scheme), accepts)

    def _in_rows(self) -> dict[str, Part]:
        passes, layer, parts = self.passes, self._layer, {}
        for tensor in filter(lambda each: each.fields, self._scheme.present(layer)):
            if tensor.lies_in_rows:
                parts[tensor.key] = passes.given(tensor.key)
            elif tensor is self._scheme.codes and tensor.field.dtype.bits == 3:
                experts, n, words = layer.experts, layer.n, layer.k * 3 // 32
                words_in_rows = parts[tensor.key] = passes.temporary((experts, n, words), INT32)
                given = passes.given(tensor.key).shaped((experts, words, n), INT32)
                passes.convert(given, storage("EKN", INT32), words_in_rows, storage("ENK", INT32), {})
            else:
                room = passes.rows_for(tensor, layer, self._scheme)
                self._move(tensor, room)
                parts[tensor.key] = room.part
        return parts

    def _check_usual_order(self, scrap: Part) -> None:
        """Only the alarm matters, so the differences go into a result that a later pass overwrites."""
        passes, usual = self.passes, usual_order(self._layer).reshape(-1)
        if not self._has_g_idx or self._task.examined:
            return
        if usual[-1] != self._layer.groups - 1:
            raise NeedsExaminingError
        g_idx = passes.given(G_IDX, 1).shaped(usual.shape)
        unused = (
            scrap.shaped(usual.shape, UINT8)
            if scrap.spec.nbytes >= usual.size
            else passes.temporary(usual.shape, UINT8)
        )
        passes.convert(
            g_idx, storage("K", g_idx.spec.dtype), unused, storage("K", UINT8), {},
            {SRC_ZERO_POINT: passes.constant(usual)}, {"K": 1}, accepts=(0, 0),
        )  # fmt: skip
