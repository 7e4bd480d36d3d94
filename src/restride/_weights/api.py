"""`quantize`, `dequantize` and `repack`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from restride._base.arguments import read_integer
from restride._base.dtypes import DTYPES, DType, as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._codegen.lower.records import FAULT
from restride._interop.graph_breaks import ends_graph
from restride._plan import AlarmError, RepeatableCall, Task, find_program, host_values, run
from restride._runtime.arrays import View
from restride._runtime.cpu.float_mode import in_default_float_mode
from restride._weights.examining import Findings, Given, Stored15, examine, gather, on_host, view_of
from restride._weights.layer import spell_place, with_rows_of
from restride._weights.limits import check_zero_points
from restride._weights.passes import WEIGHTS, result_key
from restride._weights.quantising import PEAK, QuantizeTask
from restride._weights.reading import NeedsExaminingError, ReadTask
from restride._weights.schemes import SCHEMES, find_scheme
from restride._weights.schemes.declaration import FLOAT, SCALE, ZERO, Layer, Scheme

_quantize_task, _read_task = lru_cache(maxsize=256)(QuantizeTask), lru_cache(maxsize=256)(ReadTask)


@ends_graph
def quantize(w: Any, scheme: str, *, group: int | None = None, symmetric: bool = True) -> dict[str, Any]:
    """Find a weight's scales, round it to the nearest codes, and pack it.

    Args:
        w: A float array of [N outputs, K inputs] or [E experts, N, K], with any strides, on the host or on a device.
        scheme: Its name, such as "gptq", "fp8_block" or "q4_0".
        group: How many inputs share a scale, or -1 for a whole row, in the schemes that leave a choice.
        symmetric: Whether the zero point is the middle code, or each group has its own.

    Returns:
        The tensors, under the names and with the shapes that the scheme's loaders expect.
    """
    target = find_scheme(scheme)
    size = target.groups[0] if group is None else read_integer("group", group)
    call = RepeatableCall(task := _quantize_task(target, size, bool(symmetric)), {WEIGHTS: w})
    return call.repeated() or _quantize(task, {WEIGHTS: view_of("w", w)}, call)


@in_default_float_mode
def quantize_under(w: Any, task: QuantizeTask, peak: float | None) -> dict[str, Any]:
    """`peak` stands in for the weight's largest magnitude, so that several layers get one global scale."""
    views = {WEIGHTS: view_of("w", w)}
    if peak is not None:
        with np.errstate(over="ignore"):
            views[PEAK] = host_values(np.array([peak], np.float32))
    return _quantize(_quantize_task(task.scheme, task.group, task.is_symmetric, tuple(views)), views)


@in_default_float_mode
def _quantize(
    task: QuantizeTask, views: dict[str, View], call: RepeatableCall | None = None
) -> dict[str, Any]:
    try:
        return _run(task, views, call)
    except AlarmError:
        pass
    target, weight = task.scheme, views[WEIGHTS]
    layer = task.layer(weight.library.spec(weight))
    if target.zero_offset and not task.is_symmetric:
        # In the scheme that can hold all zero points, they can be read back.
        roomy = SCHEMES["gptq_v2"]
        tensors = _quantize(_quantize_task(roomy, task.group, False), views)
        found = examine(gather(tensors, roomy), None, None)
        assert found.zero_points is not None
        check_zero_points("w", found.zero_points, layer, target)
    raise _fault_of_weights(on_host(weight).reshape(layer.experts, layer.n, layer.k), layer, target)


