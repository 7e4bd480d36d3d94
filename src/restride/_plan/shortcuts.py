"""Quick ways through a plan, for the calls in which Python would take longer than the kernel.

Each knows one exact kind of array, for which the plan's own checks have passed already. Given anything else,
it returns None, and the plan takes its usual way.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from restride._codegen.lower.surfaces import WORD_BYTES
from restride._describe.conversion import Conversion
from restride._plan.routes import Route
from restride._plan.routes.direct import OnCpu, OnGpu
from restride._runtime.arrays import View, numpy_arrays
from restride._runtime.cpu.device import CpuLaunch
from restride._runtime.host import address_of

Shortcut = Callable[[Any, Any], Any]
"""Takes x and out."""


def no_shortcut(x: Any, out: Any) -> None:
    return None


def shortcut_for(conversion: Conversion, route: Route, source: View, target: View | None) -> Shortcut:
    if target is None and conversion.has_gaps:
        return no_shortcut
    types = {type(view.array) for view in (source, target) if view}
    read, written = conversion.work.source.in_bytes.span, conversion.work.target.in_bytes.span
    overlapping = range(read.start - written.stop + 1, read.stop - written.start)
    if type(route) is OnCpu and types == {np.ndarray}:
        return _numpy(conversion, route.launch, source, target, overlapping)
    if type(route) is OnGpu and types == {getattr(sys.modules.get("torch"), "Tensor", None)}:
        return _pytorch_on_cuda(conversion, route, source, target, overlapping)
    return no_shortcut


def _numpy(
    conversion: Conversion, launch: CpuLaunch, source: View, target: View | None, overlapping: range
) -> Shortcut:
    """`overlapping` holds the distances from x to out at which they may share bytes."""
    x_signature, out_signature = source.signature, target and target.signature
    empty, run = numpy_arrays.maker_of(conversion.result), launch.on_arrays()

    def into_new(x: Any, out: None) -> Any:
        if type(x) is not np.ndarray or (x.shape, x.strides, x.dtype) != x_signature:
            return None
        result = empty()
        run(x, result)
        return result

    def into_out(x: Any, out: Any) -> Any:
        if not type(x) is type(out) is np.ndarray or (x.shape, x.strides, x.dtype) != x_signature:
            return None
        if (out.shape, out.strides, out.dtype) != out_signature or not out.flags.writeable:
            return None
        src, dst = address_of(x), address_of(out)
        if dst - src in overlapping:
            return None
        launch(src, dst)
        return out

    return into_out if target else into_new


def _pytorch_on_cuda(
    conversion: Conversion, route: OnGpu, source: View, target: View | None, overlapping: range
) -> Shortcut:
    torch, library, device = sys.modules["torch"], source.library, route.launch.device
    bound = route.launch.bound_for_aligned_arrays()
    if bound is None:
        return no_shortcut
    x_signature, out_signature = source.signature, target and target.signature
    shape, dtype, place = (
        conversion.result.shape,
        getattr(torch, conversion.result.dtype.name, None),
        source.array.device,
    )

    def address(tensor: Any, signature: object) -> int:
        """0 unless it is the kind of tensor that the kernel was prepared for."""
        if type(tensor) is not torch.Tensor:
            return 0
        array, _, found, start, _ = library.view(tensor, None)
        return start if array is tensor and found == signature and start % WORD_BYTES == 0 else 0

    def shortcut(x: Any, out: Any) -> Any:
        if not (src := address(x, x_signature)):
            return None
        if out_signature:
            if not (dst := address(out, out_signature)) or dst - src in overlapping:
                return None
            library.written(out)
        else:
            try:
                dst = (out := torch.empty(shape, dtype=dtype, device=place)).data_ptr()
            except torch.cuda.OutOfMemoryError:
                return None
        return out if bound.launch_if_current(src, dst, library.stream(None, device)) else None

    return shortcut
