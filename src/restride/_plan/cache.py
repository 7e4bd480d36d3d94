"""The plans of recent calls."""

from __future__ import annotations

import array
import contextlib
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from restride._format.formats import Format
from restride._plan.plan import Plan
from restride._plan.planning import RouteMaker, make_plan
from restride._plan.routes import choose_route
from restride._plan.routes.direct import OnCpu
from restride._plan.shortcuts import Shortcut
from restride._runtime import tuned
from restride._runtime.arrays import Library, View

_Value = TypeVar("_Value")
_MAX_PLANS = 256
_MAX_KEYED_VALUES = 4096
_plans: dict[Hashable, Plan] = {}
_shortcuts: dict[Hashable, Shortcut] = {}


def cached_plan(
    source: View,
    target: View | None,
    src: str | Format,
    dst: str | Format,
    stream: Any,
    options: Mapping[str, Any],
    library: Library,
    route: RouteMaker = choose_route,
) -> Plan:
    """The arguments are those of `make_plan`. Each caller must list its options in one order."""
    try:
        values = [
            value if value is None or name not in _KEYS else _KEYS[name](value)
            for name, value in options.items()
        ]
        key: Hashable = (
            tuned.generation,
            library,
            route,
            source.signature,
            target and target.signature,
            src,
            dst,
            _queue_only(stream),
            *values,
        )
        plan = _plans.get(key)
    except (TypeError, AttributeError):
        key = plan = None
    if plan is None:
        plan = make_plan(source, target, src, dst, stream=stream, library=library, route=route, **options)
        # Each call brings its own stream, which the cache must not keep alive.
        plan._stream = None
        if key is not None and plan._is_reusable:
            _keep(_plans, key, plan)
    return plan


def repeated(call: Hashable, sizes: Any, x: Any, out: Any) -> Any:
    """The result, if `remember` has been told of a call like this one, and else None."""
    try:
        shortcut = _shortcuts.get((tuned.generation, call, sizes and tuple(sizes.items())))
    except (TypeError, AttributeError):
        return None
    return shortcut and shortcut(x, out)


def remember(call: Hashable, sizes: Any, plan: Plan, source: View, target: View | None) -> None:
    if plan._is_reusable and type(plan._into_out.route) is OnCpu:
        with contextlib.suppress(TypeError):
            _keep(
                _shortcuts,
                (tuned.generation, call, sizes and tuple(sizes.items())),
                plan._shortcut(source, target),
            )


def _keep(cache: dict[Hashable, _Value], key: Hashable, value: _Value) -> None:
    cache[key] = value
    if len(cache) > _MAX_PLANS:
        for oldest in list(cache)[:-_MAX_PLANS]:
            cache.pop(oldest, None)


def stream_or_queue(stream: Any, device: Any) -> Any:
    return _queue_only(device) if stream is None and device is not None else stream


def _queue_only(stream: Any) -> Any:
    """An OpenCL queue brings its context, and so shapes a plan. A CUDA stream does not."""
    return stream if hasattr(stream, "flush") else None


def _values_key(values: Any) -> Hashable:
    """Raises TypeError for values that cannot be part of a key, such as those on a device."""
    if isinstance(values, (int, float)):
        values = (values,)
    if isinstance(values, (list, tuple)):
        return array.array("d", values).tobytes()
    if isinstance(values, (np.ndarray, np.generic)) and values.size <= _MAX_KEYED_VALUES:
        return values.dtype, values.shape, values.tobytes()
    raise TypeError


_KEYS = {"sizes": lambda sizes: tuple(sizes.items()), "mean": _values_key, "std": _values_key}