def _fault_of_weights(w: Any, layer: Layer, scheme: Scheme) -> ArgumentError:
    with np.errstate(over="ignore"):
        magnitudes = abs(w.astype(np.float32))
    # A NaN counts as the largest.
    expert, output, column = index = tuple(map(int, np.unravel_index(np.argmax(magnitudes), w.shape)))
    place = spell_place(layer, expert, output, column // layer.group)
    if not np.isfinite(magnitudes[index]):
        return ArgumentError(
            f"w has a NaN, or a value that is infinite as a float32, in {place}; only finite weights have scales"
        )
    if scheme.rounding and scheme.rounding.global_steps:
        return ArgumentError(
            f"w is too small for {scheme.name}: its global scale would overflow {layer.scale_dtype}"
            + "; cast it to float32 or bfloat16 first" * (layer.scale_dtype == DTYPES["float16"])
        )
    dtype = next(each.dtype for each in scheme.scales.fields if each.name == SCALE)
    dtype = layer.scale_dtype if dtype is FLOAT else dtype
    return ArgumentError(f"w is too large for {scheme.name}: the scale of {place} overflows {dtype}")


@ends_graph
@in_default_float_mode
def dequantize(
    tensors: Mapping[str, Any],
    scheme: str,
    *,
    dtype: Any = "float32",
    k: int | None = None,
    stored_15: Stored15 = None,
) -> Any:
    """The [N, K] weight that a scheme's tensors stand for, or the [E, N, K] stack of them.

    Args:
        tensors: One layer's tensors, by the names that `quantize` gives them. Other keys are ignored.
        scheme: The scheme that they are in.
        dtype: The result's float type. Values are computed in float32.
        k: The number of inputs. matmulnbits needs it, as it pads them.
        stored_15: What a stored 15 stands for in gptq. Loaders disagree, so it is refused unless this says 0, 16,
            or "borrow" for a 0 that also took 1 from the next zero point.
    """
    wanted = as_dtype(dtype)
    if wanted.kind != "float" or wanted.bits < 8 or not wanted.has_sign:
        raise ArgumentTypeError(f"dtype is {wanted}, but must be a signed float type of 8 bits or more")
    return _read(tensors, find_scheme(scheme), wanted, k, stored_15)[WEIGHTS]


@ends_graph
@in_default_float_mode
def repack(
    tensors: Mapping[str, Any], src: str, dst: str, *, k: int | None = None, stored_15: Stored15 = None
) -> dict[str, Any]:
    """The same values in another scheme, or an error that says what it cannot hold.

    Nothing is requantised, and keys that are not the scheme's pass through. `tensors`, `k` and `stored_15` are as for
    `dequantize`.
    """
    source, target = find_scheme(src), find_scheme(dst)
    results = _read(tensors, source, target, k, stored_15)
    others = {key: value for key, value in tensors.items() if key not in source.keys}
    if taken := next((key for key in others if key in target.keys), None):
        raise ArgumentError(
            f"{taken} is no tensor of {source.name}, but would become one of {target.name}; rename it"
        )
    return results | {key: value for key, value in others.items() if key not in results}


def _read(tensors: object, src: Scheme, dst: Scheme | DType, k: Any, stored_15: Stored15) -> dict[str, Any]:
    if not isinstance(tensors, (dict, Mapping)):
        raise ArgumentTypeError(
            f"tensors must map names such as {src.keys[0]!r} to arrays, not be a {type(tensors).__name__}"
        )
    if stored_15 not in (None, 0, 16, "borrow"):
        raise ArgumentError(f'stored_15 is {stored_15!r}, but a stored 15 is read as 0, as 16 or as "borrow"')
    k = None if k is None else read_integer("k", k)
    call = RepeatableCall((src, dst, k, stored_15), tensors)
    if results := call.repeated():
        return results
    given = gather(tensors, src)
    task = _read_task(tuple(given.views), given.scheme, dst, k, given.stated, stored_15 == 16)
    # Whatever the usual job cannot do or refuses, a look at the values settles, or explains better.
    with contextlib.suppress(AlarmError, NeedsExaminingError, ArgumentError):
        return _run(task, given.views, None if given.is_stated_on_device else call)
    found = examine(given, k, stored_15)
    written = found.repacked(dst, is_symmetric=found.is_symmetric) if isinstance(dst, Scheme) else found.layer
    return read_examined(given, found, dst, written)


@in_default_float_mode
def read_examined(given: Given, found: Findings, dst: Scheme | DType, written: Layer) -> dict[str, Any]:
    scheme, layer, _, zero_points, order = found
    views, per_group = dict(given.views), {} if zero_points is None else {ZERO: zero_points}
    if order is not None and isinstance(dst, DType):
        # Groups that are scattered get their scales and zero points repeated for each input.
        for name in {SCALE, ZERO} - per_group.keys():
            if (tensor := scheme.holders[name]).key in views:
                values = on_host(views[tensor.key])
                per_group[name] = values if tensor.lies_in_rows else values.swapaxes(-1, -2)
        per_group = {
            name: np.take_along_axis(values.reshape(layer.experts, layer.n, -1), order[:, None], 2)
            for name, values in per_group.items()
        }
        layer = layer._replace(group=1, groups=layer.k)
    for name, values in per_group.items():
        scheme = with_rows_of(scheme, name, DTYPES[values.dtype.name])
        views[scheme.holders[name].key] = host_values(values)
    try:
        return _run(_read_task(tuple(views), scheme, dst, None, given.stated, True, (layer, written)), views)
    except AlarmError as alarm:
        column, row = on_host(view_of(FAULT, alarm.args[0][FAULT])).tolist()
    assert isinstance(dst, Scheme)
    place = spell_place(layer, row // layer.n, row % layer.n, column // layer.group)
    raise ArgumentError(
        f"{scheme.scales.key} gives values in {place} that {dst.name} cannot hold: {dst.keeps}"
    )


def _run(task: Task, views: dict[str, View], call: RepeatableCall | None = None) -> dict[str, Any]:
    listed = list(views.values())
    program = find_program(task, listed, (), listed[0].library)
    try:
        made = run(program, views, program.setting.job.about)
    except AlarmError as alarm:
        raise AlarmError({result_key(name): array for name, array in alarm.args[0].items()}) from None
    keys = {name: key for name in made if (key := result_key(name)) != FAULT}
    if call:
        call.note(program, views, program.setting.job.about, keys)
    return {key: made[name] for name, key in keys.items()}
