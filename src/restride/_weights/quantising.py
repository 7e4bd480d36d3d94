"""The job that quantises a layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from restride._base.arithmetic import ceil_div
from restride._base.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8, unsigned
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._codegen.lower import GROUPS_PER_ROW, WORD_BYTES
from restride._describe.job import Job
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec, AxisPlacement, Digit, Placement, own_placement
from restride._describe.rule import DST_SCALE, DST_ZERO_POINT, Rule
from restride._describe.work import Work
from restride._format.groups import COMPANIONS, DIVIDE, FOUND_SCALES, WEIGHTS, Codes, Fit, Grouping, Reads
from restride._plan import Task, Types
from restride._runtime.arrays import ArrayType
from restride._weights.layer import Layer, block_of
from restride._weights.limits import check_sizes
from restride._weights.passes import Part, Passes
from restride._weights.schemes import BLOCKS, QWEIGHT, QZEROS, SCALES, Scheme, storage

WHOLE_ROW = -1
"""The group size with which checkpoints ask for one scale for each output."""

_GROUPS_IN_REGISTERS = (32, 64, 128)
_PREFETCH_BYTES = 4 << 10


@dataclass(frozen=True, eq=False)
class QuantizeTask(Task):
    scheme: Scheme
    group: int
    is_symmetric: bool

    arrays = (WEIGHTS,)
    is_exact = True

    def describe(self, types: Types, sizes: Sequence[int]) -> Job:
        scheme, passes, w = self.scheme, Passes(types), Part(WEIGHTS, types[WEIGHTS].spec)
        layer = self._layer(w.spec)
        fit = scheme.records or (Fit.SYMMETRIC if self.is_symmetric else Fit.ASYMMETRIC)
        key = Grouping(
            w.spec.dtype, fit, layer.scale_dtype, None, _reads(types[WEIGHTS], layer), w.spec.byte_swapped
        )
        results = passes.results_for(layer, scheme)
        is_one_pass = _fits_in_registers(key, layer, w.spec)
        has_companions = fit is Fit.ASYMMETRIC or (fit.quantiser != DIVIDE and not is_one_pass)
        companions = layer.per_group(scheme, FLOAT32 if scheme.records else UINT8)
        parts = {SRC: None, WEIGHTS: w, COMPANIONS: passes.temporary(companions) if has_companions else None}
        zero_points = parts[COMPANIONS] if fit is Fit.ASYMMETRIC else None
        values = _values(layer, scheme, w.spec)
        if is_one_pass:
            codes = results[BLOCKS if scheme.records else QWEIGHT]
            passes.add(
                _codes_work(key, layer, scheme), {**parts, DST: codes, FOUND_SCALES: results[SCALES]}, values
            )
        else:
            passes.add(
                _scales_work(key, layer, scheme, results[SCALES].spec),
                {**parts, DST: results[SCALES]},
                values,
            )
            operands: Mapping[str, Part | int] = {
                DST_SCALE: (scheme.records and parts[COMPANIONS]) or results[SCALES],
                DST_ZERO_POINT: zero_points or fit.zero_point,
            }
            passes.convert(
                w, storage("NK", w.spec.dtype), results[QWEIGHT], replace(scheme.codes_storage(layer.group), fill=0),
                layer.sizes, operands, block_of(scheme, layer.group), quantiser=fit.quantiser,
            )  # fmt: skip
        if not scheme.records:
            zero_points = zero_points or passes.repeated(fit.zero_point, companions.shape)
            passes.write_zero_points(zero_points, layer, scheme, scheme, results[QZEROS])
        if scheme.has_g_idx:
            passes.write_g_idx(passes.constant(layer.usual_order()), results)
        return passes.job()

    def _layer(self, w: ArraySpec) -> Layer:
        scheme = self.scheme
        if w.dtype.kind != "float":
            raise ArgumentTypeError(f"w has dtype {w.dtype}, but must hold floats")
        if len(w.shape) != 2 or 0 in w.shape:
            raise ArgumentError(
                f"w has shape {w.shape}, but must be [N outputs, K inputs], neither of them 0"
            )
        if self.group < 1 and self.group != WHOLE_ROW:
            raise ArgumentError(
                f"group is {self.group}, but must be at least 1, or {WHOLE_ROW} for a whole row"
            )
        n, k = w.shape
        group = k if self.group == WHOLE_ROW else self.group
        check_sizes("w", n, k, group, scheme, may_be_ragged=False)
        if scheme.records and not self.is_symmetric:
            raise ArgumentError(
                f"{scheme.name} has no zero points, so it is always symmetric; leave out symmetric"
            )
        scale_dtype = scheme.scale_dtype or (w.dtype if w.dtype in (FLOAT16, BFLOAT16) else FLOAT32)
        return Layer(n, k, group, ceil_div(k, group), scale_dtype)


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
        and layer.n * layer.groups < 1 << 30
    )


def _values(layer: Layer, scheme: Scheme, w: ArraySpec) -> dict[str, int]:
    is_transposed = scheme.scales == "GN"
    return {
        **GROUPS_PER_ROW.arguments(layer.groups),
        "group": layer.group,
        "columns": layer.k,
        "row_stride": w.strides[0],
        "stride": w.strides[1],
        "slots_per_row": 1 if is_transposed else layer.groups,
        "slots_per_group": layer.n if is_transposed else 1,
        # A tile of a transpose goes on in the next row.
        "ahead": w.strides[0] if is_transposed else _PREFETCH_BYTES,
    }


def _scales_work(key: Grouping, layer: Layer, scheme: Scheme, scales: ArraySpec) -> Work:
    size, bits = key.patch_bytes, unsigned(key.scale_dtype.bits)
    source = _placement({"N": (layer.n, layer.groups * size), "G": (layer.groups, size)}, size)
    target = _placement(
        dict(zip(scheme.scales, zip(scales.shape, scales.strides, strict=True), strict=True)), size
    )
    return Work(
        layer.group_sizes,
        Rule(bits, bits, loader=key),
        target,
        {SRC: source},
        layer.n * layer.k * key.dtype.size,
    )


def _codes_work(key: Grouping, layer: Layer, scheme: Scheme) -> Work:
    """The codes of a group leave the loader packed, and move on in the widest pieces that the scheme keeps together.

    So gptq, whose int32 hold 8 inputs each, is a transpose of int32, and a GGUF record is 9 or 17 halves.
    """
    stored, (n, _, group, groups, *_) = scheme.codes_storage(layer.group), layer
    fastest = stored.layout.pieces[-1]
    are_apart = fastest.axis != "K"
    key = key._replace(
        codes=Codes(
            group, scheme.code_dtype, 1 if are_apart else fastest.step, bool(scheme.records), are_apart
        )
    )
    patch = key.patch_bytes
    if are_apart:
        rule = Rule(
            scheme.code_dtype, scheme.code_dtype, src_packing=stored.packing, dst_packing=stored.packing
        )
        count, target = group, own_placement(stored, layer.sizes)
    else:
        rule = Rule(piece := unsigned(16 if scheme.records else 32), piece)
        count = (scheme.record_bytes if scheme.records else group // scheme.code_dtype.per_byte) // piece.size
        layout = "KN" if stored.axes[0] == "K" else "NK"
        target = own_placement(storage(layout, piece), {"N": n, "K": groups * count})

    def by_group(within: int, between: int) -> Placement:
        along_k = AxisPlacement((Digit(1, count, within), Digit(count, groups, between)))
        return replace(target, axes={"N": AxisPlacement((Digit(1, n, groups * between),)), "K": along_k})

    # A track that only groups move keeps their loop apart from those within a group.
    inputs = {SRC: by_group(rule.src.size, patch), "group": by_group(0, 1)}
    return Work(
        {"N": n, "K": groups * count}, replace(rule, loader=key), target, inputs, n * layer.k * key.dtype.size
    )


def _placement(axes: Mapping[str, tuple[int, int]], size: int) -> Placement:
    return Placement({name: AxisPlacement((Digit(1, *pair),)) for name, pair in axes.items()}, size)
