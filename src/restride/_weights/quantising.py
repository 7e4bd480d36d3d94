"""The job that quantises a layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from restride._base.arithmetic import ceil_div
from restride._base.dtypes import BFLOAT16, FLOAT16, FLOAT32
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._codegen.lower.records import Encode, Rounding, Slot
from restride._describe.job import Job
from restride._describe.placement import ArraySpec
from restride._format.groups import WEIGHTS, Fit
from restride._plan import Task, Types
from restride._weights.limits import absent_when_written, check_sizes
from restride._weights.passes import Memories, Part, Passes, extents_of, has_overall_field
from restride._weights.schemes import SCHEMES
from restride._weights.schemes.declaration import WHOLE, Layer, Scheme
from restride._weights.tiles import quantise_in_tiles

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
        rounding = scheme.rounding if self.is_symmetric or not scheme.asymmetric else scheme.asymmetric
        if isinstance(rounding, Fit):
            quantise_in_tiles(passes, types[WEIGHTS], layer, scheme, rounding, results)
        elif rounding:
            self._sweep(passes, types[WEIGHTS].spec, layer, rounding, results)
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
        if group % 8 and isinstance(scheme.rounding, Rounding) and scheme.code_bits < 8:
            raise ArgumentError(f"w cannot have groups of {group} in {scheme.name}; give a multiple of 8")
        return layer

    def _sweep(
        self, passes: Passes, given: ArraySpec, layer: Layer, rounding: Rounding, results: Mapping[str, Part]
    ) -> None:
        scheme, bound = self.scheme, Memories()
        dtype = given.dtype if given.dtype.bits == 16 else FLOAT32
        w = passes.given(WEIGHTS, dtype=dtype).shaped((layer.experts, layer.n, layer.k))
        has_one_scale, overall, is_checked = scheme.block_rows == WHOLE, None, True
        if has_overall_field(scheme) and PEAK in self.arrays:
            overall = bound.peak_slot(passes.given(PEAK, 1))
        elif has_overall_field(scheme) or has_one_scale:
            # Such scales cannot overflow, so the call can return once the peak is known to be finite.
            overall, is_checked = bound.peak_slot(passes.overall_peak(w, is_checked=True)), False

        with passes.written_in_rows(layer, scheme, results) as parts:
            dst = bound.reading(passes, layer, scheme, parts)
            src = bound.slot(Slot("w", dtype), w, layer.experts * layer.n)
            encode = Encode(src, dst, rounding, overall, has_one_scale, is_checked)
            passes.sweep(encode, bound, extents_of(layer, scheme))
