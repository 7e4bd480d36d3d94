"""The arguments of a call, for conversions that run later or elsewhere."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from restride._base.dtypes import as_dtype
from restride._format.formats import Format, as_format, declared_quant, read_sizes
from restride._format.quant import has_arrays, with_values
from restride._plan import Options, host_array
from restride._runtime.arrays import library_of


def snapshot(src: str | Format, dst: str | Format, options: Options) -> tuple[Format, Format, Options]:
    """Valid arguments as they are now, with all arrays on the host copied into NumPy's."""
    kept = options._replace(
        dtype=None if options.dtype is None else as_dtype(options.dtype),
        sizes=read_sizes(options.sizes),
        mean=copied(options.mean),
        std=copied(options.std),
    )
    return with_scales(as_format(src), copied), with_scales(as_format(dst), copied), kept


def with_scales(fmt: Format, change: Callable[[Any], Any]) -> Format:
    """The format with a function applied to its quant's scale and zero point."""
    quant = declared_quant(fmt)
    if quant is None or not has_arrays(quant):
        return fmt
    return Format(fmt, quant=with_values(quant, change(quant.scale), change(quant.zero_point)))


def copied(values: Any) -> Any:
    """Values on the host as NumPy's, in memory of their own. Those on a device stay as they are."""
    if values is None or isinstance(values, (numbers.Number, np.generic)):
        return values
    if isinstance(values, (list, tuple)):
        return np.array(values)
    view = library_of(values).view(values, None)
    is_on_host = view.memory is None and view.library.device(view, None) is None
    return np.array(host_array(view)) if is_on_host else values
