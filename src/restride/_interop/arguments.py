"""The arguments of a call, for conversions that run later or elsewhere."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from restride._base.dtypes import as_dtype
from restride._describe.placement import ArraySpec
from restride._format.formats import Format, as_format, declared_quant, read_sizes
from restride._format.quant import has_arrays, with_values
from restride._plan import Options, host_array
from restride._runtime.arrays import library_of


@dataclass(frozen=True)
class Hole:
    """In place of an operand that comes only when the conversion runs."""

    spec: ArraySpec

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)


def snapshot(src: str | Format, dst: str | Format, options: Options) -> tuple[Format, Format, Options]:
    """Valid arguments as they are now, with all arrays on the host copied into NumPy's."""
    dtype = None if options.dtype is None else as_dtype(options.dtype)
    kept = options._replace(dtype=dtype, sizes=read_sizes(options.sizes))
    return with_operands(as_format(src), as_format(dst), kept, copied)


def operands_of(src: object, dst: object, options: Options) -> list[Any]:
    """In the order of `with_operands`. Those that are not given are None."""
    quants = (declared_quant(each) for each in (src, dst) if isinstance(each, Format))
    scales = (
        value for each in quants if each and has_arrays(each) for value in (each.scale, each.zero_point)
    )
    return [*scales, options.mean, options.std]


def with_operands(
    src: Format, dst: Format, options: Options, change: Callable[[Any], Any]
) -> tuple[Format, Format, Options]:
    """With a function applied to any arrays of scales and zero points, and then to the mean and the std."""
    src, dst = with_scales(src, change), with_scales(dst, change)
    return src, dst, options._replace(mean=change(options.mean), std=change(options.std))


def with_scales(fmt: Format, change: Callable[[Any], Any]) -> Format:
    """The format with a function applied to its quant's scale and zero point."""
    quant = declared_quant(fmt)
    if quant is None or not has_arrays(quant):
        return fmt
    return Format(fmt, quant=with_values(quant, change(quant.scale), change(quant.zero_point)))


def copied(values: Any) -> Any:
    """Values on the host as NumPy's, in memory of their own. Those on a device stay as they are."""
    if values is None or isinstance(values, (numbers.Number, np.generic, Hole)):
        return values
    if isinstance(values, (list, tuple)):
        return np.array(values)
    view = library_of(values).view(values, None)
    is_on_host = view.memory is None and view.library.device(view, None) is None
    return np.array(host_array(view)) if is_on_host else values
