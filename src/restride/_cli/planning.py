"""Planning a conversion that has sizes but no data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._api import permute, plan
from restride._base.errors import ArgumentError
from restride._cli.files.request import stand_in
from restride._cli.parsing import read_sizes
from restride._format.formats import Format
from restride._plan.plan import Plan
from restride._runtime.devices import read_device


def source_format(src: str, dtype: str | None) -> Format:
    return Format(src, dtype or Format(src).dtype or "float32")


def plan_for(
    source: Format, result: Format, sizes: Sequence[str] | None, device: str, **options: Any
) -> Plan:
    extents = _complete(read_sizes(sizes, source), source, result)
    return plan(_source_on(device, source.nbytes(extents)), source, result, sizes=extents, **options)


def _complete(sizes: dict[str, int], source: Format, result: Format) -> dict[str, int]:
    """An axis that only one side has can only have extent 1."""
    if missing := [axis for axis in source.axes if axis in result.axes and axis not in sizes]:
        raise ArgumentError(f"give each axis an extent: --size {','.join(f'{axis}=...' for axis in missing)}")
    return dict.fromkeys(source.axes, 1) | sizes


def _source_on(device: str, nbytes: int) -> Any:
    on_host = stand_in(nbytes)
    if read_device(device).kind == "cpu":
        return on_host
    return permute(np.broadcast_to(np.uint8(0), on_host.shape), [0], device=device)
