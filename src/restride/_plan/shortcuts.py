"""Quick ways through a program, for the calls in which Python would take longer than the kernel.

Each knows one exact kind of array, for which all checks have passed already. Given anything else, it returns None,
and the call takes its usual way.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec
from restride._plan.direct import Direct
from restride._plan.mapped_files import shifts_into_one_file
from restride._plan.program import Program
from restride._runtime.arrays import Library, View, numpy_arrays
from restride._runtime.cpu.device import whole_job
from restride._runtime.cpu.threads import shared_pool
from restride._runtime.host import LINE_BYTES
from restride._runtime.launch import Launch, Location, Memories, Values

Shortcut = Callable[[Any, Any], Any]
"""Takes x and out."""


def no_shortcut(x: Any, out: Any) -> None:
    return None


def shortcut_for(
    program: Program, views: Mapping[str, View], values: Values, stored: Mapping[str, Location]
) -> Shortcut:
    """For operands that are all on the host, and that stay as they are. It lasts as long as the program does."""
    shortcut, calls_left = _shortcut_for(program, views, values, stored), program.calls_left
    if calls_left is None or shortcut is no_shortcut:
        return shortcut
    return lambda x, out: shortcut(x, out) if next(calls_left, False) else None


def _shortcut_for(
    program: Program, views: Mapping[str, View], values: Values, stored: Mapping[str, Location]
) -> Shortcut:
    route, gpu = program.route, program.setting.gpu
    if (
        type(route) is not Direct
        or len(route.launches) != 1
        or any(each.is_zeroed for each in program.allocations)
    ):
        return no_shortcut
    types = {type(views[name].array) for name in (SRC, DST) if name in views}
    operands = {name: view for name, view in views.items() if name not in (SRC, DST)}
    overlapping = program.footprints[0].overlapping(program.footprints[1]) if program.footprints else range(0)
    if types == {np.ndarray}:
        return _numpy(program, route.launches[0], views, operands, values, overlapping)
    if types == {getattr(sys.modules.get("torch"), "Tensor", None)}:
        if gpu:
            return _pytorch_on_cuda(program, route.launches[0], views, stored, values, overlapping)
        return _pytorch_on_cpu(program, route.launches[0], views, operands, values, overlapping)
    return no_shortcut


def _result_spec(program: Program) -> ArraySpec:
    """The setting's own has the extents of whichever call came first."""
    return program.allocations[0].spec if program.allocations else program.setting.types[DST].spec


def _numpy(
    program: Program,
    launch: Launch,
    views: Mapping[str, View],
    operands: Memories,
    values: Values,
    overlapping: range,
) -> Shortcut:
    """`overlapping` holds the distances from x to out at which they may share bytes."""
    x, spec, into_line = views[SRC].array, _result_spec(program), program.setting.types[DST].misalignment
    empty = None if DST in views else numpy_arrays.maker_of(spec)
    out = spec if empty else views[DST].array
    layouts = (x.shape, x.strides), (out.shape, out.strides)
    job = whole_job(launch, operands, values)
    run = shared_pool().on_arrays(job, launch.width, layouts, overlapping, None if empty else into_line)
    x_dtype, out_dtype = x.dtype, out.dtype

    def shortcut(x: Any, out: Any) -> Any:
        if type(x) is not np.ndarray or x.dtype != x_dtype:
            return None
        if not empty:
            if type(out) is not np.ndarray or out.dtype != out_dtype:
                return None
            # Most views are of an array that owns its memory, and so of no file.
            owner = out.base.base if type(out.base) is np.ndarray else out.base
            if owner is not None and shifts_into_one_file(x, out):
                return None
        return result if run(x, result := empty() if empty else out) else None

    # The job holds bare addresses of these.
    shortcut.__dict__["owners"] = launch, operands
    return shortcut


def _address(library: Library, tensor: Any, signature: object) -> int:
    """0 unless it is the kind of tensor that the program is for."""
    if type(tensor) is not sys.modules["torch"].Tensor:
        return 0
    array, _, found, start, _ = library.view(tensor, None)
    return start if array is tensor and found == signature else 0


def _pytorch_on_cpu(
    program: Program,
    launch: Launch,
    views: Mapping[str, View],
    operands: Memories,
    values: Values,
    overlapping: range,
) -> Shortcut:
    library, run, job = views[SRC].library, shared_pool().run, whole_job(launch, operands, values)
    x_signature, out_signature = views[SRC].signature, DST in views and views[DST].signature
    spec, into_line = _result_spec(program), program.setting.types[DST].misalignment

    def shortcut(x: Any, out: Any) -> Any:
        if not (src := _address(library, x, x_signature)):
            return None
        if out_signature:
            if not (dst := _address(library, out, out_signature)) or dst - src in overlapping:
                return None
            if into_line is not None and dst % (2 * LINE_BYTES) != into_line:
                return None
            library.written(out)
        else:
            out, _, _, dst, _ = library.empty(spec, None, zeroed=False)
        run(job, src, dst, launch.width)
        return out

    # The job holds bare addresses of these.
    shortcut.__dict__["operands"] = operands
    return shortcut


def _pytorch_on_cuda(
    program: Program,
    launch: Launch,
    views: Mapping[str, View],
    stored: Memories,
    values: Values,
    overlapping: range,
) -> Shortcut:
    torch, library, gpu = sys.modules["torch"], views[SRC].library, program.setting.gpu
    assert gpu
    kernel, _, function = launch.loaded.binary
    (_, src_offset), (_, dst_offset), *others = launch.memories
    rest = [
        *(stored[name].address + offset for name, offset in others),
        launch.block,
        kernel.values.pack(values),
    ]
    x_signature, out_signature = views[SRC].signature, DST in views and views[DST].signature
    spec, place = _result_spec(program), views[SRC].array.device
    shape, dtype = spec.shape or [()], getattr(torch, spec.dtype.name, None)

    def shortcut(x: Any, out: Any) -> Any:
        if not (src := _address(library, x, x_signature)) or not gpu.is_in_this_process:
            return None
        if out_signature:
            if not (dst := _address(library, out, out_signature)) or dst - src in overlapping:
                return None
            library.written(out)
        else:
            try:
                dst = (out := torch.empty(*shape, dtype=dtype, device=place)).data_ptr()
            except torch.cuda.OutOfMemoryError:
                return None
        # The device's context is not entered, so this fails if the thread is in another.
        parameters = [src + src_offset, dst + dst_offset, *rest]
        return None if function(library.stream(None, gpu), launch.width, parameters, stored)[0] else out

    return shortcut
