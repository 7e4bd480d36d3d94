"""`quantize`, `dequantize` and `repack`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from restride._base.arguments import read_integer
from restride._base.dtypes import DType, as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._format.groups import WEIGHTS
from restride._interop.graph_breaks import ends_graph
from restride._plan import AlarmError, Task, find_program, host_values, run
from restride._runtime.arrays import View
from restride._runtime.cpu.float_mode import in_default_float_mode
from restride._weights.examining import examine, on_host, view_of, views_of
from restride._weights.layer import first_place
from restride._weights.limits import check_zero_points
from restride._weights.passes import result_key
from restride._weights.quantising import QuantizeTask
from restride._weights.reading import AMBIGUOUS, ZERO_POINTS, NeedsExaminingError, ReadTask
from restride._weights.schemes import BLOCKS, QZEROS, SCALES, SCHEMES, Scheme, find_scheme

_quantize_task, _read_task = (lru_cache(maxsize=256)(task) for task in (QuantizeTask, ReadTask))


@ends_graph
@in_default_float_mode
def quantize(w: Any, scheme: str, *, group: int | None = None, symmetric: bool = True) -> dict[str, Any]:
    """Find a weight's scales, round it to the nearest codes, and pack it.

    Args:
        w: A float array of [N outputs, K inputs], with any strides, on the host or on a device.
        scheme: "gptq", "gptq_v2", "awq", "matmulnbits", "q4_0" or "q8_0".
        group: How many inputs share a scale, or -1 for a whole row. By default 128 for gptq and awq, else 32.
        symmetric: Whether the zero point is the middle code, or each group has its own.

    Returns:
        The tensors, under the names and with the shapes that the scheme's loaders expect.
    """
    target, weight = find_scheme(scheme), view_of("w", w)
    group = target.group if group is None else read_integer("group", group)
    try:
        return _run(_quantize_task(target, group, bool(symmetric)), {WEIGHTS: weight})
    except AlarmError as alarm:
        _check_scales({result_key(name): array for name, array in alarm.args[0].items()}, target)
    # The scales are sound, so it was a zero point. In the scheme that can hold all, they can be read back.
    roomy = SCHEMES["gptq_v2"]
    found = examine(quantize(w, roomy.name, group=group, symmetric=symmetric), roomy, None, None, None)
    check_zero_points("w", found.zero_points, roomy, target)
    raise AssertionError("a kernel set the alarm for nothing")


def _check_scales(tensors: Mapping[str, Any], scheme: Scheme) -> None:
    scales = on_host(view_of(SCALES, tensors[BLOCKS if scheme.records else SCALES]))
    if scheme.records:
        scales = scales.view(np.float16)[:, :: scheme.record_bytes // 2]
    values = scales.astype(np.float32)
    if (is_nan := np.isnan(values)).any():
        raise ArgumentError(
            f"w has a NaN, or a value that is infinite as a float32, in {first_place(is_nan, scheme)}; "
            "only finite weights have scales"
        )
    if (is_infinite := np.isinf(values)).any():
        raise ArgumentError(
            f"w is too large for {scheme.name}: the scale of {first_place(is_infinite, scheme)} "
            f"overflows {scales.dtype.name}"
        )


@ends_graph
@in_default_float_mode
def dequantize(
    tensors: Mapping[str, Any],
    scheme: str,
    *,
    dtype: Any = "float32",
    k: int | None = None,
    stored_15: Literal[0, 16] | None = None,
) -> Any:
    """The [N, K] weight that a scheme's tensors stand for.

    Args:
        tensors: One layer's tensors, by the names that `quantize` gives them. Other keys are ignored.
        scheme: The scheme that they are in.
        dtype: The result's float type. Values are computed in float32.
        k: The number of inputs. matmulnbits needs it, as it pads them.
        stored_15: The zero point that a stored 15 stands for in gptq. Loaders disagree, so it is refused unless
            this says 0 or 16.
    """
    wanted = as_dtype(dtype)
    if wanted.kind != "float":
        raise ArgumentTypeError(f"dtype is {wanted}, but must be a float type")
    return _read(tensors, find_scheme(scheme), wanted, k, stored_15)[WEIGHTS]


@ends_graph
@in_default_float_mode
def repack(
    tensors: Mapping[str, Any],
    src: str,
    dst: str,
    *,
    k: int | None = None,
    stored_15: Literal[0, 16] | None = None,
) -> dict[str, Any]:
    """The same codes, scales and zero points in another scheme, or an error that says what it cannot hold.

    The scales keep their dtype, and keys that are not the scheme's pass through. Nothing is requantised.
    `tensors`, `k` and `stored_15` are as for `dequantize`.
    """
    source, target = find_scheme(src), find_scheme(dst)
    results = _read(tensors, source, target, k, stored_15)
    others = {key: value for key, value in tensors.items() if key not in source.keys}
    if taken := next((key for key in others if key in target.keys), None):
        raise ArgumentError(
            f"{taken} is no tensor of {source.name}, but would become one of {target.name}; rename it"
        )
    return results | others


def _read(tensors: object, src: Scheme, dst: Scheme | DType, k: Any, stored_15: int | None) -> dict[str, Any]:
    if not isinstance(tensors, (dict, Mapping)):
        raise ArgumentTypeError(
            f"tensors must map names such as {src.keys[0]!r} to arrays, not be a {type(tensors).__name__}"
        )
    if stored_15 not in (None, 0, AMBIGUOUS):
        raise ArgumentError(f"stored_15 is {stored_15!r}, but a stored 15 is read as 0 or as 16")
    k, views = None if k is None else read_integer("k", k), views_of(tensors, src)
    # Whatever the usual job cannot do or refuses, a look at the values settles, or explains better.
    try:
        return _run(_read_task(tuple(views), src, dst, k, stored_15 == AMBIGUOUS), views)
    except (AlarmError, NeedsExaminingError, ArgumentError):
        pass
    layer, zero_points, order = examine(tensors, src, dst if isinstance(dst, Scheme) else None, k, stored_15)
    is_spread = order is not None and isinstance(dst, DType)
    if is_spread and order is not None:
        scales = on_host(views[SCALES]).reshape(zero_points.shape)
        scales, zero_points = (each.take(order, src.scales.index("G")) for each in (scales, zero_points))
        views[SCALES] = host_values(scales)
    views = {key: view for key, view in views.items() if key != QZEROS} | {
        ZERO_POINTS: host_values(zero_points)
    }
    return _run(_read_task(tuple(views), src, dst, k, True, layer, is_spread), views)


def _run(task: Task, views: dict[str, View]) -> dict[str, Any]:
    listed = list(views.values())
    program = find_program(task, listed, (), listed[0].library)
    return {result_key(name): array for name, array in run(program, views, program.setting.job.about).items()}
