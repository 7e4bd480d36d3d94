"""Planning a conversion that has sizes but no data."""

from __future__ import annotations

from collections.abc import Sequence

from restride._base.errors import ArgumentError
from restride._cli.files.request import flat_buffer
from restride._cli.parsing import read_sizes
from restride._cli.pointers import read_format
from restride._describe.nest import SRC
from restride._format.formats import Format
from restride._plan import Compiled, Options
from restride._runtime.arrays import ArrayType, default_library
from restride._runtime.devices import read_device


def source_format(src: str, dtype: str | None) -> Format:
    fmt = read_format(src)
    return Format(fmt, dtype or fmt.dtype or "float32")


def compile_for(
    source: Format, result: Format, sizes: Sequence[str] | None, device: str, options: Options
) -> Compiled:
    extents, where = _complete(read_sizes(sizes, source), source, result), read_device(device).open()
    x = ArrayType(flat_buffer(source.nbytes(extents)), where)
    return Compiled(source, result, options._replace(sizes=extents), {SRC: x}, where, default_library(where))


def _complete(sizes: dict[str, int], source: Format, result: Format) -> dict[str, int]:
    """An axis that only one side has can only have extent 1."""
    if missing := [axis for axis in source.axes if axis in result.axes and axis not in sizes]:
        raise ArgumentError(f"give each axis an extent: --size {','.join(f'{axis}=...' for axis in missing)}")
    return dict.fromkeys(source.axes, 1) | sizes
