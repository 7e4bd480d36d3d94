"""Finding a float weight's scales, on the device that holds it."""

from __future__ import annotations

import numpy as np

from restride._base.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8
from restride._base.errors import ArgumentError
from restride._codegen.lower.scales import MIDDLE_CODE, Fit, Search, scales_schedule
from restride._codegen.lower.schedule import Schedule
from restride._codegen.lower.surfaces import Surfaces
from restride._codegen.target import GpuTarget
from restride._describe.placement import ArraySpec
from restride._describe.rule import Rule
from restride._format.formats import Format
from restride._format.quant import Quant
from restride._plan.routes.ordering import join, queue_for
from restride._plan.routes.route import location
from restride._runtime.cpu import device as cpu
from restride._runtime.cpu import jit
from restride._runtime.gpu import GpuLaunch
from restride.weights._layer import Layer, first_place
from restride.weights._schemes import Scheme
from restride.weights._tensor import Tensor

_GPU_THREADS = 128


class _FoundQuant(Quant):
    """A group of zeros has a scale of 0, which a caller's Quant may not."""

    _is_checked = False


def find_scales(w: Tensor, scheme: Scheme, group: int, *, symmetric: bool) -> tuple[Layer, Quant]:
    """The weight with the scales to be stored, and the quant that turns it into codes."""
    fit = scheme.records.fit if scheme.records else Fit.SYMMETRIC if symmetric else Fit.ASYMMETRIC
    scale_dtype = scheme.scale_dtype or (w.dtype if w.dtype in (FLOAT16, BFLOAT16) else FLOAT32)
    search = Search(w.spec, group, fit, scale_dtype, is_transposed=scheme.scales == "GN")
    found = w.new((search.nbytes,), UINT8, zeroed=True)
    _run(search, w, found)
    scales = found.window(search.scales, search.scales_offset)
    companions = found.window(search.companions, search.companions_offset)
    if found.window(ArraySpec.dense((1,), UINT8)).on_host().item():
        raise _fault(scales, scheme)

    zero_point = scheme.records.zero_point if scheme.records else MIDDLE_CODE
    n, k = w.shape
    layer = Layer(
        n, k, group, w, Format("NK"), scheme.scales, scales, zero_point if symmetric else companions
    )
    quant = _FoundQuant(
        (companions if scheme.records else scales).array,
        zero_point if symmetric else companions.array,
        layer.block(group),
    )
    quant._method = scheme.quantiser
    return layer, quant


def _run(search: Search, w: Tensor, found: Tensor) -> None:
    w.library.check_readable(w.array)
    if w.device is None:
        schedule = scales_schedule(search, cpu.target_of(jit.host_processor()).native)
        cpu.CpuLaunch(schedule, w.spec.nbytes + search.nbytes, {})(w.view.address, found.view.address)
        return

    def scheduler(surfaces: Surfaces, target: GpuTarget) -> Schedule:
        misalignment = surfaces.misalignments[0] if surfaces.misalignments else None
        return scales_schedule(search, target.native, min(_GPU_THREADS, target.max_threads), misalignment)

    launch = GpuLaunch(w.device, scheduler, Rule(w.dtype, FLOAT32), Surfaces(), {})
    with queue_for(w.device, None, [found.view, w.view], w.library) as queue:
        join(queue, None, [found.view], [w.view])
        launch(queue, location(w.view), location(found.view))


def _fault(scales: Tensor, scheme: Scheme) -> ArgumentError:
    values = scales.on_host().astype(np.float32)
    if (is_nan := np.isnan(values)).any():
        return ArgumentError(
            f"w has a NaN, or a value that is infinite as a float32, in {first_place(is_nan, scheme.scales)}; "
            "only finite weights have scales"
        )
    return ArgumentError(
        f"w is too large for {scheme.name}: the scale of {first_place(np.isinf(values), scheme.scales)} "
        f"overflows {scales.dtype}"
    )
