"""Quantising within the tiles of `convert`, which can transpose the codes on their way out.

A loader makes the source of such a pass: for each group of weights, a patch with its codes. A stack of experts is
one tall weight to it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from restride._base.dtypes import FLOAT16, FLOAT32, UINT8, DType, unsigned
from restride._codegen.lower import GROUPS_PER_ROW, WORD_BYTES
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec, AxisPlacement, Digit, Placement, own_placement
from restride._describe.rule import DST_SCALE, DST_ZERO_POINT, Rule
from restride._describe.work import Work
from restride._format.groups import COMPANIONS, DIVIDE, FOUND_SCALES, WEIGHTS, Codes, Fit, Grouping, Reads
from restride._format.storage import Storage
from restride._runtime.arrays import ArrayType
from restride._weights.passes import Laid, Part, Passes, sizes_of, storage
from restride._weights.schemes.declaration import ZERO, Layer, Scheme

_GROUPS_IN_REGISTERS = (32, 64, 128)
_PREFETCH_BYTES = 4 << 10


def quantise_in_tiles(
    passes: Passes, given: ArrayType, layer: Layer, scheme: Scheme, fit: Fit, results: Mapping[str, Part]
) -> None:
    w, record = Part(WEIGHTS, given.spec), scheme.codes.field.record[1]
    if layer.stack:
        w = passes.given(WEIGHTS).shaped((layer.experts * layer.n, layer.k))
        given = given._replace(spec=w.spec, misalignment=0)
    scale_dtype = FLOAT16 if record else layer.scale_dtype
    key = Grouping(w.spec.dtype, fit, scale_dtype, None, _reads(given, layer), w.spec.byte_swapped)
    is_one_pass, is_transposed = _fits_in_registers(key, layer, w.spec), not scheme.scales.lies_in_rows

    def per_group(dtype: DType, part: Part | None = None, step: int = 0) -> Part:
        """As [E, N, G], in the order in which the loader stores them."""
        shape, size = (layer.experts, layer.n, layer.groups), step or dtype.size
        steps = (
            (layer.n, 1, layer.experts * layer.n)
            if is_transposed
            else (layer.n * layer.groups, layer.groups, 1)
        )
        spec = ArraySpec(shape, tuple(size * each for each in steps), dtype)
        return (part or passes.temporary(shape, dtype))._replace(spec=spec)

    are_moved = is_transposed and layer.experts > 1
    scales = per_group(scale_dtype, None if are_moved else results[scheme.scales.key], record)
    has_companions = fit is Fit.ASYMMETRIC or (fit.quantiser != DIVIDE and not is_one_pass)
    companions = per_group(FLOAT32 if record else UINT8) if has_companions else None
    zero_points = companions if fit is Fit.ASYMMETRIC else None
    codes, values = (
        _codes(results[scheme.codes.key], layer, scheme),
        _values(layer, w.spec, is_transposed=is_transposed),
    )
    parts = {SRC: None, WEIGHTS: w, COMPANIONS: companions}
    if is_one_pass:
        work = _codes_work(key, layer, codes.storage, record)
        passes.add(work, {**parts, DST: results[scheme.codes.key], FOUND_SCALES: scales}, values)
    else:
        passes.add(_scales_work(key, layer, scales.spec), {**parts, DST: scales}, values)
        operands: Mapping[str, Part | int] = {
            DST_SCALE: companions if record and companions else scales,
            DST_ZERO_POINT: zero_points or fit.zero_point,
        }
        strides = (layer.n * w.spec.strides[0], *w.spec.strides)
        stack = w._replace(spec=w.spec._replace(shape=(layer.experts, layer.n, layer.k), strides=strides))
        passes.convert(
            stack, storage("ENK", w.spec.dtype), codes.part, replace(codes.storage, fill=0),
            {"E": layer.experts, "N": layer.n, "K": layer.k}, operands, {"E": 1, "N": 1, "K": layer.group},
            quantiser=fit.quantiser,
        )  # fmt: skip
    if record:
        return
    zeros, sizes = scheme.holders[ZERO], sizes_of(scheme.scales, layer, scheme)
    passes.move(
        Laid.array(zero_points or passes.repeated(fit.zero_point, scales.spec.shape)),
        Laid.of(results[zeros.key], zeros, layer, scheme),
        sizes,
        scheme.zero_point_range if zero_points and scheme.zero_offset else None,
    )
    if are_moved:
        passes.move(
            Laid.array(scales), Laid.of(results[scheme.scales.key], scheme.scales, layer, scheme), sizes
        )


def _codes(part: Part, layer: Layer, scheme: Scheme) -> Laid:
    field = scheme.codes.fields[-1]
    if not (record := field.record[1]):
        return Laid.of(part, scheme.codes, layer, scheme)
    shape = (layer.experts, layer.n, layer.groups, record - field.offset)
    strides = (layer.n * layer.groups * record, layer.groups * record, record, 1)
    byte, layout = (field.dtype, "ENK32k") if field.dtype.bits == 8 else (UINT8, "ENK16k@1 2k@16")
    return Laid(Part(part.array, ArraySpec(shape, strides, byte), field.offset), storage(layout, field.dtype))


def _reads(w: ArrayType, layer: Layer) -> Reads:
    """On a GPU, every load must be aligned."""
    (row_stride, stride), size = w.spec.strides, w.spec.dtype.size
    if not w.device:
        return Reads.RUNS if stride == size else Reads.ELEMENTS
    if w.misalignment is None or any(offset % size for offset in (w.misalignment, row_stride, stride)):
        return Reads.BYTES
    starts_on_words = not any(each % WORD_BYTES for each in (w.misalignment, row_stride, layer.group * size))
    return Reads.RUNS if stride == size and starts_on_words else Reads.ELEMENTS


def _fits_in_registers(key: Grouping, layer: Layer, w: ArraySpec) -> bool:
    """If not, one pass finds the scales and another quantises."""
    is_plain = w.is_dense and key.reads is Reads.RUNS and not key.is_swapped and w.dtype.bits in (16, 32)
    return (
        is_plain
        and layer.group in _GROUPS_IN_REGISTERS
        and layer.k % layer.group == 0
        and w.shape[0] * layer.groups < 1 << 30
    )


def _values(layer: Layer, w: ArraySpec, *, is_transposed: bool) -> dict[str, int]:
    return {
        **GROUPS_PER_ROW.arguments(layer.groups),
        "group": layer.group,
        "columns": layer.k,
        "row_stride": w.strides[0],
        "stride": w.strides[1],
        "slots_per_row": 1 if is_transposed else layer.groups,
        "slots_per_group": w.shape[0] if is_transposed else 1,
        # A tile of a transpose goes on in the next row.
        "ahead": w.strides[0] if is_transposed else _PREFETCH_BYTES,
    }


def _scales_work(key: Grouping, layer: Layer, scales: ArraySpec) -> Work:
    size, bits, rows = key.patch_bytes, unsigned(key.scale_dtype.bits), layer.experts * layer.n

    def placement(row_stride: int, stride: int) -> Placement:
        digits = {"N": Digit(1, rows, row_stride), "G": Digit(1, layer.groups, stride)}
        order = sorted(digits, key=lambda axis: -digits[axis].stride)
        return Placement({axis: AxisPlacement((digits[axis],)) for axis in order}, size)

    return Work(
        {"N": rows, "G": layer.groups},
        Rule(bits, bits, loader=key),
        placement(*scales.strides[1:]),
        {SRC: placement(layer.groups * size, size)},
        rows * layer.k * key.dtype.size,
    )


def _codes_work(key: Grouping, layer: Layer, stored: Storage, record: int) -> Work:
    """The codes of a group leave the loader packed, and move on in the widest pieces that the scheme keeps together.

    So gptq, whose int32 hold 8 inputs each, is a transpose of int32, and a GGUF record is 9 or 17 halves.
    """
    n, group, groups, dtype = layer.n, layer.group, layer.groups, stored.element
    fastest = stored.layout.pieces[-1]
    are_apart = fastest.axis != "K"
    key = key._replace(codes=Codes(group, dtype, 1 if are_apart else fastest.step, bool(record), are_apart))
    if are_apart:
        rule, count = Rule(dtype, dtype, src_packing=stored.packing, dst_packing=stored.packing), group
    else:
        rule = Rule(piece := unsigned(16 if record else 32), piece)
        count = (record or group // dtype.per_byte) // piece.size
        stored = storage("EKN" if stored.axes[1] == "K" else "ENK", piece)
    sizes = {"E": layer.experts, "N": n, "K": groups * count}
    target = own_placement(stored, sizes)

    def by_group(within: int, between: int) -> Placement:
        axes = {
            "E": AxisPlacement((Digit(1, layer.experts, n * groups * between),)),
            "N": AxisPlacement((Digit(1, n, groups * between),)),
            "K": AxisPlacement((Digit(1, count, within), Digit(count, groups, between))),
        }
        return replace(target, axes=axes)

    # A track that only groups move keeps their loop apart from those within a group.
    inputs = {SRC: by_group(rule.src.size, key.patch_bytes), "group": by_group(0, 1)}
    return Work(
        sizes, replace(rule, loader=key), target, inputs, layer.experts * n * layer.k * key.dtype.size
    )
