"""A quantised weight, whatever scheme it came from or goes to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._base.dtypes import FLOAT16, UINT8
from restride._describe.placement import ArraySpec
from restride._format.formats import Format
from restride._format.quant import Quant
from restride.weights._schemes import Scheme
from restride.weights._tensor import Tensor


@dataclass(frozen=True)
class Layer:
    n: int
    k: int
    group: int
    values: Tensor
    format: Format
    """The codes, or the floats that are about to become codes, with their format."""
    axes: str
    """Of the scales and the zero points: GN or NG."""
    scales: Tensor
    zero_points: Tensor | int
    """As they are meant, a byte for each."""
    order: NDArray[Any] | None = None
    """The group of each input, where that is not k // group."""

    @property
    def groups(self) -> int:
        return self.scales.shape[self.axes.index("G")]

    @property
    def sizes(self) -> dict[str, int]:
        return {"N": self.n, "K": self.k}

    @property
    def group_sizes(self) -> dict[str, int]:
        return {"N": self.n, "G": self.groups}

    def specs(self, scheme: Scheme) -> dict[str, ArraySpec]:
        return scheme.specs(self.n, self.k, self.group, self.groups, self.scales.dtype)

    def block(self, along_k: int) -> dict[str, int]:
        return dict(("K", along_k) if axis == "G" else ("N", 1) for axis in self.axes)

    def zero_points_on_host(self) -> NDArray[Any]:
        if isinstance(self.zero_points, Tensor):
            return self.zero_points.on_host()
        return np.broadcast_to(np.uint8(self.zero_points), self.scales.shape)

    def quant(self) -> Quant:
        """What the codes stand for."""
        zero_points = self.zero_points.array if isinstance(self.zero_points, Tensor) else self.zero_points
        if self.order is None:
            return Quant(self.scales.array, zero_points, self.block(self.group))
        # Groups that are scattered along K are no blocks, so each input gets a scale of its own.
        each = (self.scales.on_host(), self.zero_points_on_host())
        scales, zero_points = (values.take(self.order, self.axes.index("G")) for values in each)
        return Quant(scales, zero_points, self.block(1))


def first_place(is_chosen: NDArray[Any], axes: str) -> str:
    """Names a group in a message."""
    index = dict(zip(axes, np.unravel_index(np.argmax(is_chosen), is_chosen.shape), strict=True))
    return f"group {index['G']} of output {index['N']}"


def split_records(blocks: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The scales and the codes within GGUF's records."""
    (n, row), record = blocks.shape, scheme.record_bytes
    scales = ArraySpec((n, row // record), (row, record), FLOAT16)
    byte = scheme.code_dtype if scheme.code_dtype.bits == 8 else UINT8
    codes = ArraySpec((*scales.shape, record - FLOAT16.size), (*scales.strides, 1), byte)
    return blocks.window(scales), blocks.window(codes, FLOAT16.size)
