"""The jobs that read a quantised layer: into floats, or into another scheme.

They take for granted what nearly all layers have: a g_idx that only counts the groups, and zero points that the
result can hold. Kernels check that on the way, and set the alarm if it is not so; `examining` then takes a look.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from restride._base.dtypes import FLOAT16, UINT8, DType
from restride._describe.job import Job
from restride._describe.placement import ArraySpec
from restride._describe.rule import SRC_SCALE, SRC_ZERO_POINT
from restride._format.groups import MIDDLE_CODE, WEIGHTS
from restride._plan import Task, Types
from restride._weights.layer import Layer, block_of, measure
from restride._weights.limits import check_holds
from restride._weights.passes import Part, Passes, in_records
from restride._weights.schemes import BLOCKS, G_IDX, QWEIGHT, QZEROS, SCALES, Scheme, storage

ZERO_POINTS = "zero points"
"""In place of qzeros, once those have been examined: a byte for each, as they are meant."""
AMBIGUOUS = 16
"""The zero point that gptq's stored 15 stands for, unless it is a 0 that wrapped round."""


class NeedsExaminingError(Exception):
    """No kernel checks what this job would take for granted."""


@dataclass(frozen=True, eq=False)
class ReadTask(Task):
    arrays: tuple[str, ...]
    src: Scheme
    dst: Scheme | DType
    k: int | None
    allows_16: bool
    examined: Layer | None = None
    """Once all has been checked on the host."""
    is_spread: bool = False
    """The scales and the zero points have been repeated for each input, as groups that are scattered need."""

    is_exact = True

    def describe(self, types: Types, sizes: Sequence[int]) -> Job:
        src, passes = self.src, Passes(types)
        layer = self.examined or measure({name: each.spec for name, each in types.items()}, src, self.k)
        if isinstance(self.dst, Scheme):
            check_holds(layer, src, self.dst)
            results = passes.results_for(layer, self.dst)
        else:
            results = {WEIGHTS: passes.result(WEIGHTS, ArraySpec.dense((layer.n, layer.k), self.dst))}
        if layer.has_g_idx and not self.examined:
            _check_usual_order(passes, layer, next(iter(results.values())))
        if src.records:
            parts = in_records(passes.given(BLOCKS, FLOAT16.size), src)
        else:
            scales = passes.given(SCALES, layer.scale_dtype.size)
            if not self.is_spread:
                scales = scales._replace(spec=layer.per_group(src, layer.scale_dtype))
            parts = {QWEIGHT: passes.given(QWEIGHT), SCALES: scales}
        if isinstance(self.dst, Scheme):
            self._repack(passes, layer, parts, self.dst, results)
        else:
            self._dequantize(passes, layer, parts, results[WEIGHTS])
        return passes.job()

    @property
    def _highest_zero_point(self) -> int:
        return AMBIGUOUS if self.allows_16 else AMBIGUOUS - 1

    @property
    def _one_zero_point(self) -> int:
        """That of a layer without qzeros."""
        return self.src.records.zero_point if self.src.records else MIDDLE_CODE

    def _dequantize(self, passes: Passes, layer: Layer, parts: dict[str, Part], result: Part) -> None:
        src = self.src
        zero_points: Part | int = self._one_zero_point
        if ZERO_POINTS in self.arrays:
            zero_points = passes.given(ZERO_POINTS)
        elif QZEROS in self.arrays:
            zero_points = self._unpacked(
                passes, layer, (0, self._highest_zero_point) if src.zero_offset else None
            )
        block = block_of(src, 1 if self.is_spread else layer.group)
        passes.convert(
            parts[QWEIGHT], src.codes_storage(layer.group), result, storage("NK", result.spec.dtype), layer.sizes,
            {SRC_SCALE: parts[SCALES], SRC_ZERO_POINT: zero_points}, block,
        )  # fmt: skip

    def _repack(
        self, passes: Passes, layer: Layer, parts: dict[str, Part], dst: Scheme, results: dict[str, Part]
    ) -> None:
        src = self.src
        if dst.records and layer.scale_dtype != FLOAT16 and not self.examined:
            raise NeedsExaminingError
        lowest, highest = dst.zero_point_range
        highest = min(highest, self._highest_zero_point)
        if QZEROS in self.arrays and dst.records:
            self._unpacked(passes, layer, (lowest, highest))
        elif QZEROS in self.arrays:
            is_shifted = src.zero_offset or dst.zero_offset
            accepts = (lowest - dst.zero_offset, highest - dst.zero_offset) if is_shifted else None
            passes.convert(
                passes.given(QZEROS), src.zero_points_storage, results[QZEROS], dst.zero_points_storage,
                layer.group_sizes, {SRC_ZERO_POINT: dst.zero_offset - src.zero_offset}, accepts=accepts,
            )  # fmt: skip
        elif not dst.records:
            shape = layer.per_group(src, UINT8).shape
            meant = (
                passes.given(ZERO_POINTS)
                if ZERO_POINTS in self.arrays
                else passes.repeated(self._one_zero_point, shape)
            )
            passes.write_zero_points(meant, layer, src, dst, results[QZEROS])
        passes.convert(
            parts[QWEIGHT],
            src.codes_storage(layer.group),
            results[QWEIGHT],
            dst.codes_storage(layer.group),
            layer.sizes,
        )
        scales = storage(src.scales, layer.scale_dtype), storage(dst.scales, results[SCALES].spec.dtype)
        passes.convert(parts[SCALES], scales[0], results[SCALES], scales[1], {})
        if dst.has_g_idx:
            is_given = self.examined and layer.has_g_idx
            passes.write_g_idx(
                passes.given(G_IDX) if is_given else passes.constant(layer.usual_order()), results
            )

    def _unpacked(self, passes: Passes, layer: Layer, accepts: tuple[int, int] | None) -> Part:
        src, meant = self.src, passes.temporary(layer.per_group(self.src, UINT8))
        passes.convert(
            passes.given(QZEROS), src.zero_points_storage, meant, storage(src.scales, UINT8), layer.group_sizes,
            {SRC_ZERO_POINT: -src.zero_offset}, accepts=accepts,
        )  # fmt: skip
        return meant


def _check_usual_order(passes: Passes, layer: Layer, scrap: Part) -> None:
    """Only the alarm matters, so the differences go into a result that a later pass overwrites."""
    usual = layer.usual_order()
    if usual[-1] != layer.groups - 1:
        raise NeedsExaminingError
    g_idx, spec = passes.given(G_IDX), ArraySpec.dense((layer.k,), UINT8)
    unused = scrap._replace(spec=spec) if scrap.spec.nbytes >= spec.nbytes else passes.temporary(spec)
    operands = {SRC_ZERO_POINT: passes.constant(usual)}
    passes.convert(
        g_idx,
        storage("K", g_idx.spec.dtype),
        unused,
        storage("K", UINT8),
        {},
        operands,
        {"K": 1},
        accepts=(0, 0),
    )
