"""The job that quantises a layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from restride._base.arithmetic import ceil_div
from restride._base.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._codegen.lower.records import Encode, Slot, Statistic
from restride._describe.job import Job
from restride._describe.placement import ArraySpec
from restride._plan import Task, Types
from restride._weights.limits import absent_when_written, check_sizes
from restride._weights.passes import (
    WEIGHTS,
    Laid,
    Memories,
    Part,
    Passes,
    extents_of,
    has_overall_field,
    sizes_of,
)
from restride._weights.schemes import SCHEMES
from restride._weights.schemes.declaration import WHOLE, Layer, Scheme, plain
from restride._weights.tiles import quantise_in_tiles, suits_tiles

PEAK = "overall peak"
"""An array of the caller's that stands in for the tensor's largest magnitude."""


@dataclass(frozen=True, eq=False)
class QuantizeTask(Task):
    scheme: Scheme
    group: int
    is_symmetric: bool
    arrays: tuple[str, ...] = (WEIGHTS,)

    is_exact = True

    def describe(self, types: Types, sizes: Sequence[int]) -> Job:
        scheme, passes = self.scheme, Passes(types)
        layer = self.layer(types[WEIGHTS].spec)
        results = passes.results_for(layer, scheme)
        is_tiled = types[WEIGHTS].device is None and suits_tiles(layer, scheme)
        # Codes that do not fill the bytes of their groups are packed by a pass of their own.
        are_loose = scheme.code_bits < 8 and (layer.group % 8 or layer.k % layer.group)
        swept, parts, key = scheme, dict(results), scheme.codes.key
        if is_tiled or are_loose:
            codes = plain(key, "q", UINT8 if are_loose else scheme.codes.field.dtype)
            swept = replace(scheme, tensors=[codes, *scheme.tensors[1:]])
        if are_loose:
            parts[key] = passes.temporary((layer.experts, layer.n, layer.k), UINT8)
        with passes.written_in_rows(layer, swept, parts, checks_zero_points=not self.is_symmetric) as rows:
            encode = self._encode(passes, bound := Memories(), types[WEIGHTS].spec, layer, swept, rows)
            if is_tiled:
                quantise_in_tiles(passes, encode, bound, layer, scheme, results[key])
            else:
                passes.sweep(encode, bound, extents_of(layer, scheme))
        if are_loose:
            packed = Laid.of(results[key], scheme.codes, layer, scheme)
            passes.move(Laid.array(parts[key]), packed, sizes_of(scheme.codes, layer, scheme))
        passes.write_facts(layer, results)
        return passes.job()

    def check_options(self) -> None:
        scheme = self.scheme
        if not scheme.rounding:
            written = ", ".join(name for name, each in SCHEMES.items() if each.rounding)
            raise ArgumentError(
                f"restride reads {scheme.name}, but does not quantise to it; choose from {written}"
            )
        if not (self.is_symmetric or scheme.asymmetric or "bias" in scheme.holders):
            raise ArgumentError(f"{scheme.name} has no zero points, so it is always symmetric")
        if self.group < 1 and self.group != WHOLE:
            raise ArgumentError(f"group is {self.group}, but must be at least 1, or {WHOLE} for a whole row")

    def layer(self, w: ArraySpec) -> Layer:
        """Every check is made here."""
        scheme = self.scheme
        self.check_options()
        if w.dtype.kind != "float" or w.dtype.bits < 8 or not w.dtype.has_sign:
            raise ArgumentTypeError(f"w has dtype {w.dtype}, but must hold signed floats of 8 bits or more")
        if len(w.shape) not in (2, 3) or 0 in w.shape:
            raise ArgumentError(
                f"w has shape {w.shape}, but must be [N outputs, K inputs] or [E experts, N, K], none of them 0"
            )
        *stack, n, k = w.shape
        group = k if self.group == WHOLE else self.group
        scale_dtype = scheme.scale_dtype or (w.dtype if w.dtype in (FLOAT16, BFLOAT16) else FLOAT32)
        absent = absent_when_written(scheme, has_zero_points=not self.is_symmetric)
        layer = Layer(tuple(stack), n, k, group, ceil_div(k, group), scale_dtype, absent)
        check_sizes("w", layer, scheme)
        return layer

    def _encode(
        self,
        passes: Passes,
        bound: Memories,
        given: ArraySpec,
        layer: Layer,
        scheme: Scheme,
        rows: Mapping[str, Part],
    ) -> Encode:
        rounding = scheme.rounding if self.is_symmetric or not scheme.asymmetric else scheme.asymmetric
        assert rounding
        is_narrow = given.dtype.bits == 16 and (
            rounding.statistic is not Statistic.FIRST_PEAK or layer.group <= 1 << 15
        )
        w = passes.given(WEIGHTS, dtype=given.dtype if is_narrow else FLOAT32).shaped(
            (layer.experts, layer.n, layer.k)
        )
        has_one_scale, overall, is_checked = scheme.block_rows == WHOLE, None, True
        if has_overall_field(scheme) and PEAK in self.arrays:
            overall = bound.peak_slot(passes.given(PEAK, 1))
        elif has_overall_field(scheme) or has_one_scale:
            # The peak alone tells whether such scales overflow, so the call can return once it is known.
            peak = passes.overall_peak(w, is_checked=True, least=rounding.least_peak(w.spec.dtype))
            overall, is_checked = bound.peak_slot(peak), False
        dst = bound.reading(passes, layer, scheme, rows)
        src = bound.slot(Slot("w", w.spec.dtype), w, layer.experts * layer.n)
        return Encode(src, dst, rounding, overall, has_one_scale, is_checked)
